"""Statistics from hitfinder's own lattices, overall and for each group."""

import time
from collections import deque
from math import inf
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from hitfinder.config.run import MonitorSettings
from hitfinder.indexing import Indexer, Lattice
from hitfinder.indexing.log_records import ContextRecord, SearchRecord, parse_record
from hitfinder.monitor.crystal_statistics import CrystalStatistics
from hitfinder.monitor.crystfel_stream import Crystal
from hitfinder.monitor.orientations import OrientationMap
from hitfinder.monitor.plot_update import CLASSIFIED_VERDICTS, MAX_GROUPS, format_group_label

__all__ = ["LatticeMonitor", "merge_indexing_data"]

_RATE_WINDOW_S = 300


class _GroupStatistics:
    def __init__(self, settings: MonitorSettings) -> None:
        self.crystals = CrystalStatistics(settings)
        self.orientations = OrientationMap()
        self._searched_count = self._indexed_count = self._multiple_count = 0
        self._recent_frames: deque[tuple[float, int]] = deque()  # time and lattice count

    def count_frame(self, record: SearchRecord) -> None:
        self._searched_count += 1
        self._indexed_count += bool(record.lattices)
        self._multiple_count += len(record.lattices) > 1
        self._recent_frames.append((record.received, len(record.lattices)))
        while record.received - self._recent_frames[0][0] > _RATE_WINDOW_S:
            self._recent_frames.popleft()

    def build_plot_data(self, crystal_data: dict[str, Any], is_live: bool) -> dict[str, Any]:
        """Return the group's entry, given the result of `crystals.build_plot_data`."""
        times, counts = np.reshape(self._recent_frames, (-1, 2)).T
        duration_s = float(np.ptp(times)) if is_live and len(times) else 0
        crystals_per_s = float(counts[1:].sum()) / duration_s if duration_s > 1 else None
        completeness = crystal_data["completeness"] or {}
        missing_count = completeness.get("missing_crystals")
        target_s = None
        if crystals_per_s and missing_count is not None:
            target_s = missing_count / crystals_per_s
        return {
            "searched": self._searched_count,
            "indexed": self._indexed_count,
            "multiple": self._multiple_count,
            "crystals": crystal_data["crystals"],
            "crystals_per_minute": crystals_per_s and 60 * crystals_per_s,
            "cells": crystal_data["cells"],
            "orientation": self.orientations.build_plot_data(),
            "completeness_share": completeness.get("share"),
            "target_s": target_s,
            "outlook": crystal_data["outlook"],
        }


class LatticeMonitor:
    """Follows the lattice log at `path`, as `IndexingMonitor` follows a stream.

    It is not thread-safe.
    """

    def __init__(self, path: Path, settings: MonitorSettings) -> None:
        self._path, self._settings = path, settings
        self._offset = self._damaged_count = 0
        self._is_at_end = False
        self._indexer: Indexer | None = None
        self._overall = _GroupStatistics(settings)
        self._groups: dict[str, _GroupStatistics] = {}

    @property
    def is_available(self) -> bool:
        """True if the log exists, which it does in a run with a cell."""
        return self._path.exists()

    def read_new_chunks(self, timeout_s: float = inf) -> bool:
        """Read to the end of the log, or for about `timeout_s`; return True if anything changed."""
        deadline, before = time.monotonic() + timeout_s, (self._offset, self._is_at_end)
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while time.monotonic() < deadline:
                line = file.readline()
                self._is_at_end = not line.endswith(b"\n")
                if self._is_at_end:
                    break
                self._offset += len(line)
                try:
                    self._add_record(parse_record(line))
                except msgspec.DecodeError:
                    self._damaged_count += 1
        return before != (self._offset, self._is_at_end)

    def build_plot_data(
        self,
        verdict_counts: list[int],
        frames_per_s: float | None,
        group_counts: dict[str, dict[str, int]],
    ) -> dict[str, Any]:
        """Return what `IndexingMonitor.build_plot_data` does, and the entry "lattices".

        `group_counts` holds the verdict counts of each group.
        """
        plot_data = self._overall.crystals.build_plot_data(verdict_counts, frames_per_s)
        is_live, groups = frames_per_s is not None, {}
        for label, group in self._groups.items():
            counts = [
                group_counts.get(label, {}).get(verdict, 0) for verdict in CLASSIFIED_VERDICTS
            ]
            group_rate = frames_per_s and frames_per_s * sum(counts) / max(sum(verdict_counts), 1)
            crystal_data = group.crystals.build_plot_data(counts, group_rate)
            groups[label] = group.build_plot_data(crystal_data, is_live)
        return plot_data | {
            "stream": "hitfinder's own lattices",
            "caught_up": self._is_at_end,
            "damaged": self._damaged_count,
            "lattices": {
                "overall": self._overall.build_plot_data(plot_data, is_live),
                "groups": groups,
            },
        }

    def _add_record(self, record: ContextRecord | SearchRecord) -> None:
        """Adopt the cell and detector of a context `record`, or count a searched frame."""
        if isinstance(record, ContextRecord):
            cell = record.context.cell
            if self._indexer is None and cell.space_group and not self._settings.symmetry:
                self._settings = replace(self._settings, symmetry=cell.space_group)
                self._overall = _GroupStatistics(self._settings)
            self._indexer = Indexer(cell, record.context.detector)
        elif indexer := self._indexer:
            fields = {name: value for name, value in record.fields.items() if value is not None}
            crystals = [self._describe_crystal(indexer, item, fields) for item in record.lattices]
            for group in self._select_groups(fields):
                group.count_frame(record)
                group.crystals.add_frame(record.verdict, crystals)
                for lattice in record.lattices:
                    group.orientations.add_crystal(np.array(lattice.basis), indexer.solver.tables)

    def _select_groups(self, fields: dict[str, int | float | str]) -> list[_GroupStatistics]:
        """Return the overall statistics, and those of the group that `fields` name, if any."""
        label = format_group_label(fields.get(self._settings.group_by, ""))
        if label and label not in self._groups and len(self._groups) < MAX_GROUPS:
            self._groups[label] = _GroupStatistics(self._settings)
        return [self._overall, self._groups[label]] if label in self._groups else [self._overall]

    def _describe_crystal(
        self, indexer: Indexer, lattice: Lattice, fields: dict[str, int | float | str]
    ) -> tuple[Crystal, np.ndarray]:
        """Return `lattice` as a stream's crystal, and the indices that it predicts."""
        cell, reflections = indexer.cell, indexer.predict_reflections(lattice, fields)
        symmetry = cell.lattice_type, cell.centering, cell.unique_axis
        crystal = Crystal(lattice.cell_parameters, *symmetry, lattice.resolution_a, b"")
        return crystal, np.column_stack([reflections[name] for name in "hkl"])


def merge_indexing_data(
    stream_data: dict[str, Any] | None, lattice_data: dict[str, Any] | None
) -> dict[str, Any] | None:
    """Return the plot data of a CrystFEL stream with "lattices" added, or else `lattice_data`."""
    if stream_data and lattice_data:
        return stream_data | {"lattices": lattice_data["lattices"]}
    return stream_data or lattice_data
