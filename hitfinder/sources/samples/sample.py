"""A benchmark sample: hitfinder's reader and a baseline reader for the same frames."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

__all__ = ["FrameReader", "SourceSample"]

FrameReader = Callable[[], Iterator[np.ndarray]]


@dataclass(frozen=True, slots=True)
class SourceSample:
    read_frames: FrameReader  # through hitfinder, with ids, fields and checks, to decoded pixels
    read_baseline: FrameReader  # only the receiving or reading, and the decoding
