"""Upload of a batch of frames to the GPU, still compressed if the GPU can decode them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from hitfinder.classify.gpu.decode import decode_frames
from hitfinder.classify.gpu.driver import Gpu
from hitfinder.classify.pixels.cpu import decode_for_kernels, get_kernel_dtype
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.codec.framing import (
    get_encoded_bytes,
    read_block_offsets,
    read_block_size,
    validate_size,
)
from hitfinder.errors import CorruptError
from hitfinder.frame import Encoding, Image

__all__ = ["FrameUploader"]

_MAX_BLOCK_BYTES = 32768


class FrameUploader:
    """Owns the pinned and device staging buffers through which frames reach `gpu`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        # Blocks are divided evenly, so a warp that is not resident would double the time.
        self._warp_count = gpu.count_resident_warps(decode_frames)
        self._host_buffer = self._device_buffer = torch.empty(0, dtype=torch.uint8)

    def upload_frames(
        self, pixels: torch.Tensor, images: Sequence[Image], layout: TileLayout
    ) -> tuple[list[str], torch.Tensor]:
        """Queue the upload and decoding of each of `images` into its row of `pixels`.

        The previous batch must have completed. Return each image's error message from the checks on
        the CPU ("" if none), and a device tensor in which the GPU will flag corrupt images.
        """
        dtype = get_kernel_dtype(layout.setup)
        size = layout.valid_mask.size * dtype.itemsize
        block_sizes = np.array([_get_gpu_block_size(image, layout) for image in images], np.int64)
        staged_sizes = [
            len(image.data) if block_size else size
            for image, block_size in zip(images, block_sizes, strict=True)
        ]
        self._reserve_buffers(sum(staged_sizes))
        host = self._host_buffer.numpy()
        decode_errors = [""] * len(images)
        offset_tables = {}
        start = 0
        # Each frame crosses the bus while the next is being copied.
        for index, (image, staged_size) in enumerate(zip(images, staged_sizes, strict=True)):
            region = slice(start, start + staged_size)
            try:
                if block_sizes[index]:
                    host[region] = get_encoded_bytes(image)
                    # The copy is parsed, because it is in the cache and cannot change.
                    staged = replace(image, data=host[region].data)
                    offset_tables[index] = (
                        read_block_offsets(staged, int(block_sizes[index])) + start
                    )
                    self._device_buffer[region].copy_(self._host_buffer[region], non_blocking=True)
                else:
                    host[region] = decode_for_kernels(image, layout).reshape(-1).view(np.uint8)
                    pixels[index, :size].copy_(self._host_buffer[region], non_blocking=True)
            except CorruptError as error:
                decode_errors[index], block_sizes[index] = str(error), 0
            start += staged_size
        return decode_errors, self._launch_decoder(
            pixels, offset_tables, block_sizes, size, dtype.itemsize
        )

    def _reserve_buffers(self, size: int) -> None:
        """Grow both staging buffers to at least `size` bytes."""
        if len(self._host_buffer) < size:
            size = 1 << (size - 1).bit_length()  # pinning is slow, so it must be rare
            self._host_buffer = self._gpu.allocate_pinned(size)
            self._device_buffer = self._gpu.allocate_tensor(torch.uint8, size)

    def _launch_decoder(
        self,
        pixels: torch.Tensor,
        offset_tables: dict[int, np.ndarray],
        block_sizes: np.ndarray,
        size: int,
        item_size: int,
    ) -> torch.Tensor:
        """Queue the decoding of the staged frames into `pixels`; return their corruption flags.

        `offset_tables` maps a frame's index to its block offsets, and `size` is a frame's decoded
        size in bytes.
        """
        gpu = self._gpu
        is_corrupt = gpu.upload_array(np.zeros_like(block_sizes))
        if offset_tables:
            offsets = np.zeros((len(block_sizes), max(map(len, offset_tables.values()))), np.int64)
            for index, table in offset_tables.items():
                offsets[index, : len(table)] = table
            planes = gpu.allocate_tensor(torch.uint8, self._warp_count, int(block_sizes.max()))
            planes = planes[: offsets.size]
            staged = self._device_buffer, gpu.upload_array(offsets), gpu.upload_array(block_sizes)
            words = pixels.view(torch.int64)
            gpu.launch_kernel(
                decode_frames, len(planes), *staged, size, item_size, planes, words, is_corrupt
            )
        return is_corrupt


def _get_gpu_block_size(image: Image, layout: TileLayout) -> int:
    """Return the block size of `image` if the GPU can decode it, or 0 if the CPU must.

    Raises ValueError if its shape or dtype differs from the setup's.
    """
    setup = layout.setup
    if (image.shape, image.dtype) != (setup.shape, setup.dtype):  # the kernels skip bounds checks
        raise ValueError(f"the layout is for {setup.shape} frames of {setup.dtype}")
    needs_no_conversion = get_kernel_dtype(setup) == image.dtype and not setup.flag_values
    if image.encoding is not Encoding.BSLZ4 or not needs_no_conversion or image.dtype.itemsize > 4:
        return 0
    try:
        validate_size(image)
        block_size = read_block_size(image)
    except CorruptError:
        return 0
    return block_size if block_size <= _MAX_BLOCK_BYTES else 0
