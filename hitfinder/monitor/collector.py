"""Collection of plot data in a worker.

The classification thread only records each frame. The reporting thread converts the records into
`PlotUpdate` messages, and spends a fixed small fraction of its time on pixels.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import inf, isfinite, nan, prod

import lz4.block
import numpy as np

from hitfinder.config.run import MonitorSettings
from hitfinder.detector.context import Context
from hitfinder.frame import PEAK_DTYPE, Frame, Image, Judgement, Verdict
from hitfinder.indexing import Lattice
from hitfinder.monitor.display_geometry import DisplayGeometry, Grid
from hitfinder.monitor.display_image import DisplayImage
from hitfinder.monitor.logs import log
from hitfinder.monitor.plot_update import (
    CLASSIFIED_VERDICTS,
    FRAME_RECORD_DTYPE,
    GALLERY_CATEGORY_SIZE,
    MAX_LABEL_LENGTH,
    SPOT_DTYPE,
    Caption,
    GalleryCategory,
    GalleryItem,
    MeanImageSample,
    PlotUpdate,
    Preview,
    format_group_label,
)
from hitfinder.monitor.pooling import pool_image

__all__ = ["PlotDataCollector"]

_UPDATE_INTERVAL_S = 0.25
_GALLERY_INTERVAL_S = 30
_SAMPLING_TIME_FRACTION = 0.008  # of wall time, spent on the mean images
_SAMPLING_CREDIT_S = 0.008  # initial budget per mean image, so that short runs have samples
_SAMPLE_COST_S = 1.5e-3  # estimated time to send and accumulate one sample
_PIXEL_COST_S = 1.2e-9  # estimated time to pool one pixel
_PREVIEW_BYTES_PER_S = 4e6  # limit for previews of hits, summed over all workers
_PREVIEW_INTERVAL_RANGE_S = (0.5, 3.0)  # between previews of hits; doubled for other verdicts
_MAX_PREDICTIONS = 1500  # drawn for each lattice, from the lowest resolution up
_VERDICT_CODES = {verdict: code for code, verdict in enumerate(CLASSIFIED_VERDICTS)}

SpotPredictor = Callable[[Lattice], np.ndarray]


@dataclass(slots=True, eq=False)
class _ClassifiedFrame:
    index: int
    receive_time: float
    series: str
    event: str
    image: Image
    judgement: Judgement
    context: Context
    predict_spots: SpotPredictor | None = None

    def build_caption(self, geometry: DisplayGeometry) -> Caption:
        """Return the frame's caption, with its peaks converted to positions in `geometry`."""
        judgement, peaks = self.judgement, self.judgement.peaks
        ss, fs = peaks["ss"], peaks["fs"]
        x, y = geometry.compute_positions(ss, fs, geometry.find_panels(ss, fs)).round(2).T.tolist()
        return Caption(
            self.index,
            self.series[-MAX_LABEL_LENGTH:],
            self.event[-MAX_LABEL_LENGTH:],
            judgement.verdict,
            float(judgement.score),
            float(judgement.resolution_a),
            self.receive_time,
            list(zip(x, y, peaks["saturated"].tolist(), strict=True)),
            self._list_predictions(geometry),
        )

    def _list_predictions(self, geometry: DisplayGeometry) -> list[tuple[float, float, int]]:
        """Return the position in `geometry` and the lattice's index of each predicted spot."""
        predictions = []
        for index, lattice in enumerate(self.judgement.lattices if self.predict_spots else ()):
            assert self.predict_spots
            reflections = self.predict_spots(lattice)
            reflections = reflections[np.argsort(-reflections["resolution_a"])[:_MAX_PREDICTIONS]]
            ss, fs = reflections["ss"], reflections["fs"]
            positions = geometry.compute_positions(ss, fs, geometry.find_panels(ss, fs))
            predictions += [(x, y, index) for x, y in positions.astype(float).round(2).tolist()]
        return predictions


@dataclass(slots=True)
class _GalleryCandidate:
    rank: float
    frame: _ClassifiedFrame | None  # None once it has been included in an update


@dataclass(slots=True)
class _PendingUpdate:
    """The frames of one context that were recorded since the last update."""

    frame_records: list[tuple[float, ...]] = field(default_factory=list)
    series: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    peaks: list[np.ndarray] = field(default_factory=list)
    samples: list[_ClassifiedFrame] = field(default_factory=list)
    previews: list[_ClassifiedFrame] = field(default_factory=list)
    gallery_items: list[tuple[GalleryCategory, float, _ClassifiedFrame]] = field(
        default_factory=list
    )


class _ContextTables:
    """The mask and display grid of one context, which are computed once."""

    def __init__(self, context: Context) -> None:
        self.mask = context.build_mask()
        self.grid = Grid(DisplayGeometry.from_context(context, int(np.count_nonzero(self.mask))))

    @cached_property
    def packed_mask(self) -> bytes:
        """The mask with one bit per pixel, compressed as an LZ4 block."""
        return lz4.block.compress(np.packbits(self.mask).data)


