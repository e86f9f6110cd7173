"""A live worker. Its main thread classifies and stores the frames that `ReceiverThread` queues."""

import queue
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from math import inf

from hitfinder.config.run import MB
from hitfinder.detector.context import Context
from hitfinder.errors import HitfinderError, InputError, format_exception
from hitfinder.pipeline.frame_processor import FrameProcessor, ProcessedFrame
from hitfinder.pipeline.indexing import REFINEMENT_FRAMES, compile_indexing_kernels
from hitfinder.pipeline.observation_schedule import ObservationSchedule
from hitfinder.pipeline.self_test import OnlineSelfTest
from hitfinder.run.frame_sink import FrameSink, ReceivedFrame
from hitfinder.run.live.frame_queue import ActiveSetup, Batch, FrameQueue, LayoutBinding
from hitfinder.run.live.receiver_thread import ReceiverThread
from hitfinder.run.messages import (
    BindLayout,
    CommitReload,
    FrameObserved,
    Job,
    LiveSource,
    PrepareReload,
    ReloadPrepared,
    RemoveSetup,
    SetContext,
    StopWorker,
    StrongFrameFound,
    SupervisorMessage,
    TrialsCompleted,
    UnbindLayouts,
    WorkerCrashed,
    WorkerReady,
)
from hitfinder.run.report_buffer import ReportBuffer
from hitfinder.run.watchdog import Watchdog
from hitfinder.store.writer import StorageTarget
from hitfinder.transport.channel import MessageChannel
from hitfinder.transport.indexer_feed import IndexerClient
from hitfinder.transport.series_messages import SeriesEnded

__all__ = ["LiveWorker"]

_OBSERVATIONS_PER_S = 4  # over all workers, once a setup is calibrated
_TRIALS_PER_S = 2  # over all workers, once the self-test has a result
_STRONG_FRAMES_PER_S = 2  # over all workers, once the geometry has had its first sample
_MAX_INDEXING_FILL = 0.25  # of the queue; beyond it, the search for lattices is skipped
_SERIES_END_GRACE_S = 0.5  # a series' end message can overtake its last frames
_MAX_ENDED_SERIES = 64


