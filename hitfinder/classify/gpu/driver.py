"""Launching the kernels on torch's tensors, through the CUDA driver API of `cuda-bindings`."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver as cuda

from hitfinder.classify.gpu.compiler import flatten_arguments, get_compiled_directory
from hitfinder.classify.gpu.kernels import KERNELS
from hitfinder.classify.gpu.warp import LANES

__all__ = ["Gpu"]


class Gpu:
    """The torch `device` with the kernels loaded. Work is queued on torch's current stream.

    `driver` provides the driver API's functions. Methods raise RuntimeError if one of them fails.
    """

    def __init__(self, device: torch.device, driver: Any = cuda) -> None:
        self.device, self._driver = device, driver
        ptx = (get_compiled_directory() / "kernels.ptx").read_bytes()
        _call_driver(driver.cuInit, 0)
        handle = _call_driver(driver.cuDeviceGet, device.index)
        self._context = _call_driver(driver.cuDevicePrimaryCtxRetain, handle)  # shared with torch
        attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self._multiprocessor_count = _call_driver(driver.cuDeviceGetAttribute, attribute, handle)
        with self._push_context():
            module = _call_driver(driver.cuModuleLoadData, ptx + b"\0")
            self._functions = {
                kernel: _call_driver(driver.cuModuleGetFunction, module, kernel.__name__.encode())
                for kernel in KERNELS
            }

    def launch_kernel(self, kernel: Any, warp_count: int, *arguments: Any) -> None:
        """Queue `kernel` with `arguments` on `warp_count` thread blocks of one warp each."""
        if not warp_count:
            return
        words = np.array(list(flatten_arguments(KERNELS[kernel], arguments)), np.uint64)
        pointers = words.ctypes.data + 8 * np.arange(len(words), dtype=np.uint64)
        grid, block, shared_bytes = (warp_count, 1, 1), (LANES, 1, 1), 0
        configuration = *grid, *block, shared_bytes, self.get_stream()
        launch, function = self._driver.cuLaunchKernel, self._functions[kernel]
        with self._push_context():
            _call_driver(launch, function, *configuration, pointers.ctypes.data, 0)

    def count_resident_warps(self, kernel: Any) -> int:
        """Return how many warps of `kernel` the GPU executes concurrently."""
        get_occupancy = self._driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        with self._push_context():
            blocks_per_multiprocessor = _call_driver(
                get_occupancy, self._functions[kernel], LANES, 0
            )
        return blocks_per_multiprocessor * self._multiprocessor_count

    def allocate_tensor(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        """Return an uninitialised tensor of `dtype` and `shape` on the GPU."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def allocate_pinned(self, size: int) -> torch.Tensor:
        """Return `size` bytes of page-locked host memory, which is freed with its last view.

        torch's allocator is not used, because it aborts the process if it frees such memory after
        a GPU error.
        """
        with self._push_context():
            address = int(_call_driver(self._driver.cuMemHostAlloc, size, 0))
        memory = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(memory, self._free_pinned, address).atexit = False  # threads may use it
        return torch.frombuffer(memory, dtype=torch.uint8)

    def upload_array(self, array: np.ndarray) -> torch.Tensor:
        """Return a copy of `array` on the GPU, without waiting for the work queued there."""
        return torch.from_numpy(np.array(array, order="C")).to(self.device, non_blocking=True)

    def download_tensor(self, tensor: torch.Tensor) -> np.ndarray:
        """Return a host copy of `tensor`. Unless it is empty, this waits for all queued work."""
        return tensor.to("cpu", copy=True).numpy()

    def get_total_memory(self) -> int:
        """Return the size of the GPU's memory in bytes."""
        return torch.cuda.get_device_properties(self.device).total_memory

    def get_stream(self) -> int:
        """Return the driver's handle of torch's current stream."""
        return torch.cuda.current_stream(self.device).cuda_stream

    def _free_pinned(self, address: int) -> None:
        with suppress(RuntimeError), self._push_context():  # after a GPU error, every call fails
            _call_driver(self._driver.cuMemFreeHost, address)

    @contextmanager
    def _push_context(self) -> Iterator[None]:
        """Make the GPU's primary context current in this thread, within the `with` block."""
        _call_driver(self._driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            _call_driver(self._driver.cuCtxPopCurrent)


def _call_driver(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the output of the driver's `function`, or None. Raise RuntimeError if it fails."""
    status, *outputs = function(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return outputs[0] if outputs else None
