"""Display positions of a frame's pixels, and the grid of cells to which images are downsampled."""

from math import ceil, nan, sqrt
from typing import Self

import numpy as np
from msgspec import Struct, field

from hitfinder.detector.context import Context, NoiseModel
from hitfinder.detector.setup import Panel, Setup

__all__ = ["DisplayGeometry", "Grid", "Window"]

Window = tuple[float, float, float, float]  # left, top, right, bottom

_OVERVIEW_CELLS = 400_000


class DisplayGeometry(Struct, frozen=True, eq=False):
    """The parameters for drawing one context's frames.

    A position is (x, y) in pixels, with x to the right of the beam and y below it.
    """

    shape: tuple[int, int]
    bounds: np.ndarray  # per panel: start row, end row, start column, end column
    corners: np.ndarray  # per panel: the position of its first corner
    steps: np.ndarray  # per panel: the (x, y) vectors of one pixel along ss and along fs
    is_centred: bool = field(name="centred")  # if False, the origin is the frame's centre
    distance_px: float
    wavelength_a: float
    valid_range: tuple[float, float]
    flag_values: tuple[float, ...]
    response: NoiseModel
    saturation: float
    masked_count: int = field(name="masked")  # pixels

    @classmethod
    def from_context(cls, context: Context, masked_count: int) -> Self:
        """Return the geometry of `context`, whose mask excludes `masked_count` pixels."""
        setup, calibration = context.setup, context.calibration
        rows, columns = setup.shape
        panels = setup.panels or (Panel("all", (0, rows), (0, columns), (0.0, 0.0)),)
        learned_beam_px = calibration.beam_px if calibration else None
        corners = np.array([panel.corner for panel in panels], float)
        steps = np.array([(panel.ss, panel.fs) for panel in panels], float)
        corners -= learned_beam_px or ((0, 0) if setup.panels else (columns / 2, rows / 2))
        # An image without a geometry is drawn with row 0 at the top. A geometry's y points up.
        if steps.tolist() != [[[0, 1], [1, 0]]]:
            corners[:, 1] *= -1
            steps[:, :, 1] *= -1
        declared_noise_model = NoiseModel(setup.gain or 1.0, setup.offset or 0.0)
        return cls(
            setup.shape,
            np.array([(*panel.rows, *panel.columns) for panel in panels], np.int64),
            corners,
            steps,
            is_centred=bool(learned_beam_px or setup.beam_known),
            distance_px=(setup.distance_m or nan) / (setup.pixel_m or nan),
            wavelength_a=setup.wavelength_a or nan,
            valid_range=_get_valid_range(setup),
            flag_values=setup.flag_values,
            response=(calibration and calibration.response) or declared_noise_model,
            saturation=setup.saturation or nan,
            masked_count=masked_count,
        )

    def find_panels(self, ss: np.ndarray, fs: np.ndarray) -> np.ndarray:
        """Return the index of the panel that contains each array coordinate (`ss`, `fs`)."""
        row_edges, column_edges = np.unique(self.bounds[:, :2]), np.unique(self.bounds[:, 2:])
        table = np.zeros((len(row_edges) + 1, len(column_edges) + 1), np.intp)
        rows = np.searchsorted(row_edges, self.bounds[:, :2], "right").tolist()
        columns = np.searchsorted(column_edges, self.bounds[:, 2:], "right").tolist()
        for panel, (row_range, column_range) in enumerate(zip(rows, columns, strict=True)):
            table[slice(*row_range), slice(*column_range)] = panel
        return table[
            np.searchsorted(row_edges, ss + 0.5, "right"),
            np.searchsorted(column_edges, fs + 0.5, "right"),
        ]

    def compute_positions(
        self, ss: np.ndarray, fs: np.ndarray, panels: np.ndarray | int
    ) -> np.ndarray:
        """Return rows of (x, y) for the array coordinates (`ss`, `fs`) on the given `panels`."""
        panel_ss, panel_fs = ss + 0.5 - self.bounds[panels, 0], fs + 0.5 - self.bounds[panels, 2]
        steps = self.steps[panels]
        offsets = panel_ss[..., None] * steps[..., 0, :] + panel_fs[..., None] * steps[..., 1, :]
        return self.corners[panels] + offsets

    @property
    def max_radius_px(self) -> float:
        """The distance from the beam to the farthest panel corner."""
        panels = np.arange(len(self.bounds))[:, None]
        ss, fs = self.bounds[:, [0, 0, 1, 1]] - 0.5, self.bounds[:, [2, 3, 2, 3]] - 0.5
        return float(np.linalg.norm(self.compute_positions(ss, fs, panels), axis=-1).max())

    @property
    def optics(self) -> tuple[float, float] | None:
        """(distance_px, wavelength_a), or None if either of them or the beam centre is unknown."""
        is_known = self.is_centred and self.distance_px * self.wavelength_a > 0
        return (self.distance_px, self.wavelength_a) if is_known else None


