"""A live run's event loop: it routes the workers' messages, and decides readiness and shutdown."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

from hitfinder import sources
from hitfinder.config import Config
from hitfinder.errors import HitfinderError
from hitfinder.monitor.counters import Fault
from hitfinder.monitor.logs import log
from hitfinder.run.controls import RunControls
from hitfinder.run.live.config_reloader import ConfigReloader
from hitfinder.run.live.context_registry import ContextRegistry
from hitfinder.run.live.series_coordinator import SeriesCoordinator
from hitfinder.run.live.stream_health import StreamHealth
from hitfinder.run.messages import (
    FRAME_INDICES_PER_WORKER,
    Arrival,
    BindingRequest,
    FrameObserved,
    LiveSource,
    PrepareReload,
    ProtocolDetected,
    ReloadPrepared,
    StrongFrameFound,
    TrialsCompleted,
    WorkerReport,
)
from hitfinder.run.recorder import RunRecorder
from hitfinder.run.worker_handle import WorkerExited, WorkerHandle
from hitfinder.run.worker_pool import PoolEvent, WorkerPool, WorkerRecovered, WorkerStarted
from hitfinder.serialization import serialize
from hitfinder.transport.indexer_feed import NOT_SERVED_WARNING, IndexerServer
from hitfinder.transport.receiver import HANG_UP_WARNING
from hitfinder.transport.relay_handle import (
    RelayHandle,
    RemoveWorker,
    SaveUndelivered,
    StartReceiving,
    StopReceiving,
)
from hitfinder.transport.series_messages import SeriesEnded, SeriesStarted

__all__ = ["LiveSupervisor"]

_POLL_INTERVAL_S = 0.02


class LiveSupervisor:
    def __init__(
        self,
        urls: Sequence[str],
        config: Config,
        controls: RunControls,
        recorder: RunRecorder,
        pool: WorkerPool,
        relay: RelayHandle | None,
        indexer: IndexerServer | None,
    ) -> None:
        self._controls = controls
        self._recorder = recorder
        self._directory = directory = recorder.directory
        self._counters = recorder.counters
        self._pool = pool
        self._relay = relay
        self._indexer = indexer
        self._forward_url = config.live.forward
        self._source = LiveSource(
            tuple(urls), relay.directory if relay else None, indexer.submit_url if indexer else None
        )
        self._contexts = ContextRegistry(config, directory, recorder, pool.broadcast_message)
        self._series = SeriesCoordinator(
            config, directory.path, recorder, self._contexts, pool.broadcast_message
        )
        self._reloader = ConfigReloader(
            config, controls, pool, directory, self._counters, self._contexts.validate_settings
        )
        protocol = sources.create_protocol(config.input.protocol, config.input)
        self._stream_health = StreamHealth(protocol.name, protocol.socket_type)
        self._transport_fault_counts: Counter[Fault] = Counter()  # those already recorded
        self._stream_error: HitfinderError | None = None
        self._has_started = self._is_relay_stopping = False
        self._handled_stop_count = 0

    def run(self) -> None:
        """Start the workers, and handle their events until the run is stopped and drained.

        A fatal error is raised only after draining.
        """
        with closing(self._series), closing(self._contexts):
            self._pool.start_job(self._source, self._recorder)
            while not self._pool.is_finished:
                for worker, event in self._pool.poll_events(_POLL_INTERVAL_S):
                    self._handle_event(worker, event)
                self._run_periodic_tasks()
            self._series.log_final_gaps()
            self._close_transport()
        if error := self._get_fatal_error():
            raise error
        if exception := self._pool.unresolved_exception:
            raise HitfinderError(
                f"a worker failed ({exception}), and no replacement stored a frame; "
                "see the log above"
            )

    def _handle_event(self, worker: WorkerHandle, event: PoolEvent) -> None:
        """Pass `event` from `worker` to the component that handles its type."""
        match event:
            case WorkerReport():
                self._handle_report(worker, event)
            case FrameObserved():
                self._contexts.add_observation(event)
            case StrongFrameFound():
                self._contexts.add_strong_frame(event)
            case TrialsCompleted():
                self._contexts.add_trials(event)
            case BindingRequest():
                self._series.handle_binding_request(worker, event)
            case SeriesStarted():
                self._series.handle_start(event)
            case SeriesEnded():
                self._series.handle_end(event)
            case ReloadPrepared():
                self._reloader.handle_reply(worker, event)
            case ProtocolDetected(name):
                self._stream_health.record_other_protocol(name)
            case WorkerStarted():
                for message in self._contexts.get_context_messages():
                    worker.send(serialize(message))  # now, since the registry mutates it
                if self._reloader.pending:
                    worker.send(self._reloader.pending)
            case WorkerExited() if self._relay:
                self._relay.send(RemoveWorker(worker.serial))
            case WorkerRecovered(rows):
                arrivals = [Arrival(row.index, row.series, row.event) for row in rows]
                self._series.handle_arrivals(arrivals, None)

    def _handle_report(self, worker: WorkerHandle, report: WorkerReport) -> None:
        """Update the series, warm-ups and stream health from `report`; the pool has logged it."""
        trains = [Arrival(0, train.series, str(train.number)) for train in report.trains]
        self._series.handle_arrivals(report.arrivals + trains, worker.serial)
        self._contexts.count_warmup_frames(report.rows)
        hang_up_count, _ = report.faults.get(Fault.HANG_UP, (0, ""))
        self._stream_health.record_hang_ups(hang_up_count, time.monotonic())
        self._stream_health.record_rows(report.rows, time.monotonic())

    def _run_periodic_tasks(self) -> None:
        """Check the transport, readiness and stop requests; run each component's periodic work."""
        if self._relay:
            self._relay.update_status()
        self._record_transport_faults()
        self._check_stream_health()
        stop_count = max(self._controls.stop_count, self._get_fatal_error() is not None)
        self._update_readiness(is_stopping=stop_count > 0)
        if stop_count > self._handled_stop_count:
            self._stop_upstream_first(stop_count)
        self._series.run_periodic_tasks()
        self._contexts.publish_calibrations()
        self._reloader.advance_reload(self._apply_reload)
        self._recorder.run_periodic_tasks()

    def _get_fatal_error(self) -> HitfinderError | None:
        relay_error = self._relay.error if self._relay else None
        return relay_error or self._stream_error or self._pool.error

    def _check_stream_health(self) -> None:
        """Set `_stream_error`, which ends the run, if the stream cannot be decoded."""
        # The frames that a crashing worker saves are logged as corrupt, though the stream is sound.
        has_crash = self._pool.unresolved_exception or any(
            worker.has_crashed for worker in self._pool.workers.values()
        )
        if not (self._get_fatal_error() or has_crash):
            queued_count = self._counters.totals.in_flight
            self._stream_error = self._stream_health.get_fatal_error(time.monotonic(), queued_count)

    def _update_readiness(self, *, is_stopping: bool) -> None:
        """Update `is_ready` in the counters. When all workers are first ready, start the relay."""
        workers = self._pool.workers.values()
        is_ready = not is_stopping and all(worker.is_ready for worker in workers)
        if is_ready and not self._has_started:
            self._has_started = True
            if self._relay:
                self._relay.send(StartReceiving())
            log.info("ready, with %d worker(s) on %s", len(workers), self._recorder.device)
        is_failing = self._pool.is_failing or self._stream_health.is_failing(time.monotonic())
        self._counters.is_ready = is_ready and not is_failing

    def _stop_upstream_first(self, stop_count: int) -> None:
        """Stop the relay, and once the workers have all of its messages, stop the workers."""
        if self._relay and not self._relay.is_drained:
            if not self._is_relay_stopping:
                self._is_relay_stopping = True
                self._relay.send(StopReceiving())
            return
        self._handled_stop_count = stop_count
        if queued_count := self._counters.totals.in_flight:
            hint = "; signal again to store them unclassified" if stop_count == 1 else ""
            log.info("stopping after %d queued frames%s", queued_count, hint)
        self._pool.stop_workers(skip_classification=stop_count > 1)

    def _apply_reload(self, reload: PrepareReload) -> None:
        """Apply the settings of `reload` to the supervisor's components."""
        has_model_changed = (reload.config.model, reload.model_hash) != (
            self._pool.config.model,
            self._counters.model_hash,
        )
        self._recorder.apply_config(reload.config, reload.settings_version, reload.model_hash)
        self._contexts.apply_config(reload.config, has_model_changed=has_model_changed)
        self._series.apply_config(reload.config)
        self._pool.config = reload.config

    def _close_transport(self) -> None:
        """Close the indexer server and the relay, which saves its undelivered messages."""
        if self._indexer:
            self._indexer.close()
        if relay := self._relay:
            first_index = self._directory.increment_counter("worker") * FRAME_INDICES_PER_WORKER
            relay.send(SaveUndelivered(self._directory.path, first_index))
            relay.close()
            if count := relay.status.undelivered_count:
                self._recorder.record_undelivered(count)
                outcome = (
                    "they are saved in rejected/"
                    if relay.status.has_saved_undelivered
                    else "they are lost"
                )
                log.error("%d messages reached no worker; %s", count, outcome)
        self._record_transport_faults()

    def _record_transport_faults(self) -> None:
        """Record the increase in the fault totals of the relay and the indexer server."""
        totals = []
        if self._relay:
            status = self._relay.status
            no_consumer = f"no consumer reads {self._forward_url}, so messages are not forwarded"
            totals.append((Fault.NOT_FORWARDED, status.not_forwarded_count, no_consumer))
            totals.append((Fault.HANG_UP, status.hang_up_count, HANG_UP_WARNING))
        if self._indexer:
            totals.append((Fault.NOT_SERVED, self._indexer.not_served_count, NOT_SERVED_WARNING))
        for kind, total, description in totals:
            if new_count := total - self._transport_fault_counts[kind]:
                self._transport_fault_counts[kind] = total
                self._recorder.record_fault(kind, description, new_count)
                if kind == Fault.HANG_UP:
                    self._stream_health.record_hang_ups(new_count, time.monotonic())
