"""The worker processes of a live run or a local replay, and the handling of their deaths."""

import queue
import signal
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from hitfinder.config import Config
from hitfinder.errors import HitfinderError
from hitfinder.monitor.logs import log
from hitfinder.run.launch import spawn_worker_process
from hitfinder.run.messages import (
    LiveSource,
    LoadModel,
    ReplaySource,
    StopWorker,
    SupervisorMessage,
    WorkerCrashed,
    WorkerFailed,
    WorkerMessage,
    WorkerReady,
    WorkerReport,
)
from hitfinder.run.recorder import RunRecorder
from hitfinder.run.worker_handle import CrashHistory, EventQueue, WorkerExited, WorkerHandle
from hitfinder.serialization import serialize
from hitfinder.store.rows import Row
from hitfinder.transport.process import ChildProcess

__all__ = ["PoolEvent", "WorkerPool", "WorkerRecovered", "WorkerStarted"]

_STARTUP_TIMEOUT_S = 600  # imports from a cold network file system, and compilation
_MAX_TIMER_STEP_S = 0.5  # a longer step is a stall of the supervisor, not of a worker


@dataclass(frozen=True)
class WorkerStarted:
    """The event for a replacement that has been sent its job, and nothing else yet."""


@dataclass(frozen=True)
class WorkerRecovered:
    """The event for an exited worker whose open files have been finished."""

    rows: list[Row]  # of the frames in those files that the worker had not reported at all


PoolEvent = WorkerMessage | WorkerStarted | WorkerExited | WorkerRecovered


