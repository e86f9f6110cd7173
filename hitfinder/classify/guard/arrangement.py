"""Explaining features by their arrangement: the fringes of a jet, and the grains of a ring."""

import math

import numpy as np

from hitfinder.classify.guard.kinds import ROW_SPACING, Kind
from hitfinder.classify.pixels.parameters import f32
from hitfinder.classify.pixels.window import compute_significance
from hitfinder.jit import jit_inline, jit_kernel

__all__ = ["explain_arrangement"]

_MAX_NEIGHBOURS = 768  # the strongest features, among which rings and rays are looked for
_SECTOR_COUNT = 48
_BAND_COUNT = 13  # a ring and the rings of its width beside it, which give the density of features
_RAY_ZONE = 60.0  # the half width within which that density is measured for a ray
_MIN_ALIGNED_COUNT, _MIN_ALIGNED_Z = 3, 2.0
_MAX_ROW_LENGTH = 100.0
_MAX_HEIGHT_OVER_RIDGE = 2.0  # a smooth ring or jet does not explain a far brighter spot on it
# Fields of a feature, and rows of the table of neighbours
_X, _Y, _RADIUS, _SECTOR, _HEIGHT, _MAX_EXPLAINED_HEIGHT, _FIELD_COUNT = range(7)


@jit_inline
def _is_excess(count: float, expected: float) -> bool:
    is_significant = compute_significance(count - expected, expected) >= _MIN_ALIGNED_Z
    return count >= _MIN_ALIGNED_COUNT and is_significant


@jit_inline
def _is_on_ring(neighbours: np.ndarray, feature: np.ndarray, bands: np.ndarray) -> bool:
    """Return whether more `neighbours` lie at the radius of `feature` than beside it.

    Each sector counts once, so that an arc or a row of spots does not make a ring.
    """
    x, y, radius = feature[_X], feature[_Y], feature[_RADIUS]
    width = min(f32(3) + f32(0.004) * radius, f32(7))
    middle, sectors, sector_count = len(bands) // 2, 0, 0
    for band in range(len(bands)):
        bands[band] = 0
    for index in range(neighbours.shape[1]):
        position = (neighbours[_RADIUS, index] - radius) / (f32(2) * width) + f32(middle + 0.5)
        is_too_dim = neighbours[_MAX_EXPLAINED_HEIGHT, index] < feature[_HEIGHT]
        if is_too_dim or not 0 <= position < len(bands):
            continue
        if int(position) != middle:
            bands[int(position)] += 1
            continue
        distance_squared = (neighbours[_X, index] - x) ** 2 + (neighbours[_Y, index] - y) ** 2
        bit = 1 << int(neighbours[_SECTOR, index])
        if distance_squared > min(radius, f32(_MAX_ROW_LENGTH * 0.6)) ** 2 and not sectors & bit:
            sectors, sector_count = sectors | bit, sector_count + 1
    # Other rings fill some of the bands and raise their mean, but not their median.
    band_total, median = f32(1), f32(1e30)
    for band in range(len(bands)):
        rank = 0
        for other in range(len(bands)):
            rank += bands[other] <= bands[band]
        band_total += bands[band]
        median = min(median, bands[band]) if rank > middle else median
    expected = min(band_total / f32(len(bands) - 1), f32(1.2) * median + f32(0.8))
    return _is_excess(f32(sector_count), expected / (f32(1) + expected / f32(2 * _SECTOR_COUNT)))


@jit_inline
def _get_ray_width(radius: float) -> float:
    return min(f32(4) + f32(0.015) * radius, f32(10))


@jit_inline
def _is_on_ray(neighbours: np.ndarray, feature: np.ndarray, is_on_ridge: bool) -> bool:
    """Return whether more `neighbours` lie on the ray through `feature` than beside it.

    With `is_on_ridge`, one is enough. A short row of close spots is no streak, even if it points
    at the beam.
    """
    x, y, radius = feature[_X], feature[_Y], feature[_RADIUS]
    count = zone_count = distant_count = close_count = 0
    for index in range(neighbours.shape[1]):
        if neighbours[_MAX_EXPLAINED_HEIGHT, index] < feature[_HEIGHT]:
            continue
        across = abs(neighbours[_X, index] * y - neighbours[_Y, index] * x) / radius
        along = (neighbours[_X, index] * x + neighbours[_Y, index] * y) / radius
        width = _get_ray_width(abs(along))
        zone_count += (width < across) & (across < _RAY_ZONE)
        if across <= width and abs(along - radius) + across > 1:
            count += 1
            close_count += abs(along - radius) < 2 * ROW_SPACING
            distant_count += abs(along - radius) > _MAX_ROW_LENGTH or along < 0
    if not count or (close_count >= 3 and distant_count <= 1):
        return False
    width = _get_ray_width(radius)
    expected = f32(zone_count + 1) * width / (f32(_RAY_ZONE) - width)
    return is_on_ridge or _is_excess(f32(count), expected)


@jit_kernel(error_model="numpy")
def explain_arrangement(
    kinds: np.ndarray,
    positions: np.ndarray,
    heights: np.ndarray,
    is_on_ridge: np.ndarray,
    is_tested: np.ndarray,
) -> None:
    """Change `kinds` to STREAK or RING where the features that `is_tested` selects are aligned.

    `positions` are rows of x and y from the beam. `is_on_ridge` selects the features whose ray
    is brighter than its flanks. Streaks go first, because they cross every ring.
    """
    table = np.empty((_FIELD_COUNT, _MAX_NEIGHBOURS), np.float32)
    feature, bands = np.empty(_FIELD_COUNT, np.float32), np.empty(_BAND_COUNT, np.float32)
    for kind in (Kind.STREAK, Kind.RING):
        count = 0
        for index in range(len(kinds)):
            if kinds[index] <= Kind.RIDGE and count < _MAX_NEIGHBOURS:
                x, y = positions[index, 0], positions[index, 1]
                table[_X, count], table[_Y, count] = x, y
                table[_RADIUS, count] = math.sqrt(x * x + y * y)
                table[_SECTOR, count] = (math.atan2(y, x) / math.tau + 0.5) * _SECTOR_COUNT
                is_smooth = kinds[index] == Kind.RIDGE
                height = _MAX_HEIGHT_OVER_RIDGE * heights[index] if is_smooth else math.inf
                table[_MAX_EXPLAINED_HEIGHT, count] = height
                count += 1
        neighbours = table[:, :count]
        for index in range(len(kinds)):
            if not (is_tested[index] and kinds[index] <= Kind.RIDGE):
                continue
            x, y = positions[index, 0], positions[index, 1]
            feature[_X], feature[_Y], feature[_HEIGHT] = x, y, heights[index]
            feature[_RADIUS] = max(math.sqrt(x * x + y * y), f32(1))
            if kind == Kind.STREAK:
                is_aligned = _is_on_ray(neighbours, feature, is_on_ridge[index])
            else:
                is_aligned = kinds[index] != Kind.RIDGE and _is_on_ring(neighbours, feature, bands)
            if is_aligned:
                kinds[index] = kind.value
