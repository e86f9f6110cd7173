"""The plots of an output directory, accumulated from every worker's updates."""

import threading
import time
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any

import lz4.frame
import msgspec
import numpy as np
from msgspec import Struct, field

from hitfinder.config.run import MonitorSettings
from hitfinder.monitor.accumulators import ImageAccumulator
from hitfinder.monitor.logs import log
from hitfinder.monitor.plot_update import (
    CLASSIFIED_VERDICTS,
    GALLERY_CATEGORY_SIZE,
    MAX_GROUPS,
    GalleryCategory,
    GalleryItem,
    PlotUpdate,
    format_group_label,
)
from hitfinder.monitor.previews import PreviewCache
from hitfinder.monitor.rates import LabelCounts, ScanMap, Timeline
from hitfinder.serialization import deserialize, serialize

__all__ = ["IMAGE_NAMES", "RunPlots"]

IMAGE_NAMES = ("powder", "hit", "miss")
_FORMAT = 1
_MAX_DETECTOR_POSITIONS = 3  # for which an ImageAccumulator is kept
_SPOT_EDGES = np.unique(np.rint(np.geomspace(1, 2049, 56) - 1))
_RESOLUTION_EDGES_A = np.geomspace(0.5, 50, 121)


class _PlotState(Struct):
    """The plot data that is saved in the output directory. The encoded field names are fixed."""

    is_live: bool = field(name="live")  # if False, the timeline is by frame index, not by time
    format: int = _FORMAT
    counts: list[int] = field(default_factory=lambda: [0, 0, 0])
    timeline: Timeline = field(default_factory=Timeline)
    recent: Timeline = field(default_factory=lambda: Timeline(is_sliding=True))
    series: LabelCounts = field(default_factory=lambda: LabelCounts(50, keep_newest=True))
    groups: LabelCounts = field(default_factory=lambda: LabelCounts(MAX_GROUPS))
    pulses: LabelCounts = field(default_factory=lambda: LabelCounts(2700))  # the longest train
    scan: ScanMap = field(default_factory=ScanMap)
    spots: np.ndarray = field(default_factory=lambda: _create_histogram(_SPOT_EDGES))
    resolution: np.ndarray = field(default_factory=lambda: _create_histogram(_RESOLUTION_EDGES_A))
    accumulators: list[ImageAccumulator] = field(default_factory=list, name="sums")  # latest last
    gallery: list[GalleryItem] = []
    group_by: str = ""  # the field that `groups` counts; 0.1.0 did not record it
    ungrouped: list[int] = field(default_factory=lambda: [0, 0, 0])  # frames without a value for it


def _create_histogram(edges: np.ndarray) -> np.ndarray:
    """Return zero counts with one row per verdict and one column per bin of `edges`."""
    return np.zeros((3, len(edges) - 1), np.int64)


def _add_to_histogram(
    counts: np.ndarray, edges: np.ndarray, codes: np.ndarray, values: np.ndarray
) -> Any:
    """Return `counts` plus the finite `values`, binned by `edges` in the rows `codes`."""
    is_finite = np.isfinite(values)
    bins = np.searchsorted(edges[1:-1], values[is_finite], "right")
    new_counts = np.bincount(codes[is_finite] * counts.shape[1] + bins, minlength=counts.size)
    return counts + new_counts.reshape(counts.shape)


