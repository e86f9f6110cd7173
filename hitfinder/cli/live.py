"""`hitfinder live`"""

from functools import partial
from typing import Annotated

import typer

from hitfinder.cli import _options as options

__all__ = ["command"]


def command(
    urls: Annotated[list[str], typer.Argument(help="The source, e.g. tcp://eiger:31001.")],
    output: options.Output,
    protocol: options.Protocol = None,
    socket: Annotated[
        str | None, typer.Option(help="pull, req or sub. Default: the protocol's usual one.")
    ] = None,
    bind: Annotated[
        bool, typer.Option("--bind", help="Listen at URL for senders, instead of connecting.")
    ] = False,
    dataset: Annotated[str | None, typer.Option(help="The frames' key in a message.")] = None,
    http: options.Http = None,
    indexer: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Listen here, and serve kept frames to indexamajig."),
    ] = None,
    forward: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Listen here, and pass every message on unchanged."),
    ] = None,
    link: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Listen here for the other daemons on this detector."),
    ] = None,
    peer: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Another daemon's --link. Repeatable.")
    ] = None,
    keep_all: options.KeepAll = False,
    workers: options.Workers = None,
    config: options.ConfigFile = None,
    geometry: options.Geometry = None,
    cell: options.Cell = None,
    detector: options.Detector = None,
    mask: options.Mask = None,
    mask_good: options.MaskGood = None,
    dark: options.Dark = None,
    gain_map: options.GainMap = None,
    axes: options.Axes = None,
    field: options.Field = None,
    group_by: options.GroupBy = None,
    device: options.Device = None,
    model: options.Model = None,
    blank_share: options.BlankShare = None,
    log_format: options.LogFormat = None,
) -> None:
    """Classify frames from a detector's stream. SIGINT or SIGTERM drains it; SIGHUP reloads.

    Example: hitfinder live tcp://eiger:31001 --protocol dectris-v2 -o hits --http 9100
    """
    from hitfinder.config import load_config
    from hitfinder.run.live import run_live

    overrides = options.build_overrides(
        protocol=protocol,
        socket=socket,
        bind=bind,
        dataset=dataset,
        http=http,
        indexer=indexer,
        forward=forward,
        link=link,
        peer=peer,
        keep_all=keep_all,
        workers=workers,
        geometry=geometry,
        cell=cell,
        detector=detector,
        mask=mask,
        mask_good=mask_good,
        dark=dark,
        gain_map=gain_map,
        axes=axes,
        field=field,
        group_by=group_by,
        device=device,
        model=model,
        blank_share=blank_share,
        log_format=log_format,
    )
    settings = load_config(config, overrides)
    with options.attach_console(settings, allow_reload=True) as controls:
        controls.read_config = partial(load_config, config, overrides)
        summary = run_live(urls, output, settings, controls=controls)
    options.print_summary(summary, settings.monitor.log_format)
