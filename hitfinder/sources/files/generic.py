"""Any HDF5 file: the dataset that the user names, or the only one that can hold frames."""

import re

import h5py

from hitfinder.detector.hdf5 import get_dataset, iter_numeric_datasets
from hitfinder.detector.slab import format_shape
from hitfinder.errors import InputError
from hitfinder.sources.files.layout import Block, ChannelLocation, Layout

__all__ = ["detect_layout", "find_blocks", "find_frame_dataset", "natural_sort_key"]

_DEFAULT_FRAME_PATHS = ("/data/data", "/entry/data/data")
_NON_FRAME_NAME_PATTERN = re.compile(r"mask|flat_?field|peak[XYTNMS]|lookup_table|correction_table")
_MIN_IMAGE_SIDE = 16


def natural_sort_key(name: object) -> list[tuple[int, str]]:
    """Return a sort key for `name` that compares digits as numbers: run2 before run10."""
    parts = re.findall(r"(\d{1,18})|(\D+)", str(name))
    return [(int(digits), "") if digits else (-1, text) for digits, text in parts]


def find_blocks(file: h5py.File, pattern: str) -> list[Block]:
    """Return a Block for each name in `file` that matches the % in `pattern`, in natural order.

    Dead links are included. A `pattern` without % gives one untagged Block.
    """
    prefix, marker, suffix = pattern.partition("%")
    if not marker:
        return [Block()]
    group = file.get(prefix or "/")
    if not isinstance(group, h5py.Group) or "%" in suffix:
        return []
    names = [name for name in group if not suffix or name + suffix in group]
    if not suffix:
        names = [name for name in names if _may_contain_frames(group, name)]
    return [Block(name) for name in sorted(names, key=natural_sort_key)]


def _may_contain_frames(group: h5py.Group, name: str) -> bool:
    """Return True if `name` in `group` has two or more axes, or is an unresolved external link."""
    if (dataset := get_dataset(group, name)) is not None:
        return dataset.ndim >= 2
    return isinstance(group.get(name, getlink=True), h5py.ExternalLink)


def detect_layout(file: h5py.File, dataset_path: str | None) -> Layout:
    """Return a Layout for the frames at `dataset_path`, by default the only stack in `file`.

    Raises InputError if there is no such dataset.
    """
    if dataset_path is None:
        dataset_path = find_frame_dataset(file)
    blocks = find_blocks(file, dataset_path)
    if not blocks or ("%" not in dataset_path and not _has_dataset_link(file, dataset_path)):
        choices = _format_candidates(_find_candidate_datasets(file))
        raise InputError(f"{file.filename} has no dataset {dataset_path}; {choices}")
    return Layout("HDF5", {"data": ChannelLocation((dataset_path,))}, blocks, infer_axes=True)


def _has_dataset_link(file: h5py.File, name: str) -> bool:
    return name in file and not isinstance(file.get(name), h5py.Group)


def _find_candidate_datasets(file: h5py.File) -> list[h5py.Dataset]:
    """Return the stacks of images; failing that, those with frames last; else single images."""
    arrays = [
        dataset
        for dataset in iter_numeric_datasets(file)
        if dataset.ndim >= 2 and not _NON_FRAME_NAME_PATTERN.search(dataset.name.rpartition("/")[2])
    ]
    images = [dataset for dataset in arrays if min(dataset.shape[-2:]) >= _MIN_IMAGE_SIDE]
    stacks = [dataset for dataset in images if dataset.ndim > 2]
    frames_last = [
        dataset
        for dataset in arrays
        if dataset.ndim > 2 and min(dataset.shape[-3:-1]) >= _MIN_IMAGE_SIDE
    ]
    return stacks or frames_last + images


def _format_candidates(candidates: list[h5py.Dataset]) -> str:
    """Return the clause of an error message that lists up to ten `candidates` for --dataset."""
    if not candidates:
        return "it holds no array that looks like frames"
    listed = ", ".join(
        f"{dataset.name} ({format_shape(dataset.shape)})" for dataset in candidates[:10]
    )
    return f"choose with --dataset from {listed}{' and more' if len(candidates) > 10 else ''}"


def find_frame_dataset(file: h5py.File) -> str:
    """Return the path of the frames in `file`: a default path, or else the only candidate.

    Raises InputError if there is no candidate, or several.
    """
    for path in _DEFAULT_FRAME_PATHS:
        if _has_dataset_link(file, path):
            return path
    candidates = _find_candidate_datasets(file)
    if not candidates:
        raise InputError(f"{file.filename} holds no frames; name their path with --dataset")
    if len(candidates) > 1:
        raise InputError(
            f"{file.filename} holds several datasets of frames; {_format_candidates(candidates)}"
        )
    return candidates[0].name
