"""A live worker's receiving thread: it decodes messages and queues their frames."""

import secrets
import threading
import time
from collections.abc import Sequence
from itertools import count

import zmq

from hitfinder import sources
from hitfinder.errors import CorruptError, HitfinderError, format_exception
from hitfinder.frame import Frame
from hitfinder.monitor.counters import Fault
from hitfinder.pipeline.frame_processor import ProcessedFrame
from hitfinder.run.frame_sink import FrameSink, ReceivedFrame
from hitfinder.run.live.event_ids import IdResetDetector
from hitfinder.run.live.frame_queue import FrameQueue, get_layout
from hitfinder.run.messages import (
    FRAME_INDICES_PER_WORKER,
    Arrival,
    BindingRequest,
    Job,
    LiveSource,
    ProtocolDetected,
)
from hitfinder.run.report_buffer import ReportBuffer
from hitfinder.run.watchdog import Watchdog
from hitfinder.serialization import compute_digest
from hitfinder.sources.events import Event, SeriesEnd, SeriesStart, Train
from hitfinder.sources.wire.detection import detect_protocol
from hitfinder.transport.receiver import HANG_UP_WARNING, StreamReceiver
from hitfinder.transport.series_messages import SeriesEnded, SeriesStarted
from hitfinder.transport.shared_memory import SharedMemoryReceiver

__all__ = ["ReceiverThread"]

_MAX_PROTOCOL_DETECTIONS = 100  # each one runs every decoder


