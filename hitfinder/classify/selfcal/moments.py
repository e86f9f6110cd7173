"""Statistics of sampled windows, from which a frame's flags and noise are read."""

from typing import Any

import numpy as np
from numba import njit

from hitfinder.classify.pixels.parameters import AREA, WINDOW, f32
from hitfinder.jit import jit_inline, jit_kernel
from hitfinder.simd import (
    broadcast_scalar,
    load_vector,
    minimum,
    reduce_max,
    reduce_sum,
    rotate_lanes,
    select_lanes,
    store_vector,
    unpack_bits,
)

__all__ = ["STATISTIC_NAMES", "compute_window_statistics", "estimate_valid_range"]

STATISTIC_NAMES = (
    "valid",  # share of the window's pixels
    "mean",
    "smooth",  # the pixel variance that would explain the noise of the narrow filter
    "fine",  # the pixel variance from differences between neighbours
    "second",  # central moments
    "third",
    "fourth",
    "least",
    "at_least",  # share of pixels that hold the least value
    "step",  # from the least value to the next
)
(
    VALID_FRACTION,
    MEAN,
    SMOOTHED_VARIANCE,
    PIXEL_VARIANCE,
    SECOND_MOMENT,
    THIRD_MOMENT,
    FOURTH_MOMENT,
    MINIMUM,
    FRACTION_AT_MINIMUM,
    VALUE_STEP,
) = range(len(STATISTIC_NAMES))
_COLUMN_COUNT = len(STATISTIC_NAMES)
_SENTINEL_MAX = 1e30


