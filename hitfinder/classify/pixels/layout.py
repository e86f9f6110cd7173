"""Tables that depend only on a frame's panels and mask."""

from itertools import pairwise

import numpy as np

from hitfinder.classify.guard.seeds import index_tile_grid
from hitfinder.classify.pixels.parameters import COLUMN, HALO, PANEL, ROW, TILE, WINDOW
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Panel
from hitfinder.jit import jit_kernel

__all__ = ["TileLayout"]

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class TileLayout:
    """The tiling, mask tables and coordinate transforms for the frames of one `context`."""

    def __init__(self, context: Context) -> None:
        self.setup = setup = context.setup
        rows, columns = setup.shape
        edges = context.calibration.module_edges if context.calibration else ((), ())
        panels = setup.panels or [
            Panel("", row_span, column_span, (column_span[0], row_span[0]))
            for row_span in pairwise((0, *edges[0], rows))
            for column_span in pairwise((0, *edges[1], columns))
        ]
        self.valid_mask = np.logical_not(context.build_mask()).view(np.uint8)
        self.bounds = np.array([(*panel.rows, *panel.columns) for panel in panels], np.int32)
        # lab = origin + (ss, fs) @ steps, for array indices
        self.steps = np.array([(panel.ss, panel.fs) for panel in panels], float)
        first_centres = 0.5 - self.bounds[:, ::2]
        self.origins = np.array([panel.corner for panel in panels], float)
        self.origins += np.einsum("pi,pij->pj", first_centres, self.steps)
        self._inverse_steps = np.linalg.pinv(self.steps)

        tiles = np.concatenate([_tile_panel(panel, index) for index, panel in enumerate(panels)])
        bits = _pack_valid_bits(self.valid_mask, self.bounds, tiles)
        core_counts = np.bitwise_count(bits[:, HALO:-HALO] & (2**TILE - 1 << HALO)).sum(1)
        self.valid_pixel_count = int(core_counts.sum())
        self.panel_pixel_count = int(np.diff(self.bounds)[:, ::2].prod(1).sum())
        learned_bad_pixels = context.calibration.bad_pixels if context.calibration else ()
        self.user_valid_pixel_count = self.valid_pixel_count + len(
            learned_bad_pixels
        )  # not masked by the user
        core_counts[0] += not core_counts.any()  # kernels require at least one tile
        self.tiles, self.valid_bits = tiles[core_counts > 0], bits[core_counts > 0]
        valid_counts = np.bitwise_count(self.valid_bits).sum(1)
        self.is_unmasked = valid_counts == WINDOW**2  # kernels skip the mask of these tiles
        self.tables = self.tiles, self.valid_bits, self.is_unmasked
        self.grid = index_tile_grid(self.tiles, self.bounds)
        mostly_valid = np.flatnonzero(valid_counts >= 0.8 * WINDOW**2)
        self._sampleable_tiles = mostly_valid if len(mostly_valid) else np.arange(len(self.tiles))
        self._samples: dict[int, np.ndarray] = {}

    def sample_tiles(self, count: int) -> np.ndarray:
        """Return the indices of up to `count` mostly unmasked tiles.

        They are spread evenly but aperiodically, so they cannot alias with chips or modules.
        """
        if count not in self._samples:
            fractions = (np.arange(count) + np.arange(count) ** 2 * _GOLDEN_RATIO % 1) / count
            indices = np.unique((fractions * len(self._sampleable_tiles)).astype(int))[
                : len(self._sampleable_tiles)
            ]
            self._samples[count] = self._sampleable_tiles[indices]
        return self._samples[count]

    def to_lab_coordinates(self, ss: np.ndarray, fs: np.ndarray, panel: np.ndarray) -> np.ndarray:
        """Return the lab (x, y), in pixels, of each array position (`ss`, `fs`) on its `panel`."""
        steps = self.steps[panel]
        return self.origins[panel] + ss[:, None] * steps[:, 0] + fs[:, None] * steps[:, 1]

    def to_panel_coordinates(self, point: tuple[float, float]) -> np.ndarray:
        """Return the lab `point` as one (ss, fs) row per panel, extrapolating beyond the edges."""
        return np.einsum("pj,pji->pi", point - self.origins, self._inverse_steps).astype("f4")


def _tile_panel(panel: Panel, panel_index: int) -> np.ndarray:
    """Return a (first row, first column, `panel_index`) row for each window that tiles `panel`."""
    rows, columns = (np.arange(*span, TILE) - HALO for span in (panel.rows, panel.columns))
    grid = np.broadcast_arrays(rows[:, None], columns, np.array(panel_index))
    return np.stack(grid, axis=-1, dtype=np.int32).reshape(-1, 3)


@jit_kernel
def _pack_valid_bits(valid_mask: np.ndarray, bounds: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Return a 16-bit word per window row of `tiles`, with bits set at valid, on-panel pixels."""
    bits = np.zeros((len(tiles), WINDOW), np.uint16)
    for n in range(len(tiles)):
        top, left, panel = tiles[n, ROW], tiles[n, COLUMN], tiles[n, PANEL]
        for row in range(max(top, bounds[panel, 0]), min(top + WINDOW, bounds[panel, 1])):
            word = 0
            for column in range(max(left, bounds[panel, 2]), min(left + WINDOW, bounds[panel, 3])):
                word |= np.int64(valid_mask[np.uint64(row), np.uint64(column)]) << (column - left)
            bits[n, row - top] = word
    return bits
