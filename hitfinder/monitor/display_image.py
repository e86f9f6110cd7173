"""Images encoded for the browser: one byte per grid cell, and each panel's transform."""

import zlib
from typing import Self

import numpy as np
from msgspec import Struct, field

from hitfinder.monitor.display_geometry import Grid

__all__ = ["DisplayImage"]

_LEVEL_COUNT = 126
_MASKED_BIT = 128
_SAMPLE_SIZE = 8192
_MIN_DISPLAY_RANGE = 4


class DisplayImage(Struct, frozen=True):
    """An image quantised to one byte per cell, from which the browser can adjust the contrast.

    The low seven bits c of a code represent `black + unit * sinh((c - 1) * stride)`, or no value if
    c is 0. The steps grow with the value, so that one byte covers the background and bright spots.
    The top bit marks a cell that contains masked pixels.
    """

    tiles: list[list[float]]  # see Grid.compute_tiles
    step: int  # cell size in pixels
    optics: tuple[float, float] | None  # see DisplayGeometry.optics
    is_centred: bool = field(name="centred")
    codes: bytes  # zlib-compressed
    black: float
    white: float  # the default upper limit of the grey scale
    unit: float
    stride: float

    @classmethod
    def from_frame(cls, maxima: np.ndarray, grid: Grid, masked: np.ndarray, unit: float) -> Self:
        """Return the image of a frame's per-cell `maxima`; see `from_values`.

        `unit` is the value of one photon or one sigma. The grey scale spans at least four units, so
        that a single photon on a sparse frame does not look like a spot.
        """
        return cls.from_values(maxima, grid, masked, _MIN_DISPLAY_RANGE * unit)

    @classmethod
    def from_values(
        cls, values: np.ndarray, grid: Grid, masked: np.ndarray | None = None, min_range: float = 0
    ) -> Self:
        """Return the image of `values`, which has one element per cell of `grid`.

        Cells that are NaN, or True in `masked`, are marked as masked. The default grey scale spans
        at least `min_range`.
        """
        sample = values[:: len(values) // _SAMPLE_SIZE | 1]
        sample = np.sort(sample[np.isfinite(sample)])
        black = white = 0.0
        if len(sample):
            black, white = (
                float(sample[int(quantile * (len(sample) - 1))]) for quantile in (0.005, 0.97)
            )
        span = max(1.9 * (white - black), min_range) or 1.0
        unit = span / 4
        # Clip values above the range that the contrast slider can reach.
        max_value = min(max(float(np.fmax.reduce(values, initial=black)) - black, span), 200 * span)
        stride = float(np.arcsinh(max_value / unit)) / _LEVEL_COUNT
        # A lookup table is many times faster than arcsinh on every cell.
        roots = np.sqrt(np.clip((values - np.float32(black)) / np.float32(max_value), 0, 1))
        table_indices = np.fmax(roots * np.float32(4094) + np.float32(1.5), 0).astype(np.uint16)
        table = np.arcsinh(np.linspace(0, 1, 4095) ** 2 * max_value / unit) / stride + 1.5
        codes = np.concatenate([[_MASKED_BIT], table]).astype(np.uint8).take(table_indices)
        if masked is not None:
            codes |= masked.view(np.uint8) * np.uint8(_MASKED_BIT)
        compressor = zlib.compressobj(1, strategy=zlib.Z_HUFFMAN_ONLY)  # noise has no matches
        compressed = compressor.compress(codes.data) + compressor.flush()
        geometry = grid.geometry
        levels = black, black + span, unit, stride
        return cls(
            grid.compute_tiles(),
            grid.step,
            geometry.optics,
            geometry.is_centred,
            compressed,
            *levels,
        )
