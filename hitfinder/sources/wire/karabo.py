"""European XFEL's Karabo bridge: a message is a train, which is split into its pulses."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from math import nan, prod
from typing import TypeGuard

import numpy as np

from hitfinder.config.detector import InputSettings
from hitfinder.detector.setup import (
    CELL_FIELD,
    GAIN_CHANNEL,
    MASK_CHANNEL,
    MISSING_MODULES_FIELD,
    Metadata,
    get_fill_value,
)
from hitfinder.detector.slab import format_shape
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame, Image
from hitfinder.sources.axes import check_axes, copy_module_frames, to_canonical_axes
from hitfinder.sources.euxfel import (
    DATA_KEYS,
    MatchedPulses,
    convert_mask_bits,
    find_pulse_indices,
    get_auxiliary_key,
    get_pulse_id_key,
    group_detector_sources,
    match_field_pulses,
    match_pulses,
    split_field,
)
from hitfinder.sources.events import Event, Train
from hitfinder.sources.limits import MAX_CHANNELS, MAX_FRAMES, MAX_MESSAGE_BYTES, parse_shape
from hitfinder.sources.wire.assembler import FragmentHeader, MessageAssembler, ModuleAssembler
from hitfinder.sources.wire.base import OutgoingMessage, StreamProtocol
from hitfinder.sources.wire.karabo_message import Source, read_sources, read_train_header
from hitfinder.sources.wire.karabo_sender import AXES_KEY, encode_trains
from hitfinder.sources.wire.module_tracker import ModuleTracker
from hitfinder.sources.wire.values import Fields, sanitize_text, to_field_value, to_finite_float

__all__ = ["Karabo"]

_MAX_DETECTORS = 64  # whose modules are tracked


@dataclass(frozen=True, slots=True, eq=False)
class _SourcePixels:
    """The pixel arrays of one source in one train."""

    source: Source
    key: str
    axes: tuple[str, ...]
    has_declared_axes: bool
    channels: dict[str, np.ndarray]  # each (frame, module, ss, fs)

    @property
    def data(self) -> np.ndarray:
        return self.channels["data"]

    def get_ids(self, kind: str) -> np.ndarray | None:
        """Return each frame's "pulse" or "cell" id, as `kind` selects, or None if there are none.

        Raises CorruptError if the pulse ids are not one integer for each frame.
        """
        values = self.source.values.get(get_auxiliary_key(self.key, kind))
        if not self.has_declared_axes or not isinstance(values, np.ndarray) or not values.size:
            return None
        if values.dtype.kind not in "iu" or values.size != len(self.data):
            if kind == "pulse":
                raise CorruptError(
                    f"a train has {values.size} pulse ids but {len(self.data)} frames; "
                    "check input.axes"
                )
            return None
        return values.reshape(-1)


class Karabo(StreamProtocol):
    """Decodes trains of bridge protocols 2.2 and 1.0, and stacks their modules along rows."""

    name = "karabo"
    socket_types = ("req", "sub", "pull")

    def __init__(self, settings: InputSettings) -> None:
        super().__init__(settings)
        self._module_trackers: dict[str, ModuleTracker] = {}

    def create_assembler(self, sender_count: int) -> MessageAssembler | None:
        """Return an assembler that joins messages by train id, or None for a single URL."""
        if sender_count < 2:
            return None
        return ModuleAssembler(
            lambda parts: FragmentHeader(*read_train_header(parts), sender_count)
        )

    def _decode(self, parts: list[memoryview]) -> list[Event]:
        """Return the events of each selected detector in the train `parts`.

        Raises CorruptError if the train has images, but none that the settings select.
        """
        sources = read_sources(parts)
        pixels_by_source = {
            name: pixels
            for name, source in sources.items()
            if (pixels := self._extract_pixels(source))
        }
        events: list[Event] = []
        for series, names in group_detector_sources(
            pixels_by_source, self.settings.sources
        ).items():
            events += self._decode_train(series, names, pixels_by_source, sources)
        if not events and pixels_by_source:
            raise CorruptError(
                f"the train has {', '.join(pixels_by_source)[:200]}; correct input.sources"
            )
        if not events and not self._announced_metadata and (keys := _format_image_keys(sources)):
            raise CorruptError(f"the train's images are under {keys}; name one with --dataset")
        return events

    def _extract_pixels(self, source: Source) -> _SourcePixels | None:
        """Return the pixel arrays of `source` in canonical axis order, or None if it has none.

        Raises CorruptError beyond MAX_CHANNELS planes.
        """
        values = source.values
        keys = [self.settings.dataset] if self.settings.dataset else DATA_KEYS
        key = next((key for key in keys if isinstance(values.get(key), np.ndarray)), None)
        if key is None:
            return None
        data = values[key]
        axes = self.settings.axes or _parse_sent_axes(values.get(AXES_KEY))
        has_declared_axes = axes is not None and len(axes) == data.ndim
        if not data.size:
            return _SourcePixels(source, key, (), True, {"data": data.reshape(0, 0, 0, 0)})
        if not axes or not has_declared_axes:  # store all pixels, sliced along the first axis
            slices = data.reshape(len(data) if data.ndim > 2 else 1, 1, -1, (1, *data.shape)[-1])
            return _SourcePixels(source, key, (), False, {"data": slices})
        planes = to_canonical_axes(data, axes)
        if planes.shape[1] > MAX_CHANNELS:
            raise CorruptError(f"an image has over {MAX_CHANNELS} planes; check input.axes")
        channels = {
            f"plane_{index}" if index else "data": planes[:, index]
            for index in range(planes.shape[1])
        }
        for name in (GAIN_CHANNEL, MASK_CHANNEL):
            auxiliary = values.get(get_auxiliary_key(key, name))
            if isinstance(auxiliary, np.ndarray) and auxiliary.shape == data.shape:
                if name == MASK_CHANNEL:
                    auxiliary = convert_mask_bits(auxiliary)
                channels[name] = to_canonical_axes(auxiliary, axes)[:, 0]
        return _SourcePixels(source, key, tuple(axes), True, channels)

    def _decode_train(
        self,
        series: str,
        source_names: Sequence[str],
        pixels_by_source: dict[str, _SourcePixels],
        sources: dict[str, Source],
    ) -> Iterator[Event]:
        """Yield the events of detector `series` for one train: any SeriesStart, Train, then frames.

        `source_names` is in module order, with "" for an absent source. `sources` holds every
        source of the train, for the user's fields. A train without frames gives only its Train.
        Raises CorruptError if it has no id.
        """
        source_pixels = [pixels_by_source.get(name) for name in source_names]
        first_pixels = next(pixels for pixels in source_pixels if pixels)
        train_id = first_pixels.source.train_id
        if train_id is None:
            raise CorruptError("a train has no id")
        source_pixels = [
            pixels if pixels and pixels.data.size else None for pixels in source_pixels
        ]
        reference = next((pixels for pixels in source_pixels if pixels), None)
        if reference is None:
            yield Train(series, train_id)
            return
        matched = match_pulses(
            [_get_train_and_pulse_ids(pixels, train_id) for pixels in source_pixels]
        )
        stacks = _assemble_modules(source_pixels, reference, matched.rows)
        module_count = stacks["data"].shape[1]
        metadata = Metadata(
            series,
            modules=(module_count,) if module_count > 1 else (),
            raw=False if "/CORR/" in str(reference.source.metadata.get("source")) else None,
            frame_masks=MASK_CHANNEL in stacks,
            unjudgeable=_check_gain_stages(reference)
            if reference.has_declared_axes
            else _format_undeclared_axes_reason(reference),
        )
        yield from self._announce_series(series, metadata)
        yield Train(series, train_id)
        columns = {
            name: _read_field(path, source_pixels, matched, sources)
            for name, path in self.settings.fields.items()
        }
        # Modules are identified by source name: indices shift if a detector's size is unknown.
        modules_by_source = [
            [(name, index) for index in _find_present_modules(pixels)] if pixels else []
            for name, pixels in zip(source_names, source_pixels, strict=True)
        ]
        tracker = self._get_module_tracker(series)
        tracker.record_exposure(chain.from_iterable(modules_by_source))
        for frame, rows in enumerate(matched.rows.T):
            source_index = int(np.argmax(rows >= 0))
            fields = _read_frame_fields(
                source_pixels[source_index] or reference, int(rows[source_index])
            )
            fields |= {name: column[frame] for name, column in columns.items()}
            fields["train_id"] = to_field_value(int(matched.train_ids[frame]))
            fields["pulse_id"] = to_field_value(int(matched.pulse_ids[frame]))
            modules = list(chain.from_iterable(compress(modules_by_source, rows >= 0)))
            fields[MISSING_MODULES_FIELD] = module_count - len(modules)
            defect = tracker.get_defect(modules)
            images = {
                name: Image.from_array(stack[frame].reshape(-1, stack.shape[-1]))
                for name, stack in stacks.items()
            }
            yield Frame(series, matched.format_event_id(frame), images, fields, defect)

    def _get_module_tracker(self, series: str) -> ModuleTracker:
        """Return the tracker of detector `series`. The least recently used one may be evicted."""
        tracker = self._module_trackers.pop(series, None) or ModuleTracker()
        if len(self._module_trackers) >= _MAX_DETECTORS:
            del self._module_trackers[next(iter(self._module_trackers))]
        self._module_trackers[series] = tracker
        return tracker

    def encode_events(self, events: Iterable[Event]) -> Iterator[OutgoingMessage]:
        return encode_trains(events, self.settings)


def _read_frame_fields(pixels: _SourcePixels, row: int) -> Fields:
    """Return the cell id and the timestamp of frame `row` of `pixels`; NaN where absent."""
    cell_ids = pixels.get_ids("cell")
    return {
        CELL_FIELD: nan if cell_ids is None else to_field_value(cell_ids.item(row)),
        "timestamp": to_finite_float(pixels.source.metadata.get("timestamp")) or nan,
    }


def _read_field(
    path: str,
    source_pixels: Sequence[_SourcePixels | None],
    matched: MatchedPulses,
    sources: dict[str, Source],
) -> list[int | float | str]:
    """Return the value at `path` for each frame of `matched`, or NaN where it is not known."""
    source_name, key = split_field(path, "")
    has_ids = any(
        pixels.key == DATA_KEYS[1] or pixels.get_ids("pulse") is not None
        for pixels in source_pixels
        if pixels
    )
    if source_name:
        candidates = [sources.get(source_name, Source())]
    else:  # a key of the detector, from the first module that has the frame
        candidates = [pixels.source for pixels in source_pixels if pixels]
    column: dict[int, object] = {}
    for source in candidates:
        value = source.values.get(key, source.values.get(f"{key}.value"))
        if value is None or len(column) == len(matched.train_ids):
            continue
        values = _flatten_values(value)
        field_pulse_ids = source.values.get(get_pulse_id_key(key))
        module = next(
            (
                index
                for index, pixels in enumerate(source_pixels)
                if pixels and pixels.source is source
            ),
            -1,
        )
        module_rows = matched.rows[module]
        for train_id in np.unique(matched.train_ids).tolist():
            if source.train_id not in (None, train_id):
                continue
            frames = np.flatnonzero(matched.train_ids == train_id)
            if module >= 0 and len(values) == np.count_nonzero(module_rows >= 0):
                indices = module_rows[frames]
            elif has_ids and _is_id_array(field_pulse_ids, len(values)):
                indices = match_field_pulses(matched.pulse_ids[frames], field_pulse_ids)
            else:
                indices = find_pulse_indices(matched.pulse_ids[frames], values, has_ids)
            for frame, index in zip(frames.tolist(), indices.tolist(), strict=True):
                if index >= 0:
                    column.setdefault(frame, values.item(index))
    return [to_field_value(column.get(frame)) for frame in range(len(matched.train_ids))]


def _flatten_values(value: object) -> np.ndarray:
    """Return `value` as a 1D array. Only floats are converted, since they may be padded."""
    if isinstance(value, np.ndarray):
        return value.reshape(-1)
    items = value if isinstance(value, list) else [value]
    is_float = all(isinstance(item, float) for item in items)
    return np.fromiter(items, float if is_float else object, len(items))


def _is_id_array(ids: object, size: int) -> TypeGuard[np.ndarray]:
    """Return True if `ids` is an integer array of `size` elements."""
    return isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.size == size


def _check_gain_stages(pixels: _SourcePixels) -> str:
    """Return why the gain stages that came with the raw `pixels` are unusable, or ""."""
    key = get_auxiliary_key(pixels.key, GAIN_CHANNEL)
    is_raw_jungfrau = pixels.key == DATA_KEYS[1] and pixels.data.dtype == np.uint16
    if is_raw_jungfrau and key in pixels.source.values and GAIN_CHANNEL not in pixels.channels:
        return f"{key} does not have the shape of {pixels.key}, so the gain stages are unknown"
    return ""


def _parse_sent_axes(value: object) -> tuple[str, ...] | None:
    """Return the axis names in `value`, as `hitfinder stream` sends them, or None if invalid."""
    if not isinstance(value, list) or not all(isinstance(axis, str) for axis in value):
        return None
    try:
        check_axes(value)
    except InputError:
        return None
    return tuple(value)


def _format_image_keys(sources: dict[str, Source]) -> str:
    """Return the keys in `sources` that hold arrays of two or more axes, joined by commas."""
    values = (item for source in sources.values() for item in source.values.items())
    keys = {str(key) for key, value in values if isinstance(value, np.ndarray) and value.ndim > 1}
    return sanitize_text(", ".join(sorted(keys))) or ""


def _format_undeclared_axes_reason(pixels: _SourcePixels) -> str:
    sizes = format_shape(pixels.source.values[pixels.key].shape)
    return (
        f"the order of the axes of {pixels.key} ({sizes}) is not declared; "
        "name each with --axes, as in module,fs,ss,frame or frame,module,ss,fs"
    )


def _get_train_and_pulse_ids(
    pixels: _SourcePixels | None, train_id: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (train ids, pulse ids) for the frames of `pixels`; both are empty for None.

    The defaults are `train_id` and the frame's index. Raises CorruptError beyond MAX_FRAMES.
    """
    if pixels is None:
        return np.empty(0, np.uint64), np.empty(0, np.uint64)
    frame_count, pulse_ids = len(pixels.data), pixels.get_ids("pulse")
    if frame_count > MAX_FRAMES:
        raise CorruptError(f"a train has over {MAX_FRAMES} frames; check input.axes")
    source_train_id = train_id if pixels.source.train_id is None else pixels.source.train_id
    return np.full(frame_count, source_train_id, np.uint64), np.arange(
        frame_count
    ) if pulse_ids is None else pulse_ids


