"""Rendering of report.html: a run's totals, plots, gallery and settings in one file.

The totals, commands and settings are static HTML, and so are readable without JavaScript.
"""

import shlex
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from markupsafe import Markup
from rich.filesize import decimal

from hitfinder.monitor.audit import AuditResult, AuditState, IndexedMiss
from hitfinder.monitor.pages import render_page
from hitfinder.monitor.plot_update import CLASSIFIED_VERDICTS
from hitfinder.monitor.run_plots import IMAGE_NAMES, RunPlots
from hitfinder.monitor.veto_display import VetoDisplay, describe_veto
from hitfinder.veto import VetoStatus

__all__ = ["render_report"]

Summary = Mapping[str, Any]  # the content of summary.json

_NO_VALUE = "\N{EN DASH}"
_NOTICE_TEMPLATE = '<p class="{}">{}</p>'
_FIGURE_TEMPLATE = '<div><h2>{}</h2><b class="{}">{}</b><span>{}</span></div>'
_TOTAL_TEMPLATE = (
    '<tr class="{}"><th>{}</th><td>{:,}</td><td>{}</td><td class="text muted">{}</td></tr>'
)
_NO_SELF_TEST_TEXT = "No self-test of the veto is recorded for this run."
_AUDIT_HINT = (
    '<p id="audit">Not audited. Run the audit command above, and then <code>hitfinder report</code>'
    ", to see whether CrystFEL finds crystals in the stored misses.</p>"
)
_MISS_COLUMNS = ("index", "series", "event", "score", "frame", "cell", "lattice", "in the stream")
_COMMAND_TEMPLATE = "<p>To {}:</p><pre>{}</pre>"
_SETTING_TEMPLATE = "<div><dt>{}</dt><dd>{}</dd></div>"


def render_report(
    summary: Summary,
    run_plots: RunPlots,
    indexing: Mapping[str, Any] | None,
    audit: AuditResult | None,
) -> bytes:
    """Return the HTML for `summary`, `run_plots`, and the `indexing` data and `audit` if any."""
    data = {
        "plots": run_plots.build_plot_data(latest=False),
        "images": {name: run_plots.build_image(name, latest=False) for name in IMAGE_NAMES},
        "gallery": run_plots.gallery,
        "indexing": indexing,
    }
    veto = _describe_summary_veto(summary)
    commands = dict(summary["next"])
    if commands and not indexing:
        report_command = shlex.join(("hitfinder", "report", summary["folder"]))
        commands["see whether there is enough data, once hits.stream exists"] = report_command
    no_commands = Markup("<p>Nothing to index: no frame was kept, or no geometry is known.</p>")
    return render_page(
        "report",
        f"hitfinder report: {summary['folder']}",
        directory=summary["folder"],
        version=summary["version"],
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        notices=_render_rows(_NOTICE_TEMPLATE, _build_notices(summary, data["plots"], audit)),
        self_test=veto.description if veto else _NO_SELF_TEST_TEXT,
        audit=_render_audit(audit, summary),
        figures=_render_rows(_FIGURE_TEMPLATE, _build_figures(summary)),
        totals=_render_rows(_TOTAL_TEMPLATE, _build_totals(summary)),
        commands=_render_rows(_COMMAND_TEMPLATE, commands.items()) or no_commands,
        settings=_render_rows(_SETTING_TEMPLATE, _build_settings(summary)),
        # Escape "<", so that no string in the data can close the script element.
        data=Markup(msgspec.json.encode(data).replace(b"<", b"\\u003c").decode()),
    )


def _render_rows(template: str, rows: Iterable[tuple[object, ...]]) -> Markup:
    """Return `template` formatted with each of `rows`, whose values are HTML-escaped."""
    return Markup("\n").join(Markup(template).format(*row) for row in rows)


def _format_percentage(count: int, total: int) -> str:
    return f"{count / total:.1%}" if total else _NO_VALUE


def _count_classified(summary: Summary) -> int:
    return sum(summary["verdicts"][verdict] for verdict in CLASSIFIED_VERDICTS)