class WorkerPool:
    """Records the workers' reports, kills hung workers, and recovers and replaces dead ones.

    It adopts `children`, which are already spawned. As a context manager, it kills all at exit.
    """

    def __init__(self, config: Config, children: Sequence[ChildProcess]) -> None:
        self.config = config
        self.workers: dict[int, WorkerHandle] = {}  # the running ones, by index
        self.error: HitfinderError | None = None  # the first that must end the run
        self._events: EventQueue = queue.SimpleQueue()
        self._crash_histories: defaultdict[int, CrashHistory] = defaultdict(CrashHistory)
        self._recovery_thread = ThreadPoolExecutor(1)  # copying gigabytes must not stall the caller
        self._recoveries: deque[tuple[WorkerHandle, Future[list[str]]]] = deque()
        self._is_stopping = self._is_killed = False
        self._last_check_time = time.monotonic()
        for index, child in enumerate(children):
            self._add_worker(index, child)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_workers()

    @property
    def is_finished(self) -> bool:
        """True once every worker has exited and its files are recovered."""
        return not (self.workers or self._recoveries)

    @property
    def is_failing(self) -> bool:
        """True if any worker is in a crash loop, even if its replacement has loaded."""
        now = time.monotonic()
        return any(worker.has_crashed for worker in self.workers.values()) or any(
            history.is_failing(now) for history in self._crash_histories.values()
        )

    @property
    def unresolved_exception(self) -> str:
        """The exception that ended a worker whose replacements have stored no frame, if any."""
        return next((h.exception for h in self._crash_histories.values() if h.exception), "")

    def start_job(self, source: LiveSource | ReplaySource, recorder: RunRecorder) -> None:
        """Have `recorder.worker_count` workers process `source`, and report to `recorder`."""
        self._source, self._recorder = source, recorder
        for index in range(recorder.worker_count):
            self._send_job(self.workers.get(index) or self._add_worker(index))

    def broadcast_message(self, message: SupervisorMessage) -> None:
        data = serialize(message)
        for worker in self.workers.values():
            worker.send(data)

    def stop_workers(self, *, skip_classification: bool = False) -> None:
        """Ask the workers to finish their frames and exit. None is replaced from now on."""
        self._is_stopping = True
        self.broadcast_message(StopWorker(skip_classification))

    def kill_workers(self) -> None:
        """Kill every worker, and wait for them and for the recoveries under way."""
        self._is_stopping = self._is_killed = True
        for worker in self.workers.values():
            worker.process.kill()
        for worker in self.workers.values():
            worker.process.wait()
        for _, recovery in self._recoveries:
            recovery.exception()

    def poll_events(self, timeout_s: float) -> Iterator[tuple[WorkerHandle, PoolEvent]]:
        """Handle and yield the queued events, waiting up to `timeout_s` for the first."""
        self._kill_hung_workers()
        while self._recoveries and self._recoveries[0][1].done():
            worker, recovery = self._recoveries.popleft()
            yield worker, self._finish_recovery(worker, recovery)
        for _ in range(max(self._events.qsize(), 1)):
            try:
                worker, event = self._events.get(timeout=timeout_s)
            except queue.Empty:
                return
            replacement = None
            if isinstance(event, WorkerExited):
                replacement = self._handle_worker_exit(worker, event)
            else:
                self._handle_message(worker, event)
            yield worker, event
            if replacement:
                yield replacement, WorkerStarted()

    def _add_worker(self, index: int, child: ChildProcess | None = None) -> WorkerHandle:
        """Return a new worker at `index`, on `child` or a new process, told to load the model."""
        worker = WorkerHandle(index, child or spawn_worker_process(), self._events)
        self.workers[index] = worker
        is_first = index not in self._crash_histories
        worker.send(LoadModel(self.config.model, index, requires_model=is_first))
        return worker

    def _send_job(self, worker: WorkerHandle) -> None:
        job = self._recorder.create_job(self._source)
        worker.serial = job.worker_serial
        worker.send(job)

    def _handle_message(self, worker: WorkerHandle, message: WorkerMessage) -> None:
        """Update `worker`, the recorder and `error` from `message`."""
        match message:
            case WorkerReady():
                worker.batch_size, self._recorder.device = message.batch_size, message.device
            case WorkerReport():
                worker.busy_s = message.busy_s
                self._recorder.record_report(message, worker.index)
                history = self._crash_histories.get(worker.index)
                if history and not worker.has_crashed and any(row.kept_as for row in message.rows):
                    history.record_stored_frame()
            case WorkerCrashed():
                worker.has_crashed = True
            case WorkerFailed():
                self.error = self.error or message.to_error()

    def _handle_worker_exit(
        self, worker: WorkerHandle, exited: WorkerExited
    ) -> WorkerHandle | None:
        """Start to recover the files of `worker`, and return its replacement, if it gets one."""
        del self.workers[worker.index]
        self._recorder.remove_worker_gauges(worker.index)
        is_clean_exit = self._is_stopping and not (exited.exit_code and worker.is_ready)
        if not (is_clean_exit or self._is_killed or self.error):
            log.error(
                "worker %d %s", worker.index, "hung" if exited.is_hung else f"died ({exited})"
            )
        recovery = self._recovery_thread.submit(self._recorder.rebuild_files, worker.serial)
        self._recoveries.append((worker, recovery))
        if self._is_stopping and exited.exception:
            self.error = self.error or HitfinderError(
                f"worker {worker.index} failed while stopping ({exited}); see the log above"
            )
        if self._is_stopping or self.error:
            return None
        history = self._crash_histories[worker.index]
        history.record_death(exited, time.monotonic())
        if history.death_count >= self.config.workers.crash_limit:
            self.error = _create_crash_loop_error(worker.index, history.death_count, exited)
            return None
        self._recorder.record_restart()
        replacement = self._add_worker(worker.index)
        self._send_job(replacement)
        return replacement

    def _finish_recovery(
        self, worker: WorkerHandle, recovery: Future[list[str]]
    ) -> WorkerRecovered:
        """Publish the files that `recovery` rebuilt for `worker`. If it failed, set `error`."""
        try:
            file_names = recovery.result()
        except HitfinderError as error:
            self.error = self.error or error
            return WorkerRecovered([])
        return WorkerRecovered(self._recorder.record_recovery(worker.serial, file_names))

    def _kill_hung_workers(self) -> None:
        """Kill each worker that has been silent, or busy with one batch, beyond its timeout."""
        now, limits = time.monotonic(), self.config.workers
        elapsed_s, self._last_check_time = min(now - self._last_check_time, _MAX_TIMER_STEP_S), now
        for worker in self.workers.values():
            worker.silent_s += elapsed_s
            timeout_s = limits.hang_s if worker.is_ready else _STARTUP_TIMEOUT_S
            if (
                worker.silent_s > timeout_s
                or worker.busy_s > limits.batch_timeout_s + limits.hang_s
            ):
                worker.is_hung = True
                worker.process.kill()


def _create_crash_loop_error(index: int, death_count: int, exited: WorkerExited) -> HitfinderError:
    advice = "see the log above"
    if exited.exit_code == -signal.SIGKILL and not (exited.is_hung or exited.exception):
        advice = "check whether the machine is out of memory"
    return HitfinderError(f"worker {index} died {death_count} times (last: {exited}); {advice}")
