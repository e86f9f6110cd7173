"""A sample of each source, made from any frames, for benchmarks and tests."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import numpy as np

from hitfinder.sources.samples.files import WRITERS, open_file_sample
from hitfinder.sources.samples.sample import SourceSample
from hitfinder.sources.samples.streams import open_stream_sample
from hitfinder.sources.wire import PROTOCOLS

__all__ = ["SAMPLES", "SourceSample"]

# Each takes (N, rows, columns) uint16 frames, with rows a multiple of 16, and an empty directory.
SAMPLES: dict[str, Callable[[np.ndarray, Path], AbstractContextManager[SourceSample]]] = {
    **{name: partial(open_stream_sample, name) for name in PROTOCOLS},
    **{name: partial(open_file_sample, name) for name in WRITERS},
}
