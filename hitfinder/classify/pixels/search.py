"""The CPU's loops over a frame's tiles and candidates."""

from typing import Any

import numpy as np

from hitfinder.classify.pixels.describe import describe_candidate
from hitfinder.classify.pixels.maxima import find_tile_maxima, is_tile_significant
from hitfinder.classify.pixels.read import copy_window
from hitfinder.jit import jit_kernel

__all__ = ["copy_windows", "describe_candidates", "find_maxima"]


@jit_kernel(allocates=False)
def copy_windows(frame: Any, tables: Any, tile_indices: np.ndarray, out: np.ndarray) -> None:
    """Copy the windows of the tiles `tile_indices` of `frame` to `out`, with NaN where masked."""
    tiles, bits, _ = tables
    for i in range(len(tile_indices)):
        copy_window(frame, tiles[tile_indices[i]], bits[tile_indices[i]], out[i])


@jit_kernel(error_model="numpy", allocates=False)
def find_maxima(
    frame: Any,
    tiles: np.ndarray,
    contrast: np.ndarray,
    is_selected: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write the maxima of all `tiles` with significant `contrast` to `out`; return their count.

    `is_selected` (one flag per tile) and `scratch` are work buffers.
    """
    scale, last = frame[4], len(tiles) - 1
    for i in range(last - 1):  # without the ends, the loop vectorises
        is_selected[i + 1] = is_tile_significant(contrast, i, i + 1, i + 2, scale)
    for i in (0, last):
        is_selected[i] = is_tile_significant(contrast, max(i - 1, 0), i, min(i + 1, last), scale)
    count = 0
    for i in range(len(tiles)):
        if is_selected[i]:
            count += find_tile_maxima(frame, tiles[i], scratch, out[count:])
    return count


@jit_kernel(error_model="numpy", allocates=False)
def describe_candidates(
    frame: Any,
    candidates: np.ndarray,
    beams: np.ndarray,
    scratch: np.ndarray,
    patches: np.ndarray,
    measures: np.ndarray,
) -> None:
    """Fill `patches` and `measures` with one row for each of the `candidates` in `frame`."""
    for i in range(len(candidates)):
        describe_candidate(frame, candidates[i], beams, scratch, patches[i], measures[i])
