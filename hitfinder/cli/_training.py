"""Shared by `train` and `adapt`: progress reporting, and validation of the output path."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isnan
from pathlib import Path
from tempfile import TemporaryFile

from rich.console import Console
from rich.progress import Progress

from hitfinder.errors import InputError, OutputError
from hitfinder.monitor.logs import log, log_to_stderr

__all__ = ["check_weights_path", "track_stages"]

_LOG_INTERVAL_S = 20


@contextmanager
def track_stages() -> Iterator[Callable[[str, int, int, float], None]]:
    """Yield a progress callback that takes the stage, completed steps, total steps and loss or NaN.

    It updates a progress bar on a terminal, and otherwise logs a line at intervals.
    """
    log_to_stderr()
    console, next_log_time = Console(stderr=True), time.monotonic() + _LOG_INTERVAL_S
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("starting", total=None)

        def report_progress(stage: str, completed: int, total: int, loss: float) -> None:
            nonlocal next_log_time
            text = f"{stage} {completed:,}/{total:,}" + (
                "" if isnan(loss) else f", loss {loss:.3f}"
            )
            if completed < progress.tasks[0].completed:
                progress.reset(task)
            progress.update(task, description=text, completed=completed, total=total)
            if not console.is_terminal and time.monotonic() >= next_log_time:
                next_log_time = time.monotonic() + _LOG_INTERVAL_S
                log.info("%s", text)

        yield report_progress


def check_weights_path(path: Path) -> None:
    """Check before training that `path` is a writable .safetensors file; create its directory.

    Raises InputError for another suffix, and OutputError if it is not writable.
    """
    if path.suffix != ".safetensors" or path.is_dir():
        raise InputError(f"-o names the weights file, which must end in .safetensors, not {path}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OutputError(f"cannot write in {path.parent}: {error.strerror}; change -o") from None
