"""What is ordinary for a run's blanks: recurrent features, and the counts of the others.

No frame is known to be blank, and all may be hits. So a rate is believed only as far as it
behaves like zingers, which are Poisson-distributed and know nothing of the beam.
"""

import math
from collections.abc import Sequence

import numpy as np

from hitfinder.classify.guard.features import explain_features
from hitfinder.classify.guard.kinds import Kind
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import GuardBaseline

__all__ = ["get_fixed_limits", "learn_baseline"]

_MIN_LIMIT = 4  # the spots of the weakest frame that must be kept
_MAX_SPOT_LIMIT = 8
_WEAK_SPOT_COUNT = 6
_FALSE_KEEP_PROBABILITY = 0.002  # of a blank, for each limit
_OUTLIER_PROBABILITY = 0.01
_MIN_ORDINARY_FRAMES = 15
_DISPERSION_RANGE = 0.55, 1.7  # variance over mean
_MAX_SHOULDER_FRACTION = 0.12
_OUTER_FRACTION = 0.25  # of the detector's area, furthest from the beam: it has the fewest spots

_PIXEL_RADIUS, _MAX_RECURRENT_PIXELS = 1.5, 2048
_CELL_SIZE, _CLUSTER_RADIUS, _MIN_CLUSTER_FRACTION = 4, 9.0, 0.15
_MAX_CLUSTERS = 12  # more are the spots of a crystal that holds its orientation


def get_fixed_limits(pixel_count: int) -> tuple[int, int, int, int]:
    """Return the limits for a detector of `pixel_count` pixels whose blanks are unknown.

    The last two allow for faulty pixels that have not been masked yet.
    """
    point_limit = math.ceil(8 + 2.5 * pixel_count / 1e6)
    return _MIN_LIMIT, 6, point_limit, point_limit


def learn_baseline(
    frames: Sequence[np.ndarray],
    beam: tuple[float, float],
    ring_radii: np.ndarray,
    area_positions: np.ndarray,
    pixel_count: int,
) -> GuardBaseline:
    """Return the baseline of `frames`, each an array of FEATURE_DTYPE.

    `ring_radii` are those of known rings about `beam`. `area_positions` are lab positions spread
    evenly over the detector's `pixel_count` pixels.
    """
    pixels, pixel_counts = _count_sharp_pixels(frames)
    clusters = _find_recurrent_clusters(frames)
    # A pixel that was seen twice is explained from now on. It still counts here, where it stands
    # for the rarely flickering pixels that were seen once or never.
    frequent = np.concatenate([pixels[pixel_counts > 2], clusters])
    outer_radius = np.quantile(np.hypot(*(area_positions - beam).T), 1 - _OUTER_FRACTION)
    counts, outer_counts = np.zeros((2, len(frames), Kind.POINT + 1), int)
    ring_width = ModelSettings().ring_width_px
    for index, records in enumerate(frames):
        kinds = explain_features(records, beam, ring_radii, ring_width, frequent)
        is_outer = np.hypot(*(records["position"] - beam).T) > outer_radius
        counts[index] = np.bincount(kinds, minlength=len(Kind))[: Kind.POINT + 1]
        outer_counts[index] = np.bincount(kinds[is_outer], minlength=len(Kind))[: Kind.POINT + 1]

    spot_rate, is_spot_poisson, is_blank = _estimate_rate(counts[:, 0], outer_counts[:, 0])
    # A crystal's spots are sometimes taken for sharp ones, so frames with spots are left out.
    (sharp_rate, is_sharp_poisson, _), (point_rate, is_point_poisson, _) = (
        _estimate_rate(counts[is_blank, kind], outer_counts[is_blank, kind])
        for kind in (Kind.SHARP, Kind.POINT)
    )
    fixed = get_fixed_limits(pixel_count)
    spot_limit = min(_choose_limit(spot_rate, is_spot_poisson, fixed[0]), _MAX_SPOT_LIMIT)
    # Where blanks hardly ever hold a spot, three suffice. Sharp rings can hide half of a crystal's.
    if is_spot_poisson and _compute_poisson_limit(spot_rate, _FALSE_KEEP_PROBABILITY) < _MIN_LIMIT:
        spot_limit = _MIN_LIMIT - 1
    sharp_rate += spot_rate if is_spot_poisson else min(spot_rate, 1.0)
    limits = (
        spot_limit,
        _choose_limit(sharp_rate, is_sharp_poisson, fixed[1]),
        _choose_limit(sharp_rate + point_rate, is_sharp_poisson and is_point_poisson, fixed[2]),
        _choose_limit(point_rate, is_point_poisson, fixed[3]),
    )
    return GuardBaseline(limits, np.concatenate([pixels, clusters]).astype(np.float32))


