"""Peak lists and their resolution limit."""

import numpy as np

from hitfinder.classify.features import ContextFeatures
from hitfinder.classify.guard import columns as c
from hitfinder.classify.guard.decision import GuardResult
from hitfinder.classify.guard.kinds import Kind
from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.scan import Scan
from hitfinder.frame import MAX_PEAKS, PEAK_DTYPE

__all__ = ["build_peak_list"]

_SATURATION_FRACTION = 0.8
_MIN_ADDED_Z = 8.0  # below this, the network's rejection of a spot is not overruled
_MAX_COMPACT_PIXELS = 40
_MIN_MISSED_FRACTION, _MIN_MISSED_SIGMAS = 0.08, 4.0  # of a region, outside its seed's aperture
_MIN_LONG_DIAGONAL, _MIN_LONG_Z = 17.0, 12.0


def build_peak_list(
    scan: Scan,
    is_spot: np.ndarray,
    scene: ContextFeatures,
    guard_result: GuardResult | None = None,
    is_guard_kept: bool = False,
) -> tuple[np.ndarray, float]:
    """Return the peaks of `scan`, and the resolution in Å.

    The peaks are the candidates that `is_spot` selects. With a `guard_result`, those of one feature
    are merged and unexplained features are added: the strong ones, or if `is_guard_kept` all that
    were counted. Intensities are in the frame's units. The resolution is NaN without peaks or a
    geometry. At most MAX_PEAKS are listed.
    """
    if guard_result and len(scan.regions.seeds):
        is_listed = _select_features(scan, is_spot, guard_result, is_guard_kept)
        measures, panels = _measure_peaks(scan, is_spot, guard_result, is_listed)
    else:
        measures, panels = scan.measures[is_spot], scan.candidates[is_spot, p.PANEL]
    measures, panels = measures[:MAX_PEAKS], panels[:MAX_PEAKS]
    peaks = np.empty(len(measures), PEAK_DTYPE)
    if not len(measures):
        return peaks, np.nan
    _, high, gain, offset = scan.noise.scale
    limit = scene.layout.setup.saturation or high
    is_overloaded = measures[:, p.OVERLOADS] > 0
    peaks["fs"], peaks["ss"] = measures[:, p.FS], measures[:, p.SS]
    peaks["intensity"] = measures[:, p.PHOTONS] * gain
    peaks["snr"], peaks["pixels"] = measures[:, p.SNR], measures[:, p.PIXELS]
    peaks["maximum"] = np.where(is_overloaded, limit, measures[:, p.MAXIMUM] * gain + offset)
    peaks["saturated"] = peaks["maximum"] > _SATURATION_FRACTION * limit
    return peaks, _estimate_resolution(scene.compute_lab_positions(measures, panels), scene)


def _select_features(
    scan: Scan, is_spot: np.ndarray, result: GuardResult, is_guard_kept: bool
) -> np.ndarray:
    """Return which of the regions of `scan` are listed as peaks."""
    regions, kinds, parents = scan.regions, result.kinds, result.features.parents
    seeds, table = regions.seeds, regions.table
    is_listed = np.zeros(len(seeds), bool)
    is_listed[: len(regions.candidate_indices)] = is_spot[regions.candidate_indices]

    # A spot that the network accepts stays apart from a bright neighbour whose region it touches.
    boxes = table[parents, c.MIN_ROW : c.MAX_COLUMN + 1]
    is_inside = ((boxes[:, ::2] < seeds[:, :2]) & (seeds[:, :2] < boxes[:, 1::2])).all(1)
    is_merged = is_listed & is_inside & (kinds == Kind.PART)
    is_listed[is_merged] = False
    is_listed[parents[is_merged]] = True

    if is_guard_kept:
        return is_listed | (kinds <= max(result.last_deciding_kind, result.last_peak_kind))
    is_added = (kinds <= result.last_peak_kind) & (table[:, c.Z] >= _MIN_ADDED_Z)
    # Beside many grains or fringes, a compact feature that the network rejects is one more.
    if np.sum((kinds == Kind.RING) | (kinds == Kind.STREAK)) > np.sum(kinds <= Kind.POINT):
        is_added &= table[:, c.PIXEL_COUNT] > _MAX_COMPACT_PIXELS
    return is_listed | is_added


def _measure_peaks(
    scan: Scan, is_spot: np.ndarray, result: GuardResult, is_listed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the MEASURES and the panel of each peak, broad ones first and then by strength.

    A compact spot keeps its candidate's aperture, which is less noisy than its region.
    """
    seeds, table = scan.regions.seeds, scan.regions.table
    candidate_indices, parents = scan.regions.candidate_indices, result.features.parents
    fine_count = len(candidate_indices)
    measures = np.zeros((len(seeds), len(p.MEASURES)), np.float32)
    measures[:fine_count] = scan.measures[candidate_indices]
    measures[fine_count:, p.MAXIMUM] = (table[:, c.HEIGHT] + seeds[:, c.SEED_LEVEL])[fine_count:]
    for column in (p.MAXIMUM, p.OVERLOADS):
        np.maximum.at(measures[:, column], parents, measures[:, column].copy())

    photons, noise = (
        table[:, c.PHOTONS],
        np.sqrt(seeds[:, c.SEED_VARIANCE] * table[:, c.PIXEL_COUNT]),
    )
    missed_limit = np.maximum(_MIN_MISSED_FRACTION * photons, _MIN_MISSED_SIGMAS * noise)
    diagonals = np.hypot(
        table[:, c.MAX_ROW] - table[:, c.MIN_ROW], table[:, c.MAX_COLUMN] - table[:, c.MIN_COLUMN]
    )
    is_extended = photons - measures[:, p.PHOTONS] > missed_limit
    is_extended |= (diagonals >= _MIN_LONG_DIAGONAL) & (table[:, c.Z] >= _MIN_LONG_Z)
    is_extended &= result.features.is_exclusive & (result.kinds != Kind.PART)
    is_extended[fine_count:] = True
    measures[is_extended, p.SS] = table[is_extended, c.SS]
    measures[is_extended, p.FS] = table[is_extended, c.FS]
    measures[is_extended, p.PIXELS] = table[is_extended, c.PIXEL_COUNT]
    measures[is_extended, p.SNR] = (photons / noise)[is_extended]
    # An aperture includes an estimate for flagged overloads, and a region does not.
    floors = measures[:, p.PHOTONS] * (measures[:, p.OVERLOADS] > 0)
    measures[is_extended, p.PHOTONS] = np.maximum(photons, floors)[is_extended]

    fine_measures, is_fine_listed = scan.measures.copy(), is_spot.copy()
    fine_measures[candidate_indices] = measures[:fine_count]
    is_fine_listed[candidate_indices] = is_listed[:fine_count]
    coarse = fine_count + np.flatnonzero(is_listed[fine_count:])
    coarse = coarse[np.argsort(-table[coarse, c.Z], kind="stable")]
    panels = seeds[coarse, c.SEED_PANEL].astype(np.int32), scan.candidates[is_fine_listed, p.PANEL]
    return np.concatenate([measures[coarse], fine_measures[is_fine_listed]]), np.concatenate(panels)


def _estimate_resolution(positions: np.ndarray, scene: ContextFeatures) -> float:
    """Return the d-spacing in Å at the 95th percentile radius of `positions`.

    The outermost 5% are excluded because they may be false peaks.
    """
    radius = np.sort(np.hypot(*positions.T))[int(0.95 * (len(positions) - 1))]
    sine = np.sin(np.arctan(radius / scene.distance_px) / 2)
    return float(scene.wavelength_a / (2 * max(sine, 1e-9)))
