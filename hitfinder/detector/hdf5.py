"""Opening and searching HDF5 files, with errors that users can act on."""

import re
from collections.abc import Iterator
from pathlib import Path

import h5py

from hitfinder import hdf5_filters  # noqa: F401  (importing it registers the filters)
from hitfinder.errors import InputError

__all__ = [
    "HDF5_ERRORS",
    "check_filters",
    "get_dataset",
    "get_filters",
    "iter_numeric_datasets",
    "open_hdf5",
]

# h5py maps the library's failures on a corrupt file to all of these.
HDF5_ERRORS = (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError)
# Any errno but ENOENT and EINVAL, which a dangling link and a corrupt address give
_IO_ERROR = re.compile(r"errno = (?!2,|22,)[1-9]")


def open_hdf5(path: Path) -> h5py.File:
    """Return the HDF5 file at `path`, open for reading. Raises InputError with the cause."""
    try:
        return h5py.File(path, "r")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist; check the path") from None
    except PermissionError:
        raise InputError(f"{path} is not readable; check its permissions") from None
    except OSError as error:
        if not h5py.is_hdf5(path):
            raise InputError(f"{path} is not an HDF5 file; check the path") from None
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{path} is damaged or still being written ({cause}); use a complete, closed copy"
        ) from None


def get_dataset(group: h5py.Group, name: str) -> h5py.Dataset | None:
    """Return the dataset `name` of `group`, or None if it is absent or has no dataspace.

    A group, a dangling link and a link cycle also give None. I/O errors are re-raised, so that an
    unreadable dataset is not mistaken for an absent one.
    """
    try:
        node = group[name]
    except HDF5_ERRORS as error:
        if _IO_ERROR.search(str(error)):
            raise
        return None
    return node if isinstance(node, h5py.Dataset) and node.shape is not None else None


def iter_numeric_datasets(file: h5py.File) -> Iterator[h5py.Dataset]:
    """Yield each numeric dataset of `file` once, without following soft or external links."""
    names: list[str] = []
    file.visit(names.append)
    for name in names:
        dataset = get_dataset(file, name)
        if dataset is not None and dataset.dtype.kind in "buif":
            yield dataset


def get_filters(dataset: h5py.Dataset) -> list[tuple[int, int, tuple[int, ...], bytes]]:
    """Return (filter id, flags, options, name) for each filter of `dataset`, in pipeline order."""
    plist = dataset.id.get_create_plist()
    return [plist.get_filter(index) for index in range(plist.get_nfilters())]


def check_filters(dataset: h5py.Dataset) -> None:
    """Raise InputError if `dataset` needs an HDF5 filter that is not installed."""
    for filter_id, _, _, name in get_filters(dataset):
        if not h5py.h5z.filter_avail(filter_id):
            label = f" ({name.decode(errors='replace')})" if name else ""
            raise InputError(
                f"{dataset.name} in {dataset.file.filename} needs the unknown HDF5 filter "
                f"{filter_id}{label}; put its plugin on HDF5_PLUGIN_PATH"
            )
