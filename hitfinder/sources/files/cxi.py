"""CXI files: Cheetah's, European XFEL's virtual ones, and hitfinder's own."""

from dataclasses import replace
from urllib.parse import unquote

import h5py

from hitfinder.detector.hdf5 import get_dataset
from hitfinder.detector.setup import CORRECTED_CHANNEL
from hitfinder.errors import InputError
from hitfinder.sources.files.axis_inference import get_axis_labels
from hitfinder.sources.files.columns import is_column
from hitfinder.sources.files.generic import find_blocks
from hitfinder.sources.files.layout import ChannelLocation, Column, Layout

__all__ = ["detect_layout"]

_FRAME_PATHS = ("/entry_1/data_1/data", "/entry_1/instrument_1/detector_1/data")
_FIELDS_GROUP, _RESULTS_GROUP = "/entry_1/fields", "/entry_1/result_1"
_MAX_FORMAT_VERSION = 1
_COLUMNS = {
    "timestamp": Column("/LCLS/machineTime"),
    "timestamp_ns": Column("/LCLS/machineTimeNanoSeconds"),
    "fiducial": Column("/LCLS/fiducial"),
    "train_id": Column("/entry_1/trainId"),
    "pulse_id": Column("/entry_1/pulseId"),
    "cell_id": Column("/entry_1/cellId"),
}


def detect_layout(file: h5py.File, dataset_path: str | None) -> Layout | None:
    """Return the Layout of the CXI `file`, or None if it has no CXI frames at `dataset_path`."""
    paths = (path for path in _FRAME_PATHS if dataset_path in (None, path))
    frames_path = next((path for path in paths if get_dataset(file, path) is not None), None)
    if frames_path is None:
        return None
    layout = Layout("CXI", {"data": ChannelLocation((frames_path,))}, columns=_COLUMNS)
    if "hitfinder_format" in file.attrs:
        return _read_hitfinder_layout(file, layout)
    pattern = frames_path.replace("entry_1", "%")
    entries = [block for block in find_blocks(file, pattern) if block.tag.startswith("entry_")]
    if dataset_path is None and len(entries) > 1:
        return Layout("CXI", {"data": ChannelLocation((pattern,))}, entries)
    # Unless they are labelled, the axes between the first and the image count modules.
    layout = replace(
        layout, infer_axes=file[frames_path].ndim == 3 or bool(get_axis_labels(file, frames_path))
    )
    names = get_dataset(file, "/entry_1/experiment_identifier")
    if names is not None and is_column(names) and names.shape == file[frames_path].shape[:1]:
        return replace(layout, event_column=Column(names.name))
    return layout


def _read_hitfinder_layout(file: h5py.File, layout: Layout) -> Layout:
    """Return the Layout of a `file` that hitfinder wrote, with its channels, ids and fields.

    The corrected channel is omitted. Raises InputError for a newer format version.
    """
    if file.attrs["hitfinder_format"] > _MAX_FORMAT_VERSION:
        raise InputError(f"{file.filename} was written by a newer hitfinder; upgrade to read it")
    channels: dict[str, ChannelLocation] = {}
    while (stack := get_dataset(file, f"/entry_1/data_{len(channels) + 1}/data")) is not None:
        name = str(stack.attrs.get("channel", "data"))
        channels[name + "_" * (name in channels) * len(channels)] = ChannelLocation((stack.name,))
    channels.pop(CORRECTED_CHANNEL, None)  # it is recomputed from the raw pixels
    return Layout(
        "CXI from hitfinder",
        channels or layout.channels,
        columns={
            unquote(name): Column(f"{_FIELDS_GROUP}/{name}") for name in file.get(_FIELDS_GROUP, ())
        },
        event_column=Column(f"{_RESULTS_GROUP}/event"),
        series_column=Column(f"{_RESULTS_GROUP}/series"),
    )
