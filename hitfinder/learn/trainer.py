"""The interface between `train` and each kind of model, with helpers for its implementations."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from math import nan
from pathlib import Path
from typing import Protocol

import numpy as np

from hitfinder.classify.weights_file import BLANK_SHARES, ModelMetadata
from hitfinder.learn.training_loop import Schedule

__all__ = [
    "CACHE_VERSION",
    "Predictions",
    "StageCallback",
    "Trainer",
    "compute_thresholds",
    "simulate_shards",
]

StageCallback = Callable[[str, int, int, float], None]  # stage, completed, total, loss or NaN
# Part of the name of each file in a work directory. Raise it when the simulator or the networks'
# inputs change, so that older examples and checkpoints are not mixed with new ones.
CACHE_VERSION = 3


@dataclass(frozen=True, slots=True, eq=False)
class Predictions:
    """A model's outputs. Each array has one entry per frame."""

    scores: np.ndarray
    losses: np.ndarray
    classes: np.ndarray  # the most probable class, as a label


class Trainer(Protocol):
    """A model with its training data. Each array has one entry per frame.

    The methods' `indices` index those arrays, in ascending order.
    """

    labels: np.ndarray
    run_ids: np.ndarray  # negative for a frame that is reserved for the test set
    is_simulated: np.ndarray
    # Shows something that the model is not expected to tell from a crystal, so it sets no threshold
    is_ambiguous: np.ndarray
    schedule: Schedule

    def fit_frames(self, indices: np.ndarray, schedule: Schedule, checkpoint: Path) -> None:
        """Train from the job's initial weights on `indices`, resuming from `checkpoint`."""

    def predict_frames(self, indices: np.ndarray) -> Predictions:
        """Return the predictions of the latest fit for the frames at `indices`."""

    def save_weights(self, path: Path, blank_scores: np.ndarray, command: str) -> ModelMetadata:
        """Write the weights to `path`, with thresholds from `blank_scores`; return the metadata."""


def compute_thresholds(blank_scores: np.ndarray) -> tuple[float, ...]:
    """Return, for each of BLANK_SHARES, the score exceeded by that fraction of `blank_scores`."""
    return tuple(np.quantile(blank_scores, 1 - np.array(BLANK_SHARES)).tolist())


def simulate_shards(
    write_shard: Callable[[range], Path],
    experiment_count: int,
    shard_size: int,
    worker_count: int,
    report: StageCallback,
) -> Iterator[Path]:
    """Call `write_shard` with each range of `shard_size` experiment indices; yield the paths.

    The calls run in up to `worker_count` processes, and the paths come in order.
    """
    shards = [
        range(start, min(start + shard_size, experiment_count))
        for start in range(0, experiment_count, shard_size)
    ]
    with ExitStack() as stack:
        paths: Iterator[Path] = map(write_shard, shards)
        if (worker_count := min(worker_count, len(shards))) > 1:
            pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"))
            stack.callback(pool.shutdown, cancel_futures=True)
            paths = pool.map(write_shard, shards)
        for shard, path in zip(shards, paths, strict=True):
            report("simulating", shard.stop, experiment_count, nan)
            yield path
