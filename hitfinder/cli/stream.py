"""`hitfinder stream`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from hitfinder.cli import _options as options
from hitfinder.errors import InputError

__all__ = ["command"]


def command(
    inputs: Annotated[
        list[Path], typer.Argument(help="Files, directories, patterns or list files.")
    ],
    bind: Annotated[
        list[str],
        typer.Option(help="Where to send, e.g. tcp://127.0.0.1:31001. Repeat it for sls ports."),
    ],
    protocol: options.Protocol = None,
    rate: Annotated[
        float | None, typer.Option(help="Frames per second. Default: as fast as they are read.")
    ] = None,
    socket: Annotated[
        str | None, typer.Option(help="What the consumer uses: pull, req or sub.")
    ] = None,
    dataset: options.Dataset = None,
    config: Annotated[
        Path | None, typer.Option(help="Send what `live` would expect with this TOML file.")
    ] = None,
) -> None:
    """Send files as a detector would. Waits for a consumer, and ends when all is sent.

    Example: hitfinder stream run.h5 --bind tcp://127.0.0.1:31001 --rate 100
    """
    from hitfinder import sources
    from hitfinder.config import load_config
    from hitfinder.config.detector import InputSettings
    from hitfinder.sources.stream_sender import iter_run_events, send_events

    if rate is not None and not rate >= 1e-3:
        raise InputError("--rate must be at least 0.001; leave it out to send at full speed")
    input_settings = load_config(config, {"input.protocol": protocol, "input.socket": socket}).input
    encoder = sources.create_protocol(input_settings.protocol, input_settings)
    with sources.open_run(inputs, InputSettings(dataset)) as run:
        faults = list(run.missing_parts)
        sent_count = send_events(
            iter_run_events(run, lambda error: faults.append(str(error))), bind, encoder, rate
        )
        print(f"Sent {sent_count} of {len(run)} frames.")
    for fault in faults[:10]:
        print(f"hitfinder: not sent: {fault}", file=sys.stderr)
    if faults:
        raise typer.Exit(1)
