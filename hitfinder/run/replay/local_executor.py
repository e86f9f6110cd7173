"""Running a replay's tasks in worker processes on this machine."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence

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
    TaskDone,
    TrialsCompleted,
    WorkerReport,
)
from hitfinder.run.recorder import RunRecorder
from hitfinder.run.worker_handle import WorkerHandle
from hitfinder.run.worker_pool import WorkerPool, WorkerRecovered
from hitfinder.serialization import serialize

__all__ = ["LocalExecutor"]

_TASKS_PER_WORKER = 2  # queued at once, so that a worker never waits for its next task
_MAX_TASK_FRAMES = 128
_MAX_DEATHS_PER_FRAME = 2  # after which the task's frames are stored unclassified
_POLL_INTERVAL_S = 0.02


class LocalExecutor:
    """A `ReplayExecutor` on the workers of `pool`. It retries the tasks of a worker that dies."""

    def __init__(
        self, pool: WorkerPool, source: ReplaySource, recorder: RunRecorder, controls: RunControls
    ) -> None:
        self._pool = pool
        self._recorder = recorder
        self._controls = controls
        self._packed_context = b""
        self._workers_with_context: set[WorkerHandle] = set()
        self._assigned_tasks: defaultdict[WorkerHandle, deque[Task]] = defaultdict(deque)
        self._retry_tasks: deque[Task] = deque()
        self._unfinished_indices: set[int] = set()
        self._death_counts: Counter[int] = Counter()  # by the index of a frame in the fatal task
        self._results: dict[int, SampleResult] = {}
        pool.start_job(source, recorder)

    def run_tasks(
        self, message: SetContext, action: TaskAction, indices: Sequence[int]
    ) -> dict[int, SampleResult]:
        """Distribute `indices` to the workers as tasks, and wait until all are done."""
        self._packed_context, self._workers_with_context = serialize(message), set()
        self._unfinished_indices, self._results = set(indices), {}
        # A frame that killed workers in an earlier action is not given to the classifier again.
        fatal_indices = {
            i for i, count in self._death_counts.items() if count >= _MAX_DEATHS_PER_FRAME
        }
        if action not in SAMPLE_ACTIONS and (fatal := sorted(fatal_indices.intersection(indices))):
            self._retry_tasks.append(Task("store_unclassified", fatal))
        unassigned_indices = deque(index for index in indices if index not in fatal_indices)
        while True:
            is_stopping = self._controls.stop_count > 0
            if not is_stopping:
                self._assign_tasks(action, unassigned_indices)
            has_more_work = not is_stopping and (unassigned_indices or self._retry_tasks)
            if not (has_more_work or any(self._assigned_tasks.values())):
                return self._results
            self._handle_events()

    def close(self) -> None:
        self._pool.stop_workers()
        for worker in self._pool.workers.values():
            if not worker.is_ready:
                worker.process.kill()  # it is still importing, and has no open file
        while not self._pool.is_finished:
            self._handle_events()

    def _assign_tasks(self, action: TaskAction, unassigned_indices: deque[int]) -> None:
        """Fill each ready worker's queue: retries first, then tasks of `action`.

        The new tasks' frames are popped from `unassigned_indices`.
        """
        for worker in self._pool.workers.values():
            tasks = self._assigned_tasks[worker]
            while worker.is_ready and len(tasks) < _TASKS_PER_WORKER:
                if self._retry_tasks:
                    task = self._retry_tasks.popleft()
                elif unassigned_indices:
                    batch_size = 1 if action in SAMPLE_ACTIONS else worker.batch_size
                    frame_count = self._choose_task_size(len(unassigned_indices), batch_size)
                    task = Task(action, [unassigned_indices.popleft() for _ in range(frame_count)])
                else:
                    return
                if worker not in self._workers_with_context:
                    self._workers_with_context.add(worker)
                    worker.send(self._packed_context)
                tasks.append(task)
                worker.send(task)

    def _choose_task_size(self, unassigned_count: int, batch_size: int) -> int:
        """Return a frame count that shrinks toward the end, so that the workers finish together."""
        share = min(unassigned_count // (4 * self._recorder.worker_count), _MAX_TASK_FRAMES)
        return min(max(share // batch_size, 1) * batch_size, unassigned_count)

    def _handle_events(self) -> None:
        """Poll the pool once, and update the tasks and results. Raises the pool's error, if any."""
        if self._controls.stop_count > 1:  # a second request does not wait for the running tasks
            self._pool.kill_workers()
        for worker, event in self._pool.poll_events(_POLL_INTERVAL_S):
            match event:
                case WorkerReport(rows=rows):
                    self._unfinished_indices.difference_update(row.index for row in rows)
                case FrameObserved(index) | FrameSurveyed(index) | TrialsCompleted(index):
                    self._results[index] = event
                    self._unfinished_indices.discard(index)
                case TaskDone():
                    self._assigned_tasks[worker].popleft()
                case WorkerRecovered(rows):
                    self._unfinished_indices.difference_update(row.index for row in rows)
                    self._requeue_tasks(worker)
        if self._pool.error:
            raise self._pool.error
        has_ready_worker = any(worker.is_ready for worker in self._pool.workers.values())
        self._recorder.counters.is_ready = has_ready_worker and not self._pool.is_failing
        self._recorder.run_periodic_tasks()

    def _requeue_tasks(self, dead_worker: WorkerHandle) -> None:
        """Queue the unfinished frames of `dead_worker` for a retry.

        Frames that have killed too many workers are stored unclassified, or if sampled are skipped.
        """
        for position, task in enumerate(self._assigned_tasks.pop(dead_worker, ())):
            indices = [index for index in task.indices if index in self._unfinished_indices]
            if not indices:
                continue
            if position == 0:  # the task that was running
                self._death_counts.update(indices)
            if max(self._death_counts[index] for index in indices) < _MAX_DEATHS_PER_FRAME:
                self._retry_tasks.append(Task(task.action, indices))
            elif task.action not in SAMPLE_ACTIONS:
                self._retry_tasks.append(Task("store_unclassified", indices))
