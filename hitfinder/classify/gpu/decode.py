"""Bitshuffle-LZ4 decoding on the GPU, with one warp per block.

Every lane parses the whole block, with the CPU's bounds-checked parser, and copies its part.
"""

from typing import Any

import numpy as np

from hitfinder.classify.gpu.warp import LANES, iterate_lanes, synchronise_warp
from hitfinder.classify.pixels.parameters import i64
from hitfinder.codec.sequence import parse_sequence
from hitfinder.jit import jit_inline

__all__ = ["decode_frames"]

u64: Any = np.uint64


@jit_inline
def _copy_match(planes: np.ndarray, written: int, distance: int, length: int) -> None:
    """Write an LZ4 match of `length` bytes at `planes[written]`, copying from `distance` back.

    An overlapping match is periodic, so each source byte is read once and written wherever it
    recurs. No lane reads what another is writing, and only reads stall a lane.
    """
    for lane in iterate_lanes():
        period, source_distance = distance, distance
        if distance < min(length, LANES):  # several repeats at a time, to give most lanes work
            period = LANES - i64(np.uint32(LANES) % np.uint32(distance))
            source_distance += lane - i64(np.uint32(lane) % np.uint32(distance))
        for first in range(lane, min(period, length), LANES):
            byte, offset = planes[u64(written + first - source_distance)], first
            while offset < length:
                planes[u64(written + offset)] = byte
                offset += period


@jit_inline
def _decompress_block(
    data: np.ndarray, offset: int, end: int, planes: np.ndarray, size: int
) -> bool:
    """Decompress the LZ4 block `data[offset:end]` into `planes`.

    Return True if it is valid and decodes to exactly `size` bytes.
    """
    written = 0
    while offset < end:  # terminates, because each sequence advances `offset`
        offset, start, literal_count, distance, length = parse_sequence(
            data, offset, end, written, size
        )
        if offset < 0:
            return False
        for lane in iterate_lanes():
            for i in range(lane, literal_count, LANES):
                planes[u64(written + i)] = data[u64(start + i)]
        written += literal_count
        synchronise_warp()
        _copy_match(planes, written, distance, length)
        written += length
    synchronise_warp()
    return written == size


@jit_inline
def _gather_byte(planes: np.ndarray, offset: int, stride: int) -> np.uint64:
    """Return one byte of each of eight elements, from eight bit planes `stride` bytes apart."""
    word = u64(0)
    for bit in range(8):
        word |= u64(planes[u64(offset + bit * stride)]) << u64(8 * bit)
    word = _swap_bits(word, u64(7), u64(0x00AA00AA00AA00AA))
    word = _swap_bits(word, u64(14), u64(0x0000CCCC0000CCCC))
    return _swap_bits(word, u64(28), u64(0x00000000F0F0F0F0))


@jit_inline
def _swap_bits(word: np.uint64, distance: np.uint64, bits: np.uint64) -> np.uint64:
    """Return `word` with the `bits` exchanged with those `distance` positions higher."""
    difference = (word ^ word >> distance) & bits
    return word ^ difference ^ difference << distance


@jit_inline
def _interleave_bytes(even: np.uint64, odd: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the low and high words of the bytes of `even` and `odd`, interleaved."""
    low = high = u64(0)
    for i in range(4):
        low_shift, high_shift, byte = u64(8 * i), u64(32 + 8 * i), u64(255)
        low |= (even >> low_shift & byte | (odd >> low_shift & byte) << u64(8)) << u64(16 * i)
        high |= (even >> high_shift & byte | (odd >> high_shift & byte) << u64(8)) << u64(16 * i)
    return low, high


@jit_inline
def _unshuffle_block(planes: np.ndarray, size: int, item_size: int, out: np.ndarray) -> None:
    """Transpose `size` bytes of bit `planes` into elements of `item_size` bytes in `out`."""
    stride = size // (8 * item_size)
    for lane in iterate_lanes():
        for group in range(lane, stride, LANES):
            offset, first = item_size * group, _gather_byte(planes, group, stride)
            if item_size == 1:
                out[offset] = first
                continue
            second = _gather_byte(planes, group + 8 * stride, stride)
            if item_size == 2:
                out[offset], out[offset + 1] = _interleave_bytes(first, second)
                continue
            even = _interleave_bytes(first, _gather_byte(planes, group + 16 * stride, stride))
            odd = _interleave_bytes(second, _gather_byte(planes, group + 24 * stride, stride))
            out[offset], out[offset + 1] = _interleave_bytes(even[0], odd[0])
            out[offset + 2], out[offset + 3] = _interleave_bytes(even[1], odd[1])


@jit_inline
def _copy_tail(data: np.ndarray, offset: int, count: int, out: np.ndarray) -> None:
    """Copy the `count` uncompressed bytes at `data[offset]` to the 8-byte words `out`."""
    for lane in iterate_lanes():
        if 8 * lane < count:
            word = u64(0)
            for i in range(min(count - 8 * lane, 8)):
                word |= u64(data[offset + 8 * lane + i]) << u64(8 * i)
            out[lane] = word


def decode_frames(
    warp: int,
    data: np.ndarray,
    offsets: np.ndarray,
    block_sizes: np.ndarray,
    size: int,
    item_size: int,
    planes: np.ndarray,
    pixels: np.ndarray,
    is_corrupt: np.ndarray,
) -> None:
    """Decode `size` bytes of `item_size`-byte elements into the 8-byte words of each `pixels` row.

    `offsets[frame]` are validated block offsets in `data`, and `block_sizes[frame]` is a block's
    decoded size, or zero to skip the frame. `planes` has one block of scratch space per launched
    warp. `is_corrupt[frame]` is set to 1 if a block is invalid.
    """
    shuffled_size, offset_count = size - size % (8 * item_size), offsets.shape[1]
    for item in range(warp, len(block_sizes) * offset_count, len(planes)):
        frame, block_index = item // offset_count, item % offset_count
        block_size, start, out = block_sizes[frame], offsets[frame, block_index], pixels[frame]
        offset = block_index * block_size
        if block_size and offset < shuffled_size:
            decoded_size = min(block_size, shuffled_size - offset)
            if _decompress_block(
                data, start + 4, offsets[frame, block_index + 1], planes[warp], decoded_size
            ):
                _unshuffle_block(planes[warp], decoded_size, item_size, out[offset // 8 :])
            else:
                is_corrupt[frame] = 1
            synchronise_warp()  # before the next block overwrites the planes
        elif block_size and offset < shuffled_size + block_size:  # the offset after the last block
            _copy_tail(data, start, size - shuffled_size, out[shuffled_size // 8 :])
