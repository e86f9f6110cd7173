"""Bitshuffle-LZ4 decoding on the CPU. Each block stays in the L1 cache throughout."""

from typing import Any

import numpy as np

from hitfinder.codec.sequence import parse_sequence
from hitfinder.jit import jit_inline, jit_kernel
from hitfinder.simd import (
    broadcast_scalar,
    convert_lanes,
    get_first_lane,
    load_vector,
    reinterpret_lanes,
    select_lanes,
    store_vector,
    unpack_bits,
)

__all__ = ["decode_blocks"]

_COPY_BYTES = 64  # buffers are padded by this much, so copies may overshoot


@jit_inline
def _copy_match(planes: np.ndarray, offset: int, distance: int, length: int) -> None:
    """Write an LZ4 match of `length` bytes at `planes[offset]`, copying from `distance` back."""
    end = offset + length
    if distance <= 2:  # an empty bit plane
        pair = np.uint16(planes[np.uint64(offset - distance)] | planes[np.uint64(offset - 1)] << 8)
        repeated_pair = broadcast_scalar(pair, 32)
        while offset < end:
            store_vector(planes, offset, repeated_pair)
            offset += _COPY_BYTES
        return
    source = offset - distance
    while distance < _COPY_BYTES:  # each copy doubles the length of the next one
        store_vector(planes, offset, load_vector(planes, source, _COPY_BYTES))
        offset += distance
        if offset >= end:
            return
        distance *= 2
    while offset < end:
        store_vector(planes, offset, load_vector(planes, offset - distance, _COPY_BYTES))
        offset += _COPY_BYTES


@jit_inline
def _decompress_block(
    data: np.ndarray, offset: int, end: int, planes: np.ndarray, size: int
) -> bool:
    """Decompress the LZ4 block `data[offset:end]` into `planes`.

    Return True if it is valid and decodes to exactly `size` bytes.
    """
    written = 0
    while offset < end:
        offset, start, literal_count, distance, length = parse_sequence(
            data, offset, end, written, size
        )
        if offset < 0:
            return False
        if start + literal_count + _COPY_BYTES <= len(data):
            store_vector(planes, written, load_vector(data, start, _COPY_BYTES))
            for step in range(_COPY_BYTES, literal_count, _COPY_BYTES):
                store_vector(planes, written + step, load_vector(data, start + step, _COPY_BYTES))
        else:
            for step in range(literal_count):
                planes[written + step] = data[start + step]
        written += literal_count
        if length:
            _copy_match(planes, written, distance, length)
            written += length
    return written == size


@jit_inline
def _gather_byte(planes: np.ndarray, offset: int, stride: int) -> Any:
    """Return one byte of each of 64 elements, from eight bit planes `stride` bytes apart.

    The first plane starts at `planes[offset]`.
    """
    lanes = broadcast_scalar(np.uint8(0), 64)
    for bit in range(8):
        is_set = unpack_bits(load_vector(planes, offset + bit * stride, 8))
        lanes = select_lanes(is_set, lanes | broadcast_scalar(np.uint8(1 << bit), 64), lanes)
    return lanes


@jit_inline
def _unshuffle_as(
    planes: np.ndarray, count: int, item_size: int, element: Any, out: np.ndarray
) -> None:
    """Transpose `planes` into `count` values of type `element` in `out`.

    `count` is rounded up to a multiple of 64. `item_size` is the size of `element` in bytes.
    """
    stride = count // 8
    for start in range(0, stride, _COPY_BYTES):
        high_planes = broadcast_scalar(np.uint8(0), _COPY_BYTES)
        for plane in range(8, 8 * item_size):
            high_planes = high_planes | load_vector(planes, plane * stride + start, _COPY_BYTES)
        # A bit for each 64 elements that all fit in one byte, as most do in a counting detector
        fits_byte = reinterpret_lanes(high_planes, np.uint64) <= broadcast_scalar(np.uint64(0), 8)
        fits_byte_bits = get_first_lane(reinterpret_lanes(fits_byte, np.uint8))
        for offset in range(start, min(start + _COPY_BYTES, stride), 8):
            words = convert_lanes(_gather_byte(planes, offset, stride), element)
            if not fits_byte_bits & 1:
                for byte in range(1, item_size):
                    byte_values = convert_lanes(
                        _gather_byte(planes, 8 * byte * stride + offset, stride), element
                    )
                    words = words | byte_values << broadcast_scalar(element(8 * byte), 64)
            store_vector(out, 8 * offset * item_size, words)
            fits_byte_bits >>= 1


@jit_inline
def _unshuffle_block(planes: np.ndarray, count: int, item_size: int, out: np.ndarray) -> None:
    """Transpose the bit `planes` into `count` elements of `item_size` bytes in `out`."""
    if item_size == 1:
        _unshuffle_as(planes, count, item_size, np.uint8, out)
    elif item_size == 2:
        _unshuffle_as(planes, count, item_size, np.uint16, out)
    elif item_size == 4:
        _unshuffle_as(planes, count, item_size, np.uint32, out)
    else:
        _unshuffle_as(planes, count, item_size, np.uint64, out)


@jit_kernel
def decode_blocks(
    data: np.ndarray, offsets: np.ndarray, block_size: int, item_size: int, out: np.ndarray
) -> bool:
    """Decode the blocks of `data` into the bytes `out`. Return False if a block is corrupt.

    `offsets` are validated block offsets, `block_size` is the decoded size of a full block, and
    `item_size` is that of a pixel.
    """
    planes = np.empty(block_size + 2 * _COPY_BYTES, np.uint8)
    # For blocks whose vector stores would overshoot `out`
    overflow_buffer = np.empty(block_size + 64 * item_size, np.uint8)
    shuffled_size = len(out) - len(out) % (8 * item_size)
    for block_index in range(len(offsets) - 1):
        offset = block_index * block_size
        size = min(block_size, shuffled_size - offset)
        if not _decompress_block(
            data, offsets[block_index] + 4, offsets[block_index + 1], planes, size
        ):
            return False
        fits = offset + size + 64 * item_size <= len(out)
        _unshuffle_block(
            planes, size // item_size, item_size, out[offset:] if fits else overflow_buffer
        )
        if not fits:
            for i in range(size):
                out[offset + i] = overflow_buffer[i]
    for i in range(len(out) - shuffled_size):
        out[shuffled_size + i] = data[offsets[-1] + i]
    return True
