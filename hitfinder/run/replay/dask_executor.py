"""Running a replay's tasks on a Dask cluster that shares the file system.

Dask may run a task twice, and a worker that it has given up on may still be writing. So each
attempt writes its own files in a staging directory, and only the attempt whose result reaches the
supervisor is moved into the output directory and logged.
"""

import logging
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any, NamedTuple

from hitfinder.errors import HitfinderError, InputError, format_exception
from hitfinder.monitor.counters import Fault
from hitfinder.monitor.logs import log
from hitfinder.run.controls import RunControls
from hitfinder.run.messages import (
    SAMPLE_ACTIONS,
    FrameObserved,
    FrameSurveyed,
    ReplaySource,
    SampleResult,
    SetContext,
    Task,
    TaskAction,
    TrialsCompleted,
    WorkerFailed,
    WorkerMessage,
    WorkerReady,
    WorkerReport,
)
from hitfinder.run.recorder import RunRecorder
from hitfinder.run.replay.dask_worker import CLUSTER_ADVICE, STAGING_DIRECTORY, run_dask_task
from hitfinder.serialization import deserialize, serialize
from hitfinder.store.file_io import translate_write_errors, write_atomic

__all__ = ["DaskExecutor", "connect_to_scheduler"]

_CONNECT_TIMEOUT_S = 10
_TASKS_PER_THREAD = 4  # so that a lost or slow Dask thread delays little
_MIN_TASK_FRAMES, _MAX_TASK_FRAMES = 8, 1000
_POLL_INTERVAL_S = 0.02


def connect_to_scheduler(address: str) -> Any:
    """Return a Dask client for `address`, which may also be the path of a scheduler file.

    This also silences Dask's own log. Raises InputError if Dask is not installed or the scheduler
    does not answer.
    """
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask; pip install 'hitfinder[cluster]'") from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # its errors are reported here
    location = {"scheduler_file" if Path(address).is_file() else "address": address}
    try:
        return Client(**location, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError):
        raise InputError(
            f"no Dask scheduler answers at {address}; give its address or its scheduler file"
        ) from None


class _SubmittedTask(NamedTuple):
    future: Any
    context_path: Path  # the file that holds its `SetContext`
    task: Task


