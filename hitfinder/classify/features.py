"""The features that the networks receive for each candidate, in addition to its patch."""

import numpy as np
from numba import njit

from hitfinder.classify.guard.decision import Guard
from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.pixels.parameters import f32
from hitfinder.classify.selfcal.ice import compute_ring_radii
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Context
from hitfinder.jit import jit_kernel

__all__ = [
    "FRAME_FEATURE_COUNT",
    "PATCH_FEATURE_COUNT",
    "SPOT_FEATURE_COUNT",
    "SPOT_FEATURE_GROUPS",
    "ContextFeatures",
    "compute_patch_features",
]

PATCH_FEATURE_COUNT, SPOT_FEATURE_COUNT, FRAME_FEATURE_COUNT = 5, 17, 4
# The group of each spot feature, for `hitfinder explain`
SPOT_FEATURE_GROUPS = (
    "ring", "ring", "", "streak", "", "crowd", "crowd",
    "listed", "listed", "", "ring", "streak", "", "",
    "ring", "ring", "streak",
)  # fmt: skip
_MAX_NEIGHBOURS = 768  # only this many of the strongest candidates count as neighbours
_STREAK_SIGMAS = 4.0


class ContextFeatures:
    """The layout, beam position, ring radii, guard and frame features of one `context`."""

    def __init__(self, context: Context, layout: TileLayout, settings: ModelSettings) -> None:
        setup, calibration = context.setup, context.calibration
        self.layout = layout
        self.beam = (calibration and calibration.beam_px) or (0.0, 0.0)
        self.panel_beams = layout.to_panel_coordinates(self.beam)
        self.learned_gain = (
            calibration.response.gain if calibration and calibration.response else np.inf
        )
        self.ring_width = settings.ring_width_px
        self.wavelength_a = setup.wavelength_a or np.nan
        self.distance_px = (setup.distance_m or np.nan) / (setup.pixel_m or np.nan)
        ice_geometry = calibration.ice_geometry if calibration else None
        ring_geometry = ice_geometry or (self.distance_px, self.wavelength_a)
        self.ring_radii = compute_ring_radii(settings.rings_a, *ring_geometry)
        baseline = calibration.guard_baseline if calibration else None
        self.guard = Guard(layout, self.beam, self.ring_radii, self.ring_width, baseline)
        self.frame_features = np.array(
            [
                np.log((layout.valid_pixel_count + 1) / 1e6),
                setup.beam_known or ice_geometry is not None,  # ice rings fix the centre too
                len(self.ring_radii) > 0,
                context.has_hot_pixel_map,
            ],
            np.float32,
        )

    def compute_spot_features(
        self, measures: np.ndarray, panels: np.ndarray, weights: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Return the neighbour features of the concatenated candidates of several frames.

        `measures`, `panels` and `weights` (the probability of not being noise) have a row per
        candidate. `counts` is the number of candidates in each frame.
        """
        positions = self.compute_lab_positions(measures, panels)
        return compute_spot_features(
            measures, positions, weights, counts, self.ring_radii, self.ring_width
        )

    def compute_lab_positions(self, measures: np.ndarray, panels: np.ndarray) -> np.ndarray:
        """Return the lab (x, y) from the beam, in pixels, of `measures` on `panels`."""
        positions = (
            self.layout.to_lab_coordinates(measures[:, p.SS], measures[:, p.FS], panels) - self.beam
        )
        return positions.astype(np.float32)


@njit(forceinline=True)
def _signed_log(value: float) -> float:
    """Return sign(`value`) * log(1 + abs(`value`))."""
    return np.sign(value) * np.log1p(abs(value))


@jit_kernel
def compute_patch_features(measures: np.ndarray) -> np.ndarray:
    """Return the patch network's scalar inputs for each row of `measures`."""
    out = np.empty((len(measures), PATCH_FEATURE_COUNT), np.float32)
    for n, measure in enumerate(measures):
        out[n, 0] = np.log(min(measure[p.VARIANCE], 300)) / 3  # beyond this, all noise is Gaussian
        out[n, 1] = min(np.log(measure[p.ROUGHNESS]), 3)
        out[n, 2] = _signed_log(measure[p.NARROW_Z] - 5)
        out[n, 3] = _signed_log(measure[p.BROAD_Z] - 4)
        out[n, 4] = _signed_log(measure[p.SNR] - 4)
    return out


@njit(forceinline=True)
def _weigh_distance(distance: float, scale: float) -> float:
    """Return a parabolic weight that falls from 1 at `distance` 0 to 0 at `scale`."""
    return max(f32(1) - (distance / scale) ** 2, f32(0))


@njit(forceinline=True, error_model="numpy")
def _compute_strip_excess(
    neighbour_sum: float, width: float, flank_sum: float, flank_width: float
) -> float:
    """Return the compressed sigmas by which a strip's `neighbour_sum` exceeds expectation.

    The expectation is `flank_sum` scaled from `flank_width` to the strip's `width`.
    """
    expected = max(flank_sum, 0) * width / max(flank_width, width)
    return _signed_log((neighbour_sum - expected) / np.sqrt(expected + 0.5))


@jit_kernel(fastmath=True, error_model="numpy")
def compute_spot_features(
    measures: np.ndarray,
    positions: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray,
    rings: np.ndarray,
    ring_width: float,
) -> np.ndarray:
    """Return each candidate's features: weighted neighbour counts on its ring, ray and nearby.

    `measures`, `positions` (from the beam) and `weights` have a row per candidate, and `counts`
    splits them into frames. `rings` are the radii of known rings, of half width `ring_width`.
    """
    out = np.empty((len(measures), SPOT_FEATURE_COUNT), np.float32)
    xs, ys = positions[:, 0].copy(), positions[:, 1].copy()
    radii = np.sqrt(xs * xs + ys * ys) + f32(1e-3)
    # A streak's fringes lie at every radius, and must not put each spot on a ring.
    off_streak = np.empty_like(weights)
    for i in range(len(weights)):
        off_streak[i] = weights[i] / (1 + (max(measures[i, p.STREAK_Z], 0) / _STREAK_SIGMAS) ** 4)
    start = 0
    for count in counts:
        neighbours = slice(start, start + min(count, _MAX_NEIGHBOURS))
        x, y, r, w = xs[neighbours], ys[neighbours], radii[neighbours], weights[neighbours]
        v = off_streak[neighbours]
        for i in range(start, start + count):
            ring = band = zone = ray = wedge = close = around = f32(0)
            for j in range(len(x)):
                weight = f32(0) if j == i - start else w[j]
                ring_weight = f32(0) if j == i - start else v[j]
                distance = np.sqrt((x[j] - xs[i]) ** 2 + (y[j] - ys[i]) ** 2)
                ray_distance = (x[j] * ys[i] - y[j] * xs[i]) / radii[i]
                # A tilt or a wrong centre displaces a ring more at a greater distance along it.
                ring += ring_weight * _weigh_distance(
                    r[j] - radii[i], f32(2) + f32(0.002) * distance
                )
                band += ring_weight * _weigh_distance(
                    r[j] - radii[i], f32(4) + f32(0.015) * distance
                )
                zone += ring_weight * _weigh_distance(r[j] - radii[i], f32(50))
                ray += weight * _weigh_distance(ray_distance, f32(4) + f32(0.015) * r[j])
                wedge += weight * _weigh_distance(ray_distance, f32(40))
                close += weight * _weigh_distance(distance, f32(14))
                around += weight * _weigh_distance(distance, f32(60))
            for k, neighbour_sum in enumerate((ring, band, zone, ray, wedge, close, around)):
                out[i, k] = np.log1p(neighbour_sum)
            ring_distance = 1e6
            for radius in rings:
                ring_distance = min(ring_distance, abs(radius - radii[i]))
            out[i, 7] = 1 / (1 + (ring_distance / ring_width) ** 4)
            out[i, 8] = 1 / (1 + (ring_distance / (3 * ring_width)) ** 4)
            out[i, 9] = np.log(radii[i] / 200 + 0.02)
            out[i, 10] = _signed_log(measures[i, p.RING_Z] / 2)
            out[i, 11] = _signed_log(measures[i, p.STREAK_Z] / 2)
            out[i, 12] = _signed_log(min(measures[i, p.PHOTONS], 300) / 8)
            out[i, 13] = np.log1p(count) / 3
            chord = 1.27 * radii[i]  # the mean distance between two points on a circle
            band_width, ray_width = 4 + 0.015 * chord, 4 + 0.015 * radii[i]
            out[i, 14] = _compute_strip_excess(
                ring, 2 + 0.002 * chord, zone - band, 50 - band_width
            )
            out[i, 15] = _compute_strip_excess(band, band_width, zone - band, 50 - band_width)
            out[i, 16] = _compute_strip_excess(ray, ray_width, wedge - ray, 40 - ray_width)
        start += count
    return out
