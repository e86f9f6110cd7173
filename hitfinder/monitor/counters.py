"""The counters and gauges of one command, summed over its workers."""

import threading
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate
from math import inf, isfinite, nan
from typing import Protocol

from hitfinder.frame import Verdict
from hitfinder.monitor.indexing_counters import IndexingCounters
from hitfinder.totals import RunTotals
from hitfinder.veto import VetoStatus

__all__ = ["Fault", "Histogram", "LatencyHistogram", "RecentRates", "RunCounters", "WorkerGauges"]

_RATE_WINDOW_S = 5  # the period that `RecentRates` covers
_LOOP_TIMEOUT_S = 60
_STAGE_EDGES_S = [float(f"{digit}e{power}") for power in range(-5, 1) for digit in (1, 2, 5)]
_SPOT_EDGES = (0, 3, 9, 15, 25, 50, 100, 200, 500, 1000)
_RESOLUTION_EDGES_A = (1.0, 1.25, 1.5, 1.75, 2.0, 2.25, 2.5, 3.0, 3.5, 4.0, 5.0, 7.0, 10.0, 20.0)


class Fault(StrEnum):
    """The kinds of fault that are counted and logged."""

    CORRUPT = "corrupt"
    HANG_UP = "hang_up"
    OVERLOAD = "overload"
    MODEL = "model"
    CALIBRATION = "calibration"
    SETUP = "setup"
    NO_START = "no_start"
    NO_END = "no_end"
    SHAPE_CHANGE = "shape_change"
    SERIES_RESTART = "series_restart"
    REPEATED_ID = "repeated_id"
    UNORDERED_ID = "unordered_id"
    LATE_ID = "late_id"
    NOT_FORWARDED = "not_forwarded"
    PEER = "peer"
    RELOAD = "reload"
    DAMAGED_START = "damaged_start"
    MISSING_MODULE = "missing_module"
    DEVICE = "device"
    UNFIT = "unfit"
    NOT_SERVED = "not_served"
    INDEXING = "indexing"
    INDEXING_SKIPPED = "indexing_skipped"
    SELF_TEST = "self_test"


class Histogram:
    """Counts of observed values. Bin i holds those above `edges[i - 1]`, up to `edges[i]`."""

    def __init__(self, edges: Iterable[float]) -> None:
        self.edges = (*edges, inf)
        self.counts = [0] * len(self.edges)
        self.total = 0.0

    def observe_value(self, value: float, count: int = 1) -> None:
        """Add `count` observations of `value`."""
        self.counts[bisect_left(self.edges, value)] += count
        self.total += value * count


class LatencyHistogram(Histogram):
    """A histogram from 0.1 ms to 1,000 s with logarithmic bins, each 6% wide."""

    def __init__(self) -> None:
        super().__init__(10 ** (step / 40) for step in range(-160, 121))
        self.maximum = 0.0

    def observe_value(self, value: float, count: int = 1) -> None:
        super().observe_value(value, count)
        self.maximum = max(self.maximum, value)

    def get_quantile(self, fraction: float) -> float:
        """Return the upper edge of the bin with the quantile `fraction`, or `maximum` if lower."""
        cumulative_counts = list(accumulate(self.counts))
        return min(
            self.edges[bisect_left(cumulative_counts, fraction * cumulative_counts[-1])],
            self.maximum,
        )


class CountableRow(Protocol):
    """The attributes of a frames.csv row that `RunCounters` reads."""

    verdict: Verdict
    received: float  # Unix time
    latency_s: float
    spots: int
    saturated: int
    resolution_a: float


@dataclass(frozen=True, slots=True)
class WorkerGauges:
    queue_bytes: int
    memory_bytes: int  # peak resident memory
    queue_limit_bytes: float = inf


@dataclass(frozen=True, slots=True)
class RecentRates:
    """The rates of the last 5 s. The shares are NaN, not 0, if no frame was classified then."""

    frames_per_s: float = 0.0
    hit_share: float = nan
    maybe_share: float = nan


