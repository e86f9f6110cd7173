"""The Prometheus metrics of indexing and of the geometry."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from hitfinder.monitor.counters import RunCounters
from hitfinder.monitor.indexing_counters import COUNTER_HELP

__all__ = ["build_indexing_metrics"]

_CELL_PARAMETERS = ("a", "b", "c", "alpha", "beta", "gamma")


def build_indexing_metrics(
    counters: RunCounters, lattices: Mapping[str, Any] | None
) -> Iterator[Metric]:
    """Yield the families for `counters`, and for the "lattices" entry of the indexing plot data.

    A counter's empty `group` holds the frames without one; a gauge's covers all frames.
    """
    for name, help_text in COUNTER_HELP.items():
        counter = CounterMetricFamily(f"hitfinder_indexing_{name}", help_text, labels=["group"])
        for label, counts in counters.indexing.counts.items():
            counter.add_metric([label], counts[name])
        yield counter
    groups = {"": lattices["overall"], **lattices["groups"]} if lattices else {}
    yield _build_gauge(
        "indexing_cell_parameter",
        "The median of a cell edge in angstroms, or of an angle in degrees.",
        ["parameter", "group"],
        {
            (name, label): histogram["median"]
            for label, group in groups.items()
            for name, histogram in zip(_CELL_PARAMETERS, group["cells"], strict=False)
        },
    )
    yield _build_gauge(
        "indexing_completeness_ratio",
        "The share of the unique reflections that the lattices predict.",
        ["group"],
        {(label,): group["completeness_share"] for label, group in groups.items()},
    )
    yield _build_gauge(
        "indexing_orientation_excess_ratio",
        "How often two crystals share an orientation, relative to chance.",
        ["group"],
        {(label,): group["orientation"]["excess"] for label, group in groups.items()},
    )
    yield _build_gauge(
        "indexing_target_seconds",
        "Time to the completeness target, at the recent rate of crystals.",
        ["group"],
        {(label,): group["target_s"] for label, group in groups.items()},
    )
    yield _build_gauge(
        "geometry_beam_offset_pixels",
        "The measured beam centre, relative to the given one.",
        ["axis"],
        {(axis,): value for axis, value in zip("xy", counters.beam_offset_px or (), strict=False)},
    )
    yield _build_gauge(
        "geometry_distance_offset_meters",
        "The refined distance, less the given one.",
        [],
        {(): counters.distance_offset_m},
    )


def _build_gauge(
    name: str, help_text: str, labels: list[str], values: Mapping[Any, float | None]
) -> Metric:
    """Return a gauge with a sample for each tuple of label values in `values` that is known."""
    gauge = GaugeMetricFamily(f"hitfinder_{name}", help_text, labels=labels)
    for label_values, value in values.items():
        if value is not None:
            gauge.add_metric(label_values, value)
    return gauge
