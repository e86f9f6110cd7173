"""Assigns spots to a lattice, refines it, and computes its Bayes factor against chance.

The model is linear about a starting rotation, so a Kalman filter gives the least-squares solution
one spot at a time. The product of its predictive densities is the marginal likelihood, which pays
for every refined parameter. Under chance, lattice points lie near a spot with the density `volume`.
"""

import math

import numpy as np

from hitfinder.indexing import layout as columns
from hitfinder.indexing.layout import (
    DISTANCE,
    ROTATION,
    SHIFT,
    SPOT_AXES,
    SPOT_VARIANCES,
    SPOT_WEIGHT,
    STRAIN,
    Vector,
    add_scaled,
    combine_rows,
    compute_dual_basis,
    cross,
    dot,
    get_rows,
    get_vector,
    normalize,
    project_on_rows,
    scale_vector,
    set_vector,
)
from hitfinder.jit import jit_helper, jit_kernel

__all__ = ["MATCH_GAIN", "fit_lattice", "mark_explained_spots"]

# A match is three indices, and the log likelihood ratio of its spot: positive if it is assigned.
MATCH_GAIN = 3

_SHARES = (0.95, 0.6, 0.3, 0.1)  # hypotheses for the share of Bragg spots that one lattice owns
_OUTLIER_SHARE, _OUTLIER_VARIANCE = 0.08, 6.0  # the errors' heavy tail
_NOISE_PRIOR_COUNT = 8.0  # the given noise counts as this many residuals
_MIN_NOISE_RATIO, _MAX_NOISE_RATIO = 0.3, 3.0
_ZONE_SEED_COUNT, _ZONE_SPOT_COUNT = 9, 3
_LOG_TWO_PI = math.log(2 * math.pi)
_MAX_CHANCE_REMOVAL = 0.2


@jit_kernel(error_model="numpy", fastmath={"reassoc", "contract", "arcp", "nsz"})
def fit_lattice(
    spots: np.ndarray,
    order: np.ndarray,
    rotation: np.ndarray,
    basis: np.ndarray,
    strains: np.ndarray,
    prior_sigmas: np.ndarray,
    noise: tuple[float, float],
    pass_count: int,
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray, np.ndarray, tuple[float, float]]:
    """Fit `basis` @ `rotation` to `spots[order]`, of which the first two are known to match.

    The first pass assigns each spot by the estimate so far. Later ones assign all by the previous
    pass's result, and re-estimate `noise`, the position error and the excitation width.

    Return the log Bayes factor given that the orientation is within `prior_sigmas` of `rotation`,
    the refined basis, the parameters, their covariance, a match for each of `order`, and the noise.
    """
    count, size = len(order), len(prior_sigmas)
    reciprocal, to_crystal = get_rows(basis), get_rows(rotation)
    direct = compute_dual_basis(reciprocal)
    log_volume = math.log(abs(dot(direct[0], cross(direct[1], direct[2]))))
    jacobians, axes = np.empty((count, 3, size)), np.empty((count, 12))
    for i in range(count):
        for column in range(0, 12, 3):
            vector = project_on_rows(to_crystal, get_vector(spots, order[i], column))
            set_vector(axes, i, column, vector)
        _fill_jacobian(spots[order[i]], axes, i, strains, jacobians[i])

    # The last row of a state holds the parameters, and the others their covariance.
    state, previous = np.empty((size + 1, size)), np.empty((size + 1, size))
    matches, work = np.empty((count, 4)), np.empty((4, size))
    position_error, excitation_width = noise
    log_likelihood = 0.0
    for pass_index in range(pass_count):
        state, previous = previous, state
        for row in range(size + 1):
            for column in range(size):
                state[row, column] = prior_sigmas[row] ** 2 if row == column else 0.0
        gate = previous if pass_index else state
        log_likelihood = position_sum = excitation_sum = match_count = 0.0
        for i in range(count):
            spot, vector = spots[order[i]], get_vector(axes, i, 0)
            corrected = vector
            for axis in range(3):
                change = _multiply_vectors(jacobians[i, axis], gate[size])
                corrected = add_scaled(
                    corrected, get_vector(axes, i, SPOT_AXES + 3 * axis), -change
                )
            h, k, m = project_on_rows(direct, corrected)
            indices = np.rint(h), np.rint(k), np.rint(m)
            point = combine_rows(reciprocal, indices)
            residual = add_scaled(corrected, point, -1.0)
            set_vector(matches, i, 0, indices)

            core = tail = 0.0
            core_product = tail_product = 1.0
            for axis in range(3):
                unit = spot[SPOT_VARIANCES + axis]
                variance = unit * (excitation_width if axis == 2 else position_error) ** 2
                square = dot(residual, get_vector(axes, i, SPOT_AXES + 3 * axis)) ** 2
                spread = _propagate_covariance(gate, jacobians[i, axis], work[0])
                work[1, axis], work[2, axis] = variance, (square + spread) / unit
                core += square / (variance + spread)
                tail += square / (variance * _OUTLIER_VARIANCE + spread)
                core_product *= variance + spread
                tail_product *= variance * _OUTLIER_VARIANCE + spread
            core = math.log(1 - _OUTLIER_SHARE) - (core + math.log(core_product)) / 2
            tail = math.log(_OUTLIER_SHARE) - (tail + math.log(tail_product)) / 2
            weight = spot[SPOT_WEIGHT]
            gain = (
                max(core, tail) - 1.5 * _LOG_TWO_PI - log_volume + math.log(weight / (2 - weight))
            )
            if i < 2 and not pass_index:
                gain, tail = 1.0, core
            if gain <= 0 or dot(indices, indices) == 0 or _is_assigned(matches, i):
                matches[i, MATCH_GAIN] = 0.0
                continue
            matches[i, MATCH_GAIN] = max(core, tail) - 1.5 * _LOG_TWO_PI - log_volume
            matches[i, MATCH_GAIN] = max(matches[i, MATCH_GAIN], 1e-3)
            inflation = _OUTLIER_VARIANCE if tail > core else 1.0
            log_likelihood += math.log(_OUTLIER_SHARE if tail > core else 1 - _OUTLIER_SHARE)
            log_likelihood -= log_volume
            offset = add_scaled(vector, point, -1.0)
            for axis in range(3):
                measured = dot(offset, get_vector(axes, i, SPOT_AXES + 3 * axis))
                variance = work[1, axis] * inflation
                log_likelihood += _update_state(
                    state, jacobians[i, axis], measured, variance, work[0]
                )
            position_sum += (work[2, 0] + work[2, 1]) / (2 * inflation)
            excitation_sum += work[2, 2] / inflation
            match_count += 1
        if 0 < pass_index < pass_count - 1:
            position_error = _estimate_noise(noise[0], position_sum, match_count)
            excitation_width = _estimate_noise(noise[1], excitation_sum, match_count)

    refined = np.empty((3, 3))
    _apply_parameters(state[size], reciprocal, strains, to_crystal, refined)
    significance = log_likelihood + _weigh_assignment(spots, order, matches)
    fitted_noise = position_error, excitation_width
    return significance, refined, state[size], state[:size], matches, fitted_noise


