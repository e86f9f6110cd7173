"""Recording a run: the workers' reports go to the output directory, the counters and the log."""

import json
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from itertools import groupby
from math import inf
from pathlib import Path

from hitfinder.config import Config
from hitfinder.config.run import MB
from hitfinder.detector.context import Context
from hitfinder.errors import OutputError
from hitfinder.indexing import IndexingContext
from hitfinder.monitor.counters import Fault, RunCounters, WorkerGauges
from hitfinder.monitor.disk_forecast import DiskForecast
from hitfinder.monitor.logs import WarningThrottle, log
from hitfinder.monitor.run_plots import RunPlots
from hitfinder.pipeline.calibration import CalibrationUpdate
from hitfinder.pipeline.indexing import describe_geometry, get_learned_centre
from hitfinder.run.field_check import FieldCheck
from hitfinder.run.messages import (
    FRAME_INDICES_PER_WORKER,
    Arrival,
    Job,
    LiveSource,
    ReplaySource,
    WorkerReport,
)
from hitfinder.run.report import load_plots, save_plots, write_report
from hitfinder.run.summary import Summary, Timing, build_summary, save_reprocessing_config
from hitfinder.store import recovery
from hitfinder.store.file_io import translate_write_errors
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.store.paths import FRAME_LOG
from hitfinder.store.rows import Row, read_field_values
from hitfinder.veto import VetoState, VetoStatus

__all__ = ["RunRecorder", "open_recorder"]

_PROGRESS_INTERVAL_S = 0.25
_STATE_SAVE_INTERVAL_S = 1.0
_PLOTS_SAVE_INTERVAL_S = 30.0
_ADVICE_INTERVAL_S = 60.0
_MIN_UNINDEXED_FRAMES = 5
_MAX_TOTAL = 2**63 - 1  # a corrupt id can open a gap of any size


