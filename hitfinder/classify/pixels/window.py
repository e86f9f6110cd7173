"""Background subtraction in one window of pixels, shared by the CPU and the GPU.

A float32 `scratch` array holds three planes of one window: its photons, each pixel's state, and
space for a filtered copy.
"""

import math
from typing import Any

import numpy as np

from hitfinder.classify.pixels.parameters import (
    AREA,
    GAIN,
    HIGH,
    LOW,
    OFFSET,
    READ_VARIANCE,
    WINDOW,
    f32,
    i64,
)
from hitfinder.classify.pixels.read import UINT8_INDEX, make_lane_mask, read_window
from hitfinder.jit import jit_helper, jit_inline
from hitfinder.simd import (
    broadcast_scalar,
    load_vector,
    maximum,
    minimum,
    reduce_sum,
    select_lanes,
    store_vector,
)

__all__ = [
    "OVERLOAD",
    "SCRATCH_SIZE",
    "STATE_OFFSET",
    "VALID",
    "WORK_OFFSET",
    "compute_significance",
    "load_background_subtracted",
]

STATE_OFFSET, WORK_OFFSET, SCRATCH_SIZE = AREA, 2 * AREA, 3 * AREA
MASKED, VALID, OVERLOAD = 0.0, 1.0, 2.0
_FLAGGED = -1.0  # outside the valid range: a gap, a bad pixel or an overload
_CENTRE = (WINDOW - 1) / 2
_COLUMN_OFFSETS = np.arange(WINDOW, dtype=np.float32) - _CENTRE
_MAX_PHOTONS = 1e12  # squares stay finite in float32


@jit_helper
def compute_significance(excess: float, expected: float) -> float:
    """Return the sigmas of an `excess` over an `expected` Poisson count.

    The result is corrected for skew, so it holds at a fraction of a photon.
    """
    return f32(3) * (math.sqrt(max(expected + f32(2 / 3) * excess, f32(0))) - math.sqrt(expected))


@jit_inline
def _broadcast_row(value: float) -> Any:
    """Return a float32 vector with `value` in each lane of a window row."""
    return broadcast_scalar(f32(value), WINDOW)


@jit_helper
def _load_photons(frame: Any, top: int, left: int, panel: int, scratch: np.ndarray) -> float:
    """Write the photons and states of the window at (`top`, `left`) on `panel` to `scratch`.

    Return the number of unmasked pixels outside the valid range.
    """
    raw, dtype_index, valid_mask, bounds, scale = frame
    read_window(raw, dtype_index, valid_mask.shape, top, left, scratch)
    read_window(valid_mask, UINT8_INDEX, valid_mask.shape, top, left, scratch[STATE_OFFSET:])
    start, stop = max(bounds[panel, 2] - left, 0), min(bounds[panel, 3] - left, WINDOW)
    low = _broadcast_row(scale[LOW])
    high = _broadcast_row(scale[HIGH])
    offset = _broadcast_row(scale[OFFSET])
    inverse_gain = _broadcast_row(f32(1) / scale[GAIN])
    flagged_count = zero = _broadcast_row(0.0)
    for row in range(WINDOW):
        panel_bits = (
            (1 << stop) - (1 << start) if bounds[panel, 0] <= top + row < bounds[panel, 1] else 0
        )
        index = row * WINDOW
        values = load_vector(scratch, index, WINDOW)
        is_unmasked = make_lane_mask(panel_bits) & (
            zero < load_vector(scratch, STATE_OFFSET + index, WINDOW)
        )
        is_valid = is_unmasked & (low <= values) & (values <= high)
        photons = maximum(
            minimum((values - offset) * inverse_gain, _broadcast_row(_MAX_PHOTONS)),
            _broadcast_row(-_MAX_PHOTONS),
        )
        flags = select_lanes(
            is_valid, zero, select_lanes(is_unmasked, _broadcast_row(_FLAGGED), zero)
        )
        store_vector(scratch, index, select_lanes(is_valid, photons, zero))
        store_vector(
            scratch, STATE_OFFSET + index, select_lanes(is_valid, _broadcast_row(VALID), flags)
        )
        flagged_count = flagged_count - flags
    return reduce_sum(flagged_count)