class ReceiverThread(threading.Thread):
    """Receives and decodes the messages of `source`, and adds their frames to `frame_queue`.

    It never waits for the classifier: what the queue cannot hold goes to `overflow_sink`.
    """

    def __init__(
        self,
        job: Job,
        source: LiveSource,
        frame_queue: FrameQueue,
        overflow_sink: FrameSink,
        reports: ReportBuffer,
        watchdog: Watchdog,
    ) -> None:
        super().__init__(name="receiver", daemon=True)
        self.is_stopping = False
        self.error: Exception | None = None  # what ended this thread, for the worker to raise
        self.batch_timeout_s = job.config.workers.batch_timeout_s
        self.ended_series: dict[str, float] = {}  # the monotonic time of each one's last message
        self._frame_queue = frame_queue
        self._overflow_sink = overflow_sink
        self._reports = reports
        self._watchdog = watchdog
        self._frame_indices = count(job.worker_serial * FRAME_INDICES_PER_WORKER)
        self._remaining_detections = _MAX_PROTOCOL_DETECTIONS
        self._id_resets = IdResetDetector()
        self._protocol = sources.create_protocol(job.config.input.protocol, job.config.input)
        self._receiver = (
            SharedMemoryReceiver(zmq.Context(), source.relay_directory, job.worker_serial)
            if source.relay_directory
            else StreamReceiver(zmq.Context(), source.urls, job.config, self._protocol)
        )

    def run(self) -> None:
        try:
            self._receive_until_stopped()
        except HitfinderError:
            raise
        except Exception as error:  # noqa: BLE001  # the worker saves its queue before it exits
            self.error = error

    def _receive_until_stopped(self) -> None:
        """Receive until `is_stopping`, wait for the queue to empty, and close the overflow sink."""
        for parts in self._receiver.iter_messages(lambda: self.is_stopping):
            if parts:
                self._decode_message(parts)
                self._overflow_sink.rotate_files()
            else:
                self._overflow_sink.rotate_files(self.ended_series.__contains__)
            if hang_up_count := self._receiver.hang_up_count:
                self._reports.record_fault(Fault.HANG_UP, HANG_UP_WARNING, hang_up_count)
                self._receiver.hang_up_count = 0
            self._reports.queue_bytes = self._frame_queue.size_bytes
            self._exit_if_classifier_hung()
        while len(self._frame_queue):
            self._exit_if_classifier_hung()
            time.sleep(0.02)
        self._overflow_sink.close()

    def _decode_message(self, parts: Sequence[memoryview]) -> None:
        """Decode `parts` and handle their events, or on failure log and save them as corrupt."""
        receive_time, start_time = time.time(), time.perf_counter()
        size = sum(part.nbytes for part in parts)
        try:
            events = self._protocol.decode(parts)
        except Exception as error:  # noqa: BLE001  # a bug in a decoder must not lose the queue
            reason = str(error) if isinstance(error, CorruptError) else format_exception(error)
            index = next(self._frame_indices)
            self._reports.record_arrival(Arrival(index, "", ""))
            placeholder = ReceivedFrame(index, Frame("", "", {}), receive_time, size)
            self._overflow_sink.reject_frame(placeholder, reason, parts)
            self._report_detected_protocol(parts)
            return
        self._reports.record_stage_time("receive", time.perf_counter() - start_time)
        self._handle_events(events, receive_time, size)

    def _report_detected_protocol(self, parts: Sequence[memoryview]) -> None:
        """Tell the supervisor if another protocol decodes `parts`, a limited number of times."""
        if self._remaining_detections:
            self._remaining_detections -= 1
            name = detect_protocol(parts)
            if name and name != self._protocol.name:
                self._reports.send(ProtocolDetected(name))

    def _handle_events(self, events: Sequence[Event], receive_time: float, size: int) -> None:
        """Queue the frames and report the other `events` of one message of `size` bytes."""
        frames = [event for event in events if isinstance(event, Frame)]
        # A frame that is a view keeps its whole message alive; an assembled one may be larger.
        received_frames = [
            ReceivedFrame(
                next(self._frame_indices),
                frame,
                receive_time,
                max(size // len(frames), frame.encoded_bytes),
            )
            for frame in frames
        ]
        reserved_bytes = self._receiver.max_buffered_messages * size
        has_capacity = self._frame_queue.has_capacity(received_frames, reserved_bytes)
        remaining_frames = iter(received_frames)
        for event in events:
            match event:
                case Frame():
                    self._queue_frame(next(remaining_frames), has_capacity)
                case SeriesStart():
                    self._frame_queue.unbind_layouts(event.series)
                    # Every worker derives the same implied start, which is not a restart.
                    token = compute_digest(event) if event.implied else secrets.token_hex(8)
                    self._reports.send(SeriesStarted(event, token))
                case SeriesEnd():
                    self._reports.send(SeriesEnded(event))
                case Train():
                    self._reports.record_train(event)

    def _queue_frame(self, received: ReceivedFrame, has_capacity: bool) -> None:
        """Report the arrival of `received`; queue it if `has_capacity`, else store it."""
        frame = received.frame
        self._reports.record_arrival(Arrival(received.index, frame.series, frame.event))
        if frame.series in self.ended_series:
            self.ended_series[frame.series] = time.monotonic()
        if self._protocol.has_sequential_ids and self._id_resets.is_reset(
            frame.series, frame.event
        ):
            # The name may have been reused, with the new start message sent to another worker.
            self._frame_queue.unbind_layouts(frame.series)
        if not has_capacity:
            self._reports.record_fault(
                Fault.OVERLOAD, "the queue is full, so frames are stored unclassified; add workers"
            )
            self._store_unclassified(received, "the queue was full")
        elif self._frame_queue.add_frame(layout := get_layout(frame), received):
            self._reports.send(BindingRequest(layout, tuple(frame.fields), tuple(frame.channels)))

    def _store_unclassified(self, received: ReceivedFrame, reason: str) -> None:
        processed = ProcessedFrame.from_unclassified(received.frame, reason)
        target = self._frame_queue.get_storage_target(received.frame)
        self._overflow_sink.write_frame(received, processed, target)

    def _exit_if_classifier_hung(self) -> None:
        """If a batch has exceeded `batch_timeout_s`, store the whole queue and end the process."""
        if self._watchdog.busy_s <= self.batch_timeout_s:
            return
        for received in self._frame_queue.drain_frames():
            self._store_unclassified(received, "the classifier hung")
        self._overflow_sink.close()
        description = "the classifier hung; its queue is stored unclassified"
        self._reports.record_fault(Fault.MODEL, description)
        self._reports.flush()
        raise SystemExit
