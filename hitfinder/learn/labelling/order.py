"""Ordering frames for labelling, the most informative first."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import isnan
from pathlib import Path

import numpy as np

from hitfinder.frame import Judgement, Verdict
from hitfinder.learn.classes import get_verdict_indices
from hitfinder.learn.label_files import UNKNOWN, LabelRecord, is_stream
from hitfinder.learn.labels import FrameMatcher
from hitfinder.monitor.crystfel_stream import read_stream
from hitfinder.sources import FileRun

__all__ = ["QueueEntry", "find_unindexed_frames", "order_frames"]

_UNCERTAIN_MARGIN = 3.0  # in score, either side of the threshold


@dataclass(frozen=True, slots=True, eq=False)
class QueueEntry:
    """A frame in the labelling queue."""

    index: int
    judgement: Judgement
    reason: str  # the reason for its rank, shown on the page


def find_unindexed_frames(label_paths: Sequence[Path], run: FileRun) -> set[int]:
    """Return the indices of the frames of `run` that a stream in `label_paths` failed to index."""
    indices: set[int] = set()
    for stream in filter(is_stream, label_paths):
        chunks = [(c.file, c.event or 0, c.is_indexed) for c in read_stream(stream)]
        records = [LabelRecord(file, event, UNKNOWN) for file, event, _ in chunks]
        matches = zip(FrameMatcher(run).match_records(records, stream), chunks, strict=True)
        indices |= {
            index for index, (_, _, indexed) in matches if index is not None and not indexed
        }
    return indices


def order_frames(
    judgements: Mapping[int, Judgement],
    threshold: float,
    reference_labels: Mapping[int, str],
    unindexed: Collection[int],
    already_labelled: Collection[int],
) -> list[QueueEntry]:
    """Return the queue for `judgements`, by frame index, without corrupt frames.

    First come frames that contradict `reference_labels`, then hits in `unindexed`, then the others
    by their distance from `threshold`. Frames that agree with `reference_labels` and those in
    `already_labelled` come last.
    """

    def rank_frame(index: int) -> tuple[int, float, str]:
        judgement, label = judgements[index], reference_labels.get(index)
        margin = 0 if isnan(judgement.score) else abs(judgement.score - threshold)
        is_kept = judgement.verdict in (Verdict.HIT, Verdict.MAYBE)
        if label and label != "faint" and not isnan(judgement.score):
            if is_kept != (get_verdict_indices(np.array([label]))[0] > 0):
                return 0, -margin, f"the model disagrees with the label {label}"
            return 4, margin, f"the model agrees with the label {label}"
        if index in already_labelled:
            return 5, margin, "labelled earlier"
        if judgement.verdict is Verdict.HIT and index in unindexed:
            return 1, -margin, "a hit that did not index"
        if margin < _UNCERTAIN_MARGIN:
            return 2, margin, judgement.reason or "the model is unsure"
        return 3, margin, ""

    ranks = {n: rank_frame(n) for n, j in judgements.items() if j.verdict is not Verdict.CORRUPT}
    return [QueueEntry(n, judgements[n], ranks[n][2]) for n in sorted(ranks, key=ranks.__getitem__)]
