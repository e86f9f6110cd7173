"""The GPU's loops over a batch's tiles and candidates, and the signature of every kernel.

`batch` is the `frame` tuple of `pixels.read`, with a row of `raw` and of `scale` for each frame.
Kernels append to their output lists in an undefined order.
"""

from typing import Any

import numpy as np
from numba import types

from hitfinder.classify.gpu.decode import decode_frames
from hitfinder.classify.gpu.warp import iterate_items
from hitfinder.classify.guard.regions import PIXEL_SCRATCH_SIZE, measure_region
from hitfinder.classify.pixels.contrast import compute_tile_contrast
from hitfinder.classify.pixels.describe import describe_candidate
from hitfinder.classify.pixels.maxima import find_tile_maxima, is_tile_significant
from hitfinder.classify.pixels.parameters import AREA, MAX_TILE_MAXIMA, i64
from hitfinder.classify.pixels.read import copy_window
from hitfinder.classify.pixels.window import SCRATCH_SIZE
from hitfinder.jit import jit_inline
from hitfinder.simd import allocate_on_stack, fetch_and_add

__all__ = ["FRAME_COLUMN", "KERNELS"]

FRAME_COLUMN = 4  # the column of a maximum that holds its frame's index in the batch


@jit_inline
def _select_frame(batch: Any, frame_index: int) -> tuple[Any, ...]:
    """Return the `frame` tuple of frame `frame_index` of `batch`."""
    raw, dtype_index, valid_mask, bounds, scales = batch
    return raw[frame_index], dtype_index, valid_mask, bounds, scales[frame_index]


def copy_windows(
    warp: int, batch: Any, tables: Any, tile_indices: np.ndarray, out: np.ndarray
) -> None:
    """Copy the windows of the tiles `tile_indices` of each frame to `out[frame, window]`."""
    for item in iterate_items(warp, len(out) * len(tile_indices)):
        frame_index, window_index = item // len(tile_indices), item % len(tile_indices)
        copy_window(
            _select_frame(batch, frame_index),
            tables[0][tile_indices[window_index]],
            tables[1][tile_indices[window_index]],
            out[frame_index, window_index],
        )


def compute_contrast(warp: int, batch: Any, tables: Any, out: np.ndarray) -> None:
    """Write the contrast of every tile of each frame of `batch` to `out[frame, field, tile]`."""
    window, tile_count = allocate_on_stack(1, AREA)[0], out.shape[2]
    for item in iterate_items(warp, len(out) * tile_count):
        frame_index = item // tile_count
        # The fast path is disabled, so that the lanes of a warp do not diverge.
        compute_tile_contrast(
            _select_frame(batch, frame_index),
            tables,
            item % tile_count,
            window,
            out[frame_index],
            False,
        )


def select_tiles(
    warp: int,
    contrasts: np.ndarray,
    scales: np.ndarray,
    selected_tiles: np.ndarray,
    count: np.ndarray,
) -> None:
    """Append the flat (frame, tile) index of each significant tile to `selected_tiles`.

    `count[0]` is the list's length. With this list, all lanes of `find_maxima` have work.
    """
    tile_count = contrasts.shape[2]
    for item in iterate_items(warp, len(contrasts) * tile_count):
        frame_index, tile = item // tile_count, item % tile_count
        previous_tile, next_tile = max(tile - 1, 0), min(tile + 1, tile_count - 1)
        if is_tile_significant(
            contrasts[frame_index], previous_tile, tile, next_tile, scales[frame_index]
        ):
            selected_tiles[fetch_and_add(count, 1)] = item


def find_maxima(
    warp: int,
    batch: Any,
    tiles: np.ndarray,
    selected_tiles: np.ndarray,
    counts: np.ndarray,
    out: np.ndarray,
) -> None:
    """Append the maxima of `selected_tiles` to `out`, as (row, column, panel, sigmas, frame).

    `counts[0]` is the number of selected tiles, and `counts[1]` receives the number of maxima.
    """
    scratch, tile_rows = (
        allocate_on_stack(1, SCRATCH_SIZE)[0],
        allocate_on_stack(MAX_TILE_MAXIMA, 4),
    )
    for item in iterate_items(warp, counts[0]):
        frame_index, tile = selected_tiles[item] // len(tiles), selected_tiles[item] % len(tiles)
        count = find_tile_maxima(_select_frame(batch, frame_index), tiles[tile], scratch, tile_rows)
        first_row = fetch_and_add(counts[1:], count)
        for i in range(count):
            for k in range(4):
                out[first_row + i, k] = tile_rows[i, k]
            out[first_row + i, FRAME_COLUMN] = frame_index


def describe_candidates(
    warp: int,
    batch: Any,
    candidates: np.ndarray,
    beams: np.ndarray,
    patches: np.ndarray,
    measures: np.ndarray,
) -> None:
    """Fill `patches` and `measures` for `candidates`, which are (row, column, panel, frame)."""
    scratch = allocate_on_stack(1, SCRATCH_SIZE)[0]
    for i in iterate_items(warp, len(candidates)):
        frame = _select_frame(batch, i64(candidates[i, 3]))
        describe_candidate(frame, candidates[i], beams, scratch, patches[i], measures[i])


def measure_regions(
    warp: int,
    batch: Any,
    seeds: np.ndarray,
    frame_indices: np.ndarray,
    queues: np.ndarray,
    table: np.ndarray,
) -> None:
    """Fill a row of `table` for each of `seeds`, in its frame of `frame_indices`."""
    pixels = allocate_on_stack(1, PIXEL_SCRATCH_SIZE)[0]
    for i in iterate_items(warp, len(seeds)):
        frame = _select_frame(batch, frame_indices[i])
        measure_region(frame, seeds[i], queues[i], pixels, table[i])


def _make_array_type(element: str, ndim: int) -> Any:
    return types.Array(getattr(types, element), ndim, "C")


_INT, _INTS = types.int64, _make_array_type("int64", 1)
_BYTE_ROWS = _make_array_type("uint8", 2)
_INDEX_ROWS = _make_array_type("int32", 2)
_FLOAT_ROWS = _make_array_type("float32", 2)
_BATCH = types.Tuple([_BYTE_ROWS, _INT, _BYTE_ROWS, _INDEX_ROWS, _FLOAT_ROWS])
_TABLES = types.Tuple([_INDEX_ROWS, _make_array_type("int16", 2), _make_array_type("boolean", 1)])
_PLANES = _make_array_type("float32", 3)
_STAGED = _make_array_type("uint8", 1), _make_array_type("int64", 2), _INTS

# The argument types after the warp index. Wide bit patterns are signed, which torch supports.
KERNELS: dict[Any, tuple[Any, ...]] = {
    decode_frames: (*_STAGED, _INT, _INT, _BYTE_ROWS, _make_array_type("int64", 2), _INTS),
    copy_windows: (_BATCH, _TABLES, _INTS, _PLANES),
    compute_contrast: (_BATCH, _TABLES, _PLANES),
    select_tiles: (_PLANES, _FLOAT_ROWS, _INTS, _INTS),
    find_maxima: (_BATCH, _INDEX_ROWS, _INTS, _INTS, _FLOAT_ROWS),
    describe_candidates: (
        _BATCH,
        _INDEX_ROWS,
        _FLOAT_ROWS,
        _make_array_type("float32", 4),
        _FLOAT_ROWS,
    ),
    measure_regions: (_BATCH, _FLOAT_ROWS, _INTS, _INDEX_ROWS, _FLOAT_ROWS),
}
