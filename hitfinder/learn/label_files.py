"""Label file formats: CSV, CXIDB 76 annotations, DiffraNet directories and CrystFEL streams."""

import csv
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from hitfinder.detector.image_file import IMAGE_SUFFIX_PATTERN
from hitfinder.errors import InputError, OutputError
from hitfinder.learn.classes import GRADES, LABELS
from hitfinder.learn.simulate import get_true_verdict
from hitfinder.monitor.crystfel_stream import read_stream

__all__ = ["UNKNOWN", "LabelLog", "LabelRecord", "is_stream", "read_label_records"]

FORMAT_VERSION = 1
UNKNOWN = "unknown"  # cancels an earlier label of the same frame
_REQUIRED_COLUMNS = "file,frame,label"
_COLUMNS = f"{_REQUIRED_COLUMNS},fingerprint"
_HEADER = f"# hitfinder labels, version {FORMAT_VERSION}\n{_COLUMNS}\n"
_VERSION = re.compile(r'"?# hitfinder labels\W+version (\d{1,9})')
_ANNOTATION = re.compile(r"(.*\S)\s\[\s*(\d{1,18})\s*\]\s+(\w+)")
_NUMBER = re.compile(r"(\d{1,18})(\.0*)?")
_FORMULA_ESCAPE = re.compile(r"^'(?=\s*[=+@-])")  # as frames.csv writes it
_MAX_LINE_LENGTH = 10_000
_NO_LABEL = ("", UNKNOWN, "unclassified", "corrupt")


@dataclass(frozen=True, slots=True)
class LabelRecord:
    """A label, with what its source says about the identity of the frame."""

    file: str  # as written; if empty, `frame` is an index into the whole input
    frame: int | str  # the zero-based position in the file, or a CrystFEL event
    label: str
    fingerprint: str = ""  # a hash of the pixels, from `labels.compute_fingerprint`
    ids: tuple[str, str] | None = None  # series and event


