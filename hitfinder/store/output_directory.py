"""The supervisor's access to the output directory: its lock, logs, frame lists and totals."""

import csv
import errno
import fcntl
import hashlib
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from hitfinder.detector.setup import Correction, Setup
from hitfinder.errors import InputError, OutputError
from hitfinder.frame import Verdict
from hitfinder.indexing import IndexingContext, Lattice
from hitfinder.indexing.log_records import LATTICE_LOG, ContextRecord, SearchRecord, format_record
from hitfinder.store import FORMAT
from hitfinder.store.file_io import (
    append_text,
    open_atomic,
    sync_path,
    translate_write_errors,
    truncate_partial_line,
    write_atomic,
)
from hitfinder.store.frame_lists import (
    UNCLASSIFIED_LIST,
    create_miss_lists,
    format_list_line,
    get_list_names,
    get_miss_list_name,
)
from hitfinder.store.journal import JournalContents
from hitfinder.store.paths import (
    CONSTANTS_DIRECTORY,
    FRAME_LOG,
    MASKS_DIRECTORY,
    REJECTED_DIRECTORY,
    REPROCESSING_CONFIG,
    STATE_DIRECTORY,
    UNFINISHED_DIRECTORY,
)
from hitfinder.store.relocation import relocate_list
from hitfinder.store.rows import (
    COLUMNS,
    LATTICES_COLUMN,
    LoggedRow,
    Row,
    escape_csv_text,
    format_cells,
    format_csv,
    get_column_name,
    read_log,
)
from hitfinder.store.run_state import RunState
from hitfinder.store.solutions import SolutionFiles, get_solution_paths

__all__ = ["LIVE_JOB", "REPLAY_JOB", "CompletedFile", "OutputDirectory", "acquire_writer_lock"]

LIVE_JOB, REPLAY_JOB = "live", "replay"  # the kinds of job
_LOCK_TIMEOUT_S = 3  # the processes of a killed run do not exit immediately
_RECOUNT_LOG = 2**62  # a `log_bytes` beyond the end of any log
_LOG_HEADERS = {
    FRAME_LOG: format_csv([COLUMNS]),
    "missing.csv": "series,first,last,count,cause\n",
}
_OUTPUT_PATTERNS = (
    *_LOG_HEADERS,
    "hits.lst",
    "misses.lst",
    "unjudged.lst",
    "hits.geom",
    "hits.sol",
    "summary.json",
    "report.html",
    "frames_*.cxi",
    REPROCESSING_CONFIG,
    UNFINISHED_DIRECTORY,
)


class CompletedFile(msgspec.Struct):
    """A finalized CXI file in unfinished/, ready for `OutputDirectory.publish_file`."""

    name: str  # without a suffix
    slots_by_list: dict[str, list[int]]  # the frames to append to each list, by list name
    hit_list_name: str = ""
    lattices: list[tuple[int, Lattice]] = []  # each with its frame's slot

    @classmethod
    def from_journal(cls, name: str, contents: JournalContents) -> Self:
        """Assign the frames in the journal `contents` of the file `name` to their lists."""
        rows = [record.row for record in contents.frame_records]
        slots_by_list = {
            UNCLASSIFIED_LIST: [row.slot for row in rows if row.verdict == Verdict.UNCLASSIFIED]
        }
        if (list_name := contents.header.list_name) != UNCLASSIFIED_LIST:
            slots_by_list[list_name] = [row.slot for row in rows if row.is_listed]
            slots_by_list[get_miss_list_name(list_name)] = [
                row.slot for row in rows if row.verdict == Verdict.MISS
            ]
        lattices = [(row.slot, lattice) for row in rows for lattice in row.lattices or ()]
        return cls(name, slots_by_list, list_name, lattices)


def acquire_writer_lock(path: Path) -> BinaryIO:
    """Take a worker's shared lock on the output directory `path`; close the result to release it.

    While any worker holds it, no other process can open the directory to recover its files.
    """
    with translate_write_errors(path):
        lock = (path / STATE_DIRECTORY / "writers").open("a+b")
        fcntl.flock(lock, fcntl.LOCK_SH)
    return lock


def _prepare_for_append(path: Path, header: str = "") -> None:
    """Create the file at `path` or remove its incomplete last line; write `header` if empty."""
    append_text(path, "")
    truncate_partial_line(path)
    if not path.stat().st_size:
        append_text(path, header)


