"""Saving and loading an output directory's plots, and writing its report.html."""

import json
import shlex
from collections.abc import Mapping
from contextlib import closing
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hitfinder.config.run import MonitorSettings
from hitfinder.errors import InputError, OutputError
from hitfinder.frame import Verdict
from hitfinder.indexing.log_records import LATTICE_LOG
from hitfinder.monitor.audit import AuditResult, VetoAudit
from hitfinder.monitor.frame_lookup import FrameLookup
from hitfinder.monitor.lattices import LatticeMonitor, merge_indexing_data
from hitfinder.monitor.logs import log
from hitfinder.monitor.plot_update import CLASSIFIED_VERDICTS
from hitfinder.monitor.report import render_report
from hitfinder.monitor.run_plots import RunPlots
from hitfinder.run.input_ids import InputIdResolver
from hitfinder.run.summary import Summary, build_next_commands, save_reprocessing_config
from hitfinder.store import FORMAT
from hitfinder.store.file_io import write_atomic
from hitfinder.store.frame_lists import get_list_names
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.store.paths import FRAME_LOG, REPROCESSING_CONFIG, STATE_DIRECTORY
from hitfinder.store.relocation import find_previous_directory
from hitfinder.store.run_state import RunState

__all__ = [
    "REPORT",
    "StreamResults",
    "load_plots",
    "regenerate_report",
    "relocate_summary",
    "save_plots",
    "write_report",
]

REPORT = "report.html"
_PLOTS_FILE = f"{STATE_DIRECTORY}/views"
_LATTICE_TIMEOUT_FACTOR = 8  # hitfinder's own lattices need their reflections predicted
_FINAL_READ_TIMEOUT_S = 1  # so that a long stream does not delay the end of a run


class StreamResults(NamedTuple):
    """What a run's CrystFEL streams show. Each is None if there is no stream for it."""

    indexing: dict[str, Any] | None  # from `IndexingMonitor.build_plot_data`
    audit: AuditResult | None


def load_plots(directory: Path, *, is_live: bool | None = None) -> RunPlots:
    """Return the plots saved in `directory`, or empty ones. `is_live` is as for `RunPlots`."""
    try:
        serialized = (directory / _PLOTS_FILE).read_bytes()
    except OSError:
        serialized = None
    return RunPlots(serialized, is_live=is_live)


def save_plots(directory: Path, plots: RunPlots) -> None:
    """Save `plots` in `directory`. A write error is only logged, so that the run continues."""
    try:
        write_atomic(directory / _PLOTS_FILE, plots.serialize_state())
    except OutputError as error:
        log.warning("cannot save the plots: %s", error)


def write_report(summary: Summary, plots: RunPlots) -> None:
    """Write report.html at the end of the run of `summary`. An error is only logged."""
    try:
        results = _read_streams(summary, plots, {}, None, _FINAL_READ_TIMEOUT_S)
        _write_html(Path(summary.directory) / REPORT, summary, plots, results)
    except (InputError, OutputError) as error:
        log.warning("cannot write %s: %s", REPORT, error)


def regenerate_report(
    directory: Path, report_path: Path, overrides: Mapping[str, Any], frames_per_s: float | None
) -> StreamResults:
    """Write the report on `directory` to `report_path`, and return the results of its streams.

    A run may still be writing `directory`. `overrides` replace the run's [monitor] settings, and
    `frames_per_s` its frame rate. Raises InputError if these do not fit the stream.
    """
    summary = _load_summary(directory.resolve())
    plots = load_plots(directory)
    results = _read_streams(summary, plots, overrides, frames_per_s, inf)
    if not results.indexing and (overrides or frames_per_s):
        raise InputError(f"{directory} has no hits.stream to merge; name the stream with --stream")
    if results.indexing and "error" in results.indexing:
        raise InputError(results.indexing["error"])
    try:
        _write_html(report_path, summary, plots, results)
    except OutputError:
        raise OutputError(f"cannot write {report_path}; give another path with --output") from None
    return results


def relocate_summary(summary: Summary, directory: Path, state: RunState | None) -> Summary:
    """Return `summary` with its commands and paths pointing at `directory`."""
    settings = summary.settings
    stream = settings.get("monitor", {}).get("stream")
    if stream and Path(stream).is_relative_to(summary.directory):
        stream = str(directory / Path(stream).relative_to(summary.directory))
        settings = settings | {"monitor": settings["monitor"] | {"stream": stream}}
    commands = build_next_commands(directory, state) if state else {}
    return msgspec.structs.replace(
        summary, directory=str(directory), next=commands, settings=settings
    )