class RunRecorder:
    """The supervisor's only writer of rows, totals and faults. Use it from one thread.

    The totals are kept in `directory`. `counters.totals` is this command's share of them.
    """

    def __init__(
        self,
        directory: OutputDirectory,
        counters: RunCounters,
        plots: RunPlots,
        config: Config,
        on_progress: Callable[[RunCounters], None] = lambda _: None,
    ) -> None:
        self.directory = directory
        self.counters = counters
        self.worker_count = 0
        self.device = ""
        self._totals = directory.state.totals
        self._initial_totals = deepcopy(self._totals)
        self._plots = plots
        self._on_progress = on_progress
        self._in_flight: dict[int, Arrival] = {}  # by frame index: received, and without a row
        self._peak_memory_bytes = 0
        self._veto: VetoStatus | None = None
        self._warnings: dict[str, str] = {}  # by their text without its numbers
        self._fault_log, self._advice_log = WarningThrottle(), WarningThrottle(_ADVICE_INTERVAL_S)
        self._field_check = FieldCheck(config, self._advice_log)
        self._disk_forecast = DiskForecast()
        self._last_progress_time = self._last_state_save_time = -inf
        self._last_plots_save_time = time.monotonic()
        self.apply_config(config, directory.increment_counter("settings"), counters.model_hash)

    def apply_config(self, config: Config, settings_version: int, model_hash: str) -> None:
        """Use `config` for new jobs and for the summary, and save it for unjudged.lst."""
        self._config = config
        self.counters.is_keeping_all = config.output.keep_all
        self.counters.settings_version, self.counters.model_hash = settings_version, model_hash
        save_reprocessing_config(self.directory.path, config.to_json())

    def create_job(self, source: LiveSource | ReplaySource) -> Job:
        """Return the job of processing `source`, with a new worker serial."""
        serial, version = self.directory.increment_counter("worker"), self.counters.settings_version
        return Job(source, self.directory.path, serial, self.worker_count, self._config, version)

    def record_report(self, report: WorkerReport, worker_index: int | None = None) -> None:
        """Log the rows of `report` and publish its files. Dask has no `worker_index`."""
        self._in_flight.update((arrival.frame_index, arrival) for arrival in report.arrivals)
        self._totals.received += len(report.arrivals)
        self.directory.append_rows(report.rows)
        counters = self.counters
        with counters.lock:
            self._count_rows(report.rows)
            counters.pixel_bytes_stored += report.pixel_bytes_stored
            for stage_time in report.stage_times:
                counters.record_stage_time(*stage_time)
            if worker_index is not None:
                counters.workers[worker_index] = WorkerGauges(
                    report.queue_bytes, report.peak_memory_bytes, self._config.live.queue_mb * MB
                )
        try:
            self._plots.apply_updates(report.plot_updates)
        except Exception as error:  # noqa: BLE001  # a failing plot must not end the run
            self._advice_log.log_warning("plots", f"the plots leave out frames: {error!r}", count=0)
        self._peak_memory_bytes = max(self._peak_memory_bytes, report.peak_memory_bytes)
        for kind, (count, description) in report.faults.items():
            self.record_fault(kind, description, count)
        self._field_check.check_rows(report.rows)
        for file in report.finished_files:
            self.directory.publish_file(file)

    def record_fault(self, kind: Fault, description: str, count: int = 1) -> None:
        """Count `count` faults of `kind`, and log `description` at a limited rate."""
        self.counters.faults[kind] += count
        self._fault_log.log_warning(kind, description, count)

    def record_calibration(self, update: CalibrationUpdate) -> None:
        """Record the failure of `update`, or its warning about the setup if that is the first."""
        if update.error:
            self.record_fault(Fault.CALIBRATION, f"{update.error}; storing frames unclassified")
        # Each calibration of a setup repeats the warning with slightly different numbers.
        if warning := update.calibration.warning:
            key = _remove_numbers(warning)
            if key not in self._warnings:
                log.warning("%s", warning)
            self._warnings[key] = warning
            self.counters.warnings = list(self._warnings.values())

    def record_refinement(
        self, refined: IndexingContext | None, frame_count: int, duration_s: float
    ) -> None:
        """Record a refinement of the geometry on `frame_count` frames; None if none indexed."""
        with self.counters.lock:
            self.counters.record_stage_time("refine", duration_s, frame_count)
        warning = (
            f"None of {frame_count} strong frames indexes. Check --cell, and the geometry's "
            "distance and photon energy."
        )
        has_failed = not refined and frame_count >= _MIN_UNINDEXED_FRAMES
        self._set_warning("cell", warning if has_failed else None)

    def record_geometry(self, context: Context, indexing: IndexingContext | None) -> None:
        """Show how far the given geometry is from that of `indexing`, or else of `context`."""
        self._set_warning("geometry", describe_geometry(context, indexing))
        if indexing and indexing.refinement.lattice_count:
            shift_x, shift_y = indexing.refinement.shift_m
            pixel_m = indexing.detector.pixel_m
            self.counters.beam_offset_px = -shift_x / pixel_m, -shift_y / pixel_m
            self.counters.distance_offset_m = indexing.refinement.distance_offset_m
        else:
            self.counters.beam_offset_px = get_learned_centre(context)

    def _set_warning(self, key: str, warning: str | None) -> None:
        """Replace or remove the warning `key`. It is logged when its wording changes."""
        previous = self._warnings.pop(key, "")
        if warning:
            self._warnings[key] = warning
            if _remove_numbers(warning) != _remove_numbers(previous):
                log.warning("%s", warning)
        self.counters.warnings = list(self._warnings.values())

    def record_veto_status(self, status: VetoStatus) -> None:
        """Show `status` in the metrics and the summary, and log a change of its state."""
        previous, self.counters.veto, self._veto = self.counters.veto, status, status
        if status.state != previous.state:
            level = logging.WARNING if status.state == VetoState.FAILED else logging.INFO
            log.log(level, "%s", status.format_description())

    def record_missing_ids(self, series: str, gaps: Sequence[tuple[int, int]]) -> None:
        """Record that the ids in `gaps`, as (start, stop), of `series` never arrived."""
        ranges = [(str(start), str(stop - 1), stop - start) for start, stop in gaps]
        self.directory.append_missing_ranges(series, ranges, "never_arrived")
        count = sum(stop - start for start, stop in gaps)
        self._totals.missing = min(self._totals.missing + count, _MAX_TOTAL)
        self._publish_totals()
        self._fault_log.log_warning("missing", f"{count} id(s) of series {series} never arrived")

    def record_late_id(self, series: str, event_id: int) -> None:
        """Record that `event_id`, which was logged as missing from `series`, has arrived."""
        self.directory.append_missing_ranges(
            series, [(str(event_id), str(event_id), -1)], "arrived_late"
        )
        self._totals.missing -= 1
        with self.counters.lock:
            self._publish_totals()
            self.record_fault(Fault.LATE_ID, f"id {event_id} of series {series} arrived late")

    def record_undelivered(self, message_count: int) -> None:
        """Count as lost `message_count` messages that the relay received and no worker did."""
        self._totals.received += message_count
        self._totals.lost += message_count
        self._publish_totals()

    def record_restart(self) -> None:
        """Count the replacement of a dead worker."""
        self.counters.restarts += 1

    def remove_worker_gauges(self, worker_index: int) -> None:
        with self.counters.lock:
            self.counters.workers.pop(worker_index, None)

    def rebuild_files(self, worker_serial: int) -> list[str]:
        """Rebuild a dead worker's open files from their journals, and return their names.

        Unlike the other methods, this slow one may run in another thread.
        """
        return recovery.rebuild_files(self.directory.unfinished_directory, f"w{worker_serial:04}_")

    def record_recovery(self, worker_serial: int, file_names: Sequence[str]) -> list[Row]:
        """Publish the files from `rebuild_files`, and count the worker's other frames as lost.

        Returns the recovered rows whose frames the worker had not even reported as arrivals.
        """
        unannounced_rows = []
        for name in file_names:
            unannounced_rows += self._count_rows(
                recovery.publish_rebuilt_file(self.directory, name)
            )
        lost_arrivals = [
            self._in_flight.pop(index)
            for index in list(self._in_flight)
            if index // FRAME_INDICES_PER_WORKER == worker_serial
        ]
        for series, arrivals in groupby(lost_arrivals, lambda arrival: arrival.series):
            ranges = [(arrival.event, arrival.event, 1) for arrival in arrivals]
            self.directory.append_missing_ranges(series, ranges, "lost_with_worker")
        if lost_arrivals:
            self._totals.lost += len(lost_arrivals)
            self._publish_totals()
            log.error("%d frames were lost with a worker; see missing.csv", len(lost_arrivals))
        return unannounced_rows

    def run_periodic_tasks(self) -> None:
        """Show progress and save state when due. Call it in every iteration of the event loop."""
        now = time.monotonic()
        if now - self._last_progress_time >= _PROGRESS_INTERVAL_S:
            self._last_progress_time = now
            self.counters.record_snapshot()
            self._on_progress(self.counters)
        if now - self._last_state_save_time >= _STATE_SAVE_INTERVAL_S:
            self._last_state_save_time = now
            self.directory.save_state()
            self._check_disk_space(now)
        if now - self._last_plots_save_time >= _PLOTS_SAVE_INTERVAL_S:
            self._last_plots_save_time = now
            save_plots(self.directory.path, self._plots)

    def finish_run(
        self, *, is_complete: bool, absent_inputs: Sequence[str] = (), remaining_frames: int = 0
    ) -> Summary:
        """Sync the directory, write its summary and report, and return the summary.

        Call it once no worker is left. The arguments become the summary's fields.
        """
        recovery.recover_files(self.directory)
        self.directory.sync_files()
        counters, plots = self.counters, self._plots
        summary = build_summary(self.directory, is_complete=is_complete)
        summary.remaining_frames = remaining_frames
        summary.absent_inputs = list(absent_inputs)
        summary.faults = {str(kind): count for kind, count in counters.faults.items() if count}
        if counters.indexing.counts:
            summary.indexing = dict(counters.indexing.get_totals())
        summary.veto, summary.warnings = self._veto, list(self._warnings.values())
        summary.restarts = counters.restarts
        summary.model_hash = counters.model_hash
        summary.settings = json.loads(self._config.to_json())
        if counters.totals.row_count:
            summary.timing = Timing.from_counters(
                counters, self.worker_count, self.device, self._peak_memory_bytes
            )
        summary.group_by, summary.groups = plots.group_by, plots.groups
        summary.save_json()
        save_plots(self.directory.path, plots)
        write_report(summary, plots)
        return summary

    def _count_rows(self, rows: Sequence[Row]) -> list[Row]:
        """Count `rows`, which are already in the log; return those that had no arrival."""
        unannounced_rows = [row for row in rows if self._in_flight.pop(row.index, None) is None]
        self._totals.received += len(unannounced_rows)
        with self.counters.lock:
            self._publish_totals()
            for row in rows:
                self.counters.count_row(row)
                group = row.fields.get(self._config.monitor.group_by, "")
                self.counters.indexing.count_frame(
                    group, row.verdict, row.lattices, row.is_indexing_skipped
                )
        return unannounced_rows

    def _publish_totals(self) -> None:
        """Give the readers of `counters` a consistent snapshot of this command's totals."""
        with self.counters.lock:
            self.counters.totals = self._totals - self._initial_totals

    def _check_disk_space(self, now: float) -> None:
        """Update the free space and its forecast in the counters at time `now`; warn if low."""
        counters, forecast = self.counters, self._disk_forecast
        with translate_write_errors(self.directory.path):
            free_bytes = shutil.disk_usage(self.directory.path).free
        forecast.update(now, counters.pixel_bytes_stored, free_bytes)
        counters.free_bytes, counters.full_in_s = free_bytes, forecast.full_in_s
        remaining_s, frames_per_s = inf, counters.get_recent_rates().frames_per_s
        if counters.expected and frames_per_s:
            remaining_s = (counters.expected - counters.totals.row_count) / frames_per_s
        if warning := forecast.get_warning(remaining_s):
            self._advice_log.log_warning("disk", warning, count=0)


