"""The Bragg reflections of a still crystal."""

import math

import numpy as np
from scipy.spatial.transform import Rotation

from hitfinder.errors import InputError
from hitfinder.jit import jit_kernel
from hitfinder.learn.simulate.experiment import Beam, Sample

__all__ = ["check_cell", "draw_reflections"]

_MAX_EXCITATION_SIGMAS = 3.0  # sigmas from the Ewald sphere within which a reflection is listed


def check_cell(cell: tuple[float, ...]) -> None:
    """Raise InputError unless `cell` (a, b, c in Å; alpha, beta, gamma in degrees) is valid."""
    cosines = np.cos(np.radians(cell[3:]))
    volume = 1 - (cosines**2).sum() + 2 * cosines.prod()  # squared, for edges of 1
    if not (all(2 <= edge <= 1000 for edge in cell[:3]) and volume > 0.01):
        raise InputError(
            "a unit cell needs edges of 2 to 1000 ångström, and angles that give a positive volume"
        )


def compute_reciprocal_basis(cell: tuple[float, ...]) -> np.ndarray:
    """Return the reciprocal basis of the unit cell `cell`, as the rows a*, b* and c*, in 1/Å."""
    a, b, c = cell[:3]
    alpha, beta, gamma = np.cos(np.radians(cell[3:]))
    metric = np.outer((a, b, c), (a, b, c)) * [
        [1, gamma, beta],
        [gamma, 1, alpha],
        [beta, alpha, 1],
    ]
    return np.linalg.inv(np.linalg.cholesky(metric)).T


def draw_reflections(
    rng: np.random.Generator, sample: Sample, beam: Beam, q_max: float
) -> np.ndarray:
    """Return the reflections of `sample` in one random orientation, up to `q_max` in 1/Å.

    Each row holds x / z and y / z of the diffracted ray, and the relative intensity.
    """
    basis = _draw_orientation(rng, sample).apply(compute_reciprocal_basis(sample.cell))
    limits = np.ceil(q_max * np.array(sample.cell[:2])).astype(np.int64)
    # A reflection's rocking width grows with resolution through mosaicity and bandwidth.
    widths = (0.4 / sample.domain_a, sample.mosaicity, beam.bandwidth * beam.wavelength_a / 2)
    excited = _list_reflections_near_ewald_sphere(
        basis, limits, 1 / beam.wavelength_a, q_max, widths
    )
    x, y, q, partiality = excited.T
    wilson = rng.exponential(size=len(q)) * np.exp(-sample.b_factor * q**2 / 2)
    return np.column_stack([x, y, wilson * partiality])


def _draw_orientation(rng: np.random.Generator, sample: Sample) -> Rotation:
    """Return a uniform rotation; for an aligned `sample`, one with c* nearly across the beam."""
    if not sample.aligned:
        return Rotation.random(rng=rng)
    spin, azimuth = rng.uniform(0, 2 * np.pi, 2)
    return Rotation.from_euler("zxz", (spin, rng.normal(np.pi / 2, 0.15), azimuth))


@jit_kernel
def _list_reflections_near_ewald_sphere(
    basis: np.ndarray, limits: np.ndarray, k: float, q_max: float, widths: tuple[float, ...]
) -> np.ndarray:
    """Return rows of (x / z, y / z, q, partiality) for the lattice points near the Ewald sphere.

    `basis` holds the reciprocal vectors, `limits` the largest absolute values of the first two
    Miller indices, and `k` one over the wavelength. `widths` are the rocking widths due to domain
    size, mosaicity and bandwidth.
    """
    size, mosaic, bandwidth = widths
    shell = _MAX_EXCITATION_SIGMAS * math.sqrt(
        size**2 + (mosaic * q_max) ** 2 + (bandwidth * q_max**2) ** 2
    )
    a, b, c = basis
    c_squared = c[0] ** 2 + c[1] ** 2 + c[2] ** 2
    rows = [(0.0, 0.0, 0.0, 0.0)][:0]
    for h in range(-limits[0], limits[0] + 1):
        for m in range(-limits[1], limits[1] + 1):
            # Solve for the intervals of this lattice row that lie within the shell.
            x0, y0, z0 = h * a[0] + m * b[0], h * a[1] + m * b[1], h * a[2] + m * b[2] + k
            middle = -(x0 * c[0] + y0 * c[1] + z0 * c[2]) / c_squared
            nearest = x0 * x0 + y0 * y0 + z0 * z0 - middle**2 * c_squared
            if nearest >= (k + shell) ** 2:
                continue
            outer = math.sqrt(((k + shell) ** 2 - nearest) / c_squared)
            inner = math.sqrt(max((k - shell) ** 2 - nearest, 0.0) / c_squared)
            for low, high in ((middle - outer, middle - inner), (middle + inner, middle + outer)):
                for n in range(math.ceil(low), math.ceil(high)):
                    x, y, z = x0 + n * c[0], y0 + n * c[1], z0 + n * c[2]
                    q = math.sqrt(x * x + y * y + (z - k) ** 2)
                    sigma = math.sqrt(size**2 + (mosaic * q) ** 2 + (bandwidth * q * q) ** 2)
                    error = (math.sqrt(x * x + y * y + z * z) - k) / sigma
                    if 1e-6 < q < q_max and abs(error) < _MAX_EXCITATION_SIGMAS and z > 0.1 * k:
                        rows.append((x / z, y / z, q, math.exp(-(error**2) / 2) * size / sigma))
    result = np.empty((len(rows), 4))
    for n, row in enumerate(rows):
        result[n] = row
    return result
