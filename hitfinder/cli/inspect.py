"""`hitfinder inspect`"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hitfinder.cli import _options as options
from hitfinder.errors import InputError

if TYPE_CHECKING:
    from hitfinder.config import Config
    from hitfinder.sources.inspection import InspectionRow

__all__ = ["command"]


def command(
    inputs: Annotated[
        list[str],
        typer.Argument(help="Data files, a directory, a list, a geometry, a dark, or stream URLs."),
    ],
    protocol: Annotated[str | None, typer.Option(help="The stream's protocol.")] = None,
    socket: Annotated[str | None, typer.Option(help="pull, req or sub.")] = None,
    bind: Annotated[bool, typer.Option("--bind", help="Listen for senders that connect.")] = False,
    consume: Annotated[
        bool, typer.Option("--consume", help="Allow taking frames from a stream's other consumers.")
    ] = False,
    wait: Annotated[
        float, typer.Option(min=0, max=86_400, help="Seconds to wait for a stream's first frame.")
    ] = 10,
    dataset: Annotated[str | None, typer.Option(help="The frames' path or key.")] = None,
    axes: options.Axes = None,
    field: options.Field = None,
    config: options.ConfigFile = None,
    detector: options.Detector = None,
    geometry: options.Geometry = None,
    mask: options.Mask = None,
    mask_good: options.MaskGood = None,
    dark: options.Dark = None,
    gain_map: options.GainMap = None,
) -> None:
    """Show what an input holds and how it would be read. Exits 1 if part of it is missing.

    Example: hitfinder inspect run_master.h5 --geometry eiger.geom
    """
    from hitfinder.config import load_config
    from hitfinder.monitor.logs import escape_unprintable
    from hitfinder.sources.inspection import inspect_paths

    overrides = options.build_overrides(
        protocol=protocol,
        socket=socket,
        bind=bind,
        dataset=dataset,
        axes=axes,
        field=field,
        detector=detector,
        geometry=geometry,
        mask=mask,
        mask_good=mask_good,
        dark=dark,
        gain_map=gain_map,
    )
    settings = load_config(config, overrides)
    if "://" in inputs[0]:
        rows = _inspect_stream(inputs, settings, consume, wait)
    else:
        rows = inspect_paths([Path(name) for name in inputs], settings)
    is_complete = True
    for name, value in rows:
        print(f"{name:14} {escape_unprintable(str(value))}")
        is_complete &= name not in ("missing", "damaged")
    if not is_complete:
        raise typer.Exit(1)


def _inspect_stream(
    urls: list[str], config: "Config", consume: bool, wait_s: float
) -> Iterator["InspectionRow"]:
    """Return rows that describe the first frame that arrives from `urls` within `wait_s`.

    Raise InputError if reading would take frames from other consumers, unless `consume` is True.
    """
    from hitfinder import sources
    from hitfinder.sources.inspection import inspect_events
    from hitfinder.sources.stream_probe import probe_stream

    protocol = sources.create_protocol(config.input.protocol, config.input)
    if protocol.socket_type != "sub" and not consume:
        raise InputError(
            f"reading {urls[0]} takes frames from its other consumers, and they are not stored; "
            "add --consume to allow that"
        )
    return inspect_events(probe_stream(urls, protocol, wait_s), config)
