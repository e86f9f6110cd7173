"""From detector positions to reciprocal space, and from a lattice to detector positions."""

import math

import numpy as np

from hitfinder.indexing import layout as columns
from hitfinder.indexing.layout import (
    EXCITATION_DOUBLING_LENGTH,
    Vector,
    add_scaled,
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

__all__ = ["find_length_limit", "list_shell_points", "map_to_reciprocal_space", "predict_positions"]

_COUNTING_ERROR_SNR = 5.0  # at this SNR, counting noise doubles the variance of a position
_RADIAL_SMEAR = 0.002  # bandwidth adds this times the length to each pixel of radial error


def find_length_limit(reflection_count: int, depth: float, volume: float) -> float:
    """Return the length up to which `reflection_count` lie within `depth` of the Ewald sphere."""
    area = reflection_count / (2 * depth * volume)
    # The shell thickens with length. This inverts its volume, the integral of a square root.
    doubling = EXCITATION_DOUBLING_LENGTH
    return doubling * math.sqrt((1 + 1.5 * area / (math.pi * doubling**2)) ** (2 / 3) - 1)


@jit_kernel(error_model="numpy")
def map_to_reciprocal_space(
    candidates: np.ndarray, panels: np.ndarray, placement: tuple[float, ...]
) -> np.ndarray:
    """Return the SPOT_ columns for `candidates`, whose rows are fs, ss, panel, SNR and weight."""
    shift_x, shift_y, distance, pixel, wavelength = placement
    spots = np.empty((len(candidates), columns.SPOT_COLUMNS))
    for i in range(len(candidates)):
        panel = int(candidates[i, 2])
        position = get_vector(panels, panel, columns.PANEL_ORIGIN)
        position = add_scaled(position, (shift_x, shift_y, distance), 1.0)
        for axis in range(2):
            step = get_vector(panels, panel, columns.PANEL_FS + 3 * axis)
            position = add_scaled(position, step, candidates[i, axis])
        per_metre = 1 / (math.sqrt(dot(position, position)) * wavelength)
        ray = normalize(position)
        azimuthal = normalize((-ray[1], ray[0] + 1e-12, 0.0))
        radial = cross(azimuthal, ray)
        vector = scale_vector((ray[0], ray[1], ray[2] - 1), 1 / wavelength)
        for index, values in enumerate((vector, radial, azimuthal, ray)):
            set_vector(spots, i, 3 * index, values)
        length = math.sqrt(dot(vector, vector)) + 1e-9
        spots[i, columns.SPOT_LENGTH] = length
        spots[i, columns.SPOT_WEIGHT] = candidates[i, 4]
        spots[i, columns.SPOT_PIXEL] = pixel * per_metre
        spots[i, columns.SPOT_DISTANCE_GRADIENT] = radial[2] * distance * per_metre
        noise_ratio = _COUNTING_ERROR_SNR / max(candidates[i, 3], 3.0)
        variance = (pixel * per_metre) ** 2 * (1 + noise_ratio**2)
        spots[i, columns.SPOT_VARIANCES] = variance + (_RADIAL_SMEAR * length) ** 2
        spots[i, columns.SPOT_VARIANCES + 1] = variance
        spots[i, columns.SPOT_VARIANCES + 2] = 1 + (length / EXCITATION_DOUBLING_LENGTH) ** 2
    return spots


@jit_helper
def list_shell_points(
    basis: tuple[Vector, Vector, Vector],
    shell: tuple[float, float, float, float],
    points: np.ndarray,
) -> int:
    """Fill the columns of `points` with the lattice points in `shell`, and return their count.

    `shell` is the distance of its centre upstream of the origin, its inner and outer radii, and the
    largest length of a point. Of a shell about the origin, one of each Friedel pair is listed.
    """
    upstream, inner, outer, max_length = shell
    a, b, c = basis
    inverse_cc = 1 / dot(c, c)
    a_normal = add_scaled(a, c, -dot(a, c) * inverse_cc)
    b_normal = add_scaled(b, c, -dot(b, c) * inverse_cc)
    aa, ab, bb = dot(a_normal, a_normal), dot(a_normal, b_normal), dot(b_normal, b_normal)
    max_h, count = int(max_length / math.sqrt(aa - ab * ab / bb)), 0
    for h in range(-max_h if upstream else 0, max_h + 1):
        half_range = math.sqrt(max(max_length**2 - h * h * (aa - ab * ab / bb), 0.0) / bb)
        first_k = math.ceil(-h * ab / bb - half_range) if upstream or h else 0
        for k in range(first_k, math.floor(-h * ab / bb + half_range) + 1):
            start = add_scaled(scale_vector(a, float(h)), b, float(k))
            centred = start[0], start[1], start[2] + upstream
            middle = -dot(centred, c) * inverse_cc
            nearest = dot(centred, centred) + middle * dot(centred, c)
            if nearest >= outer * outer:
                continue
            far = math.sqrt((outer * outer - nearest) * inverse_cc)
            near = math.sqrt(max(inner * inner - nearest, 0.0) * inverse_cc)
            for low, high in ((middle - far, middle - near), (middle + near, middle + far)):
                for index in range(math.ceil(low), math.ceil(high)):
                    point = add_scaled(start, c, float(index))
                    if 1e-12 < dot(point, point) <= max_length**2 and count < points.shape[1]:
                        points[0, count], points[1, count], points[2, count] = point
                        count += 1
    return count


@jit_kernel(error_model="numpy")
def predict_positions(
    basis: np.ndarray,
    panels: np.ndarray,
    placement: tuple[float, ...],
    max_length: float,
    excitation_width: float,
    max_sigmas: float,
) -> np.ndarray:
    """Return the PREDICTED_ columns of the reflections of `basis` that fall on `panels`.

    They are at most `max_length` long, and within `max_sigmas` of the Ewald sphere.
    """
    shift_x, shift_y, distance, _, wavelength = placement
    rows, radius = get_rows(basis), 1 / wavelength
    direct = compute_dual_basis(rows)
    volume = abs(dot(direct[0], cross(direct[1], direct[2])))
    depth = max_sigmas * excitation_width
    depth *= math.sqrt(1 + (max_length / EXCITATION_DOUBLING_LENGTH) ** 2)
    points = np.empty((3, int(3 * math.pi * max_length**2 * depth * volume) + 1024), np.float32)
    count = list_shell_points(rows, (radius, radius - depth, radius + depth, max_length), points)
    predictions, kept = np.empty((count, columns.PREDICTED_INDICES + 3)), 0
    for i in range(count):
        point = np.float64(points[0, i]), np.float64(points[1, i]), np.float64(points[2, i])
        ray, length = (point[0], point[1], point[2] + radius), math.sqrt(dot(point, point))
        sigmas = (math.sqrt(dot(ray, ray)) - radius) / excitation_width
        sigmas /= math.sqrt(1 + (length / EXCITATION_DOUBLING_LENGTH) ** 2)
        if abs(sigmas) > max_sigmas:
            continue
        for panel in range(len(panels)):
            origin = get_vector(panels, panel, columns.PANEL_ORIGIN)
            origin = add_scaled(origin, (shift_x, shift_y, distance), 1.0)
            normal = get_vector(panels, panel, columns.PANEL_NORMAL)
            reach = dot(origin, normal) / dot(ray, normal)
            offset = add_scaled(scale_vector(ray, reach), origin, -1.0)
            fs = dot(offset, get_vector(panels, panel, columns.PANEL_FS_DUAL))
            ss = dot(offset, get_vector(panels, panel, columns.PANEL_SS_DUAL))
            bounds = panels[panel, columns.PANEL_BOUNDS :]
            if reach > 0 and bounds[0] <= fs < bounds[1] and bounds[2] <= ss < bounds[3]:
                set_vector(predictions, kept, columns.PREDICTED_FS, (fs, ss, length))
                predictions[kept, columns.PREDICTED_EXCITATION] = sigmas
                indices = project_on_rows(direct, point)
                set_vector(predictions, kept, columns.PREDICTED_INDICES, indices)
                kept += 1
                break
    return predictions[:kept]
