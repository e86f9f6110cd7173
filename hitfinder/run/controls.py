"""Requests to a run from outside: from a signal handler, or from another thread."""

import signal
from collections.abc import Callable
from dataclasses import dataclass

from hitfinder.config import Config
from hitfinder.monitor.counters import RunCounters

__all__ = ["RunControls"]


@dataclass
class RunControls:
    """The run polls these fields, so the request methods are safe in a signal handler."""

    on_progress: Callable[[RunCounters], None] = lambda _: None  # called a few times a second
    read_config: Callable[[], Config] | None = None  # for a reload; if None, only files are reread
    stop_count: int = 0
    is_reload_requested: bool = False

    def request_stop(self, *_: object) -> None:
        """Ask the run to drain its queues and close. A second request ends classification."""
        self.stop_count += 1

    def request_reload(self, *_: object) -> None:
        """Have a live run read its settings, masks and model again."""
        self.is_reload_requested = True

    def install_signal_handlers(self, *, allow_reload: bool = False) -> None:
        """Stop on SIGINT and SIGTERM, and with `allow_reload` reload on SIGHUP."""
        signal.signal(signal.SIGINT, self.request_stop)
        signal.signal(signal.SIGTERM, self.request_stop)
        if allow_reload:
            signal.signal(signal.SIGHUP, self.request_reload)
