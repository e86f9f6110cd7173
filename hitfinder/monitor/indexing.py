"""Statistics from a CrystFEL stream: indexing rates, unit cells and completeness."""

import time
from math import inf
from pathlib import Path
from typing import Any

from hitfinder.config.run import MonitorSettings
from hitfinder.monitor.crystal_statistics import CrystalStatistics
from hitfinder.monitor.crystfel_stream import Chunk, StreamReader
from hitfinder.monitor.frame_lookup import FrameLookup

__all__ = ["IndexingMonitor"]


class IndexingMonitor:
    """Reads `stream` as it grows, and joins it to the verdicts in `lookup`.

    It is not thread-safe.
    """

    def __init__(self, stream: Path, lookup: FrameLookup, settings: MonitorSettings) -> None:
        self._settings = settings
        self._lookup = lookup
        self._reset_state(stream)

    def _reset_state(self, stream: Path) -> None:
        self._reader = StreamReader(stream)
        self._statistics = CrystalStatistics(self._settings)
        self._is_at_end = False

    def read_new_chunks(self, timeout_s: float = inf) -> bool:
        """Read until the end of the stream, or for about `timeout_s`.

        Return True if the result of `build_plot_data` may have changed. Raises InputError if the
        stream is unreadable.
        """
        if has_changed := self._reader.is_replaced():
            self._reset_state(self._reader.path)
        deadline, was_at_end, self._is_at_end = time.monotonic() + timeout_s, self._is_at_end, False
        while not self._is_at_end and time.monotonic() < deadline:
            if not self._lookup.read_block():
                chunks = self._reader.read_chunks()
                self._is_at_end = chunks is None
                for chunk in chunks or ():
                    self._add_chunk(chunk)
                    has_changed = True
        return has_changed or was_at_end != self._is_at_end

    def build_plot_data(
        self, verdict_counts: list[int], frames_per_s: float | None
    ) -> dict[str, Any]:
        """Return `CrystalStatistics.build_plot_data`, with the stream's name and state."""
        return self._statistics.build_plot_data(verdict_counts, frames_per_s) | {
            "stream": str(self._reader.path).encode(errors="replace").decode(),
            "caught_up": self._is_at_end,
            "damaged": self._reader.damaged_count,
        }

    def _add_chunk(self, chunk: Chunk) -> None:
        """Count `chunk` under its frame's verdict, and add its crystals to their forms."""
        try:
            index_arrays = [crystal.parse_miller_indices() for crystal in chunk.crystals]
        except (ValueError, OverflowError):
            self._reader.damaged_count += 1
            return
        frame, crystals = (
            self._lookup.find_frame(chunk),
            zip(chunk.crystals, index_arrays, strict=True),
        )
        self._statistics.add_frame(frame.verdict if frame else None, list(crystals))
