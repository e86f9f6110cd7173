"""Build the Grafana dashboard: python tools/dashboard.py"""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models import dashboard as dashboard_models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

OUTPUT_PATH = Path(__file__).parents[1] / "deploy/grafana/dashboards/hitfinder.json"
DATA_SOURCE = dashboard_models.DataSourceRef(type_val="prometheus", uid="${source}")
CLASSIFIED_MATCHER = 'verdict=~"hit|maybe|miss"'


def format_selector(name: str, *matchers: str) -> str:
    """Return the selector of `hitfinder_<name>` for the selected instances and `matchers`."""
    labels = ", ".join(('instance=~"$instance"', *matchers))
    return f"hitfinder_{name}{{{labels}}}"


def format_rate(name: str, *matchers: str, by: str = "") -> str:
    """Return PromQL for the per-second rate of the counter `name`, summed by the labels `by`."""
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate({format_selector(name, *matchers)}[$__rate_interval]))"


def format_verdict_ratio(verdict: str) -> str:
    """Return PromQL for the fraction of classified frames that have `verdict`.

    It has no value without frames, so that the panel shows a gap instead of 0%.
    """
    verdict_rate = format_rate("frames_total", f'verdict="{verdict}"')
    return f"{verdict_rate} / ({format_rate('frames_total', CLASSIFIED_MATCHER)} > 0)"


def format_quantile(level: float, name: str, by: str = "le") -> str:
    """Return PromQL for the quantile `level` of the histogram `name`."""
    return f"histogram_quantile({level}, {format_rate(f'{name}_bucket', by=by)})"


def build_query(expression: str, legend: str, index: int = 0) -> prometheus.Dataquery:
    """Return the query for `expression`. `index` is its position in the panel."""
    return prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(chr(65 + index))