class DaskExecutor:
    """A `ReplayExecutor` on `client`. Segments overlap, so tasks are large on any cluster."""

    def __init__(
        self, client: Any, source: ReplaySource, recorder: RunRecorder, controls: RunControls
    ) -> None:
        self._client = client
        self._recorder = recorder
        self._controls = controls
        self._staging_directory = recorder.directory.path / STAGING_DIRECTORY
        self._unfinished_directory = recorder.directory.unfinished_directory
        self._submitted_tasks: deque[_SubmittedTask] = deque()
        self._results: dict[int, SampleResult] = {}
        if not client.nthreads():
            log.info("waiting for Dask workers")
        self._update_thread_count()
        self._packed_job = serialize(recorder.create_job(source))
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        with translate_write_errors(self._staging_directory):
            self._staging_directory.mkdir(exist_ok=True)

    def run_tasks(
        self, message: SetContext, action: TaskAction, indices: Sequence[int]
    ) -> dict[int, SampleResult]:
        """Submit tasks for `indices`; wait for all sampling tasks, and until few others remain."""
        # The context goes in a file, because data scattered to a worker is lost with that worker.
        context_path = self._staging_directory / f"context-{secrets.token_hex(8)}"
        write_atomic(context_path, serialize(message))
        thread_count, self._results = self._update_thread_count(), {}
        max_task_count = _TASKS_PER_THREAD * thread_count
        if action in SAMPLE_ACTIONS:
            task_size = max(len(indices) // thread_count, _MIN_TASK_FRAMES)
        else:
            share = (self._recorder.counters.expected or 0) // max_task_count
            task_size = min(max(share, _MIN_TASK_FRAMES), _MAX_TASK_FRAMES)
        for start in range(0, len(indices), task_size):
            self._submit_task(context_path, Task(action, list(indices[start : start + task_size])))
        self._collect_results_until(
            lambda: (
                len(self._submitted_tasks) <= max_task_count
                and all(
                    submitted.task.action not in SAMPLE_ACTIONS
                    for submitted in self._submitted_tasks
                )
            )
        )
        return self._results

    def close(self) -> None:
        self._collect_results_until(lambda: not self._submitted_tasks)
        shutil.rmtree(self._staging_directory, ignore_errors=True)

    def _update_thread_count(self) -> int:
        """Record and return the most Dask threads that the cluster has had, at least 1."""
        current_count = sum(self._client.nthreads().values())
        self._recorder.worker_count = max(self._recorder.worker_count, current_count, 1)
        return self._recorder.worker_count

    def _submit_task(self, context_path: Path, task: Task) -> None:
        arguments = self._packed_job, str(context_path), serialize(task)
        priority = int(task.action in SAMPLE_ACTIONS)  # the next segment waits for these
        future = self._client.submit(run_dask_task, *arguments, pure=False, priority=priority)
        self._submitted_tasks.append(_SubmittedTask(future, context_path, task))

    def _collect_results_until(self, is_done: Callable[[], bool]) -> None:
        """Commit the results of finished tasks until `is_done()` or a stop request.

        A "classify" task that killed its workers is resubmitted to store its frames unclassified.
        """
        while not is_done() and not self._controls.stop_count:
            for _ in range(len(self._submitted_tasks)):
                future, context_path, task = submitted = self._submitted_tasks.popleft()
                if not future.done():
                    self._submitted_tasks.append(submitted)
                    continue
                if (packed_messages := self._get_result(future, task)) is not None:
                    self._commit_result(packed_messages)
                elif task.action == "classify":
                    self._submit_task(context_path, Task("store_unclassified", task.indices))
                if all(other.context_path != context_path for other in self._submitted_tasks):
                    context_path.unlink()
            self._recorder.run_periodic_tasks()
            time.sleep(_POLL_INTERVAL_S)

    def _get_result(self, future: Any, task: Task) -> list[bytes] | None:
        """Return the packed messages of `task` from its finished `future`.

        If it killed every worker that ran it, record a fault and return None. Raises HitfinderError
        if the cluster failed, or if it was only to store frames.
        """
        from distributed import KilledWorker

        try:
            return future.result()
        except KilledWorker:
            if task.action == "store_unclassified":
                raise HitfinderError(
                    f"Dask workers die reading frames {task.indices[0]} to {task.indices[-1]}; "
                    "check their logs and their memory limit"
                ) from None
            description = "Dask workers died on a task"
            self._recorder.record_fault(Fault.MODEL, description, len(task.indices))
            return None
        except (CancelledError, OSError, ImportError) as error:
            cause = format_exception(error)
            raise HitfinderError(f"the cluster failed ({cause}); {CLUSTER_ADVICE}") from None

    def _commit_result(self, packed_messages: list[bytes]) -> None:
        """Move a task's files out of the staging directory, and record its messages.

        An error among the messages is raised.
        """
        messages: list[WorkerMessage] = [
            deserialize(data, WorkerMessage)  # type: ignore[arg-type]
            for data in packed_messages
        ]
        # Files first: a frame must be recoverable before the log lists it as kept.
        for report in (message for message in messages if isinstance(message, WorkerReport)):
            for file in report.finished_files:
                for name in (f"{file.name}.journal", f"{file.name}.part"):
                    with translate_write_errors(self._staging_directory / name):
                        (self._staging_directory / name).rename(self._unfinished_directory / name)
        for message in messages:
            match message:
                case WorkerReport():
                    self._recorder.record_report(message)
                case FrameObserved(index) | FrameSurveyed(index) | TrialsCompleted(index):
                    self._results[index] = message
                case WorkerFailed():
                    raise message.to_error()
                case WorkerReady(device):
                    self._recorder.device, self._recorder.counters.is_ready = device, True
