"""`hitfinder recover`"""

from pathlib import Path
from typing import Annotated

import typer

from hitfinder.cli._options import print_summary

__all__ = ["command"]


def command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run's output directory.")],
) -> None:
    """Finish the files of a run that was killed. It is safe to repeat.

    Example: hitfinder recover hits
    """
    from hitfinder.run.recover import recover_directory

    file_count, summary = recover_directory(directory)
    print(f"Finished {file_count} open file(s)." if file_count else "No file was left open.")
    print_summary(summary)
