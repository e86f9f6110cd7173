"""Refining a live setup's geometry in the background."""

import time
from concurrent.futures import Executor, Future

from hitfinder.detector.context import Context
from hitfinder.errors import format_exception
from hitfinder.indexing import FrameCandidates, IndexingContext
from hitfinder.monitor.counters import Fault
from hitfinder.pipeline.indexing import OnlineRefiner, refine_context
from hitfinder.run.recorder import RunRecorder

__all__ = ["GeometryRefiner"]

_FIRST_FRAME_COUNT = 4


class GeometryRefiner:
    """Runs one refinement at a time on `executor`, and tells `recorder` of its outcome."""

    def __init__(self, executor: Executor, recorder: RunRecorder) -> None:
        self._executor, self._recorder = executor, recorder
        self._schedule = OnlineRefiner(_FIRST_FRAME_COUNT)
        self._future: Future[IndexingContext | None] | None = None
        self._frame_count, self._start_time = 0, 0.0

    def add_frame(self, frame: FrameCandidates) -> None:
        self._schedule.add_frame(frame)

    def poll_refinement(
        self, indexing: IndexingContext, context: Context
    ) -> IndexingContext | None:
        """Return a finished refinement; or else start one from `indexing`, if it is due."""
        if self._future is None and self._schedule.is_due:
            frames = self._schedule.take_frames()
            self._frame_count, self._start_time = len(frames), time.perf_counter()
            self._future = self._executor.submit(refine_context, indexing, frames, context)
        if self._future is None or not self._future.done():
            return None
        future, self._future = self._future, None
        try:
            refined = future.result()
        except Exception as error:  # noqa: BLE001  # the frames must still be stored
            description = f"the geometry is not refined ({format_exception(error)})"
            self._recorder.record_fault(Fault.INDEXING, description)
            refined = None
        if refined is None:
            self._schedule.record_failure()
        duration_s = time.perf_counter() - self._start_time
        self._recorder.record_refinement(refined, self._frame_count, duration_s)
        return refined
