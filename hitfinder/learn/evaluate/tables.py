"""Formatting evaluation results as console tables."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.table import Table

from hitfinder.frame import Verdict
from hitfinder.learn.evaluate.injected import DetectionLimit
from hitfinder.learn.evaluate.labelled import EvaluationScores

__all__ = ["build_limit_table", "build_score_tables"]


def _build_table(title: str, headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """Return a right-aligned table of `rows`, with floats shown as percentages."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE, min_width=len(title))
    for header in headers:
        table.add_column(header, justify="right")
    for row in rows:
        table.add_row(*(f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in row))
    return table


def build_score_tables(scores: EvaluationScores) -> Iterator[Table]:
    """Yield the confusion matrix of `scores`, then its calibration and ROC tables if not empty."""
    yield _build_table(
        "Confusion matrix: verdicts for each label",
        ["label", *Verdict, "recall", "kept"],
        (
            [label, *counts.values(), scores.recall.get(label, ""), scores.kept[label]]
            for label, counts in scores.confusion.items()
        ),
    )
    if scores.calibration:
        yield _build_table(
            f"Calibration: probability of hit or maybe (mean error {scores.calibration_error:.1%})",
            ["range", "frames", "predicted", "observed"],
            (
                [f"{b.low:.0%} to {b.high:.0%}", b.frames, b.predicted, b.observed]
                for b in scores.calibration
            ),
        )
    if scores.curve:
        yield _build_table(
            "Hits and maybes kept, against blanks kept",
            ["score above", "blanks kept", "hits kept"],
            ([f"{p.threshold:.2f}", p.blanks_kept, p.hits_kept] for p in scores.curve),
        )


def build_limit_table(limit: DetectionLimit) -> Table:
    """Return `limit` as a table, with a row for each spot count and a column for each strength."""
    headers = [
        f"{sigmas:g} sigma\n{photons:.0f} photons"
        for sigmas, photons in zip(limit.sigmas, limit.photons, strict=True)
    ]
    return _build_table(
        f"Share of {limit.misses} misses that are kept once spots are added",
        ["spots", *headers],
        (
            [spot_count, *fractions]
            for spot_count, fractions in zip(limit.spots, limit.kept, strict=True)
        ),
    )
