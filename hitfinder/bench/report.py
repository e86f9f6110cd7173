"""A benchmark's results as text."""

import platform
from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import Path

from hitfinder.bench.result import Result
from hitfinder.bench.sources import SourceResult
from hitfinder.bench.streaming import STEADY_LOAD
from hitfinder.transport.process import count_available_cores

__all__ = [
    "SOURCE_HEADING",
    "describe_machine",
    "format_source_line",
    "format_tables",
    "format_worker_estimate",
]

SOURCE_HEADING = f"{'ms per megapixel frame':24}{'read':>8}{'bare':>8}{'ratio':>8}"

_TYPICAL_RATES_HZ = (120, 1000, 2000)


def describe_machine() -> str:
    """Return the CPU model and the number of available cores."""
    cpu_info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    names = (line.split(":")[1] for line in cpu_info.splitlines() if line.startswith("model name"))
    return f"{next(names, platform.machine()).strip()}, {count_available_cores()} cores"


def format_tables(results: Sequence[Result], frame_bytes: int) -> Iterator[str]:
    """Yield the lines of the rate and stage tables of `results`, for frames of `frame_bytes`."""
    rows = [["", "device", "workers", "frames/s", "GB/s", "p50 ms", "p90 ms", "p99 ms", "peak MB"]]
    rows[0] += ["kept", "unclassified"]
    for result in results:
        rates = f"{result.frames_per_s:,.0f}", f"{result.frames_per_s * frame_bytes / 1e9:.1f}"
        latencies = (f"{result.latency_ms[percentile]:.1f}" for percentile in ("p50", "p90", "p99"))
        counts = f"{result.kept_count / result.frame_count:.0%}", str(result.unclassified_count)
        labels = result.interface, result.device, str(result.worker_count)
        rows.append([*labels, *rates, *latencies, f"{result.memory_bytes / 1e6:,.0f}", *counts])
    yield from _align_columns(rows)
    stages = list(
        dict.fromkeys(
            stage for result in results for stage, seconds in result.stage_s.items() if seconds
        )
    )
    rows = [["ms per frame", *stages, "total"]]
    for result in results:
        stage_seconds = [
            *(result.stage_s.get(stage, 0) for stage in stages),
            result.duration_s * result.worker_count,
        ]
        rows.append(
            [
                result.interface,
                *(
                    f"{1e3 * seconds / result.frame_count:.2f}" if seconds else ""
                    for seconds in stage_seconds
                ),
            ]
        )
    yield ""
    yield from _align_columns(rows)
    for result in results:
        if result.first_verdict_s is not None:
            yield (
                f"\nFirst verdict of {result.interface}: "
                f"{result.first_verdict_s:.1f} s after the command."
            )


def format_worker_estimate(results: Sequence[Result], rate_hz: float | None) -> Iterator[str]:
    """Yield lines that estimate the workers needed at `rate_hz`, or at typical rates if None.

    The estimate uses the first of live, replay and memory that is among `results`.
    """
    by_interface = {result.interface: result for result in results}
    if basis := next(
        (by_interface[name] for name in ("live", "replay", "memory") if name in by_interface), None
    ):
        worker_rate_hz = STEADY_LOAD * basis.frames_per_s / basis.worker_count
        rates = [rate_hz] if rate_hz else _TYPICAL_RATES_HZ
        estimates = ", ".join(f"{ceil(rate / worker_rate_hz)} at {rate:,g} Hz" for rate in rates)
        yield (
            f"Workers needed, by {basis.interface} with {1 - STEADY_LOAD:.0%} to spare: "
            f"{estimates}."
        )
        if basis.device != "cpu":
            yield "Workers share a GPU, so check a larger number with --workers."


def format_source_line(result: SourceResult) -> str:
    """Return the row of `result` in the table headed by SOURCE_HEADING."""
    numbers = result.read_ms, result.bare_ms, result.read_ms / result.bare_ms
    return f"{result.source:24}" + (
        result.skipped or "".join(f"{number:8.2f}" for number in numbers)
    )


def _align_columns(rows: list[list[str]]) -> Iterator[str]:
    """Yield `rows` as lines, with the first column left-aligned and the others right-aligned."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]).rstrip()
