"""Per-frame tests of whether a calibration still describes the detector."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from hitfinder.detector.context import Calibration, Context

__all__ = [
    "BadPixelCause",
    "has_gain_changed",
    "has_valid_data",
    "remove_bad_pixels",
    "select_probe_pixels",
    "unmask_flagged_pixels",
]

_PROBE_STRIDE = 15  # so every recovered region at least this many pixels wide contains a probe
_MAX_EXHAUSTIVE_PROBES = 2**14
_MIN_PLATEAU_VALUE = 250  # as in `moments.estimate_valid_range`
_MAX_GAIN_RATIO = 4.0


class BadPixelCause(IntEnum):
    """The values of `Calibration.bad_pixel_causes`."""

    HOT = 0
    DEAD = 1  # zero in every frame, although its neighbours were illuminated
    FLAGGED = 2  # outside the valid range in every frame


def remove_bad_pixels(calibration: Calibration, is_removed: np.ndarray) -> Calibration:
    """Return `calibration` without the bad pixels at which `is_removed` is True."""
    return replace(
        calibration,
        bad_pixels=calibration.bad_pixels[~is_removed],
        bad_pixel_causes=calibration.bad_pixel_causes[~is_removed],
    )


def unmask_flagged_pixels(context: Context) -> Context:
    """Return `context` without the pixels that were masked only because they were flagged."""
    if context.calibration is None or not len(context.calibration.bad_pixel_causes):
        return context
    is_flagged = context.calibration.bad_pixel_causes == BadPixelCause.FLAGGED
    return replace(context, calibration=remove_bad_pixels(context.calibration, is_flagged))


def select_probe_pixels(calibration: Calibration | None) -> np.ndarray:
    """Return the flat indices of the flagged pixels that are read in every frame.

    Reading all pixels of a large detector's gaps would add a tenth to the time per frame. There
    the probes are both ends of each run of adjacent pixels, and a regular sample in between.
    """
    if calibration is None or not len(calibration.bad_pixel_causes):
        return np.empty(0, np.int64)
    is_flagged = calibration.bad_pixel_causes == BadPixelCause.FLAGGED
    flagged = calibration.bad_pixels[is_flagged].astype(np.int64)
    if len(flagged) <= _MAX_EXHAUSTIVE_PROBES:
        return flagged
    starts_run = np.diff(flagged, prepend=-2) > 1
    return flagged[starts_run | np.roll(starts_run, -1) | (flagged % _PROBE_STRIDE == 0)]


def has_valid_data(probe_values: np.ndarray, low: float, high: float) -> bool:
    """Return True if any of a frame's `probe_values` is data, given its range `low` to `high`."""
    values = probe_values.astype(np.float32)
    valid = values[(low <= values) & (values <= high)]
    if not len(valid):
        return False
    # A flag that a conversion has moved into the valid range is one large, constant value. It
    # did not lower `high`, because that was estimated with these pixels masked.
    is_plateau = len(valid) > 1 and valid.min() == valid.max() >= _MIN_PLATEAU_VALUE
    return not is_plateau


def has_gain_changed(frame_gain: float, calibration: Calibration | None) -> bool:
    """Return True if `frame_gain`, fitted to one frame, contradicts the gain of `calibration`."""
    if calibration is None or calibration.response is None:
        return False
    learned_gain = calibration.response.gain
    return not learned_gain / _MAX_GAIN_RATIO <= frame_gain <= learned_gain * _MAX_GAIN_RATIO
