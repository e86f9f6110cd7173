"""The gain of an integrating detector, from single photons that stand clear of its read noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hitfinder.classify.pixels.parameters import AREA, WINDOW, f32
from hitfinder.jit import jit_helper, jit_kernel

__all__ = [
    "MAX_GAIN_SIGMAS",
    "NO_PHOTONS",
    "PhotonSample",
    "estimate_photon_gain",
    "sample_photons",
]

MAX_GAIN_SIGMAS = 200.0  # one photon over the read noise, on the best integrating detectors
_MIN_GAIN_SIGMAS = 5.3  # below this, a photon peak cannot be told from a heavy tail
_CLIP_SIGMAS, _CLIPPED_SIGMA_BIAS = 2.5, 0.94
_EVENT_SIGMAS, _SHARED_SIGMAS = 4.0, 2.5
_MAX_SKEW, _THRESHOLDED_FRACTION = 0.35, 0.25
_DARK_SIGMAS = 3.0
_GAIN_SPREAD = 0.25  # between pixels, and from charge that is lost to neighbours
_MIN_GAIN_STEPS, _MIN_EVENTS, _AMPLE_EVENTS = 8, 20, 150
_MIN_VALLEY_SIGMAS, _MIN_PEAK_SIGMAS = 4.5, 6.0
_MIN_TAIL_RATE, _UNRESOLVED_GAIN_SIGMAS = 4e-5, 2.2
_EVENTS_PER_WINDOW = 3  # so that a streak or a faulty line does not outvote the rest


@dataclass(frozen=True, slots=True, eq=False)
class PhotonSample:
    """The pedestal, read noise and isolated events of one frame's windows, in frame units."""

    pedestal: float
    read_noise: float  # 0 if the windows have no Gaussian peak
    charges: np.ndarray
    pixel_ids: np.ndarray  # the same pixel has the same id in every frame of a setup
    pixel_count: int  # that were searched

    @property
    def is_dark(self) -> bool:
        """Whether the pedestal is too low for the noise to be that of many small photons."""
        return self.pedestal < _DARK_SIGMAS * self.read_noise

    @property
    def is_inconclusive(self) -> bool:
        """Whether the events may be single photons, but are too few to show their peak."""
        is_clear = np.sum(self.charges > _MIN_GAIN_SIGMAS * self.read_noise) > len(self.charges) / 2
        return bool(
            self.read_noise and len(self.charges) < _AMPLE_EVENTS and (self.is_dark or is_clear)
        )


NO_PHOTONS = PhotonSample(0.0, 0.0, np.empty(0), np.empty(0, int), 0)


@jit_helper
def _fit_zero_peak(window: np.ndarray, low: float, high: float) -> tuple[float, float, float]:
    """Return the centre, sigma and pixel count of the lowest peak, by iterative clipping.

    The count is 0 if the peak is skewed, since it then holds photons, unless it is cut off at a
    threshold.
    """
    centre = sigma = count = skew = f32(0)
    lower, upper = f32(low), f32(high)
    for iteration in range(10):
        previous_count, count, first, second, third = count, f32(0), f32(0), f32(0), f32(0)
        for index in range(AREA):
            is_inside = (lower <= window[index]) & (window[index] <= upper)
            deviation = window[index] - centre if is_inside else f32(0)
            count, first = count + f32(is_inside), first + deviation
            second, third = second + deviation**2, third + deviation**3
        if count < 1:
            return centre, sigma, count
        centre += first / count
        sigma = math.sqrt(max(second / count - (first / count) ** 2, f32(0)))
        skew = third / count / sigma**3
        if count == previous_count and iteration > 1:
            break
        reach = f32(_CLIP_SIGMAS / _CLIPPED_SIGMA_BIAS) * sigma
        lower = max(centre - reach, f32(low))
        # Starting below the mean finds the zero peak at up to about one photon a pixel.
        upper = min(centre + reach * f32(1 if iteration else 0.25), f32(high))
    lowest, lowest_count = centre, 0
    for index in range(AREA):
        lowest = window[index] if lower <= window[index] < lowest else lowest
    for index in range(AREA):
        lowest_count += window[index] == lowest
    is_gaussian = skew < _MAX_SKEW or lowest_count > _THRESHOLDED_FRACTION * AREA
    return centre, sigma / f32(_CLIPPED_SIGMA_BIAS), count * f32(is_gaussian)


@jit_kernel(error_model="numpy", allocates=False)
def _fit_zero_peaks(windows: np.ndarray, low: float, high: float, out: np.ndarray) -> None:
    for index in range(len(windows)):
        out[0, index], out[1, index], out[2, index] = _fit_zero_peak(windows[index], low, high)