@jit_helper
def _fill_jacobian(
    spot: np.ndarray, axes: np.ndarray, row: int, strains: np.ndarray, jacobian: np.ndarray
) -> None:
    """Fill in how each parameter moves a lattice point relative to `spot`, along each axis."""
    vector = get_vector(axes, row, 0)
    for axis in range(3):
        direction = get_vector(axes, row, SPOT_AXES + 3 * axis)
        set_vector(jacobian, axis, ROTATION, cross(vector, direction))
        pixel = spot[columns.SPOT_PIXEL] if axis < 2 else 0.0
        jacobian[axis, SHIFT] = -pixel * spot[SPOT_AXES + 3 * axis]
        jacobian[axis, SHIFT + 1] = -pixel * spot[SPOT_AXES + 3 * axis + 1]
        jacobian[axis, DISTANCE] = 0.0 if axis else -spot[columns.SPOT_DISTANCE_GRADIENT]
        for index in range(len(strains)):
            strained = project_on_rows(get_rows(strains[index]), vector)
            jacobian[axis, STRAIN + index] = dot(direction, strained)


@jit_helper
def _multiply_vectors(u: np.ndarray, v: np.ndarray) -> float:
    total = 0.0
    for i in range(len(u)):
        total += u[i] * v[i]
    return total


@jit_helper
def _propagate_covariance(state: np.ndarray, gradient: np.ndarray, product: np.ndarray) -> float:
    """Return the variance of a prediction with `gradient`; leave covariance @ it in `product`."""
    for row in range(len(gradient)):
        product[row] = _multiply_vectors(state[row], gradient)
    return max(_multiply_vectors(product, gradient), 0.0)


@jit_helper
def _update_state(
    state: np.ndarray, gradient: np.ndarray, measured: float, variance: float, product: np.ndarray
) -> float:
    """Absorb one measurement into `state`, and return its log predictive density."""
    size = len(gradient)
    variance += _propagate_covariance(state, gradient, product)
    innovation = measured - _multiply_vectors(gradient, state[size])
    for row in range(size + 1):
        factor = (product[row] if row < size else -innovation) / variance
        for column in range(size):
            state[row, column] -= factor * product[column]
    return -(innovation * innovation / variance + math.log(variance) + _LOG_TWO_PI) / 2


@jit_helper
def _is_assigned(matches: np.ndarray, row: int) -> bool:
    """Return True if an earlier spot has the indices of `row`: a split spot counts once."""
    for i in range(row):
        if matches[i, MATCH_GAIN] > 0 and get_vector(matches, i, 0) == get_vector(matches, row, 0):
            return True
    return False


