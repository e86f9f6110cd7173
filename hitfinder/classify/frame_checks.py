"""Checks for frames outside the model's training distribution, which must not be vetoed."""

import numpy as np

from hitfinder.classify.features import ContextFeatures
from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.cpu import decode_for_kernels
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.scan import Scan
from hitfinder.classify.selfcal import moments
from hitfinder.classify.selfcal.response import has_unphysical_noise
from hitfinder.detector.pedestal import get_raw_frame_reason
from hitfinder.frame import Image

__all__ = ["get_no_veto_reason", "get_unclassifiable_reason"]

_MIN_UNMASKED_FRACTION = 0.25  # of the panels' pixels
_MAX_GAIN_RATIO = 30.0  # of the frame's fitted gain to the calibration's
_MIN_SATURATION_LEVEL = 1000.0  # a flat window at this level or above is taken to be saturated


def get_unclassifiable_reason(scan: Scan, layout: TileLayout) -> str:
    """Return why the frame of `scan` cannot be classified under `layout`, or "" if it can."""
    statistics, setup = scan.noise.statistics, layout.setup
    if layout.valid_pixel_count <= _MIN_UNMASKED_FRACTION * layout.panel_pixel_count:
        return "most of the frame is masked"
    is_plateau = (statistics[:, moments.FRACTION_AT_MINIMUM] > 0.9) & (
        statistics[:, moments.MINIMUM] >= _MIN_SATURATION_LEVEL
    )
    is_saturated = is_plateau | (statistics[:, moments.MEAN] >= 0.98 * (setup.saturation or np.inf))
    valid_fraction = statistics[~is_saturated, moments.VALID_FRACTION].sum() / len(statistics)
    if valid_fraction * layout.valid_pixel_count < 0.45 * layout.user_valid_pixel_count:
        return "most of the frame is flagged or saturated"
    if reason := get_raw_frame_reason(scan.noise.windows, setup):
        return reason
    if setup.dtype.kind == "u" and setup.dtype.itemsize == 2 and _has_gain_bits(scan):
        return "the pixels hold raw gain bits; make constants with `hitfinder dark`"
    if has_unphysical_noise(statistics):
        return "the noise is unlike that of any detector the model knows"
    return ""


def get_no_veto_reason(image: Image, scan: Scan, scene: ContextFeatures) -> str:
    """Return why the spots of `image` may be missing from its `scan`, or "" if it can be vetoed."""
    if scan.is_truncated:
        return f"the frame has more than {p.MAX_CANDIDATES} candidate spots"
    is_illuminated = np.mean(scan.noise.statistics[:, moments.FRACTION_AT_MINIMUM] < 0.7) > 0.25
    if is_illuminated and scan.noise.scale[p.GAIN] > _MAX_GAIN_RATIO * scene.learned_gain:
        return "the frame's noise is far above the calibration's, so spots may cover all of it"
    if _has_data_only_under_mask(image, scan, scene.layout):
        return (
            "every unmasked pixel is zero while masked pixels hold data, so the mask may be "
            "inverted; check --mask-good"
        )
    return ""


def _has_data_only_under_mask(image: Image, scan: Scan, layout: TileLayout) -> bool:
    """Return True if `image` has non-zero pixels other than flags, and `layout` masks them all."""
    if scan.noise.statistics[:, moments.MEAN].any():  # avoids a second decode of most frames
        return False
    pixels, (low, high, _, _) = decode_for_kernels(image, layout), scan.noise.scale
    has_data = (pixels != 0) & (low <= pixels) & (pixels <= high)
    return bool(has_data.any() and not (has_data & layout.valid_mask.view(bool)).any())


def _has_gain_bits(scan: Scan) -> bool:
    """Return True if the 16-bit values in `scan` look like raw pixels with a gain stage.

    The top two bits of such pixels are 00, 01 or 11 and never 10, whereas the histogram of real
    counts falls monotonically.
    """
    statistics, (_, high, gain, offset) = scan.noise.statistics, scan.noise.scale

    def has_stage_pattern(values: np.ndarray, min_count: float) -> bool:
        edges = (-np.inf, 0x2000, 0x4000, 0x8000, 0xC000, high)
        low, below, first, between, second = np.histogram(values, np.sort(edges))[0]
        return bool(first + second > min_count + 4 * (below + between) and low > len(values) / 20)

    if (statistics[:, moments.SECOND_MOMENT] > 5e5).sum() > len(statistics) / 8:
        return has_stage_pattern(scan.noise.windows.reshape(-1), 40)
    if statistics[:, moments.MEAN].mean() > 500:  # on a pedestal, only the spots have switched
        peak_values = scan.measures[:, p.MAXIMUM] * gain + offset
        return has_stage_pattern(np.concatenate([peak_values, statistics[:, moments.MEAN]]), 3)
    return False
