"""Quantiles and sorting for kernels. NumPy's versions take numba seconds to compile."""

import numpy as np

from hitfinder.jit import jit_helper

__all__ = ["compute_quantile", "sort_indices"]


@jit_helper
def compute_quantile(values: np.ndarray, fraction: float) -> float:
    """Return the element of rank `fraction` times the length of `values`, which it reorders.

    `values` must not be empty or hold NaN.
    """
    rank, start, end = int(fraction * len(values)), 0, len(values) - 1
    while start < end:
        pivot, low, high = values[rank], start, end
        while low <= high:
            while values[low] < pivot:
                low += 1
            while pivot < values[high]:
                high -= 1
            if low <= high:
                values[low], values[high] = values[high], values[low]
                low, high = low + 1, high - 1
        start, end = (low if high < rank else start), (high if rank < low else end)
    return values[rank]


@jit_helper
def sort_indices(indices: np.ndarray, keys: np.ndarray) -> None:
    """Shell-sort `indices` in place by their `keys`, and equal keys by index."""
    gap = len(indices)
    while gap > 1:
        gap = max(gap * 4 // 9, 1)
        for end in range(gap, len(indices)):
            index, position = indices[end], end
            while position >= gap:
                previous = indices[position - gap]
                if keys[previous] < keys[index] or (
                    keys[previous] == keys[index] and previous < index
                ):
                    break
                indices[position] = previous
                position -= gap
            indices[position] = index
