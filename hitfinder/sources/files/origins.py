"""Where frames are physically stored, so that a frame reached by several links is read once."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

__all__ = ["Origin"]


@dataclass(frozen=True, slots=True, eq=False)
class Origin:
    """Frame `rows[i]` takes pixels from frame `stored_rows[i]` of one non-virtual dataset."""

    file_id: Hashable
    dataset_id: Hashable  # unique within the file
    frame_axes: tuple[int, ...]  # the axes of that dataset which `stored_rows` counts
    rows: range | np.ndarray
    stored_rows: range | np.ndarray
    region: Hashable = None  # identifies the part of the stored frame; None: all of it
