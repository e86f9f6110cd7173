"""Spot shapes other than a Gaussian: streaks, arcs, split spots and fringes."""

import numpy as np

from hitfinder.learn.simulate.experiment import Sample

__all__ = ["MAX_SWEEP_LENGTH", "compute_long_sigmas", "draw_satellites", "sweep_spots"]

MAX_SWEEP_LENGTH = 36.0  # pixels
_FRINGE_ORDERS = (-3, -2, -1, 1, 2, 3)
_MAX_FRINGED_SPOTS = 100  # the fringes of fainter spots are negligible


def sweep_spots(rng: np.random.Generator, blobs: np.ndarray, sample: Sample, edge: float) -> None:
    """Turn the `blobs` of one crystal into the streaks and arcs of `sample`, in place.

    `edge` is the radius at which they have the sample's nominal lengths.
    """
    # Only part of the spectrum and of the mosaic spread excites each reflection.
    relative_radius = (1 / blobs["curvature"] / edge) ** rng.choice([1, 1, rng.random()])
    scale = relative_radius * rng.lognormal(0, 0.35)
    scale *= rng.lognormal(0, rng.uniform(0, 0.4), len(blobs))
    for field, length in (("length", sample.streak_length), ("arc", sample.arc_length)):
        blobs[field] = np.minimum(length * scale, MAX_SWEEP_LENGTH)
    blobs["along"] = blobs["across"]
    blobs["rounding"] = rng.choice([0, rng.uniform(0, 4), 4])
    blobs["taper"] = rng.normal(0, rng.choice([0, 1, 2.5]), len(blobs))


def compute_long_sigmas(blobs: np.ndarray) -> np.ndarray:
    """Return the approximate sigma of each of `blobs` along its long axis."""
    return np.hypot(blobs["along"], np.maximum(blobs["length"], blobs["arc"]) / np.sqrt(12))


def draw_satellites(rng: np.random.Generator, blobs: np.ndarray, sample: Sample) -> np.ndarray:
    """Return the twins and fringes that `sample` adds to `blobs`, which are brightest first."""
    parts = [blobs[:0]]
    if sample.split:
        steps = sample.split * rng.uniform(0.7, 1.2, len(blobs))
        # Two domains displace all spots alike; two spectral lines or a twist follow the radius.
        angles = rng.uniform(0, 2 * np.pi)
        if rng.random() < 0.5:
            angles = blobs["angle"] + rng.choice([0, np.pi / 2])
        parts.append(_shift_blobs(blobs, steps, angles, rng.uniform(0.15, 1, len(blobs))))
    if sample.fringe_spacing:
        brightest, first_angle = blobs[:_MAX_FRINGED_SPOTS], rng.uniform(0, np.pi)
        # Off the exact Bragg condition, fringes are far stronger than a sinc² function's 5%.
        strength, exponent = rng.uniform(0.05, 0.7), rng.uniform(0.7, 2)
        for angle in (first_angle, first_angle + rng.uniform(1, 2))[: rng.integers(1, 3)]:
            spacing = sample.fringe_spacing * rng.lognormal(0, 0.2)
            parts += [
                _shift_blobs(brightest, order * spacing, angle, strength / abs(order) ** exponent)
                for order in _FRINGE_ORDERS
            ]
    return np.concatenate(parts)


def _shift_blobs(
    blobs: np.ndarray,
    distance: np.ndarray | float,
    angle: np.ndarray | float,
    weight: np.ndarray | float,
) -> np.ndarray:
    """Return a copy of `blobs`, moved by `distance` towards `angle` and scaled by `weight`."""
    shifted = blobs.copy()
    shifted["ss"] += distance * np.sin(angle)
    shifted["fs"] += distance * np.cos(angle)
    shifted["photons"] *= weight
    return shifted
