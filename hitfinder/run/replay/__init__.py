"""Classifying and storing frames from files."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from hitfinder.config import Config
from hitfinder.monitor.counters import RunCounters
from hitfinder.run.controls import RunControls
from hitfinder.run.launch import prespawn_workers
from hitfinder.transport.process import count_available_cores

if TYPE_CHECKING:
    from hitfinder.run.summary import Summary

__all__ = ["run_replay"]

_MIN_PIXELS_PER_WORKER = 2**29  # about a second of work; for less, a worker only costs memory
_MAX_DEFAULT_WORKERS = 16


def run_replay(
    inputs: Sequence[Path],
    output_directory: Path,
    config: Config | None = None,
    *,
    scheduler: str | None = None,
    controls: RunControls | None = None,
) -> "Summary":
    """Process each frame of `inputs` that `output_directory` has not logged; return the summary.

    The work runs on the Dask `scheduler` if one is given, and otherwise in local processes.
    """
    start_time, config, controls = time.time(), config or Config(), controls or RunControls()
    inputs = [Path(path).absolute() for path in inputs]
    min_worker_count = 0 if scheduler else config.workers.count or 1
    with prespawn_workers(min_worker_count) as children, ExitStack() as stack:
        # Imported only now, so that these slow imports overlap with the workers' own.
        from hitfinder.classify import compute_model_hash
        from hitfinder.run.messages import ReplaySource
        from hitfinder.run.recorder import open_recorder
        from hitfinder.run.replay.coordinator import ReplayCoordinator, ReplayExecutor
        from hitfinder.run.replay.dask_executor import DaskExecutor, connect_to_scheduler
        from hitfinder.run.replay.local_executor import LocalExecutor
        from hitfinder.run.replay.plan import build_plan
        from hitfinder.run.replay.resume import prepare_resume
        from hitfinder.run.worker_pool import WorkerPool

        pool = stack.enter_context(WorkerPool(config, children))
        counters = RunCounters(model_hash=compute_model_hash(config.model), start_time=start_time)
        plan = build_plan(inputs, config)
        client = stack.enter_context(connect_to_scheduler(scheduler)) if scheduler else None
        recorder = stack.enter_context(
            open_recorder(
                output_directory,
                plan.config,
                counters,
                is_live=False,
                on_progress=controls.on_progress,
                prepare_directory=partial(prepare_resume, plan, counters.model_hash),
                kill_workers=pool.kill_workers,
            )
        )
        coordinator = ReplayCoordinator(plan, recorder, controls)
        counters.expected = coordinator.remaining_count
        source = ReplaySource(tuple(inputs), plan.input_hash)
        executor: ReplayExecutor
        if scheduler:
            executor = DaskExecutor(client, source, recorder, controls)
        else:
            remaining_pixels = plan.pixel_count * coordinator.remaining_count / plan.frame_count
            recorder.worker_count = config.workers.count or _choose_worker_count(remaining_pixels)
            executor = LocalExecutor(pool, source, recorder, controls)
        return coordinator.run(executor)


def _choose_worker_count(pixel_count: float) -> int:
    """Return how many workers are worth starting for `pixel_count` pixels of input."""
    useful_count = ceil(pixel_count / _MIN_PIXELS_PER_WORKER)
    return max(min(useful_count, count_available_cores(), _MAX_DEFAULT_WORKERS), 1)
