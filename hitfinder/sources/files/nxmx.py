"""NXmx and EIGER masters: links to data files, or one virtual dataset."""

import re
from itertools import pairwise
from math import prod

import h5py
import numpy as np

from hitfinder.detector.hdf5 import get_dataset
from hitfinder.errors import InputError
from hitfinder.sources.files.generic import find_blocks, natural_sort_key
from hitfinder.sources.files.header import read_text
from hitfinder.sources.files.layout import Block, ChannelLocation, Layout

__all__ = ["detect_layout"]

_DATA_GROUP = "/entry/data"
_DATA_PATH = f"{_DATA_GROUP}/data"
_DETECTOR_SPECIFIC_GROUP = "/entry/instrument/detector/detectorSpecific"


def detect_layout(file: h5py.File, dataset_path: str | None) -> Layout | None:
    """Return the Layout of an NXmx or EIGER master `file`; None for another format or dataset."""
    group = file.get(_DATA_GROUP)
    if not isinstance(group, h5py.Group) or dataset_path not in (
        None,
        _DATA_PATH,
        f"{_DATA_GROUP}/%",
    ):
        return None
    links = sorted(
        (name for name in group if re.fullmatch(r"data_\d+", name)), key=natural_sort_key
    )
    stacks = [get_dataset(group, name) for name in links]
    data = None if "%" in (dataset_path or "") else get_dataset(group, "data")
    if data is None and not links:
        return None
    if dataset_path is None:
        _check_single_entry(file)
    present_stacks = [stack for stack in stacks if stack is not None and stack.ndim > 2]
    # `data` may be only an alias of the first data file.
    if data is not None and not (len(links) > 1 and data in present_stacks):
        missing = _check_frame_count(file, [data])
        if data.ndim == 3 and len(data) < (linked_count := sum(map(len, present_stacks))):
            missing += [f"{_DATA_PATH} in {file.filename} has {len(data)} of {linked_count} frames"]
        blocks = [Block(first_index=_read_first_index(data))]
        return Layout(
            "NXmx", _find_channels(group, data), blocks, infer_axes=True, missing_parts=missing
        )
    blocks = [
        Block(name, _read_first_index(stack)) for name, stack in zip(links, stacks, strict=True)
    ]
    missing = []
    if len(present_stacks) == len(links):  # a dead link is reported by its file name
        missing = _check_frame_count(file, present_stacks) or _check_numbering(
            file, links, present_stacks
        )
    return Layout(
        "EIGER master",
        {"data": ChannelLocation((f"{_DATA_GROUP}/%",))},
        blocks,
        missing_parts=missing,
    )


def _check_single_entry(file: h5py.File) -> None:
    """Raise InputError if `file` has frames in a NeXus entry other than /entry."""
    frames = get_dataset(file, _DATA_PATH)
    names = [f"/{block.tag}/data/data" for block in find_blocks(file, "/%/data/data")]
    others = [
        name
        for name in names
        if (dataset := get_dataset(file, name)) is not None and dataset != frames
        if dataset.ndim > 2
    ]
    if others:
        raise InputError(
            f"{file.filename} holds several entries; give --dataset {_DATA_PATH} or {others[0]}, "
            "or /%/data/data for all"
        )


def _read_integer(file: h5py.File, name: str) -> int | None:
    dataset = get_dataset(file, f"{_DETECTOR_SPECIFIC_GROUP}/{name}")
    is_integer = dataset is not None and dataset.size == 1 and dataset.dtype.kind in "iu"
    return dataset[()].item() if dataset is not None and is_integer else None


def _read_declared_count(file: h5py.File) -> int:
    """Return the number of frames that the detector was set to record; 0 if it is not stated."""
    if (written_count := _read_integer(file, "nimages_written")) is not None:
        return written_count  # Jungfraujoch may discard frames before it writes
    trigger_count = _read_integer(file, "ntrigger")
    trigger_mode = read_text(file, f"{_DETECTOR_SPECIFIC_GROUP}/trigger_mode")
    if trigger_mode in ("inte", "exte"):  # one frame per trigger
        return trigger_count or 0
    return (_read_integer(file, "nimages") or 0) * (trigger_count or 1)


def _check_frame_count(file: h5py.File, stacks: list[h5py.Dataset]) -> list[str]:
    """Return a clause if `stacks` hold fewer frames than `file` or their own attributes state."""
    declared_count = _read_declared_count(file)
    frame_count = sum(len(stack) if stack.ndim > 2 else 1 for stack in set(stacks))
    if stacks[0].ndim > 3 and declared_count == prod(stacks[0].shape[:-2]):
        return []  # a scan of several axes
    if frame_count < declared_count:
        return [f"{file.filename} states {declared_count} frames and leads to {frame_count}"]
    missing = []
    for stack in stacks:
        first, last = _read_first_index(stack), stack.attrs.get("image_nr_high")
        if first is not None and isinstance(last, np.integer) and len(stack) < int(last) - first:
            name = stack.file.filename
            missing.append(f"{name} states {int(last) - first} frames and holds {len(stack)}")
    return missing


def _check_numbering(file: h5py.File, links: list[str], stacks: list[h5py.Dataset]) -> list[str]:
    """Return a clause for each gap between the data files that `links` lead to."""
    missing = []
    for (name, stack), (next_name, next_stack) in pairwise(zip(links, stacks, strict=True)):
        first, next_first = _read_first_index(stack), _read_first_index(next_stack)
        if first is None or next_first is None:
            has_gap = int(next_name[5:]) > int(name[5:]) + 1
        else:
            has_gap = next_first > first + len(stack)
        if has_gap:
            missing.append(f"{file.filename} lacks the frames between {name} and {next_name}")
    return missing


def _read_first_index(stack: h5py.Dataset | None) -> int | None:
    """Return the 0-based number of the first frame of `stack`, from `image_nr_low`, or None.

    This keeps event ids correct where an earlier data file is missing.
    """
    first_number = None if stack is None else stack.attrs.get("image_nr_low")
    return max(int(first_number) - 1, 0) if isinstance(first_number, np.integer) else None


def _find_channels(group: h5py.Group, data: h5py.Dataset) -> dict[str, ChannelLocation]:
    """Return a channel for each threshold of `data` that `group` names, or else one channel."""
    names = get_dataset(group, "channel")
    is_named = names is not None and h5py.check_string_dtype(names.dtype)
    if names is None or not is_named or data.ndim != 4 or names.shape != data.shape[1:2]:
        return {"data": ChannelLocation((_DATA_PATH,))}
    labels = enumerate(names.asstr(errors="replace")[()])
    ordered = sorted(labels, key=lambda item: item[1] == "difference")
    return {
        name: ChannelLocation((_DATA_PATH,), ("%", index, "ss", "fs")) for index, name in ordered
    }
