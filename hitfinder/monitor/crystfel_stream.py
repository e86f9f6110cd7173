"""Incremental parsing of a CrystFEL stream, which may still be growing."""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import nan
from pathlib import Path

import numpy as np

from hitfinder.errors import InputError

__all__ = ["Chunk", "Crystal", "StreamHeader", "StreamReader", "read_stream"]

_MAGIC = b"CrystFEL stream format"
_BEGIN_CHUNK, _END_CHUNK = b"----- Begin chunk -----", b"----- End chunk -----"
_BLOCK_BYTES = 2**20
_MAX_CHUNK_BYTES = 2**26  # a dozen crystals of a large cell take a few megabytes
_CELL_PATTERN = re.compile(rb"Cell parameters (\S+) (\S+) (\S+) nm, (\S+) (\S+) (\S+) deg")
_RESOLUTION_PATTERN = re.compile(
    rb"diffraction_resolution_limit = \S+ nm\^-1 or ([0-9]+\.?[0-9]*) A"
)
_SLOT_PATTERN = re.compile(r"(?:.*/)?([0-9]{1,18})")
_GIVEN_PEAKS_PATTERN = re.compile(rb"--peaks[= ](?:cxi|hdf5|msgpack)\b")
_NO_INDEXER_PATTERN = re.compile(rb"--indexing[= ](?:none|file)(?:\s|$)")
_REFERENCE_CELL_PATTERN = re.compile(rb"(?s)----- Begin unit cell -----.*?\na = ")
_REFLECTIONS, _END_OF_REFLECTIONS = b"Reflections measured after indexing", b"End of reflections"


@dataclass(frozen=True, slots=True)
class StreamHeader:
    """How indexamajig was run, according to the start of its stream."""

    uses_given_peaks: bool = False  # it read peak lists with the frames, and did not search
    has_indexer: bool = True  # it searched for lattices: --indexing is not none or file
    has_reference_cell: bool = False  # it accepted only lattices with a given unit cell


@dataclass(frozen=True, slots=True, eq=False)
class Crystal:
    """One indexed lattice of a chunk."""

    cell: tuple[float, ...]  # a, b and c in ångström, then the angles in degrees
    lattice: str  # the lattice type, such as "tetragonal"
    centering: str
    unique_axis: str
    resolution_a: float
    reflection_text: bytes  # the rows of the reflection table, parsed on demand

    def parse_miller_indices(self) -> np.ndarray:
        """Return the reflections as rows of (h, k, l). Raises ValueError if they are malformed."""
        if not self.reflection_text:
            return np.empty((0, 3), np.int16)
        return np.loadtxt(
            io.BytesIO(self.reflection_text), np.int16, None, usecols=(0, 1, 2), ndmin=2
        )


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    """The indexer's result for one frame."""

    file: str
    event: str  # as in the list file, such as "//12"; empty where a file holds one frame
    crystals: tuple[Crystal, ...]
    header: StreamHeader

    @property
    def is_indexed(self) -> bool:
        return bool(self.crystals)

    @property
    def slot(self) -> int | None:
        """The frame's index within its file, or None if `event` does not end in a number."""
        return int(match[1]) if (match := _SLOT_PATTERN.fullmatch(self.event)) else None


