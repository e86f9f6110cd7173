"""The lines of the lattice log, from which the indexing views are computed."""

import msgspec
import numpy as np
from msgspec import Struct

from hitfinder.frame import Verdict
from hitfinder.indexing.context import IndexingContext
from hitfinder.indexing.records import Lattice

__all__ = ["LATTICE_LOG", "ContextRecord", "SearchRecord", "format_record", "parse_record"]

LATTICE_LOG = ".hitfinder/lattices.jsonl"  # within the output directory


class ContextRecord(Struct, tag="context-1"):
    """The cell and the detector of the frames that follow. The tags hold the format's version."""

    context: IndexingContext


class SearchRecord(Struct, tag="search-1"):
    """A hit or a maybe that was searched for lattices."""

    verdict: Verdict
    received: float  # Unix time
    fields: dict[str, int | float | str | None]  # JSON stores NaN as null
    lattices: tuple[Lattice, ...]


_ENCODER = msgspec.json.Encoder(enc_hook=lambda array: array.tolist())
_DECODER = msgspec.json.Decoder(
    ContextRecord | SearchRecord, dec_hook=lambda _, rows: np.array(rows, float)
)


def format_record(record: ContextRecord | SearchRecord) -> str:
    return _ENCODER.encode(record).decode() + "\n"


def parse_record(line: bytes) -> ContextRecord | SearchRecord:
    """Raises msgspec.DecodeError if `line` is damaged or of another version."""
    return _DECODER.decode(line)
