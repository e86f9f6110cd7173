"""Smoothed values read directly from a frame. The CPU and the GPU both run this code."""

from typing import Any

import numpy as np

from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.parameters import WINDOW, f32, i64
from hitfinder.classify.pixels.read import UINT8_INDEX
from hitfinder.classify.pixels.window import compute_significance
from hitfinder.jit import jit_helper
from hitfinder.simd import (
    broadcast_scalar,
    load_rows,
    load_vector,
    maximum,
    minimum,
    reduce_sum,
    select_lanes,
)

__all__ = ["compute_isolation_z", "read_smoothed"]

_LANE_INDICES = np.arange(WINDOW, dtype=np.float32)
_MAX_PHOTONS = 1e12
# Row and column offsets of half a circle with a radius of 3 to 3.2 pixels, coarsely spaced first
_RIM_ROWS = np.array([0, 3, 2, 2, 1, 3, 3, 1])
_RIM_COLUMNS = np.array([3, 0, 2, -2, 3, 1, -1, -3])
_MIN_RIM_DROP = 0.35  # of the height; on a ridge of any direction, the rim drops by less


@jit_helper
def read_smoothed(frame: Any, row: int, column: int, panel: int, step: int, level: float) -> float:
    """Return the mean photons above `level` under a triangular filter of half width `step`.

    Filters that are `step` (at most 8) pixels apart sum to a constant, so a lattice of them
    preserves intensities and centroids. Masked, flagged and off-panel pixels count as `level`.
    """
    raw, dtype_index, valid_mask, bounds, scale = frame
    zero, inverse_gain = (
        broadcast_scalar(f32(0), WINDOW),
        broadcast_scalar(f32(1) / scale[p.GAIN], WINDOW),
    )
    low, high = broadcast_scalar(scale[p.LOW], WINDOW), broadcast_scalar(scale[p.HIGH], WINDOW)
    background = broadcast_scalar(scale[p.OFFSET] + level * scale[p.GAIN], WINDOW)
    left = broadcast_scalar(f32(bounds[panel, 2] - column), WINDOW)
    right = broadcast_scalar(f32(bounds[panel, 3] - column), WINDOW)
    sums = zero
    if valid_mask.size < WINDOW:
        return f32(0)
    for y in range(max(row - step + 1, bounds[panel, 0]), min(row + step, bounds[panel, 1])):
        centre = y * valid_mask.shape[1] + column
        start = min(max(centre - step + 1, 0), valid_mask.size - WINDOW)
        x = load_vector(_LANE_INDICES, 0, WINDOW) + broadcast_scalar(f32(start - centre), WINDOW)
        values = load_rows(raw, start, 0, 1, dtype_index, zero)[0]
        is_valid = (
            (zero < load_rows(valid_mask, start, 0, 1, UINT8_INDEX, zero)[0])
            & (left <= x)
            & (x < right)
        )
        is_valid = is_valid & (low <= values) & (values <= high)
        weights = maximum(broadcast_scalar(f32(step), WINDOW) - maximum(x, zero - x), zero)
        photons = minimum(
            (values - background) * inverse_gain, broadcast_scalar(f32(_MAX_PHOTONS), WINDOW)
        )
        photons = maximum(photons, broadcast_scalar(f32(-_MAX_PHOTONS), WINDOW))
        row_weight = broadcast_scalar(f32(step - abs(y - row)), WINDOW)
        sums = sums + select_lanes(is_valid, weights * photons, zero) * row_weight
    return reduce_sum(sums) / f32(step * step * step * step)


@jit_helper
def compute_isolation_z(frame: Any, row: int, column: int, panel: int, level: float) -> float:
    """Return the sigmas by which (`row`, `column`) exceeds the highest value 3 pixels away.

    The result is 0 below CANDIDATE_SIGMAS, or on a ridge. This needs no smooth background, so it
    finds compact spots next to sharp rings and edges. `level` is the background in photons.
    """
    row, column, panel, step = i64(row), i64(column), i64(panel), i64(2)
    centre = read_smoothed(frame, row, column, panel, step, level)
    highest, lowest, z = f32(-1e30), f32(1e30), f32(0)
    for index in range(2 * len(_RIM_ROWS)):
        sign = 1 - 2 * (index % 2)
        y, x = row + sign * _RIM_ROWS[index // 2], column + sign * _RIM_COLUMNS[index // 2]
        value = read_smoothed(frame, y, x, panel, step, level)
        highest, lowest = max(highest, value), min(lowest, value)
        excess = (centre - highest) * f32(p.NARROW_WEIGHT / p.NARROW_STEP)
        z = compute_significance(
            excess, max(level + highest, frame[4][p.READ_VARIANCE]) * f32(p.NARROW_AREA)
        )
        if z < f32(p.CANDIDATE_SIGMAS):
            return f32(0)
    return z if centre - highest >= f32(_MIN_RIM_DROP) * (centre - lowest) else f32(0)
