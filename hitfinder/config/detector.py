"""Settings of the input and of the detector."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

__all__ = ["Axis", "DetectorSettings", "InputSettings"]

Axis = Literal["frame", "module", "plane", "ss", "fs"]
FieldName = Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}\Z")]


class InputSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[input]` table of the configuration: where the frames are and how they are laid out."""

    dataset: str | None = None  # the frames' path in an HDF5 file, or their key in a train
    protocol: str = "dectris-v2"
    socket: Literal["pull", "req", "sub"] | None = None  # None: the protocol's default
    bind: bool = False  # bind the socket instead of connecting it
    axes: tuple[Axis, ...] | None = None  # what each axis of the frames' array means
    shape: tuple[Annotated[int, Meta(ge=1)], ...] = ()  # frame shape, if messages lack it
    sources: tuple[str, ...] = ()  # European XFEL: the detector's sources, in module order
    channel: str | None = None  # the threshold channel to classify; None: the first
    fields: dict[FieldName, str] = {}  # per-frame values to keep: name = path or key


class DetectorSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[detector]` table of the configuration. It overrides the input's metadata."""

    name: str | None = None  # a profile in detectors/, or a profile file
    geometry: Path | None = None
    mask: Path | None = None
    mask_good: int | None = None  # the value of good pixels in `mask`; None: infer it
    gain: Annotated[float, Meta(gt=0)] | None = None  # frame units per photon
    offset: float | None = None
    saturation: float | None = None
    raw: bool | None = None  # whether frames are uncorrected; None: infer it
    dark: Path | None = None  # pedestals, from `hitfinder dark` or from PSI's tools
    gain_map: Path | None = None  # ADU per keV for each gain stage and pixel
    stage_gains: tuple[float, ...] = ()  # ADU per keV for each stage; overrides the profile's
