"""`RunCounters` as Prometheus metrics. Workers export none, so none outlives its worker."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from hitfinder import __version__
from hitfinder.monitor.counters import Fault, Histogram, RunCounters
from hitfinder.monitor.gpus import get_gpu_usage
from hitfinder.monitor.indexing_metrics import build_indexing_metrics
from hitfinder.veto import VetoState

__all__ = ["format_metrics"]

_LATENCY_BINS_PER_BUCKET = 10


def format_metrics(
    counters: RunCounters,
    masked_pixels: int | None = None,
    lattices: Mapping[str, Any] | None = None,
) -> bytes:
    """Return the text of /metrics. `masked_pixels` is None until a frame has been classified."""
    gpu_families = list(_build_gpu_gauges())  # outside the lock, because the driver may be slow
    with counters.lock:
        families = [
            *_build_counters(counters),
            *_build_gauges(counters, masked_pixels),
            *_build_veto_gauges(counters),
            *_build_histograms(counters),
            *build_indexing_metrics(counters, lattices),
        ]
    return generate_latest(_Snapshot(families + gpu_families))


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _build_family(
    family_type: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    help_text: str,
    value: float | Mapping[Any, float] | None,
    label: str = "",
) -> Metric:
    """Return the metric `hitfinder_<name>`, without a sample if `value` is None.

    If `value` is a mapping, each of its items is a sample, whose key is the value of `label`.
    """
    if not isinstance(value, Mapping):
        return family_type(f"hitfinder_{name}", help_text, value)
    family = family_type(f"hitfinder_{name}", help_text, labels=[label])
    for key, sample_value in value.items():
        family.add_metric([str(key)], sample_value)
    return family


def _build_counters(counters: RunCounters) -> Iterator[Metric]:
    # A counter must not decrease, so ids that arrived late stay in it.
    missing_count = counters.totals.missing + counters.faults[Fault.LATE_ID]
    rows: list[tuple[Any, ...]] = [
        ("frames", "Frames logged, each once.", counters.totals.verdicts, "verdict"),
        (
            "received_frames",
            "Frames received, undecodable messages included.",
            counters.totals.received,
        ),
        ("kept_frames", "Frames stored.", counters.totals.kept),
        ("lost_frames", "Frames received and then lost with a dead worker.", counters.totals.lost),
        ("missing_frames", "Ids that never arrived.", missing_count),
        ("received_bytes", "Size of the logged frames as they arrived.", counters.totals.bytes_in),
        ("stored_bytes", "Size of the stored pixels.", counters.pixel_bytes_stored),
        ("saturated_spots", "Spots overloaded or above 80% of the limit.", counters.saturated),
        ("faults", "Faults by kind; the log has the details.", counters.faults, "kind"),
        ("worker_restarts", "Dead or hung workers replaced.", counters.restarts),
    ]
    return (_build_family(CounterMetricFamily, *row) for row in rows)


def _build_gauges(counters: RunCounters, masked_pixels: int | None) -> Iterator[Metric]:
    workers = counters.workers.items()
    queues = {index: gauges.queue_bytes for index, gauges in workers}
    fills = {index: gauges.queue_bytes / gauges.queue_limit_bytes for index, gauges in workers}
    memory = {index: gauges.memory_bytes for index, gauges in workers}
    rows: list[tuple[Any, ...]] = [
        ("in_flight_frames", "Frames received and not yet logged.", counters.totals.in_flight),
        (
            "recent_hit_ratio",
            "Hits in the last 5 s; NaN with no frames.",
            counters.get_recent_rates().hit_share,
        ),
        (
            "last_frame_timestamp_seconds",
            "Time of the latest verdict.",
            counters.last_verdict_time or None,
        ),
        ("masked_pixels", "Given and learned bad pixels of the latest frames.", masked_pixels),
        ("workers", "Running workers.", len(counters.workers)),
        ("queue_bytes", "Bytes queued for classification.", queues, "worker"),
        (
            "queue_fill_ratio",
            "Queue size over its limit; at 1, frames are stored unclassified.",
            fills,
            "worker",
        ),
        ("worker_peak_memory_bytes", "Peak resident memory.", memory, "worker"),
        ("disk_free_bytes", "Free space for the output directory.", counters.free_bytes),
        ("disk_full_in_seconds", "Time left at the recent write rate.", counters.full_in_s),
        ("settings_version", "Rises with each reload.", counters.settings_version),
        (
            "model_info",
            "The start of the weights' SHA-256.",
            {counters.model_hash[:12]: 1},
            "model",
        ),
        ("build_info", "The program's version.", {__version__: 1}, "version"),
    ]
    return (_build_family(GaugeMetricFamily, *row) for row in rows)


def _build_veto_gauges(counters: RunCounters) -> Iterator[Metric]:
    veto = counters.veto
    is_in_force = veto.state == VetoState.PASSED and not counters.is_keeping_all
    states = {state: int(state == veto.state) for state in VetoState}
    kept_ratio = veto.kept_count / veto.trial_count if veto.trial_count else None
    rows: list[tuple[Any, ...]] = [
        ("veto_in_force", "1 while misses are discarded, otherwise 0.", int(is_in_force)),
        ("veto_self_test_state", "1 for the state of the veto's self-test.", states, "state"),
        ("veto_self_test_trials", "Recent trials that the state is based on.", veto.trial_count),
        ("veto_self_test_kept_ratio", "Trials kept; 0.95 is needed to pass.", kept_ratio),
        (
            "veto_detection_limit_sigma",
            "The strength at which six added spots keep half of the misses.",
            veto.detection_limit_sigma,
        ),
    ]
    return (_build_family(GaugeMetricFamily, *row) for row in rows)


def _build_gpu_gauges() -> Iterator[Metric]:
    usages = get_gpu_usage().items()
    busy, memory = (
        {index: usage.busy_ratio for index, usage in usages},
        {index: usage.memory_bytes for index, usage in usages},
    )
    yield _build_family(
        GaugeMetricFamily, "gpu_busy_ratio", "Time busy, for any program.", busy, "gpu"
    )
    yield _build_family(
        GaugeMetricFamily, "gpu_memory_bytes", "Used by any program.", memory, "gpu"
    )


def _build_histograms(counters: RunCounters) -> Iterator[Metric]:
    rows = [
        (
            "latency_seconds",
            "From receipt to verdict.",
            counters.latencies,
            _LATENCY_BINS_PER_BUCKET,
        ),
        ("spots", "Spots per classified frame.", counters.spots, 1),
        ("resolution_angstroms", "Resolution limit of each hit.", counters.resolutions, 1),
    ]
    for name, help_text, histogram, stride in rows:
        buckets = _build_buckets(histogram, stride)
        yield HistogramMetricFamily(f"hitfinder_{name}", help_text, buckets, histogram.total)
    help_text = "A frame's share of its batch's time in a stage."
    stages = HistogramMetricFamily("hitfinder_stage_seconds", help_text, labels=["stage"])
    for stage, histogram in counters.stages.items():
        stages.add_metric([stage], _build_buckets(histogram), histogram.total)
    yield stages


def _build_buckets(histogram: Histogram, stride: int = 1) -> list[tuple[str, float]]:
    """Return every `stride`-th bucket of `histogram`, and +Inf, as (edge, cumulative count)."""
    buckets = list(zip(histogram.edges, accumulate(histogram.counts), strict=True))
    selected = [*buckets[:-1:stride], buckets[-1]]
    return [
        (floatToGoString(float(f"{edge:.4g}")), cumulative_count)
        for edge, cumulative_count in selected
    ]
