"""The column layouts and the vector arithmetic that the indexing kernels share.

Vectors are tuples, since array expressions allocate, and take seconds to compile.
"""

import math
from typing import Any

import numpy as np

from hitfinder.jit import jit_helper

Vector = tuple[float, float, float]
f32: Any = np.float32  # a cast inside kernels, where a bare literal would widen to float64
i64: Any = np.int64  # for counters, so that a function is not compiled again for a literal

# A panel: position = origin + fs * FS + ss * SS for array indices. The duals invert that.
# The bounds are the low and high edges in fs, then in ss.
PANEL_ORIGIN, PANEL_FS, PANEL_SS, PANEL_NORMAL, PANEL_FS_DUAL, PANEL_SS_DUAL = range(0, 18, 3)
PANEL_BOUNDS, PANEL_COLUMNS = 18, 22

# A spot: a candidate in reciprocal space, in 1/Å. After its scattering vector come the three axes
# of its error: radial and azimuthal on the Ewald sphere, and the ray, normal to the sphere.
SPOT_VECTOR, SPOT_AXES = 0, 3
(
    SPOT_LENGTH,
    SPOT_WEIGHT,  # the probability that it is a Bragg spot
    SPOT_PIXEL,  # the length of one pixel there
    SPOT_DISTANCE_GRADIENT,  # its radial movement for a relative change of the distance
    SPOT_VARIANCES,  # along each axis, for a position error and an excitation width of 1
) = range(12, 17)
SPOT_COLUMNS = SPOT_VARIANCES + 3

# The parameters of a fit: rotation in radians, detector shift in pixels, relative change of the
# distance, and one to six strains.
ROTATION, SHIFT, DISTANCE, STRAIN = 0, 3, 5, 6

# A prediction
(
    PREDICTED_FS,
    PREDICTED_SS,
    PREDICTED_LENGTH,
    PREDICTED_EXCITATION,  # in sigmas
    PREDICTED_INDICES,  # three, in the basis that was given
) = range(5)

# Mosaicity and bandwidth widen a reflection as much as the crystal's size does at this length.
EXCITATION_DOUBLING_LENGTH = 0.25


@jit_helper
def get_vector(table: np.ndarray, row: int, column: int) -> Vector:
    return table[row, column], table[row, column + 1], table[row, column + 2]


@jit_helper
def set_vector(table: np.ndarray, row: int, column: int, vector: Vector) -> None:
    table[row, column], table[row, column + 1], table[row, column + 2] = vector


@jit_helper
def dot(u: Vector, v: Vector) -> float:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@jit_helper
def cross(u: Vector, v: Vector) -> Vector:
    return u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]


@jit_helper
def scale_vector(u: Vector, factor: float) -> Vector:
    return u[0] * factor, u[1] * factor, u[2] * factor


@jit_helper
def add_scaled(u: Vector, v: Vector, factor: float) -> Vector:
    return u[0] + v[0] * factor, u[1] + v[1] * factor, u[2] + v[2] * factor


@jit_helper
def normalize(u: Vector) -> Vector:
    return scale_vector(u, 1 / math.sqrt(dot(u, u) + 1e-300))


@jit_helper
def get_rows(matrix: np.ndarray) -> tuple[Vector, Vector, Vector]:
    return (
        (matrix[0, 0], matrix[0, 1], matrix[0, 2]),
        (matrix[1, 0], matrix[1, 1], matrix[1, 2]),
        (matrix[2, 0], matrix[2, 1], matrix[2, 2]),
    )


@jit_helper
def project_on_rows(rows: tuple[Vector, Vector, Vector], u: Vector) -> Vector:
    """Return rows @ u."""
    return dot(rows[0], u), dot(rows[1], u), dot(rows[2], u)


@jit_helper
def combine_rows(rows: tuple[Vector, Vector, Vector], u: Vector) -> Vector:
    """Return u @ rows."""
    return add_scaled(add_scaled(scale_vector(rows[0], u[0]), rows[1], u[1]), rows[2], u[2])


@jit_helper
def compute_dual_basis(rows: tuple[Vector, Vector, Vector]) -> tuple[Vector, Vector, Vector]:
    """Return the direct basis of a reciprocal one, or the reverse."""
    a, b, c = rows
    factor = 1 / dot(a, cross(b, c))
    return (
        scale_vector(cross(b, c), factor),
        scale_vector(cross(c, a), factor),
        scale_vector(cross(a, b), factor),
    )