def _update_directory(directory: Path, summary: Summary | None, state: RunState) -> None:
    """Update the lists and settings in `directory` that commands use. Errors are only logged."""
    list_paths = (directory / f"{name}.lst" for name in get_list_names(state))
    is_moved = (summary and summary.directory != str(directory)) or any(
        find_previous_directory(path) for path in list_paths if path.exists()
    )
    try:
        needs_config = summary and summary.verdicts[Verdict.UNCLASSIFIED] and summary.settings
        if summary and needs_config and not (directory / REPROCESSING_CONFIG).exists():
            save_reprocessing_config(directory, json.dumps(summary.settings))
        if is_moved:
            with OutputDirectory(directory, create=False):  # opening it relocates the lists
                if summary:
                    relocate_summary(summary, directory, state).save_json()
    except OutputError as error:
        log.warning("the lists and settings in %s are not updated: %s", directory, error)


def _write_html(path: Path, summary: Summary, plots: RunPlots, results: StreamResults) -> None:
    write_atomic(path, render_report(msgspec.to_builtins(summary), plots, *results))


def _get_monitor_settings(summary: Summary, overrides: Mapping[str, Any]) -> MonitorSettings:
    """Return the [monitor] settings of `summary` with `overrides` applied. Raises InputError."""
    values = summary.settings.get("monitor", {}) | dict(overrides)
    try:
        return msgspec.convert(values, MonitorSettings, dec_hook=lambda _, path: Path(path))
    except msgspec.ValidationError as error:
        raise InputError(f"{error}; see `hitfinder report --help`") from None


def _read_streams(
    summary: Summary,
    plots: RunPlots,
    overrides: Mapping[str, Any],
    frames_per_s: float | None,
    timeout_s: float,
) -> StreamResults:
    """Return the results of the run's streams, reading for about `timeout_s` for each result.

    If the main stream is unreadable, the indexing data holds only the error's message.
    """
    directory, settings = Path(summary.directory), _get_monitor_settings(summary, overrides)
    stream = settings.stream or directory / "hits.stream"
    verdict_counts = [summary.verdicts[verdict] for verdict in CLASSIFIED_VERDICTS]
    frames_per_s = frames_per_s or plots.get_frame_rate()
    lattices, lattice_data = LatticeMonitor(directory / LATTICE_LOG, settings), None
    if lattices.is_available:
        lattices.read_new_chunks(_LATTICE_TIMEOUT_FACTOR * timeout_s)
        lattice_data = lattices.build_plot_data(verdict_counts, frames_per_s, plots.groups)
    with closing(InputIdResolver(summary.settings, stream.parent)) as resolver:
        lookup = FrameLookup(directory / FRAME_LOG, resolver.resolve_ids)
        audit = VetoAudit(directory, settings.stream, lookup)
        audit.read_new_chunks(timeout_s)
        audit_result = audit.build_result(summary.verdicts[Verdict.MISS])
        if not settings.stream and not stream.exists():
            return StreamResults(lattice_data, audit_result)
        from hitfinder.monitor.indexing import IndexingMonitor  # gemmi and SciPy import slowly

        monitor = IndexingMonitor(stream, lookup, settings)
        try:
            monitor.read_new_chunks(timeout_s)
        except InputError as error:
            message = str(error).encode(errors="replace").decode()
            return StreamResults({"unreadable": message, "error": message}, audit_result)
    indexing = monitor.build_plot_data(verdict_counts, frames_per_s)
    return StreamResults(merge_indexing_data(indexing, lattice_data), audit_result)


def _load_summary(directory: Path) -> Summary:
    """Return the summary.json of `directory`, or one from its run state if that is more recent."""
    state = _read_json(directory / STATE_DIRECTORY / "ledger.json", RunState)
    saved_summary = _read_json(directory / "summary.json", Summary)
    if saved_summary and (not state or state.totals.row_count == saved_summary.frames):
        if state:
            _update_directory(directory, saved_summary, state)
        return relocate_summary(saved_summary, directory, state)
    if not state:
        raise InputError(f"{directory} holds no run of hitfinder; give a run's output directory")
    _update_directory(directory, None, state)
    recover_command = shlex.join(("hitfinder", "recover", str(directory)))
    return Summary(
        directory=str(directory),
        complete=False,
        frames=state.totals.row_count,
        next={"finish the open files, if the run was killed": recover_command},
        **msgspec.structs.asdict(state.totals),
    )


def _read_json(path: Path, struct_type: type[Summary] | type[RunState]) -> Any:
    """Return the `struct_type` in `path`, or None if it is absent. Raises InputError if invalid."""
    try:
        decoded: Any = msgspec.json.decode(path.read_bytes(), type=struct_type)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from None
    except msgspec.DecodeError:
        decoded = None
    if not decoded or decoded.format != FORMAT:
        raise InputError(f"{path} is damaged or from another version of hitfinder; move it away")
    return decoded
