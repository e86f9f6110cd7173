"""`hitfinder report`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

__all__ = ["command"]


def command(
    directory: Annotated[Path, Argument(metavar="DIR", help="A run's output directory.")],
    stream: Annotated[
        Path | None,
        Option(help="A CrystFEL stream, finished or growing. Default: DIR/hits.stream, if any."),
    ] = None,
    symmetry: Annotated[
        str | None,
        Option(help="A space group (P43212) or point group (4/mmm). Default: the lattice's."),
    ] = None,
    resolution: Annotated[
        float | None,
        Option(min=0.3, max=100, help="The limit in Å. Default: the median crystal's."),
    ] = None,
    completeness: Annotated[
        float | None,
        Option(min=0.01, max=0.9999, help="The target share of reflections. Default: 0.99."),
    ] = None,
    multiplicity: Annotated[
        int | None,
        Option(min=1, max=10_000, help="The target measurements per reflection. Default: 1."),
    ] = None,
    rate: Annotated[
        float | None,
        Option(
            min=0.001, help="Frames per second, for the time to the target. Default: the live rate."
        ),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Exit with status 1 unless the audit of the misses passes.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Default: DIR/report.html.")
    ] = None,
) -> None:
    """Write a run's report, with the completeness and the audit of the veto from CrystFEL streams.

    The audit reads DIR/misses.stream and --stream, which may be of the original input files.

    Example: hitfinder report run42 --stream run42/hits.stream --symmetry P43212 --resolution 1.8
    """
    from hitfinder.errors import InputError
    from hitfinder.monitor.audit import AuditState
    from hitfinder.monitor.logs import escape_unprintable, log_to_stderr
    from hitfinder.run.report import REPORT, regenerate_report

    log_to_stderr()
    report_path = output or directory / REPORT
    if report_path.suffix.lower() not in (".html", ".htm"):  # protects stream and CXI files
        raise InputError(f"{report_path} is not an HTML file name; give one that ends in .html")
    monitor_flags = {
        "stream": stream,
        "symmetry": symmetry,
        "resolution_a": resolution,
        "completeness": completeness,
        "multiplicity": multiplicity,
    }
    overrides = {name: value for name, value in monitor_flags.items() if value is not None}
    indexing, audit = regenerate_report(directory, report_path, overrides, rate)
    lines = []
    if indexing:
        for verdict, (attempted_count, indexed_count, _) in indexing["rates"].items():
            if attempted_count:
                lines.append(
                    f"{verdict}: {indexed_count:,} of {attempted_count:,} indexed "
                    f"({indexed_count / attempted_count:.1%})"
                )
        lines.append(indexing["outlook"])
    if audit:
        lines += audit.format_lines()
    elif check:
        lines.append(f"There is no audit: {directory} has no misses.stream.")
    for line in (*lines, f"Report: {report_path}"):
        print(escape_unprintable(line))
    if check and not (audit and audit.state == AuditState.PASSED):
        raise Exit(1)
