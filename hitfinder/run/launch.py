"""Spawning worker processes. Imports nothing slow, so that a run can do this first."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from hitfinder.transport.process import ChildProcess, spawn_child

__all__ = ["prespawn_workers", "spawn_worker_process"]


def spawn_worker_process() -> ChildProcess:
    return spawn_child("hitfinder.run.worker_process")


@contextmanager
def prespawn_workers(worker_count: int) -> Iterator[list[ChildProcess]]:
    """Yield `worker_count` processes, which import torch while the supervisor starts up."""
    with ExitStack() as stack:
        yield [stack.enter_context(closing(spawn_worker_process())) for _ in range(worker_count)]
