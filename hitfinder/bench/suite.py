"""Running the requested benchmarks on one set of frames, and printing their results."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from hitfinder.bench import report, workload
from hitfinder.bench.offline import time_probes, time_replay
from hitfinder.bench.result import Result, Trial
from hitfinder.bench.streaming import time_live
from hitfinder.errors import InputError
from hitfinder.frame import Image
from hitfinder.transport.process import count_available_cores

__all__ = ["SWEEP", "choose_device", "run_benchmarks"]

SWEEP = [
    workload.SimulatedWorkload(),
    *(workload.SimulatedWorkload(megapixels=size) for size in (1, 16)),
    *(workload.SimulatedWorkload(dtype=dtype) for dtype in ("uint32", "float32")),
    *(workload.SimulatedWorkload(crystal_share=share) for share in (0.01, 1)),
]

_PIXELS_PER_WORKER = {"cpu": 4e9, "cuda": 2e10}  # a few seconds' work
_WORKERS_PER_GPU = 16  # a frame's host-side work takes longer than its GPU work


def choose_device(requested_device: str) -> tuple[str, str]:
    """Resolve `requested_device` to "cpu" or "cuda"; return it and a description of the machine.

    Raises InputError if "cuda" is requested and there is no GPU.
    """
    if requested_device != "cpu":
        import torch

        if torch.cuda.is_available():
            gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
            return "cuda", f"{report.describe_machine()}, {gpus}"
    if requested_device == "cuda":
        raise InputError("torch finds no CUDA GPU on this machine; use --device cpu")
    return "cpu", report.describe_machine()


def _choose_worker_count(interface: str, device: str) -> int:
    """Return the default number of workers for `interface` on `device`."""
    if device == "cpu":
        return 1
    import torch

    max_count = min(count_available_cores(), _WORKERS_PER_GPU * torch.cuda.device_count())
    return max_count if interface == "memory" else max(max_count // 2, 1)  # leave cores for I/O


def run_benchmarks(
    name: str,
    images: Sequence[Image],
    trial: Trial,
    interfaces: Sequence[str],
    rate_hz: float | None,
) -> dict[str, Any]:
    """Time `images` through each of `interfaces`; print the results and return them for JSON.

    `name` describes the images, and `rate_hz` is the detector's frame rate, if known. A frame or
    worker count of 0 in `trial` selects a default.
    """
    (rows, columns), frame_bytes = images[0].shape, images[0].decoded_bytes
    compression_ratio = frame_bytes * len(images) / sum(len(image.data) for image in images)
    frames_per_worker = max(
        round(_PIXELS_PER_WORKER[trial.device] / max(rows * columns, 1e6), -2), 200
    )
    print(
        f"\n{name}: {rows} x {columns} {images[0].dtype}, "
        f"compressed {compression_ratio:.1f} times\n"
    )
    workload.write_images(Path(trial.run_path), images, range(len(images)))
    results: list[Result] = []
    for interface in interfaces:
        worker_count = trial.worker_count or _choose_worker_count(interface, trial.device)
        sized_trial = replace(
            trial,
            worker_count=worker_count,
            frame_count=trial.frame_count or int(frames_per_worker) * worker_count,
        )
        results += _time_interface(interface, sized_trial, rate_hz)
    print(
        *report.format_tables(results, frame_bytes),
        *report.format_worker_estimate(results, rate_hz),
        sep="\n",
        flush=True,
    )
    return {
        "frames": name,
        "shape": [rows, columns],
        "dtype": str(images[0].dtype),
        "compression": compression_ratio,
        "results": [
            to_builtins(result) | {"frames_per_s": result.frames_per_s} for result in results
        ],
    }


def _time_interface(interface: str, trial: Trial, rate_hz: float | None) -> Iterator[Result]:
    """Yield the results of `trial` through `interface`; `rate_hz` applies to "live" only."""
    if interface == "memory":
        yield time_probes(interface, trial)
    elif interface == "api":  # in one process, like a user's script
        single_trial = replace(
            trial,
            worker_count=1,
            frame_count=min(max(trial.frame_count // trial.worker_count, 1), 1000),
        )
        yield from (time_probes(variant, single_trial) for variant in ("api", "api in batches"))
    elif interface == "replay":
        yield time_replay(trial)
    else:
        yield from time_live(trial, rate_hz)