def _describe_summary_veto(summary: Summary) -> VetoDisplay | None:
    """Return the veto's state at the end of the run, or None if `summary` has no self-test."""
    if not summary["veto"]:
        return None
    is_keeping_all = summary["settings"].get("output", {}).get("keep_all", False)
    return describe_veto(
        msgspec.convert(summary["veto"], VetoStatus), is_keeping_all=is_keeping_all
    )


def _render_audit(audit: AuditResult | None, summary: Summary) -> Markup:
    """Return the result of `audit`, its counts by verdict and the table of indexed misses."""
    if not audit:
        has_command = any(purpose.startswith("audit") for purpose in summary["next"])
        return Markup(_AUDIT_HINT if has_command else "")
    count_rows = (
        (category, f"{searched:,}", f"{indexed:,}", _format_percentage(indexed, searched))
        for category, (searched, indexed) in audit.counts.items()
    )
    parts = [
        Markup('<p id="audit">{}</p>').format(audit.message),
        _render_table("audit-counts", ("verdict", "searched", "indexed", "rate"), count_rows),
        Markup('<p class="muted">From {}</p>').format(", ".join(audit.streams)),
    ]
    if audit.indexed_misses:
        note = f"{audit.unlisted_count:,} more are not listed" if audit.unlisted_count else ""
        parts.append(Markup("<h2>Indexed misses<small>{}</small></h2>").format(note))
        miss_rows = map(_format_indexed_miss, audit.indexed_misses)
        parts.append(_render_table("indexed-misses", _MISS_COLUMNS, miss_rows))
    return Markup("\n").join(parts)


def _format_indexed_miss(miss: IndexedMiss) -> tuple[str, ...]:
    """Return the cells of `miss` in the order of `_MISS_COLUMNS`."""
    row = miss.row
    return (
        *(row.get(column, "") for column in ("index", "series", "event", "score")),
        f"stored ({row.get('kept_as')})" if row.get("file") else "discarded",
        " ".join(f"{value:.1f}" for value in miss.cell),
        "crystal" if miss.is_sample_cell else "another cell; probably noise",
        miss.location,
    )


def _render_table(table_id: str, columns: Iterable[str], rows: Iterable[Iterable[str]]) -> Markup:
    """Return a table with the headings `columns` and the cells `rows`, or "" without rows."""

    def render_row(tag: str, cells: Iterable[str]) -> Markup:
        return Markup("<tr>{}</tr>").format(
            Markup("").join(Markup("<{0}>{1}</{0}>").format(tag, cell) for cell in cells)
        )

    body = Markup("\n").join(render_row("td", row) for row in rows)
    table = Markup('<table id="{}" class="wide"><thead>{}</thead><tbody>{}</tbody></table>')
    return body and table.format(table_id, render_row("th", columns), body)


def _build_notices(
    summary: Summary, plots: Any, audit: AuditResult | None
) -> Iterator[tuple[str, str]]:
    """Yield (CSS class, text) for each warning at the top of the report."""
    if audit and audit.state == AuditState.FAILED:
        yield "alarm", audit.message
    if (veto := _describe_summary_veto(summary)) and veto.css_class == "bad":
        yield "alarm", veto.description
    for warning in summary["warnings"]:
        yield "notice", warning[:1].upper() + warning[1:]
    corrupt_count = summary["verdicts"]["corrupt"]
    has_unread_input = summary["absent_inputs"] or (corrupt_count and summary["timing"])
    if not summary["complete"] and (summary["remaining_frames"] or not has_unread_input):
        yield "notice", "This run is still going, or stopped early. These are its totals so far."
    elif not summary["complete"] and corrupt_count:
        yield "notice", f"This run is incomplete: {corrupt_count:,} frame(s) could not be read."
    if absent_inputs := summary["absent_inputs"]:
        yield (
            "notice",
            f"{len(absent_inputs):,} part(s) of the input are absent, such as {absent_inputs[0]}.",
        )
    fault_counts = summary["faults"] | {"worker_restarts": summary["restarts"]}
    if fault_texts := [
        f"{kind.replace('_', ' ')}: {count:,}" for kind, count in fault_counts.items() if count
    ]:
        yield "notice", f"Faults, which the log explains: {'; '.join(fault_texts)}."
    plotted_count, classified_count = sum(plots["counts"]), _count_classified(summary)
    if plotted_count != classified_count:
        yield (
            "notice",
            f"The plots cover {plotted_count:,} of the {classified_count:,} classified frames.",
        )
    if plots["sums"] and (accumulated_count := plots["sums"]["frames"]) != plotted_count:
        yield (
            "notice",
            "The frames' layout, distance or wavelength changed. The powder, means, profile and "
            f"peakogram show the {accumulated_count:,} frames of the commonest.",
        )


