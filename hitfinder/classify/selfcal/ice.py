"""Where the ice rings lie, learned from frames with grainy ice where no geometry says so.

Only the pattern of hexagonal ice is accepted. Any other recurring rings may be the sample's own,
on which every single crystal's spots would lie too.
"""

from collections.abc import Sequence

import numpy as np

from hitfinder.classify.guard.features import explain_features
from hitfinder.classify.guard.kinds import Kind
from hitfinder.config.model import ICE_RINGS_A

__all__ = ["compute_ring_radii", "fit_ice_geometry"]

_MIN_GRAINS, _MIN_GRAIN_FRACTION = 6, 0.3  # of a frame that is searched for ice
_MIN_POOLED_GRAINS = 20
_MIN_FIRST_RADIUS = 60  # pixels; closer to the beam, the rings overlap
_WAVELENGTHS_A = np.arange(0.5, 2.2, 0.025)
_TOLERANCE = 3.5  # pixels
_MIN_MATCHED_FRACTION = 0.75
_MAX_SINE = 0.65


def compute_ring_radii(
    spacings_a: Sequence[float], distance_px: float, wavelength_a: float
) -> np.ndarray:
    """Return the radii in pixels of the rings `spacings_a`; none if a parameter is NaN."""
    sines = wavelength_a / (2 * np.array(spacings_a, float))
    radii = distance_px * np.tan(2 * np.arcsin(sines[sines < _MAX_SINE]))
    return radii[np.isfinite(radii)]


def fit_ice_geometry(
    frames: Sequence[np.ndarray], beam: tuple[float, float]
) -> tuple[float, float] | None:
    """Return the distance in pixels and the wavelength in Å that put ice rings on the grains.

    Each of `frames` is an array of FEATURE_DTYPE. Only the ring radii are well determined.
    """
    grain_radii = [np.empty(0)]
    for records in frames:
        kinds = explain_features(records, beam, np.empty(0), 0.0, np.empty((0, 3)))
        grains = records["position"][kinds == Kind.RING]
        if len(grains) >= max(_MIN_GRAINS, _MIN_GRAIN_FRACTION * np.sum(kinds == Kind.SPOT)):
            grain_radii.append(np.hypot(*(grains - beam).T))
    radii = np.concatenate(grain_radii)
    if len(radii) < _MIN_POOLED_GRAINS or not _MIN_FIRST_RADIUS + 1 < radii.max() < 1e5:
        return None
    histogram = np.bincount(np.rint(2 * radii).astype(int))  # in half pixels
    density = np.sqrt(np.convolve(histogram, np.bartlett(11), "same"))
    first_radii = np.arange(_MIN_FIRST_RADIUS, radii.max(), 0.5)
    best_score, geometry = -1.0, (0.0, 0.0)
    for wavelength in _WAVELENGTHS_A:
        unit_radii = compute_ring_radii(ICE_RINGS_A, 1.0, wavelength)
        distances = first_radii / unit_radii[0]
        predicted = 2 * distances[:, None] * unit_radii
        scores = np.interp(predicted, np.arange(len(density)), density, right=0).sum(1)
        if scores.max() > best_score:
            best_score, geometry = (
                scores.max(),
                (float(distances[scores.argmax()]), float(wavelength)),
            )
    is_matched = abs(radii[:, None] - compute_ring_radii(ICE_RINGS_A, *geometry)) < _TOLERANCE
    has_triplet = (is_matched[:, :3].sum(0) >= 3).all()
    return geometry if has_triplet and is_matched.any(1).mean() >= _MIN_MATCHED_FRACTION else None
