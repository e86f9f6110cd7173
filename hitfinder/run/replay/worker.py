"""A replay worker: it reads its frames from files, in a process of its own or on Dask."""

import time

from hitfinder.detector.context import Context
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame
from hitfinder.pipeline.frame_processor import FrameProcessor, ProcessedFrame
from hitfinder.pipeline.indexing import select_for_refinement
from hitfinder.pipeline.self_test import TrialRound, create_survey, run_trial_round
from hitfinder.run.frame_sink import FrameSink, ReceivedFrame
from hitfinder.run.messages import (
    SAMPLE_ACTIONS,
    FrameObserved,
    FrameSurveyed,
    Job,
    ReplaySource,
    SampleResult,
    SetContext,
    Task,
    TaskAction,
    TaskDone,
    TrialsCompleted,
    WorkerReady,
)
from hitfinder.run.replay.plan import compute_input_hash
from hitfinder.run.report_buffer import ReportBuffer
from hitfinder.run.watchdog import Watchdog
from hitfinder.sources import open_run
from hitfinder.store.paths import UNFINISHED_DIRECTORY
from hitfinder.store.writer import StorageTarget
from hitfinder.transport.channel import MessageChannel

__all__ = ["ReplayWorker"]

_RESUME_ADVICE = "run the same command again to resume"


class ReplayWorker:
    """Runs tasks on the frames of `source`. Raises InputError if they differ from the plan."""

    _target: StorageTarget
    _trial_round: TrialRound | None

    def __init__(
        self,
        job: Job,
        source: ReplaySource,
        processor: FrameProcessor,
        reports: ReportBuffer,
        watchdog: Watchdog,
    ) -> None:
        self._job = job
        self._processor = processor
        self._reports = reports
        self._watchdog = watchdog
        self._input = open_run(source.inputs, job.config.input, job.config.detector)
        if compute_input_hash(self._input) != source.input_hash:
            raise InputError(
                f"the input changed during the replay; once it is stable, {_RESUME_ADVICE}"
            )

    def run(self, channel: MessageChannel) -> None:
        """Run the tasks that arrive on `channel`, until the supervisor stops this worker."""
        sink = self.create_sink(f"w{self._job.worker_serial:04}")
        self._reports.send(WorkerReady(self._processor.device, self._processor.batch_size))
        while isinstance(message := channel.receive_message(), SetContext | Task):
            if isinstance(message, SetContext):
                self.set_context(message)
            else:
                self.run_task(message, sink)
                self._reports.send(TaskDone())
        sink.close()

    def create_sink(self, file_tag: str, subdirectory: str = UNFINISHED_DIRECTORY) -> FrameSink:
        """Return a sink whose files have `file_tag` in their names, and open in `subdirectory`."""
        model_hash = self._processor.model_hash
        return FrameSink(self._job, file_tag, model_hash, self._reports, subdirectory)

    def set_context(self, message: SetContext) -> None:
        """Use the context in `message` for the tasks that follow."""
        self._target = StorageTarget(
            message.context, message.list_name, message.setup_id, message.indexing
        )
        self._trial_round = message.trial_round

    def run_task(self, task: Task, sink: FrameSink) -> None:
        """Send a result for each sampled frame of `task`, or process its frames into `sink`."""
        context = self._target.context
        if task.action in SAMPLE_ACTIONS:
            for index in task.indices:
                if result := self._process_sample(task.action, index, context):
                    self._reports.send(result)
            return
        batch_size = self._processor.batch_size
        for start in range(0, len(task.indices), batch_size):
            batch = self._read_batch(task.indices[start : start + batch_size], sink)
            frames = [received.frame for received in batch]
            if task.action == "classify":
                with self._watchdog.time_operation():
                    results = self._processor.process_frames(frames, context, self._target.indexing)
            else:
                reason = "workers died while classifying it"
                results = [ProcessedFrame.from_unclassified(frame, reason) for frame in frames]
            for received, processed in zip(batch, results, strict=True):
                sink.write_frame(received, processed, self._target)
        sink.rotate_files()

    def close(self) -> None:
        self._input.close()

    def _process_sample(
        self, action: TaskAction, index: int, context: Context
    ) -> SampleResult | None:
        """Return the result of `action` on frame `index`, or None if that frame is unusable."""
        try:
            frame = self._read_frame(index)
        except CorruptError:
            return None  # logged by the task that classifies it
        processor = self._processor
        with self._watchdog.time_operation():
            if action == "observe":
                observation = processor.observe_frame(frame, context.setup)
                return FrameObserved(index, observation) if observation else None
            if not (image := processor.prepare_sample(frame, context.setup)):
                return None
            if action == "self_test" and self._trial_round:
                trials = run_trial_round(processor, image, index, context, self._trial_round)
                return TrialsCompleted(index, context.version, trials)
            if not (judgements := processor.probe_images([image], context)):
                return None
            list_candidates = judgements[0].list_candidates if self._target.indexing else None
            selected = select_for_refinement(list_candidates(), frame) if list_candidates else None
            return FrameSurveyed(index, create_survey(image, judgements[0], context), selected)

    def _read_frame(self, index: int) -> Frame:
        """Return frame `index`. An I/O error raises InputError, which stops the replay."""
        try:
            return self._input.read_frame(index)
        except InputError as error:
            advice = "" if "resume" in str(error) else f"; {_RESUME_ADVICE}"
            raise InputError(f"{error}{advice}") from None

    def _read_batch(self, indices: list[int], sink: FrameSink) -> list[ReceivedFrame]:
        """Return the readable frames among `indices`, and reject the others through `sink`."""
        start_time, batch = time.perf_counter(), []
        for index in indices:
            read_time = time.time()
            try:
                frame = self._read_frame(index)
            except CorruptError as error:
                sink.reject_frame(ReceivedFrame(index, Frame("", "", {}), read_time, 0), str(error))
            else:
                batch.append(ReceivedFrame(index, frame, read_time, frame.encoded_bytes))
        self._reports.record_stage_time("read", time.perf_counter() - start_time, len(indices))
        return batch