@dataclass
class RunCounters:
    """The state that the metrics, the live page and the terminal show.

    One thread writes. It and every reader hold `lock`, so that the counts are consistent.
    """

    expected: int | None = None  # the number of input frames, if known
    totals: RunTotals = field(default_factory=RunTotals)  # a snapshot, of this command alone
    pixel_bytes_stored: int = 0  # open files included
    start_time: float = field(default_factory=time.time)
    veto: VetoStatus = field(default_factory=VetoStatus)  # the least favourable current setup
    beam_offset_px: tuple[float, float] | None = None  # the measured centre, from the given one
    distance_offset_m: float | None = None  # likewise
    indexing: IndexingCounters = field(default_factory=IndexingCounters)
    restarts: int = 0
    faults: dict[Fault, int] = field(default_factory=lambda: dict.fromkeys(Fault, 0))
    stage_s: dict[str, float] = field(default_factory=dict)
    stages: dict[str, Histogram] = field(default_factory=dict)  # seconds per frame
    spots: Histogram = field(default_factory=lambda: Histogram(_SPOT_EDGES))
    resolutions: Histogram = field(default_factory=lambda: Histogram(_RESOLUTION_EDGES_A))
    saturated: int = 0  # the number of saturated spots
    latencies: LatencyHistogram = field(default_factory=LatencyHistogram)
    first_verdict_time: float = inf  # Unix time
    last_verdict_time: float = 0.0
    workers: dict[int, WorkerGauges] = field(
        default_factory=dict
    )  # the running workers, by worker index
    free_bytes: int = 0
    full_in_s: float = inf
    settings_version: int = 0
    model_hash: str = ""
    is_keeping_all: bool = False  # the setting output.keep_all, which overrides `veto`
    warnings: list[str] = field(default_factory=list)  # about the calibration and the geometry
    url: str = ""  # of the HTTP server, if any
    is_ready: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)
    _history: deque[tuple[float, dict[Verdict, int]]] = field(default_factory=deque)

    @property
    def is_healthy(self) -> bool:
        """True if `record_snapshot` was called within the last 60 s, or has not been called yet."""
        with self.lock:
            return not self._history or time.monotonic() - self._history[-1][0] < _LOOP_TIMEOUT_S

    def count_row(self, row: CountableRow) -> None:
        """Add `row` to the latency, spot and resolution statistics. `totals` is not changed."""
        self.latencies.observe_value(row.latency_s)
        self.first_verdict_time = min(self.first_verdict_time, row.received + row.latency_s)
        self.last_verdict_time = max(self.last_verdict_time, row.received + row.latency_s)
        if row.verdict in (Verdict.HIT, Verdict.MAYBE, Verdict.MISS):
            self.spots.observe_value(row.spots)
            self.saturated += row.saturated
        if row.verdict == Verdict.HIT and isfinite(row.resolution_a):
            self.resolutions.observe_value(row.resolution_a)

    def record_stage_time(self, stage: str, seconds: float, frame_count: int) -> None:
        """Record `seconds` spent in `stage`, divided equally among `frame_count` frames."""
        self.stage_s[stage] = self.stage_s.get(stage, 0.0) + seconds
        if stage not in self.stages:
            self.stages[stage] = Histogram(_STAGE_EDGES_S)
        self.stages[stage].observe_value(seconds / max(frame_count, 1), max(frame_count, 1))

    def record_snapshot(self) -> None:
        """Store the verdict counts for `get_recent_rates`. Call this a few times per second."""
        now = time.monotonic()
        with self.lock:
            self._history.append((now, dict(self.totals.verdicts)))
            while now - self._history[0][0] > _RATE_WINDOW_S:
                self._history.popleft()

    def get_recent_rates(self) -> RecentRates:
        """Return the rates since the oldest snapshot of the last 5 s."""
        with self.lock:
            if not self._history:
                return RecentRates()
            start_time, start_counts = self._history[0]
            increase = Counter(self.totals.verdicts) - Counter(start_counts)
        classified_count = (
            increase[Verdict.HIT] + increase[Verdict.MAYBE] + increase[Verdict.MISS] or nan
        )
        return RecentRates(
            increase.total() / max(time.monotonic() - start_time, 0.1),
            increase[Verdict.HIT] / classified_count,
            increase[Verdict.MAYBE] / classified_count,
        )
