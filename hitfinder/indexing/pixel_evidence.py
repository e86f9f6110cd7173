"""The evidence for a lattice in the pixels at its predicted reflections."""

import math

import numpy as np

from hitfinder.indexing.layout import PREDICTED_EXCITATION, PREDICTED_LENGTH, f32
from hitfinder.jit import jit_helper, jit_kernel

__all__ = ["find_faint_maxima", "measure_positions", "score_measurements"]

_RADIUS, _SIDE = 4, 9  # of the window; its two outermost rings are the background
_TILE = 16
_MAX_FAINT_MAXIMA = 4096
_FILTER_AREA = 256 / 36  # the [1 2 1] filter's sum has the variance of a count over this area
_MIN_BACKGROUND_COUNT = 28
_RIDGE_SIGMAS = 3.0
_MAX_SIGMAS = 5.0  # anything brighter that is no candidate is an artefact
_CANDIDATE_RADIUS = 3.0

_SIGMA_STEP, _MIN_SIGMAS, _SIGMA_BINS = 0.25, -3.0, 29  # brighter measurements count as 4 sigma
_MAX_MEAN, _LOG_MEAN_STEP, _MEAN_BINS = 4.0, 0.25, 24
_STRENGTH_BINS = (0, 3, 6, 9)  # hypotheses for the crystal's strength, as bins of the mean
_RESOLUTION_BINS = 4  # hypotheses for its resolution limit
_MISSING_SHARE = 0.25  # of reflections that are absent or mispredicted


def _tabulate_log_ratios() -> np.ndarray:
    """Return [mean, measurement]: the log likelihood ratio for Wilson intensities in unit noise."""
    table = np.empty((_MEAN_BINS, _SIGMA_BINS))
    for row, column in np.ndindex(table.shape):
        rate = math.exp(row * _LOG_MEAN_STEP) / _MAX_MEAN
        excess = min(rate - _MIN_SIGMAS - column * _SIGMA_STEP, 30) / math.sqrt(2)
        if excess < 15:
            ratio = rate * math.sqrt(math.pi / 2) * math.exp(excess**2) * math.erfc(excess)
        else:
            ratio = 1.0
        table[row, column] = math.log(_MISSING_SHARE + (1 - _MISSING_SHARE) * ratio)
    return table


def _tabulate_regions() -> np.ndarray:
    """Return flat weights: the filter, the border, and its parts on four central lines."""
    y, x = np.indices((_SIDE, _SIDE)).reshape(2, -1) - _RADIUS
    is_border = np.maximum(abs(y), abs(x)) >= _RADIUS - 1
    lines = np.rint(np.arctan2(y, x) / (np.pi / 4)) % 4
    narrow = np.maximum(2 - abs(y), 0) * np.maximum(2 - abs(x), 0)
    return np.array([narrow, is_border, *(is_border & (lines == line) for line in range(4))], "f4")


_LOG_RATIOS, _REGIONS = _tabulate_log_ratios(), _tabulate_regions()


@jit_kernel(error_model="numpy")
def measure_positions(
    positions: np.ndarray,
    values: np.ndarray,
    is_good: np.ndarray,
    reading: tuple[float, float, float, float],
    candidates: np.ndarray,
) -> np.ndarray:
    """Return the signal at each of `positions` in sigmas, or NaN where it is no evidence.

    That is so on masked pixels, on a ring or a streak, and at `candidates`, which the fit counts.
    Both have rows that begin with fs and ss. `reading` is the valid range, the gain and the offset.
    """
    low, high, gain, offset = reading
    sigmas, window = np.empty(len(positions)), np.empty(_SIDE * _SIDE, np.float32)
    for i in range(len(positions)):
        sigmas[i] = np.nan
        fs, ss = positions[i, 0], positions[i, 1]
        top, left = int(ss + 0.5) - _RADIUS, int(fs + 0.5) - _RADIUS
        if not (0 <= top <= values.shape[0] - _SIDE and 0 <= left <= values.shape[1] - _SIDE):
            continue
        for y in range(_SIDE):
            for x in range(_SIDE):
                row, column = np.uint64(top + y), np.uint64(left + x)
                value = f32(values[row, column])
                is_valid = (is_good[row, column] != 0) & (value >= f32(low)) & (value <= f32(high))
                window[y * _SIDE + x] = value - f32(offset) if is_valid else f32(np.nan)
        measured = _measure_window(window, gain)
        if not (measured > 1 and _is_near_candidate(fs, ss, candidates)):
            sigmas[i] = measured
    return sigmas


