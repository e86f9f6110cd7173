"""The types that describe a detector, and the names of special channels and fields."""

from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta

__all__ = [
    "CELL_FIELD",
    "CORRECTED_CHANNEL",
    "EUXFEL_BAD_BITS",
    "EV_ANGSTROM",
    "GAIN_CHANNEL",
    "HIGH_GAIN_FIELD",
    "MASK_CHANNEL",
    "MISSING_MODULES_FIELD",
    "CommonMode",
    "Correction",
    "Metadata",
    "Panel",
    "Setup",
    "get_fill_value",
    "to_positive_float",
]

EV_ANGSTROM = 12398.419843  # photon energy times wavelength
MASK_CHANNEL = "mask"  # a per-frame mask; non-zero = bad
GAIN_CHANNEL = "gain"  # each pixel's gain stage, where a raw value does not hold it
CORRECTED_CHANNEL = "corrected"  # float32 keV, stored beside a raw frame for the indexer
MISSING_MODULES_FIELD = "missing_modules"  # the number of absent or incomplete modules in a frame
CELL_FIELD = "cell_id"  # the memory cell, which selects a raw frame's calibration constants
HIGH_GAIN_FIELD = "high_gain"  # odd if a JUNGFRAU's first gain stage is HG0
EUXFEL_BAD_BITS = 0xFFFFFFFF ^ 1 << 22  # bit 22 only marks the large pixels at chip edges


def to_positive_float(value: object) -> float | None:
    """Return `value` as a float if it is a number between 1e-30 and 1e30, or else None.

    Facilities write zero or garbage for metadata that they do not know.
    """
    if isinstance(value, int | float | np.integer | np.floating) and 1e-30 < value < 1e30:
        return float(value)
    return None


def get_fill_value(dtype: np.dtype) -> float:
    """Return the value that marks a missing pixel in an image of `dtype`.

    It is NaN for floats, 0 for booleans and the minimum for signed integers. For unsigned integers
    it is the maximum less one, because the maximum marks an overload.
    """
    if dtype.kind in "fb":
        return np.nan if dtype.kind == "f" else 0
    return np.iinfo(dtype).max - 1 if dtype.kind == "u" else np.iinfo(dtype).min


@dataclass(frozen=True, slots=True, eq=False)
class Metadata:
    """Detector properties read from a file or a start message. Unknown values are None."""

    detector: str | None = None
    mask: np.ndarray | None = None  # bool, True = bad
    gain: float | None = None  # frame units per photon
    offset: float | None = None
    saturation: float | None = None  # highest valid value
    beam_px: tuple[float, float] | None = None  # fs, ss, from the corner of the first pixel
    pixel_m: float | None = None
    distance_m: float | None = None
    wavelength_a: float | None = None
    shift_m: tuple[float, float] | None = None  # x, y shift of the whole detector
    modules: tuple[int, ...] = ()  # lengths of the axes that the reader stacked along rows
    kev_per_unit: float | None = None  # set if pixel values are deposited energy
    raw: bool | None = None  # whether frames are uncorrected
    frame_masks: bool = False  # whether frames may have a MASK_CHANNEL or fill-value pixels
    notes: tuple[str, ...] = ()  # messages for the user about how the input was read
    unjudgeable: str = ""  # if not empty, why frames can be stored but not classified
    damage: str = ""  # if not empty, the error in a start message that was only partly parsed


@dataclass(frozen=True, slots=True)
class Panel:
    """A planar rectangle of the frame. Lab vectors are (x, y), in pixels from the beam."""

    name: str
    rows: tuple[int, int]  # start, stop
    columns: tuple[int, int]
    corner: tuple[float, float]  # outer corner of the first pixel
    fs: tuple[float, float] = (1.0, 0.0)  # the lab vector from one column to the next
    ss: tuple[float, float] = (0.0, 1.0)  # the lab vector from one row to the next


@dataclass(frozen=True, slots=True)
class CommonMode:
    """Parameters of the common-mode correction, which subtracts one offset per block of pixels."""

    block: tuple[Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1)]]  # rows, columns
    limit_adu: float  # pixels further than this from their pedestal are excluded as signal


@dataclass(frozen=True, slots=True)
class Correction:
    """The parameters for converting raw frames to keV.

    It holds only the paths of the calibration constants, which are large. Each worker reads the
    files.
    """

    scheme: str  # how a raw value encodes its gain stage: a key of GAIN_SCHEMES
    dark: Path
    gain_map: Path | None
    gains: tuple[float, ...]  # nominal ADU per keV for each stage; used if `gain_map` is None
    common_mode: CommonMode | None
    digest: str  # SHA-256 of the contents of `dark` and `gain_map`
    in_kev: bool = True  # False: only the pedestal is known, so the unit stays ADU


@dataclass(frozen=True, slots=True, eq=False)
class Setup:
    """The fixed detector properties for frames of one shape and dtype.

    `describe_detector` merges them from the settings, geometry, input metadata and profile.
    """

    shape: tuple[int, int]
    dtype: np.dtype  # of the images that are classified: float32 if raw frames are corrected
    panels: tuple[Panel, ...] = ()  # empty: the frame is one panel. Pixels on no panel are bad.
    beam_known: bool = False  # whether the panels' lab origin is the beam
    mask: np.ndarray | None = None  # bool, True = bad
    valid_range: tuple[float, float] = (-inf, inf)  # inclusive; other values are flags
    flag_values: tuple[float, ...] = ()
    gain: float | None = None  # frame units per photon
    offset: float | None = None
    saturation: float | None = None
    pixel_m: float | None = None
    distance_m: float | None = None
    wavelength_a: float | None = None
    unjudgeable: str = ""  # if not empty, why no frame can be classified, e.g. raw without a dark
    detector: str = ""  # the profile's title, or else the detector name in the input
    correction: Correction | None = None
    is_corrected: bool = False  # the input or the user states that frames are not raw
