"""The bounds-checked parser of LZ4 sequences, shared by the CPU and GPU decoders."""

import numpy as np

from hitfinder.jit import jit_inline

__all__ = ["parse_sequence"]


@jit_inline
def _read_byte(data: np.ndarray, offset: int) -> int:
    """Return `data[offset]` as a signed 64-bit integer. `offset` must not be negative."""
    return int(np.int64(data[np.uint64(offset)]))  # unsigned: skips numba's negative-index check


@jit_inline
def _read_extended_length(data: np.ndarray, offset: int, end: int, length: int) -> tuple[int, int]:
    """Return the next offset and the full length, given the 4-bit `length` of a token.

    A length of 15 continues at `data[offset]`, up to the first byte that is not 255. If the block
    ends first, the returned offset is greater than `end`.
    """
    is_extended = int(length == 15)  # arithmetic, because a branch would be mispredicted
    extension = _read_byte(data, min(offset, end - 1)) * is_extended
    offset, length = offset + is_extended, length + extension
    while extension == 255 and offset <= end:
        extension = _read_byte(data, min(offset, end - 1))
        offset, length = offset + 1, length + extension
    return offset, length


@jit_inline
def parse_sequence(
    data: np.ndarray, offset: int, end: int, written: int, size: int
) -> tuple[int, int, int, int, int]:
    """Parse the sequence at `data[offset]`, where `offset < end`, the end of the block.

    `written` of the block's `size` output bytes exist so far. Return (next offset, literal offset,
    literal count, match distance, match length). The last sequence has no match. The next offset is
    -1 if the sequence is invalid.
    """
    token = _read_byte(data, offset)
    start, literal_count = _read_extended_length(data, offset + 1, end, token >> 4)
    offset = start + literal_count
    written += literal_count
    if offset + 2 > end:
        return (offset if offset == end and written == size else -1), start, literal_count, 0, 0
    distance = _read_byte(data, offset) | _read_byte(data, offset + 1) << 8
    offset, length = _read_extended_length(data, offset + 2, end, token & 15)
    length += 4
    if offset >= end or distance == 0 or distance > written or written + length > size:
        offset = -1
    return offset, start, literal_count, distance, length
