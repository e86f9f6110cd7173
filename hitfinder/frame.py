"""What flows through the pipeline: frames in, judgements out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from math import nan, prod
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from hitfinder.indexing import Lattice

__all__ = [
    "CANDIDATE_DTYPE",
    "MAX_PEAKS",
    "MAX_PIXELS",
    "PEAK_DTYPE",
    "Candidates",
    "Encoding",
    "Frame",
    "Image",
    "Judgement",
    "Verdict",
]

MAX_PIXELS = 2**27  # twice an unbinned Rayonix MX340, the largest detector in use
MAX_PEAKS = 2048

# Positions are array indices: the centre of the first pixel is 0.0, as in CXI files.
PEAK_DTYPE = np.dtype(
    [
        ("fs", "f4"),
        ("ss", "f4"),
        ("intensity", "f4"),  # above the background, in the frame's units
        ("snr", "f4"),
        ("maximum", "f4"),  # the brightest pixel, in the frame's units
        ("pixels", "i4"),
        ("saturated", "?"),  # holds an overload, or a pixel above 80% of the detector's limit
    ]
)
# What indexing gets: the peaks, and the maxima below the peak list's threshold
CANDIDATE_DTYPE = np.dtype(
    [
        ("fs", "f4"),
        ("ss", "f4"),
        ("panel", "i4"),  # index into the setup's panels
        ("snr", "f4"),
        ("probability", "f4"),  # that it is a Bragg spot; above 0.5 for a peak
    ]
)


class Verdict(StrEnum):
    HIT = "hit"
    MAYBE = "maybe"
    MISS = "miss"
    UNCLASSIFIED = "unclassified"
    CORRUPT = "corrupt"


class Encoding(StrEnum):
    RAW = "raw"  # C order
    BSLZ4 = "bslz4"  # one chunk of HDF5 filter 32008, with its 12-byte header
    LZ4 = "lz4"  # one chunk of HDF5 filter 32004, with its 12-byte header
    LZ4_BLOCK = "lz4-block"  # one bare LZ4 block


@dataclass(frozen=True, slots=True)
class Image:
    """One channel's pixels as they arrived, still encoded. Modules are stacked along rows."""

    shape: tuple[int, int]
    dtype: np.dtype
    encoding: Encoding
    data: bytes | memoryview  # a memoryview is flat, of single bytes

    @classmethod
    def from_array(cls, pixels: np.ndarray) -> Self:
        """Wrap a 2D array, without a copy where it is contiguous."""
        rows, columns = pixels.shape
        flat = np.ascontiguousarray(pixels).reshape(-1).view(np.uint8)
        return cls((rows, columns), pixels.dtype, Encoding.RAW, flat.data)

    @property
    def decoded_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Frame:
    """One exposure, with the facility's ids."""

    series: str
    event: str
    channels: Mapping[str, Image]  # all are stored; the first is classified
    fields: Mapping[str, int | float | str] = field(default_factory=dict)  # per-frame metadata
    defect: str = ""  # why pixels may be absent; such a frame is never vetoed

    @property
    def image(self) -> Image:
        return next(iter(self.channels.values()))

    @property
    def encoded_bytes(self) -> int:
        return sum(len(image.data) for image in self.channels.values())


@dataclass(frozen=True, slots=True, eq=False)
class Candidates:
    """A frame's possible spots, and how its pixels were read to find them."""

    spots: np.ndarray  # CANDIDATE_DTYPE
    is_good: np.ndarray  # non-zero at unmasked pixels
    scale: tuple[float, float, float, float]  # the lowest and highest valid value, gain and offset


@dataclass(frozen=True, slots=True, eq=False)
class Judgement:
    """What a classifier says of one frame."""

    verdict: Verdict
    score: float = nan  # higher is more hit-like
    probabilities: tuple[float, float, float] = (nan, nan, nan)  # miss, maybe, hit
    peaks: np.ndarray = field(default_factory=lambda: np.empty(0, PEAK_DTYPE))  # best first
    resolution_a: float = nan
    reason: str = ""  # why a frame is unclassified or corrupt
    is_calibration_stale: bool = field(default=False, repr=False)  # the frame contradicts it
    lattices: tuple["Lattice", ...] = ()  # with a unit cell: up to five, the most spots first
    # Set by the classifier for the pipeline, which removes it. It returns None for a plain blank.
    list_candidates: Callable[[], Candidates | None] | None = field(default=None, repr=False)

    @property
    def spots(self) -> int:
        return len(self.peaks)
