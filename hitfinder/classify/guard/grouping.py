"""Merging the regions of one feature, and the kind that its own pixels give it."""

import math

import numpy as np

from hitfinder.classify.guard import columns as c
from hitfinder.classify.guard.kinds import ROW_SPACING, Kind
from hitfinder.classify.pixels.parameters import f32
from hitfinder.jit import jit_inline, jit_kernel

__all__ = ["group_regions"]

_MAX_REGION_SIZE = 84  # pixels
_MIN_LOBE_HEIGHT = 0.25  # of the summit's: a lower resolved maximum is a fringe of the same spot
_SATELLITE_HEIGHT, _SATELLITE_DISTANCE = 0.1, 12.0
_MIN_RESOLVED_FRACTION = 0.55  # of the maxima along a row; on a streak, noise resolves fewer
_MAX_COMPACT_PIXELS = 28
_MIN_MISSING_FRACTION, _MIN_MISSING_SIGMAS = 0.12, 4.0
_MAX_FADING_DISTANCE, _MIN_LOG_FADING = 120.0, 1.7  # pixels; of the height, from end to end
_MAX_FRINGE_SPACING, _MIN_FRINGE_COUNT = 65.0, 4
_MIN_TRACK_PIXELS = 4  # without flanks: a particle track, whose maxima are no row of spots


@jit_inline
def _contains_point(region: np.ndarray, row: float, column: float, margin: float) -> bool:
    """Return whether a point is at least `margin` pixels inside the bounding box of `region`."""
    is_within_rows = region[c.MIN_ROW] + margin <= row <= region[c.MAX_ROW] - margin
    return (
        is_within_rows and region[c.MIN_COLUMN] + margin <= column <= region[c.MAX_COLUMN] - margin
    )


@jit_inline
def _compute_distance(seed: np.ndarray, other: np.ndarray) -> float:
    down, across = seed[c.SEED_ROW] - other[c.SEED_ROW], seed[c.SEED_COLUMN] - other[c.SEED_COLUMN]
    return math.sqrt(down * down + across * across)


@jit_inline
def _find_parents(
    seeds: np.ndarray, regions: np.ndarray, order: np.ndarray, parents: np.ndarray
) -> None:
    """Set `parents` to the highest seed of the same step that shares each bounded region."""
    for rank in range(len(order)):
        first = order[rank]
        for second in order[rank + 1 :]:
            if seeds[second, c.SEED_ROW] - seeds[first, c.SEED_ROW] > _MAX_REGION_SIZE:
                break
            if abs(seeds[second, c.SEED_COLUMN] - seeds[first, c.SEED_COLUMN]) > _MAX_REGION_SIZE:
                continue
            is_first_higher = regions[first, c.HEIGHT] >= regions[second, c.HEIGHT]
            high, low = (first, second) if is_first_higher else (second, first)
            upper, lower, step = regions[high], regions[low], seeds[high, c.SEED_STEP]
            is_comparable = seeds[low, c.SEED_PANEL] == seeds[high, c.SEED_PANEL]
            if not (is_comparable and seeds[low, c.SEED_STEP] == step and upper[c.IS_BOUNDED]):
                continue
            is_shared = _contains_point(upper, lower[c.SUMMIT_ROW], lower[c.SUMMIT_COLUMN], step)
            is_shared &= _contains_point(lower, upper[c.SUMMIT_ROW], upper[c.SUMMIT_COLUMN], step)
            is_satellite = lower[c.HEIGHT] < _SATELLITE_HEIGHT * upper[c.HEIGHT]
            is_satellite &= _compute_distance(seeds[high], seeds[low]) < _SATELLITE_DISTANCE
            is_higher = upper[c.HEIGHT] >= regions[parents[low], c.HEIGHT]
            if (is_shared or (is_satellite and not upper[c.SHARP_PIXELS])) and is_higher:
                parents[low] = high


@jit_inline
def _is_resolved(region: np.ndarray) -> bool:
    return (region[c.IS_RESOLVED] > 0) & (region[c.SHARP_PIXELS] < _MIN_TRACK_PIXELS)


@jit_inline
def _is_lobe(regions: np.ndarray, index: int, parent: int) -> bool:
    is_high = regions[index, c.HEIGHT] >= _MIN_LOBE_HEIGHT * regions[parent, c.HEIGHT]
    return is_high and _is_resolved(regions[index])


