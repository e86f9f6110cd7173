"""Resolves the references between files: external links, virtual sources and file-system links."""

import os
from collections.abc import Hashable, Iterator
from pathlib import Path

import h5py

from hitfinder.detector.hdf5 import get_dataset

__all__ = ["find_linked_files", "get_file_id", "resolve_external_link", "resolve_virtual_source"]


def get_file_id(path: Path) -> Hashable:
    """Return a key that is equal for all symbolic and hard links to the file at `path`."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return path.absolute()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def resolve_virtual_source(name: str, parent_file: Path) -> Path:
    """Return the file that HDF5 opens for the source `name` of a dataset in `parent_file`."""
    return parent_file if name == "." else _search_path(name, parent_file, "HDF5_VDS_PREFIX")


def resolve_external_link(name: str, parent_file: Path) -> Path:
    """Return the file that HDF5 opens for an external link to `name` in `parent_file`."""
    return _search_path(name, parent_file, "HDF5_EXT_PREFIX")


def _search_path(name: str, parent_file: Path, prefix_variable: str) -> Path:
    """Return the file `name` that `parent_file` refers to, searching in HDF5's order.

    `prefix_variable` names the environment variable that lists further directories. If no candidate
    exists, return the path to report as missing.
    """
    target = Path(name)
    if target.is_absolute() and target.exists():
        return target
    prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", str(parent_file.parent))
    directories = [Path(prefix) for prefix in prefixes.split(os.pathsep) if prefix]
    link_directory = (parent_file.resolve() if parent_file.is_symlink() else parent_file).parent
    directories += [parent_file.parent, Path(), link_directory]
    candidates = (path / (target.name if target.is_absolute() else target) for path in directories)
    return next((path for path in candidates if path.exists()), link_directory / target)


def find_linked_files(file: h5py.File) -> Iterator[Path]:
    """Yield the target of each external link, and each virtual source, in `file`."""
    links: dict[str, object] = {}
    file.visititems_links(links.__setitem__)
    parent_file = Path(file.filename)
    for name, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            yield resolve_external_link(link.filename, parent_file)
        elif (dataset := get_dataset(file, name)) is not None and dataset.is_virtual:
            properties = dataset.id.get_create_plist()
            indices = range(properties.get_virtual_count())
            for source in {properties.get_virtual_filename(index) for index in indices}:
                yield resolve_virtual_source(source, parent_file)
