"""Measurement of pedestals, noise and bad pixels from dark frames, which have no beam."""

from collections.abc import Iterable, Iterator

import numpy as np

from hitfinder.detector.calibration_files import ANY_CELL, DarkConstants
from hitfinder.detector.correction_kernels import accumulate_moments, find_majority_stage
from hitfinder.detector.frame_correction import decode_raw_pixels, get_readout_mode
from hitfinder.detector.gain_schemes import GAIN_SCHEMES, HG0_PLANE
from hitfinder.detector.slab import format_shape
from hitfinder.errors import InputError
from hitfinder.frame import Frame

__all__ = ["format_dark_summary", "measure_dark"]

MIN_DARK_FRAMES = 10  # for each memory cell and stage
_MAX_MOMENT_BYTES = 2**35
_MAX_LEVEL_CHANGE_ADU = 2**13  # half of what a gain bit adds
_OUTLIER_SIGMAS = 8  # robust sigmas
_MAX_NOISE_RATIO = 3  # noise up to this multiple of the median is never an outlier


def measure_dark(frames: Iterable[Frame], scheme: str) -> DarkConstants:
    """Return the pedestals, noise and bad pixels of the dark `frames`.

    `scheme` is a key of GAIN_SCHEMES. Frames are grouped by memory cell and by the gain stage of
    most of their pixels; a group of fewer than MIN_DARK_FRAMES is ignored. Raises InputError if no
    cell has enough frames in the first stage.
    """
    stage_count, plane_count = GAIN_SCHEMES[scheme].stage_count, GAIN_SCHEMES[scheme].plane_count
    moments: dict[tuple[int, int], np.ndarray] = {}
    counts_by_key: dict[tuple[int, int], int] = {}
    medians: list[float] = []
    for frame in frames:
        raw = decode_raw_pixels(frame, stage_count)
        cell, is_high_gain = get_readout_mode(frame)
        stage = find_majority_stage(raw, stage_count)
        if stage_count == 1:
            _check_single_stage(raw, medians)
        plane = HG0_PLANE if is_high_gain and stage == 0 and plane_count > HG0_PLANE else stage
        key = ANY_CELL if cell is None else cell, plane
        if key not in moments:
            if 12 * raw.size * (len(moments) + 1) > _MAX_MOMENT_BYTES:
                raise InputError("these frames have too many memory cells; check the field cell_id")
            moments[key] = np.zeros((3, *raw.shape), np.float32)
        accumulate_moments(raw, stage_count, stage, moments[key])
        counts_by_key[key] = counts_by_key.get(key, 0) + 1
    sufficient_counts = {
        key: count for key, count in counts_by_key.items() if count >= MIN_DARK_FRAMES
    }
    cells = sorted({cell for cell, plane in sufficient_counts if plane in (0, HG0_PLANE)})
    if not cells:
        raise InputError(
            f"no memory cell has {MIN_DARK_FRAMES} frames in the first gain stage; give a dark run"
        )
    shape = next(iter(moments.values())).shape[1:]
    pedestal, noise = np.full((2, len(cells), plane_count, *shape), np.nan, np.float32)
    frame_counts = np.zeros((len(cells), plane_count), np.int64)
    for (cell, plane), count in sufficient_counts.items():
        if cell in cells:
            index = cells.index(cell), plane
            pedestal[index], noise[index] = _compute_pedestal_and_noise(
                moments.pop((cell, plane)), count
            )
            frame_counts[index] = count
    first_stages = pedestal[:, ::HG0_PLANE]
    return DarkConstants(
        scheme, tuple(cells), pedestal, noise, frame_counts, np.isnan(first_stages).all((0, 1))
    )


def _check_single_stage(raw: np.ndarray, medians: list[float]) -> None:
    """Append the median of `raw` to `medians`. Raise InputError if it implies a second stage."""
    values = raw.reshape(-1)[::101]
    if (values := values[np.isfinite(values)]).size:
        medians.append(float(np.median(values)))
        if abs(medians[-1] - medians[0]) > _MAX_LEVEL_CHANGE_ADU:
            raise InputError(
                f"the frames' medians differ ({medians[0]:.0f} and {medians[-1]:.0f} ADU), which "
                "suggests several gain stages; name the detector with --detector, or give one "
                "stage's frames"
            )


def format_dark_summary(dark: DarkConstants) -> Iterator[str]:
    """Yield lines that summarise `dark`: its shape, each plane's medians and the bad pixels."""
    cells = "any" if dark.cells == (ANY_CELL,) else ", ".join(map(str, dark.cells))
    shape = format_shape(dark.bad_pixels.shape)
    yield f"{shape} pixels, read as {dark.scheme}; memory cells: {cells}"
    for plane, name in enumerate(GAIN_SCHEMES[dark.scheme].plane_names):
        if len(cell_indices := np.flatnonzero(dark.frame_counts[:, plane])):
            pedestal, noise = (
                np.nanmedian(values[cell_indices, plane].reshape(-1)[::7])
                for values in (dark.pedestal, dark.noise)
            )
            frame_count = dark.frame_counts[:, plane].sum()
            yield (
                f"{name}: {frame_count} frames, pedestal {pedestal:.1f} ADU, noise {noise:.2f} ADU"
            )
        elif plane != HG0_PLANE:
            yield f"{name}: no frames"
    yield f"{dark.bad_pixels.sum()} bad pixels ({dark.bad_pixels.mean():.2%})"


def _compute_pedestal_and_noise(
    moments: np.ndarray, frame_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's pedestal and noise in ADU from the `moments` of `frame_count` frames.

    The pedestal is NaN for bad pixels. Both are NaN for pixels measured in under half of the
    frames.
    """
    counts, means, squared_deviations = moments
    is_measured = counts >= frame_count / 2  # the others are stuck in another stage or missing
    noise = np.sqrt(np.maximum(squared_deviations, 0) / np.maximum(counts - 1, 1))
    is_bad = ~is_measured
    if is_measured.any():
        median_noise, noise_sigma = _estimate_median_and_sigma(noise[is_measured])
        median_pedestal, pedestal_sigma = _estimate_median_and_sigma(means[is_measured])
        is_bad |= abs(means - median_pedestal) > _OUTLIER_SIGMAS * max(
            pedestal_sigma, median_noise, 1
        )
        is_bad |= noise > max(
            median_noise + _OUTLIER_SIGMAS * noise_sigma, _MAX_NOISE_RATIO * median_noise, 1
        )
        if median_noise > 1:  # below one ADU, a good pixel can be constant
            is_bad |= noise == 0
    return np.where(is_bad, np.nan, means), np.where(is_measured, noise, np.nan)


def _estimate_median_and_sigma(values: np.ndarray) -> tuple[float, float]:
    """Return the median of `values` and a robust standard deviation.

    It is estimated from the 5th and 95th percentiles, not from the quartiles, because chips and
    modules differ by more than the pixels within them.
    """
    low, median, high = np.percentile(values[:: max(len(values) // 200_003, 1)], (5, 50, 95))
    return float(median), float(high - low) / 3.29
