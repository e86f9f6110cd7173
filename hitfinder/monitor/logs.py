"""Logging as text or JSON lines, and rate limiting of warnings."""

import json
import logging
import sys
import time
from collections import Counter
from datetime import UTC, datetime

__all__ = ["WarningThrottle", "escape_unprintable", "log", "log_to_stderr"]

log = logging.getLogger("hitfinder")


def escape_unprintable(text: str) -> str:
    """Return the first 2,000 characters of `text`, with control characters escaped.

    Text from a stream or file then cannot forge a log line or send terminal escape sequences.
    """
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in text[:2000]
    )


class _StderrHandler(logging.Handler):
    def __init__(self, style: str) -> None:
        super().__init__()
        self._style = style

    def emit(self, record: logging.LogRecord) -> None:
        timestamp = datetime.fromtimestamp(record.created, UTC)
        level, message = record.levelname.lower(), record.getMessage()
        if self._style == "json":
            entry = {"time": timestamp.isoformat(), "level": level, "message": message}
            line = json.dumps(entry | getattr(record, "details", {}))
        else:
            line = f"{timestamp.astimezone():%H:%M:%S} {level}: {escape_unprintable(message)}"
        try:
            # Look up sys.stderr on each call, because the progress display replaces it.
            print(line, file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)  # a closed terminal must not end the run


def log_to_stderr(style: str = "text") -> None:
    """Send the package's log to stderr at level INFO. `style` is "text" or "json"."""
    log.handlers = [_StderrHandler(style)]
    log.setLevel(logging.INFO)
    log.propagate = False


class WarningThrottle:
    """Logs at most one warning of each kind per `interval_s`, with the number suppressed."""

    def __init__(self, interval_s: float = 10) -> None:
        self._interval_s = interval_s
        self._next_log_times: dict[str, float] = {}
        self._suppressed_counts: Counter[str] = Counter()

    def log_warning(self, kind: str, message: str, count: int = 1) -> None:
        """Count `count` events of `kind`, and log `message` unless that kind was just logged."""
        self._suppressed_counts[kind] += count
        now = time.monotonic()
        if now >= self._next_log_times.get(kind, now):
            self._next_log_times[kind] = now + self._interval_s
            count = self._suppressed_counts.pop(kind)
            suffix = f" (and {count - 1} more of this kind)" if count > 1 else ""
            log.warning("%s%s", message, suffix, extra={"details": {"kind": kind, "count": count}})
