"""Sharing series' starts and ends among workers and peers, and binding layouts to setups."""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec

from hitfinder.config import Config
from hitfinder.monitor.counters import Fault
from hitfinder.run.live.context_registry import ContextRegistry
from hitfinder.run.live.series_tracker import SeriesTracker
from hitfinder.run.messages import (
    Arrival,
    BindingRequest,
    BindLayout,
    SupervisorMessage,
    UnbindLayouts,
)
from hitfinder.run.recorder import RunRecorder
from hitfinder.run.worker_handle import WorkerHandle
from hitfinder.serialization import deserialize, serialize
from hitfinder.sources import PROTOCOLS
from hitfinder.store.file_io import write_atomic
from hitfinder.store.paths import STATE_DIRECTORY
from hitfinder.transport.peers import PeerLink
from hitfinder.transport.series_messages import EventsReceived, SeriesEnded, SeriesStarted

__all__ = ["SeriesCoordinator"]

_MAX_LAYOUTS_PER_SERIES = 64


class _PendingRequest(NamedTuple):
    worker: WorkerHandle
    request: BindingRequest
    start_time: float  # stored here, because the tracker may evict the series


class SeriesCoordinator:
    """Answers each `BindingRequest` once its series' start message arrives, or on a timeout."""

    def __init__(
        self,
        config: Config,
        output_directory: Path,
        recorder: RunRecorder,
        contexts: ContextRegistry,
        broadcast_message: Callable[[SupervisorMessage], None],
    ) -> None:
        self._recorder = recorder
        self._contexts = contexts
        self._broadcast_message = broadcast_message
        self._has_counter_ids = PROTOCOLS[config.input.protocol].has_sequential_ids
        self._pending_requests: list[_PendingRequest] = []
        self._tracker = SeriesTracker(
            config.live, recorder, lambda series: broadcast_message(UnbindLayouts(series))
        )
        self._peers = None
        if link_url := config.live.link:
            self._peers = PeerLink(link_url, config.live.peers, self._tracker.get_local_starts)
        # The latest start message is saved for a daemon that is restarted during that series.
        self._saved_start_path = output_directory / STATE_DIRECTORY / "start"
        self._saved_series: str | None = None
        with suppress(FileNotFoundError, msgspec.MsgspecError):
            message = deserialize(self._saved_start_path.read_bytes(), SeriesStarted)
            self._tracker.restore_start(message)
            self._saved_series = message.start.series

    def apply_config(self, config: Config) -> None:
        self._tracker.settings = config.live

    def handle_start(self, message: SeriesStarted, *, is_local: bool = True) -> None:
        """Record `message`, from a worker if `is_local` and else from a peer, and bind layouts."""
        if not self._tracker.record_start(message, is_local=is_local):
            return
        start = message.start
        if is_local and (decode_error := start.metadata.damage):
            description = f"the start message of series {start.series} is damaged: {decode_error}"
            self._recorder.record_fault(Fault.DAMAGED_START, description)
        self._answer_requests(lambda pending: pending.request.layout.series == start.series)
        if start.implied:
            return
        if is_local and self._peers:
            self._peers.send(message)
        write_atomic(self._saved_start_path, serialize(message))
        self._saved_series = start.series

    def handle_end(self, message: SeriesEnded, *, is_local: bool = True) -> None:
        """Record `message`, from a worker if `is_local` and else from a peer, and pass it on."""
        self._tracker.record_end(message.end.series)
        self._broadcast_message(message)
        if is_local and self._peers:
            self._peers.send(message)
        if message.end.series == self._saved_series:
            self._saved_start_path.unlink(missing_ok=True)

    def handle_arrivals(self, arrivals: list[Arrival], worker_serial: int | None) -> None:
        """Track the ids of `arrivals`, and with a `worker_serial` also check their order."""
        if not self._has_counter_ids:
            return
        for series, group in groupby(arrivals, lambda arrival: arrival.series):
            if events := [arrival.event for arrival in group if arrival.event]:
                self._tracker.record_events(series, events, worker_serial)
                if self._peers:
                    self._peers.send(EventsReceived(series, events))

    def handle_binding_request(self, worker: WorkerHandle, request: BindingRequest) -> None:
        """Send `worker` the setup for `request`, now or once its series' start message arrives."""
        name, shape, dtype = request.layout
        series, now = self._tracker.get_series(name), time.monotonic()
        if series.layouts and (shape, dtype) not in series.layouts:
            description = f"series {name} changed to frames of {shape[0]} x {shape[1]}, {dtype}"
            self._recorder.record_fault(Fault.SHAPE_CHANGE, description)
        if len(series.layouts) < _MAX_LAYOUTS_PER_SERIES:
            series.layouts.add((shape, dtype))
        if not series.start_message:
            series.first_request_time = min(series.first_request_time, now)
            self._pending_requests.append(
                _PendingRequest(worker, request, series.first_request_time)
            )
        elif series.is_name_reused(now, self._tracker.settings.start_wait_s):
            self._pending_requests.append(_PendingRequest(worker, request, now))
        else:
            self._send_binding(worker, request)

    def run_periodic_tasks(self) -> None:
        """Read the peers' messages, answer the requests that timed out, and log gaps."""
        for message in self._peers.poll_messages() if self._peers else ():
            match message:
                case SeriesStarted():
                    self.handle_start(message, is_local=False)
                case SeriesEnded():
                    self.handle_end(message, is_local=False)
                case EventsReceived():
                    self._tracker.record_events(message.series, message.events, None)
                case _:
                    self._recorder.record_fault(Fault.PEER, str(message))
        cutoff_time = time.monotonic() - self._tracker.settings.start_wait_s
        self._answer_requests(lambda pending: pending.start_time < cutoff_time)
        self._tracker.check_idle_series()

    def log_final_gaps(self) -> None:
        """Log the missing ids of every series. Call it once the workers have exited."""
        self.run_periodic_tasks()
        self._tracker.log_final_gaps()

    def close(self) -> None:
        if self._peers:
            self._peers.close()

    def _answer_requests(self, is_due: Callable[[_PendingRequest], bool]) -> None:
        """Send a binding for each pending request for which `is_due`, and keep the others."""
        requests, self._pending_requests = self._pending_requests, []
        for pending in requests:
            if is_due(pending):
                self._send_binding(pending.worker, pending.request)
            else:
                self._pending_requests.append(pending)

    def _send_binding(self, worker: WorkerHandle, request: BindingRequest) -> None:
        """Register the setup for `request`, and send `worker` its `BindLayout`.

        A series without a start message is recorded as a fault, once.
        """
        series = self._tracker.get_series(request.layout.series)
        if not series.start_message and not series.has_start_timed_out:
            series.has_start_timed_out = True
            self._recorder.record_fault(
                Fault.NO_START,
                f"series {series.name} has no start message, so its frames are classified "
                "without metadata and all stored",
            )
        metadata = series.start_message.start.metadata if series.start_message else None
        setup_id = self._contexts.register_setup(request, metadata)
        # Ids that repeat after the end may belong to a new series whose start was lost.
        is_ambiguous = series.has_ended and not series.is_implied and bool(series.repeated_ids)
        has_start_message = bool(series.start_message) and not is_ambiguous
        worker.send(BindLayout(request.layout, setup_id, has_start_message, series.has_ended))
