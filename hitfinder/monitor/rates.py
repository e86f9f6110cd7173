"""Verdict counts by time, by label and by scan position, each in bounded memory.

A row of counts is [hits, maybes, misses]. A verdict code is an index into such a row.
"""

from collections.abc import Sequence
from math import floor, isqrt
from typing import Any

import numpy as np
from msgspec import Struct, field

__all__ = ["LabelCounts", "ScanMap", "Timeline"]

_MAX_BUCKETS = 300
_MAX_SCAN_POINTS = 200_000
_MAX_SCAN_CELLS = 256


class Timeline(Struct):
    """Verdict counts in at most 300 buckets of time or frame index.

    When they are full, the oldest are dropped if `is_sliding`, and otherwise `width` doubles.
    """

    is_sliding: bool = field(default=False, name="sliding")
    width: int = 1  # of a bucket, in seconds or frames
    counts: dict[int, list[int]] = {}  # keyed by bucket start // width

    def add_frames(self, positions: np.ndarray, codes: np.ndarray) -> None:
        """Count frames with the verdict `codes` at `positions`, which are times or indices."""
        buckets = (positions // self.width).astype(np.int64)
        for key, count in zip(*np.unique(3 * buckets + codes, return_counts=True), strict=True):
            self.counts.setdefault(int(key) // 3, [0, 0, 0])[key % 3] += int(count)
        while self.counts and (last := max(self.counts)) - min(self.counts) >= _MAX_BUCKETS:
            if self.is_sliding:
                self.counts = {
                    key: row for key, row in self.counts.items() if last - key < _MAX_BUCKETS
                }
            else:
                self._double_bucket_width()

    def _double_bucket_width(self) -> None:
        """Double `width`, and merge each pair of adjacent buckets."""
        merged: dict[int, list[int]] = {}
        for key, row in self.counts.items():
            merged[key // 2] = [
                a + b for a, b in zip(merged.get(key // 2, [0] * 3), row, strict=True)
            ]
        self.counts, self.width = merged, 2 * self.width

    def build_plot_data(self, end_time: float | None = None) -> dict[str, Any]:
        """Return the first bucket's start, the bucket width and each bucket's counts.

        `end_time` extends a sliding timeline to that time, so that a pause appears as a gap.
        """
        first, last = min(self.counts, default=0), max(self.counts, default=-1)
        if end_time is not None and self.counts:
            last = floor(end_time / self.width)
            first = max(first, last - _MAX_BUCKETS + 1)
        rows = [self.counts.get(key, [0, 0, 0])[:] for key in range(first, last + 1)]
        return {"start": first * self.width, "width": self.width, "counts": rows}


class LabelCounts(Struct):
    """Verdict counts for up to `max_labels` labels.

    Further labels are summed in `overflow`: the oldest if `keep_newest`, otherwise the newest.
    """

    max_labels: int = field(name="most")
    keep_newest: bool = False
    counts: dict[str, list[int]] = {}
    overflow: list[int] = field(default_factory=lambda: [0, 0, 0], name="rest")

    def add_frames(self, labels: Sequence[str], codes: np.ndarray) -> None:
        """Count frames with the verdict `codes` under their `labels`, skipping empty labels."""
        counts = self.counts
        for label, code in zip(labels, codes.tolist(), strict=True):
            if label in counts:
                counts[label][code] += 1
            elif label:
                self.get_counts(label)[code] += 1

    def get_counts(self, label: str) -> list[int]:
        """Return the mutable row that counts `label`: its own, which may be new, or `overflow`.

        With `keep_newest`, a new label may move the oldest one's counts to `overflow`.
        """
        if label not in self.counts and len(self.counts) >= self.max_labels:
            if not self.keep_newest:
                return self.overflow
            oldest = self.counts.pop(next(iter(self.counts)))
            self.overflow = [a + b for a, b in zip(self.overflow, oldest, strict=True)]
        return self.counts.setdefault(label, [0, 0, 0])

    def build_plot_data(self) -> dict[str, Any]:
        """Return rows of [label, hits, maybes, misses], and the overflow counts as "rest"."""
        return {
            "rows": [[label, *row] for label, row in self.counts.items()],
            "rest": self.overflow[:],
        }


class ScanMap(Struct):
    """Hits by scan position, as float64 rows of (x, y, frame count, hit count) in `points`.

    Beyond 200,000 rows, they are merged on a grid.
    """

    points: bytearray = field(default_factory=bytearray)

    def add_frames(self, x: np.ndarray, y: np.ndarray, is_hit: np.ndarray) -> None:
        """Add frames at the positions (`x`, `y`), skipping those whose position is not finite."""
        rows = np.stack([x, y, np.ones(len(x)), is_hit], 1)
        self.points += rows[np.isfinite(x + y)].tobytes()
        if len(self.points) > 32 * _MAX_SCAN_POINTS:
            (xs, ys), frames, hits = self._bin_points()
            row, column = np.nonzero(frames)
            merged = np.stack([xs[column], ys[row], frames[row, column], hits[row, column]], 1)
            self.points = bytearray(merged.tobytes())

    def build_plot_data(self) -> dict[str, Any] | None:
        """Return each axis as (first, last, cell count) and the map, or None without any point.

        The map, "shares", has one byte per cell: 0 if unvisited, else 1 + the percentage of hits.
        """
        if not self.points:
            return None
        (xs, ys), frames, hits = self._bin_points()
        hit_percentages = np.where(frames, 1 + np.ceil(100 * hits / np.maximum(frames, 1)), 0)
        return {
            "x": (float(xs[0]), float(xs[-1]), len(xs)),
            "y": (float(ys[0]), float(ys[-1]), len(ys)),
            "shares": hit_percentages.astype(np.uint8).tobytes(),
        }

    def _bin_points(self) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray, np.ndarray]:
        """Return the cell centres along x and y, and the 2D frame counts and hit counts."""
        x, y, frames, hits = np.frombuffer(bytes(self.points)).reshape(-1, 4).T
        (xs, column), (ys, row) = _bin_axis(x), _bin_axis(y)
        cells, shape = row * len(xs) + column, (len(ys), len(xs))
        frame_counts, hit_counts = (
            np.bincount(cells, weights, len(xs) * len(ys)) for weights in (frames, hits)
        )
        return (xs, ys), frame_counts.reshape(shape), hit_counts.reshape(shape)


def _bin_axis(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cell centres of an axis, and the cell index of each of `values`.

    If the values lie on a regular grid, as on a fixed-target chip, the cells have its pitch.
    """
    distinct = np.unique(values)
    low, span = distinct[0], distinct[-1] - distinct[0]
    if not span:
        return distinct, np.zeros(len(values), np.intp)
    step_count = span / np.diff(distinct).min()
    if step_count >= _MAX_SCAN_CELLS:  # no regular pitch: encoder jitter or a continuous scan
        step_count = min(max(isqrt(len(values)), 8), _MAX_SCAN_CELLS) - 1
    step_count = round(step_count)
    cells = np.rint((values - low) / span * step_count).astype(np.intp)
    return np.linspace(low, low + span, step_count + 1), cells
