"""The single pass over all pixels, which computes each tile's mean and two filter maxima.

Masked and flagged pixels are replaced by the window's mean, so they add no contrast. All three
results are zero for a tile without valid pixels. `tables` is the layout's tuple of that name, and
results are written to `out[MEAN | NARROW | BROAD, tile]`, in the frame's units.
"""

from typing import Any

import numpy as np

from hitfinder.classify.pixels.parameters import (
    AREA,
    BROAD,
    COLUMN,
    HIGH,
    LOW,
    MEAN,
    NARROW,
    ROW,
    TILE,
    WINDOW,
    f32,
    i64,
)
from hitfinder.classify.pixels.read import FIRST_FLOAT_INDEX, make_lane_mask, read_window
from hitfinder.jit import jit_inline, jit_kernel
from hitfinder.simd import (
    all_lanes_true,
    broadcast_scalar,
    concatenate_vectors,
    convert_lanes,
    load_rows,
    load_vector,
    maximum,
    minimum,
    prefetch_byte,
    reduce_max,
    reduce_sum,
    rotate_lanes,
    select_lanes,
    slice_lanes,
    split_vector,
    unpack_bits,
)

__all__ = ["compute_frame_contrast", "compute_tile_contrast"]

_PAIR_LANES = 2 * WINDOW  # lanes that hold two neighbouring windows as 16-bit counts
_MAX_PAIRED_COUNT = 2**16 // 25  # so that the broad filter's sum fits


@jit_inline
def _filter_narrow_row(rows: Any) -> Any:
    """Return the vector `rows` convolved with [1 2 1] along its lanes."""
    pairs = rows + rotate_lanes(rows, 1)
    return pairs + rotate_lanes(pairs, 1)


@jit_inline
def _accumulate_two_rows(state: Any, e: Any, f: Any) -> tuple[Any, ...]:
    """Return the filter `state` updated with the next two window rows, `e` and `f`.

    Rows are lettered from a to f; the filters are evaluated at the core rows c and d.
    """
    sums, minima, maxima, narrow, broad, ab, bc, cd, d = state
    minima, maxima = minimum(minima, minimum(e, f)), maximum(maxima, maximum(e, f))
    de, ef = d + e, e + f
    narrow = maximum(narrow, maximum(_filter_narrow_row(bc + cd), _filter_narrow_row(cd + de)))
    five_rows = ab + cd + e  # the broad filter is smooth enough to skip every other row
    pairs = five_rows + rotate_lanes(five_rows, 1)
    broad = maximum(broad, pairs + rotate_lanes(pairs, 2) + rotate_lanes(five_rows, 4))
    return sums + ef, minima, maxima, narrow, broad, cd, de, ef, f


@jit_inline
def _filter_window(rows: Any, lowest: Any) -> tuple[Any, ...]:
    """Return, per lane, the sum, minimum, maximum and narrow and broad filter maxima of `rows`.

    `lowest` is the initial value of the filter maxima.
    """
    a, b, c, d = rows[:4]
    minima, maxima = minimum(minimum(a, b), minimum(c, d)), maximum(maximum(a, b), maximum(c, d))
    state = (a + b) + (c + d), minima, maxima, lowest, lowest, a + b, b + c, c + d, d
    # Unrolled, because a loop would spill the rows from registers to memory
    state = _accumulate_two_rows(_accumulate_two_rows(state, rows[4], rows[5]), rows[6], rows[7])
    state = _accumulate_two_rows(_accumulate_two_rows(state, rows[8], rows[9]), rows[10], rows[11])
    return _accumulate_two_rows(
        _accumulate_two_rows(state, rows[12], rows[13]), rows[14], rows[15]
    )[:5]


@jit_inline
def _store_contrast(
    sums: Any, narrow: Any, broad: Any, lowest: Any, out: np.ndarray, tile_index: int
) -> None:
    """Reduce `sums`, `narrow` and `broad` over their lanes into `out[:, tile_index]`."""
    column = np.uint64(tile_index)
    out[MEAN, column] = reduce_sum(convert_lanes(sums, np.float32)) / f32(AREA)
    out[NARROW, column] = reduce_max(
        select_lanes(make_lane_mask(0x1FFE), narrow, lowest)
    )  # lanes of the core
    out[BROAD, column] = reduce_max(select_lanes(make_lane_mask(0x0FFF), broad, lowest))


@jit_inline
def _fill_invalid_pixels(rows: Any, bits: np.ndarray, scale: np.ndarray) -> tuple[Any, bool]:
    """Return `rows` with invalid pixels replaced by the mean, and whether all were valid.

    A pixel is valid if its bit in `bits` is set and its value is within the range in `scale`.
    """
    values, zero = concatenate_vectors(rows), broadcast_scalar(f32(0), AREA)
    valid = (broadcast_scalar(scale[LOW], AREA) <= values) & (
        values <= broadcast_scalar(scale[HIGH], AREA)
    )
    valid = valid & unpack_bits(load_vector(bits, 0, WINDOW))
    count = reduce_sum(select_lanes(valid, broadcast_scalar(f32(1), AREA), zero))
    mean = reduce_sum(select_lanes(valid, values, zero)) / max(count, f32(1))
    return split_vector(
        select_lanes(valid, values, broadcast_scalar(mean, AREA)), WINDOW
    ), count == AREA


