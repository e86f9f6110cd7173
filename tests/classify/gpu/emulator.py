"""An emulator of the CUDA driver, which runs the GPU's kernels compiled for the host CPU.

Lanes run serially, and warps run in reverse order because a GPU guarantees no order.
"""

import ctypes
from functools import cache

import llvmlite.binding as llvm
import pytest
import torch
from cuda.bindings import driver as cuda

from hitfinder.classify.gpu.backend import GpuBackend
from hitfinder.classify.gpu.compiler import get_compiled_directory, link_kernels
from hitfinder.classify.gpu.driver import Gpu
from hitfinder.classify.gpu.network import GpuNetwork
from hitfinder.classify.pixels.cpu import CpuBackend

SUCCESS, ILLEGAL_ADDRESS = cuda.CUresult.CUDA_SUCCESS, cuda.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")
GPUS = ["emulated", pytest.param("cuda", marks=needs_gpu)]

_CPU_SUPPORT_IR = """
@warp = external global i64
define i64 @hitfinder_warp() {
  %warp = load i64, i64* @warp
  ret i64 %warp
}
define i64 @hitfinder_first_lane() { ret i64 0 }
define i64 @hitfinder_last_lane() { ret i64 31 }
define void @hitfinder_synchronise() { ret void }
"""
_WARP = ctypes.c_int64()


@cache
def _compile_for_cpu():
    llvm.add_symbol("warp", ctypes.addressof(_WARP))
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        opt=1, jit=True
    )
    source = (get_compiled_directory() / "kernels.ll").read_text().replace("ptx_kernel ", "")
    module = link_kernels(source, _CPU_SUPPORT_IR, machine)
    argument_counts = {
        function.name: len(list(function.arguments)) for function in module.functions
    }
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine, argument_counts


class EmulatedDriver:
    """The functions of `cuda.bindings.driver` that `Gpu` calls. Set `status` to inject an error."""

    def __init__(self):
        self.functions, self.context_depth, self.status = {}, 0, SUCCESS
        self.pinned = {}

    def cuInit(self, flags):
        return (SUCCESS,)

    def cuDeviceGet(self, index):
        return SUCCESS, cuda.CUdevice(index)

    def cuDevicePrimaryCtxRetain(self, device):
        return SUCCESS, cuda.CUcontext(1)

    def cuDeviceGetAttribute(self, attribute, device):
        assert attribute == cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        return SUCCESS, 132  # as on an H100

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, block_size, shared_bytes):
        assert function in self.functions
        assert (self.context_depth, block_size, shared_bytes) == (1, 32, 0)
        return SUCCESS, 28

    def cuMemHostAlloc(self, size, flags):
        assert self.context_depth == 1
        memory = torch.empty(size, dtype=torch.uint8)
        self.pinned[memory.data_ptr()] = memory
        return SUCCESS, memory.data_ptr()

    def cuMemFreeHost(self, address):
        del self.pinned[address]
        return (self.status,)

    def cuCtxPushCurrent(self, context):
        self.context_depth += 1
        return (SUCCESS,)

    def cuCtxPopCurrent(self):
        self.context_depth -= 1
        return SUCCESS, cuda.CUcontext(1)

    def cuModuleLoadData(self, ptx):
        assert self.context_depth == 1
        return SUCCESS, ptx

    def cuModuleGetFunction(self, ptx, name):
        assert b".entry " + name + b"(" in ptx
        engine, argument_counts = _compile_for_cpu()
        address = engine.get_function_address(name.decode())
        argument_types = [ctypes.c_uint64] * argument_counts[name.decode()]
        self.functions[address] = ctypes.CFUNCTYPE(None, *argument_types)(address)
        return SUCCESS, address

    def cuLaunchKernel(self, function, warp_count, *arguments):
        *sizes, _, pointers, extra = arguments
        assert (self.context_depth, sizes, extra) == (1, [1, 1, 32, 1, 1, 0], 0)
        kernel = self.functions[function]
        pointers = ctypes.cast(pointers, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)))
        words = [ctypes.c_uint64(pointers[i][0]) for i in range(len(kernel.argtypes))]
        for _WARP.value in reversed(range(warp_count if self.status == SUCCESS else 0)):
            kernel(*words)
        return (self.status,)


class EmulatedGpu(Gpu):
    def __init__(self):
        self.driver = EmulatedDriver()
        super().__init__(torch.device("cpu", 0), self.driver)

    def allocate_tensor(self, dtype, *shape):
        """Return a tensor filled with a poison value, to expose reads of unwritten memory."""
        tensor = super().allocate_tensor(dtype, *shape)
        tensor.reshape(-1).view(torch.uint8)[: 1 << 20] = 0xEE
        return tensor

    def get_total_memory(self):
        return 2**28  # so that the tests' batches come in several parts

    def get_stream(self):
        return 0


class EmulatedNetwork(GpuNetwork):
    """The GPU's patch network in half precision on the CPU, without CUDA graphs."""

    def _capture_graph(self, size):
        out = self._run_network(1).expand(size, -1).clone()
        return lambda: out.copy_(self._run_network(size)), out


@cache
def get_backend(device):
    """Return the shared backend of `device`: "cpu", "emulated" or "cuda"."""
    if device == "cuda":
        return GpuBackend(Gpu(torch.device("cuda", 0)))
    return CpuBackend() if device == "cpu" else GpuBackend(EmulatedGpu())
