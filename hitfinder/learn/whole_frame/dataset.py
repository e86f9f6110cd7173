"""Preprocessed, labelled images on disk: each is computed once, and memory sets no limit."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from hitfinder.classify.whole_frame import get_network_class
from hitfinder.learn.trainer import CACHE_VERSION
from hitfinder.learn.whole_frame.simulated import TrainingSample, simulate_experiment_samples

__all__ = ["EXPERIMENTS_PER_SHARD", "ImageDataset", "write_shard", "write_simulated_shard"]

EXPERIMENTS_PER_SHARD = 5
_MAX_SPOTS = 512


def write_shard(
    path: Path, samples: Iterable[TrainingSample], architecture: str, repair_pixels: bool
) -> None:
    """Atomically write one record for each of `samples` to `path`.

    Images are preprocessed for the network `architecture`; as published, unless `repair_pixels`.
    """
    preprocessor = get_network_class(architecture).preprocessor
    record_dtype = np.dtype(
        [
            ("image", "f2", (preprocessor.crop, preprocessor.crop)),
            ("spots", "f4", (_MAX_SPOTS, 2)),  # row and column in the image; padded with NaN
            ("run", "i4"),
            ("label", "U12"),
            ("simulated", "?"),
            ("grainy", "?"),
        ],
        align=True,
    )
    rows = []
    for sample in samples:
        spots = np.full((_MAX_SPOTS, 2), np.nan)
        if sample.spots is not None:
            positions = preprocessor.to_image_coordinates(
                sample.spots[:_MAX_SPOTS], sample.decoded_frame.pixels.shape
            )
            spots[: len(positions)] = positions
        image = np.clip(
            preprocessor.preprocess_frame(sample.decoded_frame, repair_pixels), -6e4, 6e4
        )
        attributes = sample.run_id, sample.label, sample.spots is not None, sample.is_grainy
        rows.append(np.array((image, spots, *attributes), record_dtype))
    temporary_path = path.with_suffix(".part.npy")
    np.save(temporary_path, np.array(rows, record_dtype))
    temporary_path.rename(path)


def write_simulated_shard(
    directory: Path, architecture: str, repair_pixels: bool, seed: int, experiment_indices: range
) -> Path:
    """Simulate `experiment_indices` into `directory`, unless cached; return the shard's path."""
    prefix = architecture if repair_pixels else f"{architecture}-published"
    start, stop = experiment_indices.start, experiment_indices.stop
    path = directory / f"{prefix}-v{CACHE_VERSION}-seed{seed}-{start:05}-{stop:05}.npy"
    if not path.exists():
        samples = (
            sample for n in experiment_indices for sample in simulate_experiment_samples(seed, n)
        )
        write_shard(path, samples, architecture, repair_pixels)
    return path


class ImageDataset:
    """The frames of `shard_paths`. Labels are held in memory, and images are read on demand."""

    def __init__(self, shard_paths: Sequence[Path]) -> None:
        self._shard_paths = shard_paths
        attributes = [
            [np.array(shard[name]) for name in ("run", "label", "simulated", "grainy")]
            for shard in (np.load(path, mmap_mode="r") for path in shard_paths)
        ]
        self.run_ids, self.labels, self.is_simulated, self.is_grainy = map(
            np.concatenate, zip(*attributes, strict=True)
        )
        self._locations = [
            (n, row) for n, shard in enumerate(attributes) for row in range(len(shard[0]))
        ]

    def __len__(self) -> int:
        return len(self._locations)

    def read_sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the image of frame `index`, and the (row, column) of each of its known spots."""
        shard_index, row = self._locations[index]
        # Opened for each read, because holding every shard open would exhaust file descriptors.
        record = np.load(self._shard_paths[shard_index], mmap_mode="r")[row]
        spots = np.array(record["spots"])
        return np.array(record["image"]), spots[~np.isnan(spots[:, 0])]
