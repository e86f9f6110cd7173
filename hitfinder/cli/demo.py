"""`hitfinder demo`"""

from pathlib import Path
from typing import Annotated

import typer

from hitfinder.cli import _options as options

__all__ = ["command"]


def command(
    frames: Annotated[int, typer.Option(min=0, help="Frames to send; 0 is unlimited.")] = 2000,
    output: options.Output = Path("demo-output"),
    http: options.Http = "0",
    rate: Annotated[float, typer.Option(min=0.1, help="Frames per second.")] = 100,
    workers: options.Workers = None,
    device: options.Device = None,
) -> None:
    """Run a simulated detector, the daemon and storage on this machine.

    Example: hitfinder demo --frames 0 --rate 20 --http 9100
    """
    from hitfinder.config import load_config
    from hitfinder.demo import run_demo

    overrides = options.build_overrides(http=http, workers=workers, device=device)
    settings = load_config(None, overrides)
    with options.attach_console(settings, interval_s=2) as controls:
        summary = run_demo(output, frames or None, rate, settings, controls)
    options.print_summary(summary)
