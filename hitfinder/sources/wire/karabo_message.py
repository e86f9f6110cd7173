"""The Karabo bridge's serialisation: a train as each source's values and arrays."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import msgpack
import numpy as np

from hitfinder.errors import CorruptError
from hitfinder.sources.limits import MAX_HEADER_BYTES, MAX_ITEMS, MAX_MESSAGE_BYTES, parse_dtype
from hitfinder.sources.wire.values import sanitize_text

__all__ = ["Source", "read_sources", "read_train_header", "write_source"]


@dataclass(slots=True)
class Source:
    """One Karabo source's metadata and values in one train."""

    metadata: dict[Any, Any] = field(default_factory=dict)
    values: dict[Any, Any] = field(default_factory=dict)  # arrays are views on the message

    @property
    def train_id(self) -> int | None:
        """The train id in the source's metadata, or None if it is absent or invalid."""
        train_id = self.metadata.get("timestamp.tid")
        return train_id if type(train_id) is int and train_id >= 0 else None


def read_sources(parts: list[memoryview]) -> dict[str, Source]:
    """Return the sources in the message `parts`, by name. A single part is read as protocol 1.0.

    Raises CorruptError if the message is invalid.
    """
    if len(parts) == 1:
        return _read_version_1(parts[0])
    if len(parts) % 2:
        raise CorruptError("a train is not pairs of a header and a payload")
    sources: dict[str, Source] = {}
    for header_part, payload in zip(parts[::2], parts[1::2], strict=True):
        header = _unpack_map(header_part, MAX_HEADER_BYTES)
        source = sources.setdefault(sanitize_text(header.get("source")) or "", Source())
        if header.get("content") == "msgpack":
            source.metadata = _as_dict(header.get("metadata"))
            source.values |= _unpack_map(payload)
        elif header.get("content") == "array" and isinstance(path := header.get("path"), str):
            source.values[path] = _parse_array(header.get("dtype"), header.get("shape"), payload)
        else:
            raise CorruptError("a part of a train is neither values nor an array")
    return sources


def read_train_header(parts: list[memoryview]) -> tuple[int, str]:
    """Return (train id, first source name) from the first header of the message `parts`.

    Raises CorruptError if it has no train id.
    """
    header = _unpack_map(parts[0], MAX_HEADER_BYTES)
    train_id = Source(_as_dict(header.get("metadata"))).train_id
    if train_id is None or len(parts) % 2:
        raise CorruptError("a message has no train id")
    return train_id, sanitize_text(header.get("source")) or ""


def write_source(name: str, source: Source) -> list[bytes]:
    """Return the protocol 2.2 message parts for `source`, under the source name `name`."""
    arrays = {key: value for key, value in source.values.items() if isinstance(value, np.ndarray)}
    parts = [
        msgpack.packb({"source": name, "content": "msgpack", "metadata": source.metadata}),
        msgpack.packb({key: value for key, value in source.values.items() if key not in arrays}),
    ]
    for key, array in arrays.items():
        array_header = {"path": key, "dtype": array.dtype.name, "shape": array.shape}
        parts += msgpack.packb({"source": name, "content": "array"} | array_header), array.tobytes()
    return parts


def _as_dict(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _unpack_map(part: memoryview, max_bytes: int = MAX_MESSAGE_BYTES) -> dict[Any, Any]:
    """Return the msgpack map in `part`. Raise CorruptError if it is invalid or over `max_bytes`."""
    if len(part) > max_bytes:
        raise CorruptError(f"a header is over the limit of {max_bytes} bytes")
    max_item_count = min(MAX_ITEMS, len(part))
    try:
        value = msgpack.unpackb(
            part,
            strict_map_key=False,
            unicode_errors="replace",
            max_array_len=max_item_count,
            max_map_len=max_item_count,
        )
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        raise CorruptError("a message part is not valid msgpack") from None
    if not isinstance(value, dict):
        raise CorruptError("a msgpack part is not a map")
    return value


def _parse_array(dtype_name: object, shape: object, data: object) -> np.ndarray | None:
    """Return a view of `data` with `shape`, or None if `dtype_name` is not a numeric type.

    Other devices in a train may send non-numeric arrays, so those are not an error. Raises
    CorruptError if `shape` is invalid.
    """
    try:
        dtype = parse_dtype(dtype_name)
    except CorruptError:
        return None
    if not isinstance(shape, list) or len(shape) > 6 or not isinstance(data, bytes | memoryview):
        raise CorruptError("an array has no valid shape")
    if not all(type(size) is int and 0 <= size < 2**31 for size in shape):
        raise CorruptError("an array has no valid shape")
    if prod(shape) * dtype.itemsize != len(data) or prod(filter(None, shape)) > MAX_MESSAGE_BYTES:
        raise CorruptError(f"{len(data)} bytes do not match the shape {shape} and type {dtype}")
    return np.frombuffer(data, dtype).reshape(shape)


def _read_version_1(part: memoryview) -> dict[str, Source]:
    """Return the sources in `part`, a protocol 1.0 map with arrays in msgpack-numpy's format.

    Pickled objects are never loaded.
    """
    sources = {}
    for name, content in _unpack_map(part).items():
        if not isinstance(content, dict):
            raise CorruptError("a source of a train is not a map")
        values = {
            key: _parse_array(value.get(b"type"), value.get(b"shape", []), value.get(b"data"))
            if isinstance(value, dict) and b"nd" in value
            else value
            for key, value in content.items()
        }
        sources[sanitize_text(name) or ""] = Source(_as_dict(values.get("metadata")), values)
    return sources
