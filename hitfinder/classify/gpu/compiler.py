"""Compilation of the kernels from Python to PTX, and their calling convention.

The CPU's functions use LLVM vector types and CPU-target overloads, which numba's CUDA target cannot
compile. Using that target would mean a second copy of every kernel, and a dependency on NVIDIA's
NVVM library. Instead, numba translates the kernels to LLVM IR, LLVM's NVPTX back end emits PTX, and
NVIDIA's driver compiles that for the installed GPU.

The translation runs in a subprocess, where numba can be set not to optimise for the host CPU.
Everything that depends on numba's compile results and argument layout is in this module.
"""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import llvmlite.binding as llvm
import numba

from hitfinder.classify.gpu.kernels import KERNELS
from hitfinder.classify.gpu.warp import EXTERNAL_SYMBOLS
from hitfinder.jit import get_cache_directory, hash_module_source

__all__ = ["MIN_COMPUTE_CAPABILITY", "flatten_arguments", "get_compiled_directory", "link_kernels"]

MIN_COMPUTE_CAPABILITY = (7, 0)  # older GPUs cannot synchronise the lanes of a warp

_GENERIC_TARGET_ENVIRONMENT = {
    "NUMBA_OPT": "0",
    "NUMBA_CPU_NAME": "generic",
    "NUMBA_BOUNDSCHECK": "0",
}
_TRIPLE = "nvptx64-nvidia-cuda"
_GPU_SUPPORT_IR = """
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare void @llvm.nvvm.bar.warp.sync(i32)
declare float @llvm.sqrt.f32(float)
declare float @llvm.floor.f32(float)
define float @sqrtf(float %x) {
  %y = call float @llvm.sqrt.f32(float %x)
  ret float %y
}
define float @floorf(float %x) {
  %y = call float @llvm.floor.f32(float %x)
  ret float %y
}
define i64 @hitfinder_warp() {
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %warp = zext i32 %block to i64
  ret i64 %warp
}
define i64 @hitfinder_first_lane() {
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %lane = zext i32 %thread to i64
  ret i64 %lane
}
define i64 @hitfinder_last_lane() {
  %lane = call i64 @hitfinder_first_lane()
  ret i64 %lane
}
define void @hitfinder_synchronise() convergent {
  call void @llvm.nvvm.bar.warp.sync(i32 -1)
  ret void
}
"""
_FINGERPRINT = hash_module_source("hitfinder.classify.gpu.compiler")


def get_compiled_directory() -> Path:
    """Return the cache directory with `kernels.ptx` and its source `kernels.ll`.

    They are compiled on first use. Raises RuntimeError if that fails.
    """
    directory = get_cache_directory() / f"gpu-{_FINGERPRINT}"
    if not directory.exists():
        with TemporaryDirectory(dir=get_cache_directory()) as scratch:
            build_directory = Path(scratch) / "draft"
            command = [sys.executable, "-P", "-m", __name__, str(build_directory)]
            paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
            process = subprocess.run(
                command,
                env=os.environ | _GENERIC_TARGET_ENVIRONMENT | paths,
                capture_output=True,
                text=True,
            )
            if process.returncode:
                error_text = " ".join(process.stderr.split())[-300:]
                raise RuntimeError(f"the GPU kernels did not compile: {error_text}")
            try:
                build_directory.rename(directory)
            except OSError:
                if not directory.exists():  # else another worker was faster
                    raise
    return directory


def link_kernels(source: str, support: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Return the kernels' IR `source` linked with the IR `support` and optimised for `machine`."""
    module = llvm.parse_assembly(source)
    support_module = llvm.parse_assembly(support)
    for part in (module, support_module):
        part.triple, part.data_layout = machine.triple, str(machine.target_data)
    module.link_in(support_module)
    entries = {kernel.__name__ for kernel in KERNELS}
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in entries:
            value.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def flatten_arguments(argument_types: Any, arguments: Sequence[Any]) -> Iterator[int]:
    """Yield the 64-bit words that pass `arguments` (tensors, integers or tuples) to a kernel.

    Raises TypeError if a tensor does not match its entry in `argument_types`.
    """
    for argument_type, value in zip(argument_types, arguments, strict=True):
        if isinstance(argument_type, numba.types.BaseTuple):
            yield from flatten_arguments(argument_type, value)
        elif isinstance(argument_type, numba.types.Array):
            actual = str(value.dtype).removeprefix("torch."), value.ndim, value.is_contiguous()
            if actual != (argument_type.dtype.name, argument_type.ndim, True):
                raise TypeError(f"expected {argument_type}, got (dtype, ndim, contiguous) {actual}")
            item_size = value.element_size()
            yield from (0, 0, value.numel(), item_size, value.data_ptr(), *value.shape)
            yield from (stride * item_size for stride in value.stride())
        else:
            yield value


def _translate_kernels() -> str:
    """Return the kernels as LLVM IR, with entry points that take numba's flattened arguments."""
    for symbol in EXTERNAL_SYMBOLS:  # numba also links code for the CPU, which never runs
        llvm.add_symbol(
            symbol, ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value
        )
    options: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    linked, entries = None, ["declare i64 @hitfinder_warp()"]
    for kernel, arguments in KERNELS.items():
        signature = numba.void(numba.int64, *arguments)
        function: Any = numba.njit(signature, error_model="numpy", **options)(kernel)
        (result,) = function.overloads.values()
        module = llvm.parse_assembly(result.library.get_llvm_str())
        mangled_name = result.fndesc.mangled_name
        result_type, error_type, _, *parameter_types = (
            str(a.type) for a in module.get_function(mangled_name).arguments
        )
        parameters = ", ".join(
            f"{parameter_type} %a{n}" for n, parameter_type in enumerate(parameter_types)
        )
        entries.append(f"""
define ptx_kernel void @{kernel.__name__}({parameters}) {{
  %result = alloca i64
  %error = alloca i64
  %returned = bitcast i64* %result to {result_type}
  %raised = bitcast i64* %error to {error_type}
  %warp = call i64 @hitfinder_warp()
  call i32 @"{mangled_name}"({result_type} %returned, {error_type} %raised, i64 %warp, {parameters})
  ret void
}}""")
        if linked is None:
            linked = module
        else:
            linked.link_in(module)
    inlined = re.sub(r"(?m)^(define .*) \{$", r"\1 alwaysinline {", str(linked))
    return "\n".join([inlined, *entries])


def _compile_kernels(directory: Path) -> None:
    """Create `directory`, and write `kernels.ll` and `kernels.ptx` into it."""
    source = _translate_kernels()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = "sm_{}{}".format(*MIN_COMPUTE_CAPABILITY)
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(architecture, "+ptx70", opt=3)
    module = link_kernels(source, _GPU_SUPPORT_IR, machine)
    undefined = [f.name for f in module.functions if f.is_declaration and f.name[:5] != "llvm."]
    if undefined:
        raise SystemExit(f"the kernels call {', '.join(undefined)}, which a GPU lacks")
    directory.mkdir()
    (directory / "kernels.ll").write_text(source)
    (directory / "kernels.ptx").write_text(machine.emit_assembly(module))


if __name__ == "__main__":
    _compile_kernels(Path(sys.argv[1]))
