"""The journal that accompanies each open CXI file.

A kill during a write can corrupt the HDF5 structure, but chunks already written stay at their
offsets. The journal records those offsets and all of the file's metadata, so recovery never opens
the damaged file as HDF5, and pixels are still written only once.
"""

import io
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from hitfinder.detector.context import Calibration
from hitfinder.detector.setup import Setup
from hitfinder.errors import InputError
from hitfinder.frame import Encoding
from hitfinder.serialization import deserialize, serialize
from hitfinder.store import FORMAT
from hitfinder.store.file_io import write_all
from hitfinder.store.rows import Row

__all__ = [
    "ChannelLayout",
    "FrameRecord",
    "JournalContents",
    "JournalHeader",
    "JournalWriter",
    "MaskRecord",
    "Provenance",
    "read_journal",
]

_RECORD_PREFIX = struct.Struct("<II")  # length, CRC-32


class ChannelLayout(Struct, frozen=True):
    """The name, shape, pixel type and compression of one image data set in a CXI file."""

    name: str
    shape: tuple[int, int]
    dtype: str
    encoding: Encoding


class Provenance(Struct, frozen=True):
    """The settings (with their `version` number) and the model that classified a file's frames."""

    version: int
    settings: str  # JSON
    model_hash: str


class JournalHeader(Struct, tag="Header"):
    """The first record of a journal: what all frames of the file have in common."""

    channels: tuple[ChannelLayout, ...]
    provenance: Provenance
    setup: Setup  # without its mask
    list_name: str = msgspec.field(name="listing")  # the stem of the .lst and .geom pair
    log_offset: int  # none of this file's rows is earlier in frames.csv
    format: int = FORMAT


class MaskRecord(Struct, tag="Masking"):
    """The mask and calibration of the context with this `version`."""

    version: int
    mask: bytes  # uint16, as one bitshuffle-LZ4 chunk
    calibration: Calibration | None


class FrameRecord(Struct, tag="Entry"):
    """One stored frame: its row, its results and the location of its pixels."""

    row: Row
    peaks: np.ndarray
    probabilities: tuple[float, float, float]
    chunks: list[tuple[int, int]]  # each channel's offset and length in the open file


@dataclass
class JournalContents:
    """A journal's records in memory: masks by context version, and frames in slot order."""

    header: JournalHeader
    mask_records: dict[int, MaskRecord] = field(default_factory=dict)
    frame_records: list[FrameRecord] = field(default_factory=list)

    def add_record(self, record: MaskRecord | FrameRecord) -> None:
        if isinstance(record, FrameRecord):
            self.frame_records.append(record)
        else:
            self.mask_records[record.version] = record


class JournalWriter:
    """Creates the journal at `path`, starting with `header`; `contents` mirrors its records."""

    def __init__(self, path: Path, header: JournalHeader) -> None:
        self.contents = JournalContents(header)
        self._file = io.FileIO(path, "x")
        self._write_record(header)

    def append_record(self, record: MaskRecord | FrameRecord) -> None:
        """Write `record` unbuffered, so that it survives a kill once this method returns."""
        self._write_record(record)
        self.contents.add_record(record)

    def close(self) -> None:
        self._file.close()

    def _write_record(self, record: Struct) -> None:
        body = serialize(record)
        write_all(self._file, _RECORD_PREFIX.pack(len(body), zlib.crc32(body)) + body)


def read_journal(path: Path) -> JournalContents | None:
    """Return the records at `path` up to the first incomplete or corrupt one.

    Return None if the header is incomplete. Raise InputError for another format version.
    """
    remaining = memoryview(path.read_bytes())
    contents = None
    while len(remaining) > _RECORD_PREFIX.size:
        length, checksum = _RECORD_PREFIX.unpack_from(remaining)
        body, remaining = (
            remaining[_RECORD_PREFIX.size :][:length],
            remaining[_RECORD_PREFIX.size + length :],
        )
        if not body or len(body) < length or zlib.crc32(body) != checksum:
            break
        if contents:
            contents.add_record(deserialize(body, MaskRecord | FrameRecord))  # type: ignore[arg-type]
            continue
        contents = JournalContents(deserialize(body, JournalHeader))
        if contents.header.format != FORMAT:
            raise InputError(f"{path} is from another version of hitfinder; use that to recover it")
    return contents
