"""Everything besides its pixels that a frame's verdict depends on."""

from dataclasses import dataclass, field

import numpy as np

from hitfinder.detector.setup import Setup
from hitfinder.veto import VetoStatus

__all__ = ["Calibration", "Context", "GuardBaseline", "NoiseModel"]

_MIN_HOT_PIXEL_FRAMES = 20


@dataclass(frozen=True, slots=True)
class NoiseModel:
    """The noise model: (value - offset) / gain has a variance equal to its mean.

    Read noise is part of the offset, so it lies below the pedestal on an integrating detector.
    """

    gain: float = 1.0
    offset: float = 0.0
    read_noise: float = 0.0  # in frame units, where dark frames show it apart from the photons


@dataclass(frozen=True, slots=True, eq=False)
class GuardBaseline:
    """What is ordinary for a run's blanks."""

    # The lowest counts that keep a frame: of spots; of those and sharp features; of those and
    # single pixels; of single pixels alone
    limits: tuple[int, int, int, int]
    recurrent: np.ndarray  # rows of ss, fs and radius, within which features are not counted


@dataclass(frozen=True, slots=True, eq=False)
class Calibration:
    """What was learned from the frames themselves."""

    frames: int  # how many it rests on
    response: NoiseModel | None = None  # None: each frame is measured alone
    beam_px: tuple[float, float] | None = None  # where the beam is, in the panels' lab frame
    bad_pixels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # flat indices
    unjudgeable: str = ""
    # Why each of `bad_pixels` is masked, as a `BadPixelCause`; empty where that is not known
    bad_pixel_causes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    guard_baseline: GuardBaseline | None = None  # None: the guard's fixed limits apply
    # A distance in pixels and a wavelength in Å that give the radii of the ice rings that were seen
    ice_geometry: tuple[float, float] | None = None
    module_edges: tuple[tuple[int, ...], tuple[int, ...]] = (
        (),
        (),
    )  # rows, columns; without panels
    warning: str = ""  # how the frames contradict the setup
    # The background's centre of symmetry, if it is near a given centre; no verdict depends on it
    background_beam_px: tuple[float, float] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Context:
    """Immutable. Classifiers cache tables for each instance, so reuse it across frames."""

    setup: Setup
    calibration: Calibration | None = None  # None: each frame is calibrated alone, more slowly
    version: int = 0
    veto: VetoStatus | None = None  # None: there is no self-test, as for a single frame

    @property
    def has_hot_pixel_map(self) -> bool:
        return self.calibration is not None and self.calibration.frames >= _MIN_HOT_PIXEL_FRAMES

    def build_mask(self) -> np.ndarray:
        """Return a new mask, True at given and learned bad pixels, and outside the panels."""
        setup = self.setup
        bad = np.full(setup.shape, bool(setup.panels))
        for panel in setup.panels:
            bad[slice(*panel.rows), slice(*panel.columns)] = False
        if setup.mask is not None:
            bad |= setup.mask
        if self.calibration:
            bad.reshape(-1)[self.calibration.bad_pixels] = True
        return bad
