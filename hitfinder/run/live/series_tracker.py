"""The series of a stream: their start messages, and which of their ids never arrived."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf

from hitfinder.config.run import LiveSettings
from hitfinder.interval_set import IntervalSet
from hitfinder.monitor.counters import Fault
from hitfinder.monitor.logs import log
from hitfinder.run.live.event_ids import parse_counter
from hitfinder.run.recorder import RunRecorder
from hitfinder.transport.series_messages import SeriesStarted

__all__ = ["Series", "SeriesTracker"]

_MAX_TRACKED_SERIES = 256
_MAX_START_MESSAGES = 8  # each can hold a mask of tens of megabytes
_END_GRACE_S = 2.0  # an end message can overtake the last frames
_MAX_ID_INTERVALS = 100_000  # in one series; above it, the gaps so far are logged at once


@dataclass(eq=False)
class Series:
    """Times are monotonic seconds."""

    name: str
    last_message_time: float
    start_message: SeriesStarted | None = None
    start_token: str = ""  # outlives `start_message`; empty if no start has arrived
    announced_count: int | None = None  # of frames
    is_implied: bool = False  # its protocol has no start message, and may have no end message
    is_local: bool = False  # this daemon received its start, in this run
    first_request_time: float = inf  # since when a worker has waited for its start
    has_start_timed_out: bool = False
    has_ended: bool = False
    is_closed: bool = False  # nothing more is expected
    has_unlogged_gaps: bool = False  # ids have arrived since its gaps were last logged
    layouts: set[tuple[tuple[int, int], str]] = field(default_factory=set)  # shape and dtype
    received_ids: IntervalSet = field(default_factory=IntervalSet)
    accounted_ids: IntervalSet = field(default_factory=IntervalSet)  # received, or logged missing
    last_ids: dict[int | None, int] = field(default_factory=dict)  # by worker serial
    repeated_ids: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=1000))

    def is_name_reused(self, now: float, window_s: float) -> bool:
        """Return True if ids repeated in the last `window_s`: a new start may be on its way."""
        if self.is_implied or not self.repeated_ids:
            return False
        return now - self.repeated_ids[-1][0] < window_s

    def get_expected_ids(self, *, include_tail: bool) -> range:
        """Return the ids that should have arrived; with `include_tail`, up to the announced count.

        Without a start message, the first and the last received id are the limits.
        """
        extent, count = self.received_ids.extent, self.announced_count
        if not self.is_local or not count or self.received_ids.element_count >= count:
            return extent
        if extent.stop > count:  # this sender does not count from 0
            return extent
        return range(count if include_tail else extent.stop)


class SeriesTracker:
    """Records missing ids with `recorder`, and calls `on_metadata_change` with a series' name.

    With peers (`settings.link`), only the daemon that received a series' start logs its gaps.
    """

    def __init__(
        self,
        settings: LiveSettings,
        recorder: RunRecorder,
        on_metadata_change: Callable[[str], None],
    ) -> None:
        self.settings = settings
        self._recorder = recorder
        self._on_metadata_change = on_metadata_change
        self._has_peers = bool(settings.link)
        self._series: dict[str, Series] = {}  # in the order in which they began

    def get_series(self, name: str) -> Series:
        """Return the series `name`, which is created if it is new."""
        if name not in self._series:
            self._series[name] = Series(name, time.monotonic())
            if len(self._series) > _MAX_TRACKED_SERIES:
                oldest = min(self._series.values(), key=lambda series: series.last_message_time)
                self._close_series(self._series.pop(oldest.name))
        return self._series[name]

    def get_local_starts(self) -> list[SeriesStarted]:
        """Return the retained start messages that this daemon received itself."""
        return [s.start_message for s in self._series.values() if s.start_message and s.is_local]

    def restore_start(self, message: SeriesStarted) -> None:
        """Continue a series whose start `message` an earlier run in this directory received."""
        self.get_series(message.start.series).start_message = message

    def record_start(self, message: SeriesStarted, *, is_local: bool) -> bool:
        """Record `message`, from a peer unless `is_local`; return False for a duplicate."""
        name, now = message.start.series, time.monotonic()
        series = self.get_series(name)
        if series.start_token == message.token:
            return False
        if message.start.implied:  # it marks no point in time, and may recur with new metadata
            series.start_message, series.start_token = message, message.token
            series.is_local, series.is_implied = not self._has_peers, True
            series.last_message_time = now
            self._on_metadata_change(name)
            return True
        early_ids: list[int] = []
        if series.start_token or series.is_closed:
            # Frames that overtook this start were counted as repeats of the old series.
            cutoff_time = now - self.settings.start_wait_s
            early_ids = [event_id for at, event_id in series.repeated_ids if at > cutoff_time]
            self._recorder.record_fault(Fault.SERIES_RESTART, f"series {name} has started again")
            self._close_series(self._series.pop(name))
            series = self.get_series(name)
        series.start_message, series.start_token, series.is_local = message, message.token, is_local
        series.announced_count, series.last_message_time = message.start.frames, now
        for event_id in early_ids:
            self._add_id(series, event_id)
        self._on_metadata_change(name)
        with_start = [other for other in self._series.values() if other.start_message]
        if len(with_start) > _MAX_START_MESSAGES:
            evicted = min(with_start, key=lambda s: (not s.has_ended, s.last_message_time))
            evicted.start_message = None
        log.info("series %s started", name)
        return True

    def record_end(self, name: str) -> None:
        """Mark the series `name` as ended. It is closed later, since frames may still arrive."""
        series = self.get_series(name)
        series.has_ended, series.is_closed, series.last_message_time = True, False, time.monotonic()

    def record_events(self, name: str, events: Iterable[str], worker_serial: int | None) -> None:
        """Record the ids `events` of series `name`; with a `worker_serial`, check their order."""
        series = self.get_series(name)
        series.last_message_time, series.is_closed = time.monotonic(), False
        for event_id in map(parse_counter, events):
            if event_id is None:
                continue
            if event_id in series.received_ids:
                series.repeated_ids.append((series.last_message_time, event_id))
                description = f"series {name} repeats the id {event_id}"
                self._recorder.record_fault(Fault.REPEATED_ID, description)
            else:
                if worker_serial is not None and event_id < series.last_ids.get(worker_serial, 0):
                    description = f"series {name} went back to the id {event_id}"
                    self._recorder.record_fault(Fault.UNORDERED_ID, description)
                self._add_id(series, event_id)
            series.last_ids[worker_serial] = event_id
        if series.received_ids.interval_count > _MAX_ID_INTERVALS:
            extent = series.received_ids.extent
            self._log_gaps(series, extent)
            # From here on, a late id in this range counts as a repeat.
            series.received_ids, series.accounted_ids = IntervalSet(), IntervalSet()
            series.received_ids.add_interval(extent.start, extent.stop)
            series.accounted_ids.add_interval(extent.start, extent.stop)

    def check_idle_series(self) -> None:
        """Log the gaps of each series that is idle, and close those that are over."""
        now, quiet_s = time.monotonic(), self.settings.quiet_s
        for series in [series for series in self._series.values() if not series.is_closed]:
            idle_s = now - series.last_message_time
            is_finished = series.has_ended and idle_s > min(_END_GRACE_S, quiet_s)
            if is_finished or (idle_s > quiet_s and self._is_superseded(series)):
                self._close_series(series)
            elif idle_s > quiet_s:
                self._log_gaps(series, series.get_expected_ids(include_tail=False))

    def log_final_gaps(self) -> None:
        """Log all gaps at shutdown. The remaining ids of an active series are not missing."""
        now = time.monotonic()
        for series in self._series.values():
            if series.has_ended or now - series.last_message_time > self.settings.quiet_s:
                self._close_series(series)
            else:
                self._log_gaps(series, series.get_expected_ids(include_tail=False))

    def _is_superseded(self, series: Series) -> bool:
        """Return True if a series that began after `series` has had a message more recently."""
        newer = takewhile(lambda other: other is not series, reversed(self._series.values()))
        return any(s.start_token and s.last_message_time > series.last_message_time for s in newer)

    def _add_id(self, series: Series, event_id: int) -> None:
        """Mark `event_id` of `series` as received, and as late if it was logged as missing."""
        if event_id in series.received_ids:
            return
        series.received_ids.add_interval(event_id, event_id + 1)
        series.has_unlogged_gaps = True
        if event_id in series.accounted_ids:
            self._recorder.record_late_id(series.name, event_id)
        else:
            series.accounted_ids.add_interval(event_id, event_id + 1)

    def _close_series(self, series: Series) -> None:
        """Close `series` once: log its last gaps and any missing end, and have it bound again."""
        if series.is_closed:
            return
        if not series.has_ended and series.start_token and not series.is_implied:
            self._recorder.record_fault(Fault.NO_END, f"series {series.name} had no end message")
        series.is_closed = series.has_unlogged_gaps = True
        self._log_gaps(series, series.get_expected_ids(include_tail=True))
        series.last_ids.clear()
        if series.has_ended and not series.is_implied:
            # A restarted detector may use the name again, with other settings.
            series.start_message, series.first_request_time = None, inf
        self._on_metadata_change(series.name)

    def _log_gaps(self, series: Series, expected_ids: range) -> None:
        """Record as missing those of `expected_ids` that are not yet accounted for."""
        if not series.has_unlogged_gaps or (self._has_peers and not series.is_local):
            return
        series.has_unlogged_gaps = False
        if gaps := list(series.accounted_ids.iter_gaps(expected_ids.start, expected_ids.stop)):
            for start, stop in gaps:
                series.accounted_ids.add_interval(start, stop)
            self._recorder.record_missing_ids(series.name, gaps)
