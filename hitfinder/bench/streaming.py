"""Timing `live` over loopback, storage included: at the maximum rate, then at a steady rate."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import zmq

from hitfinder.bench import workload
from hitfinder.bench.result import Result, Trial
from hitfinder.config import load_config
from hitfinder.detector.setup import Metadata
from hitfinder.errors import HitfinderError
from hitfinder.frame import Frame, Verdict
from hitfinder.monitor.counters import LatencyHistogram, RunCounters
from hitfinder.run.controls import RunControls
from hitfinder.run.live import run_live
from hitfinder.sources import create_protocol
from hitfinder.sources.events import SeriesEnd, SeriesStart

__all__ = ["STEADY_LOAD", "time_live"]

STEADY_LOAD = 0.7  # as a fraction of the workers' maximum rate

_PLACEHOLDER_ID = 0x7A5B_3C1D_0E2F_4061  # an image id, overwritten before each send
# Per worker: enough to keep it busy, but too little to fill its queue
_MAX_PENDING_BYTES, _MAX_PENDING_FRAMES = 2e8, 128
_STALL_TIMEOUT_S = 300  # the longest wait for the daemon to make progress


def time_live(trial: Trial, rate_hz: float | None) -> list[Result]:
    """Return the results of `trial` through `live` at the maximum rate and at `rate_hz`.

    If `rate_hz` is None, the second rate is STEADY_LOAD of the first.
    """
    output_directory, controls = trial.scratch_directory / "out", RunControls()
    overrides = {"workers.count": trial.worker_count, "model.device": trial.device}
    config = load_config(
        None, overrides | {"detector.geometry": trial.geometry_path and Path(trial.geometry_path)}
    )
    with (
        zmq.Context(io_threads=-(-trial.worker_count // 2)) as context,
        context.socket(zmq.PUSH) as socket,
        ThreadPoolExecutor(1) as executor,
    ):
        socket.linger, socket.sndhwm, socket.maxmsgsize = 0, 4, 1024
        url = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        sender = _FrameSender(socket, trial, controls)
        send_future = executor.submit(sender.run_phases, 2 * config.live.warmup_frames, rate_hz)
        try:
            summary = run_live([url], output_directory, config, controls=controls)
        finally:
            controls.request_stop()
        results = send_future.result()
    shutil.rmtree(output_directory)
    assert summary.timing
    for result in results:
        result.device = summary.timing.device
        result.memory_bytes = summary.timing.worker_memory_bytes
    return results


class _FrameSender:
    """Sends the frames of `trial` on `socket`, and reads the run's counters through `controls`."""

    def __init__(self, socket: zmq.Socket, trial: Trial, controls: RunControls) -> None:
        self._socket, self._trial, self._controls = socket, trial, controls
        self._protocol = create_protocol("dectris-v2")
        self._counters = RunCounters()
        self._sent_count = 0
        controls.on_progress = lambda counters: setattr(self, "_counters", counters)
        # Encoded once, since encoding a frame takes longer than a GPU takes to classify it
        frames = (
            Frame("1", str(_PLACEHOLDER_ID), {"data": image})
            for image in workload.read_images(trial.run_path)
        )
        self._messages = [bytearray(self._protocol.encode(frame)[0]) for frame in frames]
        self._id_offset = self._messages[0].index(_PLACEHOLDER_ID.to_bytes(8))
        self._trackers = [zmq.MessageTracker() for _ in self._messages]
        message_bytes = max(map(len, self._messages))
        self._max_pending = trial.worker_count * max(
            min(_MAX_PENDING_BYTES // message_bytes, _MAX_PENDING_FRAMES), 2
        )

    def run_phases(self, warmup_count: int, rate_hz: float | None) -> list[Result]:
        """Send `warmup_count` untimed frames, time both phases of `time_live`, stop the run."""
        try:
            self._wait_until(
                lambda: (
                    self._counters.is_ready
                    and len(self._counters.workers) == self._trial.worker_count
                )
            )
            self._send_message(self._protocol.encode(SeriesStart("1", Metadata(), None))[0])
            self._time_phase("", warmup_count, None)  # calibrates, and stores the first frames
            fastest = self._time_phase("live", self._trial.frame_count, None)
            rate_hz = rate_hz or STEADY_LOAD * fastest.frames_per_s
            steady = self._time_phase(
                f"live at {rate_hz:,.0f} Hz", self._trial.frame_count, rate_hz
            )
            self._send_message(self._protocol.encode(SeriesEnd("1"))[0])
            return [fastest, steady]
        finally:
            self._controls.request_stop()

    def _time_phase(self, name: str, frame_count: int, rate_hz: float | None) -> Result:
        """Send `frame_count` frames at `rate_hz` (None: the maximum); return the result `name`."""
        counters = self._counters
        with counters.lock:
            counters.latencies = LatencyHistogram()
            initial_verdicts = dict(counters.totals.verdicts)
            initial_stage_s = dict(counters.stage_s)
            initial_lost_count = counters.totals.lost
        start_time = time.time()
        for index in range(frame_count):
            if not rate_hz:
                self._wait_until(lambda: self._count_pending() < self._max_pending)
            elif (delay_s := start_time + index / rate_hz - time.time()) > 0:
                time.sleep(delay_s)
            self._send_frame()
        self._wait_until(lambda: not self._count_pending())
        with counters.lock:
            verdict_counts = {
                verdict: count - initial_verdicts[verdict]
                for verdict, count in counters.totals.verdicts.items()
            }
            quantiles = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
            return Result(
                interface=name,
                frame_count=frame_count,
                duration_s=counters.last_verdict_time - start_time,
                worker_count=self._trial.worker_count,
                device="",
                latency_ms={
                    key: 1e3 * counters.latencies.get_quantile(quantile)
                    for key, quantile in quantiles.items()
                },
                stage_s={
                    key: seconds - initial_stage_s.get(key, 0)
                    for key, seconds in counters.stage_s.items()
                },
                memory_bytes=0,
                kept_count=verdict_counts[Verdict.HIT] + verdict_counts[Verdict.MAYBE],
                unclassified_count=verdict_counts[Verdict.UNCLASSIFIED]
                + verdict_counts[Verdict.CORRUPT]
                + counters.totals.lost
                - initial_lost_count,
            )

    def _count_pending(self) -> int:
        """Return the number of sent frames that are neither logged nor lost."""
        return self._sent_count - self._counters.totals.row_count - self._counters.totals.lost

    def _send_frame(self) -> None:
        """Send the next message with a new image id, once ZeroMQ has released its buffer."""
        index = self._sent_count % len(self._messages)
        self._wait_until(lambda: self._trackers[index].done)
        self._messages[index][self._id_offset : self._id_offset + 8] = self._sent_count.to_bytes(8)
        self._trackers[index] = self._send_message(self._messages[index])
        self._sent_count += 1

    def _send_message(self, message: bytes | bytearray) -> zmq.MessageTracker:
        self._wait_until(lambda: bool(self._socket.poll(0, zmq.POLLOUT)))
        return self._socket.send(message, copy=False, track=True) or zmq.MessageTracker()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Poll `condition` until it holds. Raise HitfinderError on a stop request or a timeout."""
        start_time = time.monotonic()
        while not condition():
            if self._controls.stop_count or time.monotonic() > start_time + _STALL_TIMEOUT_S:
                raise HitfinderError("the benchmark failed: `live` stopped taking frames")
            time.sleep(0.002)