@jit_helper
def _estimate_noise(expected: float, square_sum: float, count: float) -> float:
    variance = (square_sum + _NOISE_PRIOR_COUNT * expected**2) / (count + _NOISE_PRIOR_COUNT)
    return min(max(math.sqrt(variance), _MIN_NOISE_RATIO * expected), _MAX_NOISE_RATIO * expected)


@jit_helper
def _apply_parameters(
    parameters: np.ndarray,
    reciprocal: tuple[Vector, Vector, Vector],
    strains: np.ndarray,
    to_crystal: tuple[Vector, Vector, Vector],
    refined: np.ndarray,
) -> None:
    """Fill `refined` with the laboratory basis that `parameters` describe."""
    turn = parameters[ROTATION], parameters[ROTATION + 1], parameters[ROTATION + 2]
    angle, axis = math.sqrt(dot(turn, turn)), normalize(turn)
    for row in range(3):
        vector = reciprocal[row]
        for _ in range(4):  # the strain acts on the observed vectors, so invert it
            strained = reciprocal[row]
            for index in range(len(strains)):
                change = project_on_rows(get_rows(strains[index]), vector)
                strained = add_scaled(strained, change, parameters[STRAIN + index])
            vector = strained
        turned = scale_vector(vector, math.cos(angle))
        turned = add_scaled(turned, cross(axis, vector), math.sin(angle))
        turned = add_scaled(turned, axis, dot(axis, vector) * (1 - math.cos(angle)))
        set_vector(refined, row, 0, combine_rows(to_crystal, turned))


@jit_helper
def _find_densest_zone(matches: np.ndarray) -> Vector:
    """Return the normal of the lattice plane through the origin that holds the most matches."""
    best_normal, best_count, seed_count = (0.0, 0.0, 0.0), 0, 0
    for i in range(len(matches)):
        if matches[i, MATCH_GAIN] <= 0 or seed_count == _ZONE_SEED_COUNT:
            continue
        seed_count += 1
        for j in range(i):
            normal = cross(get_vector(matches, i, 0), get_vector(matches, j, 0))
            if matches[j, MATCH_GAIN] <= 0 or dot(normal, normal) == 0:
                continue
            count = 0
            for k in range(len(matches)):
                count += (matches[k, MATCH_GAIN] > 0) & (
                    dot(normal, get_vector(matches, k, 0)) == 0
                )
            if count > best_count:
                best_normal, best_count = normal, count
    return best_normal


@jit_helper
def _weigh_assignment(spots: np.ndarray, order: np.ndarray, matches: np.ndarray) -> float:
    """Return the log prior of the assignment, less the evidence of most of its densest zone.

    Spots in one plane are not independent: a wrong cell or a twin can share a zone with the
    crystal, and the fringes of a streak lie in one. So only the zone's first few spots count.
    """
    normal, best = _find_densest_zone(matches), -np.inf
    for share in _SHARES:
        total, product, zone_count = 0.0, 1.0, 0
        for i in range(len(order)):
            prior = share * spots[order[i], SPOT_WEIGHT]
            is_match = matches[i, MATCH_GAIN] > 0
            is_in_zone = is_match and dot(normal, get_vector(matches, i, 0)) == 0
            zone_count += is_in_zone
            if is_in_zone and zone_count > _ZONE_SPOT_COUNT:
                total -= matches[i, MATCH_GAIN]
            else:
                product *= prior if is_match else 1 - prior
            if product < 1e-200:
                total, product = total + math.log(product), 1.0
        best = max(best, total + math.log(product))
    return best


@jit_kernel(error_model="numpy")
def mark_explained_spots(
    spots: np.ndarray, basis: np.ndarray, noise: tuple[float, float], max_sigmas: float
) -> np.ndarray:
    """Return True for each of `spots` within `max_sigmas` of a point of the laboratory `basis`.

    For a dense lattice the limit shrinks, so that few spots of other crystals are marked.
    """
    reciprocal = get_rows(basis)
    direct = compute_dual_basis(reciprocal)
    volume = abs(dot(direct[0], cross(direct[1], direct[2])))
    is_explained = np.empty(len(spots), np.bool_)
    for i in range(len(spots)):
        vector = get_vector(spots, i, 0)
        h, k, m = project_on_rows(direct, vector)
        residual = combine_rows(reciprocal, (h - np.rint(h), k - np.rint(k), m - np.rint(m)))
        square, chance = 0.0, 4 / 3 * math.pi * volume
        for axis in range(3):
            variance = spots[i, SPOT_VARIANCES + axis] * noise[axis // 2] ** 2
            square += dot(residual, get_vector(spots, i, SPOT_AXES + 3 * axis)) ** 2 / variance
            chance *= math.sqrt(variance)
        is_explained[i] = square < max_sigmas**2 and chance * square**1.5 < _MAX_CHANCE_REMOVAL
    return is_explained
