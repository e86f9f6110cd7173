"""Choosing where to grow regions: at strong candidates, and at maxima of the tile means.

The second kind finds spots that are too broad or too long for the contrast filters.
"""

import math

import numpy as np

from hitfinder.classify.guard import columns as c
from hitfinder.classify.order_statistics import compute_quantile
from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.parameters import f32
from hitfinder.classify.pixels.window import compute_significance
from hitfinder.jit import jit_helper, jit_inline, jit_kernel

__all__ = ["index_tile_grid", "select_seeds"]

_MIN_CANDIDATE_Z = 5.0
_ROUGH = 2.0  # measured over modelled variance, from which a candidate's own z is too low
_MIN_TILE_Z = 5.5
_MIN_TILE_CONTRAST = 0.03  # of the background; flat-field errors are smaller
_COMPACT_FRACTION = 0.7  # of a tile's excess in one candidate's aperture: that already covers it
_MAX_COARSE_SEEDS = 512
_REACH = 2  # tiles from a maximum to its background


TileGrid = tuple[np.ndarray, np.ndarray, np.ndarray, int, int]


def index_tile_grid(tiles: np.ndarray, bounds: np.ndarray) -> TileGrid:
    """Return `tiles`, their flat positions in a 2D grid, its origins, its height and its width.

    The panels `bounds` are stacked in the grid, each with a border of absent tiles. A panel's
    origin is the pixel that would be first in the grid.
    """
    heights = -((bounds[:, 0] - bounds[:, 1]) // p.TILE) + 2 * _REACH
    width = int(np.diff(bounds[:, 2:]).max()) // p.TILE + 2 * _REACH + 1
    origins = bounds[:, ::2].astype(np.int64) - _REACH * p.TILE
    origins[:, 0] -= (np.cumsum(heights) - heights) * p.TILE
    cells = (tiles[:, :2] + p.HALO - origins[tiles[:, p.PANEL]]) // p.TILE
    return tiles, cells[:, 0] * width + cells[:, 1], origins, int(heights.sum()), width


@jit_helper
def _estimate_background(means: np.ndarray, position: int, width: int, rim: np.ndarray) -> float:
    """Return the median of the tile `means` at `_REACH` from `position`; NaN if too few exist."""
    count = 0
    for y in range(-_REACH, _REACH + 1):
        for x in range(-_REACH, _REACH + 1, 1 if abs(y) == _REACH else 2 * _REACH):
            rim[count] = means[position + y * width + x]
            count += not math.isnan(rim[count])
    if count < 4:
        return math.nan
    return (compute_quantile(rim[:count], 0.49) + compute_quantile(rim[:count], 0.5)) / 2


@jit_inline
def _may_be_maximum(means: np.ndarray, position: int, width: int, min_variance: float) -> bool:
    """Return whether the tile at `position` is a local maximum that may be significant."""
    mean = means[np.uint64(position)]
    limit = mean - f32(0.6 * _MIN_TILE_Z / p.WINDOW) * math.sqrt(max(mean, min_variance))
    left, right = means[np.uint64(position - _REACH)], means[np.uint64(position + _REACH)]
    above = means[np.uint64(position - _REACH * width)]
    below = means[np.uint64(position + _REACH * width)]
    # Neither a ridge along an axis nor a slope. Absent tiles are NaN, and pass.
    is_ridge = ((left > limit) & (right > limit)) | ((above > limit) & (below > limit))
    if is_ridge | ((left + right > 2 * limit) & (above + below > 2 * limit)):
        return False
    for index in range(9):
        if means[position + (index // 3 - 1) * width + index % 3 - 1] > mean:
            return False
    return True


@jit_inline
def _set_seed(
    seed: np.ndarray, position: np.ndarray, offset: int, step: int, level: float, variance: float
) -> None:
    """Fill `seed` for the pixel that is `offset` rows and columns from `position`."""
    seed[c.SEED_ROW] = position[p.ROW] + offset
    seed[c.SEED_COLUMN] = position[p.COLUMN] + offset
    seed[c.SEED_PANEL], seed[c.SEED_STEP] = position[p.PANEL], step
    seed[c.SEED_LEVEL], seed[c.SEED_VARIANCE] = level, variance
    seed[c.SEED_Z] = seed[c.SEED_STREAK_Z] = seed[c.SEED_OVERLOADS] = 0


@jit_kernel(error_model="numpy")
def select_seeds(
    candidates: np.ndarray,
    measures: np.ndarray,
    tile_means: np.ndarray,
    scale: np.ndarray,
    grid: TileGrid,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the seeds, fine ones first, and the index in `candidates` of each fine one."""
    tiles, positions, origins, height, width = grid
    means, covered = np.empty(height * width, np.float32), np.empty(height * width, np.float32)
    for position in range(len(means)):
        means[position], covered[position] = math.nan, 0
    inverse_gain, min_variance = f32(1) / scale[p.GAIN], scale[p.READ_VARIANCE]
    for index in range(len(tiles)):
        means[np.uint64(positions[index])] = (tile_means[index] - scale[p.OFFSET]) * inverse_gain
    seeds = np.empty((len(candidates) + _MAX_COARSE_SEEDS, c.SEED_COLUMN_COUNT), np.float32)
    candidate_indices, rim = np.empty(len(candidates), np.int64), np.empty(8 * _REACH)

    count = 0
    for index in range(len(candidates)):
        candidate, measure, seed = candidates[index], measures[index], seeds[count]
        z, is_rough = max(measure[p.NARROW_Z], measure[p.BROAD_Z]), measure[p.ROUGHNESS] >= _ROUGH
        if not (z >= _MIN_CANDIDATE_Z or is_rough):
            continue
        row = candidate[p.ROW] - origins[candidate[p.PANEL], 0]
        column = candidate[p.COLUMN] - origins[candidate[p.PANEL], 1]
        level, variance = measure[p.BACKGROUND], measure[p.VARIANCE]
        if is_rough:  # a large feature raises the background and the variance of its own window
            position = row // p.TILE * width + column // p.TILE
            far_level = f32(_estimate_background(means, position, width, rim))
            if level - far_level > max(far_level, f32(1)) / f32(2):
                level, variance = far_level, max(far_level, min_variance)
        _set_seed(seed, candidate, 0, c.FINE_STEP, level, variance)
        seed[c.SEED_Z], seed[c.SEED_STREAK_Z] = z, measure[p.STREAK_Z]
        seed[c.SEED_OVERLOADS], candidate_indices[count] = measure[p.OVERLOADS], index
        count += 1
        for y in range((row - p.HALO) // p.TILE, (row + p.HALO) // p.TILE + 1):
            for x in range((column - p.HALO) // p.TILE, (column + p.HALO) // p.TILE + 1):
                covered[y * width + x] = max(covered[y * width + x], measure[p.PHOTONS])
    fine_count = count

    for index in range(len(tiles)):
        position = positions[index]
        if not _may_be_maximum(means, position, width, min_variance) or count == len(seeds):
            continue
        level = f32(_estimate_background(means, position, width, rim))
        variance, excess = max(level, min_variance), means[position] - level
        z = compute_significance(excess * f32(p.AREA), variance * f32(p.AREA))
        is_compact = covered[position] > f32(_COMPACT_FRACTION * p.AREA) * excess
        if z >= _MIN_TILE_Z and excess > f32(_MIN_TILE_CONTRAST) * level and not is_compact:
            _set_seed(seeds[count], tiles[index], p.WINDOW // 2, c.COARSE_STEP, level, variance)
            count += 1
    return seeds[:count], candidate_indices[:fine_count]
