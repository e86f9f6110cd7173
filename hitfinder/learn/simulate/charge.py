"""Charge transport in the sensor: sharing between pixels, and blooming of overloads."""

import numpy as np
from scipy.special import ndtr

from hitfinder.jit import jit_kernel

__all__ = ["bloom_charge", "share_charge"]

_CLOUD_COUNT = 4093  # random charge clouds per frame, used cyclically
_MAX_SINGLE_PHOTONS = 8  # further photons in a pixel are shared like the mean cloud
_MAX_BLOOM_RADIUS = 4  # of round blooming, in pixels
_MAX_BLOOM_LENGTH = 20  # along a column, on each side


def share_charge(rng: np.random.Generator, photons: np.ndarray, sigma: float) -> np.ndarray:
    """Return the charge that each pixel collects from the whole `photons` that each absorbs.

    Each photon makes a Gaussian cloud of `sigma` pixels about a random point of its pixel.
    """
    points = rng.uniform(-0.5, 0.5, (2, _CLOUD_COUNT, 1))
    by_row, by_column = np.diff(ndtr((np.array([-np.inf, -0.5, 0.5, np.inf]) - points) / sigma))
    clouds = (by_row[:, :, None] * by_column[:, None, :]).astype(np.float32)
    return np.ascontiguousarray(_add_clouds(photons, clouds, clouds.mean(0))[1:-1, 1:-1])


@jit_kernel(fastmath=True)
def _add_clouds(photons: np.ndarray, clouds: np.ndarray, mean_cloud: np.ndarray) -> np.ndarray:
    """Return the sum of one of the 3 x 3 `clouds` for each of `photons`, padded by one pixel."""
    rows, columns = photons.shape
    charge, cloud_index = np.zeros((rows + 2, columns + 2), np.float32), 0
    for row in range(rows):
        for column in range(columns):
            count = photons[row, column]
            for _ in range(int(min(count, _MAX_SINGLE_PHOTONS))):
                cloud_index = (cloud_index + 1) % _CLOUD_COUNT
                for i in range(3):
                    for j in range(3):
                        charge[row + i, column + j] += clouds[cloud_index, i, j]
            if count > _MAX_SINGLE_PHOTONS:
                excess = count - _MAX_SINGLE_PHOTONS
                for i in range(3):
                    for j in range(3):
                        charge[row + i, column + j] += excess * mean_cloud[i, j]
    return charge


def bloom_charge(charge: np.ndarray, full_well: float, is_round: bool) -> None:
    """Move the `charge` above `full_well` into the nearest pixels that have room, in place.

    It spreads in all directions if `is_round`, and otherwise along the column. A full pixel keeps
    one photon more than `full_well`, so that it reads as an overload. Charge that finds no room
    within the maximum distance is lost.
    """
    radii = (_MAX_BLOOM_RADIUS, _MAX_BLOOM_RADIUS) if is_round else (_MAX_BLOOM_LENGTH, 0)
    offsets = np.argwhere(np.ones(2 * np.array(radii) + 1)) - radii
    distances = np.hypot(*offsets.T)
    order = np.argsort(distances, kind="stable")[1 : np.sum(distances <= radii[0] + 0.5)]
    _spill_excess(charge, np.float32(full_well + 1), offsets[order])


@jit_kernel
def _spill_excess(charge: np.ndarray, capacity: float, offsets: np.ndarray) -> None:
    """Fill the pixels at `offsets`, in order, with each pixel's `charge` above `capacity`."""
    rows, columns = charge.shape
    for row in range(rows):
        for column in range(columns):
            excess = charge[row, column] - capacity
            if excess <= 0:
                continue
            charge[row, column] = capacity
            for k in range(len(offsets)):
                i, j = row + offsets[k, 0], column + offsets[k, 1]
                if 0 <= i < rows and 0 <= j < columns:
                    moved = min(max(capacity - charge[i, j], 0), excess)
                    charge[i, j] += moved
                    excess -= moved