@jit_kernel(error_model="numpy", allocates=False)
def _collect_events(
    windows: np.ndarray, peaks: np.ndarray, high: float, read_noise: float, out: np.ndarray
) -> int:
    """Write rows of (charge, pixel id) for local maxima, with the charge that they share."""
    event_count = 0
    for number in range(len(windows)):
        window, centre, sigma = windows[number], peaks[0, number], peaks[1, number]
        if peaks[2, number] < 0.85 * AREA or not 0.5 * read_noise < sigma < 1.15 * read_noise:
            continue
        last_event = event_count + _EVENTS_PER_WINDOW
        for index in range(WINDOW + 1, AREA - WINDOW - 1):
            if not centre + _EVENT_SIGMAS * read_noise < window[index] <= high:
                continue
            charge, is_maximum = window[index] - centre, 0 < index % WINDOW < WINDOW - 1
            lit_count = 0
            for step in (-WINDOW - 1, -WINDOW, 1 - WINDOW, -1, 1, WINDOW - 1, WINDOW, WINDOW + 1):
                is_maximum &= window[index + step] <= window[index]
                share = window[index + step] - centre
                if share > _SHARED_SIGMAS * read_noise:
                    is_partial = share < 0.6 * (window[index] - centre)  # else another photon
                    charge, lit_count = charge + share * is_partial, lit_count + 1
            # A photon is shared by at most 2 x 2 pixels. A spot must not be taken for one.
            if is_maximum and lit_count <= 3 and event_count < last_event:
                out[event_count, 0], out[event_count, 1] = charge, number * AREA + index
                event_count += 1
    return event_count


def sample_photons(
    windows: np.ndarray, tile_indices: np.ndarray, low: float, high: float
) -> PhotonSample:
    """Return the events in the `windows` of `tile_indices`, valid from `low` to `high`."""
    peaks = np.empty((3, len(windows)), np.float32)
    _fit_zero_peaks(windows, low, high, peaks)
    centres, sigmas = peaks[:2, (peaks[2] >= 0.6 * AREA) & (peaks[1] > 0)]
    if len(sigmas) < max(len(windows) / 10, 1):
        return NO_PHOTONS
    # Windows with many photons have no separate zero peak, and overestimate the read noise.
    read_noise = float(np.median(sigmas[sigmas <= 1.3 * np.quantile(sigmas, 0.1)]))
    events = np.empty((_EVENTS_PER_WINDOW * len(windows), 2))
    event_count = _collect_events(windows, peaks, high, read_noise, events)
    pedestal = float(np.median(centres[sigmas < 1.3 * read_noise]))
    numbers, pixels = np.divmod(events[:event_count, 1].astype(int), AREA)
    pixel_ids = tile_indices[numbers] * AREA + pixels
    charges = events[:event_count, 0].copy()
    return PhotonSample(pedestal, read_noise, charges, pixel_ids, len(sigmas) * AREA)


def estimate_photon_gain(
    samples: Sequence[PhotonSample], step: float
) -> tuple[float, float, bool] | None:
    """Return the gain, the pedestal, and whether the events of `samples` form a one-photon peak.

    Dark frames with many events but no peak get a low gain, at which those events are not
    significant. `step` is the smallest difference between two pixel values.
    """
    samples = [sample for sample in samples if sample.read_noise]
    if not samples:
        return None
    pedestal, sigma = np.median([(s.pedestal, s.read_noise) for s in samples], axis=0).tolist()
    # A hot pixel counts once, however many frames it is in.
    _, first = np.unique(np.concatenate([s.pixel_ids for s in samples]), return_index=True)
    charges = np.sort(np.concatenate([sample.charges for sample in samples])[first]) / sigma
    pixel_count = sum(sample.pixel_count for sample in samples)
    is_dark = pedestal < _DARK_SIGMAS * sigma
    peak = _find_peak(charges, is_dark)
    # A few counts above a background of counts are the Poisson tail, not one large photon.
    if peak and peak * sigma >= _MIN_GAIN_STEPS * step:
        return peak * sigma, pedestal, True
    tail_count = np.sum((charges > _MIN_GAIN_SIGMAS) & (charges < 2 * _MIN_GAIN_SIGMAS))
    if is_dark and sigma > step and tail_count > max(_MIN_TAIL_RATE * pixel_count, _MIN_EVENTS):
        return _UNRESOLVED_GAIN_SIGMAS * sigma, pedestal, False
    return None


def _find_peak(charges: np.ndarray, is_dark: bool) -> float:
    """Return the one-photon peak of the sorted `charges`, in read-noise sigmas, or 0 if none."""
    trials = charges[charges >= _MIN_GAIN_SIGMAS]  # the tail of the read noise ends below this
    if not len(trials):
        return 0.0

    def select_near(centres: np.ndarray) -> np.ndarray:
        half_widths = np.maximum(1.5, _GAIN_SPREAD * centres)
        return np.searchsorted(trials, [centres - half_widths, centres + half_widths])

    starts, ends = select_near(trials)
    peak = trials[np.argmax(ends - starts)]
    for _ in range(6):
        start, end = select_near(peak)
        peak = np.median(trials[start:end])
    # Above a pedestal the noise may be that of many small photons, and the events faults.
    min_count, min_fraction = (_MIN_EVENTS, 0.3) if is_dark else (2 * _MIN_EVENTS, 0.6)
    # A tail that falls steadily has more events below this range than in it.
    valley_count = np.sum((charges > _MIN_VALLEY_SIGMAS) & (charges < trials[start]))
    is_peak = end - start >= max(min_count, min_fraction * len(trials), valley_count)
    return float(peak) if is_peak and _MIN_PEAK_SIGMAS <= peak <= MAX_GAIN_SIGMAS else 0.0
