"""The rows of frames.csv."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import lru_cache
from math import nan
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from hitfinder.frame import Verdict
from hitfinder.indexing import Lattice

__all__ = [
    "COLUMNS",
    "LATTICES_COLUMN",
    "KeepReason",
    "LoggedRow",
    "Row",
    "escape_csv_text",
    "format_cells",
    "format_csv",
    "get_column_name",
    "read_field_values",
    "read_log",
]

# A column for each per-frame field follows these.
COLUMNS = (
    *("index", "series", "event", "verdict", "score", "spots", "kept", "context", "settings"),
    *("kept_as", "file", "slot", "resolution_a", "saturated", "received", "reason"),
)
LATTICES_COLUMN = "lattices"  # added like a field's column, once a frame is searched
_MAX_TEXT_LENGTH = 1000
_FORMULA_PATTERN = re.compile(r"\s*[=+@-]")
_NEGATIVE_INTEGER_PATTERN = re.compile(r"-[0-9]+")


class KeepReason(StrEnum):
    """Why a frame is stored."""

    NO = ""
    VERDICT = "verdict"  # hit, maybe or unclassified
    SAMPLE = "sample"
    WARMUP = "warmup"
    NO_START = "no_start"
    KEEP_ALL = "keep_all"
    SELF_TEST = "self_test"  # a miss stored while the self-test of the veto is pending


class Row(Struct, array_like=True, gc=False):
    """One frame's verdict and storage location. Journals store the fields by position."""

    index: int
    series: str
    event: str
    verdict: Verdict
    received: float  # Unix time
    score: float = nan
    spots: int = 0
    saturated: int = 0  # the number of saturated spots
    resolution_a: float = nan
    context: int = 0  # the context's version
    settings: int = 0  # the settings' version
    reason: str = ""
    latency_s: float = 0.0  # from receipt to verdict
    bytes_in: int = 0
    kept_as: KeepReason = KeepReason.NO
    file: str = ""
    slot: int = -1  # position in the file
    fields: dict[str, int | float | str] = {}
    lattices: tuple[Lattice, ...] | None = None  # None: the frame was not searched
    is_indexing_skipped: bool = False  # because of the load

    @property
    def is_listed(self) -> bool:
        """True if the frame belongs in hits.lst: a hit, a maybe or a sampled miss."""
        return self.verdict in (Verdict.HIT, Verdict.MAYBE) or self.kept_as == KeepReason.SAMPLE


class LoggedRow(NamedTuple):
    """The columns of a frames.csv row that recovery and resuming read back."""

    frame_index: int
    verdict: Verdict
    is_kept: bool
    file_name: str  # empty unless the frame is kept
    slot: int


def escape_csv_text(text: str) -> str:
    """Return untrusted `text` as one printable line that a spreadsheet will not evaluate.

    It is cut to `_MAX_TEXT_LENGTH` characters before it is escaped.
    """
    if text.isalnum() and len(text) <= _MAX_TEXT_LENGTH:
        return text
    text = text[:_MAX_TEXT_LENGTH]
    if not text.isprintable():
        text = text.encode("unicode_escape").decode()
    return (
        f"'{text}"
        if _FORMULA_PATTERN.match(text) and not _NEGATIVE_INTEGER_PATTERN.fullmatch(text)
        else text
    )


def format_csv(lines: Iterable[Iterable[object]]) -> str:
    """Return `lines`, each a sequence of cells, as CSV text."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()


@lru_cache(1024)
def get_column_name(field: str) -> str:
    """Return the frames.csv column of the per-frame `field`, prefixed if it is one of COLUMNS."""
    return f"field_{field}" if field in (*COLUMNS, LATTICES_COLUMN) else escape_csv_text(field)


def format_cells(row: Row, field_columns: Sequence[str]) -> tuple[object, ...]:
    """Return the cells of `row` in the order of COLUMNS and then `field_columns`."""
    fields = {
        get_column_name(name): escape_csv_text(value) if isinstance(value, str) else value
        for name, value in row.fields.items()
    }
    if row.lattices is not None:
        fields[LATTICES_COLUMN] = len(row.lattices)
    return (
        row.index,
        escape_csv_text(row.series),
        escape_csv_text(row.event),
        row.verdict,
        f"{row.score:.6g}",
        row.spots,
        int(bool(row.kept_as)),
        row.context,
        row.settings,
        row.kept_as,
        row.file,
        row.slot if row.kept_as else "",
        f"{row.resolution_a:.4g}",
        row.saturated,
        f"{row.received:.4f}",
        escape_csv_text(row.reason),
        *map(fields.get, field_columns),
    )


def read_log(path: Path, offset: int = 0) -> Iterator[LoggedRow]:
    """Yield the rows of the frames.csv at `path` that start at or after byte `offset`.

    Raise ValueError for a malformed row.
    """
    with path.open("rb") as file:
        file.seek(max(offset - 1, 0))
        file.readline()  # the header, or the rest of the line before
        for row in csv.reader(map(bytes.decode, file)):
            index, _, _, verdict, _, _, kept, _, _, _, file_name, slot, *_ = row
            yield LoggedRow(int(index), Verdict(verdict), kept == "1", file_name, int(slot or -1))


def read_field_values(path: Path, field: str) -> Iterator[tuple[str, int | float | str]]:
    """Yield (verdict, value of `field`) for each row of the log at `path`; "" if it has none."""
    column = get_column_name(field)
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        for row in csv.DictReader(file):
            yield row["verdict"], _parse_cell(row.get(column) or "")


@lru_cache(1024)
def _parse_cell(text: str) -> int | float | str:
    """Return the number or the unescaped string that was written as the CSV cell `text`."""
    for number_type in (int, float):
        with suppress(ValueError):
            if str(number := number_type(text)) == text:
                return number
    return text[1:] if escape_csv_text(text[1:]) == text else text
