"""A progress bar for commands that iterate over frames."""

from collections.abc import Iterable
from typing import TypeVar

from rich import progress
from rich.console import Console

__all__ = ["track_progress"]

T = TypeVar("T")


def track_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items`, with a progress bar labelled `description` if stderr is a terminal."""
    console = Console(stderr=True)
    is_hidden = not console.is_terminal
    return progress.track(
        items, description, total, console=console, transient=True, disable=is_hidden
    )
