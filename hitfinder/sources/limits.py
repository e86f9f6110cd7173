"""Size limits for messages and files. Each is above what any real detector needs."""

from collections.abc import Sequence
from math import prod

import numpy as np

from hitfinder.errors import CorruptError
from hitfinder.frame import MAX_PIXELS

__all__ = [
    "MAX_CHANNELS",
    "MAX_DEPTH",
    "MAX_FRAMES",
    "MAX_HEADER_BYTES",
    "MAX_ITEMS",
    "MAX_MESSAGE_BYTES",
    "MAX_MODULES",
    "MAX_PARTS",
    "MAX_TEXT_LENGTH",
    "parse_dtype",
    "parse_shape",
]

MAX_MESSAGE_BYTES = 2**32  # an AGIPD train with its mask has 3 GB
MAX_PARTS = 4096
MAX_HEADER_BYTES = 2**20  # a JSON part
MAX_DEPTH = 32
MAX_ITEMS = 200_000  # values in one message, excluding pixels
MAX_CHANNELS = 16
MAX_MODULES = 256
MAX_FRAMES = 8192  # in one message
MAX_TEXT_LENGTH = 256  # characters of an id, a name or a field


def parse_shape(sizes: object, max_element_count: int = MAX_PIXELS) -> tuple[int, ...]:
    """Return `sizes` as a tuple of one to six positive integers.

    Raises CorruptError for any other value, or if their product exceeds `max_element_count`.
    """
    if not isinstance(sizes, Sequence) or not 0 < len(sizes) <= 6:
        raise CorruptError("an array has no valid shape")
    if (
        not all(type(size) is int and 0 < size <= max_element_count for size in sizes)
        or prod(sizes) > max_element_count
    ):
        raise CorruptError(f"an array's shape is invalid or has over {max_element_count} elements")
    return tuple(sizes)


_DTYPES = {
    spelling: np.dtype(code)
    for code in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "b1")
    for spelling in (code, np.dtype(code).name, np.dtype(code).str)
}


def parse_dtype(name: object) -> np.dtype:
    """Return the little-endian numeric dtype called `name`, or raise CorruptError.

    A table is used because `np.dtype` would also accept objects and records of any size.
    """
    if not isinstance(name, str) or name not in _DTYPES:
        raise CorruptError("an array's type is not a little-endian number")
    return _DTYPES[name]
