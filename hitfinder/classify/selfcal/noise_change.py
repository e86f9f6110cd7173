"""Detecting a lasting change of the noise level, as when the beam follows dark frames."""

from collections import deque

import numpy as np

from hitfinder.classify.selfcal import moments
from hitfinder.classify.selfcal.response import fit_response
from hitfinder.detector.context import NoiseModel

__all__ = ["CONFIRMATION_FRAMES", "NoiseReference", "measure_noise_variance"]

CONFIRMATION_FRAMES = 4  # consecutive outliers that count as a change; single shots vary widely
_MAX_VARIANCE_RATIO = 2.0
_MAX_GAIN_RATIO = 8.0
_VARIANCE_FLOOR = 0.01  # in photons squared, so that ratios between nearly empty frames are ignored
_REMEMBERED_RANGES = 6


def measure_noise_variance(statistics: np.ndarray) -> float | None:
    """Return a frame's pixel variance from its window `statistics`; None if none is valid."""
    variances = statistics[statistics[:, moments.VALID_FRACTION] > 0.75, moments.PIXEL_VARIANCE]
    variances = np.sort(variances[np.isfinite(variances)])
    # The top tenth of the windows may contain spots or hot pixels.
    return float(variances[: len(variances) * 9 // 10 + 1].mean()) if len(variances) else None


class NoiseReference:
    """The noise levels that recent calibrations were learned from.

    Several are remembered, so that a beam that alternates between two levels is not a change.
    """

    def __init__(self) -> None:
        self._ranges: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_RANGES)
        self._response: NoiseModel | None = None

    def record_calibration(self, variances: list[float], response: NoiseModel | None) -> None:
        """Record a new calibration's `response`, and the `variances` of its frames."""
        self._response = response
        if variances:
            # The first frames of an unconfirmed change must not widen the range.
            trim_count = min(CONFIRMATION_FRAMES - 1, len(variances) // 8)
            ordered = sorted(variances)
            self._ranges.append((ordered[trim_count], ordered[-1 - trim_count]))

    def is_outlier(self, statistics: np.ndarray) -> bool:
        """Return True if the frame with these window `statistics` has an unknown noise level."""
        variance, response = measure_noise_variance(statistics), self._response
        if variance is None:
            return False
        if response is None:
            return True
        floor = _VARIANCE_FLOOR * response.gain**2
        is_known = any(
            (low + floor) / _MAX_VARIANCE_RATIO
            <= variance + floor
            <= (high + floor) * _MAX_VARIANCE_RATIO
            for low, high in self._ranges
        )
        if not is_known:
            return True
        # A gain learned mostly from dark frames is too low for any illuminated frame.
        # The copy is writeable: numba would compile again for a read-only array.
        frame_gain, _, _ = fit_response(statistics.copy(), response.gain, response.offset)
        return frame_gain > _MAX_GAIN_RATIO * response.gain
