"""Parses the mappings of a virtual dataset. HDF5 reads an absent source as the fill value."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path

import h5py
import numpy as np

from hitfinder.sources.files.links import resolve_virtual_source

__all__ = ["Hyperslab", "VirtualMapping", "read_mappings"]

# The selected indices along each axis; the selection is their outer product.
Hyperslab = tuple[range | np.ndarray, ...]

_UNLIMITED = h5py.h5s.UNLIMITED
_BLOCK_LOOKAHEAD = 64  # absent files in a row after which a numbered series is taken to end


@dataclass(frozen=True, slots=True, eq=False)
class VirtualMapping:
    """HDF5 pairs the elements of `targets` with those of `selection`, both in C order."""

    file: Path
    dataset: str
    targets: tuple[Hyperslab, ...]  # several only for an irregular selection
    selection: Hyperslab | None  # None: the whole source
    is_regular: bool = True  # if False, `selection` only bounds the source's elements


def read_mappings(dataset: h5py.Dataset) -> Iterator[VirtualMapping]:
    """Yield the mappings of `dataset`, with unlimited ones clipped to its current shape."""
    properties, parent_file = dataset.id.get_create_plist(), Path(dataset.file.filename)
    shape = dataset.shape
    resolve_source = cache(partial(resolve_virtual_source, parent_file=parent_file))
    for index in range(properties.get_virtual_count()):
        target_space = properties.get_virtual_vspace(index)
        if target_space.get_select_type() == h5py.h5s.SEL_NONE:
            continue
        source_space = properties.get_virtual_srcspace(index)
        names = properties.get_virtual_filename(index), properties.get_virtual_dsetname(index)
        target_axis = _get_unlimited_axis(target_space)
        if target_axis is not None and _get_unlimited_axis(source_space) is None:
            yield from _expand_numbered_files(target_space, source_space, names, parent_file, shape)
            continue
        targets = _read_hyperslabs(target_space, shape)
        limit = 0 if target_axis is None else len(targets[0][target_axis])
        selection, is_regular = _read_source_selection(source_space, limit)
        file_name, dataset_name = (_format_name(name, 0) for name in names)
        file = resolve_source(file_name)
        yield VirtualMapping(
            file, dataset_name, targets, selection, is_regular and len(targets) == 1
        )


def _expand_numbered_files(
    target_space: h5py.h5s.SpaceID,
    source_space: h5py.h5s.SpaceID,
    names: tuple[str, str],
    parent_file: Path,
    shape: tuple[int, ...],
) -> Iterator[VirtualMapping]:
    """Yield a mapping for each block of a `%b` pattern, up to the last file that exists.

    HDF5 ends the dataset at the first absent file, so later mappings may lie outside `shape`.
    """
    axis = _get_unlimited_axis(target_space)
    assert axis is not None
    start, stride, _, block = (values[axis] for values in target_space.get_regular_hyperslab())
    [target] = _read_hyperslabs(target_space, shape)
    selection, is_regular = _read_source_selection(source_space, 0)
    pending: list[VirtualMapping] = []
    for number in count():
        file = resolve_virtual_source(_format_name(names[0], number), parent_file)
        indices = range(start + number * stride, start + number * stride + block)
        targets = ((*target[:axis], indices, *target[axis + 1 :]),)
        dataset_name = _format_name(names[1], number)
        pending.append(VirtualMapping(file, dataset_name, targets, selection, is_regular))
        if indices.start < shape[axis] or ("%b" in names[0].replace("%%", "") and file.exists()):
            yield from pending
            pending.clear()
        elif len(pending) > _BLOCK_LOOKAHEAD:
            return


def _format_name(pattern: str, block_number: int) -> str:
    """Return the source name `pattern` with `%b` replaced by `block_number`, and `%%` by `%`."""
    return re.sub("%[%b]", lambda match: "%" if match[0] == "%%" else str(block_number), pattern)


def _is_regular(space: h5py.h5s.SpaceID) -> bool:
    return space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()


def _get_unlimited_axis(space: h5py.h5s.SpaceID) -> int | None:
    if not _is_regular(space):
        return None
    axes = zip(*space.get_regular_hyperslab(), strict=True)
    return next((axis for axis, values in enumerate(axes) if _UNLIMITED in values), None)


def _select_indices(start: int, stride: int, block_count: int, block: int) -> range | np.ndarray:
    """Return the indices of `block_count` blocks of length `block`, `stride` apart from `start`."""
    if block == 1:
        return range(start, start + block_count * stride, stride)
    if block_count == 1 or stride == block:
        return range(start, start + block_count * block)
    return (start + stride * np.arange(block_count)[:, None] + np.arange(block)).ravel()


def _read_hyperslabs(space: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> tuple[Hyperslab, ...]:
    """Return the selection of `space`; an unlimited axis ends at its size in `shape`."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return (tuple(map(range, shape)),)
    if not _is_regular(space):
        corners = space.get_select_hyper_blocklist().astype(np.int64)
        return tuple(tuple(map(range, low, high + 1)) for low, high in corners)
    axes = []
    for size, start, stride, block_count, block in zip(
        shape, *space.get_regular_hyperslab(), strict=True
    ):
        if block == _UNLIMITED:
            axes.append(_select_indices(start, 1, max(size - start, 0), 1))
        elif block_count == _UNLIMITED:
            indices = np.asarray(_select_indices(start, stride, size // stride + 1, block))
            axes.append(indices[indices < size])
        else:
            axes.append(_select_indices(start, stride, block_count, block))
    return (tuple(axes),)


def _read_source_selection(space: h5py.h5s.SpaceID, limit: int) -> tuple[Hyperslab | None, bool]:
    """Return (selection, is_regular). An unlimited axis is cut to `limit` indices."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return None, True
    if not _is_regular(space):
        low, high = space.get_select_bounds()
        return tuple(range(first, last + 1) for first, last in zip(low, high, strict=True)), False
    axes = []
    for start, stride, block_count, block in zip(*space.get_regular_hyperslab(), strict=True):
        if block == _UNLIMITED:
            axes.append(_select_indices(start, 1, limit, 1))
        elif block_count == _UNLIMITED:
            axes.append(_select_indices(start, stride, limit // block + 1, block)[:limit])
        else:
            axes.append(_select_indices(start, stride, block_count, block))
    return tuple(axes), True
