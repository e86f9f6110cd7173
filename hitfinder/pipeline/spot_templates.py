"""Spot shapes for the self-test: cut from hits or simulated, and added to a miss.

A template is a square of expected photons, scaled so that its core, the brightest 3 x 3 pixels,
sums to 1. A spot's strength is the signal in its core over the measured standard deviation of
3 x 3 sums around it, so it depends on neither the spot's shape nor the learned noise model.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import ndimage

from hitfinder.codec import decode
from hitfinder.detector.context import Context
from hitfinder.frame import Image, Judgement

__all__ = ["SpotOverlay", "cut_templates"]

_RADIUS = 16  # of a template, in pixels: enough for a streak of 30
_CORE_SURROUNDINGS = np.s_[_RADIUS - 4 : _RADIUS + 5, _RADIUS - 4 : _RADIUS + 5]
_PHOTONS_PER_SIGMA = 2.5  # the minimum, so a spot of 8 sigma has at least 20 photons in its core
_MAX_POSITION_ATTEMPTS = 400
_MIN_DONOR_PEAKS = 10  # in a frame, so that its peaks are surely a crystal's
_MIN_DONOR_SNR = 12.0  # a weaker spot's shape is mostly noise
_TEMPLATES_PER_FRAME, _MAX_CUT_ATTEMPTS = 4, 16
_MIN_CUT_COUNT, _MIN_CUT_FRACTION = 3, 0.5
_CONNECTIVITY = np.ones((3, 3), bool)

_Window = tuple[slice, slice]


def cut_templates(image: Image, judgement: Judgement, context: Context) -> list[np.ndarray]:
    """Return templates of a few isolated, unsaturated spots of `judgement`, cut from `image`."""
    peaks = judgement.peaks
    if len(peaks) < _MIN_DONOR_PEAKS:
        return []
    usable_indices = np.flatnonzero((peaks["snr"] >= _MIN_DONOR_SNR) & ~peaks["saturated"])
    centres = np.rint([peaks["ss"], peaks["fs"]]).astype(int).T
    pixels, templates, attempt_count = decode(image), [], 0
    for index in usable_indices[:: len(usable_indices) // _MAX_CUT_ATTEMPTS + 1]:
        is_isolated = (abs(centres - centres[index]).max(1) <= _RADIUS // 2).sum() == 1
        window = _get_window(centres[index], pixels.shape)
        if is_isolated and window:
            template = _extract_spot(pixels[window], _find_valid_pixels(pixels, window, context))
            templates += [] if template is None else [template]
            attempt_count += 1
    # Where few spots can be cut whole, as among sharp rings, those that can are mostly zingers.
    if len(templates) < max(_MIN_CUT_COUNT, _MIN_CUT_FRACTION * attempt_count):
        return []
    return templates[:: len(templates) // (_TEMPLATES_PER_FRAME + 1) + 1]


class SpotOverlay:
    """`spot_count` spots at random positions of `image`, which can be rendered at any strength.

    Their shapes are drawn from `templates`, or are Gaussian if there are none. `is_complete` is
    False if the frame has too few valid pixels to hold them all.
    """

    def __init__(
        self,
        image: Image,
        context: Context,
        templates: Sequence[np.ndarray],
        spot_count: int,
        rng: np.random.Generator,
    ) -> None:
        self._pixels, self._rng = decode(image), rng
        setup, noise_model = context.setup, context.calibration and context.calibration.response
        self._gain = noise_model.gain if noise_model else setup.gain or 1.0
        self._max_value = min(setup.valid_range[1], _get_max_value(image.dtype))
        self._spots: list[tuple[_Window, np.ndarray]] = []  # with the expected photons per sigma
        centres: list[np.ndarray] = []
        for centre in rng.integers(image.shape, size=(_MAX_POSITION_ATTEMPTS, 2)):
            window = _get_window(centre, image.shape)
            if not window or any(abs(centre - other).max() <= _RADIUS // 2 for other in centres):
                continue
            is_valid = _find_valid_pixels(self._pixels, window, context)
            if not is_valid[_CORE_SURROUNDINGS].all():
                continue
            core_sums = _sum_cores(np.where(is_valid, self._pixels[window], 0))
            sigma = core_sums[ndimage.binary_erosion(is_valid, _CONNECTIVITY)].std() / self._gain
            shape = (
                templates[int(rng.integers(len(templates)))] if templates else _simulate_spot(rng)
            )
            self._spots.append((window, shape * is_valid * max(sigma, _PHOTONS_PER_SIGMA)))
            centres.append(centre)
            if len(centres) == spot_count:
                break
        self.is_complete = len(centres) == spot_count

    def render_image(self, strength_sigma: float) -> Image:
        """Return a copy of the image with the spots added at `strength_sigma`, as whole photons."""
        pixels = self._pixels.copy()
        for window, photons_per_sigma in self._spots:
            photons, region = self._rng.poisson(photons_per_sigma * strength_sigma), pixels[window]
            has_signal = photons > 0
            values = region[has_signal] + self._gain * photons[has_signal]
            rounded_values = values if pixels.dtype.kind == "f" else np.rint(values)
            region[has_signal] = np.minimum(rounded_values, self._max_value)
        return Image.from_array(pixels)


def _get_window(centre: np.ndarray, shape: tuple[int, ...]) -> _Window | None:
    """Return the slices of a template at `centre`, or None if it extends beyond `shape`."""
    ss, fs = centre
    if _RADIUS <= ss < shape[0] - _RADIUS and _RADIUS <= fs < shape[1] - _RADIUS:
        return np.s_[ss - _RADIUS : ss + _RADIUS + 1, fs - _RADIUS : fs + _RADIUS + 1]
    return None


def _get_max_value(dtype: np.dtype) -> float:
    """Return the highest value of `dtype` that is data. An integer type's top two are flags."""
    return float(np.finfo(dtype).max) if dtype.kind == "f" else min(np.iinfo(dtype).max, 2**53) - 2