class StreamReader:
    """Reads the stream at `path` block by block, and returns each chunk once it is complete."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged_count = 0  # malformed chunks that were skipped
        self._header = StreamHeader()
        self._offset = 0
        self._partial_chunk = b""
        self._last_bytes = b""  # the bytes before `_offset`, to detect a rewritten file

    def is_replaced(self) -> bool:
        """Return True if the bytes already read have changed, as when the indexer is run again."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset - len(self._last_bytes))
                return file.read(len(self._last_bytes)) != self._last_bytes
        except OSError:
            return bool(self._offset)

    def read_chunks(self) -> list[Chunk] | None:
        """Read up to 1 MB more, and return the chunks that end in it, or None at end of file.

        Raises InputError if the file is unreadable or is not a CrystFEL stream.
        """
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                block = file.read(_BLOCK_BYTES)
        except OSError as error:
            raise InputError(
                f"cannot read {self.path}: {error.strerror}; give the output of indexamajig"
            ) from None
        if not block:
            return None
        if not self._offset and _MAGIC not in block[:64] and not _MAGIC.startswith(block):
            raise InputError(
                f"{self.path} is not a CrystFEL stream; give the uncompressed output of indexamajig"
            )
        *chunk_texts, remainder = (self._partial_chunk + block).split(_END_CHUNK)
        if len(remainder) > _MAX_CHUNK_BYTES:
            raise InputError(f"{self.path} has a chunk larger than 64 MB; index the frames again")
        self._offset, self._partial_chunk = self._offset + len(block), remainder
        self._last_bytes = (self._last_bytes + block[-4096:])[-4096:]
        chunks = []
        for text in chunk_texts:
            # A chunk lacks its end marker if the indexer was killed and streams were concatenated.
            self.damaged_count += max(text.count(_BEGIN_CHUNK) - 1, 0)
            preamble, marker, chunk_text = text.rpartition(_BEGIN_CHUNK)
            if _MAGIC in preamble:
                self._header = _parse_header(preamble[preamble.rindex(_MAGIC) :])
            try:
                chunks.append(_parse_chunk(chunk_text if marker else b"", self._header))
            except ValueError:
                self.damaged_count += 1
        return chunks


def read_stream(path: Path) -> Iterator[Chunk]:
    """Yield every complete chunk of `path`. Raises InputError if it is not a readable stream."""
    reader = StreamReader(path)
    while (chunks := reader.read_chunks()) is not None:
        yield from chunks


def _find_value(text: bytes, key: bytes) -> str:
    """Return the remainder of the first line of `text` that starts with `key`, or "" if none."""
    start = text.find(b"\n" + key)
    if start < 0:
        return ""
    start += len(key) + 1
    return os.fsdecode(text[start : text.index(b"\n", start)].strip())


def _parse_header(text: bytes) -> StreamHeader:
    """Return the header in `text`, the part of a stream before its first chunk."""
    command_line = text.partition(b"-----")[0]
    return StreamHeader(
        uses_given_peaks=bool(_GIVEN_PEAKS_PATTERN.search(command_line)),
        has_indexer=not _NO_INDEXER_PATTERN.search(command_line),
        has_reference_cell=bool(_REFERENCE_CELL_PATTERN.search(text))
        and b"--no-check-cell" not in command_line,
    )


def _parse_chunk(text: bytes, stream_header: StreamHeader) -> Chunk:
    """Return the chunk in `text`. Raises ValueError if it is malformed."""
    header, *crystal_texts = text.split(b"--- Begin crystal")
    file, event = _find_value(header, b"Image filename:"), _find_value(header, b"Event:")
    if not file:
        raise ValueError("no file name")
    # A frame served over ZeroMQ has no file, but --copy-header can name the one that stores it.
    stored_file, slot = (
        _find_value(header, b"header/str/file ="),
        _find_value(header, b"header/int/slot ="),
    )
    if stored_file and slot:
        file, event = stored_file, f"//{slot}"
    return Chunk(file, event, tuple(map(_parse_crystal, crystal_texts)), stream_header)


def _parse_crystal(text: bytes) -> Crystal:
    """Return the crystal in `text`. Raises ValueError if it has no valid unit cell."""
    header, _, remainder = text.partition(_REFLECTIONS)
    if not (cell_match := _CELL_PATTERN.search(header)):
        raise ValueError("no unit cell")
    numbers = [float(number) for number in cell_match.groups()]
    cell = (*(10 * length_nm for length_nm in numbers[:3]), *numbers[3:])
    if not (
        all(0 < length < 1e4 for length in cell[:3]) and all(0 < angle < 180 for angle in cell[3:])
    ):
        raise ValueError("invalid unit cell")
    resolution_match = _RESOLUTION_PATTERN.search(header)
    _, _, table = (
        remainder.partition(_END_OF_REFLECTIONS)[0].strip().partition(b"\n")
    )  # skip the header
    return Crystal(
        cell,
        _find_value(header, b"lattice_type =") or "triclinic",
        _find_value(header, b"centering =") or "P",
        _find_value(header, b"unique_axis ="),
        (float(resolution_match[1]) or nan) if resolution_match else nan,
        table,
    )
