"""Selection of the engine, and the fallback from a failed GPU to the CPU.

Drivers and compilers can raise any exception, so the handlers here catch `Exception`.
"""

from collections.abc import Callable, Sequence

import torch

from hitfinder.classify.engine import Engine, EngineResult, create_cpu_engine
from hitfinder.classify.scan import Scan
from hitfinder.classify.scanner import Scanner
from hitfinder.classify.verification import assert_scans_match, run_self_test
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Context
from hitfinder.errors import InputError
from hitfinder.frame import Image

__all__ = ["FallbackEngine", "select_engine"]

AUDIT_INTERVAL = 2000  # frames


class FallbackEngine:
    """Runs `gpu_engine` until it fails, and `cpu_engine` from then on. Neither is modified.

    The GPU fails if it raises, or if an audit finds that its scan differs from the CPU's. One frame
    is audited per `audit_interval` frames, and after each change of shape or dtype. `on_fault` is
    called once, with a message that gives the cause.
    """

    def __init__(
        self,
        gpu_engine: Engine,
        cpu_engine: Engine,
        on_fault: Callable[[str], None],
        audit_interval: int = AUDIT_INTERVAL,
    ) -> None:
        self._active_engine, self._cpu_engine = gpu_engine, cpu_engine
        self._on_fault, self._audit_interval = on_fault, audit_interval
        self._audited_format: object = None
        self._frames_since_audit = 0
        self.batch_size = gpu_engine.batch_size

    @property
    def device(self) -> str:
        """The device of the engine that is in use."""
        return self._active_engine.device

    def predict_frames(self, images: Sequence[Image], context: Context) -> EngineResult:
        """Return the result for `images` under `context`. A GPU failure switches to the CPU."""
        if self._active_engine is self._cpu_engine:
            return self._cpu_engine.predict_frames(images, context)
        try:
            result = self._active_engine.predict_frames(images, context)
            self._audit_if_due(images, context, result.batch.scans[-1])
        except Exception as error:  # noqa: BLE001
            # If the CPU raises too, the input is at fault and the GPU stays in use.
            result = self._cpu_engine.predict_frames(images, context)
            message = f"{self.device} failed ({_summarise_error(error)}); using the slower CPU"
            self._active_engine = self._cpu_engine
            self._on_fault(message)
        return result

    def _audit_if_due(self, images: Sequence[Image], context: Context, last_scan: Scan) -> None:
        """Raise RuntimeError if an audit is due and the CPU's scan of the last image differs."""
        self._frames_since_audit += len(images)
        frame_format = context.setup.shape, context.setup.dtype
        if frame_format != self._audited_format or self._frames_since_audit >= self._audit_interval:
            self._audited_format, self._frames_since_audit = frame_format, 0
            _, (cpu_scan,), _ = self._cpu_engine.scanner.scan_images(images[-1:], context)
            assert_scans_match(last_scan, cpu_scan)


def select_engine(
    settings: ModelSettings, worker_index: int, scanner: Scanner, on_fault: Callable[[str], None]
) -> Engine | FallbackEngine:
    """Return the CPU engine, or a GPU engine with a CPU fallback, as `settings.device` asks.

    `worker_index` selects among the GPUs. If the GPU cannot be opened or fails its self-test,
    device "cuda" raises InputError, and "auto" calls `on_fault` and returns the CPU engine.
    """
    cpu_engine = create_cpu_engine(settings.name, scanner)
    if settings.device == "cpu":
        return cpu_engine
    if not torch.cuda.is_available():
        if settings.device == "cuda":
            raise InputError("torch finds no CUDA GPU on this machine; use --device cpu")
        return cpu_engine
    try:
        from hitfinder.classify.gpu.engine import create_gpu_engine  # imports cuda-bindings

        gpu_engine = create_gpu_engine(cpu_engine, worker_index)
        run_self_test(gpu_engine, cpu_engine)
    except Exception as error:
        message = f"the GPU is unusable ({_summarise_error(error)})"
        if settings.device == "cuda":
            raise InputError(f"{message}; use --device cpu") from error
        on_fault(f"{message}; using the slower CPU")
        return cpu_engine
    return FallbackEngine(gpu_engine, cpu_engine, on_fault)


def _summarise_error(error: Exception) -> str:
    """Return the first line of `error`; CUDA errors continue with debugging advice."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
