"""Finalizing the open files of writers that died. Each step can be interrupted and repeated."""

import os
import re
from collections import defaultdict
from pathlib import Path

import h5py

from hitfinder.detector.hdf5 import HDF5_ERRORS
from hitfinder.errors import InputError
from hitfinder.store import journal
from hitfinder.store.cxi import CxiWriter
from hitfinder.store.file_io import sync_path, translate_write_errors
from hitfinder.store.journal import JournalContents
from hitfinder.store.output_directory import CompletedFile, OutputDirectory
from hitfinder.store.paths import DATA_PATH
from hitfinder.store.rows import LoggedRow, Row

__all__ = ["find_unstored_frames", "publish_rebuilt_file", "rebuild_files", "recover_files"]


def recover_files(output_directory: OutputDirectory) -> int:
    """Rebuild and publish every open file in `output_directory`; return the number of files.

    Frames that were received but have no row are counted as lost.
    """
    names = rebuild_files(output_directory.unfinished_directory)
    for name in names:
        publish_rebuilt_file(output_directory, name)
    totals = output_directory.state.totals
    totals.received = max(totals.received, totals.row_count + totals.lost)
    totals.lost = totals.received - totals.row_count
    output_directory.save_state()
    return len(names)


def rebuild_files(directory: Path, writer_tag: str = "") -> list[str]:
    """Copy the journalled frames in `directory` into valid CXI files; return the files' stems.

    A `writer_tag` selects one writer's files. This is the slow step of recovery. It changes no
    shared state, so it can run concurrently with the supervisor.
    """
    names = []
    for path in sorted(directory.glob("frames_*.journal")):
        # Match at the end of the name only: a series name may contain a writer tag.
        if not re.search(rf"_{writer_tag}(unjudged_)?\d+$", path.stem):
            continue
        part_path, rebuilt_path = path.with_suffix(".part"), path.with_suffix(".whole")
        with translate_write_errors(rebuilt_path):
            if part_path.exists():  # it is deleted only after its copy is complete
                rebuilt_path.unlink(missing_ok=True)
                if contents := _read_valid_records(path):
                    _copy_frames(contents, part_path, rebuilt_path)
                has_frames = bool(contents)
            else:
                has_frames = (
                    rebuilt_path.exists() or (directory.parent / f"{path.stem}.cxi").exists()
                )
            if has_frames:
                names.append(path.stem)
            else:
                part_path.unlink(missing_ok=True)
                path.unlink()
    return names


def publish_rebuilt_file(output_directory: OutputDirectory, name: str) -> list[Row]:
    """Publish the file `name` from `rebuild_files` in `output_directory`.

    Append the rows of its frames that frames.csv lacks, and return those rows.
    """
    path = output_directory.unfinished_directory / f"{name}.journal"
    rebuilt_path = path.with_suffix(".whole")
    contents = (
        _read_valid_records(path)
        if path.with_suffix(".part").exists()
        else journal.read_journal(path)
    )
    if contents is None:
        path.unlink()
        return []
    unlogged_rows = {record.row.index: record.row for record in contents.frame_records}
    for row in output_directory.read_rows(contents.header.log_offset):
        unlogged_rows.pop(row.frame_index, None)
    rows = list(unlogged_rows.values())
    output_directory.append_rows(rows)
    output_directory.publish_file(CompletedFile.from_journal(name, contents), rebuilt_path)
    return rows


def find_unstored_frames(output_directory: OutputDirectory) -> set[int]:
    """Return the indices of frames that `output_directory` logs as kept but no CXI file holds.

    When a machine fails, rows can reach the disk without their pixels. Call this after
    `recover_files`. Absent files count only if there are more than the user can have moved to an
    archive.
    """
    rows_by_file: defaultdict[str, list[LoggedRow]] = defaultdict(list)
    for row in output_directory.read_rows():
        if row.file_name:
            rows_by_file[row.file_name].append(row)
    are_all_published = len(rows_by_file) <= output_directory.state.totals.files
    indices: set[int] = set()
    for name, rows in rows_by_file.items():
        path = output_directory.path / name
        if path.exists():
            frame_count = _count_frames(path)
            indices.update(row.frame_index for row in rows if row.slot >= frame_count)
        elif not are_all_published:
            indices.update(row.frame_index for row in rows)
    return indices


def _count_frames(path: Path) -> int:
    """Return the number of frames in the CXI file at `path`. Raises InputError if unreadable."""
    try:
        with h5py.File(path) as file:
            return len(file[DATA_PATH])
    except HDF5_ERRORS as error:
        raise InputError(
            f"cannot read the stored file {path} ({error}); repeat the command if the fault was "
            "temporary, or choose another output directory"
        ) from None


def _read_valid_records(path: Path) -> JournalContents | None:
    """Return the journal at `path` without the frames whose pixels its .part file lacks.

    After a power failure the journal can be ahead of the pixels. Return None if no frame is left.
    """
    contents = journal.read_journal(path)
    if contents is None:
        return None
    part_size = path.with_suffix(".part").stat().st_size
    for slot, record in enumerate(contents.frame_records):
        if any(offset + length > part_size for offset, length in record.chunks):
            del contents.frame_records[slot:]
            break
    return contents if contents.frame_records else None


def _copy_frames(contents: JournalContents, part_path: Path, rebuilt_path: Path) -> None:
    """Write the frames of `contents`, read from `part_path`, to a CXI file at `rebuilt_path`."""
    writer = CxiWriter(rebuilt_path, contents.header.channels, len(contents.frame_records))
    try:
        with part_path.open("rb") as source:
            for record in contents.frame_records:
                chunks = [os.pread(source.fileno(), size, offset) for offset, size in record.chunks]
                writer.write_frame(chunks)
        writer.finalize_file(contents)
        sync_path(rebuilt_path)
    except OSError:
        writer.close()
        rebuilt_path.unlink()  # release the space, since the disk may be full
        raise
