"""Descriptions of where a format stores its frames in an HDF5 file, for `hdf5.py` to read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import h5py

from hitfinder.detector.geometry import Dim

__all__ = ["Block", "ChannelLocation", "Column", "Layout", "LayoutDetector"]


@dataclass(frozen=True, slots=True)
class Column:
    """A dataset with one value for each frame, or one for all. `%` stands for a block's tag."""

    path: str
    scale: float | None = None
    offset: float = 0.0
    is_reciprocal: bool = False  # scale / value, which turns a wavelength into an energy
    scan_shape: tuple[int, ...] = ()  # the shape of the frame axes, in a scan of several axes


@dataclass(frozen=True, slots=True)
class ChannelLocation:
    """One channel: datasets that are stacked along rows. `%` stands for a block's tag."""

    paths: tuple[str, ...]
    dims: tuple[Dim, ...] = ()


@dataclass(frozen=True, slots=True)
class Block:
    """A group of frames whose paths are those of the Layout with `tag` in place of `%`."""

    tag: str = ""
    first_index: int | None = None  # its first frame's number; None: it follows the block before


@dataclass(frozen=True, slots=True)
class Layout:
    """The paths of the frames, ids and per-frame values in one HDF5 file."""

    format: str
    channels: Mapping[str, ChannelLocation]
    blocks: Sequence[Block] = (Block(),)
    columns: Mapping[str, Column] = field(default_factory=dict)
    event_column: Column | None = None  # None: frames are named by their tag or their position
    series_column: Column | None = None
    validity_column: Column | None = None  # zero where the detector lost part of a frame
    metadata_values: Mapping[str, Any] = field(default_factory=dict)  # values for Metadata
    # Where modules are left out: the rows of one, and each module's index in the data or -1
    module_map: tuple[int, tuple[int, ...]] | None = None
    infer_axes: bool = False  # False: the format fixes the order as frame, modules, ss, fs
    missing_parts: Sequence[str] = ()  # a clause for each declared part that is absent


# Takes a file and the requested dataset path, if any. Returns None for a file of another format.
LayoutDetector = Callable[[h5py.File, str | None], Layout | None]
