"""Validation and reordering of named array axes."""

from collections.abc import Sequence

import numpy as np

from hitfinder.errors import InputError
from hitfinder.jit import jit_kernel

__all__ = ["CANONICAL_AXES", "check_axes", "copy_module_frames", "to_canonical_axes"]

CANONICAL_AXES = ("frame", "plane", "module", "ss", "fs")
_COPY_BLOCK_BYTES = 2048


def check_axes(axes: Sequence[str] | None, *, allow_scan: bool = False) -> None:
    """Raise InputError for invalid `axes`. With `allow_scan`, frame and module may repeat."""
    if not axes:
        return
    unique = [axis for axis in axes if not (allow_scan and axis in ("frame", "module"))]
    if len(set(unique)) != len(unique) or not {"ss", "fs"} <= set(axes) <= set(CANONICAL_AXES):
        others = "plane at most once, and frame or module for each other axis"
        raise InputError(
            f"the axes {','.join(axes)} are not valid; name ss and fs once each, "
            f"{others if allow_scan else 'and frame, module and plane at most once'}"
        )


def to_canonical_axes(array: np.ndarray, axes: Sequence[str]) -> np.ndarray:
    """Return a view of `array`, whose axes are named by `axes`, in CANONICAL_AXES order.

    An axis that `axes` lacks gets length 1.
    """
    absent_axes = [axis for axis in CANONICAL_AXES if axis not in axes]
    all_axes = [*absent_axes, *axes]
    return array[(None,) * len(absent_axes)].transpose(
        [all_axes.index(axis) for axis in CANONICAL_AXES]
    )


def copy_module_frames(target: np.ndarray, rows: np.ndarray, module: np.ndarray) -> None:
    """Do `target[rows] = module` for (frame, ss, fs) arrays; fast also for Fortran order."""
    source = module.transpose(2, 1, 0)
    if module.flags.c_contiguous or not source.flags.c_contiguous:
        target[rows] = module
        return
    width, height, frame_count = source.shape
    unsigned_dtype = f"u{module.itemsize}"
    block_rows = max(_COPY_BLOCK_BYTES // (frame_count * module.itemsize), 1)
    # Long runs are copied into a buffer that stays in the cache, padded so that its lines do not
    # share cache sets. Transposing in place would wait on memory for every few pixels.
    buffer = np.empty((width, block_rows * frame_count + 16), unsigned_dtype)
    transposed = np.empty((frame_count, block_rows, width), unsigned_dtype)
    for first_row in range(0, height, block_rows):
        block = (
            source[:, first_row : first_row + block_rows].reshape(width, -1).view(unsigned_dtype)
        )
        buffer[:, : block.shape[1]] = block
        _transpose_block(buffer, transposed)
        target[rows, first_row : first_row + block_rows] = transposed[:, : height - first_row].view(
            module.dtype
        )


@jit_kernel()
def _transpose_block(buffer: np.ndarray, transposed: np.ndarray) -> None:
    """Copy `buffer`, indexed [fs, ss * frames + frame], into `transposed` (frame, ss, fs)."""
    frame_count, height, width = transposed.shape
    for row in range(height):
        for frame in range(frame_count):
            offset = np.uint64(row * frame_count + frame)
            for column in range(np.uint64(width)):
                transposed[frame, row, column] = buffer[column, offset]