class OutputDirectory:
    """A context manager that locks the output directory at `path` and appends to its files.

    Unless `create` is True, the directory must already hold a run.
    """

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path = path.resolve()
        self.unfinished_directory = path / UNFINISHED_DIRECTORY
        self._logged_detector: object = None  # the latest in the lattice log
        self._state_path = path / STATE_DIRECTORY / "ledger.json"
        try:
            if not self._state_path.parent.exists():
                self._check_unused(create)
            self._state_path.parent.mkdir(parents=True, exist_ok=True)
            self._lock_file = (path / STATE_DIRECTORY / "lock").open("a+b")
        except OSError as error:
            raise OutputError(
                f"cannot use {path} as the output directory: {error.strerror}; choose another"
            ) from None
        try:
            with (
                translate_write_errors(path),
                (path / STATE_DIRECTORY / "writers").open("a+b") as writer_lock_file,
            ):
                self._acquire_lock(self._lock_file)
                self._acquire_lock(writer_lock_file)
                self._initialize_files()
        except BaseException:
            self._lock_file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # fails unless it is empty
            self.unfinished_directory.rmdir()
        self._lock_file.close()

    @property
    def has_frames(self) -> bool:
        """True if a run has received, logged or journalled any frame here."""
        totals = self.state.totals
        return bool(
            totals.row_count or totals.received or any(self.unfinished_directory.glob("*.journal"))
        )

    def claim_for_job(self, job: str) -> None:
        """Record `job` as the kind of run that writes here.

        LIVE_JOB may append to any directory. Any other job raises InputError if the directory holds
        the frames of a different one.
        """
        if self.has_frames and job not in (LIVE_JOB, self.state.job):
            raise InputError(
                f"{self.path} holds a run with other inputs or settings; "
                "choose another output directory"
            )
        self.state.job = job

    def increment_counter(self, counter_name: str) -> int:
        """Increment and save the counter `counter_name`; return a value that no earlier run got."""
        value = self.state.counters[counter_name] = self.state.counters.get(counter_name, 0) + 1
        self.save_state(durable=counter_name == "worker")  # file names contain this counter
        return value

    def save_state(self, *, durable: bool = False) -> None:
        """Write `state` to .hitfinder/ledger.json; if `durable`, also sync it to disk."""
        write_atomic(self._state_path, msgspec.json.encode(self.state), durable=durable)

    def sync_files(self) -> None:
        """Flush every file that hitfinder wrote here, and then the directories that name them."""
        list_patterns = (f"{list_name}.*" for list_name in get_list_names(self.state))
        subdirectories = (
            f"{name}/**/*" for name in (CONSTANTS_DIRECTORY, MASKS_DIRECTORY, REJECTED_DIRECTORY)
        )
        patterns = (
            *_OUTPUT_PATTERNS,
            *list_patterns,
            "hits*.sol",
            *subdirectories,
            f"{STATE_DIRECTORY}/ledger.json",
        )
        with translate_write_errors(self.path):
            paths = {path for pattern in patterns for path in self.path.glob(pattern)}
            paths |= {path.parent for path in paths}
            for path in sorted(paths, reverse=True):  # a directory sorts before its entries
                with suppress(FileNotFoundError):  # it was archived in the meantime
                    sync_path(path)
            with suppress(PermissionError):  # a parent directory need not be readable
                sync_path(self.path.parent)

    def remove_rows(self, indices: Collection[int]) -> None:
        """Remove the rows with these frame `indices` from the log and from the totals."""
        path, totals = self.path / FRAME_LOG, self.state.totals
        self.state.log_bytes = _RECOUNT_LOG
        totals.received, totals.lost = totals.row_count - len(indices), 0
        self.save_state(durable=True)
        with open_atomic(path, durable=True) as new_file, path.open("rb") as old_file:
            new_file.write(old_file.readline())
            new_file.writelines(
                line for line in old_file if int(line.partition(b",")[0]) not in indices
            )
        self._reconcile_totals()

    def append_rows(self, rows: Sequence[Row]) -> None:
        """Append `rows` to frames.csv, adding columns for new fields, and update the totals."""
        if not rows:
            return
        columns = dict.fromkeys(get_column_name(name) for row in rows for name in row.fields)
        if any(row.lattices is not None or row.is_indexing_skipped for row in rows):
            columns = {LATTICES_COLUMN: None} | columns
        if new_columns := [column for column in columns if column not in self._field_columns]:
            self._add_log_columns(new_columns)
        text = format_csv(format_cells(row, self._field_columns) for row in rows)
        append_text(self.path / FRAME_LOG, text)
        self.state.log_bytes += len(text.encode())
        if searches := [
            SearchRecord(row.verdict, row.received, dict(row.fields), row.lattices)
            for row in rows
            if row.lattices is not None and row.verdict in (Verdict.HIT, Verdict.MAYBE)
        ]:
            append_text(self.path / LATTICE_LOG, "".join(map(format_record, searches)))
        totals = self.state.totals
        for row in rows:
            totals.verdicts[row.verdict] += 1
            totals.kept += bool(row.kept_as)
            totals.bytes_in += row.bytes_in

    def read_rows(self, offset: int = 0) -> Iterator[LoggedRow]:
        """Yield the rows of frames.csv that start at or after byte `offset`.

        Raises InputError if the file has been altered.
        """
        try:
            yield from read_log(self.path / FRAME_LOG, offset)
        except ValueError:
            raise InputError(
                f"{self.path / FRAME_LOG} has been altered; restore it or choose another directory"
            ) from None

    def append_missing_ranges(
        self, series: str, ranges: Iterable[tuple[str, str, int]], cause: str
    ) -> None:
        """Append `ranges` of `series` to missing.csv. Each is (first id, last id, frame count)."""
        lines = [
            (
                escape_csv_text(series),
                escape_csv_text(first_id),
                escape_csv_text(last_id),
                count,
                cause,
            )
            for first_id, last_id, count in ranges
        ]
        append_text(self.path / "missing.csv", format_csv(lines))

    def register_layout(self, setup: Setup, geometry: str | None) -> str:
        """Return the list name ("hits", "hits-2", ...) for the shape of `setup` and `geometry`.

        Create its lists and its geometry file, and copy in the constants of `setup`, where absent.
        """
        list_names = self.state.listings
        layout_hash = hashlib.sha256(f"{setup.shape}{geometry}".encode()).hexdigest()[:16]
        if layout_hash not in list_names:
            list_names[layout_hash] = f"hits-{len(list_names) + 1}" if list_names else "hits"
            self.save_state()
        list_name = list_names[layout_hash]
        if geometry:
            self.add_geometry(list_name, geometry)
        if setup.correction:
            self._copy_constants(setup.correction)
        for name in (list_name, get_miss_list_name(list_name)):
            append_text(self.path / f"{name}.lst", "")
        return list_name

    def register_indexing(
        self, list_name: str, geometry: str, context: IndexingContext, *, is_final: bool
    ) -> None:
        """Prepare for the lattices of `context`; the arguments are those of `SolutionFiles`."""
        with translate_write_errors(self.path):
            self._solutions.register_context(list_name, geometry, context, is_final=is_final)
        if context.detector is not self._logged_detector:
            self._logged_detector = context.detector
            append_text(self.path / LATTICE_LOG, format_record(ContextRecord(context)))

    def add_geometry(self, list_name: str, geometry: str) -> Path:
        """Write the text `geometry` to `list_name`.geom, and return that path.

        An existing file is not overwritten, because the user may have refined it.
        """
        path = self.path / f"{list_name}.geom"
        if not path.exists():
            write_atomic(path, geometry.encode())
        return path

    def publish_file(self, completed_file: CompletedFile, rebuilt_path: Path | None = None) -> None:
        """Rename `completed_file` to NAME.cxi, append its frames to the lists, delete its journal.

        `rebuilt_path` is the copy that recovery made, which replaces the .part file. After an
        interruption the call can be repeated without duplicating a list entry. Raises OutputError
        if another file has that name.
        """
        part_path = self.unfinished_directory / f"{completed_file.name}.part"
        target = self.path / f"{completed_file.name}.cxi"
        with translate_write_errors(target):
            is_repeated = target.exists()
            if is_repeated and (rebuilt_path or part_path).exists():
                raise OutputError(f"{target} already exists; move it, then run `hitfinder recover`")
            if not is_repeated:
                # Delete the .part first: a .cxi whose .part exists is then always another run's.
                if rebuilt_path:
                    part_path.unlink(missing_ok=True)
                (rebuilt_path or part_path).rename(target)
            lines_by_path: defaultdict[Path, list[str]] = defaultdict(list)
            for path, line in self._solutions.format_lines(
                completed_file.hit_list_name, target, completed_file.lattices
            ):
                lines_by_path[path].append(line)
            for list_name, slots in completed_file.slots_by_list.items():
                path = self.path / f"{list_name}.lst"
                lines_by_path[path] = [format_list_line(target, slot) for slot in slots]
            for path, lines in lines_by_path.items():
                if is_repeated and path.exists():
                    with path.open("rb") as file:
                        existing_lines = {
                            line for line in map(os.fsdecode, file) if target.name in line
                        }
                    lines = [line for line in lines if line not in existing_lines]
                append_text(path, "".join(lines))
            self.state.totals.files += not is_repeated
            self.state.totals.bytes_stored += 0 if is_repeated else target.stat().st_size
            if self.state.job == REPLAY_JOB:
                # A resume after a power failure would store frames again whose rows were lost.
                for path in (self.path / FRAME_LOG, *lines_by_path):
                    sync_path(path)
                self.save_state(durable=True)
            part_path.with_suffix(".journal").unlink()

    def _add_log_columns(self, columns: list[str]) -> None:
        """Rewrite frames.csv with `columns` appended.

        Row offsets only increase, so the `log_offset` of each open journal remains a lower bound.
        """
        path, padding = self.path / FRAME_LOG, b"," * len(columns) + b"\n"
        self._field_columns += columns
        self.state.log_bytes = _RECOUNT_LOG  # forces a recount if the process is killed below
        self.save_state()
        with open_atomic(path, durable=True) as new_file, path.open("rb") as old_file:
            old_file.readline()
            new_file.write(format_csv([[*COLUMNS, *self._field_columns]]).encode())
            new_file.writelines(line[:-1] + padding for line in old_file)
        self.state.log_bytes = path.stat().st_size

    def _copy_constants(self, correction: Correction) -> None:
        """Copy the dark and gain map of `correction` to constants/, unless they are there."""
        directory = self.path / CONSTANTS_DIRECTORY / correction.digest[:16]
        for name, path in (("dark", correction.dark), ("gain_map", correction.gain_map)):
            if path and not (copy_path := directory / f"{name}{path.suffix}").exists():
                with translate_write_errors(directory):
                    directory.mkdir(parents=True, exist_ok=True)
                with open_atomic(copy_path) as target_file, path.open("rb") as source_file:
                    shutil.copyfileobj(source_file, target_file)

    def _check_unused(self, create: bool) -> None:
        """Raise InputError unless `create` is True and no file here has an output file's name."""
        if not create:
            raise InputError(
                f"{self.path} holds no run of hitfinder; name a run's output directory"
            )
        for pattern in _OUTPUT_PATTERNS:
            if existing_path := next(self.path.glob(pattern), None):
                raise InputError(
                    f"{self.path} already holds a {existing_path.name} that hitfinder has no "
                    "record of; choose another output directory"
                )

    def _acquire_lock(self, lock: BinaryIO) -> None:
        """Lock the file `lock` exclusively, or raise OutputError after _LOCK_TIMEOUT_S."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_S
        while True:
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno != errno.EAGAIN:
                    raise OutputError(
                        f"cannot lock {self.path}: {error.strerror}; "
                        "use a file system that is mounted with flock support"
                    ) from None
            if time.monotonic() > deadline:
                raise OutputError(f"another run is writing {self.path}; stop it or choose another")
            time.sleep(0.05)

    def _initialize_files(self) -> None:
        """Load the state, create absent logs and lists, and repair them after a kill or a move."""
        self.state = self._read_state()
        self.unfinished_directory.mkdir(exist_ok=True)
        for name, header in _LOG_HEADERS.items():
            _prepare_for_append(self.path / name, header)
        if not (self.path / "misses.lst").exists():  # 0.1.0 wrote none
            create_miss_lists(self.path, self.state, self.read_rows())
        for list_name in get_list_names(self.state):
            _prepare_for_append(self.path / f"{list_name}.lst")
            relocate_list(self.path / f"{list_name}.lst")
        self._solutions = SolutionFiles(
            self.path, self.state, partial(self.save_state, durable=True)
        )
        for solution_set in self.state.solution_sets:
            solution_path, _, _ = get_solution_paths(self.path, solution_set)
            _prepare_for_append(solution_path)
            relocate_list(solution_path)
            _prepare_for_append(self.path / LATTICE_LOG)
        with (self.path / FRAME_LOG).open(encoding="utf-8", errors="replace", newline="") as file:
            self._field_columns = next(csv.reader(file))[len(COLUMNS) :]
        self._reconcile_totals()

    def _read_state(self) -> RunState:
        """Return the saved state, or a new one if none exists. Raises InputError if invalid."""
        if not self._state_path.exists():
            return RunState()
        with suppress(msgspec.DecodeError):
            state = msgspec.json.decode(self._state_path.read_bytes(), type=RunState)
            if state.format == FORMAT:
                return state
        raise InputError(
            f"{self._state_path} is damaged or from another version of hitfinder; "
            "choose another output directory"
        )

    def _reconcile_totals(self) -> None:
        """Add to the totals the rows and files that were written after the state was last saved."""
        state, totals = self.state, self.state.totals
        log_size = (self.path / FRAME_LOG).stat().st_size
        if log_size < state.log_bytes:  # truncated by a power failure, or being rewritten
            state.log_bytes, totals.kept, totals.verdicts = 0, 0, dict.fromkeys(Verdict, 0)
        for row in self.read_rows(state.log_bytes):
            totals.verdicts[row.verdict] += 1
            totals.kept += row.is_kept
        state.log_bytes = log_size
        file_sizes = [path.stat().st_size for path in self.path.glob("frames_*.cxi")]
        if len(file_sizes) > totals.files:  # fewer means that some were moved to the archive
            totals.files, totals.bytes_stored = len(file_sizes), sum(file_sizes)