class LiveWorker:
    """Classifies and stores this worker's share of the frames of `source`."""

    def __init__(
        self,
        job: Job,
        source: LiveSource,
        processor: FrameProcessor,
        reports: ReportBuffer,
        watchdog: Watchdog,
    ) -> None:
        self._processor = processor
        self._reports = reports
        self._watchdog = watchdog
        self._observation_interval_s = job.worker_count / _OBSERVATIONS_PER_S
        self._trial_interval_s = job.worker_count / _TRIALS_PER_S
        self._strong_frame_interval_s = job.worker_count / _STRONG_FRAMES_PER_S
        self._eager_count = 2 * REFINEMENT_FRAMES / job.worker_count
        if job.config.indexing.cell:
            with watchdog.time_operation():
                compile_indexing_kernels()  # now, so that no frame queues behind it
        self._serial = job.worker_serial
        self._frame_queue = FrameQueue(job.config.live.queue_mb * MB)
        self._setups: dict[int, ActiveSetup] = {}  # by id
        self._reload_messages: queue.SimpleQueue[PrepareReload | CommitReload] = queue.SimpleQueue()
        self._prepared_reload: tuple[PrepareReload, FrameProcessor] | None = None
        self._skip_classification = False
        self._last_series = ""
        self._claimed_frames: list[ReceivedFrame] = []  # the batch that is being written
        self._indexer = IndexerClient(source.indexer_url) if source.indexer_url else None
        file_tag = f"w{job.worker_serial:04}"
        create_sink = partial(FrameSink, job, model_hash=processor.model_hash, reports=reports)
        self._sink = create_sink(file_tag, indexer=self._indexer)
        self._overflow_sink = create_sink(f"{file_tag}_unjudged")
        self._create_salvage_sink = partial(create_sink, f"{file_tag}_salvaged")
        self._receiver = ReceiverThread(
            job, source, self._frame_queue, self._overflow_sink, reports, watchdog
        )

    def run(self, channel: MessageChannel) -> None:
        """Process the stream until the supervisor sends `StopWorker` on `channel`."""
        sys.setswitchinterval(0.0005)  # the receiver thread needs the GIL often, and briefly
        threading.Thread(target=self._read_messages, args=[channel], daemon=True).start()
        self._reports.send(WorkerReady(self._processor.device, self._processor.batch_size))
        self._receiver.start()
        try:
            self._process_until_stopped()
        except HitfinderError:  # the disk has failed, so nothing more can be saved
            raise
        except Exception as error:
            self._reports.send(WorkerCrashed(format_exception(error)))
            self._salvage_queue(f"the worker failed ({format_exception(error)})")
            raise

    def _process_until_stopped(self) -> None:
        """Process batches and reloads until the receiver thread ends, then close the files."""
        while self._receiver.is_alive():
            while not self._reload_messages.empty():
                self._handle_reload(self._reload_messages.get())
            if batch := self._frame_queue.take_batch(self._processor.batch_size, 0.05):
                self._process_batch(batch)
                del batch  # releases its frames' shared memory
            self._sink.rotate_files(self._has_series_finished)
        if self._receiver.error:
            raise self._receiver.error
        self._sink.close()
        if self._indexer:
            self._indexer.close()

    def _process_batch(self, batch: Batch) -> None:
        """Classify `batch`, pass its frames to the sink, and run due observations and trials.

        Nothing is written if the receiver thread has already stored the batch as unclassified.
        """
        setup = batch.binding.setup
        # Read in the reverse order of `_set_context`: an old context never ends the warm-up.
        is_warming_up, target = setup.is_warming_up, setup.target
        frames = [received.frame for received in batch.frames]
        if self._skip_classification:
            reason = "the run was stopped before its queue was empty"
            results = [ProcessedFrame.from_unclassified(frame, reason) for frame in frames]
        else:
            with self._watchdog.time_operation():
                results = self._processor.process_frames(
                    frames, target.context, target.indexing, skip_indexing=self._is_behind
                )
        if not self._frame_queue.claim_batch():
            return
        self._claimed_frames = batch.frames
        for received, processed in zip(batch.frames, results, strict=True):
            self._sink.write_frame(
                received,
                processed,
                target,
                is_warming_up=is_warming_up,
                has_start_message=batch.binding.has_start_message,
            )
        self._claimed_frames = []
        self._frame_queue.release_frames(batch.frames)
        self._observe_frames(setup, [processed for processed in results if processed.image])
        self._run_trials(setup, results, target.context)
        self._send_strong_frames(setup, results)

    @property
    def _is_behind(self) -> bool:
        return self._frame_queue.size_bytes > _MAX_INDEXING_FILL * self._frame_queue.capacity_bytes

    def _send_strong_frames(self, setup: ActiveSetup, results: list[ProcessedFrame]) -> None:
        """Send frames of `results` for geometry refinement: all at first, and later a few."""
        for frame in filter(None, (processed.refinement_input for processed in results)):
            now = time.monotonic()
            if setup.strong_frame_count < self._eager_count or now >= setup.next_strong_frame_time:
                setup.strong_frame_count += 1
                setup.next_strong_frame_time = now + self._strong_frame_interval_s
                self._reports.send(StrongFrameFound(setup.setup_id, frame))

    def _run_trials(
        self, setup: ActiveSetup, results: list[ProcessedFrame], context: Context
    ) -> None:
        """Send the supervisor the self-test's trials on those `results` for which one is due."""
        for processed in results:
            with self._watchdog.time_operation():
                trial = setup.self_test.process_result(
                    self._processor,
                    processed,
                    context,
                    time.monotonic(),
                    is_learning=setup.is_learning,
                    is_overloaded=self._frame_queue.is_half_full,
                )
            if trial:
                self._reports.send(TrialsCompleted(setup.setup_id, context.version, [trial]))

    def _observe_frames(self, setup: ActiveSetup, results: list[ProcessedFrame]) -> None:
        """Send the supervisor observations of those `results` that the schedule selects."""
        schedule = setup.schedule
        is_overloaded = self._frame_queue.is_half_full
        for processed in results:
            if processed.frame.series != self._last_series:
                self._last_series = processed.frame.series
                schedule.request_burst()  # the beam or the detector may have changed in between
            schedule.record_judgement(processed.judgement.is_calibration_stale)
            if not schedule.should_observe(time.monotonic(), is_overloaded=is_overloaded):
                continue
            with self._watchdog.time_operation():
                observation = self._processor.observe_frame(processed, setup.target.context.setup)
            if observation:
                self._reports.send(FrameObserved(setup.setup_id, observation))

    def _has_series_finished(self, series: str) -> bool:
        """Return True if `series` has ended, and no more of its frames are queued or expected."""
        idle_s = time.monotonic() - self._receiver.ended_series.get(series, inf)
        return idle_s > _SERIES_END_GRACE_S and not self._frame_queue.contains_series(series)

    def _salvage_queue(self, reason: str) -> None:
        """Stop receiving and save every frame: as unclassified, or else as bytes in rejected/."""
        self._receiver.is_stopping = True
        sink, can_write_cxi = self._create_salvage_sink(), True
        frames = self._claimed_frames
        while frames or self._receiver.is_alive() or len(self._frame_queue):
            for received in frames:
                if can_write_cxi and not received.is_logged:
                    can_write_cxi = self._try_store_unclassified(sink, received, reason)
                if not received.is_logged:
                    formats = ", ".join(
                        f"{image.shape[0]}x{image.shape[1]} {image.dtype} {image.encoding}"
                        for image in received.frame.channels.values()
                    )
                    sink.reject_frame(
                        received, f"{reason}; its channels in rejected/ are {formats}"
                    )
            self._frame_queue.release_frames(frames)
            time.sleep(0.02)
            frames = self._frame_queue.drain_frames()
        self._reports.flush()  # the supervisor finishes the open files from their journals

    def _try_store_unclassified(
        self, sink: FrameSink, received: ReceivedFrame, reason: str
    ) -> bool:
        """Write `received` to `sink` as unclassified for `reason`; return False on any failure."""
        processed = ProcessedFrame.from_unclassified(received.frame, reason)
        try:
            sink.write_frame(
                received, processed, self._frame_queue.get_storage_target(processed.frame)
            )
        except Exception:  # noqa: BLE001  # storing may be what ended the worker
            return False
        return True

    def _read_messages(self, channel: MessageChannel) -> None:
        while message := channel.receive_message():
            self._handle_message(message)
        raise ConnectionError("the supervisor has exited")

    def _handle_message(self, message: SupervisorMessage) -> None:
        """Apply the supervisor's `message`, or queue it for the main thread if it is a reload."""
        ended_series = self._receiver.ended_series
        match message:
            case SetContext():
                self._set_context(message)
            case RemoveSetup(setup_id):
                del self._setups[setup_id]
                self._frame_queue.unbind_layouts(setup_id=setup_id)
            case BindLayout(layout, setup_id, has_start_message, has_ended):
                if not has_ended:
                    ended_series.pop(layout.series, None)
                binding = LayoutBinding(self._setups[setup_id], has_start_message)
                self._frame_queue.bind_layout(layout, binding)
            case UnbindLayouts(series):
                self._frame_queue.unbind_layouts(series)
            case SeriesEnded(end):
                ended_series[end.series] = time.monotonic()
                if len(ended_series) > _MAX_ENDED_SERIES:
                    del ended_series[next(iter(dict(ended_series)))]
            case PrepareReload() | CommitReload():
                self._reload_messages.put(message)
            case StopWorker(skip_classification):
                self._receiver.is_stopping = True
                self._skip_classification |= skip_classification

    def _set_context(self, message: SetContext) -> None:
        """Create or update the `ActiveSetup` that `message` names."""
        setup = self._setups.get(message.setup_id)
        if setup is None:
            setup = self._setups[message.setup_id] = ActiveSetup(
                message.setup_id,
                StorageTarget(
                    message.context, message.list_name, message.setup_id, message.indexing
                ),
                message.is_warming_up,
                ObservationSchedule(self._observation_interval_s),
                OnlineSelfTest(self._trial_interval_s, seed=self._serial),
            )
        elif message.context.version != setup.target.context.version:
            # The classifier caches tables by the identity of the `Setup`, so reuse that object.
            context = replace(message.context, setup=setup.target.context.setup)
            setup.target = replace(setup.target, context=context, indexing=message.indexing)
        setup.is_warming_up, setup.is_learning = message.is_warming_up, message.is_learning
        setup.schedule.follow_learner(message.is_learning, message.restart_count)

    def _handle_reload(self, message: PrepareReload | CommitReload) -> None:
        """Take part in the two-phase commit of new settings. Frames queue up meanwhile."""
        if isinstance(message, PrepareReload):
            try:
                self._prepared_reload, error = (message, self._load_processor(message)), ""
            except InputError as load_error:
                self._prepared_reload, error = None, str(load_error)
            self._reports.send(ReloadPrepared(message.settings_version, error))
            return
        prepared_reload, self._prepared_reload = self._prepared_reload, None
        if message.is_accepted and prepared_reload:
            reload, self._processor = prepared_reload
            self._frame_queue.capacity_bytes = reload.config.live.queue_mb * MB
            self._receiver.batch_timeout_s = reload.config.workers.batch_timeout_s
            for sink in (self._sink, self._overflow_sink):
                sink.apply_config(
                    reload.config, reload.settings_version, self._processor.model_hash
                )

    def _load_processor(self, reload: PrepareReload) -> FrameProcessor:
        """Return a processor for the model of `reload`: the current one, if that is unchanged.

        Raises InputError if the model does not load.
        """
        current, settings = self._processor, reload.config.model
        is_same_model = (current.settings, current.model_hash) == (settings, reload.model_hash)
        if is_same_model and not current.last_error:
            return current
        processor = FrameProcessor(settings, current.worker_index, self._reports)
        if processor.last_error:
            raise InputError(processor.last_error)
        return processor