class PlotDataCollector:
    """Records a worker's classified frames, and batches them into `PlotUpdate` messages.

    Any thread may call `record_frame` and `flush`. Only one at a time may call `take_updates`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending_updates: defaultdict[Context, _PendingUpdate] = defaultdict(_PendingUpdate)
        self._gallery_candidates: dict[GalleryCategory, list[_GalleryCandidate]] = {
            category: [] for category in GalleryCategory
        }
        self._get_tables = lru_cache(2)(_ContextTables)
        now = time.monotonic()
        self._next_update_time, self._next_gallery_time = now, now + _GALLERY_INTERVAL_S
        self._next_preview_times = dict.fromkeys(CLASSIFIED_VERDICTS, now)
        self._next_sample_times = dict.fromkeys((Verdict.HIT, Verdict.MISS), -inf)
        self._has_failed = False
        self.apply_settings(MonitorSettings(), worker_count=1, is_live=False)

    def apply_settings(
        self, settings: MonitorSettings, *, worker_count: int, is_live: bool
    ) -> None:
        """Apply `settings`. The preview rate is divided among `worker_count` workers.

        With `is_live`, gallery candidates copy their pixels out of the received message.
        """
        self._is_served = settings.http is not None
        self._group_by = settings.group_by
        self._worker_count, self._is_live = worker_count, is_live

    def record_frame(
        self,
        index: int,
        receive_time: float,
        frame: Frame,
        judgement: Judgement,
        context: Context,
        predict_spots: SpotPredictor | None = None,
    ) -> None:
        """Record `frame` for the next update, unless `judgement` is unclassified or corrupt.

        `index` is the frame's index in the run, and `receive_time` is Unix time. The frame's first
        channel holds the classified pixels. It is referenced, not copied, and must not change.
        `predict_spots` returns a lattice's reflections; it is called only for displayed frames.
        """
        verdict = judgement.verdict
        if verdict not in _VERDICT_CODES:
            return
        classified_frame = _ClassifiedFrame(
            index,
            receive_time,
            frame.series,
            frame.event,
            frame.image,
            judgement,
            context,
            predict_spots,
        )
        fields, now = frame.fields, time.monotonic()
        record = (
            index,
            receive_time,
            _VERDICT_CODES[verdict],
            judgement.spots,
            judgement.resolution_a,
        )
        with self._lock:
            pending = self._pending_updates[context]
            pending.frame_records.append(record + _get_pulse_and_position(fields))
            pending.series.append(frame.series[-MAX_LABEL_LENGTH:])
            pending.groups.append(format_group_label(fields.get(self._group_by, "")))
            if verdict == Verdict.MISS:
                self._add_gallery_candidate(
                    GalleryCategory.NEAREST, judgement.score, classified_frame
                )
            else:
                pending.peaks.append(judgement.peaks)
                self._add_gallery_candidate(
                    GalleryCategory.WEAKEST, -judgement.score, classified_frame
                )
                if verdict == Verdict.HIT:
                    self._add_gallery_candidate(
                        GalleryCategory.BEST, judgement.spots, classified_frame
                    )
            if now >= self._next_sample_times.get(verdict, inf):
                pending.samples.append(classified_frame)
                time_fraction = _SAMPLING_TIME_FRACTION / len(self._next_sample_times)
                earliest_time = now - _SAMPLING_CREDIT_S / time_fraction
                due_time = max(self._next_sample_times[verdict], earliest_time)
                self._next_sample_times[verdict] = (
                    due_time
                    + (_SAMPLE_COST_S + _PIXEL_COST_S * prod(classified_frame.image.shape))
                    / time_fraction
                )
            if self._is_served and now >= self._next_preview_times[verdict]:
                pending.previews.append(classified_frame)
                min_interval_s, max_interval_s = _PREVIEW_INTERVAL_RANGE_S
                interval_s = min(
                    max(len(classified_frame.image.data) / _PREVIEW_BYTES_PER_S, min_interval_s),
                    max_interval_s,
                )
                interval_s *= self._worker_count * (1 if verdict == Verdict.HIT else 2)
                self._next_preview_times[verdict] = now + interval_s

    def flush(self) -> None:
        """Make the next `take_updates` call return all pending data, the gallery's included."""
        with self._lock:
            self._next_update_time = self._next_gallery_time = -inf

    def take_updates(self) -> list[PlotUpdate]:
        """Return one update per context with pending data, and clear that data.

        Calls within 0.25 s of the previous update return an empty list. So does a call in which
        building the updates fails; the first failure is logged.
        """
        now = time.monotonic()
        with self._lock:
            if now < self._next_update_time:
                return []
            self._next_update_time = now + _UPDATE_INTERVAL_S
            unsent = [
                (category, candidate)
                for category, candidates in self._gallery_candidates.items()
                for candidate in candidates
                if candidate.frame
            ]
            if now >= self._next_gallery_time:
                self._next_gallery_time = now + _GALLERY_INTERVAL_S
                for category, candidate in unsent:
                    frame, candidate.frame = candidate.frame, None
                    assert frame
                    self._pending_updates[frame.context].gallery_items.append(
                        (category, candidate.rank, frame)
                    )
            pending_updates, self._pending_updates = (
                self._pending_updates,
                defaultdict(_PendingUpdate),
            )
        for _, candidate in unsent if self._is_live else ():
            if (
                frame := candidate.frame
            ):  # copy: a view could keep a whole train's message in memory
                frame.image = replace(frame.image, data=bytes(frame.image.data))
        try:
            return [
                _build_update(pending, self._get_tables(context))
                for context, pending in pending_updates.items()
            ]
        except Exception as error:  # noqa: BLE001  # a plot failure must not stop the worker
            if not self._has_failed:
                log.warning("some frames are omitted from the plots: %r", error)
            self._has_failed = True
            return []

    def _add_gallery_candidate(
        self, category: GalleryCategory, rank: float, frame: _ClassifiedFrame
    ) -> None:
        """Add `frame` to `category` if `rank` is among that category's highest so far."""
        candidates = self._gallery_candidates[category]
        if isfinite(rank) and (
            len(candidates) < GALLERY_CATEGORY_SIZE or rank > candidates[-1].rank
        ):
            candidates.append(_GalleryCandidate(float(rank), frame))
            candidates.sort(key=lambda candidate: -candidate.rank)
            del candidates[GALLERY_CATEGORY_SIZE:]


