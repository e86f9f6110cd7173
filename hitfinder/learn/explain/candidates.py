"""Explaining the default model: each candidate's score, and the reason for its rejection."""

from dataclasses import dataclass, replace
from math import isnan, nan

import numpy as np
import torch
from scipy.spatial import KDTree

from hitfinder.classify.features import SPOT_FEATURE_GROUPS, ContextFeatures, compute_patch_features
from hitfinder.classify.model import PatchModel
from hitfinder.classify.network import PATCH_CLASSES, PatchNet
from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.scan import Scan

__all__ = ["REASONS", "Candidate", "explain_candidates", "match_peak_list"]

REASONS = {
    "noise": "too weak to tell from noise",
    "fault": "shaped like a detector fault or a zinger",
    "structure": "shaped like part of a ring, streak or edge",
    "listed": "on a known ice ring",
    "ring": "on a ring with others",
    "streak": "on a streak from the beam",
    "crowd": "in a cluster",
    "frame": "doubtful, and the rest of the frame gives it no support",
    "part": "part of a longer or broader spot",
    "guard": "a spot, listed by the guard",
}
_MAX_PEAK_DISTANCE = 3.0  # pixels between a candidate and the centroid of its peak
_MIN_LOG_ODDS_CHANGE = 1.0  # for a group of features to count as the reason


@dataclass(frozen=True, slots=True)
class Candidate:
    """A spot candidate, with the model's decision."""

    ss: float
    fs: float
    snr: float
    score: float  # the network's probability of a Bragg spot; NaN if only the guard found it
    reason: str  # a key of REASONS, or "" for a peak that the network accepts

    @property
    def is_peak(self) -> bool:
        """True if it is in the frame's peak list."""
        return self.reason in ("", "guard")

    def format_score(self) -> str:
        """Return `score` with two decimals, or "-" if there is none."""
        return "-" if isnan(self.score) else f"{self.score:.2f}"


def match_peak_list(candidates: list[Candidate], peaks: np.ndarray) -> list[Candidate]:
    """Return the network's `candidates`, changed to have exactly one entry for each of `peaks`.

    The guard merges the candidates of an extended spot, and adds spots that the network rejected
    or never saw. Peaks without a candidate come last.
    """
    matched = [c if c.reason else replace(c, reason="part") for c in candidates]
    tree = KDTree(np.reshape([(c.ss, c.fs) for c in candidates], (-1, 2)))
    distances, indices = tree.query(np.column_stack([peaks["ss"], peaks["fs"]]))
    for peak_index in np.argsort(distances, kind="stable"):
        ss, fs, snr = peaks[["ss", "fs", "snr"]][peak_index].tolist()
        index = indices[peak_index]
        if distances[peak_index] <= _MAX_PEAK_DISTANCE and not matched[index].is_peak:
            reason = "guard" if candidates[index].reason else ""
            matched[index] = Candidate(ss, fs, snr, candidates[index].score, reason)
        else:
            matched.append(Candidate(ss, fs, snr, nan, "guard"))
    return matched


@torch.inference_mode()
def explain_candidates(
    model: PatchModel, scan: Scan, patches: object, context_features: ContextFeatures
) -> list[Candidate]:
    """Return the candidates of `scan`, the most probable first, with reasons for rejections.

    The reason is the group of features whose removal raises the log odds most, or else the patch
    class.
    """
    measures, count = scan.measures, len(scan.measures)
    candidate_features = torch.from_numpy(compute_patch_features(measures))
    descriptors = model.run_patch_network(torch.as_tensor(patches), candidate_features)
    weights = PatchNet.compute_scatter_probabilities(descriptors).numpy()
    neighbour_features = context_features.compute_spot_features(
        measures, scan.candidates[:, p.PANEL], weights, np.array([count])
    )

    def compute_log_odds(removed_kind: str | None) -> np.ndarray:
        masked_features = torch.from_numpy(
            neighbour_features * np.array([k != removed_kind for k in SPOT_FEATURE_GROUPS])
        )
        frame_features, frame_indices = (
            torch.from_numpy(context_features.frame_features)[None],
            torch.zeros(count, dtype=torch.long),
        )
        _, spot_logits = model.network(
            descriptors,
            torch.cat([candidate_features, masked_features], 1),
            frame_features,
            frame_indices,
        )
        return spot_logits[:, 0].numpy()

    log_odds, kinds = compute_log_odds(None), sorted(set(SPOT_FEATURE_GROUPS) - {""})
    changes = np.array([compute_log_odds(kind) - log_odds for kind in kinds])
    shapes = np.array(PATCH_CLASSES)[descriptors[:, : len(PATCH_CLASSES)].argmax(1).numpy()]

    def get_reason(index: int) -> str:
        if log_odds[index] > 0:
            return ""
        if (
            shapes[index] not in ("noise", "fault")
            and changes[:, index].max() > _MIN_LOG_ODDS_CHANGE
        ):
            return kinds[changes[:, index].argmax()]
        return str(shapes[index]) if shapes[index] in REASONS else "frame"

    probabilities = torch.from_numpy(log_odds).sigmoid().tolist()
    rows = measures[:, [p.SS, p.FS, p.SNR]].tolist()
    return [
        Candidate(
            rows[index][0], rows[index][1], rows[index][2], probabilities[index], get_reason(index)
        )
        for index in np.argsort(-log_odds, kind="stable")
    ]
