"""The pixel stages on a GPU, for a batch of frames. Pixels and patches stay on the GPU."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from hitfinder.classify.gpu import kernels
from hitfinder.classify.gpu.driver import Gpu
from hitfinder.classify.gpu.staging import FrameUploader
from hitfinder.classify.gpu.warp import LANES
from hitfinder.classify.guard.columns import REGION_COLUMN_COUNT
from hitfinder.classify.guard.regions import QUEUE_SCRATCH_SIZE
from hitfinder.classify.pixels.cpu import get_kernel_dtype
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.pixels.parameters import (
    AREA,
    MAX_TILE_MAXIMA,
    MEAN,
    MEASURES,
    PATCH,
    SCALE_SIZE,
)
from hitfinder.codec import CORRUPT_BLOCK_MESSAGE
from hitfinder.frame import Image
from hitfinder.simd import PIXEL_DTYPES

__all__ = ["GpuBackend"]

_MEMORY_FRACTION = 1 / 128  # of the GPU's, for a batch's pixels, so that many workers fit


class GpuBackend:
    """The implementation of `scan.Backend`, which documents the methods, on `gpu`."""

    max_batch_size = 64  # the per-candidate kernels take as long for one frame as for this many

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._uploader = gpu, FrameUploader(gpu)
        self._budget_bytes = _MEMORY_FRACTION * gpu.get_total_memory()
        self._device_tables: WeakKeyDictionary[TileLayout, list[torch.Tensor]] = WeakKeyDictionary()

    def get_batch_size(self, layout: TileLayout) -> int:
        return max(min(int(self._budget_bytes / _get_row_bytes(layout)), self.max_batch_size), 1)

    def load_frames(self, images: Sequence[Image], layout: TileLayout) -> None:
        if layout not in self._device_tables:
            tables = layout.tiles, layout.valid_bits.view(np.int16), layout.is_unmasked
            arrays = layout.valid_mask, layout.bounds, *tables
            self._device_tables[layout] = [self._gpu.upload_array(array) for array in arrays]
        self._valid_mask, self._bounds, *self._tables = self._device_tables[layout]
        self._dtype_index = PIXEL_DTYPES.index(get_kernel_dtype(layout.setup))
        self._frame_count = len(images)
        self._max_frame_count = self.get_batch_size(layout)
        self._tile_count = len(layout.tiles)
        self.pixels = torch.empty(0)  # frees the previous batch's memory for reuse
        self.pixels = self._allocate_rows(torch.uint8, _get_row_bytes(layout))
        self._header_errors, self._is_corrupt = self._uploader.upload_frames(
            self.pixels, images, layout
        )

    def collect_decode_errors(self) -> list[str]:
        results = zip(self._header_errors, self._gpu.download_tensor(self._is_corrupt), strict=True)
        errors = [
            header_error or (CORRUPT_BLOCK_MESSAGE if is_corrupt else "")
            for header_error, is_corrupt in results
        ]
        for index, error in enumerate(errors):
            if error:
                self.pixels[index].zero_()  # the later stages still run
        return errors

    def read_windows(self, tile_indices: np.ndarray) -> np.ndarray:
        out = self._allocate_rows(torch.float32, len(tile_indices), AREA)
        batch = self._make_batch(np.zeros((self._frame_count, SCALE_SIZE)))
        device_indices = self._gpu.upload_array(tile_indices)
        self._launch_per_item(
            kernels.copy_windows,
            self._frame_count * len(tile_indices),
            batch,
            self._tables,
            device_indices,
            out,
        )
        return self._gpu.download_tensor(out)

    def gather_pixels(self, indices: np.ndarray) -> np.ndarray:
        dtype = PIXEL_DTYPES[self._dtype_index]
        pixel_bytes = self.pixels.unflatten(1, (-1, dtype.itemsize))
        selected = pixel_bytes.index_select(1, self._gpu.upload_array(indices))
        return self._gpu.download_tensor(selected).view(dtype)[..., 0]

    def compute_contrast(self, scales: np.ndarray) -> np.ndarray:
        return self._gpu.download_tensor(self._launch_contrast(self._make_batch(scales)))

    def find_maxima(self, scales: np.ndarray) -> list[np.ndarray]:
        batch, tile_count = self._make_batch(scales), self._frame_count * self._tile_count
        counts = self._gpu.allocate_tensor(torch.int64, 2).zero_()
        selected_tiles = self._allocate_rows(torch.int64, self._tile_count).flatten()
        out = self._allocate_rows(
            torch.float32, self._tile_count * MAX_TILE_MAXIMA, kernels.FRAME_COLUMN + 1
        ).flatten(0, 1)
        contrast = self._launch_contrast(batch)
        self._tile_means = contrast[:, MEAN].contiguous()
        self._launch_per_item(
            kernels.select_tiles,
            tile_count,
            contrast,
            batch[-1],
            selected_tiles,
            counts,
        )
        self._launch_per_item(
            kernels.find_maxima, tile_count, batch, self._tables[0], selected_tiles, counts, out
        )
        rows = self._gpu.download_tensor(out[: int(self._gpu.download_tensor(counts)[1])])
        rows = rows[np.argsort(rows[:, kernels.FRAME_COLUMN])]
        ends = np.searchsorted(rows[:, kernels.FRAME_COLUMN], np.arange(1, self._frame_count))
        return np.split(rows[:, : kernels.FRAME_COLUMN].copy(), ends)

    def describe_candidates(
        self, candidates: Sequence[np.ndarray], scales: np.ndarray, beams: np.ndarray
    ) -> tuple[torch.Tensor, np.ndarray]:
        gpu, counts = self._gpu, [len(frame_candidates) for frame_candidates in candidates]
        frame_indices = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        all_candidates = gpu.upload_array(
            np.column_stack([np.concatenate(candidates), frame_indices])
        )
        patches = gpu.allocate_tensor(torch.float32, len(all_candidates), PATCH, PATCH, 2)
        measures = gpu.allocate_tensor(torch.float32, len(all_candidates), len(MEASURES))
        inputs = self._make_batch(scales), all_candidates, gpu.upload_array(beams)
        self._launch_per_item(
            kernels.describe_candidates, len(all_candidates), *inputs, patches, measures
        )
        return patches, gpu.download_tensor(measures)

    def read_tile_means(self) -> np.ndarray:
        return self._gpu.download_tensor(self._tile_means)

    def measure_regions(self, seeds: Sequence[np.ndarray], scales: np.ndarray) -> list[np.ndarray]:
        gpu, counts = self._gpu, [len(frame_seeds) for frame_seeds in seeds]
        frame_indices = gpu.upload_array(np.repeat(np.arange(len(counts)), counts))
        queues = gpu.allocate_tensor(torch.int32, sum(counts), QUEUE_SCRATCH_SIZE)
        table = gpu.allocate_tensor(torch.float32, sum(counts), REGION_COLUMN_COUNT)
        inputs = self._make_batch(scales), gpu.upload_array(np.concatenate(seeds)), frame_indices
        self._launch_per_item(kernels.measure_regions, sum(counts), *inputs, queues, table)
        return np.split(gpu.download_tensor(table), np.cumsum(counts)[:-1])

    def _launch_contrast(self, batch: tuple[Any, ...]) -> torch.Tensor:
        """Queue the contrast kernel for `batch`, and return its output tensor."""
        out = self._allocate_rows(torch.float32, 3, self._tile_count)
        self._launch_per_item(
            kernels.compute_contrast, self._frame_count * self._tile_count, batch, self._tables, out
        )
        return out

    def _make_batch(self, scales: np.ndarray) -> tuple[Any, ...]:
        """Return the loaded frames as the tuple that kernels take, uploading their `scales`."""
        uploaded = self._gpu.upload_array(scales.astype(np.float32))
        return self.pixels, self._dtype_index, self._valid_mask, self._bounds, uploaded

    def _allocate_rows(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        """Return an uninitialised tensor with a row of `shape` and `dtype` per loaded frame.

        It is a slice of a full batch's tensor, so that torch can reuse the allocation.
        """
        return self._gpu.allocate_tensor(
            dtype, max(self._max_frame_count, self._frame_count), *shape
        )[: self._frame_count]

    def _launch_per_item(self, kernel: Any, item_count: int, *arguments: Any) -> None:
        """Queue `kernel` with `arguments` on one lane for each of `item_count` items."""
        self._gpu.launch_kernel(kernel, -(-item_count // LANES), *arguments)


def _get_row_bytes(layout: TileLayout) -> int:
    """Return the size of a frame of `layout`, padded because GPU accesses must be aligned."""
    return -(-layout.valid_mask.size * get_kernel_dtype(layout.setup).itemsize // 128) * 128
