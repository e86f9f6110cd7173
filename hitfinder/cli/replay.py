"""`hitfinder replay`"""

from pathlib import Path
from typing import Annotated

import typer

from hitfinder.cli import _options as options
from hitfinder.errors import HitfinderError

__all__ = ["command"]

_EXIT_INTERRUPTED = 130
_MAX_LOGGED_ABSENT_PARTS = 20


def command(
    inputs: Annotated[
        list[Path], typer.Argument(help="Files, directories, patterns or list files.")
    ],
    output: options.Output,
    dataset: options.Dataset = None,
    scheduler: Annotated[
        str | None, typer.Option(help="Run on this Dask scheduler: an address or a scheduler file.")
    ] = None,
    config: options.ConfigFile = None,
    detector: options.Detector = None,
    geometry: options.Geometry = None,
    cell: options.Cell = None,
    mask: options.Mask = None,
    mask_good: options.MaskGood = None,
    dark: options.Dark = None,
    gain_map: options.GainMap = None,
    axes: options.Axes = None,
    field: options.Field = None,
    group_by: options.GroupBy = None,
    model: options.Model = None,
    device: options.Device = None,
    blank_share: options.BlankShare = None,
    workers: options.Workers = None,
    keep_all: options.KeepAll = False,
    http: options.Http = None,
    log_format: options.LogFormat = None,
) -> None:
    """Classify frames from files and store the hits. Run it again to resume.

    Example: hitfinder replay run_master.h5 -o hits --geometry detector.geom
    """
    from hitfinder.config import load_config
    from hitfinder.frame import Verdict
    from hitfinder.monitor.logs import log
    from hitfinder.run.replay import run_replay

    overrides = options.build_overrides(
        dataset=dataset,
        detector=detector,
        geometry=geometry,
        cell=cell,
        mask=mask,
        mask_good=mask_good,
        dark=dark,
        gain_map=gain_map,
        axes=axes,
        field=field,
        group_by=group_by,
        model=model,
        device=device,
        blank_share=blank_share,
        workers=workers,
        keep_all=keep_all,
        http=http,
        log_format=log_format,
    )
    settings = load_config(config, overrides)
    with options.attach_console(settings) as controls:
        summary = run_replay(inputs, output, settings, scheduler=scheduler, controls=controls)
    options.print_summary(summary, settings.monitor.log_format)
    if summary.remaining_frames:
        log.warning("stopped before the end; run the same command again to resume")
        raise typer.Exit(_EXIT_INTERRUPTED)
    if summary.complete:
        return
    problems = []
    if absent_parts := summary.absent_inputs:
        for part in absent_parts[:_MAX_LOGGED_ABSENT_PARTS]:
            log.warning("absent: %s", part)
        problems.append(f"{len(absent_parts)} part(s) of the input are absent (see summary.json)")
    if corrupt_count := summary.verdicts[Verdict.CORRUPT]:
        problems.append(f"{corrupt_count} frame(s) are unreadable (`corrupt` in frames.csv)")
    cause = " and ".join(problems) or "frames.csv has more than one row for a frame"
    raise HitfinderError(f"{cause}; the rest of the input was classified")
