"""The candidate spots that indexing uses: the peak list, and weaker maxima."""

import numpy as np

from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.scan import Scan
from hitfinder.frame import CANDIDATE_DTYPE, Candidates

__all__ = ["list_candidates"]

_MIN_LOGIT, _MIN_BEST_LOGIT = -5.5, -2.0
_ADDED_PEAK_PROBABILITY = 0.7  # of a peak that the network did not choose


def list_candidates(
    scan: Scan, spot_logits: np.ndarray, peaks: np.ndarray, layout: TileLayout
) -> Candidates | None:
    """Return `peaks` and the candidates of `scan` that may be spots; None if none is likely.

    `spot_logits` are the network's log odds that each candidate is a Bragg spot.
    """
    if not len(peaks) and spot_logits.max(initial=-np.inf) < _MIN_BEST_LOGIT:
        return None
    indices = np.flatnonzero(spot_logits > _MIN_LOGIT)
    spots, measures = np.empty(len(indices), CANDIDATE_DTYPE), scan.measures[indices]
    spots["fs"], spots["ss"], spots["snr"] = measures[:, (p.FS, p.SS, p.SNR)].T
    spots["panel"] = scan.candidates[indices, p.PANEL]
    spots["probability"] = 1 / (1 + np.exp(-spot_logits[indices]))
    is_chosen = spot_logits[indices] > 0
    if not np.array_equal(spots["fs"][is_chosen], peaks["fs"]):
        spots = _merge_peaks(spots, is_chosen, peaks, layout)
    return Candidates(spots, layout.valid_mask, scan.noise.scale)


def _merge_peaks(
    spots: np.ndarray, is_chosen: np.ndarray, peaks: np.ndarray, layout: TileLayout
) -> np.ndarray:
    """Return `spots` with the network's choice, `is_chosen`, replaced by the final `peaks`."""
    spot_keys, peak_keys = (table["fs"] + 1j * table["ss"] for table in (spots, peaks))
    peaks = peaks[~np.isin(peak_keys, spot_keys[is_chosen])]
    added = np.empty(len(peaks), CANDIDATE_DTYPE)
    for name in ("fs", "ss", "snr"):
        added[name] = peaks[name]
    added["probability"] = _ADDED_PEAK_PROBABILITY
    positions = np.column_stack([peaks["ss"], peaks["fs"]])[:, None] + 0.5
    outside = np.maximum(layout.bounds[:, ::2] - positions, positions - layout.bounds[:, 1::2])
    added["panel"] = outside.max(2).argmin(1)
    return np.concatenate([spots[is_chosen == np.isin(spot_keys, peak_keys)], added])
