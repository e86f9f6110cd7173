"""The table of file formats."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import h5py

from hitfinder.detector.hdf5 import HDF5_ERRORS
from hitfinder.errors import HitfinderError, InputError
from hitfinder.sources.files import cxi, cxidb, euxfel, generic, images, nxmx, sacla, swissfel
from hitfinder.sources.files.hdf5 import read_layout
from hitfinder.sources.files.io_errors import raise_if_io_error
from hitfinder.sources.files.layout import ChannelLocation, Layout, LayoutDetector
from hitfinder.sources.files.stack import InputContents, ReadOptions

__all__ = ["get_group_key", "open_group"]

# Multi-file formats: a function that returns a file's group key, or None for a file of another
# format, and a function that opens a group.
_MULTI_FILE_FORMATS = (
    (euxfel.get_run_key, euxfel.open_run_files),
    (images.get_group_key, images.open_group),
)
# Tried in order. If none matches, the file is searched for a dataset of frames.
_HDF5_FORMATS: tuple[LayoutDetector, ...] = (
    cxi.detect_layout,
    nxmx.detect_layout,
    swissfel.detect_layout,
    sacla.detect_cheetah_layout,
    sacla.detect_facility_layout,
    cxidb.detect_layout,
)


def get_group_key(path: Path) -> Hashable:
    """Return a key that is equal for the files that are opened together with `path`."""
    return next(
        filter(None, (get_key(path) for get_key, _ in _MULTI_FILE_FORMATS)), path.absolute()
    )


def open_group(paths: Sequence[Path], options: ReadOptions) -> InputContents:
    """Return the contents of `paths`, which share a group key. Raise InputError if unreadable."""
    path = paths[0]
    try:
        for get_key, open_files in _MULTI_FILE_FORMATS:
            if get_key(path):
                return open_files(paths, options)
        return read_layout(path, _detect_layout(options.handles.open_file(path), options), options)
    except HitfinderError:
        raise
    except HDF5_ERRORS as error:
        raise_if_io_error(error, path)
        raise InputError(f"{path} is damaged ({error}); use an intact copy") from None


def _detect_layout(file: h5py.File, options: ReadOptions) -> Layout:
    """Return the Layout from the first format that recognises `file`, or the generic one."""
    dataset_path = options.settings.dataset
    # A geometry is often reused for files that hold the frames elsewhere.
    geometry_paths = options.geometry.dataset_paths if options.geometry and not dataset_path else []
    geometry_paths = [f"/{name.strip('/')}" for name in geometry_paths]
    if geometry_paths and all(_contains_dataset(file, name) for name in geometry_paths):
        dataset_path = geometry_paths[0]
    else:
        geometry_paths = []
    dataset_path = dataset_path and f"/{dataset_path.strip('/')}"
    layouts = (detect_layout(file, dataset_path) for detect_layout in _HDF5_FORMATS)
    layout = next(filter(None, layouts), None) or generic.detect_layout(file, dataset_path)
    return (
        replace(layout, channels={"data": ChannelLocation(tuple(geometry_paths))})
        if len(geometry_paths) > 1
        else layout
    )


def _contains_dataset(file: h5py.File, name: str) -> bool:
    """Return True if `file` has the path `name`, in which % matches any group name."""
    return bool(generic.find_blocks(file, name)) if "%" in name else name in file
