"""The pixel stages on the CPU, one frame at a time so that it stays in the cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hitfinder.classify.guard.columns import REGION_COLUMN_COUNT
from hitfinder.classify.guard.regions import QUEUE_SCRATCH_SIZE, measure_regions
from hitfinder.classify.pixels.contrast import compute_frame_contrast
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.pixels.parameters import (
    AREA,
    MAX_TILE_MAXIMA,
    MEAN,
    MEASURES,
    PATCH,
    SCALE_SIZE,
)
from hitfinder.classify.pixels.search import copy_windows, describe_candidates, find_maxima
from hitfinder.classify.pixels.window import SCRATCH_SIZE
from hitfinder.codec import decode
from hitfinder.detector.setup import Setup
from hitfinder.errors import CorruptError
from hitfinder.frame import Image
from hitfinder.simd import PIXEL_DTYPES

__all__ = ["CpuBackend", "decode_for_kernels", "get_kernel_dtype"]

_UNUSED_SCALES = np.zeros((1, SCALE_SIZE), np.float32)
_CACHE_LINE_BYTES = 64  # a vector that straddles two cache lines takes twice as long


def get_kernel_dtype(setup: Setup) -> np.dtype:
    """Return the dtype in which the kernels receive the frames of `setup`."""
    return setup.dtype if setup.dtype in PIXEL_DTYPES and not setup.flag_values else np.dtype("f4")


def decode_for_kernels(
    image: Image, layout: TileLayout, buffer: np.ndarray | None = None
) -> np.ndarray:
    """Return the read-only pixels of `image` in the kernels' dtype, decoded into `buffer`.

    An unsupported dtype, or flag values in `layout.setup`, cost a float32 copy with NaN for those
    flags. Raises CorruptError.
    """
    pixels = decode(image, buffer)
    if pixels.dtype not in PIXEL_DTYPES or layout.setup.flag_values:
        with np.errstate(over="ignore"):
            stored, pixels = pixels, pixels.astype(np.float32)
            for flag in layout.setup.flag_values:  # as an int, it leaves integer pixels unwidened
                pixels[stored == (int(flag) if float(flag).is_integer() else flag)] = np.nan
    pixels.flags.writeable = False  # numba would compile again for writeable arrays
    return pixels


def _allocate_aligned(size: int) -> np.ndarray:
    """Return `size` uninitialised bytes that start on a cache line."""
    padded = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    return padded[-padded.ctypes.data % _CACHE_LINE_BYTES :][:size]


class CpuBackend:
    """The CPU implementation of `scan.Backend`, which documents the methods."""

    max_batch_size = 1

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)
        self._scratch = _allocate_aligned(4 * SCRATCH_SIZE).view(np.float32)
        self._is_selected = np.empty(0, np.bool_)
        self._queue = np.empty(QUEUE_SCRATCH_SIZE, np.int32)

    def get_batch_size(self, layout: TileLayout) -> int:
        return 1

    def load_frames(self, images: Sequence[Image], layout: TileLayout) -> None:
        (image,) = images
        if len(self._buffer) != image.decoded_bytes:
            self._buffer = _allocate_aligned(image.decoded_bytes)
        if len(self._is_selected) != (tile_count := len(layout.tiles)):
            self._is_selected = np.empty(tile_count, np.bool_)
            self._contrast = np.empty((3, tile_count), np.float32)
            self._maxima = np.empty((tile_count * MAX_TILE_MAXIMA, 4), np.float32)
        self._layout, self._decode_error = layout, ""
        try:
            self.pixels = decode_for_kernels(image, layout, self._buffer)
        except CorruptError as error:
            blank = Image.from_array(
                np.zeros(image.shape, image.dtype)
            )  # the later stages still run
            self.pixels, self._decode_error = decode_for_kernels(blank, layout), str(error)
        if self.pixels.shape != layout.valid_mask.shape:  # the kernels skip bounds checks
            raise ValueError(
                f"the layout is for {layout.valid_mask.shape} frames, not {image.shape}"
            )
        self._raw = self.pixels.reshape(-1).view(np.uint8)
        self._dtype_index = PIXEL_DTYPES.index(self.pixels.dtype)

    def collect_decode_errors(self) -> list[str]:
        return [self._decode_error]

    def read_windows(self, tile_indices: np.ndarray) -> np.ndarray:
        windows = np.empty((1, len(tile_indices), AREA), np.float32)
        copy_windows(
            self.get_kernel_frame(_UNUSED_SCALES), self._layout.tables, tile_indices, windows[0]
        )
        return windows

    def gather_pixels(self, indices: np.ndarray) -> np.ndarray:
        return self.pixels.take(indices)[None]

    def compute_contrast(self, scales: np.ndarray) -> np.ndarray:
        compute_frame_contrast(
            self.get_kernel_frame(scales), self._layout.tables, self._scratch, self._contrast
        )
        return self._contrast[None]

    def find_maxima(self, scales: np.ndarray) -> list[np.ndarray]:
        contrast = self.compute_contrast(scales)[0]
        buffers = (self._is_selected, self._scratch, self._maxima)
        count = find_maxima(self.get_kernel_frame(scales), self._layout.tiles, contrast, *buffers)
        return [self._maxima[:count]]

    def describe_candidates(
        self, candidates: Sequence[np.ndarray], scales: np.ndarray, beams: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        (frame_candidates,) = candidates
        patches = np.empty((len(frame_candidates), PATCH, PATCH, 2), np.float32)
        measures = np.empty((len(frame_candidates), len(MEASURES)), np.float32)
        describe_candidates(
            self.get_kernel_frame(scales), frame_candidates, beams, self._scratch, patches, measures
        )
        return patches, measures

    def read_tile_means(self) -> np.ndarray:
        return self._contrast[MEAN][None]

    def measure_regions(self, seeds: Sequence[np.ndarray], scales: np.ndarray) -> list[np.ndarray]:
        (frame_seeds,) = seeds
        table = np.empty((len(frame_seeds), REGION_COLUMN_COUNT), np.float32)
        measure_regions(
            self.get_kernel_frame(scales), frame_seeds, self._queue, self._scratch, table
        )
        return [table]

    def get_kernel_frame(self, scales: np.ndarray) -> tuple[Any, ...]:
        """Return the loaded frame as the tuple that kernels take, with the scale `scales[0]`."""
        return self._raw, self._dtype_index, self._layout.valid_mask, self._layout.bounds, scales[0]
