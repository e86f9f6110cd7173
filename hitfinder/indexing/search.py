"""The orientation search.

Two anchor spots fix an orientation once both have indices. For a pair of anchors, every pair of
reflections with their lengths and their angle is tried, and scored on a few other spots.
"""

import math

import numpy as np

from hitfinder.indexing.layout import (
    SHIFT,
    SPOT_LENGTH,
    SPOT_PIXEL,
    SPOT_VARIANCES,
    SPOT_WEIGHT,
    STRAIN,
    Vector,
    add_scaled,
    combine_rows,
    compute_dual_basis,
    cross,
    dot,
    f32,
    get_rows,
    get_vector,
    i64,
    normalize,
    project_on_rows,
    scale_vector,
    set_vector,
)
from hitfinder.indexing.projection import list_shell_points
from hitfinder.jit import jit_helper, jit_kernel

__all__ = ["plan_anchor_pairs", "search_anchor_pair"]

_ANCHOR_COUNT = 24
_LENGTH_SIGMAS, _PAIR_SIGMAS = 2.3, 2.6  # tolerances for an anchor's length, and a pair's shape
_MIN_SINE = 0.15  # of the angle between anchors
_PAIR_OVERHEAD = 1000.0  # the fixed cost of a pair, in orientations
_REUSE_PENALTY = 0.4  # after a pair fails, its anchors are less likely to be good
_BATCH_SIZE = 256
_GAUSSIAN_VOLUME = (2 * math.pi) ** 1.5
_GENERIC_DIRECTION = (0.2357, 0.4281, 0.8724)  # on no symmetry element of any lattice


@jit_helper
def _get_spot_variance(
    spots: np.ndarray, index: int, prior_sigmas: np.ndarray, noise: tuple[float, float]
) -> float:
    """Return an isotropic variance for `spots[index]`, before anything is refined."""
    position = spots[index, SPOT_VARIANCES] * noise[0] ** 2
    position += (spots[index, SPOT_PIXEL] * prior_sigmas[SHIFT]) ** 2
    variance = max(position, spots[index, SPOT_VARIANCES + 2] * noise[1] ** 2)
    anisotropy = prior_sigmas[STRAIN + 1] if len(prior_sigmas) > STRAIN + 1 else 0.0
    return variance + (0.7 * anisotropy * spots[index, SPOT_LENGTH]) ** 2


@jit_helper
def _get_shell_depth(length: float, variance: float, prior_sigmas: np.ndarray) -> float:
    return _LENGTH_SIGMAS * math.sqrt(variance + (prior_sigmas[STRAIN] * length) ** 2)


@jit_helper
def _select_largest(values: np.ndarray, selected: np.ndarray) -> int:
    """Fill `selected` with the indices of the largest positive `values`; return their count."""
    count = 0
    for index in range(len(values)):
        is_full = count == len(selected)
        if not values[index] > (values[selected[count - 1]] if is_full else 0.0):
            continue
        count += not is_full
        position = count - 1
        while position and values[selected[position - 1]] < values[index]:
            selected[position] = selected[position - 1]
            position -= 1
        selected[position] = index
    return count