@jit_inline
def compute_tile_contrast(
    frame: Any,
    tables: Any,
    tile_index: int,
    window: np.ndarray,
    out: np.ndarray,
    expect_valid: bool,
) -> tuple[bool, bool]:
    """Write the contrast of tile `tile_index` of `frame` to `out`; `window` is scratch space.

    With `expect_valid`, first try the fast path for a tile without invalid pixels. Return whether
    all pixels were valid, and whether all were low enough for 16-bit filtering.
    """
    raw, dtype_index, valid_mask, _, scale = frame
    tiles, bits, is_unmasked = tables
    top = i64(tiles[tile_index, ROW])
    left = i64(tiles[tile_index, COLUMN])
    stride = valid_mask.shape[1]
    offset, lowest = top * stride + left, broadcast_scalar(f32(-3e38), WINDOW)
    is_valid = expect_valid and is_unmasked[tile_index]
    if is_valid:
        rows = load_rows(raw, offset, stride, WINDOW, dtype_index, lowest)
        sums, minima, maxima, narrow, broad = _filter_window(rows, lowest)
        in_range = (broadcast_scalar(scale[LOW], WINDOW) <= minima) & (
            maxima <= broadcast_scalar(scale[HIGH], WINDOW)
        )
        is_valid = all_lanes_true(in_range & (sums <= sums))  # the last is False for NaN
    if not is_valid:
        if 0 <= offset <= valid_mask.size - (WINDOW - 1) * stride - WINDOW:
            rows = load_rows(raw, offset, stride, WINDOW, dtype_index, lowest)
        else:
            read_window(raw, dtype_index, valid_mask.shape, top, left, window)
            rows = split_vector(load_vector(window, 0, AREA), WINDOW)
        rows, is_valid = _fill_invalid_pixels(rows, bits[tile_index], scale)
        sums, minima, maxima, narrow, broad = _filter_window(rows, lowest)
    _store_contrast(sums, narrow, broad, lowest, out, tile_index)
    is_low_count = (broadcast_scalar(f32(0), WINDOW) <= minima) & (
        maxima <= broadcast_scalar(f32(_MAX_PAIRED_COUNT), WINDOW)
    )
    return is_valid, all_lanes_true(is_low_count)


@jit_inline
def _compute_pair_contrast(
    frame: Any, tables: Any, tile_index: int, limit: Any, out: np.ndarray
) -> bool:
    """Write the contrast of tile `tile_index` and the next one to `out`, in 16-bit arithmetic.

    Return True if the results are valid: the tiles are adjacent, unmasked, and have no count above
    `limit`.
    """
    raw, dtype_index, valid_mask, _, _ = frame
    tiles, _, is_unmasked = tables
    stride = valid_mask.shape[1]
    offset = tiles[tile_index, ROW] * stride + tiles[tile_index, COLUMN]
    is_adjacent = (
        tiles[tile_index + 1, ROW] * stride + tiles[tile_index + 1, COLUMN] == offset + TILE
    )
    if not (
        is_unmasked[tile_index]
        and is_unmasked[tile_index + 1]
        and is_adjacent
        and offset + (WINDOW - 1) * stride + _PAIR_LANES <= valid_mask.size
    ):
        return False
    lowest = broadcast_scalar(np.uint16(0), _PAIR_LANES)
    sums, _, maxima, narrow, broad = _filter_window(
        load_rows(raw, offset, stride, WINDOW, dtype_index, lowest), lowest
    )
    zero = broadcast_scalar(np.uint16(0), WINDOW)
    _store_contrast(
        slice_lanes(sums, 0, WINDOW),
        slice_lanes(narrow, 0, WINDOW),
        slice_lanes(broad, 0, WINDOW),
        zero,
        out,
        tile_index,
    )
    sums, narrow = slice_lanes(sums, TILE, WINDOW), slice_lanes(narrow, TILE, WINDOW)
    _store_contrast(sums, narrow, slice_lanes(broad, TILE, WINDOW), zero, out, tile_index + 1)
    return all_lanes_true(maxima <= limit)


@jit_kernel(error_model="numpy", allocates=False)
def compute_frame_contrast(frame: Any, tables: Any, window: np.ndarray, out: np.ndarray) -> None:
    """Write the contrast of every tile of `frame` to `out`, on the CPU; `window` is scratch space.

    Each tile first tries the fast path that suited the previous tile.
    """
    raw, dtype_index, valid_mask, _, scale = frame
    tiles, _, is_unmasked = tables
    tile_count, item_size = len(tiles), len(raw) // valid_mask.size
    can_pair = dtype_index < FIRST_FLOAT_INDEX and scale[LOW] <= 0 <= scale[HIGH]
    limit = broadcast_scalar(
        np.uint16(max(min(scale[HIGH], f32(_MAX_PAIRED_COUNT)), f32(0))), _PAIR_LANES
    )
    tile_index, try_pair, is_valid = 0, False, True
    while tile_index < tile_count:
        # Prefetch this iteration's part of the pixels of the next row of tiles.
        prefetch_offset = (
            (tiles[tile_index, ROW] + WINDOW) * valid_mask.shape[1]
            + tiles[tile_index, COLUMN] * TILE
        ) * item_size
        for step in range(0, (1 + try_pair) * TILE * TILE * item_size, 64):
            prefetch_byte(raw, prefetch_offset + step)
        if (
            try_pair
            and tile_index + 1 < tile_count
            and _compute_pair_contrast(frame, tables, tile_index, limit, out)
        ):
            tile_index += 2
        else:
            is_valid, has_low_counts = compute_tile_contrast(
                frame, tables, tile_index, window, out, is_valid
            )
            is_valid |= not is_unmasked[tile_index]  # a mask says nothing of flags in the next tile
            try_pair = can_pair and is_valid and has_low_counts
            tile_index += 1
