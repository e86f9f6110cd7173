"""Scoring judgements against labels. The dataclass fields are the keys of `evaluate --json`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hitfinder.classify.weights_file import BLANK_SHARES
from hitfinder.frame import Judgement, Verdict
from hitfinder.learn.classes import get_verdict_indices

__all__ = ["CLASSES", "CalibrationBin", "EvaluationScores", "RocPoint", "score_judgements"]

# A faint crystal has fewer than four visible spots. Neither keeping nor vetoing it is an error.
CLASSES = ("miss", "faint", "maybe", "hit")
_BIN_EDGES = (0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1)


@dataclass(frozen=True, slots=True)
class CalibrationBin:
    """The frames whose predicted probability of hit or maybe is between `low` and `high`."""

    low: float
    high: float
    frames: int
    predicted: float
    observed: float


@dataclass(frozen=True, slots=True)
class RocPoint:
    """The fractions of blanks and of hits whose score exceeds `threshold`."""

    threshold: float
    blanks_kept: float
    hits_kept: float  # of those labelled hit or maybe


@dataclass(frozen=True, slots=True)
class EvaluationScores:
    """A model's accuracy on labelled frames."""

    confusion: dict[str, dict[str, int]]  # by label, then by verdict
    recall: dict[str, float]  # the fraction of a label's frames that got it as their verdict
    kept: dict[str, float]  # the fraction of a label's frames that were not vetoed
    calibration: list[CalibrationBin]
    calibration_error: float  # the mean gap between predicted and observed, over frames
    curve: list[RocPoint]


def score_judgements(labels: Sequence[str], judgements: Iterable[Judgement]) -> EvaluationScores:
    """Return the accuracy of `judgements` against `labels`, which has one entry for each."""
    rows = [(j.verdict.value, j.score, 1 - j.probabilities[0]) for j in judgements]
    verdicts, scores, probabilities = (np.array(column) for column in zip(*rows, strict=True))
    label_array = np.array(labels)
    classes = np.array(["miss", "maybe", "hit"])[get_verdict_indices(label_array)]
    classes[label_array == "faint"] = "faint"
    class_masks = {name: classes == name for name in CLASSES if name in classes}
    is_kept = ~np.isin(verdicts, [Verdict.MISS, Verdict.CORRUPT])
    is_hit = np.isin(classes, ["maybe", "hit"])
    bins = _compute_calibration_bins(probabilities, is_hit)
    total_error = sum(b.frames * abs(b.predicted - b.observed) for b in bins)
    # An unclassified frame is kept at every threshold, and a corrupt one at none.
    scores = np.where(np.isnan(scores), np.where(is_kept, np.inf, -np.inf), scores)
    return EvaluationScores(
        {
            name: {verdict.value: int((verdicts[mask] == verdict).sum()) for verdict in Verdict}
            for name, mask in class_masks.items()
        },
        {n: float((verdicts[mask] == n).mean()) for n, mask in class_masks.items() if n != "faint"},
        {name: float(is_kept[mask].mean()) for name, mask in class_masks.items()},
        bins,
        total_error / max(sum(b.frames for b in bins), 1),
        _compute_roc_curve(scores[classes == "miss"], scores[is_hit]),
    )


def _compute_calibration_bins(
    probabilities: np.ndarray, is_hit: np.ndarray
) -> list[CalibrationBin]:
    """Return the non-empty bins of `probabilities`, each with its mean of `is_hit`. Skips NaN."""
    bin_indices = np.where(
        np.isnan(probabilities), -1, np.digitize(probabilities, _BIN_EDGES[1:-1])
    )
    return [
        CalibrationBin(
            _BIN_EDGES[n],
            _BIN_EDGES[n + 1],
            int(in_bin.sum()),
            float(probabilities[in_bin].mean()),
            float(is_hit[in_bin].mean()),
        )
        for n in range(len(_BIN_EDGES) - 1)
        if (in_bin := bin_indices == n).any()
    ]


def _compute_roc_curve(blank_scores: np.ndarray, hit_scores: np.ndarray) -> list[RocPoint]:
    """Return the points that keep no blanks and each of BLANK_SHARES; [] if an input is empty."""
    if not len(blank_scores) or not len(hit_scores):
        return []
    ranked = np.sort(blank_scores)[::-1]
    thresholds = {float(ranked[int(fraction * len(ranked))]) for fraction in (0, *BLANK_SHARES)}
    return [
        RocPoint(
            threshold,
            float((blank_scores > threshold).mean()),
            float((hit_scores > threshold).mean()),
        )
        for threshold in sorted(thresholds, reverse=True)
    ]