@jit_inline
def _has_third_neighbour(seeds: np.ndarray, parents: np.ndarray, index: int) -> bool:
    """Return whether a pair of lobes has a lattice's neighbours, and so is not one split spot."""
    parent = parents[index]
    reach = 2.5 * _compute_distance(seeds[index], seeds[parent])
    for other in range(len(seeds)):
        is_separate = parents[other] == other and other != parent
        is_fine = seeds[other, c.SEED_STEP] == c.FINE_STEP
        if is_separate and is_fine and _compute_distance(seeds[other], seeds[parent]) < reach:
            return True
    return False


@jit_inline
def _measure_line(
    seeds: np.ndarray, regions: np.ndarray, index: int, other: int
) -> tuple[float, int]:
    """Return how much the maxima on the line through two seeds fade, and how many are resolved.

    The first is the logarithm of the fitted ratio of their heights, from end to end.
    """
    length = _compute_distance(seeds[other], seeds[index])
    down = (seeds[other, c.SEED_ROW] - seeds[index, c.SEED_ROW]) / length
    across = (seeds[other, c.SEED_COLUMN] - seeds[index, c.SEED_COLUMN]) / length
    count, sum_x, sum_xx, sum_y, sum_xy, first, last = 0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    resolved_count = 0
    for member in range(len(seeds)):
        row = seeds[member, c.SEED_ROW] - seeds[index, c.SEED_ROW]
        column = seeds[member, c.SEED_COLUMN] - seeds[index, c.SEED_COLUMN]
        x, aside = row * down + column * across, abs(row * across - column * down)
        if abs(x) >= _MAX_FADING_DISTANCE:
            continue
        resolved_count += _is_resolved(regions[member]) & (aside < 2 + 0.08 * abs(x))
        if aside < 4 + 0.12 * abs(x) and not regions[member, c.IS_BOUNDED]:
            y = math.log(max(regions[member, c.HEIGHT], 0.1))
            count, first, last = count + 1, min(first, x), max(last, x)
            sum_x, sum_xx, sum_y, sum_xy = sum_x + x, sum_xx + x * x, sum_y + y, sum_xy + x * y
    slope = (count * sum_xy - sum_x * sum_y) / max(count * sum_xx - sum_x * sum_x, 1.0)
    return abs(slope) * (last - first), resolved_count


@jit_inline
def _is_spot_on_ridge(seeds: np.ndarray, regions: np.ndarray, index: int) -> bool:
    """Return whether a maximum with an unbounded region is a spot, and not part of the ridge.

    It is one if it belongs to a close row that does not fade, or else if it is isolated and not
    one of a jet's evenly spaced fringes. Neither test needs the beam's position.
    """
    if not _is_resolved(regions[index]):
        return False
    near_count = close_count = resolved_count = 0
    furthest, max_distance, nearest, min_distance = index, f32(0), index, f32(_MAX_FRINGE_SPACING)
    for other in range(len(seeds)):
        distance = _compute_distance(seeds[other], seeds[index])
        near_count += distance < 2 * ROW_SPACING
        close_count += distance < ROW_SPACING
        if distance >= _MAX_FRINGE_SPACING or not _is_resolved(regions[other]):
            continue
        resolved_count += distance < 2 * ROW_SPACING
        if max_distance < distance < 2 * ROW_SPACING:
            furthest, max_distance = other, distance
        if 0 < distance < min_distance and not regions[other, c.IS_BOUNDED]:
            nearest, min_distance = other, distance
    is_row = close_count > 1 and resolved_count >= max(3, _MIN_RESOLVED_FRACTION * near_count)
    partner = furthest if is_row else nearest
    if partner == index or not (is_row or regions[index, c.IS_ISOLATED]):
        return regions[index, c.IS_ISOLATED] > 0
    fading, aligned_count = _measure_line(seeds, regions, index, partner)
    return fading < _MIN_LOG_FADING if is_row else aligned_count < _MIN_FRINGE_COUNT


