"""Raw JUNGFRAU frames for the tests of darks and correction."""

import numpy as np

from hitfinder.frame import Frame, Image

SHAPE = (8, 16)
GAIN_CODES = (0, 1, 3)
PEDESTALS = (3000, 14000, 15000)


def make_frame(pixels, **fields):
    return Frame("1", "1", {"data": Image.from_array(np.asarray(pixels, np.uint16))}, fields)


def make_dark_frames(pedestal, gain_code=0, count=40, shape=SHAPE, noise=8, **fields):
    """Return `count` frames of `noise` around `pedestal`, with `gain_code` in the top bits."""
    values = np.random.default_rng(gain_code).normal(pedestal, noise, (count, *shape)).round()
    return [make_frame(pixels.astype(int) | gain_code << 14, **fields) for pixels in values]
