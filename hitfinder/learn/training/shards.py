"""Caching simulated examples on disk, a few experiments per file, so that training can resume."""

from functools import partial
from pathlib import Path

import numpy as np

from hitfinder.learn.trainer import CACHE_VERSION, StageCallback, simulate_shards
from hitfinder.learn.training.examples import Examples, simulate_experiment_examples

__all__ = ["EXPERIMENTS_PER_SHARD", "load_simulated_examples"]

EXPERIMENTS_PER_SHARD = 25


def load_simulated_examples(
    directory: Path, seed: int, experiment_count: int, worker_count: int, report: StageCallback
) -> list[Examples]:
    """Return the examples of `experiment_count` random experiments, one `Examples` per shard.

    Shards that are not yet in `directory` are simulated. The result does not depend on
    `worker_count`.
    """
    write = partial(write_shard, directory, seed)
    parts = []
    for path in simulate_shards(
        write, experiment_count, EXPERIMENTS_PER_SHARD, worker_count, report
    ):
        with np.load(path) as arrays:
            parts.append(Examples(**arrays))
    return parts


def write_shard(directory: Path, seed: int, experiment_indices: range) -> Path:
    """Simulate `experiment_indices` into `directory`, unless cached; return the shard's path."""
    start, stop = experiment_indices.start, experiment_indices.stop
    path = directory / f"default-v{CACHE_VERSION}-seed{seed}-{start:05}-{stop:05}.npz"
    if not path.exists():
        examples = Examples.concatenate_parts(
            [e for n in experiment_indices for e in simulate_experiment_examples(seed, n)]
        )
        temporary_path = path.with_suffix(".part.npz")
        np.savez(temporary_path, allow_pickle=False, **examples.to_arrays())
        temporary_path.rename(path)
    return path
