"""Numba kernels for raw frames: gain stage decoding, dark statistics and correction."""

from typing import Any

import numpy as np
from numba import njit

from hitfinder.detector.gain_schemes import ADC_MAX
from hitfinder.jit import jit_kernel

__all__ = ["accumulate_moments", "correct_pixels", "estimate_common_mode", "find_majority_stage"]

f32: Any = np.float32  # a cast inside kernels

_MIN_FILL_VALUE = 0xFFFE  # raw values from here up mark a missing module or packet


@njit(inline="always")
def _split_raw_value(value: float, stage_count: int) -> tuple[int, float]:
    """Return the gain stage and the ADC value of the raw `value`. Stage -1 means a missing pixel.

    With a `stage_count` of 3 (JUNGFRAU), the gain bits 0b11 mean stage 2.
    """
    if stage_count == 1:
        return 0, f32(value)
    bits: Any = np.int64(value)
    stage = min(bits >> 14, 2) if stage_count == 3 else (bits >> 14) & 1
    return (-1 if bits >= _MIN_FILL_VALUE else stage), f32(bits & ADC_MAX)


@jit_kernel()
def find_majority_stage(raw: np.ndarray, stage_count: int) -> int:
    """Return the commonest of the `stage_count` gain stages in a subsample of the frame `raw`."""
    counts = np.zeros(stage_count + 1, np.int64)
    for value in raw.ravel()[::7]:
        counts[_split_raw_value(value, stage_count)[0]] += 1
    return int(counts[:stage_count].argmax())


@jit_kernel()
def accumulate_moments(
    raw: np.ndarray, stage_count: int, target_stage: int, moments: np.ndarray
) -> None:
    """Add the pixels of the frame `raw` that are in `target_stage` to the running `moments`.

    `moments` is (3, ss, fs): each pixel's count, mean and sum of squared deviations. It is updated
    in place by Welford's algorithm.
    """
    counts, means, squared_deviations = moments[0], moments[1], moments[2]
    for row in range(raw.shape[0]):
        for column in range(raw.shape[1]):
            stage, value = _split_raw_value(raw[row, column], stage_count)
            if stage == target_stage and np.isfinite(value):
                counts[row, column] += 1
                delta = value - means[row, column]
                means[row, column] += delta / counts[row, column]
                squared_deviations[row, column] += delta * (value - means[row, column])


@jit_kernel()
def estimate_common_mode(
    raw: np.ndarray,
    pedestal: np.ndarray,
    stage_count: int,
    block_shape: tuple[int, int],
    limit_adu: float,
) -> np.ndarray:
    """Return the common-mode offset in ADU of each block of `block_shape` in the frame `raw`.

    The offset is the mean of `raw - pedestal[0]` over the block's dark pixels: those in the first
    gain stage and within `limit_adu` of the estimate. It is zero if under a quarter of the pixels
    are dark, because it would then measure scattering.
    """
    block_rows, block_columns = block_shape
    offsets = np.zeros(
        (-(-raw.shape[0] // block_rows), -(-raw.shape[1] // block_columns)), np.float32
    )
    signal = np.empty((block_rows, raw.shape[1]), np.float32)
    for block_row in range(offsets.shape[0]):
        top = block_row * block_rows
        height = min(block_rows, raw.shape[0] - top)
        for row in range(height):
            values, pedestal_row, signal_row = raw[top + row], pedestal[0, top + row], signal[row]
            for column in range(len(signal_row)):
                stage, value = _split_raw_value(values[column], stage_count)
                signal_row[column] = value - pedestal_row[column] if stage == 0 else f32(np.inf)
        centres = np.zeros(raw.shape[1], np.float32)
        for _ in range(2):  # the second window is centred on the first estimate
            # Sums run down the columns, which vectorises.
            sums, counts = np.zeros_like(centres), np.zeros_like(centres)
            for row in range(height):
                signal_row = signal[row]
                for column in range(len(signal_row)):
                    is_dark = abs(signal_row[column] - centres[column]) < f32(limit_adu)
                    sums[column] += signal_row[column] if is_dark else f32(0)
                    counts[column] += f32(1) if is_dark else f32(0)
            for block_column in range(offsets.shape[1]):
                left = block_column * block_columns
                column_slice = slice(left, left + block_columns)
                count, size = counts[column_slice].sum(), height * len(counts[column_slice])
                centre = sums[column_slice].sum() / count if 4 * count >= size else 0.0
                offset = centre if abs(centre) < limit_adu else 0.0
                centres[column_slice] = offsets[block_row, block_column] = offset
    return offsets


@jit_kernel()
def correct_pixels(
    raw: np.ndarray,
    pedestal: np.ndarray,
    factor: np.ndarray,
    stage_minimums: np.ndarray,
    offsets: np.ndarray,
    block_shape: tuple[int, int],
) -> np.ndarray:
    """Return the frame `raw` as float32: (ADC - pedestal[stage] - offset) * factor[stage].

    `pedestal` is (stage, ss, fs). `factor` has that shape, or one row that applies to all rows.
    `offsets` has the common mode of each block of `block_shape`, and applies only to the first
    stage. Missing pixels are NaN. A pixel in a later stage that has no constants is known to be
    bright, so it is set to `stage_minimums[stage]`.
    """
    stage_count, rows, columns = pedestal.shape
    out = np.empty((rows, columns), np.float32)
    column_offsets = np.zeros(columns, np.float32)
    for row in range(rows):
        if row % block_shape[0] == 0:
            for column in range(columns):
                column_offsets[column] = offsets[row // block_shape[0], column // block_shape[1]]
        factor_index = min(row, factor.shape[1] - 1)
        values, out_row = raw[row], out[row]
        pedestal_row, factor_row = pedestal[0, row], factor[0, factor_index]
        has_later_stage = False
        for column in range(columns):  # nearly all pixels are in the first stage; this vectorises
            stage, value = _split_raw_value(values[column], stage_count)
            has_later_stage |= stage != 0
            signal = value - pedestal_row[column] - column_offsets[column]
            out_row[column] = signal * factor_row[column]
        for column in range(columns if has_later_stage else 0):
            stage, value = _split_raw_value(values[column], stage_count)
            if stage < 0:
                out_row[column] = np.nan
            elif stage and not np.isnan(out_row[column]):
                energy = (value - pedestal[stage, row, column]) * factor[
                    stage, factor_index, column
                ]
                out_row[column] = stage_minimums[stage] if np.isnan(energy) else energy
    return out
