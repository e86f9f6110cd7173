"""A run of frames over any number of files, read by index."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np

from hitfinder.detector.extras import MissingExtraError
from hitfinder.detector.hdf5 import HDF5_ERRORS
from hitfinder.detector.setup import Metadata
from hitfinder.errors import CorruptError, HitfinderError, InputError
from hitfinder.frame import Frame
from hitfinder.sources.files.handle_cache import HandleCache
from hitfinder.sources.files.io_errors import ReadError, raise_if_io_error
from hitfinder.sources.files.stack import FrameStack

__all__ = ["FileRun", "FrameSelection", "RunPart"]


@dataclass(frozen=True, slots=True)
class FrameSelection:
    """The frames `rows` of `stack` that belong to a run."""

    stack: FrameStack
    rows: Sequence[int]
    format: str


@dataclass(frozen=True, slots=True, eq=False)
class RunPart:
    """Consecutive frames of one series and layout."""

    start: int
    stop: int
    series: str
    shape: tuple[int, int]
    dtype: np.dtype
    path: Path
    format: str
    load_metadata: Callable[[], Metadata] = field(repr=False)

    @property
    def metadata(self) -> Metadata:
        """The part's Metadata, read on first use. Raises InputError if it is corrupt."""
        try:
            return self.load_metadata()
        except HitfinderError:
            raise
        except HDF5_ERRORS as error:
            raise_if_io_error(error, self.path)
            raise InputError(f"the metadata in {self.path} is damaged ({error})") from None


class FileRun:
    """The frames of all inputs, by index. `missing_parts` describes data that was not found.

    Not thread-safe or fork-safe: each thread or process opens its own instance.
    """

    def __init__(
        self, selections: Sequence[FrameSelection], missing_parts: list[str], handles: HandleCache
    ):
        """Concatenate `selections`, and merge adjacent ones of one layout and file into `parts`."""
        self._selections = [selection for selection in selections if selection.rows]
        self._starts = [0, *accumulate(len(selection.rows) for selection in self._selections)]
        self._handles = handles
        self.missing_parts = missing_parts
        self.parts: list[RunPart] = []
        previous = None
        for start, selection in zip(self._starts, self._selections, strict=False):
            stack, stop = selection.stack, start + len(selection.rows)
            layout = stack.series, stack.shape, stack.dtype, stack.path
            if (layout, stack.load_metadata) == previous:
                start = self.parts.pop().start
            self.parts.append(RunPart(start, stop, *layout, selection.format, stack.load_metadata))
            previous = layout, stack.load_metadata

    def __len__(self) -> int:
        return self._starts[-1]

    def locate_frame(self, index: int) -> tuple[FrameStack, int]:
        """Return the stack that holds the run's frame `index`, and the frame's row in it.

        Raises IndexError if `index` is out of range.
        """
        if not 0 <= index < self._starts[-1]:
            raise IndexError(f"the run has no frame {index}")
        selection_index = bisect_right(self._starts, index) - 1
        selection = self._selections[selection_index]
        return selection.stack, selection.rows[index - self._starts[selection_index]]

    def read_frame(self, index: int) -> Frame:
        """Return frame `index`.

        Raises CorruptError if it is damaged or was absent when the run was opened, and
        InputError if its file cannot be read now, since a later attempt may succeed.
        """
        stack, row = self.locate_frame(index)
        try:
            frame = stack.read_frame(row)
        except (CorruptError, ReadError, MissingExtraError):
            raise
        except HDF5_ERRORS as error:
            raise_if_io_error(error, stack.path)
            raise CorruptError(f"frame {row} of {stack.path} cannot be read: {error}") from None
        if (frame.image.shape, frame.image.dtype) != (stack.shape, stack.dtype):
            raise CorruptError(f"frame {frame.event} of {stack.path} differs from the others")
        return frame

    def close(self) -> None:
        self._handles.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
