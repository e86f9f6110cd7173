"""A bounded cache of open files and datasets, so that a run of any size holds few handles."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import h5py

from hitfinder.detector.hdf5 import open_hdf5
from hitfinder.errors import InputError
from hitfinder.sources.files.io_errors import ReadError

__all__ = ["HandleCache"]

T = TypeVar("T")

_CAPACITY = 128  # enough for one frame's 16 module files, with their masks
_LARGE_VALUE_CAPACITY = 4


class HandleCache:
    """An LRU cache. Eviction closes a file, since h5py does so when no reference remains."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()
        self._large_values: dict[Hashable, tuple[Hashable, Any]] = {}

    def get_or_create(self, key: Hashable, factory: Callable[[], T]) -> T:
        """Return the value cached under `key`, calling `factory` to create it if there is none."""
        if key in self._entries:
            self._entries.move_to_end(key)
            return self._entries[key]
        value = self._entries[key] = factory()
        if len(self._entries) > _CAPACITY:
            self._entries.popitem(last=False)
        return value

    def get_or_replace(self, category: Hashable, key: Hashable, factory: Callable[[], T]) -> T:
        """Like `get_or_create`, for large values: only the latest `key` of a `category` is kept."""
        if category not in self._large_values or self._large_values[category][0] != key:
            self._large_values.pop(category, None)
            if len(self._large_values) == _LARGE_VALUE_CAPACITY:
                del self._large_values[next(iter(self._large_values))]
            self._large_values[category] = key, factory()
        return self._large_values[category][1]

    def open_file(self, path: Path) -> h5py.File:
        """Return the cached HDF5 file at `path`. Raise ReadError if it cannot be opened."""
        try:
            return self.get_or_create(path, lambda: open_hdf5(path))
        except InputError as error:
            raise ReadError(str(error)) from error

    def close(self) -> None:
        self._entries.clear()
        self._large_values.clear()
