"""The progress display in the terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isnan

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from hitfinder.frame import Verdict
from hitfinder.monitor.counters import RunCounters
from hitfinder.monitor.logs import log
from hitfinder.monitor.veto_display import describe_veto

__all__ = ["format_status", "show_progress"]


def format_status(counters: RunCounters) -> str:
    """Return one line with the frame count, rates, veto state and losses of `counters`."""
    recent = counters.get_recent_rates()
    expected_text = "" if counters.expected is None else f"/{counters.expected:,}"
    parts = [
        f"{counters.totals.row_count:,}{expected_text} frames",
        f"{recent.frames_per_s:,.0f}/s",
    ]
    if not isnan(recent.hit_share):
        parts.append(f"hit {recent.hit_share:.1%}, maybe {recent.maybe_share:.1%}")
    parts.append(f"kept {counters.totals.kept:,}")
    veto = describe_veto(counters.veto, is_keeping_all=counters.is_keeping_all)
    parts.append(f"veto {veto.label} ({veto.note})")
    fault_counts = {
        "unclassified": counters.totals.verdicts[Verdict.UNCLASSIFIED],
        "corrupt": counters.totals.verdicts[Verdict.CORRUPT],
        "lost": counters.totals.lost,
        "missing": counters.totals.missing,
    }
    return " | ".join(
        parts + [f"{name} {count:,}" for name, count in fault_counts.items() if count]
    )


@contextmanager
def show_progress(
    *, log_only: bool = False, interval_s: float = 10
) -> Iterator[Callable[[RunCounters], None]]:
    """Yield a function that displays the `RunCounters` passed to it, as a progress bar.

    With `log_only`, or if stderr is not a terminal, it logs a line every `interval_s` instead.
    """
    console = Console(stderr=True)
    if log_only or not console.is_terminal:
        yield _create_status_logger(interval_s)
        return
    columns = (BarColumn(20), TextColumn("{task.description}", markup=False), TimeRemainingColumn())
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("starting", total=None)

        def update_display(counters: RunCounters) -> None:
            line = format_status(counters)
            progress.update(
                task, description=line, completed=counters.totals.row_count, total=counters.expected
            )
            progress.refresh()

        yield update_display


def _create_status_logger(interval_s: float) -> Callable[[RunCounters], None]:
    """Return a function that logs the status at most every `interval_s`, if there are new rows."""
    next_log_time, logged_row_count = time.monotonic() + interval_s, 0

    def log_status(counters: RunCounters) -> None:
        nonlocal next_log_time, logged_row_count
        if time.monotonic() >= next_log_time and counters.totals.row_count != logged_row_count:
            next_log_time, logged_row_count = (
                time.monotonic() + interval_s,
                counters.totals.row_count,
            )
            log.info("%s", format_status(counters))

    return log_status