def _build_update(pending: _PendingUpdate, tables: _ContextTables) -> PlotUpdate:
    return PlotUpdate(
        tables.grid.geometry,
        np.array(pending.frame_records, FRAME_RECORD_DTYPE),
        pending.series,
        pending.groups,
        _build_spots(pending.peaks, tables.grid),
        [_build_sample(frame, tables) for frame in pending.samples],
        [_build_preview(frame, tables) for frame in pending.previews],
        [_build_gallery_item(*item, tables) for item in pending.gallery_items],
    )


def _get_pulse_and_position(fields: Mapping[str, int | float | str]) -> tuple[float, float, float]:
    """Return the pulse number, scan x and scan y from `fields`, with NaN for any absent one."""
    if not fields:
        return nan, nan, nan
    # `pulse_id` is a position within a train only at facilities that also send `train_id`.
    pulse = fields.get("pulse", fields.get("pulse_id") if "train_id" in fields else None)
    return _to_float(pulse), _to_float(fields.get("scan_x")), _to_float(fields.get("scan_y"))


def _to_float(value: int | float | str | None) -> float:
    """Return `value` as a float, or NaN if it is None, a string or larger than 1e30."""
    return nan if value is None or isinstance(value, str) or abs(value) > 1e30 else float(value)


def _build_spots(peak_lists: list[np.ndarray], grid: Grid) -> np.ndarray:
    """Return the peaks of all `peak_lists` as one `SPOT_DTYPE` array, located on `grid`."""
    # Joining bytes avoids np.concatenate's slow comparison of structured dtypes.
    peaks = np.frombuffer(b"".join(peaks.tobytes() for peaks in peak_lists), PEAK_DTYPE)
    spots = np.empty(len(peaks), SPOT_DTYPE)
    if len(peaks):
        ss, fs = peaks["ss"], peaks["fs"]
        panels = grid.geometry.find_panels(ss, fs)
        spots["cell"] = grid.find_cells(ss, fs, panels)
        spots["radius_px"] = np.hypot(*grid.geometry.compute_positions(ss, fs, panels).T)
        spots["maximum"], spots["saturated"] = peaks["maximum"], peaks["saturated"]
    return spots


def _build_sample(frame: _ClassifiedFrame, tables: _ContextTables) -> MeanImageSample:
    """Return `frame` pooled to the display grid, as one sample of its verdict's mean image."""
    return MeanImageSample(
        frame.judgement.verdict, pool_image(frame.image, tables.mask, tables.grid).means
    )


def _build_preview(frame: _ClassifiedFrame, tables: _ContextTables) -> Preview:
    """Return `frame` with its caption and mask, without decoding its pixels."""
    image, caption = frame.image, frame.build_caption(tables.grid.geometry)
    return Preview(caption, image.dtype.str, image.encoding, bytes(image.data), tables.packed_mask)


def _build_gallery_item(
    category: GalleryCategory, rank: float, frame: _ClassifiedFrame, tables: _ContextTables
) -> GalleryItem:
    """Return `frame` rendered for the `category` of the report's gallery."""
    pooled, geometry = pool_image(frame.image, tables.mask, tables.grid), tables.grid.geometry
    image = DisplayImage.from_frame(
        pooled.maxima, tables.grid, pooled.masked, geometry.response.gain
    )
    return GalleryItem(category, rank, frame.build_caption(geometry), image)