def build_stat_panel(
    title: str, unit: str, expression: str, *steps: tuple[float | None, str]
) -> stat.Panel:
    """Return a panel with the current value of `expression`.

    Each of `steps` is a threshold and the colour of the values from that threshold up.
    """
    thresholds = [
        dashboard_models.Threshold(value, colour) for value, colour in steps or [(None, "text")]
    ]
    return (
        stat.Panel()
        .title(title)
        .datasource(DATA_SOURCE)
        .span(4)
        .height(4)
        .unit(unit)
        .no_value("none")
        .graph_mode(common_models.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .thresholds(
            dashboard.ThresholdsConfig()
            .mode(dashboard_models.ThresholdsMode.ABSOLUTE)
            .steps(thresholds)
        )
        .with_target(build_query(expression, "").instant())
    )


def build_time_series_panel(
    title: str, unit: str, queries: dict[str, str], span: int = 8
) -> timeseries.Panel:
    """Return a panel with one line per item of `queries`, which maps legends to PromQL."""
    panel = (
        timeseries.Panel()
        .title(title)
        .datasource(DATA_SOURCE)
        .span(span)
        .height(8)
        .unit(unit)
        .min(0)
        .line_width(2)
        .legend(
            common.VizLegendOptions()
            .show_legend(True)
            .display_mode(common_models.LegendDisplayMode.LIST)
            .placement(common_models.LegendPlacement.BOTTOM)
        )
    )
    for index, (legend, expression) in enumerate(queries.items()):
        panel.with_target(build_query(expression, legend, index))
    return panel


def build_heatmap_panel(title: str, name: str) -> heatmap.Panel:
    """Return a panel with the buckets of the histogram `name` over time."""
    buckets = build_query(format_rate(f"{name}_bucket", by="le"), "{{le}}").format(
        PromQueryFormat.HEATMAP
    )
    panel = heatmap.Panel().title(title).datasource(DATA_SOURCE).span(8).height(8)
    return panel.calculate(False).with_target(buckets)


def build_veto_panel() -> stat.Panel:
    """Return a panel with the least favourable veto state of the selected instances, in words."""
    failed, pending = (
        format_selector("veto_self_test_state", f'state="{state}"')
        for state in ("failed", "pending")
    )
    code = (
        f"min({format_selector('veto_in_force')} - ignoring (state) {pending} "
        f"- ignoring (state) 2 * {failed})"
    )
    labels = {
        "-2": ("off: self-test failed", "red"),
        "-1": ("testing: misses are stored", "orange"),
        "0": ("off: --keep-all", "text"),
        "1": ("on", "green"),
    }
    options = {
        value: dashboard_models.ValueMappingResult(text=text, color=colour)
        for value, (text, colour) in labels.items()
    }
    panel = build_stat_panel("Veto", "none", code).span(6).height(8)
    return panel.mappings([dashboard_models.ValueMap(options=options)])


def build_indexing_panels() -> list[stat.Panel | timeseries.Panel | heatmap.Panel]:
    """Return the panels of indexing with --cell. Each has a line for each --group-by value."""

    def format_group_rate(name: str) -> str:
        return format_rate(f"indexing_{name}_total", by="group")

    def build_ratio_panel(title: str, numerator: str, denominator: str) -> timeseries.Panel:
        ratio = f"{format_group_rate(numerator)} / ({format_group_rate(denominator)} > 0)"
        return build_time_series_panel(title, "percentunit", {"group {{group}}": ratio}, 6)

    def build_gauge_panel(
        title: str, unit: str, name: str, *matchers: str, label: str = "group"
    ) -> timeseries.Panel:
        legend = "{{instance}} {{" + label + "}}" + " {{group}}" * (label == "parameter")
        return build_time_series_panel(title, unit, {legend: format_selector(name, *matchers)}, 6)

    beam_offset = f"abs({format_selector('geometry_beam_offset_pixels')})"
    distance_offset = f"abs({format_selector('geometry_distance_offset_meters')})"
    return [
        build_ratio_panel("Hits and maybes indexed", "indexed_frames", "searched_frames"),
        build_time_series_panel(
            "Crystals per minute",
            "short",
            {"group {{group}}": f"60 * {format_group_rate('crystals')}"},
            6,
        ),
        build_ratio_panel("Several lattices", "multiple_lattice_frames", "indexed_frames"),
        build_time_series_panel(
            "Searches skipped under load, per second",
            "short",
            {"skipped": format_rate("indexing_skipped_frames_total")},
            6,
        ),
        build_gauge_panel("Completeness", "percentunit", "indexing_completeness_ratio"),
        build_gauge_panel("Time to the target", "s", "indexing_target_seconds"),
        build_gauge_panel(
            "Preferred orientation (1 is random)", "short", "indexing_orientation_excess_ratio"
        ),
        build_gauge_panel(
            "Median cell edges (Å)",
            "short",
            "indexing_cell_parameter",
            'parameter=~"a|b|c"',
            label="parameter",
        ),
        build_time_series_panel(
            "Beam centre error (pixels)", "short", {"{{instance}} {{axis}}": beam_offset}, 12
        ),
        build_time_series_panel("Distance error", "lengthm", {"{{instance}}": distance_offset}, 12),
    ]


def build_rows() -> dict[str, list[stat.Panel | timeseries.Panel | heatmap.Panel]]:
    """Return the dashboard's panels by row title."""
    firing = 'ALERTS{alertname=~"Hitfinder.*", alertstate="firing", instance=~"$instance"}'
    stored_rate = format_rate("stored_bytes_total")
    settings_version, model_info = map(format_selector, ("settings_version", "model_info"))
    versions = f"{settings_version} * on (instance) group_left (model) {model_info}"
    saturated_ratio = f"{format_rate('saturated_spots_total')} / ({format_rate('spots_sum')} > 0)"
    return {
        "Now": [
            build_stat_panel(
                "Hit rate", "percentunit", format_verdict_ratio("hit"), (None, "green")
            ),
            build_stat_panel("Frames/s", "short", format_rate("frames_total")),
            build_stat_panel(
                "Since the last frame",
                "s",
                f"time() - max({format_selector('last_frame_timestamp_seconds')})",
                (None, "text"),
                (10, "red"),
            ),
            build_stat_panel(
                "Data reduction",
                "short",
                f"{format_rate('received_bytes_total')} / ({stored_rate} > 0)",
            ),
            build_stat_panel(
                "Disk full in",
                "s",
                f"min({format_selector('disk_full_in_seconds')} < +Inf)",
                (None, "red"),
                (1800, "text"),
            ),
            build_stat_panel(
                "Alerts", "short", f"count({firing}) or vector(0)", (None, "green"), (1, "red")
            ),
        ],
        "Veto": [
            build_veto_panel(),
            build_time_series_panel(
                "Weak hits kept in the self-test (95% passes)",
                "percentunit",
                {"{{instance}}": format_selector("veto_self_test_kept_ratio")},
                9,
            ),
            build_time_series_panel(
                "Detection limit for six spots (sigma)",
                "short",
                {"{{instance}}": format_selector("veto_detection_limit_sigma")},
                9,
            ),
        ],
        "Sample": [
            build_time_series_panel(
                "Hit rate",
                "percentunit",
                {"hit": format_verdict_ratio("hit"), "maybe": format_verdict_ratio("maybe")},
                16,
            ),
            build_time_series_panel(
                "Frames/s", "short", {"{{verdict}}": format_rate("frames_total", by="verdict")}
            ),
            build_heatmap_panel("Spots in a frame", "spots"),
            build_heatmap_panel("Resolution of hits (Å)", "resolution_angstroms"),
            build_time_series_panel(
                "Saturated spots", "percentunit", {"of all spots": saturated_ratio}
            ),
        ],
        "Indexing": build_indexing_panels(),
        "Losses": [
            build_time_series_panel(
                "Frames missing, lost and unclassified, per second",
                "short",
                {
                    "missing": format_rate("missing_frames_total"),
                    "lost": format_rate("lost_frames_total"),
                    "unclassified": format_rate("frames_total", 'verdict="unclassified"'),
                    "corrupt": format_rate("frames_total", 'verdict="corrupt"'),
                },
            ),
            build_time_series_panel(
                "Faults per second", "short", {"{{kind}}": format_rate("faults_total", by="kind")}
            ),
            build_time_series_panel(
                "Alerts firing",
                "short",
                {"{{alertname}}": f"count by (alertname) ({firing}) or on () vector(0)"},
            ),
        ],
        "Speed": [
            build_time_series_panel(
                "From receipt to verdict",
                "s",
                {
                    "median": format_quantile(0.5, "latency_seconds"),
                    "99%": format_quantile(0.99, "latency_seconds"),
                },
            ),
            build_time_series_panel(
                "A frame's time in each stage, 90%",
                "s",
                {"{{stage}}": format_quantile(0.9, "stage_seconds", "le, stage")},
            ),
            build_time_series_panel(
                "Queue fill",
                "percentunit",
                {"{{instance}} {{worker}}": format_selector("queue_fill_ratio")},
            ),
            build_time_series_panel(
                "Workers",
                "short",
                {
                    "running": f"sum({format_selector('workers')})",
                    "restarts": f"sum({format_selector('worker_restarts_total')})",
                },
            ),
            build_time_series_panel(
                "GPU busy",
                "percentunit",
                {"{{instance}} {{gpu}}": format_selector("gpu_busy_ratio")},
            ),
            build_time_series_panel(
                "GPU memory",
                "decbytes",
                {"{{instance}} {{gpu}}": format_selector("gpu_memory_bytes")},
            ),
        ],
        "Storage and settings": [
            build_time_series_panel(
                "Data",
                "Bps",
                {"received": format_rate("received_bytes_total"), "stored": stored_rate},
                6,
            ),
            build_time_series_panel(
                "Free disk", "decbytes", {"{{instance}}": format_selector("disk_free_bytes")}, 6
            ),
            build_time_series_panel(
                "Masked pixels", "short", {"{{instance}}": format_selector("masked_pixels")}, 6
            ),
            build_time_series_panel(
                "Settings version", "none", {"{{instance}}, model {{model}}": versions}, 6
            ),
        ],
    }


def build_dashboard() -> str:
    """Return the dashboard as JSON text."""
    builder = (
        dashboard.Dashboard("hitfinder")
        .uid("hitfinder")
        # Grafana starts a timer only for a listed interval, and its default minimum is 5 s.
        .refresh("5s")
        .timepicker(dashboard.TimePicker().refresh_intervals(["2s", "5s", "10s", "30s", "1m"]))
        .time("now-15m", "now")
        .timezone("browser")
        .tooltip(dashboard_models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("source").label("Source").type("prometheus"))
        .with_variable(
            dashboard.QueryVariable("instance")
            .label("Daemon")
            .datasource(DATA_SOURCE)
            .query("label_values(hitfinder_build_info, instance)")
            .refresh(dashboard_models.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .multi(True)
            .include_all(True)
            .all_value(".*")
            .current(dashboard_models.VariableOption(selected=True, text="All", value="$__all"))
        )
    )
    for title, panels in build_rows().items():
        builder.with_row(dashboard.Row(title))
        for panel in panels:
            builder.with_panel(panel)
    model = json.loads(JSONEncoder().encode(builder.build()))
    for index, panel in enumerate(model["panels"], 1):
        panel["id"] = index
    return json.dumps(model, indent=1, sort_keys=True, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(build_dashboard(), encoding="utf-8")
