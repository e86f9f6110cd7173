"""Executing a replay's plan: each segment is calibrated, self-tested, and then classified."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import msgspec
import numpy as np

from hitfinder.detector.context import Context
from hitfinder.frame import Verdict
from hitfinder.indexing import IndexingContext
from hitfinder.monitor.logs import log
from hitfinder.pipeline.calibration import calibrate_from_sample, select_sample_indices
from hitfinder.pipeline.indexing import refine_context
from hitfinder.pipeline.self_test import Trial, TrialRound, evaluate_sample
from hitfinder.run.controls import RunControls
from hitfinder.run.messages import (
    FrameObserved,
    FrameSurveyed,
    SampleResult,
    SetContext,
    TaskAction,
    TrialsCompleted,
)
from hitfinder.run.recorder import RunRecorder
from hitfinder.run.replay.plan import ReplayPlan, Segment
from hitfinder.run.summary import Summary
from hitfinder.store.masks import save_mask
from hitfinder.veto import VetoStatus, get_least_favourable

__all__ = ["ReplayCoordinator", "ReplayExecutor"]

# At a low hit rate, up to a tenth of a segment is surveyed for frames to refine the geometry on.
_MIN_REFINEMENT_FRAMES, _FRAMES_PER_FURTHER_SAMPLE = 20, 1000


class ReplayExecutor(Protocol):
    """Distributes tasks to workers, and records their reports."""

    def run_tasks(
        self, message: SetContext, action: TaskAction, indices: Sequence[int]
    ) -> dict[int, SampleResult]:
        """Apply `action` to the frames `indices` under `message`; return any results by index.

        This returns early if a stop is requested. Classification may continue until `close`.
        """

    def close(self) -> None:
        """Wait for the remaining tasks, and release the workers."""


class ReplayCoordinator:
    """Runs the segments of `plan`, skipping the frames that `recorder` has already logged."""

    def __init__(self, plan: ReplayPlan, recorder: RunRecorder, controls: RunControls) -> None:
        self._plan = plan
        self._recorder = recorder
        self._directory = recorder.directory
        self._controls = controls
        self._veto_statuses: list[VetoStatus] = []  # of the segments so far
        self._refined_contexts: dict[IndexingContext, IndexingContext] = {}  # by the unrefined one
        self._is_logged = self._count_rows() > 0  # for each frame, by an earlier command
        logged_count = int(self._is_logged.sum())
        self.remaining_count = plan.frame_count - logged_count
        if logged_count:
            log.info("resuming: %d of %d frames are already done", logged_count, plan.frame_count)

    def run(self, executor: ReplayExecutor) -> Summary:
        """Process the remaining frames with `executor`, and return the directory's summary."""
        for segment in self._plan.segments:
            indices = segment.indices[~self._is_logged[segment.indices]].tolist()
            if indices and not self._controls.stop_count:
                message = self._calibrate_segment(executor, segment)
                if not self._controls.stop_count:
                    executor.run_tasks(message, "classify", indices)
        executor.close()
        row_counts, absent_inputs = self._count_rows(), self._plan.absent_inputs
        corrupt_count = self._directory.state.totals.verdicts[Verdict.CORRUPT]
        return self._recorder.finish_run(
            is_complete=bool((row_counts == 1).all()) and not (absent_inputs or corrupt_count),
            absent_inputs=absent_inputs,
            remaining_frames=int((row_counts == 0).sum()),
        )

    def _calibrate_segment(self, executor: ReplayExecutor, segment: Segment) -> SetContext:
        """Calibrate and self-test `segment`, write its lists and mask, and return its context.

        Frames that are already logged are sampled too, so that a resumed replay agrees.
        """
        list_name = self._directory.register_layout(segment.setup, segment.geometry)
        context = Context(segment.setup, None, segment.number)
        message = SetContext(segment.number, context, list_name)
        if segment.setup.unjudgeable:
            return message
        sample_indices = select_sample_indices(segment.indices)
        results = executor.run_tasks(message, "observe", sample_indices)
        if self._controls.stop_count or not results:
            return message
        observations = (
            result.observation
            for result in map(results.get, sample_indices)
            if isinstance(result, FrameObserved)
        )
        update = calibrate_from_sample(segment.setup, observations)
        self._recorder.record_calibration(update)
        context = replace(context, calibration=update.calibration)
        save_mask(self._directory.path, list_name, context)
        message = SetContext(segment.number, context, list_name, indexing=segment.indexing)
        if update.calibration.unjudgeable:
            return message
        surveys = self._survey_frames(executor, message, sample_indices)
        context = replace(context, veto=self._run_self_test(executor, message, surveys))
        indexing = self._refine_geometry(executor, message, segment, surveys)
        self._recorder.record_geometry(context, indexing)
        if indexing and segment.geometry and not self._controls.stop_count:
            self._directory.register_indexing(list_name, segment.geometry, indexing, is_final=True)
        return SetContext(segment.number, context, list_name, indexing=indexing)

    def _survey_frames(
        self, executor: ReplayExecutor, message: SetContext, indices: list[int]
    ) -> dict[int, FrameSurveyed]:
        """Classify the frames `indices` under `message`, and return the results in their order."""
        results = executor.run_tasks(message, "survey", indices)
        return {key: r for key in indices if isinstance(r := results.get(key), FrameSurveyed)}

    def _refine_geometry(
        self,
        executor: ReplayExecutor,
        message: SetContext,
        segment: Segment,
        surveys: dict[int, FrameSurveyed],
    ) -> IndexingContext | None:
        """Return the indexing context of `segment`, refined on `surveys` and any further frames.

        If none of them indexes, it has the refinement of the setup's previous segment, if any.
        """
        if segment.indexing is None:
            return None
        frames = [item.refinement_input for item in surveys.values() if item.refinement_input]
        remaining_indices = np.setdiff1d(segment.indices, list(surveys))
        for _ in range(len(segment.indices) // _FRAMES_PER_FURTHER_SAMPLE):
            if len(frames) >= _MIN_REFINEMENT_FRAMES or self._controls.stop_count:
                break
            indices = select_sample_indices(remaining_indices)
            remaining_indices = np.setdiff1d(remaining_indices, indices)
            results = self._survey_frames(executor, message, indices).values()
            frames += [item.refinement_input for item in results if item.refinement_input]
        start_time = time.perf_counter()
        refined = refine_context(segment.indexing, frames, message.context)
        self._recorder.record_refinement(refined, len(frames), time.perf_counter() - start_time)
        if refined:
            self._refined_contexts[segment.indexing] = refined
        return self._refined_contexts.get(segment.indexing, segment.indexing)

    def _run_self_test(
        self, executor: ReplayExecutor, message: SetContext, surveys: dict[int, FrameSurveyed]
    ) -> VetoStatus:
        """Test the veto on the frames of `surveys` under `message`, and record the status."""

        def run_round(indices: list[int], trial_round: TrialRound) -> Iterator[Trial]:
            round_message = msgspec.structs.replace(message, trial_round=trial_round)
            results = executor.run_tasks(round_message, "self_test", indices)
            for result in map(results.get, indices):
                yield from result.trials if isinstance(result, TrialsCompleted) else ()

        status = evaluate_sample({key: item.survey for key, item in surveys.items()}, run_round)
        if not self._controls.stop_count:
            self._veto_statuses.append(status)
            self._recorder.record_veto_status(get_least_favourable(self._veto_statuses))
        return status

    def _count_rows(self) -> np.ndarray:
        """Return the number of rows in frames.csv for each frame of the plan."""
        indices = np.fromiter((row.frame_index for row in self._directory.read_rows()), np.int64)
        return np.bincount(indices, minlength=self._plan.frame_count)
