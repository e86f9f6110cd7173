"""Images accumulated at one detector position: virtual powder, mean images and peakogram."""

from math import log
from typing import Any, Self

import numpy as np
from msgspec import Struct, field

from hitfinder.frame import Verdict
from hitfinder.monitor.display_geometry import DisplayGeometry, Grid
from hitfinder.monitor.display_image import DisplayImage
from hitfinder.monitor.plot_update import PlotUpdate

__all__ = ["ImageAccumulator"]

_RADIUS_BINS = 96
_PROFILE_BINS = 200
_MIN_RING_CELLS = 24  # in a smaller ring, one bright pixel would dominate the radial profile
_DECADES = (-2, 10)  # log10 range of the peakogram's intensity axis
_BINS_PER_DECADE = 12
_GEOMETRY_TOLERANCE = 0.01  # relative change of distance or wavelength that blurs a powder


class _RunningMean(Struct):
    """The sums from which the per-cell mean of the sampled frames is computed."""

    frame_count: int = field(name="frames")
    sums: np.ndarray
    counts: np.ndarray  # per cell, because a pixel can be flagged in some frames only

    def add_sample(self, values: np.ndarray) -> "_RunningMean":
        """Return a new mean that includes the finite elements of `values`."""
        is_valid = np.isfinite(values)
        sums = self.sums + np.where(is_valid, values, np.float32(0))
        return _RunningMean(self.frame_count + 1, sums, self.counts + is_valid)

    def compute_mean(self) -> np.ndarray:
        """Return the mean of each cell, or NaN where it has no sample."""
        with np.errstate(invalid="ignore"):
            return self.sums / self.counts


class ImageAccumulator(Struct):
    """The virtual powder, mean images and peakogram of one detector position.

    Arrays are replaced, never modified in place, so another thread can render a shallow copy.
    """

    geometry: DisplayGeometry = field(name="plane")
    max_radius_px: float = field(name="reach_px")  # upper end of the peakogram's radius axis
    powder: np.ndarray  # peak count per grid cell
    peakogram: np.ndarray  # peak count by maximum pixel value (row) and radius (column)
    means: dict[Verdict, _RunningMean] = {}
    frame_count: int = field(default=0, name="frames")
    saturated_count: int = field(default=0, name="saturated")

    @classmethod
    def from_geometry(cls, geometry: DisplayGeometry) -> Self:
        """Return an empty accumulator for frames with `geometry`."""
        powder = np.zeros(Grid(geometry).size, np.float32)
        row_count = (_DECADES[1] - _DECADES[0]) * _BINS_PER_DECADE
        return cls(
            geometry, geometry.max_radius_px, powder, np.zeros((row_count, _RADIUS_BINS), np.int64)
        )

    def matches_geometry(self, geometry: DisplayGeometry) -> bool:
        """Return True if `geometry` has the same panels, distance and wavelength, within 1%."""
        current = self.geometry
        ratios = (
            geometry.distance_px / current.distance_px,
            geometry.wavelength_a / current.wavelength_a,
        )
        # An unknown distance or wavelength is NaN, which compares as unchanged.
        has_moved = any(abs(log(ratio)) > _GEOMETRY_TOLERANCE for ratio in ratios)
        return not has_moved and np.array_equal(current.bounds, geometry.bounds)

    def apply_update(self, update: PlotUpdate) -> None:
        """Add the spots and mean-image samples of `update`, and adopt its geometry."""
        self.geometry = update.geometry
        self.frame_count += len(update.frame_records)
        for sample in update.samples:
            zeros = np.zeros(1, np.float32)
            mean = self.means.get(sample.verdict) or _RunningMean(0, zeros, zeros)
            self.means = self.means | {sample.verdict: mean.add_sample(sample.means)}
        if not len(spots := update.spots):
            return
        self.saturated_count += int(spots["saturated"].sum())
        self.powder, peakogram = self.powder.copy(), self.peakogram.copy()
        np.add.at(self.powder, spots["cell"], np.float32(1))
        decades = np.log10(np.fmax(spots["maximum"], 1e-30)) - _DECADES[0]
        rows = np.clip(decades * _BINS_PER_DECADE, 0, len(peakogram) - 1).astype(np.intp)
        columns = np.fmin(spots["radius_px"] / self.max_radius_px * _RADIUS_BINS, _RADIUS_BINS - 1)
        np.add.at(peakogram.reshape(-1), rows * _RADIUS_BINS + columns.astype(np.intp), 1)
        self.peakogram = peakogram

    def build_image(self, name: str) -> dict[str, Any] | None:
        """Return the image `name` ("powder", "hit" or "miss") and its peak or frame count.

        The result is None if no frame with that verdict has been sampled.
        """
        if name == "powder":
            count, values = int(self.peakogram.sum()), self.powder
        elif mean := self.means.get(Verdict(name)):
            count, values = mean.frame_count, mean.compute_mean()
        else:
            return None
        return {"count": count, "image": DisplayImage.from_values(values, Grid(self.geometry))}

    def build_plot_data(self) -> dict[str, Any]:
        """Return the peakogram and the radial profiles in the form that page/plots.js draws."""
        nonempty_rows = np.flatnonzero(self.peakogram.any(1))
        start_row, end_row = (
            (int(nonempty_rows[0]), int(nonempty_rows[-1]) + 1) if len(nonempty_rows) else (0, 0)
        )
        return {
            "frames": self.frame_count,
            "optics": self.geometry.optics,
            "peakogram": {
                "reach_px": self.max_radius_px,
                "decades": [_DECADES[0] + row / _BINS_PER_DECADE for row in (start_row, end_row)],
                "counts": self.peakogram[start_row:end_row].tolist(),
                "saturation": self.geometry.saturation,
                "saturated": self.saturated_count,
            },
            "profile": self._compute_radial_profiles(),
        }

    def _compute_radial_profiles(self) -> dict[str, list[float]]:
        """Return the ring radii ("radius_px") and each verdict's mean pixel value per ring."""
        grid = Grid(self.geometry)
        ring_width_px = max(self.geometry.max_radius_px / _PROFILE_BINS, grid.step)
        ring_indices = (grid.compute_radii() / ring_width_px).astype(np.intp)
        profiles = {"radius_px": (np.arange(ring_indices.max() + 1) + 0.5) * ring_width_px}
        for verdict, mean in self.means.items():
            counts = np.bincount(ring_indices, mean.counts)
            counts[counts < _MIN_RING_CELLS * mean.frame_count] = np.nan
            profiles[verdict] = np.bincount(ring_indices, mean.sums) / counts
        return {str(name): values.tolist() for name, values in profiles.items()}
