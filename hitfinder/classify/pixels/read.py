"""Reading windows from a frame of any dtype, shared by the CPU and the GPU.

Kernels take a `frame` as (raw, dtype_index, valid_mask, bounds, scale): its bytes, its dtype's
index among the SIMD layer's dtypes, the layout's mask and panel bounds, and (LOW, HIGH, GAIN,
OFFSET).
"""

from typing import Any

import numpy as np

from hitfinder.classify.pixels.parameters import COLUMN, ROW, WINDOW, f32, i64
from hitfinder.jit import jit_helper, jit_inline
from hitfinder.simd import (
    PIXEL_DTYPES,
    broadcast_scalar,
    get_first_lane,
    load_rows,
    load_vector,
    select_lanes,
    store_vector,
    unpack_bits,
)

__all__ = [
    "FIRST_FLOAT_INDEX",
    "UINT8_INDEX",
    "copy_window",
    "make_lane_mask",
    "read_pixel",
    "read_window",
]

UINT8_INDEX, FIRST_FLOAT_INDEX = (
    PIXEL_DTYPES.index(np.dtype("u1")),
    PIXEL_DTYPES.index(np.dtype("f4")),
)


@jit_inline
def make_lane_mask(bits: int) -> Any:
    """Return a boolean vector of 16 lanes, which are True where `bits` has a bit set."""
    return unpack_bits(broadcast_scalar(np.uint16(bits), 1))


@jit_inline
def read_pixel(raw: np.ndarray, dtype_index: int, index: int) -> float:
    """Return, as float32, the pixel at the flat `index` of the frame bytes `raw`."""
    return get_first_lane(load_rows(raw, index, 0, 1, dtype_index, broadcast_scalar(f32(0), 1))[0])


@jit_helper
def read_window(
    raw: np.ndarray,
    dtype_index: int,
    shape: tuple[int, int],
    top: int,
    left: int,
    window: np.ndarray,
) -> None:
    """Copy the window at (`top`, `left`) of a frame of `shape` to `window`, as float32.

    Values outside the frame are undefined, so callers must mask them.
    """
    size, zero = shape[0] * shape[1], broadcast_scalar(f32(0), WINDOW)
    for row in range(WINDOW):
        index = (top + row) * shape[1] + left
        in_bounds = 0 <= index <= size - WINDOW
        store_vector(
            window,
            row * WINDOW,
            load_rows(raw, index, 0, 1, dtype_index, zero)[0] if in_bounds else zero,
        )
        if not in_bounds:
            for i in range(max(-index, 0), min(size - index, WINDOW)):
                window[row * WINDOW + i] = read_pixel(raw, dtype_index, index + i)


@jit_inline
def copy_window(frame: Any, tile: np.ndarray, bits: np.ndarray, window: np.ndarray) -> None:
    """Copy the window of `tile` to `window`, with NaN where the validity `bits` are clear."""
    read_window(frame[0], frame[1], frame[2].shape, i64(tile[ROW]), i64(tile[COLUMN]), window)
    for row in range(WINDOW):
        values = load_vector(window, row * WINDOW, WINDOW)
        store_vector(
            window,
            row * WINDOW,
            select_lanes(make_lane_mask(bits[row]), values, broadcast_scalar(f32(np.nan), WINDOW)),
        )