def _get_valid_range(setup: Setup) -> tuple[float, float]:
    """Return the valid pixel range of `setup`, less the flag values at an integer type's limits.

    The margin at each limit is large enough to survive rounding to float32.
    """
    low, high = -1e30, 1e30
    if setup.dtype.kind in "iu":
        limits = np.iinfo(setup.dtype)
        low, high = limits.min * (1 - 1e-6) + 0.5 * bool(limits.min), limits.max * (1 - 1e-6) - 1.5
    return max(setup.valid_range[0], low), min(setup.valid_range[1], high)


class Grid:
    """At most about `max_cells` square cells that cover the panels, or their part in `window`.

    Cells are numbered panel by panel. No cell spans two panels, because panels that are adjacent in
    the array can be far apart on the detector.
    """

    def __init__(
        self,
        geometry: DisplayGeometry,
        window: Window | None = None,
        max_cells: int = _OVERVIEW_CELLS,
    ):
        self.geometry = geometry
        bounds = geometry.bounds if window is None else _crop_panel_bounds(geometry, window)
        panel_shapes = np.diff(bounds)[:, ::2]
        self.panels = np.flatnonzero(panel_shapes.all(1))
        self.bounds, panel_shapes = bounds[self.panels], panel_shapes[self.panels]
        self.step = max(
            ceil(sqrt(panel_shapes.prod(1).sum() / max_cells)), 1
        )  # cell size in pixels
        self.shapes = -(-panel_shapes // self.step)
        self.panel_offsets = np.concatenate([[0], np.cumsum(self.shapes.prod(1))])
        self.size = int(self.panel_offsets[-1])

    def find_cells(self, ss: np.ndarray, fs: np.ndarray, panels: np.ndarray) -> np.ndarray:
        """Return the cell index of each (`ss`, `fs`) on `panels`. The grid must have no window."""
        panel_coordinates = np.stack([ss, fs], 1) + 0.5 - self.bounds[panels, ::2]
        shapes = self.shapes[panels]
        row, column = np.clip(panel_coordinates // self.step, 0, shapes - 1).astype(np.int32).T
        return (self.panel_offsets[panels] + row * shapes[:, 1] + column).astype(np.int32)

    def split_by_panel(self, values: np.ndarray) -> list[np.ndarray]:
        """Return a 2D view of `values`, which has one element per cell, for each panel."""
        parts = np.split(values, self.panel_offsets[1:-1]) if self.size else []
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def compute_radii(self) -> np.ndarray:
        """Return the distance in pixels from the beam to the centre of each cell."""
        radii = np.empty(self.size, np.float32)
        for panel_radii, tile in zip(self.split_by_panel(radii), self.compute_tiles(), strict=True):
            ss, fs = np.ogrid[0.5 : len(panel_radii), 0.5 : panel_radii.shape[1]]
            ss, fs = ss.astype(np.float32), fs.astype(np.float32)
            _, _, fs_x, fs_y, ss_x, ss_y, x, y = tile
            panel_radii[:] = (x + ss * ss_x + fs * fs_x) ** 2 + (y + ss * ss_y + fs * fs_y) ** 2
        return np.sqrt(radii)

    def compute_tiles(self) -> list[list[float]]:
        """Return, per panel, its height and width in cells and its six-element canvas transform.

        The sizes are fractional, because the last row and column of cells may be narrower.
        """
        geometry, bounds = self.geometry, self.bounds
        corners = geometry.compute_positions(bounds[:, 0] - 0.5, bounds[:, 2] - 0.5, self.panels)
        steps = geometry.steps[self.panels] * self.step
        sizes = np.diff(bounds)[:, ::2] / self.step
        return np.hstack([sizes, steps[:, 1], steps[:, 0], corners]).tolist()


def _crop_panel_bounds(geometry: DisplayGeometry, window: Window) -> np.ndarray:
    """Return `geometry.bounds`, with each panel clipped to the pixels that `window` can show."""
    left, top, right, bottom = window
    window_corners = np.array([(left, top), (left, bottom), (right, top), (right, bottom)])
    panel_coordinates = (window_corners - geometry.corners[:, None]) @ np.linalg.pinv(
        geometry.steps
    )
    indices = panel_coordinates + geometry.bounds[:, None, ::2]
    spans = np.stack([np.floor(indices.min(1)), np.ceil(indices.max(1))], 2)
    limits = geometry.bounds.reshape(-1, 2, 2)
    return np.clip(spans, limits[:, :, :1], limits[:, :, 1:]).reshape(-1, 4).astype(np.int64)
