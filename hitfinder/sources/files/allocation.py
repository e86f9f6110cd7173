"""Finds the parts of a dataset that were never written. HDF5 reads them as the fill value."""

from math import prod

import h5py
import numpy as np

from hitfinder.errors import InputError

__all__ = ["is_filled_with", "read_chunk_map"]

_MAX_CHUNKS = 2**28


def read_chunk_map(dataset: h5py.Dataset) -> np.ndarray | None:
    """Return whether each chunk of `dataset` is allocated, or None if all are.

    A contiguous dataset counts as one chunk. Raises InputError if it is incomplete and has too many
    chunks to list.
    """
    if dataset.chunks is None:
        is_allocated = dataset.id.get_storage_size() or dataset.external or not dataset.size
        return None if is_allocated else np.zeros((1,) * dataset.ndim, bool)
    chunks = dataset.chunks
    grid_shape = [-(-size // step) for size, step in zip(dataset.shape, chunks, strict=True)]
    if dataset.id.get_num_chunks() >= prod(grid_shape):
        return None
    if prod(grid_shape) > _MAX_CHUNKS:
        raise InputError(
            f"{dataset.name} in {dataset.file.filename} is incomplete and has over {_MAX_CHUNKS} "
            "chunks; use a complete copy"
        )
    offsets: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: offsets.append(chunk.chunk_offset))
    indices = np.array(offsets, np.int64).reshape(-1, dataset.ndim) // chunks
    chunk_map = np.zeros(grid_shape, bool)
    chunk_map[tuple(indices[(indices < grid_shape).all(axis=1)].T)] = True
    return chunk_map


def is_filled_with(pixels: np.ndarray, fill_value: float) -> bool:
    """Return True if every element of `pixels` equals `fill_value`, which may be NaN."""
    values = pixels.reshape(-1)
    samples = values[:: len(values) // 256 + 1], values  # the first rejects almost every frame
    if np.isnan(fill_value):
        return all(np.isnan(sample).all() for sample in samples)
    return all((sample == fill_value).all() for sample in samples)
