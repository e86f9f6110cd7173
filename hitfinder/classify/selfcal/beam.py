"""Estimating the beam centre from the symmetry of the background and from rings of spots."""

from functools import lru_cache

import numpy as np
from numba import njit

from hitfinder.jit import jit_kernel

__all__ = ["estimate_beam_from_background", "estimate_beam_from_rings"]

_MAX_RING_POINTS = 3000


@njit(fastmath=True, error_model="numpy")
def _compute_radial_residual(samples: tuple[np.ndarray, ...], cx: float, cy: float) -> float:
    """Return the residual of `samples` from their mean radial profile about (`cx`, `cy`).

    `samples` is (x, y, level, index of a neighbour), with one element per point.
    """
    x, y, level, neighbours = samples
    radius = np.sqrt((x - np.float32(cx)) ** 2 + (y - np.float32(cy)) ** 2)
    bins = int(np.sqrt(len(x))) + 8
    nearest = radius.min()
    radius = (radius - nearest) * np.float32((bins - 1) / (radius.max() - nearest + 1e-3))
    sums, weights = np.zeros(bins + 1), np.full(bins + 1, 1e-9)
    for i in range(len(x)):
        k = np.uint64(radius[i])
        upper = radius[i] - k
        sums[k] += (1 - upper) * level[i]
        weights[k] += 1 - upper
        sums[k + np.uint64(1)] += upper * level[i]
        weights[k + np.uint64(1)] += upper
    profile = sums / weights
    for i in range(len(x)):
        k = np.uint64(radius[i])
        slope = profile[k + np.uint64(1)] - profile[k]
        radius[i] = level[i] - profile[k] - (radius[i] - k) * slope
    # A shadow or a panel's offset cancels between neighbours. The root limits its edge's weight.
    scatter = 0.0
    for i in range(len(x)):
        scatter += np.sqrt(abs(radius[i] - radius[neighbours[i]]) + 1e-3)
    return scatter


@jit_kernel(fastmath=True)
def _find_neighbours(x: np.ndarray, y: np.ndarray, distance: float) -> np.ndarray:
    """Return, for each point, the index of one about `distance` away, in varying directions."""
    chosen = np.empty(len(x), np.uint64)
    for i in range(len(x)):
        target_x, target_y = x[i] + distance * np.cos(2.4 * i), y[i] + distance * np.sin(2.4 * i)
        chosen[i] = np.argmin((x - np.float32(target_x)) ** 2 + (y - np.float32(target_y)) ** 2)
    return chosen


@jit_kernel
def _search_symmetry_centre(
    samples: tuple[np.ndarray, ...], x0: float, y0: float, step: float, half_width: int
) -> tuple[float, float]:
    """Return the centre with the lowest radial residual of `samples`, on a square grid.

    The grid has the spacing `step`, and `half_width` points on each side of (`x0`, `y0`).
    """
    min_residual, best = np.inf, (x0, y0)
    for i in range(-half_width, half_width + 1):
        for j in range(-half_width, half_width + 1):
            residual = _compute_radial_residual(samples, x0 + i * step, y0 + j * step)
            if residual < min_residual:
                min_residual, best = residual, (x0 + i * step, y0 + j * step)
    return best


@lru_cache(4)
def _get_cached_neighbours(points: bytes, distance: float) -> np.ndarray:
    """Return `_find_neighbours` for `points`, the bytes of the float32 x and then y values.

    It is cached because frames that are calibrated one by one have the same points.
    """
    return _find_neighbours(*np.frombuffer(points, np.float32).reshape(2, -1), distance)


def estimate_beam_from_background(points: np.ndarray, photons: np.ndarray) -> tuple[float, float]:
    """Return the lab (x, y) about which the background `photons` at `points` are most symmetric."""
    # A shadow pulls the centre away from itself. Sparse windows are too noisy to show one.
    shadow_limit = 0.2 * np.quantile(photons, 0.75)
    is_lit = photons > shadow_limit
    if shadow_limit > 0.02 and is_lit.mean() > 0.3:
        points, photons = points[is_lit], photons[is_lit]
    level = np.log(np.maximum(photons, 0) + 0.1 * max(np.median(photons), 0) + 0.02)
    x, y = np.ascontiguousarray(points.T, np.float32)
    low, high = points.min(0), points.max(0)
    best, step, half_width = tuple((low + high) / 2), (high - low).max() / 8, 4
    samples = (
        x,
        y,
        level.astype(np.float32),
        _get_cached_neighbours(x.tobytes() + y.tobytes(), step / 2),
    )
    while step > 0.2:
        best = _search_symmetry_centre(samples, best[0], best[1], step, half_width)
        step, half_width = step * 0.5, 2 if step > 12 else 1  # rings make false minima when far off
    return float(best[0]), float(best[1])


@njit(fastmath=True)
def _compute_ring_significance(
    x: np.ndarray, y: np.ndarray, cx: float, cy: float, width: float
) -> float:
    """Return the excess, in sigmas, of pairs of points at one radius from (`cx`, `cy`).

    Radii are counted in bins of `width`. The nearby bins give the expected number of pairs.
    """
    radius = np.sqrt((x - np.float32(cx)) ** 2 + (y - np.float32(cy)) ** 2) / np.float32(width)
    counts = np.zeros(int(radius.max()) + 12, np.float32)
    for r in radius:
        counts[np.uint64(r + 5)] += 1
    excess, expected_pairs = 0.0, 1.0
    for k in range(5, len(counts) - 6):
        pair = counts[k] + counts[k + 1]
        flanks = (counts[k - 3] + counts[k - 2] + counts[k + 3] + counts[k + 4]) / 2
        excess += pair * (pair - 1 - flanks)
        expected_pairs += pair * flanks
    return excess / np.sqrt(4 * (expected_pairs + len(x)))


@jit_kernel
def _search_ring_centre(
    x: np.ndarray, y: np.ndarray, x0: float, y0: float, search_radius: float
) -> tuple[float, float, float]:
    """Return (sigmas, x, y) of the best ring centre for the points, by coarse-to-fine search.

    The first grid extends `search_radius` from (`x0`, `y0`).
    """
    step, half = search_radius / 7, 7
    while True:
        best = (-np.inf, x0, y0)
        for i in range(-half, half + 1):
            for j in range(-half, half + 1):
                cx, cy = x0 + i * step, y0 + j * step
                sigmas = _compute_ring_significance(x, y, cx, cy, max(step, 1.2))
                if sigmas > best[0]:
                    best = (sigmas, cx, cy)
        if step < 0.3:
            return best
        step, half, x0, y0 = step / 2, 2, best[1], best[2]


def estimate_beam_from_rings(
    points: np.ndarray, initial_centre: tuple[float, float], search_radius: float
) -> tuple[float, float] | None:
    """Return the centre near `initial_centre` about which `points` form sharp rings, if any."""
    if len(points) < 12:
        return None
    x, y = np.ascontiguousarray(points[:: -(-len(points) // _MAX_RING_POINTS)].T, np.float32)
    sigmas, *centre = _search_ring_centre(x, y, *initial_centre, search_radius)
    return (centre[0], centre[1]) if sigmas > 4.5 else None
