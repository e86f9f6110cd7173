"""Removes frames that another input already provides, by storage location and not by name."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from hitfinder.errors import InputError
from hitfinder.sources.files.origins import Origin
from hitfinder.sources.files.run import FrameSelection
from hitfinder.sources.files.stack import FrameStack

__all__ = ["remove_duplicates"]


def remove_duplicates(selections: Sequence[FrameSelection]) -> list[FrameSelection]:
    """Return `selections`, in order, with each stored frame in one stack only.

    A frame stays with a master rather than its data file, since the master has the metadata;
    then with the stack of larger frames, and then with the file of more frames.
    """
    selected_rows: dict[FrameStack, list[Sequence[int]]] = defaultdict(list)
    frame_counts: Counter[object] = Counter()
    for selection in selections:
        selected_rows[selection.stack].append(selection.rows)
        frame_counts[selection.stack.path] += len(selection.rows)
    stack_counts = Counter(key for stack in selected_rows for key in _get_dataset_keys(stack))
    overlapping = [
        stack
        for stack in selected_rows
        if any(stack_counts[key] > 1 for key in _get_dataset_keys(stack))
    ]
    overlapping.sort(
        key=lambda stack: (
            not stack.is_linked,
            -prod(stack.shape),
            -frame_counts[stack.path],
            stack.path.suffix == ".nxs",  # a facility's copy of the detector's own master
        )
    )
    registry = _FrameRegistry()
    is_duplicate = {
        stack: registry.register_stack(stack, np.concatenate(selected_rows[stack]))
        for stack in overlapping
        if stack.frame_count
    }
    return [_remove_rows(selection, is_duplicate.get(selection.stack)) for selection in selections]


def _get_dataset_keys(stack: FrameStack) -> set[Hashable]:
    return {(origin.file_id, origin.dataset_id) for origin in stack.get_origins()}


def _remove_rows(selection: FrameSelection, is_duplicate: np.ndarray | None) -> FrameSelection:
    """Return `selection` without the rows for which `is_duplicate` is True."""
    if is_duplicate is None or not is_duplicate.any():
        return selection
    rows = np.asarray(selection.rows)
    return replace(selection, rows=rows[~is_duplicate[rows]].tolist())


class _FrameRegistry:
    """The stored frames that are already assigned to a stack, by dataset and region."""

    def __init__(self) -> None:
        self._rows: dict[Hashable, dict[Hashable, set[int]]] = defaultdict(dict)
        self._readers: dict[Hashable, tuple[FrameStack, tuple[int, ...]]] = {}

    def register_stack(self, stack: FrameStack, rows: np.ndarray) -> np.ndarray:
        """Register the frames `rows` of `stack`; return a duplicate flag for each of its frames."""
        origins = list(stack.get_origins())
        has_old_pixels, has_new_pixels, is_selected = np.zeros((3, stack.frame_count), bool)
        for origin in origins:
            self._check_axes(stack, origin)
            is_registered, origin_rows = self._find_registered(origin), np.asarray(origin.rows, int)
            has_old_pixels[origin_rows[is_registered]] = True
            has_new_pixels[origin_rows[~is_registered]] = True
        is_duplicate = has_old_pixels & ~has_new_pixels
        is_selected[rows] = True
        for origin in origins:
            is_kept = (is_selected & ~is_duplicate)[origin.rows]
            regions = self._rows[origin.file_id, origin.dataset_id]
            stored_rows = np.asarray(origin.stored_rows, int)[is_kept]
            regions.setdefault(origin.region, set()).update(stored_rows.tolist())
        return is_duplicate

    def _find_registered(self, origin: Origin) -> np.ndarray:
        """Return whether each frame of `origin` is already registered.

        Two different regions of one stored frame count as different frames.
        """
        stored_rows = np.asarray(origin.stored_rows).tolist()
        is_registered = np.zeros(len(stored_rows), bool)
        for region, registered_rows in self._rows[origin.file_id, origin.dataset_id].items():
            if region is None or origin.region in (None, region):
                is_registered |= np.fromiter((row in registered_rows for row in stored_rows), bool)
        return is_registered

    def _check_axes(self, stack: FrameStack, origin: Origin) -> None:
        """Raise InputError if another stack reads the dataset of `origin` with other frame axes."""
        key = origin.file_id, origin.dataset_id
        other, frame_axes = self._readers.setdefault(key, (stack, origin.frame_axes))
        if other is not stack and frame_axes != origin.frame_axes:
            raise InputError(
                f"{other.path} and {stack.path} divide the same pixels into different frames; "
                "give only one of them"
            )