@jit_inline
def _merge_scales(
    seeds: np.ndarray, regions: np.ndarray, coarse: int, kinds: np.ndarray, parents: np.ndarray
) -> None:
    """Keep the region `coarse` only if the fine regions inside it miss much of its intensity."""
    region, fine_photons, brightest, resolved_count = regions[coarse], f32(0), coarse, 0
    for index in range(len(seeds)):
        if seeds[index, c.SEED_STEP] != c.FINE_STEP:
            break
        is_inside = _contains_point(
            region, seeds[index, c.SEED_ROW], seeds[index, c.SEED_COLUMN], 0
        )
        if is_inside and (kinds[index] <= Kind.WEAK or kinds[index] == Kind.FAULT):
            brightest = index if brightest == coarse else brightest
            fine_photons += regions[index, c.PHOTONS] * regions[index, c.IS_BOUNDED]
            is_prominent = regions[index, c.HEIGHT] > 2 * region[c.HEIGHT]
            is_compact = regions[index, c.PIXEL_COUNT] <= _MAX_COMPACT_PIXELS
            resolved_count += (is_prominent and regions[index, c.IS_RESOLVED] > 0) * (
                1 + is_compact
            )
    area = (region[c.MAX_ROW] - region[c.MIN_ROW]) * (region[c.MAX_COLUMN] - region[c.MIN_COLUMN])
    noise = math.sqrt(area * seeds[coarse, c.SEED_VARIANCE])
    missing = region[c.PHOTONS] - fine_photons
    is_covered = missing < max(
        _MIN_MISSING_FRACTION * region[c.PHOTONS], _MIN_MISSING_SIGMAS * noise
    )
    # One compact spot, or two resolved ones, are spots on a hump of the background.
    if brightest != coarse and (is_covered or resolved_count >= 2):
        kinds[coarse], parents[coarse] = Kind.PART, brightest
        return
    for index in range(len(seeds)):
        is_inside = _contains_point(
            region, seeds[index, c.SEED_ROW], seeds[index, c.SEED_COLUMN], 3
        )
        if is_inside and seeds[index, c.SEED_STEP] == c.FINE_STEP:
            kinds[index], parents[index] = Kind.PART, coarse


@jit_kernel(error_model="numpy")
def group_regions(
    seeds: np.ndarray, regions: np.ndarray, order: np.ndarray, min_z: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each region's kind by its own pixels, its parent, and whether it is exclusive.

    `order` sorts `seeds` by row. A PART's parent is the feature that it belongs to, and any other
    region is its own parent. An exclusive region is bounded and holds one feature, so its
    centroid and intensity are that feature's.
    """
    count = len(seeds)
    kinds, is_exclusive = np.empty(count, np.uint8), np.empty(count, np.bool_)
    parents = np.empty(count, np.int64)
    member_counts, lobe_counts = np.empty(count, np.int64), np.empty(count, np.int64)
    for index in range(count):
        parents[index], member_counts[index], lobe_counts[index] = index, 0, 0
        is_exclusive[index] = regions[index, c.IS_BOUNDED] > 0
    _find_parents(seeds, regions, order, parents)
    for index in range(count):
        while parents[parents[index]] != parents[index]:
            parents[index] = parents[parents[index]]
        parent = parents[index]
        member_counts[parent] += (
            regions[index, c.HEIGHT] >= _MIN_LOBE_HEIGHT * regions[parent, c.HEIGHT]
        )
        lobe_counts[parent] += _is_lobe(regions, index, parent)
    for index in range(count):
        region, parent = regions[index], parents[index]
        if (
            parent != index
            and _is_lobe(regions, index, parent)
            and lobe_counts[parent] >= _MIN_RESOLVED_FRACTION * member_counts[parent]
            and (lobe_counts[parent] > 2 or _has_third_neighbour(seeds, parents, index))
        ):
            parents[index], is_exclusive[index], is_exclusive[parent] = index, False, False
        if parents[index] != index:
            kinds[index] = Kind.PART
        elif region[c.IS_FAULTY]:
            kinds[index] = Kind.FAULT
        elif not (region[c.IS_BOUNDED] or _is_spot_on_ridge(seeds, regions, index)):
            kinds[index] = Kind.RIDGE
        elif not region[c.Z] >= min_z:
            kinds[index] = Kind.WEAK
        elif region[c.SHARP_PIXELS]:
            kinds[index] = Kind.POINT if region[c.SHARP_PIXELS] == 1 else Kind.SHARP
        else:
            kinds[index] = Kind.SPOT
    for index in range(count):
        if seeds[index, c.SEED_STEP] == c.COARSE_STEP and kinds[index] == Kind.SPOT:
            _merge_scales(seeds, regions, index, kinds, parents)
    for index in range(count):
        parents[index] = parents[parents[index]]
    return kinds, parents, is_exclusive
