"""A run's totals, for programs (summary.json) and for people."""

import json
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct, field

from hitfinder import __version__
from hitfinder.config.saved import format_reprocessing_config
from hitfinder.frame import Verdict
from hitfinder.hdf5_filters import PLUGIN_PATH
from hitfinder.indexing import list_indexamajig_options
from hitfinder.monitor.counters import RunCounters
from hitfinder.store import FORMAT
from hitfinder.store.file_io import write_atomic
from hitfinder.store.frame_lists import get_miss_list_name
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.store.paths import REPROCESSING_CONFIG
from hitfinder.store.run_state import RunState
from hitfinder.store.solutions import get_solution_paths
from hitfinder.veto import VetoStatus

__all__ = ["Summary", "Timing", "build_next_commands", "build_summary", "save_reprocessing_config"]

_INDEXING_OPTIONS = ("--peaks=cxi", "--multi", "--no-revalidate")
# The audit finds its own peaks, so that it can fail. The threshold is 0 because CrystFEL's
# default of 800 is in detector units, and hides every weak spot of a counting detector.
_AUDIT_OPTIONS = (
    "--peaks=peakfinder8",
    "--threshold=0",
    "--min-snr=4",
    "--min-peaks=4",
    "--no-retry",
)


class Timing(Struct):
    frames: int  # logged by this command
    workers: int
    device: str
    startup_s: float  # from the call to the first verdict
    judging_s: float  # from the first verdict to the last
    total_s: float
    frames_per_s: float  # while classifying
    latency_ms: dict[str, float]  # from receipt to verdict: p50, p90, p99 and max
    stage_s: dict[str, float]  # summed over workers
    worker_memory_bytes: int  # the peak of the largest worker

    @classmethod
    def from_counters(
        cls, counters: RunCounters, worker_count: int, device: str, worker_memory_bytes: int
    ) -> Self:
        """Return the timing of the command that `counters` covers, up to now."""
        frame_count = counters.totals.row_count
        judging_s = counters.last_verdict_time - counters.first_verdict_time
        quantiles = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
        return cls(
            frames=frame_count,
            workers=worker_count,
            device=device,
            startup_s=counters.first_verdict_time - counters.start_time,
            judging_s=judging_s,
            total_s=time.time() - counters.start_time,
            frames_per_s=(frame_count - 1) / judging_s if judging_s else 0.0,
            latency_ms={
                key: 1e3 * counters.latencies.get_quantile(q) for key, q in quantiles.items()
            },
            stage_s=counters.stage_s,
            worker_memory_bytes=worker_memory_bytes,
        )


class Summary(Struct, kw_only=True):
    """The counts cover the directory; `timing`, `faults` and `restarts` cover this command."""

    format: int = FORMAT
    version: str = __version__
    directory: str = field(name="folder")
    complete: bool  # the command ended normally, and a replay read each input frame exactly once
    frames: int  # rows in frames.csv
    received: int
    verdicts: dict[Verdict, int]
    kept: int
    lost: int
    missing: int
    files: int
    bytes_in: int
    bytes_stored: int
    next: dict[str, str]  # commands to run, by purpose
    group_by: str = ""  # the field whose values are the keys of `groups`
    groups: dict[str, dict[str, int]] = {}  # verdict counts
    remaining_frames: int = 0  # of an interrupted replay
    absent_inputs: list[str] = []
    faults: dict[str, int] = {}
    restarts: int = 0
    veto: VetoStatus | None = None  # the self-test; None where the command ran none
    warnings: list[str] = []  # about the calibration
    indexing: dict[str, int] = {}  # with a cell: the counts of this command's search for lattices
    model_hash: str = ""
    settings: dict[str, Any] = {}
    timing: Timing | None = None

    def save_json(self) -> None:
        """Write summary.json in the output directory."""
        text = msgspec.json.format(msgspec.json.encode(self)) + b"\n"
        write_atomic(Path(self.directory) / "summary.json", text, durable=True)

    def format_lines(self) -> list[str]:
        """Return the summary as lines for the terminal."""
        shares = [
            f"{count:,} {verdict} ({count / self.frames:.1%})"
            for verdict, count in self.verdicts.items()
            if count
        ]
        lines = [
            f"{self.frames:,} frames" + (f": {', '.join(shares)}" if shares else ""),
            f"Kept {self.kept:,} in {self.files:,} CXI file{'s' * (self.files != 1)} "
            f"({self.bytes_stored / 1e6:,.1f} MB, from {self.bytes_in / 1e6:,.1f} MB) "
            f"in {self.directory}",
        ]
        if self.veto:
            description = self.veto.format_description()
            lines.append(description[0].upper() + description[1:])
        if counts := self.indexing:
            skipped = f"; skipped {counts['skipped_frames']:,} under load" * bool(
                counts["skipped_frames"]
            )
            lines.append(
                f"Indexed {counts['indexed_frames']:,} of {counts['searched_frames']:,} hits and "
                f"maybes, with {counts['crystals']:,} lattices{skipped}"
            )
        if self.groups:
            lines.append(f"By {self.group_by or 'group'}:")
        for label, counts in self.groups.items():
            frames = sum(counts.values())
            hit, maybe = (counts.get(v, 0) / max(frames, 1) for v in (Verdict.HIT, Verdict.MAYBE))
            lines.append(f"  {label}: {frames:,} frames, {hit:.1%} hit, {maybe:.1%} maybe")
        if self.lost or self.missing:
            lines.append(f"Lost {self.lost:,}; {self.missing:,} never arrived (see missing.csv)")
        if self.timing and self.timing.frames:
            timing = self.timing
            rate = f", then {timing.frames_per_s:,.0f} frames/s" if timing.judging_s > 0.1 else ""
            lines.append(
                f"First verdict after {timing.startup_s:.1f} s{rate} "
                f"({timing.workers} worker{'s' * (timing.workers != 1)}, {timing.device})"
            )
        lines.append(f"Report: {self.directory}/report.html")
        indexable = self.verdicts[Verdict.HIT] + self.verdicts[Verdict.MAYBE]
        if indexable and not any(purpose.startswith("index") for purpose in self.next):
            lines.append("There is no hits.geom, since the geometry is not known; give --geometry")
        return lines + [f"To {purpose}: {command}" for purpose, command in self.next.items()]