class RunPlots:
    """The plot data of a run. One thread may apply updates while any others read.

    `serialized` is the result of `serialize_state` in an earlier run, from which to continue.
    `is_live` selects a timeline by time or by frame index; None keeps the saved choice.
    """

    def __init__(self, serialized: bytes | None = None, *, is_live: bool | None = None) -> None:
        self.previews = PreviewCache()
        self.change_count = 0
        self._lock = threading.Lock()
        saved_state = _deserialize_state(serialized) if serialized else None
        self._state = state = saved_state or _PlotState(bool(is_live))
        if is_live is not None and is_live != state.is_live:
            state.is_live, state.timeline = is_live, Timeline()

    def apply_updates(self, updates: Sequence[PlotUpdate]) -> None:
        """Add the workers' `updates` to the counts, images, gallery and previews."""
        for update in updates:
            with self._lock:
                self._count_frames(update)
                self._select_accumulator(update).apply_update(update)
                self._update_gallery(update.gallery_items)
                self.change_count += 1
            for preview in update.previews:
                self.previews.add_preview(preview, update.geometry)

    def recount_groups(
        self, group_by: str, frames: Iterable[tuple[str, int | float | str]]
    ) -> None:
        """Recount the groups by the field `group_by`. `frames` pairs verdicts with its values."""
        codes = {str(verdict): code for code, verdict in enumerate(CLASSIFIED_VERDICTS)}
        groups, ungrouped = LabelCounts(MAX_GROUPS), [0, 0, 0]
        for verdict, value in frames:
            if verdict in codes:
                label = format_group_label(value)
                (groups.get_counts(label) if label else ungrouped)[codes[verdict]] += 1
        with self._lock:
            state = self._state
            state.group_by, state.groups, state.ungrouped = group_by, groups, ungrouped
            self.change_count += 1

    def serialize_state(self) -> bytes:
        """Return all plot data but the previews, as LZ4-compressed MessagePack."""
        with self._lock:
            uncompressed = serialize(self._state)
        return lz4.frame.compress(uncompressed, content_checksum=True)

    @property
    def verdict_counts(self) -> list[int]:
        """The numbers of plotted hits, maybes and misses."""
        return self._state.counts

    @property
    def group_by(self) -> str:
        return self._state.group_by

    @property
    def groups(self) -> dict[str, dict[str, int]]:
        """The verdict counts of each group. Every classified frame is in exactly one."""
        with self._lock:
            rows = self._get_group_counts().items()
            return {
                name: dict(zip(map(str, CLASSIFIED_VERDICTS), row, strict=True))
                for name, row in rows
            }

    @property
    def gallery(self) -> list[GalleryItem]:
        return self._state.gallery

    @property
    def masked_pixels(self) -> int | None:
        """The number of masked pixels in the latest frames, or None before the first."""
        with self._lock:
            return (
                self._state.accumulators[-1].geometry.masked_count
                if self._state.accumulators
                else None
            )

    def get_frame_rate(self) -> float | None:
        """Return the median frames per second of the stream's last five active minutes.

        The result is None for a replay, and before the first frame.
        """
        with self._lock:
            frames_by_second = [sum(row) for row in self._state.recent.counts.values()]
            return (
                float(np.median(frames_by_second))
                if frames_by_second and self._state.is_live
                else None
            )

    def build_image(self, name: str, *, latest: bool) -> dict[str, Any] | None:
        """Return the image `name`, one of `IMAGE_NAMES`, or None if it has no data.

        It is for the latest detector position if `latest`, else for the one with the most frames.
        """
        accumulator = self._get_accumulator(latest)
        return accumulator.build_image(name) if accumulator else None

    def build_recent_timeline(self) -> dict[str, Any]:
        """Return the verdict counts of each second of the last five minutes."""
        with self._lock:
            return self._state.recent.build_plot_data(end_time=time.time())

    def build_plot_data(self, *, latest: bool) -> dict[str, Any]:
        """Return the data that page/plots.js draws. `latest` is as for `build_image`."""
        with self._lock:
            state = self._state
            scan = ScanMap(state.scan.points[:])
            plot_data = {
                "live": state.is_live,
                "counts": state.counts,
                "timeline": state.timeline.build_plot_data(),
                "series": state.series.build_plot_data(),
                "groups": {
                    "field": state.group_by,
                    "rows": [[label, *row] for label, row in self._get_group_counts().items()],
                    "rest": [0, 0, 0],
                },
                "pulses": state.pulses.build_plot_data(),
                "spots": {"edges": _SPOT_EDGES.tolist(), "counts": state.spots.tolist()},
                "resolution": {
                    "edges": _RESOLUTION_EDGES_A.tolist(),
                    "counts": state.resolution.tolist(),
                },
            }
        accumulator = self._get_accumulator(latest)
        return plot_data | {
            "scan": scan.build_plot_data(),
            "sums": accumulator.build_plot_data() if accumulator else None,
        }

    def _get_group_counts(self) -> dict[str, list[int]]:
        """Return the groups, with "other" for those beyond the limit and "none" for no value."""
        state = self._state
        counts = dict(state.groups.counts)
        if counts or state.group_by not in ("", MonitorSettings().group_by):
            for label, row in (("other", state.groups.overflow), ("none", state.ungrouped)):
                if any(row):
                    counts[f"({label})" if label in counts else label] = row
        return counts

    def _get_accumulator(self, latest: bool) -> ImageAccumulator | None:
        """Return a shallow copy of the `latest` accumulator, or of the one with the most frames."""
        with self._lock:
            if not (accumulators := self._state.accumulators):
                return None
            return copy(
                accumulators[-1]
                if latest
                else max(accumulators, key=lambda accumulator: accumulator.frame_count)
            )

    def _count_frames(self, update: PlotUpdate) -> None:
        """Add the frame records of `update` to the counts, timelines and histograms."""
        state, records = self._state, update.frame_records
        codes = records["verdict"].astype(np.intp)
        state.counts = (state.counts + np.bincount(codes, minlength=3)).tolist()
        state.timeline.add_frames(records["received" if state.is_live else "index"], codes)
        state.recent.add_frames(records["received"], codes)
        state.series.add_frames(update.series, codes)
        state.groups.add_frames(update.groups, codes)
        ungrouped_codes = codes[np.array([not label for label in update.groups], bool)]
        state.ungrouped = (state.ungrouped + np.bincount(ungrouped_codes, minlength=3)).tolist()
        has_pulse = np.isfinite(records["pulse"])
        state.pulses.add_frames(
            [f"{pulse:.0f}" for pulse in records["pulse"][has_pulse]], codes[has_pulse]
        )
        state.scan.add_frames(records["scan_x"], records["scan_y"], codes == 0)
        state.spots = _add_to_histogram(state.spots, _SPOT_EDGES, codes, records["spots"])
        resolutions = records["resolution_a"]
        state.resolution = _add_to_histogram(
            state.resolution, _RESOLUTION_EDGES_A, codes, resolutions
        )

    def _select_accumulator(self, update: PlotUpdate) -> ImageAccumulator:
        """Return the accumulator for the geometry of `update`, creating one if none matches.

        It becomes the latest if it is new or `update` has frames. The oldest may be evicted.
        """
        accumulators = self._state.accumulators
        match_index = next(
            (
                index
                for index, accumulator in enumerate(accumulators)
                if accumulator.matches_geometry(update.geometry)
            ),
            None,
        )
        accumulator = (
            ImageAccumulator.from_geometry(update.geometry)
            if match_index is None
            else accumulators.pop(match_index)
        )
        if match_index is None or len(update.frame_records):
            accumulators.append(accumulator)
        else:  # an update with only gallery items must not make an old position the latest
            accumulators.insert(match_index, accumulator)
        del accumulators[:-_MAX_DETECTOR_POSITIONS]
        return accumulator

    def _update_gallery(self, items: list[GalleryItem]) -> None:
        """Add `items` to the gallery, and keep the highest ranks of each category."""
        if items:
            ranked = sorted(self._state.gallery + items, key=lambda item: -item.rank)
            categories = (
                [item for item in ranked if item.category == category][:GALLERY_CATEGORY_SIZE]
                for category in GalleryCategory
            )
            self._state.gallery = [item for category in categories for item in category]


def _deserialize_state(serialized: bytes) -> _PlotState | None:
    """Return the state in `serialized`, or log a warning and return None if it is invalid."""
    try:
        state = deserialize(lz4.frame.decompress(serialized), _PlotState)
        if state.format == _FORMAT:
            if not state.group_by:
                grouped = np.sum([state.groups.overflow, *state.groups.counts.values()], axis=0)
                state.ungrouped = (state.counts - grouped).tolist()
            return state
    except (RuntimeError, msgspec.DecodeError):
        pass
    log.warning("the saved plots are corrupt or from another version; starting with empty plots")
    return None
