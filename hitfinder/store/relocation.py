"""Updating the absolute paths in the frame lists of an output directory that was moved."""

import os
from pathlib import Path

from hitfinder.store.file_io import open_atomic
from hitfinder.store.frame_lists import parse_list_path

__all__ = ["find_previous_directory", "relocate_list"]


def find_previous_directory(list_path: Path) -> Path | None:
    """Return the directory in which `list_path` was written, unless it is still there.

    The first line whose file is beside the list decides. CXI file names repeat between runs, so a
    later line with another directory may belong to a list that the user appended.
    """
    directory = list_path.parent
    with list_path.open("rb") as file:
        for line in file:
            path = parse_list_path(line)
            if path.suffix == ".cxi" and path.is_absolute() and (directory / path.name).exists():
                is_same = os.path.realpath(path.parent) == os.path.realpath(directory)
                return None if is_same else path.parent
    return None


def relocate_list(list_path: Path) -> None:
    """Point `list_path` at the files beside it. Lines for files that are not there are kept."""
    previous_directory = find_previous_directory(list_path)
    if previous_directory is None:
        return
    directory = list_path.parent
    new_paths = {
        os.fsencode(previous_directory / path.name): os.fsencode(path)
        for path in directory.glob("*.cxi")
    }
    with open_atomic(list_path, durable=True) as new_file, list_path.open("rb") as old_file:
        for line in old_file:
            path, separator, event = line.rpartition(b" //")
            new_file.write(new_paths.get(path, path) + separator + event)
