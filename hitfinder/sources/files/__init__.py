"""Opens files, directories, patterns and list files as one run."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from hitfinder.config.detector import DetectorSettings, InputSettings
from hitfinder.detector.extras import MissingExtraError
from hitfinder.detector.geometry_parser import read_geometry
from hitfinder.detector.hdf5 import HDF5_ERRORS
from hitfinder.errors import InputError
from hitfinder.sources.axes import check_axes
from hitfinder.sources.files.duplicates import remove_duplicates
from hitfinder.sources.files.formats import get_group_key, open_group
from hitfinder.sources.files.handle_cache import HandleCache
from hitfinder.sources.files.inputs import InputEntry, expand_inputs
from hitfinder.sources.files.io_errors import raise_if_io_error, raise_if_transient
from hitfinder.sources.files.links import find_linked_files, get_file_id
from hitfinder.sources.files.run import FileRun, FrameSelection
from hitfinder.sources.files.stack import FrameStack, InputContents, ReadOptions

__all__ = ["open_run"]


def open_run(
    inputs: Sequence[Path], settings: InputSettings, detector: DetectorSettings | None = None
) -> FileRun:
    """Return the frames of `inputs` (files, directories, patterns or list files) as one FileRun.

    With `detector`, its geometry's data, mask and value paths are looked up in the files. Data that
    cannot be found is listed in `missing_parts`. Raises InputError if an explicit input is
    unusable, or if there is no frame.
    """
    check_axes(settings.axes, allow_scan=True)
    geometry = read_geometry(detector.geometry) if detector and detector.geometry else None
    options = ReadOptions(settings, geometry, HandleCache(), detector or DetectorSettings())
    groups: dict[object, list[InputEntry]] = {}
    detector_files = [detector.mask, detector.dark, detector.gain_map] if detector else []
    detector_files += [rule.file for rule in geometry.mask_rules] if geometry else []
    skipped_file_ids = {get_file_id(path) for path in detector_files if path}
    for entry in expand_inputs(inputs):
        if (
            entry.is_explicit
            or not skipped_file_ids
            or get_file_id(entry.path) not in skipped_file_ids
        ):
            key = entry.path.absolute() if entry.event else get_group_key(entry.path)
            groups.setdefault(key, []).append(entry)
    results = [(entries, _try_open_group(entries, options)) for entries in groups.values()]
    linked_files = _find_linked_files([result for _, result in results], options)
    selections: list[FrameSelection] = []
    missing: list[str] = []
    for entries, result in results:
        if _is_auxiliary(entries, result, linked_files):
            continue
        if isinstance(result, InputContents):
            missing += result.missing_parts
            selections += _select_events(result, entries, missing)
        elif len(groups) == 1 or any(entry.is_explicit for entry in entries):
            raise result
        else:
            missing.append(str(result))
    selections, missing = remove_duplicates(selections), list(dict.fromkeys(missing))
    run = FileRun(selections, missing, options.handles)
    options.handles.close()  # a worker may be forked from here
    if not len(run):
        cause = missing[0] if missing else "there is none in it"
        remedy = "" if ";" in cause else "; give the whole run"
        raise InputError(
            f"no frame of {', '.join(map(str, inputs[:3]))} can be read: {cause}{remedy}"
        )
    return run


def _try_open_group(entries: list[InputEntry], options: ReadOptions) -> InputContents | InputError:
    """Return the contents of `entries`, or their InputError so that other groups are still read."""
    try:
        return open_group(list(dict.fromkeys(entry.path for entry in entries)), options)
    except MissingExtraError:
        raise
    except InputError as error:
        raise_if_transient(error, entries[0].path)
        return error


def _find_linked_files(
    results: list[InputContents | InputError], options: ReadOptions
) -> dict[Hashable, Path]:
    """Return, by file id, each file that a master among `results` refers to, and that master."""
    stacks = (
        stack for result in results if isinstance(result, InputContents) for stack in result.stacks
    )
    masters = {stack.path for stack in stacks if stack.is_linked} if len(results) > 1 else ()
    linked_files: dict[Hashable, Path] = {}
    for master in sorted(masters):
        try:
            file_ids = set(map(get_file_id, find_linked_files(options.handles.open_file(master))))
        except HDF5_ERRORS as error:
            raise_if_io_error(error, master)
            continue  # its frames are readable; the files that it links are then reported
        linked_files |= dict.fromkeys(file_ids - {get_file_id(master)}, master)
    return linked_files


def _is_auxiliary(
    entries: list[InputEntry],
    result: InputContents | InputError,
    linked_files: dict[Hashable, Path],
) -> bool:
    """Return True if `entries` is a master's mask or metadata file, which holds no frames."""
    if not linked_files:
        return False
    file_ids = (get_file_id(entry.path) for entry in entries)
    master = next((linked_files[key] for key in file_ids if key in linked_files), None)
    if isinstance(result, InputError):
        # Odin writes its metadata beside the master, whether or not the master links it.
        return master is not None or entries[0].path.name.endswith("_meta.h5")
    if master is None or not result.stacks:
        return False
    origins = [origin for stack in result.stacks for origin in stack.get_origins()]
    if not origins and not any(stack.is_linked for stack in result.stacks):
        raise InputError(
            f"{master} refers to frames of the run in {entries[0].path.parent}, which is also an "
            "input; give only one of them"
        )
    return len(origins) == 1 and not origins[0].frame_axes and not result.stacks[0].is_linked


def _select_events(
    contents: InputContents, entries: list[InputEntry], missing: list[str]
) -> Iterator[FrameSelection]:
    """Yield the frames of `contents` that `entries` name, and append absent events to `missing`."""
    if any(entry.event is None for entry in entries):
        yield from (
            FrameSelection(s, range(s.frame_count), contents.format) for s in contents.stacks
        )
        return
    stacks_by_tag = {stack.tag: stack for stack in contents.stacks}
    selected_frames: list[tuple[FrameStack, int]] = []
    for entry in entries:
        tag, index = entry.event or ("", None)
        stack = stacks_by_tag.get(tag)
        if stack is None and not tag and index is not None:
            stack = next(
                (s for s in contents.stacks if 0 <= index - s.first_index < s.frame_count), None
            )
            index -= stack.first_index if stack else 0
        if stack is None or (index or 0) >= stack.frame_count:
            missing.append(f"{entry.path} has no event {tag}//{'' if index is None else index}")
        else:
            selected_frames += [
                (stack, row) for row in (range(stack.frame_count) if index is None else [index])
            ]
    for stack, rows in groupby(dict.fromkeys(selected_frames), lambda pair: pair[0]):
        yield FrameSelection(stack, [row for _, row in rows], contents.format)
