"""Reporting a trained model's accuracy on held-out frames."""

import numpy as np

from hitfinder.learn.classes import LABELS, get_allowed_grades, get_verdict_indices
from hitfinder.learn.trainer import Predictions

__all__ = ["format_results"]


def format_results(
    title: str, labels: np.ndarray, predictions: Predictions, threshold: float
) -> list[str]:
    """Return a table of the fractions kept at `threshold` and classified correctly, by label.

    Accuracy alone would mislead, because always predicting "miss" scores well.
    """
    is_kept = predictions.scores >= threshold
    is_correct = (get_allowed_grades(labels) & get_allowed_grades(predictions.classes)).any(1)
    lines = [f"{title:<24}{'frames':>8}{'kept':>8}{'right class':>13}"]
    for label in LABELS:
        if (has_label := labels == label).any():
            kept, correct = is_kept[has_label].mean(), is_correct[has_label].mean()
            lines.append(f"  {label:<22}{has_label.sum():8}{kept:8.1%}{correct:13.1%}")
    diffracts = get_verdict_indices(predictions.classes) > 0
    is_binary_correct = ((get_verdict_indices(labels) > 0) == diffracts) | (labels == "faint")
    return [
        *lines,
        f"  accuracy {is_correct.mean():.1%}; "
        f"as diffraction or none, {is_binary_correct.mean():.1%}",
    ]
