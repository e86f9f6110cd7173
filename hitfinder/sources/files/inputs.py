"""Expands directories, patterns and CrystFEL list files into files and events."""

import glob
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hitfinder.detector.image_file import IMAGE_SUFFIX_PATTERN
from hitfinder.errors import InputError
from hitfinder.sources.files import euxfel
from hitfinder.sources.files.generic import natural_sort_key
from hitfinder.sources.files.links import get_file_id

__all__ = ["InputEntry", "expand_inputs", "is_data_file"]

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".cxi", ".nxs", ".nx5", ".nx", ".he5")
LIST_SUFFIXES = (".lst", ".list", ".txt")
MAX_LIST_CHARACTERS = 2**28

_PREVIEW_SUFFIXES = (".png", ".jpg", ".jpeg")


@dataclass(frozen=True, slots=True)
class InputEntry:
    """A file to read, or one event of it."""

    path: Path
    event: tuple[str, int | None] | None = None  # the tag and index around a list line's //
    is_explicit: bool = False  # given explicitly, so an error in opening it aborts the run


def is_data_file(path: Path) -> bool:
    """Return True if `path` has the suffix of a frame file or a list file."""
    return path.suffix.lower() in HDF5_SUFFIXES + LIST_SUFFIXES or bool(
        IMAGE_SUFFIX_PATTERN.search(path.name)
    )


def expand_inputs(inputs: Sequence[Path]) -> list[InputEntry]:
    """Return an entry for each distinct file and event that `inputs` name, in order.

    Raises InputError if an input does not exist.
    """
    entries: list[InputEntry] = []
    for path in map(Path, inputs):
        if path.is_dir():
            entries += map(InputEntry, _list_directory(path))
        elif path.exists() and path.suffix.lower() in LIST_SUFFIXES:
            entries += _parse_list_file(path)
        elif path.exists():
            entries.append(InputEntry(path, is_explicit=True))
        elif not path.is_symlink() and (matches := _expand_pattern(path)):
            entries += expand_inputs([match for match in matches if match.exists()])
            entries += [InputEntry(match) for match in matches if not match.exists()]  # dead links
        else:
            raise InputError(f"{path} does not exist; check the path")
    return _deduplicate_entries(entries)


def _expand_pattern(path: Path) -> list[Path]:
    matches = glob.glob(str(path.expanduser()), recursive=True)  # noqa: PTH207 (may be absolute)
    return sorted(map(Path, matches), key=natural_sort_key)


def _list_directory(directory: Path) -> list[Path]:
    """Return the frame files in `directory`, in natural order. Raise InputError if it has none."""
    try:
        paths = [path for path in directory.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise InputError(
            f"{directory} cannot be listed ({error.strerror}); check its path"
        ) from None
    data_paths = [
        path for path in paths if is_data_file(path) and path.suffix.lower() not in LIST_SUFFIXES
    ]
    # Next to detector data, a PNG or JPEG file is a sample snapshot or a plot.
    data_paths = [
        path for path in data_paths if path.suffix.lower() not in _PREVIEW_SUFFIXES
    ] or data_paths
    if not data_paths:
        raise InputError(f"{directory} holds no HDF5 or image file; give the directory that does")
    return sorted(data_paths, key=natural_sort_key)


def _deduplicate_entries(entries: list[InputEntry]) -> list[InputEntry]:
    """Keep the first entry for each file and event, by whatever link it is reached."""
    file_ids = {path: _identify_input(path) for path in {entry.path for entry in entries}}
    whole_files = {file_ids[entry.path] for entry in entries if entry.event is None}
    first_paths: dict[Hashable, Path] = {}
    unique: dict[object, InputEntry] = {}
    for entry in entries:
        file_id = file_ids[entry.path]
        if not (entry.event and file_id in whole_files):
            path = first_paths.setdefault(file_id, entry.path)
            unique.setdefault((file_id, entry.event), replace(entry, path=path))
    return list(unique.values())


def _identify_input(path: Path) -> Hashable:
    """Return a key that is equal for paths that give the same frames as `path`.

    A master finds its data files in its own directory, so the key of an HDF5 file includes that.
    """
    if path.suffix.lower() in HDF5_SUFFIXES and not euxfel.get_run_key(path):
        return get_file_id(path), get_file_id(path.parent)
    return get_file_id(path)


def _parse_list_file(path: Path) -> Iterator[InputEntry]:
    """Yield an entry for each line of the CrystFEL list file at `path`. Raises InputError."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_LIST_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    if len(text) > MAX_LIST_CHARACTERS or "\0" in text:
        raise InputError(f"{path} is not UTF-8 text of up to 256 MB; give a list of file names")
    resolved_paths: dict[str, Path] = {}
    for line_number, raw_line in enumerate(text.split("\n"), 1):
        line = raw_line.strip()
        if line and not line.startswith(("#", ";")):
            name, event = _parse_list_line(line, f"{path}, line {line_number}")
            if name not in resolved_paths:
                resolved_paths[name] = _resolve_listed_path(Path(name), path)
            yield InputEntry(resolved_paths[name], event)


def _parse_list_line(line: str, location: str) -> tuple[str, tuple[str, int | None] | None]:
    """Return the file name in `line`, and its (tag, index) or None. Errors name `location`."""
    if len(line) > 4096:
        raise InputError(f"{location} is too long for a file name; give a list of file names")
    *_, last = words = line.strip("\"'").rsplit(maxsplit=1) or [""]
    tag, slashes, index = last.rpartition("//")
    if len(words) < 2 or not slashes or "." in index:
        return line.strip("\"'"), None
    if not re.fullmatch(r"\d{0,18}", index):
        raise InputError(f"{location} has the event {last!r}; write it as //12 or as tag-123//")
    event = (tag, int(index) if index else None) if tag or index else None
    return words[0].strip("\"'"), event


def _resolve_listed_path(listed_path: Path, list_path: Path) -> Path:
    """Resolve a listed path in the working directory, as CrystFEL does, or next to the list.

    Raises InputError if it is ambiguous.
    """
    listed_path = listed_path.expanduser() if listed_path.parts[:1] == ("~",) else listed_path
    adjacent_path = list_path.parent / listed_path
    # Unlike Path.exists, os.path.exists never raises.
    exists_in_cwd, exists_adjacent = map(os.path.exists, (listed_path, adjacent_path))
    if exists_in_cwd and exists_adjacent and not listed_path.samefile(adjacent_path):
        raise InputError(
            f"{list_path} names {listed_path}, which is both in the working directory and "
            "beside the list; use full paths"
        )
    return listed_path if exists_in_cwd else adjacent_path
