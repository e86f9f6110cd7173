"""The search for local maxima in high-contrast tiles, shared by the CPU and the GPU."""

import math
from typing import Any

import numpy as np

from hitfinder.classify.pixels.parameters import (
    AREA,
    BROAD,
    BROAD_AREA,
    CANDIDATE_SIGMAS,
    COLUMN,
    GAIN,
    HALO,
    MAX_TILE_MAXIMA,
    MEAN,
    NARROW,
    NARROW_AREA,
    NARROW_STEP,
    NARROW_WEIGHT,
    OFFSET,
    PANEL,
    READ_VARIANCE,
    ROW,
    TILE,
    WINDOW,
    f32,
    i64,
)
from hitfinder.classify.pixels.smoothing import compute_isolation_z
from hitfinder.classify.pixels.window import (
    WORK_OFFSET,
    compute_significance,
    load_background_subtracted,
)
from hitfinder.jit import jit_helper

__all__ = [
    "apply_broad_filter",
    "apply_narrow_filter",
    "compute_broad_z",
    "compute_narrow_z",
    "find_tile_maxima",
    "is_tile_significant",
]


@jit_helper
def compute_narrow_z(excess: float, variance: float) -> float:
    """Return the sigmas of the narrow filter's `excess`, for a per-pixel `variance`."""
    return compute_significance(excess / f32(NARROW_STEP), variance * f32(NARROW_AREA))


@jit_helper
def compute_broad_z(excess: float, variance: float) -> float:
    """Return the sigmas of the broad filter's `excess`, for a per-pixel `variance`."""
    return compute_significance(excess, variance * f32(BROAD_AREA))


@jit_helper
def apply_narrow_filter(window: np.ndarray, index: int) -> float:
    """Return the 3 x 3 binomial filter's response at the flat `index` of `window`."""
    corner = np.uint64(index - WINDOW - 1)  # unsigned, so that loops over this vectorise
    value = f32(0)
    for y in range(3):
        for x in range(3):
            value += f32((1 + y % 2) * (1 + x % 2)) * window[corner + np.uint64(y * WINDOW + x)]
    return value


@jit_helper
def apply_broad_filter(window: np.ndarray, index: int) -> float:
    """Return the sum of the 5 x 5 pixels centred on the flat `index` of `window`."""
    corner = np.uint64(index - 2 * WINDOW - 2)
    value = f32(0)
    for y in range(5):
        for x in range(5):
            value += window[corner + np.uint64(y * WINDOW + x)]
    return value


@jit_helper
def is_tile_significant(
    contrast: np.ndarray, previous_index: int, tile_index: int, next_index: int, scale: np.ndarray
) -> bool:
    """Return True if a filter maximum of tile `tile_index` reaches the candidate threshold.

    The background is estimated from the means in `contrast` of this tile and its neighbours
    `previous_index` and `next_index`, with the gain and offset in `scale`.
    """
    # A spot raises its own tile's mean; a slope never raises it above both neighbours'.
    mean = min(
        contrast[MEAN, tile_index], max(contrast[MEAN, previous_index], contrast[MEAN, next_index])
    )
    inverse_gain = f32(1) / scale[GAIN]
    variance = max((mean - scale[OFFSET]) * inverse_gain, scale[READ_VARIANCE])
    narrow = compute_narrow_z(
        (contrast[NARROW, tile_index] - f32(NARROW_WEIGHT) * mean) * inverse_gain, variance
    )
    broad = compute_broad_z(
        (contrast[BROAD, tile_index] - f32(BROAD_AREA) * mean) * inverse_gain, variance
    )
    return max(narrow, broad) >= f32(CANDIDATE_SIGMAS)


@jit_helper
def _is_local_maximum(scratch: np.ndarray, index: int) -> bool:
    """Return True if `scratch[index]` is the maximum of its 3 x 3 neighbourhood."""
    for step in (1, WINDOW - 1, WINDOW, WINDOW + 1):  # ties go to the first pixel
        if scratch[index - step] >= scratch[index] or scratch[index + step] > scratch[index]:
            return False
    return True


@jit_helper
def find_tile_maxima(frame: Any, tile: np.ndarray, scratch: np.ndarray, out: np.ndarray) -> int:
    """Write the significant maxima in `tile` to `out`, and return their count.

    Each row is (row, column, panel, sigmas). Sigmas are negative for a maximum that only the broad
    filter detects.
    """
    background, variance, _ = load_background_subtracted(
        frame, tile[ROW], tile[COLUMN], tile[PANEL], scratch
    )
    for i in range(WINDOW + 1, AREA - WINDOW - 1):
        scratch[WORK_OFFSET + i] = apply_narrow_filter(scratch, i)
    count = 0
    # A sharp ring or an edge inflates the window's variance, which would hide a spot beside it.
    modelled_variance = max(background, frame[4][READ_VARIANCE])
    is_rough = variance > f32(2) * modelled_variance
    # A cheap bound, below the exact one
    lower_bound = f32(CANDIDATE_SIGMAS * 6 * 0.9) * math.sqrt(
        modelled_variance if is_rough else variance
    )
    for y in range(HALO, HALO + TILE):
        for i in range(y * WINDOW + HALO, y * WINDOW + HALO + TILE):
            if (
                scratch[WORK_OFFSET + i] > lower_bound
                and count < MAX_TILE_MAXIMA
                and _is_local_maximum(scratch, WORK_OFFSET + i)
            ):
                sigmas = compute_narrow_z(scratch[WORK_OFFSET + i], variance)
                if is_rough and sigmas < f32(CANDIDATE_SIGMAS):
                    row, column = tile[ROW] + (i >> 4), tile[COLUMN] + (i & 15)
                    sigmas = compute_isolation_z(frame, row, column, i64(tile[PANEL]), background)
                if sigmas >= f32(CANDIDATE_SIGMAS):
                    _store_maximum(out, count, tile, i, sigmas)
                    count += 1
    if count:
        return count
    for i in range(HALO * WINDOW + HALO, AREA - HALO * WINDOW - HALO):
        scratch[WORK_OFFSET + i] = apply_broad_filter(scratch, i)
    best_index = HALO * WINDOW + HALO
    for y in range(HALO, HALO + TILE):
        for i in range(y * WINDOW + HALO, y * WINDOW + HALO + TILE):
            if scratch[WORK_OFFSET + i] > scratch[WORK_OFFSET + best_index]:
                best_index = i
    sigmas = compute_broad_z(scratch[WORK_OFFSET + best_index], variance)
    _store_maximum(out, 0, tile, best_index, -sigmas)
    return 1 if sigmas >= f32(CANDIDATE_SIGMAS) else 0


@jit_helper
def _store_maximum(
    out: np.ndarray, out_row: int, tile: np.ndarray, index: int, sigmas: float
) -> None:
    """Write the maximum at the flat window `index` of `tile` to `out[out_row]`."""
    out[out_row, ROW] = tile[ROW] + index // WINDOW
    out[out_row, COLUMN] = tile[COLUMN] + index % WINDOW
    out[out_row, PANEL] = tile[PANEL]
    out[out_row, 3] = sigmas