def _choose_limit(rate: float, is_poisson: bool, fixed_limit: int) -> int:
    """Return the lowest rare count at `rate`. Only if `is_poisson` may it exceed `fixed_limit`."""
    limit = max(_compute_poisson_limit(rate, _FALSE_KEEP_PROBABILITY), _MIN_LIMIT)
    # A few more blanks are worth it where they bring a weak crystal's spots within the limit.
    if (lenient_limit := _compute_poisson_limit(rate, _OUTLIER_PROBABILITY)) <= _WEAK_SPOT_COUNT:
        limit = min(limit, max(lenient_limit, _WEAK_SPOT_COUNT - 1))
    return limit if is_poisson else min(limit, fixed_limit)


def _compute_poisson_limit(rate: float, probability: float) -> int:
    """Return the lowest count that a Poisson `rate` reaches with at most `probability`."""
    count, tail, log_rate = 0, 1.0, math.log(max(rate, 1e-9))
    while tail > probability:
        tail -= math.exp(count * log_rate - rate - math.lgamma(count + 1))
        count += 1
    return count


def _estimate_rate(counts: np.ndarray, outer_counts: np.ndarray) -> tuple[float, bool, np.ndarray]:
    """Return the rate of the lowest mode of `counts`, whether it is Poisson, and its frames.

    `outer_counts` are the parts of `counts` in the outer zone, whose density bounds the rate.
    """
    rate = max(float(np.quantile(counts, 0.05, method="lower")), 0.2)
    for _ in range(8):
        is_ordinary = counts < _compute_poisson_limit(rate, _OUTLIER_PROBABILITY)
        ordinary = counts[is_ordinary]
        outer_count = outer_counts[is_ordinary].sum()
        outer_rate = (
            (outer_count + 2 * math.sqrt(outer_count) + 1) / _OUTER_FRACTION / len(ordinary)
        )
        rate = float(min(ordinary.mean(), outer_rate))
        if ordinary.min() >= _compute_poisson_limit(rate, _OUTLIER_PROBABILITY):
            return rate, False, is_ordinary  # every frame has features that avoid the outer zone
    lowest, highest = _DISPERSION_RANGE
    # The weak end of a broad distribution of hits is no mode of its own.
    shoulder_count = np.sum(~is_ordinary & (counts <= 1.5 * ordinary.max()))
    is_mode = shoulder_count <= _MAX_SHOULDER_FRACTION * len(ordinary) + 1
    is_poisson = rate < 0.5 or (is_mode and lowest <= ordinary.var() / ordinary.mean() <= highest)
    return rate, bool(is_poisson and len(ordinary) >= _MIN_ORDINARY_FRAMES), is_ordinary


def _count_sharp_pixels(frames: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return (ss, fs, radius) of the sharp features that recur in `frames`, and their counts."""
    records = np.concatenate(frames)
    is_sharp = (records["kind"] == Kind.SHARP) | (records["kind"] == Kind.POINT)
    centres, counts = np.unique(records["centre"][is_sharp].round(), axis=0, return_counts=True)
    order = np.argsort(-counts, kind="stable")[: min(np.sum(counts > 1), _MAX_RECURRENT_PIXELS)]
    return np.column_stack([centres[order], np.full(len(order), _PIXEL_RADIUS)]), counts[order]


def _find_recurrent_clusters(frames: Sequence[np.ndarray]) -> np.ndarray:
    """Return (ss, fs, radius) of the positions that hold a spot in many of `frames`.

    These are parasitic scatter, the rim of the beamstop and clusters of faulty pixels.
    """
    centres = [records["centre"][records["kind"] == Kind.SPOT] for records in frames]
    neighbourhood = (np.arange(9) // 3 - 1 << 32) + np.arange(9) % 3 - 1
    cells = [(centre // _CELL_SIZE).astype(np.int64) @ [1 << 32, 1] for centre in centres]
    keys, frame_counts = np.unique(
        np.concatenate([np.unique(own[:, None] + neighbourhood) for own in cells]),
        return_counts=True,
    )
    points = np.concatenate(centres)
    counts = frame_counts[np.searchsorted(keys, np.concatenate(cells))]
    order = np.argsort(-counts, kind="stable")
    points = points[order[counts[order] >= _MIN_CLUSTER_FRACTION * len(frames)]]
    clusters: list[tuple[float, ...]] = []
    while len(points):
        if len(clusters) == _MAX_CLUSTERS:
            return np.empty((0, 3))
        centre = points[np.hypot(*(points - points[0]).T) <= _CLUSTER_RADIUS].mean(0)
        clusters.append((*centre, _CLUSTER_RADIUS))
        points = points[1:][np.hypot(*(points[1:] - centre).T) > _CLUSTER_RADIUS]
    return np.array(clusters).reshape(-1, 3)
