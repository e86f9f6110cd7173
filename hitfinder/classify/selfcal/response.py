"""The noise model: checked against every frame, and estimated where it does not fit.

A gain that is too high hides every spot, so none is accepted unchecked, not even a declared one.
The kernels use loops over lists of window indices, which compile far faster than array
expressions. `work` is scratch space with an element for each window.
"""

import math

import numpy as np

from hitfinder.classify.order_statistics import compute_quantile, sort_indices
from hitfinder.classify.pixels.parameters import MIN_VARIANCE
from hitfinder.classify.selfcal.moments import (
    FOURTH_MOMENT,
    FRACTION_AT_MINIMUM,
    MEAN,
    MINIMUM,
    PIXEL_VARIANCE,
    SECOND_MOMENT,
    SMOOTHED_VARIANCE,
    THIRD_MOMENT,
    VALID_FRACTION,
    VALUE_STEP,
)
from hitfinder.classify.selfcal.single_photons import MAX_GAIN_SIGMAS
from hitfinder.jit import jit_helper, jit_inline, jit_kernel

__all__ = ["fit_response", "has_unphysical_noise"]

Fit = tuple[float, float, float]  # gain, offset, read noise
Table = tuple[np.ndarray, np.ndarray]  # [column, window]: statistics and derived columns; `work`

_MIN_WINDOW_COUNT = 12
_MIN_VALID_FRACTION = 0.75
_SPARSE_FRACTION = 0.7  # of a window's pixels at its minimum: it shows single photons
_VARIANCE_TOLERANCE = 1.17  # the network is trained to tolerate this ratio
# Spots and faults only ever add variance, so a low quantile is taken and its bias divided out.
_QUANTILE, _SMOOTHED_BIAS, _PIXEL_BIAS, _MEDIAN_BIAS = 0.35, 0.865, 0.95, 0.97
_MIN_QUIET_WINDOWS = 4
_QUIET_VARIANCE_RATIO = 4.0
_MAX_PHOTON_SIGMAS = 80.0  # over the quiet windows' noise; a higher "photon" is a spot
_MAX_PHOTON_BLUR = 2.5
_MAX_BLUR = 10.0  # behind a phosphor
_MAX_REFITS = 4

# Columns that are derived from the statistics. Blur is the smoothed over the pixel variance.
_BLUR, _SCALED_PIXEL_VARIANCE, _SKEW_GAIN, _SPARSE_GAIN, _COLUMN_COUNT = range(
    VALUE_STEP + 1, VALUE_STEP + 6
)


@jit_helper
def _get_quantile(table: Table, windows: np.ndarray, column: int, fraction: float) -> float:
    """Return the quantile `fraction` of `column` of `table`, over the indices `windows`."""
    columns, work = table
    for position in range(len(windows)):
        work[position] = columns[column, windows[position]]
    return compute_quantile(work[: len(windows)], fraction)


@jit_helper
def _compute_variance_ratio(
    table: Table, windows: np.ndarray, column: int, gain: float, offset: float
) -> float:
    """Return the measured variance in `column` over that which `gain` and `offset` predict."""
    columns, work = table
    for position in range(len(windows)):
        level = max(columns[MEAN, windows[position]] - offset, 1e-3 * gain)
        work[position] = columns[column, windows[position]] / (gain * level)
    return compute_quantile(work[: len(windows)], _QUANTILE) / _SMOOTHED_BIAS


@jit_helper
def _is_model_consistent(
    table: Table, windows: np.ndarray, column: int, gain: float, offset: float
) -> bool:
    """Return whether the model holds in both the dim and the bright half of sorted `windows`."""
    half = len(windows) // 2
    tolerance = _VARIANCE_TOLERANCE + 0.6 / math.sqrt(half)
    for part in (windows[:half], windows[half:]):
        if (
            not 1 / tolerance
            < _compute_variance_ratio(table, part, column, gain, offset)
            < tolerance
        ):
            return False
    return True


