"""The local contrast normalisation of Ke et al. 2018, as published and in a robust variant."""

import numpy as np

from hitfinder.classify.pixels.parameters import f32
from hitfinder.jit import jit_kernel

__all__ = ["compute_local_moments", "normalise_contrast"]

_WINDOW_RADIUS = 2  # of the 5 x 5 window
# The published floor, the whole image's deviation, is a few times the noise on most frames.
_FLOOR_FACTOR = 4


def normalise_contrast(image: np.ndarray, robust: bool, min_floor: float = 1.0) -> np.ndarray:
    """Return (x - mean5) / max(std5, floor) for each pixel x of `image`, over 5 x 5 windows.

    As published, the floor is the image's standard deviation. With `robust`, it is a multiple of
    the median of std5, which no single pixel can move, and at least `min_floor`, so a flat image
    gives zeros. NaN pixels are excluded from all windows and give zero.
    """
    sample = image[::7, ::7]
    sample = sample[~np.isnan(sample)]
    if not len(sample):
        return np.zeros_like(image)
    image = image - np.median(sample)  # a pedestal would cost the squares their precision
    mean, deviation = compute_local_moments(image, _WINDOW_RADIUS)
    if robust:
        noise = np.median(deviation[::7, ::7][~np.isnan(image[::7, ::7])])
        floor = max(_FLOOR_FACTOR * noise, min_floor)
    else:
        floor = image.std(dtype=np.float64)
    return _standardise_pixels(image, mean, deviation, f32(floor))


def compute_local_moments(image: np.ndarray, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of the non-NaN pixels within `radius` of each pixel.

    The window is square, and `image` is mirrored at its edges.
    """
    return _compute_box_moments(np.pad(image, radius, "reflect"), 2 * radius + 1)


@jit_kernel(fastmath={"contract", "arcp"}, error_model="numpy")
def _compute_box_moments(padded: np.ndarray, box_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of each window of `box_size` squared in `padded`."""
    shape = padded.shape[0] - box_size + 1, padded.shape[1] - box_size + 1
    mean, deviation = np.empty(shape, np.float32), np.empty(shape, np.float32)
    # Every box is summed separately: a running sum would propagate a huge pixel's rounding error.
    column_sums = np.empty((3, padded.shape[1]), np.float32)
    box_sums = np.empty((3, shape[1]), np.float32)
    for i in range(shape[0]):
        column_sums[:] = 0
        box_sums[:] = 0
        count, total, squares = column_sums[0], column_sums[1], column_sums[2]
        for k in range(box_size):
            row = padded[i + k]
            for j in range(len(row)):
                valid = row[j] == row[j]
                value = row[j] if valid else f32(0)
                count[j] += f32(valid)
                total[j] += value
                squares[j] += value * value
        for power in range(3):
            for k in range(box_size):
                sums, shifted = box_sums[power], column_sums[power, k:]
                for j in range(len(sums)):
                    sums[j] += shifted[j]
        for j in range(shape[1]):
            inverse_count = f32(1) / max(box_sums[0, j], f32(1))
            mean[i, j] = box_mean = box_sums[1, j] * inverse_count
            deviation[i, j] = np.sqrt(
                max(box_sums[2, j] * inverse_count - box_mean * box_mean, f32(0))
            )
    return mean, deviation


@jit_kernel(error_model="numpy")
def _standardise_pixels(
    image: np.ndarray, mean: np.ndarray, deviation: np.ndarray, floor: float
) -> np.ndarray:
    """Return (`image` - `mean`) / max(`deviation`, `floor`), zero for NaN. Overwrites `mean`."""
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            value = (image[i, j] - mean[i, j]) / max(deviation[i, j], floor)
            mean[i, j] = value if image[i, j] == image[i, j] else f32(0)
    return mean
