"""Measuring how long a worker has spent on one batch, to detect a hung classifier."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event

__all__ = ["Watchdog"]


class Watchdog(event.Listener):
    """One thread enters `time_operation`; any thread may read `busy_s`."""

    def __init__(self) -> None:
        self._start_time: float | None = None
        self._compilation_depth = 0

    @property
    def busy_s(self) -> float:
        """Seconds since the current operation began, or 0 when idle or compiling."""
        start_time = self._start_time
        if start_time is None or self._compilation_depth:
            return 0.0
        return time.monotonic() - start_time

    @contextmanager
    def time_operation(self) -> Iterator[None]:
        """Count the duration of the `with` block in `busy_s`."""
        self._start_time = time.monotonic()
        try:
            yield
        finally:
            self._start_time = None

    def pause_during_jit(self) -> None:
        """Restart the timer after each numba compilation, which can take minutes."""
        event.register("numba:compiler_lock", self)

    def on_start(self, _: event.Event) -> None:
        """Called by numba when it begins to compile."""
        self._compilation_depth += 1

    def on_end(self, _: event.Event) -> None:
        """Called by numba when it has compiled."""
        self._start_time = self._start_time and time.monotonic()
        self._compilation_depth -= 1