@jit_helper
def _sum_region(window: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the weighted sum of the valid pixels of `window`, and the sum of their `weights`."""
    total = weight_sum = f32(0)
    for i in range(len(window)):
        is_valid = window[i] == window[i]
        total += weights[i] * (window[i] if is_valid else f32(0))
        weight_sum += weights[i] * (f32(1) if is_valid else f32(0))
    return total, weight_sum


@jit_helper
def _measure_window(window: np.ndarray, gain: float) -> float:
    """Return the sigmas by which the centre of `window` exceeds its border, or NaN."""
    signal, signal_weight = _sum_region(window, _REGIONS[0])
    background, count = _sum_region(window, _REGIONS[1])
    if signal_weight < 16 or count < _MIN_BACKGROUND_COUNT:
        return np.nan
    # Anscombe's transform keeps the tail Gaussian at low counts.
    level = max(background / gain / count, 0.0)
    signal_root = math.sqrt(max(signal / gain / 16, 0.0) * _FILTER_AREA + 0.375)
    level_root = math.sqrt(level * _FILTER_AREA + 0.25)
    sigmas = 2 * (signal_root - level_root) / math.sqrt(1 + _FILTER_AREA / count)
    for line in range(2, 6 if sigmas > 1 else 2):
        ridge, count = _sum_region(window, _REGIONS[line])
        if ridge / gain - level * count > _RIDGE_SIGMAS * math.sqrt(0.75 * level * count + 1):
            return np.nan
    return sigmas if sigmas < _MAX_SIGMAS else np.nan


@jit_kernel(error_model="numpy", fastmath={"reassoc", "contract", "arcp", "nsz"})
def find_faint_maxima(
    boxes: np.ndarray,
    values: np.ndarray,
    is_good: np.ndarray,
    reading: tuple[float, float, float, float],
    min_sigmas: float,
) -> np.ndarray:
    """Return rows of fs, ss and box for the maxima about `min_sigmas` above their tile's mean.

    `boxes` are rows of the start and stop in fs, then in ss. They must lie within `values`.
    """
    low, high, gain, offset = reading
    maxima, count = np.empty((_MAX_FAINT_MAXIMA, 3)), 0
    for box in range(len(boxes)):
        left, width = boxes[box, 0], max(boxes[box, 1] - boxes[box, 0], 0)
        band, sums = np.empty((_TILE + 4, width), np.float32), np.empty((4, width), np.float32)
        for top in range(boxes[box, 2], boxes[box, 3] - 4, _TILE):
            height = min(_TILE + 4, boxes[box, 3] - top)
            for x in range(width):
                sums[0, x] = sums[1, x] = 0
            for y in range(height):
                source, good = values[top + y, left:], is_good[top + y, left:]
                for x in range(width):
                    value = f32(source[x])
                    is_valid = (good[x] != 0) & (value >= f32(low)) & (value <= f32(high))
                    band[y, x] = value - f32(offset) if is_valid else f32(0)
                for x in range(width):
                    sums[0, x] += band[y, x]
            count = _scan_band(
                band, height, sums, gain, min_sigmas, maxima, count, (left, top, box)
            )
    return maxima[:count]


@jit_helper
def _filter_at(band: np.ndarray, y: int, x: int) -> float:
    total = 0.0
    for dy in range(-1, 2):
        total += (2 - abs(dy)) * (band[y + dy, x - 1] + 2 * band[y + dy, x] + band[y + dy, x + 1])
    return total


@jit_helper
def _scan_band(
    band: np.ndarray,
    height: int,
    sums: np.ndarray,
    gain: float,
    min_sigmas: float,
    maxima: np.ndarray,
    count: int,
    origin: tuple[int, int, int],
) -> int:
    """Append the maxima of `band` to `maxima[:count]`, and return the new count.

    `sums` holds the band's column sums, then three rows of scratch space.
    """
    width, totals, limits, vertical, excess = band.shape[1], sums[0], sums[1], sums[2], sums[3]
    for start in range(0, width, _TILE):
        level = 0.0
        for x in range(max(start - 2, 0), min(start + _TILE + 2, width)):
            level += totals[x]
        level /= gain * height * (min(start + _TILE + 2, width) - max(start - 2, 0))
        root = math.sqrt(max(level, 0.0) * _FILTER_AREA + 0.25) + min_sigmas / 2
        for x in range(start, min(start + _TILE, width)):
            limits[x] = (root * root - 0.375) / _FILTER_AREA * 16 * gain
    for y in range(2, height - 2):
        above, row, below = band[y - 1], band[y], band[y + 1]
        for x in range(width):
            vertical[x] = above[x] + row[x] + row[x] + below[x]
        for x in range(width - 4):
            value = vertical[x + 1] + vertical[x + 2] + vertical[x + 2] + vertical[x + 3]
            excess[x] = value - limits[x + 2]
        for x in range(width - 4):
            if not excess[x] > 0 or count == len(maxima):
                continue
            centre = _filter_at(band, y, x + 2)
            west, east = _filter_at(band, y, x + 1), _filter_at(band, y, x + 3)
            north, south = _filter_at(band, y - 1, x + 2), _filter_at(band, y + 1, x + 2)
            if centre > max(west, north) and centre >= max(east, south):
                maxima[count, 0] = (
                    origin[0] + x + 2 + (east - west) / (4 * centre - 2 * (east + west))
                )
                maxima[count, 1] = (
                    origin[1] + y + (south - north) / (4 * centre - 2 * (south + north))
                )
                maxima[count, 2] = origin[2]
                count += 1
    return count


@jit_helper
def _is_near_candidate(fs: float, ss: float, candidates: np.ndarray) -> bool:
    for i in range(len(candidates)):  # numba compiles no generator expression
        if (candidates[i, 0] - fs) ** 2 + (candidates[i, 1] - ss) ** 2 < _CANDIDATE_RADIUS**2:
            return True
    return False


@jit_kernel(error_model="numpy")
def score_measurements(predictions: np.ndarray, sigmas: np.ndarray, max_length: float) -> float:
    """Return the log Bayes factor of `sigmas`, averaged over crystal strengths and resolutions."""
    sums = np.zeros((len(_STRENGTH_BINS), _RESOLUTION_BINS))
    for i in range(len(sigmas)):
        if math.isnan(sigmas[i]):
            continue
        column = min(max(int((sigmas[i] - _MIN_SIGMAS) / _SIGMA_STEP + 0.5), 0), _SIGMA_BINS - 1)
        fading = int(predictions[i, PREDICTED_EXCITATION] ** 2 / 2 / _LOG_MEAN_STEP + 0.5)
        shell = int((predictions[i, PREDICTED_LENGTH] / max_length) ** 2 * _RESOLUTION_BINS)
        for strength in range(len(_STRENGTH_BINS)):
            row = min(_STRENGTH_BINS[strength] + fading, _MEAN_BINS - 1)
            sums[strength, min(shell, _RESOLUTION_BINS - 1)] += _LOG_RATIOS[row, column]
    total = 0.0
    for strength in range(len(_STRENGTH_BINS)):
        running_sum = 0.0
        for shell in range(_RESOLUTION_BINS):
            running_sum += sums[strength, shell]
            total += math.exp(min(running_sum, 600.0))
    return math.log(total / sums.size + 1e-300)
