"""A forecast of when the output disk will be full."""

from collections import deque
from math import inf

__all__ = ["DiskForecast"]

_WINDOW_S = 60
_WARN_S = 1800
_WARN_BYTES = 10**9


class DiskForecast:
    """Extrapolates the write rate of the last minute to `full_in_s`, the time left."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()
        self.free_bytes = 0
        self.full_in_s = inf

    def update(self, now: float, written_bytes: int, free_bytes: int) -> None:
        """Record the run's total `written_bytes` and the disk's `free_bytes` at the time `now`."""
        self._samples.append((now, written_bytes))
        while now - self._samples[0][0] > _WINDOW_S:
            self._samples.popleft()
        start_time, start_bytes = self._samples[0]
        # The minimum duration keeps the warm-up, which stores every frame, from inflating the rate.
        bytes_per_s = (written_bytes - start_bytes) / max(now - start_time, _WINDOW_S / 2)
        self.free_bytes = free_bytes
        self.full_in_s = free_bytes / bytes_per_s if bytes_per_s else inf

    def get_warning(self, remaining_s: float = inf) -> str | None:
        """Return a warning if less than 30 minutes or 1 GB is left, and otherwise None.

        `remaining_s` is the run's remaining duration, if known. A disk that lasts longer than that
        is warned about only for its free space.
        """
        message = f"the output disk has {self.free_bytes / 1e9:.2f} GB left"
        if self.full_in_s < min(_WARN_S, remaining_s):
            return f"{message}, enough for {self.full_in_s / 60:.0f} minutes; free some space now"
        return f"{message}; free some space now" if self.free_bytes < _WARN_BYTES else None