@jit_kernel(error_model="numpy")
def plan_anchor_pairs(
    spots: np.ndarray,
    volume: float,
    rotation_count: int,
    prior_sigmas: np.ndarray,
    noise: tuple[float, float],
    max_pair_count: int,
) -> np.ndarray:
    """Return rows of two indices into `spots` and a cost, by falling chance of success per cost.

    The cost is the expected number of orientations.
    """
    merits, shell_counts = np.empty(len(spots)), np.empty(len(spots))
    angular_variances = np.empty(len(spots))
    weighted_length = weight_sum = 0.0
    for i in range(len(spots)):
        length, weight = spots[i, SPOT_LENGTH], spots[i, SPOT_WEIGHT]
        variance = _get_spot_variance(spots, i, prior_sigmas, noise)
        depth = _get_shell_depth(length, variance, prior_sigmas)
        shell_counts[i] = 8 * math.pi * length**2 * depth * volume
        angular_variances[i] = variance / length**2
        merits[i] = weight**2 / (shell_counts[i] + 100) if angular_variances[i] < 0.01 else 0.0
    anchors = np.empty(_ANCHOR_COUNT, np.int64)
    anchor_count = _select_largest(merits, anchors)
    for i in anchors[:anchor_count]:
        weighted_length += spots[i, SPOT_WEIGHT] * spots[i, SPOT_LENGTH]
        weight_sum += spots[i, SPOT_WEIGHT]

    pairs, pair_count = np.empty((_ANCHOR_COUNT**2 // 2, 4)), 0
    for rank in range(anchor_count):
        for second in anchors[:rank]:
            first = anchors[rank]
            normal = cross(get_vector(spots, first, 0), get_vector(spots, second, 0))
            sine = math.sqrt(dot(normal, normal))
            sine /= spots[first, SPOT_LENGTH] * spots[second, SPOT_LENGTH]
            if sine < _MIN_SINE:
                continue
            sigma = math.sqrt(angular_variances[first] + angular_variances[second])
            cost = shell_counts[first] * shell_counts[second] * 1.5 * sigma / rotation_count
            # An imprecise orientation matches other spots by chance, and so tells little.
            blur = sigma * weighted_length / weight_sum
            chance = 30 * volume * _GAUSSIAN_VOLUME * blur**3 / sine
            merit = (spots[first, SPOT_WEIGHT] * spots[second, SPOT_WEIGHT]) ** 2 / (1 + chance)
            cost += _PAIR_OVERHEAD
            set_vector(pairs, pair_count, 0, (float(first), float(second), cost))
            pairs[pair_count, 3] = merit * sine / cost
            pair_count += 1

    plan = np.empty((min(pair_count, max_pair_count), 3))
    for row in range(len(plan)):
        best = 0
        for i in range(pair_count):
            best = i if pairs[i, 3] > pairs[best, 3] else best
        set_vector(plan, row, 0, get_vector(pairs, best, 0))
        pairs[best, 3] = -1.0
        for i in range(pair_count):
            for anchor in (plan[row, 0], plan[row, 1]):
                if pairs[i, 0] == anchor or pairs[i, 1] == anchor:
                    pairs[i, 3] *= _REUSE_PENALTY
    return plan


@jit_helper
def _build_pair_frame(u: Vector, v: Vector) -> tuple[Vector, Vector, Vector]:
    """Return orthonormal axes that treat the unit vectors `u` and `v` alike."""
    bisector, difference = normalize(add_scaled(u, v, 1.0)), normalize(add_scaled(u, v, -1.0))
    return bisector, difference, cross(bisector, difference)


@jit_helper
def _normalize_points(points: np.ndarray, count: int, length: float) -> None:
    """Make `points` unit vectors, with their length relative to `length` in the fourth row."""
    for i in range(count):
        norm = np.sqrt(points[0, i] ** 2 + points[1, i] ** 2 + points[2, i] ** 2)
        points[0, i] /= norm
        points[1, i] /= norm
        points[2, i] /= norm
        points[3, i] = norm / f32(length)


@jit_helper
def _get_point(points: np.ndarray, index: int) -> Vector:
    return np.float64(points[0, index]), np.float64(points[1, index]), np.float64(points[2, index])


@jit_helper
def _is_representative(direction: Vector, images: np.ndarray) -> bool:
    """Return True for one of each set of equivalent directions: the nearest to a generic one."""
    own = dot(direction, _GENERIC_DIRECTION) + 1e-6
    for i in range(len(images)):  # noqa: SIM110  # numba compiles no generator expression
        if dot(direction, get_vector(images, i, 0)) > own:
            return False
    return True


@jit_helper
def _flag_partners(
    points: np.ndarray, count: int, anchor: Vector, shape: tuple[float, ...], flags: np.ndarray
) -> None:
    """Flag the `points` that form `shape` with `anchor`, themselves or as their Friedel mates."""
    x, y, z = f32(anchor[0]), f32(anchor[1]), f32(anchor[2])
    cosine, inverse_sine, ratio, limit = f32(shape[0]), f32(shape[1]), f32(shape[2]), f32(shape[3])
    for i in range(count):
        angle = (
            abs(x * points[0, i] + y * points[1, i] + z * points[2, i]) - cosine
        ) * inverse_sine
        stretch = points[3, i] - ratio
        flags[i] = angle * angle + stretch * stretch < limit


@jit_helper
def _score_batch(
    batch: np.ndarray, count: int, probes: np.ndarray, metric: np.ndarray, best: np.ndarray
) -> None:
    """Score `count` orientations on `probes`, and merge them into `best`, which stays sorted.

    Rows 0 to 8 of `batch` are the pair's axes in Miller indices, and row 9 receives the scores.
    """
    aa, bb, cc, ab, ac, bc = metric[0], metric[1], metric[2], metric[3], metric[4], metric[5]
    for i in range(count):
        batch[9, i] = 0
    for probe in range(len(probes)):
        x, y, z = probes[probe, 0], probes[probe, 1], probes[probe, 2]
        gain, precision = probes[probe, 3], probes[probe, 4]
        for i in range(count):
            h = x * batch[0, i] + y * batch[3, i] + z * batch[6, i]
            k = x * batch[1, i] + y * batch[4, i] + z * batch[7, i]
            m = x * batch[2, i] + y * batch[5, i] + z * batch[8, i]
            h, k, m = h - np.rint(h), k - np.rint(k), m - np.rint(m)
            square = h * (aa * h + ab * k + ac * m) + k * (bb * k + bc * m) + cc * m * m
            score = gain - precision * square
            batch[9, i] += score if score > 0 else f32(0)
    for i in range(count):
        position = len(best) - 1
        if batch[9, i] <= best[position, 9]:
            continue
        while position and best[position - 1, 9] < batch[9, i]:
            for column in range(10):
                best[position, column] = best[position - 1, column]
            position -= 1
        for column in range(10):
            best[position, column] = batch[column, i]


@jit_kernel(error_model="numpy", fastmath={"reassoc", "contract", "arcp", "nsz"})
def search_anchor_pair(
    spots: np.ndarray,
    first: int,
    second: int,
    basis: np.ndarray,
    rotations: np.ndarray,
    prior_sigmas: np.ndarray,
    noise: tuple[float, float],
    probe_count: int,
    result_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the best rotations for the anchors `first` and `second`, their scores, and an order.

    The order lists `spots` for a fit: the anchors, then the most informative. Up to `probe_count`
    of those give the scores, which are log likelihood ratios, in falling order.
    """
    reciprocal = get_rows(basis)
    direct = compute_dual_basis(reciprocal)
    volume = abs(dot(direct[0], cross(direct[1], direct[2])))
    if spots[first, SPOT_LENGTH] > spots[second, SPOT_LENGTH]:
        first, second = second, first
    lengths = spots[first, SPOT_LENGTH], spots[second, SPOT_LENGTH]
    variances = (
        _get_spot_variance(spots, first, prior_sigmas, noise),
        _get_spot_variance(spots, second, prior_sigmas, noise),
    )
    u, v = normalize(get_vector(spots, first, 0)), normalize(get_vector(spots, second, 0))
    cosine, frame = dot(u, v), _build_pair_frame(u, v)
    sine_squared = 1 - cosine**2
    angular = variances[0] / lengths[0] ** 2, variances[1] / lengths[1] ** 2
    pair_variance = angular[0] + angular[1]

    # The anchors' errors reach another spot through its components along them and normal to both.
    likelihoods, spot_variances = np.empty(len(spots)), np.empty(len(spots))
    for i in range(len(spots)):
        along_u, along_v = dot(get_vector(spots, i, 0), u), dot(get_vector(spots, i, 0), v)
        square = spots[i, SPOT_LENGTH] ** 2
        levers = angular[0] * (square - along_v**2) + angular[1] * (square - along_u**2)
        variance = _get_spot_variance(spots, i, prior_sigmas, noise)
        variance += 0.4 * levers / sine_squared + 0.1 * pair_variance * square
        spot_variances[i] = variance
        odds = spots[i, SPOT_WEIGHT] / (2 - spots[i, SPOT_WEIGHT])
        likelihoods[i] = odds / (volume * _GAUSSIAN_VOLUME * variance * math.sqrt(variance))
    likelihoods[first], likelihoods[second] = 2e30, 1e30
    order = np.empty(len(spots), np.int64)
    order = order[: _select_largest(likelihoods, order)]
    probes, used_count = np.empty((probe_count, 5), np.float32), 0
    for i in order[2 : 2 + probe_count]:
        x, y, z = project_on_rows(frame, get_vector(spots, i, 0))
        probes[used_count, 0], probes[used_count, 1], probes[used_count, 2] = x, y, z
        probes[used_count, 3] = math.log(1 + likelihoods[i])
        probes[used_count, 4] = 0.5 / spot_variances[i]
        used_count += likelihoods[i] > 1
    probes = probes[:used_count]

    depths = (
        _get_shell_depth(lengths[0], variances[0], prior_sigmas),
        _get_shell_depth(lengths[1], variances[1], prior_sigmas),
    )
    capacity = (
        int(6 * math.pi * lengths[1] ** 2 * max(depths[0], depths[1]) * volume) // 8 * 8 + 512
    )
    shells, counts = np.empty((2, 4, capacity), np.float32), np.empty(2, np.int64)
    for side in range(2):
        inner, outer = max(lengths[side] - depths[side], 0.0), lengths[side] + depths[side]
        counts[side] = list_shell_points(reciprocal, (0.0, inner, outer, outer), shells[side])
        _normalize_points(shells[side], counts[side], lengths[side])
    images = np.empty((len(rotations), 3))
    for i in range(len(rotations)):
        set_vector(images, i, 0, project_on_rows(get_rows(rotations[i]), _GENERIC_DIRECTION))
    metric = np.empty(6, np.float32)
    for i, (row, column) in enumerate(((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))):
        metric[i] = dot(reciprocal[row], reciprocal[column]) * (1 if i < 3 else 2)

    anchors, partners = shells[0], shells[1]
    words = np.zeros(capacity // 8, np.uint64)  # most flags are 0, so they are read eight at a time
    flags = words.view(np.uint8)
    batch, batch_count = np.empty((10, _BATCH_SIZE), np.float32), i64(0)
    best = np.zeros((result_count, 10), np.float32)
    limit = _PAIR_SIGMAS**2 * pair_variance
    cosine_limit = math.sqrt(limit * sine_squared)
    precision_sum = 1 / angular[0] + 1 / angular[1] + 1 / prior_sigmas[STRAIN] ** 2
    for signed_index in range(2 * counts[0]):
        anchor = scale_vector(_get_point(anchors, signed_index // 2), 1.0 - 2 * (signed_index % 2))
        if not _is_representative(anchor, images):
            continue
        ratio = np.float64(anchors[3, signed_index // 2])
        shape = abs(cosine), 1 / math.sqrt(sine_squared), ratio, limit
        _flag_partners(partners, counts[1], anchor, shape, flags)
        for word in range((counts[1] + 7) // 8):
            if not words[word]:
                continue
            for i in range(8 * word, 8 * word + 8):
                if not flags[i]:
                    continue
                for sign in (1.0, -1.0):
                    partner = scale_vector(_get_point(partners, i), sign)
                    if abs(dot(anchor, partner) - cosine) > cosine_limit:
                        continue
                    stretch = (ratio - 1) / angular[0] + (partners[3, i] - 1) / angular[1]
                    crystal_frame = _build_pair_frame(anchor, partner)
                    for axis in range(3):
                        indices = project_on_rows(direct, crystal_frame[axis])
                        for k in range(3):
                            batch[3 * axis + k, batch_count] = indices[k] * (
                                1 + stretch / precision_sum
                            )
                    batch_count += 1
                    if batch_count == _BATCH_SIZE:
                        _score_batch(batch, batch_count, probes, metric, best)
                        batch_count = i64(0)
    _score_batch(batch, batch_count, probes, metric, best)

    results, scores, found_count = np.empty((result_count, 3, 3)), np.empty(result_count), 0
    while found_count < result_count and best[found_count, 9] > 0:
        row = best[found_count]
        for axis in range(3):
            h, k, m = row[3 * axis], row[3 * axis + 1], row[3 * axis + 2]
            vector = combine_rows(reciprocal, (np.float64(h), np.float64(k), np.float64(m)))
            set_vector(results[found_count], axis, 0, normalize(vector))
        axes = get_rows(results[found_count])
        for axis in range(3):
            lab_axis = combine_rows(frame, (axes[0][axis], axes[1][axis], axes[2][axis]))
            set_vector(results[found_count], axis, 0, lab_axis)
        scores[found_count] = row[9]
        found_count += 1
    return results[:found_count], scores[:found_count], order