@lru_cache(2)
def _get_mask(context: Context) -> np.ndarray:
    return context.build_mask()


def _find_valid_pixels(pixels: np.ndarray, window: _Window, context: Context) -> np.ndarray:
    """Return True for each of `pixels` in `window` that is neither masked nor flagged."""
    values, (low, high) = pixels[window], context.setup.valid_range
    is_valid = np.isfinite(values) & (low <= values) & (values <= high)
    is_valid &= (values <= _get_max_value(values.dtype)) & ~_get_mask(context)[window]
    return is_valid & ~np.isin(values, context.setup.flag_values)


def _sum_cores(values: np.ndarray) -> np.ndarray:
    """Return the sum of the 3 x 3 `values` around each element."""
    return 9 * ndimage.uniform_filter(values.astype(np.float64), 3)


def _extract_spot(values: np.ndarray, is_valid: np.ndarray) -> np.ndarray | None:
    """Return the template of the spot at the centre of `values`, or None if it is not whole."""
    is_border = np.ones(values.shape, bool)
    is_border[4:-4, 4:-4] = False
    border = values[is_border & is_valid].astype(np.float64)
    if len(border) < is_border.sum() / 2:
        return None
    # The upper tail is clipped, since it may hold a neighbouring spot.
    border = np.minimum(border, np.quantile(border, 0.98))
    signal = np.where(is_valid, values - border.mean(), 0)
    core_sums = _sum_cores(signal)
    threshold = max(3 * 3 * border.std(), 0.02 * core_sums[_RADIUS, _RADIUS])  # 3 sigma of a sum
    labels, _ = ndimage.label(core_sums > threshold, _CONNECTIVITY)
    in_spot = (labels == labels[_RADIUS, _RADIUS]) & (labels > 0)
    is_whole = in_spot.any() and in_spot[1:-1, 1:-1].sum() == in_spot.sum()
    if not (is_whole and is_valid[in_spot].all()):
        return None
    return _normalise_template(np.maximum(signal, 0) * in_spot)


def _simulate_spot(rng: np.random.Generator) -> np.ndarray:
    """Return the template of a Gaussian spot, 0.6 to 1 pixel wide and up to twice as long."""
    offsets = np.arange(-_RADIUS, _RADIUS + 1)
    positions = offsets - rng.uniform(-0.5, 0.5) + 1j * (offsets - rng.uniform(-0.5, 0.5))[:, None]
    positions = positions * np.exp(1j * rng.uniform(0, np.pi))
    width = rng.uniform(0.6, 1.0)
    length = width * rng.uniform(1, 2)
    exponent = (positions.real / length) ** 2 + (positions.imag / width) ** 2
    return _normalise_template(np.exp(-0.5 * exponent))


def _normalise_template(photons: np.ndarray) -> np.ndarray:
    return (photons / _sum_cores(photons).max()).astype(np.float32)
