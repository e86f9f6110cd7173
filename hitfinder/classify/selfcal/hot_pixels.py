"""Distinguishing hot pixels from spots that recur because a crystal keeps its orientation.

A stamp is the 5 x 5 pixels around a candidate. In the sum of a position's stamps, a spot has signal
in its neighbouring pixels, and a hot pixel has none.
"""

from collections.abc import Sequence

import numpy as np

__all__ = ["STAMP_DTYPE", "find_hot_pixels"]

# A candidate's flat index, its noise variance, and the photons above the background around it
STAMP_DTYPE = np.dtype([("pixel", "i4"), ("variance", "f4"), ("photons", "f4", 25)])

_MIN_FRAME_COUNT, _MIN_FRAME_FRACTION = 3, 0.04
_MIN_STATIC_CRYSTAL_SPOTS = 3  # recurring spots in a frame that indicate a static crystal


def find_hot_pixels(stamps_per_frame: Sequence[np.ndarray], shape: tuple[int, int]) -> np.ndarray:
    """Return the flat indices of the hot pixels in frames of `shape`.

    `stamps_per_frame` has one STAMP_DTYPE array for each frame.
    """
    min_count = max(_MIN_FRAME_COUNT, _MIN_FRAME_FRACTION * len(stamps_per_frame))
    stamps = np.concatenate(stamps_per_frame)
    frame = np.repeat(np.arange(len(stamps_per_frame)), [len(part) for part in stamps_per_frame])
    pixels, photons, noise = _sum_recurring_stamps(stamps, min_count)
    is_core, flanks = _split_core_and_border(photons)
    peak = photons.max((1, 2), initial=0)

    # A ridge, such as a streak or a ring, stays bright to the edge of its stamp. A spot does not.
    rim = np.concatenate([photons[:, ::4], photons.swapaxes(1, 2)[:, ::4]], 1).max(
        (1, 2), initial=0
    )
    spot_pixels = pixels[(flanks[:, -3] > 0.025 * peak + 2 * noise) & (rim < 0.7 * peak)]
    has_static_crystal = (
        np.bincount(frame[np.isin(stamps["pixel"], spot_pixels)], minlength=len(stamps_per_frame))
        >= _MIN_STATIC_CRYSTAL_SPOTS
    )
    # With a static crystal, only a single pixel with clearly dark neighbours counts as hot.
    cross = photons[:, 2, 1:4].sum(1) + photons[:, 1:4, 2].sum(1) - 2 * peak
    isolated_pixels = pixels[
        (is_core.sum((1, 2)) == 1) & (abs(cross) < 6 * noise) & (noise < 0.01 * peak)
    ]

    pixels, photons, noise = _sum_recurring_stamps(stamps[~has_static_crystal[frame]], min_count)
    is_core, flanks = _split_core_and_border(photons)
    peak = photons.max((1, 2), initial=0)
    is_sharp = (flanks[:, -1] < 0.02 * peak + 3.5 * noise) & (noise < 0.08 * peak)
    is_sharp &= is_core.sum((1, 2)) <= 9
    stamp_indices, y, x = np.nonzero(is_core & is_sharp[:, None, None])
    return np.union1d(isolated_pixels, pixels[stamp_indices] + (y - 2) * shape[1] + x - 2).astype(
        np.int32
    )


def _sum_recurring_stamps(
    stamps: np.ndarray, min_count: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pixels with at least `min_count` `stamps`, their summed stamps and their noise."""
    pixels, group, counts = np.unique(stamps["pixel"], return_inverse=True, return_counts=True)
    photons = np.zeros((len(pixels), 25))
    np.add.at(photons, group, stamps["photons"])
    noise = np.sqrt(np.bincount(group, stamps["variance"], len(pixels)))
    is_recurring = counts >= min_count
    return pixels[is_recurring], photons[is_recurring].reshape(-1, 5, 5), noise[is_recurring]


def _split_core_and_border(photons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of each stamp's bright `photons`, and the sorted values adjacent to those."""
    is_core = photons > 0.35 * photons.max((1, 2), keepdims=True, initial=0)
    padded = np.pad(is_core, ((0, 0), (1, 1), (1, 1)))
    is_adjacent = (
        padded[:, :-2, 1:-1] | padded[:, 2:, 1:-1] | padded[:, 1:-1, :-2] | padded[:, 1:-1, 2:]
    )
    return is_core, np.sort(np.where(is_adjacent & ~is_core, photons, 0).reshape(-1, 25))
