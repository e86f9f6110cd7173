"""The interface that every file format implements: stacks of frames that share a layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hitfinder.config.detector import DetectorSettings, InputSettings
from hitfinder.detector.geometry import Geometry
from hitfinder.detector.setup import Metadata
from hitfinder.frame import Frame
from hitfinder.sources.files.handle_cache import HandleCache
from hitfinder.sources.files.origins import Origin

__all__ = ["FrameStack", "InputContents", "ReadOptions"]


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """The user's settings and the shared file handles for opening one run."""

    settings: InputSettings
    geometry: Geometry | None
    handles: HandleCache
    detector: DetectorSettings


@dataclass(eq=False)
class FrameStack(ABC):
    """Consecutive frames of one series, shape and dtype, read by row."""

    path: Path
    series: str
    shape: tuple[int, int]
    dtype: np.dtype
    frame_count: int
    # Called on demand, since masks are large. Stacks that share the callable share a RunPart.
    load_metadata: Callable[[], Metadata]
    tag: str  # what a CrystFEL list file writes before the // for this stack
    first_index: int  # the position of its first frame in the series

    @property
    def dataset_description(self) -> str:
        """The dataset path and its axes, for `inspect`; empty if the format fixes them."""
        return ""

    @property
    def is_linked(self) -> bool:
        """Whether the frames are reached through an external link or a virtual dataset."""
        return False

    def get_origins(self) -> Iterable[Origin]:
        """Return where the frames are stored; empty for a format that links cannot lead into."""
        return ()

    def get_file_position(self, row: int) -> tuple[Path, int]:
        """Return the file and the frame index by which a list file or a label names frame `row`."""
        return self.path, self.first_index + row

    def get_frame_ids(self, row: int) -> tuple[str, str]:
        """Return (series, event) of frame `row`. By default this reads the frame."""
        frame = self.read_frame(row)
        return frame.series, frame.event

    @abstractmethod
    def read_frame(self, row: int) -> Frame:
        """Return frame `row` of this stack. Raise CorruptError if it is damaged."""


@dataclass(frozen=True, slots=True)
class InputContents:
    """The frame stacks of one file or file group, and a clause for each absent part."""

    format: str
    stacks: list[FrameStack]
    missing_parts: list[str] = field(default_factory=list)