def _build_figures(summary: Summary) -> Iterator[tuple[str, str, str, str]]:
    """Yield (title, CSS class, value, note) for each headline figure."""
    for verdict in ("hit", "maybe"):
        count = summary["verdicts"][verdict]
        percentage = _format_percentage(count, _count_classified(summary))
        yield (
            f"{verdict.title()} rate",
            verdict,
            percentage,
            f"{count:,} {verdict}{'s' * (count != 1)}",
        )
    yield "Frames", "", f"{summary['received']:,}", f"{summary['kept']:,} kept"
    if veto := _describe_summary_veto(summary):
        yield "Veto", veto.css_class, veto.label, veto.note
    received, stored = summary["bytes_in"], summary["bytes_stored"]
    reduction = f"{received / stored:,.1f}\N{MULTIPLICATION SIGN}" if stored else _NO_VALUE
    yield "Data reduction", "", reduction, f"{decimal(received)} → {decimal(stored)}"
    if (timing := summary["timing"]) and timing["judging_s"] > 0.1:
        workers = f"{timing['workers']} worker{'s' * (timing['workers'] != 1)}"
        yield "Frames/s", "", f"{timing['frames_per_s']:,.0f}", f"{workers}, {timing['device']}"


def _build_totals(summary: Summary) -> Iterator[tuple[str, str, int, str, str]]:
    """Yield (CSS class, name, count, percentage, description) rows that sum to all frames."""
    verdicts, received, missing = summary["verdicts"], summary["received"], summary["missing"]
    stored_miss_count = (
        summary["kept"] - verdicts["hit"] - verdicts["maybe"] - verdicts["unclassified"]
    )
    rows = [
        ("", "Hit", verdicts["hit"], "kept"),
        ("", "Maybe", verdicts["maybe"], "kept"),
        ("", "Miss, kept", stored_miss_count, "sample, warm-up, pending self-test or --keep-all"),
        (
            "",
            "Miss, vetoed",
            verdicts["miss"] - stored_miss_count,
            "logged in frames.csv, not stored",
        ),
        ("bad", "Unclassified", verdicts["unclassified"], "kept without a verdict"),
        ("bad", "Corrupt", verdicts["corrupt"], "could not be decoded"),
        ("bad", "Lost", summary["lost"], "received, then lost in a crash"),
    ]
    if in_flight := received - summary["frames"] - summary["lost"]:
        rows.append(("", "In flight", in_flight, "not yet logged"))
    for css_class, name, count, description in rows:
        yield (
            css_class if count else "",
            name,
            count,
            _format_percentage(count, received),
            description,
        )
    yield "total", "Received", received, "", ""
    yield "bad" if missing else "", "Missing", missing, "", "ids that never arrived"


def _build_settings(summary: Summary) -> Iterator[tuple[str, str]]:
    """Yield (name, value) for the model hash and for each of the run's settings."""
    yield "model hash", summary["model_hash"][:12] or _NO_VALUE
    for table, settings in summary["settings"].items():
        for name, value in settings.items():
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            yield f"{table}.{name}", _NO_VALUE if value in (None, [], {}) else text
