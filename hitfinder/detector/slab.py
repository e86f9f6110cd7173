"""Maps a geometry's panels onto the slab: the 2D frame with all modules stacked along rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from math import ceil, floor, prod

import numpy as np

from hitfinder.detector.geometry import BadRegion, Geometry, GeometryPanel, MaskRule
from hitfinder.errors import InputError
from hitfinder.frame import MAX_PIXELS

__all__ = ["Slab", "compute_slab_shape", "format_shape"]

Shape = tuple[int, int]


def format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _get_plane_indices(geometry: Geometry) -> list[tuple[int, ...]]:
    """Return the indices of each panel of `geometry` along the stacked axes.

    If the panels are in several datasets, the first index is that of the dataset.
    """
    paths = geometry.dataset_paths
    if len(paths) < 2:
        return [panel.fixed_indices for panel in geometry.panels]
    return [
        (paths.index(panel.data or paths[0]), *panel.fixed_indices) for panel in geometry.panels
    ]


def _compute_extent(geometry: Geometry) -> tuple[tuple[int, ...], int, int]:
    """Return the lengths of the stacked axes of `geometry`, and the rows and columns of a plane."""
    grid = tuple(max(axis) + 1 for axis in zip(*_get_plane_indices(geometry), strict=True))
    rows = max(panel.rows[1] for panel in geometry.panels)
    return grid, rows, max(panel.columns[1] for panel in geometry.panels)


def compute_slab_shape(geometry: Geometry) -> Shape:
    """Return the shape of the smallest slab that holds every panel of `geometry`.

    Raises InputError if it exceeds MAX_PIXELS.
    """
    grid, rows, columns = _compute_extent(geometry)
    if prod(grid) * rows * columns > MAX_PIXELS:
        raise InputError(
            f"{geometry.path} describes {format_shape((*grid, rows, columns))} pixels, more than "
            f"the limit of {MAX_PIXELS}; correct its ranges"
        )
    return prod(grid) * rows, columns


class Slab:
    """The panels of `geometry`, positioned on 2D frames of `shape`.

    `modules` has the lengths of the axes that the reader stacked along rows. The attribute `panels`
    has the geometry's panels with their rows on the slab. The constructor raises InputError if they
    exceed the frame or span under two thirds of it.
    """

    def __init__(self, geometry: Geometry, shape: Shape, modules: tuple[int, ...] = ()) -> None:
        grid, rows, columns = _compute_extent(geometry)
        if grid and len(modules) == len(grid):
            stacked_lengths = modules
        elif len(grid) == 1 and shape[0] % rows == 0:
            stacked_lengths = (shape[0] // rows,)
        else:
            stacked_lengths = grid
        height, remainder = divmod(shape[0], prod(stacked_lengths))
        fits = not remainder and rows <= height and columns <= shape[1]
        fits = fits and all(
            required <= available for required, available in zip(grid, stacked_lengths, strict=True)
        )
        # Reject a smaller detector's geometry, which would silently mask the rest of the frame.
        # An axis on which all panels have one index selects a plane, and holds no modules.
        axes = zip(
            zip(*_get_plane_indices(geometry), strict=True), grid, stacked_lengths, strict=True
        )
        coverage = prod(
            required / available for indices, required, available in axes if len(set(indices)) > 1
        )
        if not fits or 3 * coverage * rows * columns < 2 * height * shape[1]:
            frame_shape = (*modules, shape[0] // prod(modules), shape[1])
            raise InputError(
                f"{geometry.path} describes {format_shape((*grid, rows, columns))} pixels but the "
                f"frames have {format_shape(frame_shape)}; give the geometry of this detector, "
                "with no_index = 1 for panels that are not to be used"
            )
        self.geometry, self.shape = geometry, shape
        self._row_offsets = [
            int(np.ravel_multi_index(plane, stacked_lengths)) * height if plane else 0
            for plane in _get_plane_indices(geometry)
        ]
        self.panels = [
            replace(panel, rows=(panel.rows[0] + row_offset, panel.rows[1] + row_offset))
            for panel, row_offset in zip(geometry.panels, self._row_offsets, strict=True)
        ]

    def build_region_mask(self) -> np.ndarray:
        """Return a slab mask that is True in bad regions, masked edges and `no_index` panels."""
        bad_pixels = np.zeros(self.shape, bool)
        for geometry_panel, slab_panel in zip(self.geometry.panels, self.panels, strict=True):
            panel_mask = bad_pixels[_get_panel_slices(slab_panel)]
            if edge := geometry_panel.edge_pixels:
                panel_mask[:edge] = panel_mask[-edge:] = panel_mask[:, :edge] = panel_mask[
                    :, -edge:
                ] = True
            if geometry_panel.no_index:
                panel_mask[:] = True
            regions = [
                region
                for region in self.geometry.bad_regions
                if region.applies_to_panel(geometry_panel)
            ]
            _mark_bad_regions(panel_mask, geometry_panel, regions)
        return bad_pixels

    def apply_mask_rules(
        self, get_rule_values: Callable[[MaskRule], np.ndarray | None]
    ) -> np.ndarray:
        """Return a slab mask that is True where one of the geometry's mask rules rejects a pixel.

        `get_rule_values` returns a rule's mask values in the slab's shape, or None to skip that
        rule.
        """
        bad_pixels = np.zeros(self.shape, bool)
        for rule, area in self._rule_areas.items():
            if (values := get_rule_values(rule)) is not None:
                bad_pixels |= rule.find_bad_pixels(values) & area
        return bad_pixels

    @cached_property
    def _rule_areas(self) -> dict[MaskRule, np.ndarray]:
        """For each mask rule, a slab mask that is True on the panels that use it."""
        areas = {rule: np.zeros(self.shape, bool) for rule in self.geometry.mask_rules}
        for panel in self.panels:
            for rule in panel.masks:
                areas[rule][_get_panel_slices(panel)] = True
        return areas


def _get_panel_slices(panel: GeometryPanel) -> tuple[slice, slice]:
    return slice(*panel.rows), slice(*panel.columns)


def _mark_bad_regions(
    panel_mask: np.ndarray, panel: GeometryPanel, regions: list[BadRegion]
) -> None:
    """Set `panel_mask`, which has the shape of `panel`, to True within each of `regions`."""

    def to_slice(bounds: tuple[float, float], start: int) -> slice:
        return slice(max(ceil(bounds[0]) - start, 0), max(floor(bounds[1]) + 1 - start, 0))

    for region in regions:
        if not region.is_lab_frame:
            panel_mask[
                to_slice(region.ss_or_y_range, panel.rows[0]),
                to_slice(region.fs_or_x_range, panel.columns[0]),
            ] = 1
    if lab_regions := [region for region in regions if region.is_lab_frame]:
        x, y = panel.compute_pixel_positions()
        for region in lab_regions:
            (left, right), (low, high) = region.fs_or_x_range, region.ss_or_y_range
            panel_mask |= (x >= left) & (x <= right) & (y >= low) & (y <= high)
