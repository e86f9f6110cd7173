"""Encodes frames as the trains that a Karabo bridge sends."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from math import prod

import numpy as np

from hitfinder import codec
from hitfinder.config.detector import InputSettings
from hitfinder.detector.setup import CELL_FIELD, GAIN_CHANNEL, MASK_CHANNEL, Metadata
from hitfinder.errors import InputError
from hitfinder.frame import Frame
from hitfinder.sources.axes import CANONICAL_AXES
from hitfinder.sources.euxfel import DATA_KEYS, get_auxiliary_key
from hitfinder.sources.events import Event, SeriesStart
from hitfinder.sources.wire.base import OutgoingMessage
from hitfinder.sources.wire.karabo_message import Source, write_source
from hitfinder.sources.wire.values import to_numeric_id

__all__ = ["AXES_KEY", "encode_trains"]

AXES_KEY = "image.axes"  # the key under which `hitfinder stream` declares its axis order
_SENT_AXES = ("frame", "module", "ss", "fs")


def encode_trains(events: Iterable[Event], settings: InputSettings) -> Iterator[OutgoingMessage]:
    """Yield one message for each train in `events`, with the axes and sources of `settings`.

    Consecutive frames with the same `train_id` field form a train. A frame without one is a train
    of its own.
    """

    def get_train_key(event: Event) -> tuple[str, int] | None:
        if not isinstance(event, Frame):
            return None
        train_id = event.fields.get("train_id")
        return event.series, train_id if isinstance(train_id, int) else to_numeric_id(event.event)

    metadata = Metadata()
    for key, group in groupby(events, get_train_key):
        train_events = list(group)
        metadata = next(
            (event.metadata for event in train_events if isinstance(event, SeriesStart)), metadata
        )
        if key and (frames := [event for event in train_events if isinstance(event, Frame)]):
            yield 0, _encode_train(key[1], frames, metadata, settings), len(frames)


def _encode_train(
    train_id: int, frames: list[Frame], metadata: Metadata, settings: InputSettings
) -> list[bytes]:
    """Return the message parts for `frames`, with the modules divided among `settings.sources`.

    Raises InputError if the frames do not fit the sources or the axes.
    """
    axes, first_frame = settings.axes or _SENT_AXES, frames[0]
    source_names = settings.sources or [
        "/".join(filter(None, (metadata.detector, first_frame.series)))
    ]
    key = settings.dataset or DATA_KEYS[0]
    module_count = max(prod(metadata.modules) if "module" in axes else 1, len(source_names))
    if first_frame.image.shape[0] % module_count or module_count % len(source_names):
        raise InputError(
            f"these frames are not of {len(source_names)} modules; correct the sources"
        )
    if "frame" not in axes and len(frames) > 1:
        raise InputError("a train has several frames, so input.axes must name frame")
    values: dict[str, object] = {
        name: [frame.fields[name] for frame in frames] for name in first_frame.fields
    }
    values[AXES_KEY] = axes
    for id_kind, name in (("pulse", "pulse_id"), ("cell", CELL_FIELD)):
        if all(isinstance(frame.fields.get(name), int) for frame in frames):
            values[get_auxiliary_key(key, id_kind)] = np.array(
                [frame.fields[name] for frame in frames], np.uint64
            )
    arrays = {}
    channels = {key: next(iter(first_frame.channels))}
    channels |= {get_auxiliary_key(key, name): name for name in (GAIN_CHANNEL, MASK_CHANNEL)}
    for path, channel in channels.items():
        if channel in first_frame.channels:
            pixels = np.stack([codec.decode(frame.channels[channel]) for frame in frames])
            pixels = pixels.reshape(len(frames), 1, module_count, -1, pixels.shape[-1])
            arrays[path] = np.split(pixels, len(source_names), axis=2)
    unnamed_axes = tuple(index for index, axis in enumerate(CANONICAL_AXES) if axis not in axes)
    order = [[axis for axis in CANONICAL_AXES if axis in axes].index(axis) for axis in axes]
    parts = []
    for index, name in enumerate(source_names):
        source_arrays = {
            path: splits[index].squeeze(unnamed_axes).transpose(order)
            for path, splits in arrays.items()
        }
        source_metadata = {"source": name, "timestamp.tid": train_id}
        parts += write_source(name, Source(source_metadata, values | source_arrays))
    return parts
