"""Event ids that are counters, and so can show gaps and restarts."""

import re

__all__ = ["IdResetDetector", "parse_counter"]

_COUNTER_PATTERN = re.compile(r"[0-9]{1,18}")
_MAX_TRACKED_SERIES = 256


def parse_counter(event: str) -> int | None:
    """Return the id `event` as an integer, or None if it is not a plain 64-bit counter."""
    return int(event) if _COUNTER_PATTERN.fullmatch(event) else None


class IdResetDetector:
    """Finds where one receiver's ids fail to increase within a series."""

    def __init__(self) -> None:
        self._last_ids: dict[str, int] = {}

    def is_reset(self, series: str, event: str) -> bool:
        """Record the id `event`, and return True if it is not above the last one of `series`."""
        if (event_id := parse_counter(event)) is None:
            return False
        last_id = self._last_ids.pop(series, -1)
        self._last_ids[series] = event_id
        if len(self._last_ids) > _MAX_TRACKED_SERIES:
            del self._last_ids[next(iter(self._last_ids))]
        return event_id <= last_id