def read_label_records(path: Path) -> list[LabelRecord]:
    """Return the records of the label file or directory `path`, in order. Raises InputError."""
    try:
        if path.is_dir():
            return list(_read_class_directories(path))
        if is_stream(path):
            return list(_read_stream_labels(path))
        with path.open(encoding="utf-8-sig") as file:
            lines = (line.strip() for line in iter(lambda: file.readline(_MAX_LINE_LENGTH), ""))
            numbered = ((number, line) for number, line in enumerate(lines, 1) if line)
            first = next(numbered, (1, ""))
            parse = _parse_annotations if _ANNOTATION.fullmatch(first[1]) else _parse_csv
            return list(parse(path, chain([first], numbered)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check --labels") from None
    except (UnicodeDecodeError, csv.Error):
        raise InputError(f"{path} is not text in UTF-8; save the labels as CSV UTF-8") from None


def is_stream(path: Path) -> bool:
    """Return True if `path` is a CrystFEL stream file."""
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return b"CrystFEL stream format" in file.read(64)


def _parse_label(text: str, path: Path, line_number: int) -> str:
    """Return `text` as a key of LABELS or UNKNOWN, or raise InputError with its location."""
    label = re.sub(r"[ _]", "-", text.strip().lower())
    if label in _NO_LABEL:
        return UNKNOWN
    if label not in LABELS:
        raise InputError(
            f"{path}, line {line_number}: {label!r} is not a label; use hit, maybe or miss"
        )
    return label


def _parse_annotations(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[LabelRecord]:
    """Parse the numbered `lines` of a CXIDB 76 annotation file, which counts frames from 1.

    Raises InputError for a malformed line.
    """
    for number, line in lines:
        match = _ANNOTATION.fullmatch(line)
        if not match or int(match[2]) < 1:
            raise InputError(f"{path}, line {number} is not like `r0018.h5 [1] HIT`; correct it")
        yield LabelRecord(match[1].strip(), int(match[2]) - 1, _parse_label(match[3], path, number))


def _parse_csv(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[LabelRecord]:
    """Parse the numbered `lines` of a labels table, a frames.csv or a simulation's ground truth.

    Raises InputError for an unknown heading or a newer format.
    """
    header = ""
    for _, header in lines:
        if (version := _VERSION.match(header)) and int(version[1]) > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer hitfinder; upgrade this one")
        if not header.startswith(("#", '"#')):
            break
    delimiter = max(",;\t", key=header.count)  # spreadsheets choose it by the locale

    def split_cells(line: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    columns = [name.strip().lower() for name in split_cells(header)]
    # In a frames.csv, `file` is where a frame was stored and `index` is where it came from.
    frame_column = "index" if "index" in columns else "frame"
    label_column = "label" if "label" in columns else "verdict"
    is_truth = label_column not in columns and {"crystal", "visible_spots"} <= set(columns)
    if frame_column not in columns or not (is_truth or label_column in columns):
        raise InputError(f"{path} needs the heading `file,frame,label` or `index,label`; add it")
    for number, line in lines:
        row = dict(zip(columns, map(str.strip, split_cells(line)), strict=False))
        if line.startswith("#") or not any(row.values()):
            continue
        parse_integer = partial(_parse_integer, row, f"{path}, line {number}")
        if not is_truth:
            label = _parse_label(row.get(label_column, ""), path, number)
        elif parse_integer("crystal"):
            label = get_true_verdict(parse_integer("visible_spots")).value.replace("miss", "faint")
        else:
            label = "miss"
        file = row.get("file", "") if frame_column == "frame" else ""
        frame = parse_integer(frame_column)
        if file:
            yield LabelRecord(file, frame, label, row.get("fingerprint", ""))
        elif "series" in row and "event" in row:
            series, event = (_FORMULA_ESCAPE.sub("", row[key]) for key in ("series", "event"))
            yield LabelRecord("", frame, label, ids=(series, event))
        else:
            yield LabelRecord("", frame, label)


def _parse_integer(row: dict[str, str], location: str, column: str) -> int:
    if not (match := _NUMBER.fullmatch(row.get(column, ""))):
        raise InputError(f"{location}: `{column}` must be a whole number, from 0; correct it")
    return int(match[1])


def _read_class_directories(path: Path) -> Iterator[LabelRecord]:
    """Label the images in each subdirectory of `path` by its name or its DiffraNet class number.

    Raises InputError if the subdirectories are not such classes.
    """
    directories = sorted(d for d in path.iterdir() if d.is_dir() and not d.name.startswith("."))
    names = [re.sub(r"[ _]", "-", directory.name.lower()) for directory in directories]
    numbered = {("1", "2"): ("miss", "diffraction"), tuple("12345"): GRADES}
    labels = numbered.get(tuple(names), tuple(names))
    if not labels or not set(labels) <= set(LABELS):
        raise InputError(
            f"{path} must hold the directories 1 and 2, 1 to 5, or ones named hit, maybe and "
            "miss; name the directory that does"
        )
    for directory, label in zip(directories, labels, strict=True):
        images = (
            f
            for f in directory.absolute().iterdir()
            if IMAGE_SUFFIX_PATTERN.search(f.name) and f.name[0] != "."
        )
        yield from (LabelRecord(str(image), 0, label) for image in sorted(images))


def _read_stream_labels(path: Path) -> Iterator[LabelRecord]:
    """Label the indexed frames of `path` as hits. Many hits fail to index, so none is a miss."""
    indexed = (chunk for chunk in read_stream(path) if chunk.is_indexed)
    return (LabelRecord(chunk.file, chunk.event or 0, "hit") for chunk in indexed)


class LabelLog:
    """An append-only labels file at `path`. A crash can lose only an unfinished last line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = path.read_bytes() if path.exists() else b""
        except OSError as error:
            raise OutputError(f"cannot read {path}: {error.strerror}; check -o") from None
        lines = content.decode("utf-8-sig", "replace").splitlines()
        header = next((line for line in lines if not line.startswith("#")), "")
        if lines and header not in (_REQUIRED_COLUMNS, _COLUMNS):
            raise InputError(
                f"{path} lacks the heading `file,frame,label`; give it as --labels, and change -o"
            )
        self._has_fingerprint_column = header != _REQUIRED_COLUMNS
        self._append_text("\n" if lines and not content.endswith(b"\n") else "")

    def append_label(self, file: Path, position: int, label: str, fingerprint: str) -> None:
        """Append and sync the `label` of the frame at `position` in `file`. Raises OutputError."""
        # An absolute path starts with "/", so a spreadsheet cannot evaluate it as a formula.
        quoted = str(file.absolute()).replace('"', '""')
        self._append_text(f'"{quoted}",{position},{label},{fingerprint}\n')

    def _append_text(self, text: str) -> None:
        """Append and sync `text`, first writing or extending the header. Raises OutputError."""
        try:
            if text and not self._has_fingerprint_column and self.path.exists():
                self._add_fingerprint_column()
            with self.path.open("a", encoding="utf-8") as file:
                file.write(text if file.tell() else _HEADER + text)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OutputError(f"cannot write {self.path}: {error.strerror}; check -o") from None

    def _add_fingerprint_column(self) -> None:
        """Atomically extend the header line. All other bytes of the file stay as they are."""
        target = self.path.resolve()
        header = rb"(?m)^(?:\xef\xbb\xbf)?" + _REQUIRED_COLUMNS.encode() + rb"(?=\r|$)"
        content = re.sub(header, rb"\g<0>,fingerprint", target.read_bytes(), count=1)
        temporary_path = target.with_name(f".{target.name}.part")
        with temporary_path.open("wb") as file:
            shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
        self._has_fingerprint_column = True