@jit_kernel
def estimate_valid_range(windows: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Return the valid range `low` to `high`, narrowed to exclude the flag values in `windows`."""
    flat = windows.reshape(-1)
    zero, one = broadcast_scalar(f32(0), WINDOW), broadcast_scalar(f32(1), WINDOW)
    lows, highs = broadcast_scalar(f32(low), WINDOW), broadcast_scalar(f32(high), WINDOW)
    tops = negatives = zero
    for offset in range(0, len(flat), WINDOW):
        values = load_vector(flat, offset, WINDOW)
        values = select_lanes((lows <= values) & (values <= highs), values, zero)
        tops = select_lanes(tops <= values, values, tops)
        negatives = negatives + select_lanes(zero <= values, zero, one)
    if low < 0 and (not reduce_sum(negatives) or _are_negatives_flags(flat, low)):
        low = 0.0
    # A flag that a change of type or gain has moved: a plateau at the top, far above all else.
    top = reduce_max(tops)
    plateau = near = zero
    for offset in range(0, len(flat), WINDOW):
        values = load_vector(flat, offset, WINDOW)
        values = select_lanes(values <= highs, values, zero)
        plateau = plateau + select_lanes(broadcast_scalar(top, WINDOW) <= values, one, zero)
        near = near + select_lanes(broadcast_scalar(top / f32(4), WINDOW) <= values, one, zero)
    if (
        top >= 250
        and reduce_sum(plateau) >= 32
        and reduce_sum(near) < min(1.5 * reduce_sum(plateau), len(flat))
    ):
        high = top * 0.9999
    return low, high


@njit
def _are_negatives_flags(values: np.ndarray, low: float) -> bool:
    """Return True if the negative `values` from `low` up are flags, and not noise.

    Flags have at most two values and fill contiguous gaps. Noise is varied and scattered.
    """
    first = second = f32(0)
    scattered = 0
    for i in range(len(values)):
        if low <= values[i] < 0:
            if first == 0 or values[i] == first:
                first = values[i]
            elif second == 0 or values[i] == second:
                second = values[i]
            else:
                return False
            scattered += values[i - 1] >= 0 and values[i - WINDOW] >= 0
    return scattered < len(values) / 100


@jit_inline
def _keep_first_lanes(lane_count: int, values: Any) -> Any:
    """Return the vector `values` with all but its first `lane_count` lanes set to zero."""
    return select_lanes(
        unpack_bits(broadcast_scalar(np.uint16(2**lane_count - 1), 1)),
        values,
        broadcast_scalar(f32(0), WINDOW),
    )


@jit_kernel(error_model="numpy")
def compute_window_statistics(windows: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return a row of STATISTIC_NAMES for each of `windows`, over values from `low` to `high`.

    The smoothed and the pixel variance are insensitive to gradients and to stripes.
    """
    out = np.zeros((len(windows), _COLUMN_COUNT))
    centred, smoothed = np.empty(AREA, np.float32), np.empty(AREA, np.float32)
    zero, one = broadcast_scalar(f32(0), WINDOW), broadcast_scalar(f32(1), WINDOW)
    huge = broadcast_scalar(f32(_SENTINEL_MAX), WINDOW)
    lows, highs = broadcast_scalar(f32(low), WINDOW), broadcast_scalar(f32(high), WINDOW)
    for n in range(len(windows)):
        window = windows[n]
        sums, counts, minima = zero, zero, huge
        for offset in range(0, AREA, WINDOW):
            values = load_vector(window, offset, WINDOW)
            valid = (lows <= values) & (values <= highs)
            sums, counts = (
                sums + select_lanes(valid, values, zero),
                counts + select_lanes(valid, one, zero),
            )
            minima = minimum(minima, select_lanes(valid, values, huge))
        count = reduce_sum(counts)
        if not count:
            continue
        mean, lowest = reduce_sum(sums) / count, -reduce_max(zero - minima)
        second = third = fourth = ties = zero
        next_values = huge
        for offset in range(0, AREA, WINDOW):
            values = load_vector(window, offset, WINDOW)
            valid = (lows <= values) & (values <= highs)
            kept, floor = select_lanes(valid, values, huge), broadcast_scalar(lowest, WINDOW)
            ties = ties + select_lanes(kept <= floor, one, zero)
            next_values = minimum(next_values, select_lanes(kept <= floor, huge, kept))
            values = select_lanes(valid, values - broadcast_scalar(mean, WINDOW), zero)
            store_vector(centred, offset, values)
            squares = values * values
            second, third = second + squares, third + squares * values
            fourth = fourth + squares * squares
        fine = smooth = zero
        for offset in range(0, AREA - WINDOW, WINDOW):
            down = load_vector(centred, offset, WINDOW) - load_vector(
                centred, offset + WINDOW, WINDOW
            )
            fine = fine + (down - rotate_lanes(down, 1)) * (down - rotate_lanes(down, 1))
            if offset < AREA - 2 * WINDOW:
                middle = load_vector(centred, offset + WINDOW, WINDOW)
                rows = load_vector(centred, offset, WINDOW) + middle + middle
                rows = rows + load_vector(centred, offset + 2 * WINDOW, WINDOW)
                pairs = rows + rotate_lanes(rows, 1)
                store_vector(smoothed, offset, pairs + rotate_lanes(pairs, 1))
        for offset in range(
            0, 10 * WINDOW, WINDOW
        ):  # four pixels apart, smoothed noise is independent
            down = load_vector(smoothed, offset, WINDOW) - load_vector(
                smoothed, offset + 4 * WINDOW, WINDOW
            )
            smooth = smooth + (down - rotate_lanes(down, 4)) * (down - rotate_lanes(down, 4))
        share, row = count / AREA, out[n]
        row[VALID_FRACTION], row[MEAN], row[MINIMUM], row[FRACTION_AT_MINIMUM] = (
            share,
            mean,
            lowest,
            reduce_sum(ties) / count,
        )
        row[SMOOTHED_VARIANCE] = reduce_sum(_keep_first_lanes(10, smooth)) / (
            10 * 10 * 4 * 36 * share
        )
        row[PIXEL_VARIANCE] = reduce_sum(_keep_first_lanes(15, fine)) / (15 * 15 * 4 * share)
        row[SECOND_MOMENT], row[THIRD_MOMENT] = (
            reduce_sum(second) / count,
            reduce_sum(third) / count,
        )
        row[FOURTH_MOMENT], row[VALUE_STEP] = (
            reduce_sum(fourth) / count,
            -reduce_max(zero - next_values) - lowest,
        )
    return out