def _remove_numbers(text: str) -> str:
    return re.sub(r"[-+.\de]*\d", "", text)


@contextmanager
def open_recorder(
    path: Path,
    config: Config,
    counters: RunCounters,
    *,
    is_live: bool,
    on_progress: Callable[[RunCounters], None],
    prepare_directory: Callable[[OutputDirectory], None],
    kill_workers: Callable[[], None],
) -> Iterator[RunRecorder]:
    """Start the HTTP server, lock the output directory at `path`, and yield its recorder.

    `prepare_directory` claims and recovers the directory, or raises to refuse it. If the `with`
    block raises, this calls `kill_workers` and writes the summary of an incomplete run.
    """
    plots = load_plots(path, is_live=is_live)
    with ExitStack() as stack:
        if config.monitor.http is not None:
            from hitfinder.monitor.server import serve_monitor  # aiohttp is slow to import

            server = serve_monitor(config.monitor.http, counters, plots, config.monitor, path)
            counters.url = url = stack.enter_context(server)
            log.info("the live page is at %s/ and the metrics are at %s/metrics", url, url)
        directory = stack.enter_context(OutputDirectory(path))
        prepare_directory(directory)
        if (group_by := config.monitor.group_by) != plots.group_by:
            plots.recount_groups(group_by, read_field_values(directory.path / FRAME_LOG, group_by))
        recorder = RunRecorder(directory, counters, plots, config, on_progress)
        try:
            yield recorder
        except BaseException:
            kill_workers()
            with suppress(OutputError):
                recorder.finish_run(is_complete=False)
            raise
