"""The bytes of messages that could not be decoded or stored, saved for later analysis."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from hitfinder.config.run import MB, OutputSettings
from hitfinder.store.file_io import translate_write_errors
from hitfinder.store.paths import REJECTED_DIRECTORY

__all__ = ["RejectedMessageWriter"]

_MIN_FILE_BYTES = 2**16  # so that a limit on bytes also limits the number of files


class RejectedMessageWriter:
    """Writes to `rejected/`. `max_bytes`, if given, limits the total of all workers' files."""

    def __init__(self, output_directory: Path, max_bytes: float | None = None) -> None:
        self._directory = output_directory / REJECTED_DIRECTORY
        self._max_bytes = max_bytes
        self._file_sizes: dict[Path, int] = {}
        self._used_bytes = 0
        self._lock = threading.Lock()

    @classmethod
    def from_config(cls, output_directory: Path, settings: OutputSettings) -> Self:
        limit_mb = settings.rejected_mb
        return cls(output_directory, None if limit_mb is None else limit_mb * MB)

    def write_message(self, index: int, parts: Iterable[bytes | memoryview]) -> None:
        """Save each of a message's `parts` as INDEX_PART.bin, where `index` is its frame index."""
        parts = list(parts)
        size = sum(max(len(part), _MIN_FILE_BYTES) for part in parts)
        with self._lock, translate_write_errors(self._directory):
            if not parts or not self._has_capacity(size):
                return
            self._directory.mkdir(exist_ok=True)
            for part_index, part in enumerate(parts):
                path = self._directory / f"{index}_{part_index}.bin"
                if not path.exists():  # a resumed replay may read the frame again
                    path.write_bytes(part)

    def _has_capacity(self, size: int) -> bool:
        """Return True if `size` more bytes fit within `max_bytes`."""
        if self._max_bytes is None:
            return True
        if self._used_bytes + size <= self._max_bytes:  # other workers may have added files
            for path in set(self._directory.glob("*")) - self._file_sizes.keys():
                self._file_sizes[path] = max(path.stat().st_size, _MIN_FILE_BYTES)
            self._used_bytes = sum(self._file_sizes.values())
        return self._used_bytes + size <= self._max_bytes
