"""Decoding and encoding of compressed frames. Every length is validated before use."""

from itertools import pairwise

import lz4.block
import numpy as np

from hitfinder.codec.bslz4 import decode_blocks
from hitfinder.codec.framing import (
    HEADER,
    get_encoded_bytes,
    read_block_offsets,
    read_block_size,
    validate_size,
)
from hitfinder.errors import CorruptError
from hitfinder.frame import Encoding, Image

__all__ = ["CORRUPT_BLOCK_MESSAGE", "decode", "encode"]

CORRUPT_BLOCK_MESSAGE = "a block of the compressed frame is corrupt"
_BLOCK_BYTES = 8192  # the block size that detectors use


def decode(image: Image, out: np.ndarray | None = None) -> np.ndarray:
    """Return the pixels of `image`. The array may be read-only and share the image's memory.

    `out` is an optional flat uint8 buffer of `image.decoded_bytes` to decompress into. Raises
    CorruptError if the data is invalid.
    """
    validate_size(image)
    data = get_encoded_bytes(image)
    if image.encoding is Encoding.LZ4_BLOCK:
        data = _decompress_lz4(data, image.decoded_bytes)
    elif image.encoding is not Encoding.RAW:
        block_size = read_block_size(image)
        offsets = read_block_offsets(image, block_size)
        if out is None or len(out) != image.decoded_bytes:
            out = np.empty(image.decoded_bytes, np.uint8)
        if image.encoding is Encoding.LZ4:
            for block_index, (start, end) in enumerate(pairwise(offsets)):
                compressed = data[start + 4 : end]
                destination = out[block_index * block_size : (block_index + 1) * block_size]
                destination[:] = (
                    compressed
                    if len(compressed) == len(destination)
                    else _decompress_lz4(compressed, len(destination))
                )
        elif not decode_blocks(data, offsets, block_size, image.dtype.itemsize, out):
            raise CorruptError(CORRUPT_BLOCK_MESSAGE)
        data = out
    return data.view(image.dtype).reshape(image.shape)


def encode(pixels: np.ndarray) -> Image:
    """Return the 2D array `pixels` as a bitshuffle-LZ4 image, which is also a valid HDF5 chunk."""
    from bitshuffle.ext import compress_lz4  # slow to import, and most workers never encode

    rows, columns = pixels.shape
    blocks = compress_lz4(np.ascontiguousarray(pixels), _BLOCK_BYTES // pixels.itemsize)
    data = b"".join((HEADER.pack(pixels.nbytes, _BLOCK_BYTES), blocks.data))
    return Image((rows, columns), pixels.dtype, Encoding.BSLZ4, data)


def _decompress_lz4(block: np.ndarray, size: int) -> np.ndarray:
    """Return the `size` bytes that the LZ4 `block` encodes, or raise CorruptError."""
    try:
        data = lz4.block.decompress(block.data, uncompressed_size=size)
    except lz4.block.LZ4BlockError as error:
        raise CorruptError(CORRUPT_BLOCK_MESSAGE) from error
    if len(data) != size:
        raise CorruptError(f"a compressed block holds {len(data)} bytes, not {size}")
    return np.frombuffer(data, np.uint8)
