"""The data model of a CrystFEL geometry file."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from hitfinder.detector.setup import EV_ANGSTROM

__all__ = ["BadRegion", "Dim", "Geometry", "GeometryPanel", "MaskRule", "Quantity", "Vector"]

Dim = str | int  # "%", "ss", "fs" or a fixed index
Vector = tuple[float, float, float]


@dataclass(frozen=True, slots=True)
class Quantity:
    """A constant, or the dataset path of a per-frame value, with its unit as a scale factor."""

    source: float | str
    scale: float = 1.0  # to metres, electronvolts or ångström

    @property
    def value(self) -> float | None:
        """The scaled constant, or None if `source` is a dataset path."""
        return None if isinstance(self.source, str) else self.source * self.scale


@dataclass(frozen=True, slots=True)
class MaskRule:
    """One `maskN_*` group of keys: the location of a mask and the meaning of its bits."""

    dataset: str | None
    file: Path | None  # None: the mask is in each data file
    good_bits: int
    bad_bits: int

    def find_bad_pixels(self, values: np.ndarray) -> np.ndarray:
        """Return True where the mask `values` lack one of `good_bits` or have one of `bad_bits`."""
        if values.dtype.kind != "u" or self.good_bits > np.iinfo(values.dtype).max:
            values = np.nan_to_num(values).astype(np.int64)
        if self.good_bits & self.bad_bits:
            return np.ones(values.shape, bool)
        tested_bits = (self.good_bits | self.bad_bits) & np.iinfo(values.dtype).max
        return (values & tested_bits) != self.good_bits


@dataclass(frozen=True, slots=True)
class GeometryPanel:
    """A panel as the geometry file defines it. `Panel` is its 2D form on the slab."""

    name: str
    rows: tuple[int, int]  # start, stop, within the panel's own plane of the data
    columns: tuple[int, int]
    corner: tuple[float, float]  # in this panel's pixels
    fs: Vector
    ss: Vector
    res: float | None = None  # pixels per metre
    coffset_m: float = 0.0
    data: str | None = None
    dims: tuple[Dim, ...] = ()
    adu_per_photon: float | None = None
    adu_per_ev: float | None = None
    max_adu: float | None = None
    flags: tuple[tuple[str, float], ...] = ()  # flag_lessthan, flag_morethan or flag_equal
    masks: tuple[MaskRule, ...] = ()
    edge_pixels: int = 0
    no_index: bool = False
    saturation_map: tuple[Path, str] | None = None

    @property
    def fixed_indices(self) -> tuple[int, ...]:
        """The integer entries of `dims`, which select the panel's 2D plane of the data."""
        return tuple(dim for dim in self.dims if isinstance(dim, int))

    def compute_pixel_positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (ss, fs) arrays of the lab x and y of each pixel's centre, in pixels."""
        ss_offsets = np.arange(self.rows[1] - self.rows[0])[:, None] + 0.5
        fs_offsets = np.arange(self.columns[1] - self.columns[0]) + 0.5
        x, y = (
            self.corner[axis] + fs_offsets * self.fs[axis] + ss_offsets * self.ss[axis]
            for axis in (0, 1)
        )
        return x, y


@dataclass(frozen=True, slots=True)
class BadRegion:
    """A bad rectangle: inclusive ranges of indices (fs, ss) or lab positions (x, y)."""

    is_lab_frame: bool
    fs_or_x_range: tuple[float, float]
    ss_or_y_range: tuple[float, float]
    panel: str | None = None
    fixed_indices: tuple[int, ...] = ()  # some files name a module by its index

    def applies_to_panel(self, panel: GeometryPanel) -> bool:
        """Return True unless the region is restricted to a panel or module other than `panel`."""
        return self.panel in (None, panel.name) and self.fixed_indices in ((), panel.fixed_indices)


@dataclass(frozen=True, slots=True)
class Geometry:
    """A parsed geometry file. `path` is None if it was derived from the input's metadata."""

    path: Path | None
    panels: tuple[GeometryPanel, ...]
    bad_regions: tuple[BadRegion, ...] = ()
    clen: Quantity | None = None
    photon_energy: Quantity | None = None
    wavelength: Quantity | None = None
    shift: tuple[Quantity | None, Quantity | None] = (None, None)
    passthrough_lines: tuple[tuple[str, str], ...] = ()  # (key, value), used only by the indexer
    notes: tuple[str, ...] = ()

    @property
    def dataset_paths(self) -> list[str]:
        return list(dict.fromkeys(panel.data for panel in self.panels if panel.data))

    @property
    def mask_rules(self) -> list[MaskRule]:
        return list(dict.fromkeys(rule for panel in self.panels for rule in panel.masks))

    @property
    def coffset_m(self) -> float:
        """The mean of the panels' offsets along the beam, in metres."""
        return fmean(panel.coffset_m for panel in self.panels)

    @property
    def distance_m(self) -> float | None:
        """The mean sample-to-panel distance in metres, or None if `clen` is absent or per-frame."""
        clen = self.clen.value if self.clen else None
        return None if clen is None else clen + self.coffset_m

    @property
    def wavelength_a(self) -> float | None:
        """The wavelength in Å from a constant photon energy or wavelength, or else None."""
        if self.photon_energy and self.photon_energy.value:
            return EV_ANGSTROM / self.photon_energy.value
        return self.wavelength.value if self.wavelength else None
