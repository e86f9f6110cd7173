"""Detects raw frames from their pixel values, if neither metadata nor settings identify them."""

import numpy as np

from hitfinder.detector.gain_schemes import ADC_MAX
from hitfinder.detector.profiles import fits_raw_detector
from hitfinder.detector.setup import Setup

__all__ = ["get_raw_frame_reason"]

_MIN_PEDESTAL_ADU = 500
# Without the evidence of a module's shape, the pedestal must be as high and as uneven as those of
# JUNGFRAU and ePix10k: about 3,000 ADU, which differ by 70 to 140 between neighbouring pixels.
_MIN_UNEVEN_PEDESTAL_ADU = 1500
_MIN_PEDESTAL_SIGMA_ADU = 60
_MIN_VARIANCE_TO_MEAN = 1.5  # photon counts have 1
_DIFFERENCE_TO_SIGMA = 1.048  # the median absolute difference of two normal samples is 0.954 sigma


def get_raw_frame_reason(windows: np.ndarray, setup: Setup) -> str:
    """Return why a frame of `setup` appears to be raw, or "" if it does not.

    `windows` is (window, pixel): blocks sampled across the frame, with NaN at masked pixels.
    A raw frame's pedestal pattern looks like noise, and hides spots from the classifier.
    """
    if setup.correction or setup.is_corrected:
        return ""
    if np.count_nonzero(windows < _MIN_PEDESTAL_ADU) > 0.1 * windows.size:
        return ""
    windows = np.where(windows <= 0xFFFF - 2, windows, np.nan)
    values, differences = (array[np.isfinite(array)] for array in (windows, np.diff(windows)))
    if not differences.size or (values != np.rint(values)).any():
        return ""
    low, median, high = np.percentile(values, (10, 50, 90))
    sigma = _DIFFERENCE_TO_SIGMA * np.median(abs(differences))
    has_module_shape = fits_raw_detector(setup.shape)
    if has_module_shape and setup.shape[0] != setup.shape[1]:  # many detectors are square
        is_raw = low >= _MIN_PEDESTAL_ADU
    else:
        is_flat = setup.dtype == np.uint16 and setup.gain is None and high < 1.5 * low
        is_raw = (
            (has_module_shape or is_flat)
            and low >= _MIN_UNEVEN_PEDESTAL_ADU
            and sigma >= _MIN_PEDESTAL_SIGMA_ADU
            and sigma**2 >= _MIN_VARIANCE_TO_MEAN * (int(median) & ADC_MAX)
        )
    if not is_raw:
        return ""
    return (
        "the frame looks raw: its pixels lie on a pedestal; make constants with `hitfinder dark` "
        "and give them with --dark, or set detector.raw = false if it is corrected"
    )
