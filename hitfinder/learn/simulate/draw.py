"""The simulator's inner loops: random sampling, and rasterising spots and streaks."""

import math

import numpy as np

from hitfinder.jit import jit_kernel

__all__ = ["BLOB", "add_blobs", "add_streak", "draw_log_uniform", "draw_poisson", "measure_blobs"]

# An elliptical Gaussian. `along` is its sigma in the direction `angle`, from the fs axis.
_GAUSSIAN_FIELDS = "ss", "fs", "photons", "along", "across", "angle"
# If `length` or `arc` is set, a round Gaussian of sigma `across` is swept over `length` in the
# direction `angle`, and over `arc` across it, with `curvature` about a centre behind it. At t from
# -1 to 1 on each path, its weight is exp(-rounding t²), times exp(taper t) along the length.
_SWEEP_FIELDS = "length", "arc", "curvature", "rounding", "taper"
BLOB = np.dtype([(name, "f8") for name in _GAUSSIAN_FIELDS + _SWEEP_FIELDS])

_MAX_EXACT_MEAN = 40.0  # above this mean, a skewed normal approximates the Poisson distribution
_BLOCK_SIZE = 64
_MIN_SAMPLED_SIGMA = 0.2  # a narrower Gaussian is integrated over each pixel, not sampled


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return a random number between `low` and `high` whose logarithm is uniformly distributed."""
    return float(low * (high / low) ** rng.random())


def draw_poisson(rng: np.random.Generator, mean: np.ndarray) -> np.ndarray:
    """Return float32 Poisson counts, one for each element of `mean`.

    It is several times faster than `rng.poisson`, which would dominate the cost of a shot.
    """
    flat = mean.reshape(-1)
    is_small = flat < _MAX_EXACT_MEAN
    small = np.where(is_small, flat, 0).astype(np.float64)
    counts = _invert_poisson_cdf(small, np.exp(-small), rng.random(flat.size))
    if not is_small.all():
        large = flat[~is_small]
        z = rng.standard_normal(large.size, np.float32)
        counts[~is_small] = np.rint(large + np.sqrt(large) * z + (z * z - 1) / 6)
    return counts.reshape(mean.shape)


@jit_kernel(fastmath=True)
def _invert_poisson_cdf(mean: np.ndarray, term: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Return the Poisson quantile of each `uniform` variate, for the matching `mean`.

    `term` must be exp(-mean). `term` and `uniform` are overwritten. Pixels are processed in blocks,
    so that the inner loop vectorises.
    """
    counts = np.zeros(len(mean), np.float32)
    for start in range(0, len(mean), _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        m, t, u, n = mean[block], term[block], uniform[block], counts[block]
        for k in range(1, 200):
            active_count, inverse = 0, 1.0 / k
            for i in range(len(m)):
                u[i] -= t[i]
                t[i] *= m[i] * inverse
                n[i] += np.float32(u[i] > 0)
                active_count += u[i] > 0
            if not active_count:
                break
    return counts


@jit_kernel
def _allocate_window(
    blob: np.void, row_radius: int, column_radius: int, shape: tuple[int, int]
) -> tuple[int, int, np.ndarray]:
    """Return (top, left, zeros) for a window of the given radii around `blob`, within `shape`."""
    top = max(int(blob["ss"]) - row_radius + 1, 0)
    left = max(int(blob["fs"]) - column_radius + 1, 0)
    rows = max(min(int(blob["ss"]) + row_radius + 1, shape[0]) - top, 0)
    columns = max(min(int(blob["fs"]) + column_radius + 1, shape[1]) - left, 0)
    return top, left, np.zeros((rows, columns))


@jit_kernel(fastmath=True)
def _integrate_gaussian(
    centre: float, sigma: float, size: int, fractions: np.ndarray
) -> tuple[int, int]:
    """Write the fraction of a 1-D Gaussian on each of `size` pixels to `fractions`.

    Only the pixels near `centre` are written. Returns their range, as (start, stop).
    """
    start = max(math.floor(centre - 3.5 * sigma + 0.5), 0)
    stop = min(math.floor(centre + 3.5 * sigma + 1.5), size)
    scale = 1 / (math.sqrt(2) * sigma)
    previous = math.erf((start - 0.5 - centre) * scale)
    for i in range(start, stop):
        current = math.erf((i + 0.5 - centre) * scale)
        fractions[i], previous = (current - previous) / 2, current
    return start, stop


@jit_kernel(fastmath=True)
def _rasterize_sweep(
    blob: np.void, tails: float, shape: tuple[int, int]
) -> tuple[int, int, np.ndarray]:
    """Return the result of `_rasterize_blob` for a `blob` that is swept, or inside one pixel."""
    cos, sin = math.cos(blob["angle"]), math.sin(blob["angle"])
    length, arc, curvature = blob["length"] / 2, blob["arc"] / 2, blob["curvature"]
    depth, margin = length + curvature * arc**2 / 2, blob["across"] * (10 if tails else 3.5) + 2
    top, left, fractions = _allocate_window(
        blob,
        int(depth * abs(sin) + arc * abs(cos) + margin),
        int(depth * abs(cos) + arc * abs(sin) + margin),
        shape,
    )
    rows, columns = fractions.shape
    by_row, by_column = np.empty(rows), np.empty(columns)
    for sigma, fraction in ((blob["across"], 1 - tails), (3 * blob["across"], tails)):
        if not fraction:
            continue
        step = max(1.5 * sigma, 0.5)
        radial_count, arc_count = int(2 * length / step) + 1, int(2 * arc / step) + 1
        radial_sum = arc_sum = 0.0
        for m in range(radial_count):
            t = (2 * m + 1) / radial_count - 1
            radial_sum += math.exp(blob["taper"] * t - blob["rounding"] * t * t)
        for n in range(arc_count):
            arc_sum += math.exp(-blob["rounding"] * ((2 * n + 1) / arc_count - 1) ** 2)
        for m in range(radial_count):
            for n in range(arc_count):
                t, u = (2 * m + 1) / radial_count - 1, (2 * n + 1) / arc_count - 1
                weight = math.exp(blob["taper"] * t - blob["rounding"] * (t * t + u * u))
                weight *= fraction / (radial_sum * arc_sum)
                across = u * arc
                along = t * length - curvature * across**2 / 2
                y = blob["ss"] - top + along * sin + across * cos
                x = blob["fs"] - left + along * cos - across * sin
                first_row, end_row = _integrate_gaussian(y, sigma, rows, by_row)
                first_column, end_column = _integrate_gaussian(x, sigma, columns, by_column)
                for i in range(first_row, end_row):
                    for j in range(first_column, end_column):
                        fractions[i, j] += weight * by_row[i] * by_column[j]
    return top, left, fractions


@jit_kernel(fastmath=True)
def _rasterize_blob(
    blob: np.void, tails: float, shape: tuple[int, int]
) -> tuple[int, int, np.ndarray]:
    """Return (top, left, fractions): the fraction of `blob` on each pixel of a window around it.

    `tails` is the fraction in a halo three times as wide. The window is clipped to `shape`.
    """
    if blob["length"] or blob["arc"] or blob["across"] < _MIN_SAMPLED_SIGMA:
        return _rasterize_sweep(blob, tails, shape)
    radius = int(max(blob["along"], blob["across"]) * (8 if tails else 4)) + 2
    top, left, fractions = _allocate_window(blob, radius, radius, shape)
    rows, columns = fractions.shape
    oversampling = 3 if min(blob["along"], blob["across"]) < 0.8 else 1
    cos, sin = math.cos(blob["angle"]), math.sin(blob["angle"])
    scale = 1 / (2 * math.pi * blob["along"] * blob["across"] * oversampling**2)
    for i in range(rows * oversampling):
        y = top + (i + 0.5) / oversampling - 0.5 - blob["ss"]
        for j in range(columns * oversampling):
            x = left + (j + 0.5) / oversampling - 0.5 - blob["fs"]
            r2 = ((x * cos + y * sin) / blob["along"]) ** 2
            r2 += ((y * cos - x * sin) / blob["across"]) ** 2
            if r2 < 25:
                fractions[i // oversampling, j // oversampling] += (
                    scale * (1 - tails) * math.exp(-r2 / 2)
                )
            if tails and r2 < 100:
                fractions[i // oversampling, j // oversampling] += (
                    scale * tails / 9 * math.exp(-r2 / 18)
                )
    return top, left, fractions


@jit_kernel
def add_blobs(image: np.ndarray, blobs: np.ndarray, tails: float) -> None:
    """Add the expected photons of `blobs` to `image`, with the fraction `tails` in a halo."""
    for blob in blobs:
        top, left, fractions = _rasterize_blob(blob, tails, image.shape)
        for i in range(fractions.shape[0]):
            for j in range(fractions.shape[1]):
                image[top + i, left + j] += blob["photons"] * fractions[i, j]


@jit_kernel
def measure_blobs(
    blobs: np.ndarray,
    tails: float,
    background: np.ndarray,
    transmission: np.ndarray,
    noise: np.ndarray,
) -> np.ndarray:
    """Return two columns: the expected photons of each of `blobs`, and their signal-to-noise ratio.

    Both are summed over the 3 x 3 pixels at the peak and all others above a quarter of the peak.
    `background` holds each pixel's expected photons, before `transmission` is applied. `noise`
    holds the read noise and the relative flat-field scatter.
    """
    result = np.zeros((len(blobs), 2))
    for n, blob in enumerate(blobs):
        top, left, fractions = _rasterize_blob(blob, tails, background.shape)
        if not fractions.size:
            continue
        signal, variance, cutoff = 0.0, 1e-9, fractions.max() / 4
        for i in range(fractions.shape[0]):
            for j in range(fractions.shape[1]):
                ss, fs = top + i, left + j
                in_core = abs(ss - blob["ss"]) <= 1.5 and abs(fs - blob["fs"]) <= 1.5
                if (in_core or fractions[i, j] >= cutoff) and transmission[ss, fs] > 0:
                    signal += blob["photons"] * fractions[i, j] * transmission[ss, fs]
                    level = background[ss, fs] * transmission[ss, fs]
                    variance += level + noise[0] ** 2 + (noise[1] * level) ** 2
        result[n] = signal, signal / math.sqrt(variance)
    return result


@jit_kernel(fastmath=True)
def add_streak(image: np.ndarray, x: np.ndarray, y: np.ndarray, parameters: np.ndarray) -> None:
    """Add a jet streak through the beam to `image`, whose pixels have lab coordinates `x`, `y`.

    `parameters` holds the angle, peak height, width, widening per pixel, decay length, fringe
    period, fringe depth, and the relative strength of the negative side.
    """
    angle, peak, width, divergence, length, period, depth, asymmetry = parameters
    cos, sin = math.cos(angle), math.sin(angle)
    for ss in range(image.shape[0]):
        for fs in range(image.shape[1]):
            along = x[ss, fs] * cos + y[ss, fs] * sin
            across = y[ss, fs] * cos - x[ss, fs] * sin
            sigma = width + divergence * abs(along)
            if abs(across) < 5 * sigma:
                fringe = 1 + depth * math.cos(2 * math.pi * along / period)
                falloff = math.exp(-abs(along) / length - 0.5 * (across / sigma) ** 2)
                image[ss, fs] += peak * fringe * falloff * (asymmetry if along < 0 else 1.0)
