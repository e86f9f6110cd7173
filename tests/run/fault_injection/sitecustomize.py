"""On the PYTHONPATH of a worker or the relay, injects the fault named in the file $FAULT_FILE."""

import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

FAULT_PATH = Path(os.environ["FAULT_FILE"])


def raise_during_fault(owner, method_name, fault_name):
    original = getattr(owner, method_name)

    def call_or_raise(*arguments, **options):
        if FAULT_PATH.read_text() == fault_name:
            raise ValueError(f"injected {fault_name}")
        return original(*arguments, **options)

    setattr(owner, method_name, call_or_raise)


def patch_worker():
    from numba.core.compiler_lock import global_compiler_lock

    from hitfinder.classify import Classifier, fallback
    from hitfinder.classify.engine import create_cpu_engine
    from hitfinder.classify.pixels.cpu import CpuBackend
    from hitfinder.monitor.collector import PlotDataCollector
    from hitfinder.store.writer import FrameWriter

    original_judge = Classifier.judge

    def judge(self, images, *arguments, **options):
        while (fault_name := FAULT_PATH.read_text()) == "hang":
            time.sleep(0.02)
        if fault_name == "raise":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if fault_name == "compile":
            with global_compiler_lock:
                time.sleep(8)
            FAULT_PATH.write_text("")
        if fault_name == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault_name == "slow":
            time.sleep(0.01 * len(images))
        return original_judge(self, images, *arguments, **options)

    class FailingBackend(CpuBackend):
        pass

    def select_engine(settings, worker_index, scanner, on_fault):
        """Return a fallback whose primary engine raises during the fault "gpu"."""
        cpu_engine = create_cpu_engine(settings.name, scanner)
        primary_engine = replace(cpu_engine, device="cuda:0", backend=FailingBackend())
        return fallback.FallbackEngine(primary_engine, cpu_engine, on_fault)

    Classifier.judge = judge
    fallback.select_engine = select_engine
    raise_during_fault(FailingBackend, "load_frames", "gpu")
    raise_during_fault(FrameWriter, "write_frame", "writer_error")
    raise_during_fault(PlotDataCollector, "record_frame", "preview_error")


def patch_relay():
    from hitfinder.transport.receiver import StreamReceiver

    raise_during_fault(StreamReceiver, "_receive_parts", "relay_error")


if "hitfinder.run.worker_process" in sys.orig_argv:
    patch_worker()
elif "hitfinder.transport.relay" in sys.orig_argv:
    patch_relay()
