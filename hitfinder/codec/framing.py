"""The 12-byte header and the block lengths that HDF5's LZ4 filters put around the data."""

import struct

import numpy as np

from hitfinder.errors import CorruptError
from hitfinder.frame import MAX_PIXELS, Encoding, Image
from hitfinder.jit import jit_kernel

__all__ = ["HEADER", "get_encoded_bytes", "read_block_offsets", "read_block_size", "validate_size"]

HEADER = struct.Struct(">QI")  # decoded size of the frame and of a block, in bytes
_DEFAULT_BLOCK_BYTES = 8192
_MAX_LZ4_RATIO = 255  # no LZ4 block expands more than this


def get_encoded_bytes(image: Image) -> np.ndarray:
    """Return the encoded data of `image` as a read-only uint8 array, without copying."""
    data = np.frombuffer(image.data, np.uint8)
    data.flags.writeable = False  # numba compiles writable and read-only arrays separately
    return data


def validate_size(image: Image) -> None:
    """Raise CorruptError if the shape of `image` is out of range or its data cannot fill it.

    Call this before allocating memory for the pixels.
    """
    rows, columns = image.shape
    if rows < 1 or columns < 1 or rows * columns > MAX_PIXELS:
        raise CorruptError(f"a frame of {rows} x {columns} is outside 1 to {MAX_PIXELS} pixels")
    size, decoded_size = len(image.data), image.decoded_bytes
    if (
        size != decoded_size
        if image.encoding is Encoding.RAW
        else size * _MAX_LZ4_RATIO < decoded_size
    ):
        raise CorruptError(f"{size} bytes cannot hold {rows} x {columns} pixels of {image.dtype}")


def read_block_size(image: Image) -> int:
    """Return the decoded size in bytes of a full block of `image`.

    Raises CorruptError if the header is truncated or contradicts the image's shape or dtype.
    """
    if len(image.data) < HEADER.size:
        raise CorruptError("the compressed frame ends inside its header")
    size, block_size = HEADER.unpack_from(image.data)
    if size != image.decoded_bytes:
        raise CorruptError(f"the compressed frame holds {size} bytes, not {image.decoded_bytes}")
    if image.encoding is Encoding.LZ4:
        return min(block_size or size, size)
    if image.dtype.itemsize not in (1, 2, 4, 8):
        raise CorruptError(f"bitshuffled pixels of {image.dtype} cannot be read")
    group_size = 8 * image.dtype.itemsize
    if block_size % group_size:
        raise CorruptError(
            f"a bitshuffle block of {block_size} bytes is not a multiple of {group_size}"
        )
    return min(block_size or _DEFAULT_BLOCK_BYTES, max(size // group_size, 1) * group_size)


def read_block_offsets(image: Image, block_size: int) -> np.ndarray:
    """Return the offset of each block's length prefix in `image.data`, then the last block's end.

    `block_size` is the decoded size of a full block. Raises CorruptError if the data is truncated.
    """
    size = image.decoded_bytes
    tail_size = size % (8 * image.dtype.itemsize) if image.encoding is Encoding.BSLZ4 else 0
    block_count = -((tail_size - size) // block_size)
    if block_count * 5 > len(image.data):
        raise CorruptError(
            f"the compressed frame is truncated: {len(image.data)} bytes cannot hold {block_count} "
            "blocks"
        )
    offsets = np.empty(block_count + 1, np.int64)
    if not _scan_length_prefixes(get_encoded_bytes(image), offsets, len(image.data) - tail_size):
        raise CorruptError("the compressed frame is truncated, or a block length is corrupt")
    return offsets


@jit_kernel
def _scan_length_prefixes(data: np.ndarray, offsets: np.ndarray, end: int) -> bool:
    """Fill `offsets` from the length prefixes in `data`. Return False if a block passes `end`."""
    offset = 12
    for block_index in range(len(offsets) - 1):
        offsets[block_index] = offset
        if offset + 4 > end:
            return False
        length = 0
        for byte in range(4):
            length = length << 8 | int(np.int64(data[offset + byte]))
        offset += 4 + length
    offsets[-1] = offset
    return offset <= end
