"""The series and event of the original input frames that a CrystFEL stream names."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from hitfinder.config.detector import DetectorSettings, InputSettings
from hitfinder.detector.hdf5 import HDF5_ERRORS
from hitfinder.errors import HitfinderError
from hitfinder.monitor.crystfel_stream import Chunk
from hitfinder.sources.files import open_run
from hitfinder.sources.files.run import FileRun
from hitfinder.store.rows import escape_csv_text

__all__ = ["InputIdResolver"]

_MAX_CACHED_FILES = 16


class InputIdResolver:
    """Reads a frame's ids with the readers of `replay`, under the run's `settings` tables.

    Relative file names are tried in the working directory and then in `stream_directory`.
    """

    def __init__(self, settings: Mapping[str, Any], stream_directory: Path) -> None:
        self._settings = settings
        self._stream_directory = stream_directory
        self._open_file = lru_cache(_MAX_CACHED_FILES)(self._open_file_uncached)
        self._current_run: FileRun | None = None

    def resolve_ids(self, chunk: Chunk) -> tuple[str, str] | None:
        """Return the `series` and `event` of `chunk` as frames.csv writes them, or None.

        For a file that cannot be opened, they are its name and the frame's position, which is right
        for every HDF5 format that stores no ids. The result is None if the file is one of
        hitfinder's own and cannot be opened.
        """
        if opened := self._open_file(chunk.file):
            ids = self._read_ids(*opened, chunk.event or "//")
        elif chunk.slot is not None and not Path(chunk.file).match("frames_*.cxi"):
            ids = Path(chunk.file).stem.removesuffix("_master"), str(chunk.slot)
        else:
            ids = None
        return ids and (escape_csv_text(ids[0]), escape_csv_text(ids[1]))

    def close(self) -> None:
        if self._current_run:
            self._current_run.close()

    def _read_ids(
        self, run: FileRun, indices: dict[str, int], event: str
    ) -> tuple[str, str] | None:
        """Return the ids of the frame `indices[event]` of `run`, or None if it is unreadable."""
        if run is not self._current_run:
            self.close()  # a closed run reopens its files on demand
            self._current_run = run
        with suppress(KeyError, HitfinderError, *HDF5_ERRORS):
            stack, row = run.locate_frame(indices[event])
            return stack.get_frame_ids(row)
        return None

    def _open_file_uncached(self, name: str) -> tuple[FileRun, dict[str, int]] | None:
        """Return the file `name` as a run, and its frame indices by CrystFEL event; or None."""
        try:
            path = Path(name) if Path(name).is_file() else self._stream_directory / name
            if not path.is_file():
                return None
            run = open_run(
                [path],
                self._convert_table("input", InputSettings),
                self._convert_table("detector", DetectorSettings),
            )
        except (HitfinderError, msgspec.ValidationError, OSError):
            return None
        indices: dict[str, int] = {}
        for index in range(len(run)):
            stack, row = run.locate_frame(index)
            indices[f"//{stack.get_file_position(row)[1]}"] = index
            if stack.tag:
                indices[f"{stack.tag}//{row}"] = index
            indices.setdefault(f"{stack.tag}//", index)
        return run, indices

    def _convert_table(self, name: str, table_type: type) -> Any:
        table = self._settings.get(name, {})
        return msgspec.convert(table, table_type, dec_hook=lambda _, path: Path(path))
