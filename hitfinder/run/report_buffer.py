"""A worker's events, batched into a few reports a second."""

import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from hitfinder.monitor.collector import PlotDataCollector
from hitfinder.monitor.counters import Fault
from hitfinder.pipeline.listener import PipelineListener
from hitfinder.run.messages import Arrival, WorkerMessage, WorkerReport
from hitfinder.run.watchdog import Watchdog
from hitfinder.sources.events import Train
from hitfinder.store.output_directory import CompletedFile
from hitfinder.store.rows import Row

__all__ = ["ReportBuffer", "get_peak_memory_bytes"]

_HEARTBEAT_INTERVAL_S = 0.25


def get_peak_memory_bytes() -> int:
    """Return this process's peak resident size. Linux's `ru_maxrss` would include the parent's."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0])


class ReportBuffer(PipelineListener):
    """Collects events from any thread, and passes reports to `send_message` on `flush`.

    Order is preserved: the supervisor learns of a frame's arrival, then its row, then its file.
    """

    def __init__(self, send_message: Callable[[WorkerMessage], None], watchdog: Watchdog) -> None:
        self.plot_collector = PlotDataCollector()
        self.queue_bytes = 0
        self._send_message = send_message
        self._watchdog = watchdog
        self._report = WorkerReport()
        self._report_lock = threading.Lock()
        self._send_lock = threading.Lock()
        self._last_send_time = 0.0

    def record_arrival(self, arrival: Arrival) -> None:
        with self._report_lock:
            self._report.arrivals.append(arrival)

    def record_train(self, train: Train) -> None:
        with self._report_lock:
            self._report.trains.append(train)

    def record_row(self, row: Row, pixel_bytes_stored: int = 0) -> None:
        with self._report_lock:
            self._report.rows.append(row)
            self._report.pixel_bytes_stored += pixel_bytes_stored

    def record_finished_file(self, file: CompletedFile) -> None:
        with self._report_lock:
            self._report.finished_files.append(file)

    def record_fault(self, kind: Fault, description: str, count: int = 1) -> None:
        with self._report_lock:
            previous_count, _ = self._report.faults.get(kind, (0, ""))
            self._report.faults[kind] = previous_count + count, description

    def record_stage_time(self, stage: str, duration_s: float, frame_count: int = 1) -> None:
        with self._report_lock:
            self._report.stage_times.append((stage, duration_s, frame_count))

    def send(self, message: WorkerMessage) -> None:
        """Send the buffered events, and then `message`."""
        with self._send_lock:
            self._send_report()
            self._send_message(message)

    def flush(self) -> None:
        """Send the buffered events, or an empty report if a heartbeat is due."""
        with self._send_lock:
            self._send_report()

    def _send_report(self) -> None:
        """Send the buffered report and start a new one. An empty one is only a heartbeat."""
        with self._report_lock:
            report, self._report = self._report, WorkerReport()
        report.plot_updates = self.plot_collector.take_updates()
        now = time.monotonic()
        if report != WorkerReport() or now - self._last_send_time > _HEARTBEAT_INTERVAL_S:
            self._last_send_time = now
            report.queue_bytes, report.busy_s = self.queue_bytes, self._watchdog.busy_s
            report.peak_memory_bytes = get_peak_memory_bytes()
            self._send_message(report)
