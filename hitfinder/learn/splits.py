"""Splitting frames into sets such that neighbouring frames, which are similar, stay together."""

from dataclasses import dataclass

import numpy as np

__all__ = ["DatasetSplit", "compute_balanced_probabilities", "split_frames"]

_MIN_RUN_COUNT = 10
_MAX_RUN_FRACTION = 0.15  # of all frames; a larger one could leave a set empty


@dataclass(frozen=True, slots=True, eq=False)
class DatasetSplit:
    """The frame indices of the training, validation and test sets."""

    training: np.ndarray
    validation: np.ndarray  # sets the thresholds, and guides a search
    test: np.ndarray  # used only for reporting


def split_frames(run_ids: np.ndarray, fractions: tuple[float, float] = (0.7, 0.2)) -> DatasetSplit:
    """Split frames by whole runs if there are many, or else into three blocks of each run.

    `run_ids` gives each frame's run, in recording order. `fractions` are those of the training and
    validation sets.
    """
    _, first_indices, run_indices, sizes = np.unique(run_ids, True, True, True)
    if len(sizes) >= _MIN_RUN_COUNT and sizes.max() <= _MAX_RUN_FRACTION * len(run_ids):
        order = np.argsort(first_indices)
        midpoints = np.empty(len(sizes))
        midpoints[order] = np.cumsum(sizes[order]) - sizes[order] / 2
        relative_position = midpoints[run_indices] / len(run_ids)
    else:
        rank = np.empty(len(run_ids))
        rank[np.argsort(run_indices, kind="stable")] = np.arange(len(run_ids))
        relative_position = (rank - (np.cumsum(sizes) - sizes)[run_indices] + 0.5) / sizes[
            run_indices
        ]
    set_indices = np.searchsorted(np.cumsum(fractions), relative_position)
    return DatasetSplit(*(np.flatnonzero(set_indices == n) for n in range(3)))


def compute_balanced_probabilities(*categories: np.ndarray) -> np.ndarray:
    """Return sampling probabilities that make each combination of `categories` equally likely.

    Each array of `categories` has one value per frame, as does the result.
    """
    _, group, sizes = np.unique(np.column_stack(categories), False, True, True, axis=0)
    return 1 / (len(sizes) * sizes[group.ravel()])  # NumPy 2.0.0 returns `group` as a column
