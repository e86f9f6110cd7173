"""Finding the edges of modules that are stacked in one array, where no geometry gives them.

Modules are of equal size, so only the boundaries that divide the shape evenly are tested. An edge
shows as a step in the background, or as a bright line.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

__all__ = ["find_module_edges", "list_edge_pixels", "score_module_edges"]

_MIN_MODULE_SIZE, _MAX_MODULE_COUNT = 128, 64
# Pairs of lines from a boundary: two on the near side, the boundary's own, two on the far side
_LINE_OFFSETS = np.array([[-20, -19], [-7, -6], [-1, 0], [5, 6], [18, 19]])
_SEGMENT_COUNT, _SEGMENT_LENGTH = 16, 32
_MAX_SEGMENT_SCORE = 25.0  # so that a streak or a spot on one segment cannot make an edge
_MIN_SCORE = 6.0  # in variances of the differences beside the boundary
_MIN_FRAME_COUNT = 4


@lru_cache(8)
def _list_boundaries(shape: tuple[int, int]) -> np.ndarray:
    """Return rows of (axis, index) for the boundaries of each even division of `shape`."""
    boundaries = {
        (axis, index)
        for axis, size in enumerate(shape)
        for count in range(2, min(size // _MIN_MODULE_SIZE, _MAX_MODULE_COUNT) + 1)
        if size % count == 0 and shape[1 - axis] >= _MIN_MODULE_SIZE
        for index in range(size // count, size, size // count)
    }
    return np.array(sorted(boundaries), int).reshape(-1, 2)


@lru_cache(8)
def list_edge_pixels(shape: tuple[int, int]) -> np.ndarray:
    """Return the flat indices to read from a frame of `shape`: [boundary, pair, segment, pixel]."""
    boundaries = _list_boundaries(shape)
    indices = np.empty(
        (len(boundaries), len(_LINE_OFFSETS), _SEGMENT_COUNT, 2, _SEGMENT_LENGTH), int
    )
    for number, (axis, index) in enumerate(boundaries):
        starts = np.linspace(0, shape[1 - axis] - _SEGMENT_LENGTH, _SEGMENT_COUNT).astype(int)
        along = starts[:, None, None] + np.arange(_SEGMENT_LENGTH)
        across = index + _LINE_OFFSETS[:, None, :, None]
        indices[number] = across * shape[1] + along if axis == 0 else along * shape[1] + across
    return indices.reshape(*indices.shape[:3], 2 * _SEGMENT_LENGTH)


def score_module_edges(values: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return the evidence for each boundary in one frame's `values` at `list_edge_pixels`."""
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        means = np.where(is_valid, values, 0).sum(3, dtype=float) / is_valid.sum(3)
        far_before, before, line, after, far_after = means.swapaxes(0, 1)
        beside = np.sort(np.hstack([far_before - before, far_after - after]) ** 2)  # NaN goes last
        # The upper quartile of a squared normal deviate is 1.32 variances.
        quartiles = 3 * np.isfinite(beside).sum(1, keepdims=True) // 4
        variance = np.take_along_axis(beside, np.minimum(quartiles, beside.shape[1] - 1), 1) / 1.32
        brightness = np.maximum(line - np.maximum(before, after), 0)
        scores = np.minimum(
            np.fmax(abs(after - before), brightness) ** 2 / variance, _MAX_SEGMENT_SCORE
        )
    return np.nan_to_num(scores).mean(1).astype(np.float32)


def find_module_edges(
    frame_scores: Sequence[np.ndarray], shape: tuple[int, int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the rows and the columns at which modules start, from each frame's scores."""
    if len(frame_scores) < _MIN_FRAME_COUNT or not len(frame_scores[0]):
        return (), ()
    axes, indices = _list_boundaries(shape)[np.mean(frame_scores, axis=0) >= _MIN_SCORE].T
    return tuple(indices[axes == 0].tolist()), tuple(indices[axes == 1].tolist())
