"""Timing stored frames: in memory, through the Python API, and through `replay`."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from typing import Any

import msgspec

from hitfinder.bench import workload
from hitfinder.bench.result import Result, Trial
from hitfinder.errors import HitfinderError
from hitfinder.transport.process import SINGLE_THREAD_ENVIRONMENT

__all__ = ["time_probes", "time_replay"]

_MAX_FILE_BYTES = 4e9


def time_probes(interface: str, trial: Trial) -> Result:
    """Time `interface` in `trial.worker_count` processes, started together once all are warm.

    A process that fails raises an error that quotes its log.
    """
    worker_trial = msgspec.structs.replace(
        trial, frame_count=max(trial.frame_count // trial.worker_count, 1)
    )
    command = [
        sys.executable,
        "-m",
        "hitfinder.bench.probe",
        interface,
        msgspec.json.encode(worker_trial).decode(),
    ]
    log_path = trial.scratch_directory / "probes.log"
    with log_path.open("w") as log_file, ExitStack() as stack:
        probes: list[Any] = []
        for worker_index in range(trial.worker_count):
            pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": log_file}
            probe = subprocess.Popen(
                [*command, str(worker_index)], env=os.environ | SINGLE_THREAD_ENVIRONMENT, **pipes
            )
            probes.append(stack.enter_context(probe))
            stack.callback(probe.kill)
        if not all(probe.stdout.readline() for probe in probes):
            raise _build_failure_error(log_path)
        for probe in probes:
            probe.stdin.close()
        outputs = [probe.stdout.read() for probe in probes]
    if not all(outputs):
        raise _build_failure_error(log_path)
    sys.stderr.write(log_path.read_text())  # such as why a GPU was not used
    return _merge_results([msgspec.json.decode(output, type=Result) for output in outputs])


def time_replay(trial: Trial) -> Result:
    """Time `hitfinder replay` for `trial`, on an input file that is in the page cache."""
    images = workload.read_images(trial.run_path)
    input_path, output_directory = (
        trial.scratch_directory / "long.cxi",
        trial.scratch_directory / "out",
    )
    max_frame_count = int(_MAX_FILE_BYTES * len(images) / sum(len(image.data) for image in images))
    order = workload.iter_shuffled_indices(len(images), min(trial.frame_count, max_frame_count))
    workload.write_images(input_path, images, order)
    with input_path.open("rb") as file:
        os.fsync(file.fileno())  # so that write-back does not overlap the timing
    options = [
        "-o",
        str(output_directory),
        "--workers",
        str(trial.worker_count),
        "--device",
        trial.device,
    ]
    options += ["--geometry", trial.geometry_path] if trial.geometry_path else []
    command = [sys.executable, "-m", "hitfinder", "replay", str(input_path), *options]
    log_path, launch_time = trial.scratch_directory / "replay.log", time.time()
    with log_path.open("w") as log_file:
        if subprocess.run(command, stdout=log_file, stderr=log_file).returncode:
            raise _build_failure_error(log_path)
    summary = json.loads((output_directory / "summary.json").read_text())
    timing, verdicts = summary["timing"], summary["verdicts"]
    run_start_time = (output_directory / "summary.json").stat().st_mtime - timing["total_s"]
    shutil.rmtree(output_directory)
    input_path.unlink()
    return Result(
        interface="replay",
        frame_count=timing["frames"],
        duration_s=timing["judging_s"],
        worker_count=timing["workers"],
        device=timing["device"],
        latency_ms=timing["latency_ms"],
        # The stage `observe` belongs to start-up.
        stage_s={
            stage: seconds for stage, seconds in timing["stage_s"].items() if stage != "observe"
        },
        memory_bytes=timing["worker_memory_bytes"],
        kept_count=verdicts["hit"] + verdicts["maybe"],
        unclassified_count=verdicts["unclassified"] + verdicts["corrupt"],
        first_verdict_s=run_start_time - launch_time + timing["startup_s"],
    )


def _merge_results(results: list[Result]) -> Result:
    """Combine the `results` of concurrent workers; the slowest sets the duration and latencies."""
    stage_seconds: Counter[str] = Counter()
    for result in results:
        stage_seconds.update(result.stage_s)
    return msgspec.structs.replace(
        max(results, key=lambda result: result.duration_s),
        frame_count=sum(result.frame_count for result in results),
        worker_count=len(results),
        device="+".join(sorted({result.device for result in results})),
        stage_s=dict(stage_seconds),
        memory_bytes=max(result.memory_bytes for result in results),
        kept_count=sum(result.kept_count for result in results),
        unclassified_count=sum(result.unclassified_count for result in results),
    )


def _build_failure_error(log_path: Path) -> HitfinderError:
    """Return an error that quotes the last line of a failed process's log at `log_path`."""
    last_line = (log_path.read_text().strip() or "a process was killed").splitlines()[-1]
    return HitfinderError(f"the benchmark failed: {last_line.removeprefix('hitfinder: ')}")
