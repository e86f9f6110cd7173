"""The command line. Each module here defines `command`, the command of the module's name.

Command modules import heavy libraries inside that function, so that `--help` starts quickly.
"""

import importlib
import sys
from typing import Annotated

import typer

from hitfinder import __version__
from hitfinder.errors import HitfinderError

__all__ = ["create_application", "main"]

_COMMANDS = {
    "Find hits": ("demo", "replay", "live", "report", "recover"),
    "Set up a beamline": ("inspect", "dark", "stream", "bench"),
    "Check and train a model": ("evaluate", "explain", "adapt", "label", "train", "simulate"),
}


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"hitfinder {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find the frames that show a crystal, and store them for indexing.

    Example: hitfinder replay run.h5 -o out
    """


def create_application() -> typer.Typer:
    """Return the Typer application with all commands registered."""
    app = typer.Typer(
        callback=_declare_global_options, no_args_is_help=True, pretty_exceptions_enable=False
    )
    for panel, names in _COMMANDS.items():
        for name in names:
            module = importlib.import_module(f"{__name__}.{name}")
            app.command(name, rich_help_panel=panel)(module.command)
    return app


def main() -> None:
    """Run the command in `sys.argv`. Print a HitfinderError as one line and exit with its code."""
    try:
        create_application()(prog_name="hitfinder")
    except HitfinderError as error:
        print(f"hitfinder: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
