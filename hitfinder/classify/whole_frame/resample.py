"""Resampling of a frame of any size to a square image, with NaN where no pixel is valid."""

from functools import lru_cache

import numpy as np

from hitfinder.classify.pixels.parameters import f32
from hitfinder.jit import jit_kernel

__all__ = ["pool_maximum", "resize_bilinear"]

_FASTMATH_FLAGS = {"contract", "reassoc", "arcp", "nsz"}  # but NaN must still compare false
_MAX_VALUE = 1e15  # its square fits a float32


def resize_bilinear(
    pixels: np.ndarray, valid_mask: np.ndarray, low: float, high: float, side: int, crop: int
) -> np.ndarray:
    """Return the central `crop` pixels of `pixels` resized bilinearly to `side` x `side`.

    A pixel is valid where `valid_mask` is set and its value is from `low` to `high`. Negative
    values are clipped to zero.
    """
    row_taps, column_taps = (_compute_taps(length, side, crop) for length in pixels.shape)
    return _apply_taps(pixels, valid_mask, f32(low), f32(high), *row_taps, *column_taps)


@lru_cache(8)
def _compute_taps(length: int, side: int, crop: int) -> tuple[np.ndarray, np.ndarray]:
    """Return source indices and weights, as [tap, output], to resize one axis of `length`.

    The axis is resized to `side` and cropped to `crop`. When downsampling, the triangular filter
    widens so that no pixel is skipped.
    """
    step = length / side
    radius = max(step, 1.0)
    centres = (np.arange(crop) + (side - crop) // 2 + 0.5) * step - 0.5
    sources = np.floor(centres - radius).astype(int) + 1 + np.arange(np.ceil(2 * radius))[:, None]
    weights = np.maximum(1 - abs(sources - centres) / radius, 0) * (sources >= 0)
    weights *= sources < length
    return np.clip(sources, 0, length - 1).astype(np.uint32), (weights / weights.sum(0)).astype(f32)


@jit_kernel(fastmath=_FASTMATH_FLAGS, error_model="numpy")
def _apply_taps(
    pixels: np.ndarray,
    valid_mask: np.ndarray,
    low: float,
    high: float,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
) -> np.ndarray:
    """Return `pixels` filtered with the taps of both axes, normalised over valid pixels."""
    out = np.empty((rows.shape[1], columns.shape[1]), np.float32)
    first, last = columns.min(), columns.max() + 1
    line, coverage = np.zeros(pixels.shape[1], np.float32), np.zeros(pixels.shape[1], np.float32)
    line_slice, coverage_slice = line[first:last], coverage[first:last]
    weight_sums = np.empty(out.shape[1], np.float32)
    for i in range(len(out)):
        line_slice[:] = coverage_slice[:] = 0
        for tap in range(len(rows)):
            values = pixels[rows[tap, i], first:last]
            mask_row = valid_mask[rows[tap, i], first:last]
            weight = row_weights[tap, i]
            for j in range(len(values)):
                value = f32(values[j])
                valid = (mask_row[j] != 0) & (low <= value) & (value <= high)
                line_slice[j] += (
                    weight * min(max(value, f32(0)), f32(_MAX_VALUE)) if valid else f32(0)
                )
                coverage_slice[j] += weight if valid else f32(0)
        total = out[i]
        total[:] = weight_sums[:] = 0
        for tap in range(len(columns)):
            sources, weights = columns[tap], column_weights[tap]
            for j in range(len(total)):
                total[j] += weights[j] * line[sources[j]]
                weight_sums[j] += weights[j] * coverage[sources[j]]
        for j in range(len(total)):
            # A mean over few pixels is noisier than its neighbours, and would resemble a spot.
            total[j] = total[j] / weight_sums[j] if weight_sums[j] > f32(0.5) else f32(np.nan)
    return out


@jit_kernel(fastmath=_FASTMATH_FLAGS, error_model="numpy")
def pool_maximum(
    pixels: np.ndarray, valid_mask: np.ndarray, low: float, high: float, side: int
) -> np.ndarray:
    """Return, for `side` x `side` cells of `pixels`, the highest 2 x 2 sum starting in each.

    All four pixels must be set in `valid_mask` and be from `low` to `high`.
    """
    rows, columns = pixels.shape
    invalid = f32(-1e30)  # outweighs any sum that it enters
    out = np.empty((side, side), np.float32)
    starts = (np.arange(side + 1) * columns // side).astype(np.uint32)
    last = np.maximum(starts[1:], starts[:-1] + np.uint32(1)) - np.uint32(1)
    pair_sums = np.full(columns + 1, invalid, np.float32)
    column_maxima = np.empty(columns, np.float32)
    for i in range(side):
        column_maxima[:] = invalid
        top = i * rows // side
        for row in range(top, min(max((i + 1) * rows // side, top + 1), rows - 1)):
            upper, lower = pixels[row], pixels[row + 1]
            upper_mask, lower_mask = valid_mask[row], valid_mask[row + 1]
            for j in range(columns):
                a, b = f32(upper[j]), f32(lower[j])
                valid = (upper_mask[j] != 0) & (low <= a) & (a <= high)
                valid &= (lower_mask[j] != 0) & (low <= b) & (b <= high)
                pair_sums[j] = min(a + b, f32(_MAX_VALUE)) if valid else invalid
            for j in range(columns):
                column_maxima[j] = max(column_maxima[j], pair_sums[j] + pair_sums[j + 1])
        cells = out[i]
        cells[:] = invalid
        for offset in range(-(-columns // side)):
            for j in range(side):
                cells[j] = max(cells[j], column_maxima[min(starts[j] + np.uint32(offset), last[j])])
        for j in range(side):
            cells[j] = cells[j] if cells[j] > invalid / 2 else f32(np.nan)
    return out
