"""Comparing the original and the adapted weights on held-out frames."""

from dataclasses import dataclass

import numpy as np

from hitfinder.classify.network import Network
from hitfinder.learn.adapt.artefact_filter import FilteredDataset
from hitfinder.learn.adapt.dataset import AdaptationDataset
from hitfinder.learn.training.default_model import compute_frame_scores
from hitfinder.learn.training.examples import Examples

__all__ = ["Comparison", "ComparisonRow", "compare_networks", "get_rejection_reason"]

RECALL = 0.95
_MIN_FRAME_COUNT = 15
_MIN_IMPROVEMENT = 0.25  # the fraction of the kept blanks that the new weights must veto


@dataclass(frozen=True, slots=True)
class ComparisonRow:
    """The fraction of a group of frames that is kept, before and after adaptation."""

    description: str
    frame_count: int
    before: float
    after: float


@dataclass(frozen=True, slots=True)
class Comparison:
    """The result of testing adapted weights against the original ones."""

    rows: list[ComparisonRow]
    rejection_reason: str  # why the new weights are not written; empty if they are
    threshold_reduction: float = 0.0  # subtracted from the original thresholds

    def format_lines(self) -> list[str]:
        """Return the rows as the lines of a table, or [] if there are no rows."""
        heading = f"{'held-out frames kept':<48}{'frames':>7}{'before':>8}{'after':>8}"
        cells = (
            f"{r.description:<48}{r.frame_count:7}{r.before:8.1%}{r.after:8.1%}"
            for r in self.rows
            if r.frame_count
        )
        return [heading, *cells] if self.rows else []


def compare_networks(
    original: Network,
    adapted: Network,
    threshold: float,
    dataset: AdaptationDataset,
    filtered: FilteredDataset,
) -> Comparison:
    """Compare the fractions of held-out frames that `original` and `adapted` keep at `threshold`.

    `filtered` is the result of filtering the held-out `dataset`.
    """

    def compute_scores(examples: Examples) -> np.ndarray:
        """Return scores of shape [2, frame]: the original network's, then the adapted one's."""
        return np.array(
            [compute_frame_scores(network, examples) for network in (original, adapted)]
        )

    def select_hits(examples: Examples) -> Examples:
        return examples.select_frames(examples.visible >= 4)

    injected_hits, simulated_hits = select_hits(filtered.injected), select_hits(dataset.simulated)
    if min(len(injected_hits.counts), len(filtered.blanks.counts)) < _MIN_FRAME_COUNT:
        return Comparison([], "too few frames are free of spots; give a run with more blanks")
    blanks, injected, simulated = (
        compute_scores(filtered.blanks),
        compute_scores(injected_hits),
        compute_scores(simulated_hits),
    )
    # The threshold goes down until as many simulated hits are kept as before. It never goes up.
    ranked = np.sort(simulated[1])[(simulated[0] < threshold).sum() :]
    reduction = max(threshold - float(ranked.min(initial=threshold)), 0.0)
    default_thresholds = np.array([[threshold], [threshold - reduction]])
    equal_recall_thresholds = np.quantile(injected, 1 - RECALL, axis=1, keepdims=True)

    def build_row(
        description: str, scores: np.ndarray, thresholds: np.ndarray = default_thresholds
    ) -> ComparisonRow:
        fractions = (scores >= thresholds).sum(1) / max(scores.shape[1], 1)
        return ComparisonRow(description, scores.shape[1], *fractions.tolist())

    clear_hits = filtered.clear_hits
    rows = [
        build_row("presumed blanks", blanks),
        build_row("those blanks with 4 or more spots added", injected),
        build_row(
            f"blanks, where {RECALL:.0%} of the added hits are kept",
            blanks,
            equal_recall_thresholds,
        ),
        build_row(
            "clear hits", compute_scores(clear_hits) if len(clear_hits.counts) else np.empty((2, 0))
        ),
        build_row("all frames", compute_scores(dataset.real)),
        build_row("hits of simulated experiments", simulated),
    ]
    return Comparison(rows, get_rejection_reason(*rows[:4]), reduction)


def get_rejection_reason(
    blanks: ComparisonRow,
    injected: ComparisonRow,
    at_equal_recall: ComparisonRow,
    clear_hits: ComparisonRow,
) -> str:
    """Return why the adapted weights must not be written, or "" if they are better.

    They must keep as many `clear_hits` and nearly as many `injected` frames, and clearly fewer
    `blanks`, also at the threshold of `at_equal_recall`.
    """
    if clear_hits.after < clear_hits.before:
        return "the new weights veto a clear hit"
    # A model that keeps every frame has perfect recall, which no useful one can match.
    discounted_recall = injected.before - blanks.before * (1 - RECALL) * 2
    if injected.after < discounted_recall - 0.02:
        return "the new weights keep fewer weak hits"
    for row in (blanks, at_equal_recall):
        improvement = row.before - row.after
        if improvement < _MIN_IMPROVEMENT * row.before or improvement * row.frame_count < 2.5:
            return "the new weights do about as well as the old ones"
    return ""
