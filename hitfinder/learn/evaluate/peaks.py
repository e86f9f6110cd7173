"""Scoring peak lists against the simulator's ground truth."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from hitfinder.frame import Judgement
from hitfinder.learn.simulate import Shot

__all__ = ["PeakMatch", "match_peaks"]

CLEAR_SIGMAS, CLEAR_PHOTONS = 7.0, 15.0
_MAX_DISTANCE = 2.0  # pixels


@dataclass(frozen=True, slots=True)
class PeakMatch:
    """The agreement between reported peaks and simulated spots."""

    spot_count: int  # clear spots: above CLEAR_SIGMAS and CLEAR_PHOTONS
    recall: float  # the fraction of those with a peak
    false_fraction: float  # the fraction of peaks that lie on no reflection of the sample
    median_error_px: float  # of the clear spots that were found


def _get_positions(records: np.ndarray) -> np.ndarray:
    return np.column_stack([records["ss"], records["fs"]])


def match_peaks(frames: Iterable[tuple[Shot, Judgement]]) -> PeakMatch:
    """Match the peaks of each judgement in `frames` to its shot's spots; pool the results."""
    to_peak, to_spot = [], []
    for shot, judgement in frames:
        spots, peaks = _get_positions(shot.spots), _get_positions(judgement.peaks)
        is_clear = (shot.spots["snr"] > CLEAR_SIGMAS) & (shot.spots["photons"] > CLEAR_PHOTONS)
        to_peak.append(KDTree(peaks).query(spots[is_clear])[0])
        to_spot.append(KDTree(spots).query(peaks)[0])
    errors, peak_distances = np.concatenate(to_peak), np.concatenate(to_spot)
    is_found = errors <= _MAX_DISTANCE
    false_fraction = float((peak_distances > _MAX_DISTANCE).mean())
    return PeakMatch(
        len(errors), float(is_found.mean()), false_fraction, float(np.median(errors[is_found]))
    )
