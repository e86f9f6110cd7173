"""A bounded CBOR reader whose byte strings are views on the message.

The usual libraries copy each byte string, and act on tags (regular expressions, shared references,
big numbers) that no detector sends. Here a tag is only a number around a value.
"""

import struct
from typing import Any, NamedTuple

from hitfinder.errors import CorruptError
from hitfinder.sources.limits import MAX_DEPTH, MAX_HEADER_BYTES, MAX_ITEMS

__all__ = ["Tag", "decode_value"]

_SELF_DESCRIBED_TAG = 55799
_BREAK = 0xFF
_FLOATS = {25: struct.Struct(">e"), 26: struct.Struct(">f"), 27: struct.Struct(">d")}
_BOOLEANS = {20: False, 21: True}


class Tag(NamedTuple):
    number: int
    value: Any


def decode_value(data: memoryview) -> Any:
    """Return the CBOR value in `data`. Raise CorruptError if it is invalid or exceeds a limit."""
    reader = _Reader(data)
    try:
        value = reader.read_item(0)
    except (IndexError, struct.error):
        raise CorruptError("a CBOR message is truncated") from None
    if reader.offset != len(data):
        raise CorruptError("the length of a CBOR message differs from that of its content")
    return value


class _Reader:
    __slots__ = ("data", "item_count", "offset")

    def __init__(self, data: memoryview) -> None:
        self.data, self.offset, self.item_count = data, 0, 0

    def read_item(self, depth: int) -> Any:
        """Return the value at `offset`, and advance past it. `depth` is its nesting level.

        Raises CorruptError if it is invalid or exceeds a limit.
        """
        self.item_count += 1
        if depth > MAX_DEPTH or self.item_count > MAX_ITEMS:
            raise CorruptError(f"a message is over {MAX_DEPTH} deep or has over {MAX_ITEMS} values")
        data, start = self.data, self.offset + 1
        major_type, size = divmod(data[start - 1], 32)
        self.offset = start
        if size > 27:
            if size != 31 or not 2 <= major_type <= 5:
                raise CorruptError("a message is not valid CBOR")
            return self._read_indefinite_item(major_type, depth + 1)
        if size > 23:
            self.offset += 1 << (size - 24)
            if major_type == 7 and size in _FLOATS:
                return _FLOATS[size].unpack_from(data, start)[0]
            size = int.from_bytes(data[start : self.offset])
        if major_type < 2:
            return -1 - size if major_type else size
        if major_type < 4:
            start, self.offset = self.offset, self.offset + size
            if self.offset > len(data):
                raise IndexError
            return (
                data[start : self.offset]
                if major_type == 2
                else _decode_text(data[start : self.offset])
            )
        if major_type == 4:
            return [self.read_item(depth + 1) for _ in range(size)]
        if major_type == 5:
            return {
                _to_map_key(self.read_item(depth + 1)): self.read_item(depth + 1)
                for _ in range(size)
            }
        if major_type == 6:
            value = self.read_item(depth + 1)
            return value if size == _SELF_DESCRIBED_TAG else Tag(size, value)
        return _BOOLEANS.get(size)

    def _read_indefinite_item(self, major_type: int, depth: int) -> Any:
        """Return the string, array or map (by `major_type`) that ends at the next break code."""
        items = []
        while self.data[self.offset] != _BREAK:
            items.append(self.read_item(depth))
        self.offset += 1
        if major_type == 4:
            return items
        if major_type == 5 and len(items) % 2 == 0:
            return dict(zip(map(_to_map_key, items[::2]), items[1::2], strict=True))
        if major_type == 3 and all(isinstance(item, str) for item in items):
            return "".join(items)
        if major_type == 2 and all(isinstance(item, memoryview) for item in items):
            return memoryview(b"".join(items))
        raise CorruptError("a message is not valid CBOR")


def _decode_text(data: memoryview) -> str:
    return str(data[:MAX_HEADER_BYTES], "utf-8", "replace")


def _to_map_key(value: object) -> object:
    """Return `value` if it is text, else None. Other keys are unused, and may be unhashable."""
    return value if isinstance(value, str) else None
