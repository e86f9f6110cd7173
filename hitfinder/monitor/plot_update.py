"""The messages that carry plot data from a worker to the supervisor."""

from enum import StrEnum
from math import isfinite

import numpy as np
from msgspec import Struct, field

from hitfinder.frame import Encoding, Verdict
from hitfinder.monitor.display_geometry import DisplayGeometry
from hitfinder.monitor.display_image import DisplayImage

__all__ = [
    "CLASSIFIED_VERDICTS",
    "FRAME_RECORD_DTYPE",
    "GALLERY_CATEGORY_SIZE",
    "MAX_GROUPS",
    "MAX_LABEL_LENGTH",
    "SPOT_DTYPE",
    "Caption",
    "GalleryCategory",
    "GalleryItem",
    "MeanImageSample",
    "PlotUpdate",
    "Preview",
    "format_group_label",
]

# A verdict's code is its index in this tuple.
CLASSIFIED_VERDICTS = (Verdict.HIT, Verdict.MAYBE, Verdict.MISS)
GALLERY_CATEGORY_SIZE = 3
MAX_GROUPS = 16
MAX_LABEL_LENGTH = 200  # labels are truncated at the start, because paths differ at the end

FRAME_RECORD_DTYPE = np.dtype(
    [
        ("index", "f8"),
        ("received", "f8"),
        ("verdict", "u1"),
        ("spots", "i4"),
        ("resolution_a", "f4"),
        ("pulse", "f8"),  # this and the next two are NaN if the frame lacks the field
        ("scan_x", "f8"),
        ("scan_y", "f8"),
    ]
)
SPOT_DTYPE = np.dtype([("cell", "i4"), ("radius_px", "f4"), ("maximum", "f4"), ("saturated", "?")])


def format_group_label(value: int | float | str) -> str:
    """Return the label of the group for a field's `value`, or "" if it names no group."""
    if isinstance(value, float):
        return f"{value:.12g}" if isfinite(value) else ""
    return str(value)[-MAX_LABEL_LENGTH:]


class GalleryCategory(StrEnum):
    """The sections of the report's gallery."""

    BEST = "best"  # the hits with the most spots
    WEAKEST = "weakest"  # the hits and maybes of lowest score
    NEAREST = "nearest"  # the misses of highest score


class Caption(Struct, frozen=True):
    """The identity, verdict and peaks of a displayed frame."""

    index: int
    series: str
    event: str
    verdict: Verdict
    score: float
    resolution_a: float
    received: float  # Unix time
    marks: list[tuple[float, float, bool]]  # per peak: x, y, and whether it is saturated
    predictions: list[tuple[float, float, int]] = []  # per reflection: x, y and its lattice


class GalleryItem(Struct, frozen=True):
    category: GalleryCategory = field(name="shelf")
    rank: float  # each category keeps its items of highest rank
    caption: Caption
    image: DisplayImage = field(name="picture")


class Preview(Struct, frozen=True):
    """A frame in the encoding that it arrived in. It is decoded only when a client requests it."""

    caption: Caption
    dtype: str
    encoding: Encoding
    data: bytes
    mask: bytes  # one bit per pixel, compressed as an LZ4 block


class MeanImageSample(Struct, frozen=True, eq=False):
    """One downsampled frame, to be added to the mean image of the hits or of the misses."""

    verdict: Verdict
    means: np.ndarray  # one element per cell of the display grid


class PlotUpdate(Struct, frozen=True, eq=False):
    """The plot data of the frames that a worker classified in one context since its last update."""

    geometry: DisplayGeometry
    frame_records: np.ndarray  # FRAME_RECORD_DTYPE
    series: list[str]  # one per frame record
    groups: list[str]  # one per frame record; "" if the frame has no group
    spots: np.ndarray  # SPOT_DTYPE: the peaks of the hits and maybes
    samples: list[MeanImageSample]
    previews: list[Preview]
    gallery_items: list[GalleryItem]
