"""Lookup of the frames.csv row that a chunk of a CrystFEL stream refers to."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from hitfinder.frame import Verdict
from hitfinder.monitor.crystfel_stream import Chunk

__all__ = ["FrameLookup", "IdResolver", "LoggedFrame"]

# Returns the `series` and `event` cells of a frame of an original input file, or None if unknown.
IdResolver = Callable[[Chunk], tuple[str, str] | None]

_BLOCK_BYTES = 2**20
_VERDICTS = list(Verdict)


class LoggedFrame(NamedTuple):
    """A row of frames.csv. Its `offset` in the file identifies it."""

    offset: int
    verdict: Verdict
    is_stored: bool


class FrameLookup:
    """An index of the frames.csv at `log_path`, which may still be growing.

    Stored frames are found by CXI file name and slot. With `resolve_ids`, frames of the original
    input files are found too, by series and event.
    """

    def __init__(self, log_path: Path, resolve_ids: IdResolver | None = None) -> None:
        self._log_path = log_path
        self._resolve_ids = resolve_ids
        self._offset = 0
        self._columns: list[str] = []
        # A log can have millions of rows, so each is kept as one integer; see `_pack_row`.
        self._rows_by_file: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._rows_by_series: dict[str, dict[str, int | None]] | None = None

    def read_block(self) -> bool:
        """Index up to about 1 MB more of the log. Return True if there were new lines."""
        try:
            with self._log_path.open("rb") as file:
                file.seek(self._offset)
                lines = [line for line in file.readlines(_BLOCK_BYTES) if line.endswith(b"\n")]
        except OSError:
            return False
        if lines and not self._offset:
            self._columns = _split_cells(lines[0])
        for line in lines:
            if b".cxi" in line:
                with suppress(ValueError, KeyError):  # not stored after all, or malformed
                    row = self._parse_line(line)
                    self._rows_by_file[row["file"]][int(row["slot"])] = _pack_row(self._offset, row)
            self._offset += len(line)
        return bool(lines)

    def find_frame(self, chunk: Chunk) -> LoggedFrame | None:
        """Return the frame that `chunk` refers to, or None if no single row matches it."""
        # Only the base name is compared, because the directory may have been moved.
        name = PurePath(chunk.file).name
        packed_row = self._rows_by_file.get(name, {}).get(-1 if chunk.slot is None else chunk.slot)
        # The input of a replay can be another run's CXI files, whose names are the same.
        is_own_file = packed_row is not None and not self._is_in_other_directory(chunk.file)
        if not is_own_file and self._resolve_ids and (ids := self._resolve_ids(chunk)):
            packed_row = self._get_rows_by_series().get(ids[0], {}).get(ids[1])
        if packed_row is None:
            return None
        offset, code = divmod(packed_row, 16)
        return LoggedFrame(offset, _VERDICTS[code // 2], bool(code % 2))

    def read_row(self, frame: LoggedFrame) -> dict[str, str]:
        """Return the cells of `frame` by column name, or no cells if the log is unreadable."""
        with suppress(OSError), self._log_path.open("rb") as file:
            file.seek(frame.offset)
            return self._parse_line(file.readline())
        return {}

    def _is_in_other_directory(self, file: str) -> bool:
        """Return True if `file` exists, and is not the output directory's file of that name."""
        path = Path(file)
        try:
            return path.exists() and not path.samefile(self._log_path.with_name(path.name))
        except (OSError, ValueError):
            return False

    def _get_rows_by_series(self) -> dict[str, dict[str, int | None]]:
        """Return the packed rows by series and event, with None where several share both ids."""
        if self._rows_by_series is None:
            self._rows_by_series = {}
            for offset, row in self._iterate_rows():
                with suppress(ValueError, KeyError):  # the header, or a malformed row
                    packed_row, event = _pack_row(offset, row), row["event"]
                    rows = self._rows_by_series.setdefault(row["series"], {})
                    rows[event] = None if event in rows else packed_row
        return self._rows_by_series

    def _iterate_rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield the byte offset and the cells of each line of the log."""
        with suppress(OSError), self._log_path.open("rb") as file:
            offset = 0
            for line in file:
                yield offset, self._parse_line(line)
                offset += len(line)

    def _parse_line(self, line: bytes) -> dict[str, str]:
        return dict(zip(self._columns, _split_cells(line), strict=False))


def _split_cells(line: bytes) -> list[str]:
    """Return the cells of one CSV `line`, or none if it is malformed."""
    try:
        return next(csv.reader([line.decode(errors="replace")]), [])
    except csv.Error:
        return []


def _pack_row(offset: int, row: dict[str, str]) -> int:
    """Return `offset`, the verdict of `row` and whether its frame is stored, as one integer."""
    return 16 * offset + 2 * _VERDICTS.index(Verdict(row["verdict"])) + bool(row["file"])