@jit_helper
def _subtract_background(scratch: np.ndarray) -> tuple[float, float]:
    """Subtract a sigma-clipped plane fit from `scratch`; return its mean and residual variance."""
    background = slope_y = slope_x = variance = f32(0)
    clip_limit, previous_count = f32(1e30), f32(-1)
    zero, x = _broadcast_row(0.0), load_vector(_COLUMN_OFFSETS, 0, WINDOW)
    for iteration in range(12):
        counts = sums = squares = sum_y = sum_yy = zero
        plane = _broadcast_row(background) + _broadcast_row(slope_x) * x
        for row in range(WINDOW):
            y = f32(row) - f32(_CENTRE)
            residual = load_vector(scratch, row * WINDOW, WINDOW) - (
                plane + _broadcast_row(slope_y * y)
            )
            is_inlier = zero < load_vector(scratch, STATE_OFFSET + row * WINDOW, WINDOW)
            is_inlier = (
                is_inlier
                & (residual < _broadcast_row(clip_limit))
                & (_broadcast_row(-clip_limit) < residual)
            )
            residual = select_lanes(is_inlier, residual, zero)
            counts, sums = (
                counts + select_lanes(is_inlier, _broadcast_row(1.0), zero),
                sums + residual,
            )
            squares, sum_y = squares + residual * residual, sum_y + residual * _broadcast_row(y)
            sum_yy = sum_yy + select_lanes(is_inlier, _broadcast_row(y * y), zero)
        inlier_count = reduce_sum(counts)
        if inlier_count < 1:
            break
        step = reduce_sum(sums) / inlier_count
        background += step
        variance = max(reduce_sum(squares) / inlier_count - step * step, f32(0))
        if iteration >= 1:  # a bright spot would tilt the first fit
            slope_y += reduce_sum(sum_y) / (reduce_sum(sum_yy) + f32(20))
            slope_x += reduce_sum(sums * x) / (reduce_sum(counts * x * x) + f32(20))
        if iteration >= 2 and abs(inlier_count - previous_count) <= 1:
            break
        clip_limit = f32(2.8) * math.sqrt(max(variance, background)) + f32(1.2)
        previous_count = inlier_count
    plane = _broadcast_row(background) + _broadcast_row(slope_x) * x
    for row in range(WINDOW):
        index, y = row * WINDOW, f32(row) - f32(_CENTRE)
        residual = load_vector(scratch, index, WINDOW) - (plane + _broadcast_row(slope_y * y))
        store_vector(
            scratch,
            index,
            select_lanes(zero < load_vector(scratch, STATE_OFFSET + index, WINDOW), residual, zero),
        )
    return background, variance


@jit_helper
def _resolve_overloads(scratch: np.ndarray, min_photons: float) -> None:
    """Mark each flagged pixel in `scratch` as an overload or as masked.

    It is an overload if the nearest valid pixels, on at least three sides, all exceed
    `min_photons`. Others, such as gaps, are masked.
    """
    for i in range(AREA):
        if scratch[STATE_OFFSET + i] != _FLAGGED:
            continue
        side_count, bright_count, highest, span = 0, 0, f32(0), 0
        for side in range(4):
            dy, dx = (side - 1) * (1 - side % 2), (side - 2) * (side % 2)
            y, x = (i >> 4) + dy, (i & 15) + dx
            while 0 <= y < WINDOW and 0 <= x < WINDOW:
                j = y * WINDOW + x
                if scratch[STATE_OFFSET + j] == VALID:
                    side_count += 1
                    bright_count += scratch[j] > min_photons
                    highest = max(highest, scratch[j])
                if scratch[STATE_OFFSET + j] == VALID or scratch[STATE_OFFSET + j] == MASKED:
                    break
                y, x, span = y + dy, x + dx, span + 1
        if bright_count >= 3 and bright_count == side_count and span < WINDOW:
            scratch[i], scratch[STATE_OFFSET + i] = f32(1.5) * highest, OVERLOAD
    for i in range(AREA):
        scratch[STATE_OFFSET + i] = max(scratch[STATE_OFFSET + i], f32(MASKED))
    # A cluster's centre was estimated from distant, dimmer pixels; raise it to its neighbours.
    for i in range(WINDOW + 1, AREA - WINDOW - 1):
        if scratch[STATE_OFFSET + i] == OVERLOAD:
            for j in (i - WINDOW, i - 1, i + 1, i + WINDOW):
                scratch[i] = max(scratch[i], scratch[j])


@jit_helper
def load_background_subtracted(
    frame: Any, top: int, left: int, panel: int, scratch: np.ndarray
) -> tuple[float, float, float]:
    """Write the background-subtracted photons of the window at (`top`, `left`) to `scratch`.

    Masked pixels are zero. Return (background, variance for significance, measured variance). The
    measured variance is used only where it clearly exceeds the noise model's, as on an edge or a
    ring, because 256 pixels give a poor estimate.
    """
    flagged_count = _load_photons(frame, i64(top), i64(left), panel, scratch)
    background, measured_variance = _subtract_background(scratch)
    variance = max(max(background, f32(0.8) * measured_variance), frame[4][READ_VARIANCE])
    if flagged_count:
        _resolve_overloads(scratch, f32(3) * math.sqrt(variance) + f32(2))
    return background, variance, measured_variance