def _find_absent_modules(pixels: _SourcePixels) -> list[int]:
    """Return the indices of the modules that `modulesPresent` marks as absent in `pixels`."""
    present = pixels.source.values.get("modulesPresent")
    present = present.reshape(-1).tolist() if isinstance(present, np.ndarray) else present
    if (
        not pixels.has_declared_axes
        or not isinstance(present, list)
        or len(present) != pixels.data.shape[1]
    ):
        return []
    return [index for index, flag in enumerate(present) if flag in (False, 0)]


def _find_present_modules(pixels: _SourcePixels) -> set[int]:
    """Return the indices of the modules in `pixels` that `modulesPresent` does not exclude."""
    return set(range(pixels.data.shape[1])).difference(_find_absent_modules(pixels))


def _assemble_modules(
    source_pixels: Sequence[_SourcePixels | None], reference: _SourcePixels, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each channel of `source_pixels` as one (frame, module, ss, fs) array.

    `rows` is `MatchedPulses.rows`, and `reference` gives the channels, shapes and types. Absent
    modules get the fill value. A single source that is already in this layout is not copied. Raises
    CorruptError if the modules differ in layout, or the result is too large.
    """
    _, modules_per_source, *module_shape = reference.data.shape
    sizes = (rows.shape[1], *parse_shape((len(source_pixels) * modules_per_source, *module_shape)))
    stacks = {}
    for name, template in reference.channels.items():
        arrays = [pixels.channels.get(name) if pixels else None for pixels in source_pixels]
        if any(
            array is not None
            and (array.shape[1:], array.dtype) != (template.shape[1:], template.dtype)
            for array in arrays
        ):
            raise CorruptError("the modules of a train differ in shape or type")
        if prod(sizes) * template.itemsize > MAX_MESSAGE_BYTES:
            raise CorruptError(
                f"a train of {format_shape(sizes)} is over {MAX_MESSAGE_BYTES} bytes"
            )
        is_in_order = len(source_pixels) == 1 and np.array_equal(rows[0], np.arange(len(template)))
        if is_in_order and template.flags.c_contiguous and not _find_absent_modules(reference):
            stacks[name] = template
            continue
        stacks[name] = stack = np.empty(sizes, template.dtype)
        fill_value = get_fill_value(template.dtype) if name == "data" else 0
        for source_index, (pixels, array) in enumerate(zip(source_pixels, arrays, strict=True)):
            part = stack[
                :, source_index * modules_per_source : (source_index + 1) * modules_per_source
            ]
            if pixels is None or array is None:
                part[:] = fill_value
                continue
            is_present = rows[source_index] >= 0
            part[~is_present] = fill_value
            targets = np.flatnonzero(is_present)[np.argsort(rows[source_index][is_present])]
            for index in range(modules_per_source):
                copy_module_frames(part[:, index], targets, array[:, index])
            part[:, _find_absent_modules(pixels)] = fill_value
    return stacks
