"""Downsampling of a frame's pixels to the cells of a grid, in one pass."""

from typing import NamedTuple

import numpy as np

from hitfinder.codec import decode
from hitfinder.frame import Image
from hitfinder.jit import jit_kernel
from hitfinder.monitor.display_geometry import Grid

__all__ = ["PooledImage", "compute_contrast", "pool_image"]

_KERNEL_TYPES = frozenset(map(np.dtype, ("u1", "u2", "u4", "i2", "i4", "f4")))
_NEIGHBOURHOOD_PX = 16
_MIN_PHOTONS = 0.25  # lower limit of the variance, in photons


class PooledImage(NamedTuple):
    """Per-cell statistics of a frame. Maximum and mean are NaN in a cell without valid pixels."""

    maxima: np.ndarray  # unlike the means, these keep a two-pixel spot visible
    means: np.ndarray
    masked: np.ndarray  # whether any of the cell's pixels is masked or flagged


def pool_image(image: Image, mask: np.ndarray, grid: Grid) -> PooledImage:
    """Return the maximum, mean and masked flag of `image` in each cell of `grid`.

    Flagged pixels and those True in `mask` are ignored.
    """
    geometry = grid.geometry
    pixels = decode(image)
    if geometry.flag_values:
        mask = mask | np.isin(pixels, geometry.flag_values)
    if pixels.dtype not in _KERNEL_TYPES:
        with np.errstate(over="ignore"):
            pixels = pixels.astype(np.float32)
    pixels.flags.writeable = False  # numba would compile again for writeable arrays
    pooled = PooledImage(*(np.empty(grid.size, dtype) for dtype in ("f4", "f4", "?")))
    low, high = np.array(geometry.valid_range, np.float32)
    _pool_pixels(pixels, mask.view(np.uint8), grid.bounds, grid.step, low, high, *pooled)
    return pooled


def compute_contrast(pooled: PooledImage, grid: Grid) -> np.ndarray:
    """Return each cell's maximum in `pooled`, in standard deviations above the local mean."""
    from scipy.ndimage import uniform_filter  # slow to import, and needed only for previews

    is_valid = np.isfinite(pooled.means)
    sums, weights = np.where(is_valid, pooled.means, 0), is_valid.astype(np.float32)
    for panel_cells in grid.split_by_panel(sums) + grid.split_by_panel(weights):
        panel_cells[:] = uniform_filter(panel_cells, max(_NEIGHBOURHOOD_PX // grid.step, 2) | 1)
    mean = sums / np.maximum(weights, 1e-6)
    noise_model = grid.geometry.response
    photons = np.maximum((mean - noise_model.offset) / noise_model.gain, _MIN_PHOTONS)
    return (pooled.maxima - mean) / (noise_model.gain * np.sqrt(photons))


@jit_kernel(error_model="numpy")
def _pool_pixels(
    pixels: np.ndarray,
    mask: np.ndarray,
    bounds: np.ndarray,
    step: int,
    low: float,
    high: float,
    maxima: np.ndarray,
    means: np.ndarray,
    masked: np.ndarray,
) -> None:
    """Fill `maxima`, `means` and `masked` for cells of `step` by `step` pixels within `bounds`.

    A pixel is valid if its `mask` is 0 and its value is from `low` to `high`.
    """
    zero, one, lowest = np.float32(0), np.float32(1), np.float32(-3e38)
    cell = 0
    for panel in range(len(bounds)):
        top, bottom = bounds[panel, 0], bounds[panel, 1]
        left, right = bounds[panel, 2], bounds[panel, 3]
        width = right - left
        column_maxima = np.empty(width, np.float32)
        sums, counts = np.empty_like(column_maxima), np.empty_like(column_maxima)
        for start_row in range(top, bottom, step):
            end_row = min(start_row + step, bottom)
            column_maxima[:], sums[:], counts[:] = lowest, zero, zero
            # Reduce over rows first, because that loop vectorises.
            for row in range(start_row, end_row):
                values, flags = pixels[row, left:right], mask[row, left:right]
                for column in range(width):
                    value = np.float32(values[column])
                    is_valid = (flags[column] == 0) & (value >= low) & (value <= high)
                    column_maxima[column] = max(
                        column_maxima[column], value if is_valid else lowest
                    )
                    sums[column] += value if is_valid else zero
                    counts[column] += one if is_valid else zero
            for start in range(0, width, step):
                end = min(start + step, width)
                maximum, total, count = lowest, zero, zero
                for column in range(np.uint64(start), np.uint64(end)):
                    maximum = max(maximum, column_maxima[column])
                    total += sums[column]
                    count += counts[column]
                maxima[cell] = maximum if count else np.nan
                means[cell] = total / count
                masked[cell] = count < (end - start) * (end_row - start_row)
                cell += 1
