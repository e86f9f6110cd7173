"""LCLStreamer's "Simplon" serialiser, which despite the name is not DECTRIS's format.

A message is one letter and a CBOR map. Images carry no shape: only a run's start does, and a
receiver adds it to each image as a first part.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import lz4.block
import numpy as np

from hitfinder.codec.framing import HEADER
from hitfinder.config.detector import InputSettings
from hitfinder.detector.setup import Metadata
from hitfinder.errors import CorruptError
from hitfinder.frame import Encoding, Frame
from hitfinder.sources.events import Event, SeriesEnd
from hitfinder.sources.limits import parse_dtype, parse_shape
from hitfinder.sources.wire import cbor
from hitfinder.sources.wire.assembler import Message
from hitfinder.sources.wire.values import extract_fields, make_validated_image, to_field_value

__all__ = ["ShapeAssembler", "decode_message"]

_BLOCK_ELEMENTS = 4096
_SHAPE_PATTERN = re.compile(r"\d{1,9}(x\d{1,9}){1,3}")
_MAX_PENDING_BYTES = 2**29
_NO_SHAPE_REASON = "no start of the run gave a shape that fits the frames; set input.shape"


class ShapeAssembler:
    """A MessageAssembler that prepends the run's frame shape to each image message.

    Only the last MPI rank sends a start message, so earlier images from other ranks are buffered.
    """

    def __init__(self) -> None:
        self._shape_parts: list[bytes] = []
        self._pending_messages: list[Message] = []
        self._pending_bytes = 0

    def add(self, parts: Sequence[Any]) -> list[Message]:
        """Take the shape from a start message; buffer images until it is known, up to a limit."""
        view = memoryview(parts[0])
        if view[:1] == b"c":
            with suppress(CorruptError):
                if _SHAPE_PATTERN.fullmatch(shape := str(_parse_map(view).get("shape"))):
                    self._shape_parts = [shape.encode()]
            return [*self.flush(), list(parts)]
        if view[:1] != b"m":
            return [list(parts)]
        self._pending_messages.append(list(parts))
        self._pending_bytes += view.nbytes + 1024
        return self.flush() if self._shape_parts or self._pending_bytes > _MAX_PENDING_BYTES else []

    def flush(self) -> list[Message]:
        messages, self._pending_messages, self._pending_bytes = self._pending_messages, [], 0
        return [[*self._shape_parts, *parts] for parts in messages]


def decode_message(
    parts: list[memoryview],
    settings: InputSettings,
    announce_series: Callable[[str, Metadata], list[Event]],
) -> list[Event]:
    """Return the events in the Simplon message `parts`; `announce_series` supplies any SeriesStart.

    The frame shape is `settings.shape`, or the part that ShapeAssembler prepended. Without a shape
    that fits, the pixels are returned in a series that is marked as unclassifiable. Raises
    CorruptError if the message is invalid.
    """
    message = _parse_map(parts[-1])
    series = str(to_field_value(message.get("run", message.get("run_number"))))
    if (message_type := message.get("type")) in ("start", "stop"):
        return [SeriesEnd(series)] if message_type == "stop" else []
    blocks = message.get("compressed_data")
    if message_type != "image" or not isinstance(blocks, memoryview):
        raise CorruptError("a message is not a start, an image or a stop")
    dtype = parse_dtype(message.get("dtype"))
    shape_text = str(parts[0][:64], "ascii", "replace") if len(parts) == 2 else ""
    sizes = settings.shape or (
        _SHAPE_PATTERN.fullmatch(shape_text) and [int(size) for size in shape_text.split("x")]
    )
    pixel_count = _count_elements(blocks, dtype)
    if sizes and len(sizes) > 1 and prod(sizes) == pixel_count:
        *modules, rows, columns = parse_shape(sizes)
        metadata = Metadata(modules=tuple(modules))
        shape = prod(modules) * rows, columns
    else:  # keep the pixels in order, in rows of an arbitrary length
        shape = (pixel_count // 128, 128) if pixel_count % 128 == 0 else (1, pixel_count)
        series, metadata = f"{series} without shape", Metadata(unjudgeable=_NO_SHAPE_REASON)
    framed = HEADER.pack(prod(shape) * dtype.itemsize, _BLOCK_ELEMENTS * dtype.itemsize) + blocks
    image = make_validated_image(shape, dtype, Encoding.BSLZ4, memoryview(framed))
    timestamp = message.get("timestamp")
    fields = {"timestamp": to_field_value(timestamp)} | extract_fields(message, settings.fields)
    return [
        *announce_series(series, metadata),
        Frame(series, str(to_field_value(timestamp)), {"data": image}, fields),
    ]


def _parse_map(part: memoryview) -> dict[Any, Any]:
    """Return the CBOR map that follows the one-letter prefix of `part`.

    Raises CorruptError if there is none.
    """
    message = cbor.decode_value(part[1:]) if part[:1] in (b"c", b"m") else None
    if not isinstance(message, dict):
        raise CorruptError("a message is neither an HDF5 file nor a Simplon map")
    return message


def _count_elements(data: memoryview, dtype: np.dtype) -> int:
    """Return the number of `dtype` pixels in the bitshuffle-LZ4 blocks `data`.

    Only the last block can be short, so only that one is decompressed. Raises CorruptError if a
    block is damaged.
    """
    block_count, offset, last_block = 0, 0, data[:0]
    # Up to seven uncompressed elements follow the blocks.
    while 0 < (size := int.from_bytes(data[offset : offset + 4])) <= len(data) - offset - 4:
        block_count, last_block, offset = (
            block_count + 1,
            data[offset + 4 : offset + 4 + size],
            offset + 4 + size,
        )
    try:
        last_block_bytes = len(
            lz4.block.decompress(last_block, uncompressed_size=_BLOCK_ELEMENTS * dtype.itemsize)
        )
    except (lz4.block.LZ4BlockError, ValueError):
        raise CorruptError("a block of the compressed frame is damaged") from None
    return (block_count - 1) * _BLOCK_ELEMENTS + (
        last_block_bytes + len(data) - offset
    ) // dtype.itemsize
