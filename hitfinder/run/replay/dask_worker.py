"""The part of a replay that runs in the threads of a Dask worker."""

import fcntl
import secrets
import socket
import threading
from itertools import count
from pathlib import Path
from typing import BinaryIO, cast

from hitfinder.errors import HitfinderError, format_exception
from hitfinder.pipeline.frame_processor import FrameProcessor
from hitfinder.run.messages import Job, ReplaySource, SetContext, Task, WorkerFailed, WorkerReady
from hitfinder.run.replay.worker import ReplayWorker
from hitfinder.run.report_buffer import ReportBuffer
from hitfinder.run.watchdog import Watchdog
from hitfinder.serialization import deserialize, serialize
from hitfinder.store.file_io import translate_write_errors
from hitfinder.store.paths import STATE_DIRECTORY

__all__ = ["CLUSTER_ADVICE", "STAGING_DIRECTORY", "run_dask_task"]

STAGING_DIRECTORY = f"{STATE_DIRECTORY}/staging"
CLUSTER_ADVICE = (
    "check that the cluster's workers have hitfinder and see the same paths, "
    "then run this command again to resume"
)

_thread_local = threading.local()


def run_dask_task(packed_job: bytes, context_path: str, packed_task: bytes) -> list[bytes]:
    """Run a task under the `SetContext` in the file `context_path`; return its packed messages.

    Errors are returned as packed messages too, so that the supervisor unpickles none of them.
    """
    try:
        state = _thread_local.__dict__.pop("state", None)
        if state and state.packed_job != packed_job:
            state.close()
            state = None
        state = state or _ThreadState(packed_job)
        packed_messages = state.run_task(context_path, deserialize(packed_task, Task))
    except HitfinderError as error:
        return [serialize(WorkerFailed.from_error(error))]
    except Exception as error:  # noqa: BLE001
        message = f"a Dask worker failed ({format_exception(error)}); {CLUSTER_ADVICE}"
        return [serialize(WorkerFailed(message, 1))]
    _thread_local.state = state  # only after success: a failed task may leave buffered rows
    return packed_messages


class _ThreadState:
    """What a Dask thread keeps between the tasks of one job: the model and the open input."""

    def __init__(self, packed_job: bytes) -> None:
        self.packed_job = packed_job
        self._job = job = deserialize(packed_job, Job)
        self._packed_messages: list[bytes] = []
        watchdog = Watchdog()
        self._reports = ReportBuffer(lambda m: self._packed_messages.append(serialize(m)), watchdog)
        worker_index, self._index_lock = _acquire_worker_index(job.output_directory)
        self._processor = FrameProcessor(job.config.model, worker_index, self._reports)
        source = cast(ReplaySource, job.source)
        self._worker = ReplayWorker(job, source, self._processor, self._reports, watchdog)
        self._context_path = ""

    def run_task(self, context_path: str, task: Task) -> list[bytes]:
        """Run `task` under the context at `context_path`; return its packed messages.

        Its files are written to the staging directory, under a name that is unique to the attempt.
        """
        if context_path != self._context_path:
            self._worker.set_context(deserialize(Path(context_path).read_bytes(), SetContext))
            self._context_path = context_path
        file_tag = f"w{self._job.worker_serial:04}-{task.indices[0]}-{secrets.token_hex(3)}"
        sink = self._worker.create_sink(file_tag, STAGING_DIRECTORY)
        try:
            self._worker.run_task(task, sink)
        finally:
            sink.close()
        self._reports.send(WorkerReady(self._processor.device, self._processor.batch_size))
        packed_messages, self._packed_messages = self._packed_messages, []
        return packed_messages

    def close(self) -> None:
        self._worker.close()
        self._index_lock.close()


def _acquire_worker_index(output_directory: Path) -> tuple[int, BinaryIO]:
    """Return the lowest index that no Dask thread on this host holds, and the lock that holds it.

    The index selects the GPU. Dask's worker names do not count per host, and workers join and die
    at any time, so each index is a file lock, which the kernel releases with its process.
    """
    directory = output_directory / STATE_DIRECTORY / "workers"
    indices = count()
    with translate_write_errors(directory):
        directory.mkdir(exist_ok=True)
        while True:
            index = next(indices)
            lock = (directory / f"{socket.gethostname()}-{index}").open("a+b")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
            else:
                return index, lock