def build_summary(directory: OutputDirectory, *, is_complete: bool) -> Summary:
    """Return a summary with the totals of `directory` and the commands to run next."""
    totals = directory.state.totals
    return Summary(
        directory=str(directory.path),
        complete=is_complete,
        frames=totals.row_count,
        next=build_next_commands(directory.path, directory.state),
        **msgspec.structs.asdict(totals),
    )


def build_next_commands(directory: Path, state: RunState) -> dict[str, str]:
    """Return shell commands, by purpose, that process the lists in `directory`."""
    commands = {}
    cell_paths = {
        solution_set.list_name: get_solution_paths(directory, solution_set)[2]
        for solution_set in state.solution_sets
    }
    for list_name in state.listings.values():
        geometry_path, miss_list = directory / f"{list_name}.geom", get_miss_list_name(list_name)
        # Without a cell, CrystFEL fits arbitrary lattices to the noise peaks of a miss.
        cell_options = ["-p", str(cell_paths[list_name])] if list_name in cell_paths else []
        audit_purpose = f"audit {miss_list}" + ("" if cell_options else " (add -p CELL_FILE)")
        for purpose, name, options in (
            (f"index {list_name}", list_name, _INDEXING_OPTIONS),
            (audit_purpose, miss_list, (*_AUDIT_OPTIONS, *cell_options)),
        ):
            list_path = directory / f"{name}.lst"
            if command := _format_indexing_command(list_path, geometry_path, options):
                commands[purpose] = command
    for solution_set in sorted(state.solution_sets, key=lambda item: item.suffix):
        solution_path, geometry_path, cell_path = get_solution_paths(directory, solution_set)
        if solution_path.exists() and solution_path.stat().st_size:
            own_options = list_indexamajig_options(solution_path, solution_set.refinement)
            commands[f"integrate {solution_path.name}"] = _format_indexing_command(
                directory / f"{solution_set.list_name}.lst",
                geometry_path,
                ["--peaks=cxi", "-p", str(cell_path), *own_options],
                geometry_path.with_suffix(".stream"),
            )
    if state.totals.verdicts[Verdict.UNCLASSIFIED]:
        arguments = ["hitfinder", "replay", directory / "unjudged.lst", "-o", directory / "later"]
        if (directory / REPROCESSING_CONFIG).exists():
            arguments += ["--config", directory / REPROCESSING_CONFIG]
        commands["judge the unclassified"] = shlex.join(map(str, arguments))
    return commands


def _format_indexing_command(
    list_path: Path, geometry_path: Path, options: Sequence[str], stream_path: Path | None = None
) -> str:
    """Return the indexamajig command for `list_path`, or "" without frames or `geometry_path`."""
    if not (geometry_path.exists() and list_path.exists() and list_path.stat().st_size):
        return ""
    files = (
        "-i",
        list_path,
        "-g",
        geometry_path,
        "-o",
        stream_path or list_path.with_suffix(".stream"),
    )
    command = shlex.join(["indexamajig", *options, *map(str, files)])
    return f"HDF5_PLUGIN_PATH={shlex.quote(PLUGIN_PATH)} {command}"


def save_reprocessing_config(directory: Path, settings_json: str) -> None:
    """Write the settings file that the command for unjudged.lst names."""
    content = format_reprocessing_config(json.loads(settings_json), directory)
    write_atomic(directory / REPROCESSING_CONFIG, content)
