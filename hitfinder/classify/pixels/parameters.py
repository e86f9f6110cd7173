"""The constants and record layouts that the CPU and GPU kernels share.

The weights are trained on what these kernels produce, so they store `PREPROCESSING` and are
refused where it differs.
"""

from typing import Any

import numpy as np

f32: Any = np.float32  # a cast inside kernels, where a bare literal would widen to float64
i64: Any = np.int64  # for indices, so that a function is compiled for one integer type

TILE = 12  # a tile's core; the cores cover a panel once
HALO = 2
WINDOW = TILE + 2 * HALO  # one row of a window is one vector
AREA = WINDOW * WINDOW
PATCH = WINDOW - 1  # odd, so that a candidate has a centre pixel

CANDIDATE_SIGMAS = 4.4  # sigmas at which a tile is searched, and a maximum becomes a candidate
MIN_VARIANCE = 0.02  # the minimum variance, in photons per pixel
PATCH_FLOOR = 0.1  # added to the variance that a patch is divided by
MAX_TILE_MAXIMA = 6
MAX_CANDIDATES = 8192
NOISE_WINDOW_COUNT = 128  # windows from which a frame's noise is measured

# The narrow filter is [1 2 1] along both axes. Its sum has the variance and skew of NARROW_STEP
# times a Poisson count over NARROW_AREA pixels. The broad filter is a 5 x 5 box.
NARROW_WEIGHT, NARROW_STEP, NARROW_AREA = 16.0, 100 / 36, 36**3 / 100**2
BROAD_AREA = 25.0

# Fields of a frame's `scale`: the range of valid values, and the noise model. The variance of a
# pixel, in photons, is its value, but at least READ_VARIANCE wherever common mode has lowered that.
SCALE_SIZE = 5
LOW, HIGH, GAIN, OFFSET, READ_VARIANCE = range(SCALE_SIZE)
# Fields of a tile (its window's first pixel) and of a candidate (its centre pixel).
ROW, COLUMN, PANEL = range(3)
# A tile's contrast: the mean, and the highest response of each filter.
MEAN, NARROW, BROAD = range(3)

# Fields of a candidate's measurements. Photons are in the units of the noise model.
MEASURES = (
    "ss", "fs", "photons", "snr", "maximum", "pixels", "overloads",
    "variance", "roughness", "narrow", "broad", "ring", "streak", "background",
)  # fmt: skip
(
    SS, FS, PHOTONS, SNR, MAXIMUM, PIXELS, OVERLOADS,
    VARIANCE, ROUGHNESS, NARROW_Z, BROAD_Z, RING_Z, STREAK_Z, BACKGROUND,
) = range(len(MEASURES))  # fmt: skip

PREPROCESSING = {
    "version": 1,
    "tile": TILE,
    "patch": PATCH,
    "gate": CANDIDATE_SIGMAS,
    "floor": MIN_VARIANCE,
}
