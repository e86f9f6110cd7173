"""Timing each protocol and file format against a baseline that only reads and decodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import nan
from pathlib import Path
from time import perf_counter

import numpy as np

from hitfinder.errors import InputError
from hitfinder.learn.simulate import simulate_demo_run
from hitfinder.sources.samples import SAMPLES, SourceSample

__all__ = ["SourceResult", "time_sources"]

_ROUND_COUNT = 5


@dataclass(frozen=True, slots=True)
class SourceResult:
    """One source's read time and its baseline's. The field names are keys of `bench --json`."""

    source: str
    read_ms: float = nan  # for a megapixel frame
    bare_ms: float = nan
    skipped: str = ""  # the reason, if the source was not timed


def time_sources(directory: Path, frame_count: int = 32) -> Iterator[SourceResult]:
    """Yield a result for each source, timed on `frame_count` frames written in `directory`."""
    frames = np.stack(
        [pixels[:1024, :1024] for pixels in islice(simulate_demo_run()[1], frame_count)]
    )
    for name, create_sample in SAMPLES.items():
        (directory / name).mkdir()
        try:
            with create_sample(frames, directory / name) as sample:
                read_ms, bare_ms = _time_sample(sample)
            yield SourceResult(name, read_ms, bare_ms)
        except InputError as error:
            yield SourceResult(name, skipped=str(error))


def _time_sample(sample: SourceSample) -> list[float]:
    """Return the best ms per frame of `sample`'s reader and of its baseline.

    The two alternate, so that both run under the same machine load.
    """
    times_ms = np.empty((_ROUND_COUNT, 2))
    for round_index, reader_index in np.ndindex(times_ms.shape):
        start_time = perf_counter()
        frame_count = sum(1 for _ in (sample.read_frames, sample.read_baseline)[reader_index]())
        times_ms[round_index, reader_index] = 1e3 * (perf_counter() - start_time) / frame_count
    return times_ms.min(0).tolist()