@jit_inline
def _get_median_level(table: Table, windows: np.ndarray) -> float:
    return table[0][MEAN, windows[len(windows) // 2]]


@jit_inline
def _estimate_variance(table: Table, windows: np.ndarray) -> float:
    return _get_quantile(table, windows, SMOOTHED_VARIANCE, _QUANTILE) / _SMOOTHED_BIAS


@jit_helper
def _fit_offset(table: Table, windows: np.ndarray, gain: float) -> float:
    """Return the offset that makes `gain` fit the sorted `windows`."""
    level = _get_median_level(table, windows)
    offset = level - _estimate_variance(table, windows) / gain
    for _ in range(3):
        ratio = _compute_variance_ratio(table, windows, SMOOTHED_VARIANCE, gain, offset)
        offset -= (min(max(ratio, 0.5), 2.0) - 1) * max(level - offset, 0.0)
    return offset


@jit_inline
def _is_dark(table: Table, dim: np.ndarray, bright: np.ndarray, gain: float, offset: float) -> bool:
    """Return whether `dim` and `bright` windows hold read noise and under one photon a pixel."""
    low, high = _get_median_level(table, dim), _get_median_level(table, bright)
    floor = _estimate_variance(table, dim)
    is_resolvable = floor < gain**2 < MAX_GAIN_SIGMAS**2 * floor
    if not (is_resolvable and high - low < gain and abs(low - offset) < gain):
        return False
    # Photons add their gain times as much to the third moment as to the variance.
    third_moment = _get_quantile(table, bright, THIRD_MOMENT, 0.5)
    if third_moment > 1.5 * gain * _get_quantile(table, bright, SECOND_MOMENT, 0.5):
        return False
    rise = _estimate_variance(table, bright) - floor
    third_moment_rise = third_moment - _get_quantile(table, dim, THIRD_MOMENT, 0.5)
    return rise < 0.4 * floor or third_moment_rise > rise * gain / 4


@jit_helper
def _fit_dense_windows(table: Table, windows: np.ndarray, gain: float, offset: float) -> Fit:
    """Return the fit to `windows` with more than a few photons, which it reorders."""
    columns, work = table
    # Rings and streaks raise the smoothed variance far more than that between neighbours.
    max_blur = 3 * min(max(_get_quantile(table, windows, _BLUR, 0.2), 0.8), _MAX_BLUR)
    count = 0
    for position in range(len(windows)):
        if columns[_BLUR, windows[position]] < max_blur:
            windows[count], windows[position] = windows[position], windows[count]
            count += 1
    windows = windows[: count if count >= _MIN_WINDOW_COUNT else len(windows)]
    sort_indices(windows, columns[MEAN])
    step = _get_quantile(table, windows, VALUE_STEP, 0.2)  # one count, perhaps scaled
    for trial_gain, trial_offset in ((gain, offset), (step, 0.0)):
        for column in (SMOOTHED_VARIANCE, _SCALED_PIXEL_VARIANCE):
            if _is_model_consistent(table, windows, column, trial_gain, trial_offset):
                return trial_gain, trial_offset, 0.0

    third = len(windows) // 3
    dim, bright = windows[:third], windows[len(windows) - third :]
    if _is_dark(table, dim, bright, gain, offset):
        # The levels differ by common mode, which adds no variance, so no slope is fitted.
        read_noise = math.sqrt(_estimate_variance(table, windows))
        for position in range(len(windows)):
            variance = columns[SMOOTHED_VARIANCE, windows[position]] / _MEDIAN_BIAS
            work[position] = columns[MEAN, windows[position]] - variance / gain
        return gain, compute_quantile(work[: len(windows)], 0.5), read_noise
    level_range = _get_median_level(table, bright) - _get_median_level(table, dim)
    floor = _estimate_variance(table, dim)
    rise = _estimate_variance(table, bright) - floor
    if rise > floor * (0.1 + 2 / math.sqrt(third)) and level_range > 0:
        gain = rise / level_range
        for _ in range(3):
            offset = _fit_offset(table, dim, gain)
            ratio = _compute_variance_ratio(table, bright, SMOOTHED_VARIANCE, gain, offset)
            gain *= 1 + (min(max(ratio, 0.5), 2.0) - 1) * min((rise + floor) / rise, 1.5)
        return gain, _fit_offset(table, dim, gain), 0.0
    # A flat background has no slope to give the gain. Photons still skew the noise by it.
    sigma = math.sqrt(_get_quantile(table, windows, SMOOTHED_VARIANCE, 0.5))
    skew_gain = _get_quantile(table, windows, _SKEW_GAIN, 0.5)
    if not skew_gain / 1.5 < gain < 8 * sigma or not _is_model_consistent(
        table, windows, SMOOTHED_VARIANCE, gain, _fit_offset(table, windows, gain)
    ):
        gain = max(skew_gain, sigma / 100)
    return gain, _fit_offset(table, windows, gain), 0.0


@jit_helper
def _fit_windows(
    table: Table, windows: np.ndarray, selection: np.ndarray, gain: float, offset: float
) -> Fit:
    """Return the fit to the usable `windows`. `selection` is scratch space for their indices."""
    columns = table[0]
    dense_count, sparse_start, max_step = 0, len(selection), 0.0
    for window in windows:
        max_step = max(max_step, columns[VALUE_STEP, window])
        if columns[FRACTION_AT_MINIMUM, window] >= _SPARSE_FRACTION:
            sparse_start -= 1
            selection[sparse_start] = window
        elif columns[SMOOTHED_VARIANCE, window] > 0 and columns[FOURTH_MOMENT, window] < 1e300:
            selection[dense_count] = window
            dense_count += 1
    sparse = selection[sparse_start:]
    if dense_count >= _MIN_WINDOW_COUNT and 2 * dense_count >= len(sparse):
        return _fit_dense_windows(table, selection[:dense_count], gain, offset)
    if len(sparse) >= _MIN_WINDOW_COUNT:
        photon = _get_quantile(table, sparse, _SPARSE_GAIN, 0.4)
        step = _get_quantile(table, sparse, VALUE_STEP, 0.4)
        minimum = _get_quantile(table, sparse, MINIMUM, 0.5)
        if 0.7 < photon / gain < 1.4 and abs(offset - minimum) < 0.1 * gain:
            return gain, offset, 0.0
        return (step if 0.7 < photon / step < 1.4 else photon), minimum, 0.0
    # Too dark to measure. A lower gain errs toward keeping.
    return (min(gain, 1.4 * max_step) if len(windows) else gain), offset, 0.0


@jit_inline
def _are_single_photons(table: Table, quiet: np.ndarray, others: np.ndarray, gain: float) -> bool:
    """Return whether single photons explain why the `others` are noisier than `quiet` windows.

    They are neither as wide nor as high as spots.
    """
    if gain**2 > _MAX_PHOTON_SIGMAS**2 * _get_quantile(table, quiet, SECOND_MOMENT, 0.2):
        return False
    max_blur = _MAX_PHOTON_BLUR * max(_get_quantile(table, quiet, _BLUR, 0.2), 1.0)
    return not len(others) or _get_quantile(table, others, _BLUR, 0.5) < max_blur


@jit_inline
def _make_finite(value: float) -> float:
    """Return `value` as a finite number; NaN sorts last."""
    return max(value, -1e300) if value < 1e300 else 1e300


@jit_kernel(error_model="numpy")
def fit_response(statistics: np.ndarray, gain: float, offset: float) -> Fit:
    """Return `gain` and `offset` if `statistics` confirm them, or else better ones.

    The third value is the read noise where common mode makes it matter, and otherwise 0.

    Where spots or rings fill most windows, they are fitted as huge photons. The few windows
    between them are then far quieter than that fit allows, and the fit is repeated on those.
    """
    size = max(len(statistics), 2 * _MIN_WINDOW_COUNT)
    table = columns, _ = np.empty((_COLUMN_COUNT, size)), np.empty(size)
    lists = np.empty((3, size), np.int64)
    windows, repeated, selection, count = lists[0], lists[1], lists[2], 0
    for index in range(len(statistics)):
        row = statistics[index]
        for column in range(len(row)):
            columns[column, index] = _make_finite(row[column])
        columns[_BLUR, index] = _make_finite(row[SMOOTHED_VARIANCE] / (row[PIXEL_VARIANCE] + 1e-30))
        scaled_variance = row[PIXEL_VARIANCE] * (_SMOOTHED_BIAS / _PIXEL_BIAS)
        columns[_SCALED_PIXEL_VARIANCE, index] = _make_finite(scaled_variance)
        columns[_SKEW_GAIN, index] = _make_finite(row[THIRD_MOMENT] / row[SECOND_MOMENT])
        columns[_SPARSE_GAIN, index] = _make_finite(row[SECOND_MOMENT] / (row[MEAN] - row[MINIMUM]))
        windows[count] = index
        count += row[VALID_FRACTION] > _MIN_VALID_FRACTION and row[FRACTION_AT_MINIMUM] < 1

    fit = _fit_windows(table, windows[:count], selection, gain, offset)
    for _ in range(_MAX_REFITS):
        quiet_count = 0
        for position in range(count):
            window = windows[position]
            modelled = fit[0] * max(columns[MEAN, window] - fit[1], MIN_VARIANCE * fit[0])
            measured = max(columns[SMOOTHED_VARIANCE, window], columns[PIXEL_VARIANCE, window])
            if measured < modelled / _QUIET_VARIANCE_RATIO:
                windows[quiet_count], windows[position] = window, windows[quiet_count]
                quiet_count += 1
        if quiet_count < _MIN_QUIET_WINDOWS or 25 * quiet_count < count:
            break
        if _are_single_photons(table, windows[:quiet_count], windows[quiet_count:count], fit[0]):
            break
        count, repeated_count = quiet_count, max(quiet_count, 2 * _MIN_WINDOW_COUNT)
        for position in range(repeated_count):
            repeated[position] = windows[position % count]
        refit = _fit_windows(table, repeated[:repeated_count], selection, gain, offset)
        fit = refit if refit[0] < fit[0] else fit
    return fit


@jit_kernel(error_model="numpy")
def has_unphysical_noise(statistics: np.ndarray) -> bool:
    """Return whether `statistics` show noise of a kind that photons and read-out do not make."""
    columns, count = np.empty((_COLUMN_COUNT, len(statistics))), 0
    blurs, slopes, skews, kurtoses, spans = (
        columns[0],
        columns[1],
        columns[2],
        columns[3],
        columns[4],
    )
    for row in statistics:
        second = row[SECOND_MOMENT]
        pixel_variance = row[PIXEL_VARIANCE] + 1e-6 * second
        blurs[count] = _make_finite(row[SMOOTHED_VARIANCE] / pixel_variance)
        slopes[count] = _make_finite(second / pixel_variance)
        skews[count] = _make_finite(row[THIRD_MOMENT] / (second * math.sqrt(second)))
        kurtoses[count] = _make_finite(row[FOURTH_MOMENT] / (second * second) - 3)
        spans[count] = _make_finite(second / (row[VALUE_STEP] * row[VALUE_STEP]))
        is_dense = row[FRACTION_AT_MINIMUM] < _SPARSE_FRACTION
        count += row[VALID_FRACTION] > _MIN_VALID_FRACTION and is_dense
    if count < _MIN_WINDOW_COUNT or 2 * count < len(statistics):
        return False
    is_sloping = compute_quantile(slopes[:count], 0.5) > 1.5
    is_bounded = compute_quantile(kurtoses[:count], 0.5) < -0.8 and not is_sloping
    # Noise that spans a few counts, as a detector's test pattern does, can hide no spot.
    is_bounded &= compute_quantile(spans[:count], 0.5) > 100
    # Bad pixels and chip edges give long tails to many windows, but leave some unaffected.
    skew = compute_quantile(skews[:count], 0.5)
    is_tailed = compute_quantile(kurtoses[:count], 0.2) >= 3 + 8 * skew * skew
    return is_bounded or is_tailed or not 0.3 < compute_quantile(blurs[:count], 0.5) < 300
