"""The immutable inputs and results of indexing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from hitfinder.indexing.unit_cell import CellParameters, compute_cell_parameters

__all__ = [
    "MAX_LATTICES",
    "REFLECTION_DTYPE",
    "FrameCandidates",
    "FramePixels",
    "Lattice",
    "PixelLoader",
    "Refinement",
]

MAX_LATTICES = 5

REFLECTION_DTYPE = np.dtype(
    [("h", "i2"), ("k", "i2"), ("l", "i2"), ("fs", "f4"), ("ss", "f4"), ("resolution_a", "f4")]
)

Vector = tuple[float, float, float]


@dataclass(frozen=True, slots=True, eq=False)
class FrameCandidates:
    """One frame's candidate spots, and the fields that may give its energy, distance and shift."""

    candidates: np.ndarray  # CANDIDATE_DTYPE
    fields: Mapping[str, int | float | str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class FramePixels:
    """A decoded frame and its noise model: (value - offset) / gain has Poisson variance."""

    values: np.ndarray
    is_good: np.ndarray  # bool or uint8, of the same shape; non-zero at unmasked pixels
    valid_range: tuple[float, float]  # inclusive; other values are flags
    gain: float
    offset: float


PixelLoader = Callable[[], FramePixels]


@dataclass(frozen=True, slots=True)
class Lattice:
    """One indexed crystal."""

    basis: tuple[Vector, Vector, Vector]  # a*, b* and c* in 1/nm, in CrystFEL's laboratory frame
    shift_m: tuple[float, float]  # of the detector for this crystal, from the given geometry
    distance_offset_m: float  # likewise
    significance: float  # natural logarithm of the Bayes factor against chance
    spot_count: int  # candidates that it explains
    resolution_a: float  # that 95% of those candidates do not exceed
    excitation_width: float  # sigma of their distance from the Ewald sphere at low angles, in 1/Å

    @property
    def cell_parameters(self) -> CellParameters:
        """The refined a, b and c in ångström, then the angles in degrees."""
        return compute_cell_parameters(np.array(self.basis) / 10)


@dataclass(frozen=True, slots=True)
class Refinement:
    """What a sample of lattices says of the experiment. The default changes nothing."""

    shift_m: tuple[float, float] = (0.0, 0.0)  # added to every panel's x and y
    distance_offset_m: float = 0.0  # added to every panel's z
    cell_parameters: CellParameters | None = None  # the mean cell; None: the cell file's
    position_error_px: float = 0.4  # sigma of a strong spot about its prediction
    excitation_width: float = 3e-4  # as in `Lattice`
    lattice_count: int = 0  # lattices that it rests on
