"""DECTRIS Stream V2: one CBOR map for each message. Jungfraujoch sends it too."""

from dataclasses import replace
from typing import Any

import cbor2
import numpy as np

from hitfinder import codec
from hitfinder.errors import CorruptError
from hitfinder.frame import Encoding, Frame, Image
from hitfinder.sources.events import Event, SeriesEnd, SeriesStart
from hitfinder.sources.limits import MAX_CHANNELS
from hitfinder.sources.wire import cbor
from hitfinder.sources.wire.base import StreamProtocol
from hitfinder.sources.wire.dectris import decode_mask, read_metadata, write_metadata
from hitfinder.sources.wire.values import (
    Fields,
    extract_fields,
    make_validated_image,
    require_identifier,
    sanitize_text,
    to_finite_float,
    to_numeric_id,
)

__all__ = ["DectrisV2"]

_ROW_MAJOR, _COLUMN_MAJOR, _COMPRESSED = 40, 1040, 56500
_ALGORITHMS = {"bslz4": Encoding.BSLZ4, "lz4": Encoding.LZ4}
# The typed arrays of RFC 8746
_DTYPE_BY_TAG = {68: np.dtype("u1"), 64: np.dtype("u1"), 72: np.dtype("i1")} | {
    first_tag + step + 4 * is_little_endian: np.dtype(f"{'><'[is_little_endian]}{kind}{2 << step}")
    for first_tag, kind in ((65, "u"), (73, "i"), (80, "f"))
    for step in range(3)
    for is_little_endian in range(2)
}
_TAG_BY_DTYPE = {dtype: tag for tag, dtype in _DTYPE_BY_TAG.items()}


class DectrisV2(StreamProtocol):
    """A stateless decoder, since a series' start and its images may go to different workers."""

    name = "dectris-v2"
    socket_types = ("pull", "sub")
    max_message_bytes = 2**30

    def _decode(self, parts: list[memoryview]) -> list[Event]:
        if parts[0][:1] == b"{":
            raise CorruptError("a message is JSON, not CBOR; is this dectris-v1?")
        # A detector sends one part. Some senders pack several messages into one.
        return [event for part in parts for event in self._decode_events(cbor.decode_value(part))]

    def _decode_events(self, message: Any) -> list[Event]:
        """Return the event in the CBOR value `message`, if any. Raises CorruptError if unknown."""
        message_type = message.get("type") if isinstance(message, dict) else None
        if message_type == "image":
            return [self._decode_frame(message)]
        if message_type == "start":
            return [self._decode_series_start(message)]
        if message_type == "end":
            return [SeriesEnd(_get_series_id(message))]
        if message_type in ("metadata", "calibration"):  # Jungfraujoch's additions hold no frame
            return []
        raise CorruptError("a message is not a start, an image or an end")

    def _decode_frame(self, message: dict[Any, Any]) -> Frame:
        """Return the frame in the image `message`, with the channel to classify first.

        Raises CorruptError if the message is invalid.
        """
        data = message.get("data")
        if not isinstance(data, dict) or not 0 < len(data) <= MAX_CHANNELS:
            raise CorruptError(f"an image has no channel, or more than {MAX_CHANNELS}")
        channels = {
            sanitize_text(name) or "data": _decode_image(data[name])
            for name in self._sort_channels(data)
        }
        fields: Fields = {}
        match message.get("start_time"):
            case [int(ticks), int(rate)] if rate:
                fields["time_s"] = ticks / rate
        pulse_id = to_finite_float(message.get("xfel_pulse_id"))
        if pulse_id is not None and abs(pulse_id) < 2**53:
            fields["pulse_id"] = int(pulse_id)
        fields |= extract_fields(message, self.settings.fields)
        return Frame(
            _get_series_id(message), require_identifier(message, "image_id"), channels, fields
        )

    def _sort_channels(self, channels: dict[Any, Any]) -> list[Any]:
        """Return the keys of `channels`: `settings.channel` first, and otherwise "difference" last.

        The first channel is the one that is classified.
        """
        return sorted(
            channels, key=lambda name: (name != self.settings.channel, name == "difference")
        )

    def _decode_series_start(self, message: dict[Any, Any]) -> SeriesStart:
        """Return the start in `message`. A corrupt mask is omitted, and sets `metadata.damage`."""
        mask, notes, decode_error = None, [], ""
        masks = message.get("pixel_mask")
        if isinstance(masks, dict) and masks:
            try:
                mask = decode_mask(_decode_image(masks[self._sort_channels(masks)[0]]))
            except CorruptError as error:
                decode_error = f"the start message's pixel mask is damaged: {error}"
        channels = message.get("channels")
        requested_channel = self.settings.channel
        if requested_channel and isinstance(channels, list) and requested_channel not in channels:
            notes.append(
                f"The series has no channel {requested_channel}, so its first one is classified."
            )
        frame_count = message.get("number_of_images")
        frame_count = frame_count if type(frame_count) is int and 0 < frame_count < 2**63 else None
        metadata = replace(read_metadata(message, 2, mask), notes=tuple(notes), damage=decode_error)
        return SeriesStart(_get_series_id(message), metadata, frame_count)

    def encode(self, event: Event) -> list[bytes]:
        """Return the start, image or end message of `event`, as one CBOR part."""
        message: dict[str, Any] = {
            "type": "end",
            "series_id": to_numeric_id(event.series),
            "series_unique_id": event.series,
        }
        if isinstance(event, Frame):
            message |= {"type": "image", "image_id": to_numeric_id(event.event)}
            message["user_data"] = dict(event.fields)
            message["data"] = {name: _encode_image(image) for name, image in event.channels.items()}
        elif isinstance(event, SeriesStart):
            message |= {"type": "start", "number_of_images": event.frames or 0}
            message |= write_metadata(event.metadata, 2)
            if (mask := event.metadata.mask) is not None:
                message["pixel_mask"] = {
                    "threshold_1": _encode_image(codec.encode(mask.astype("u4")))
                }
        return [cbor2.dumps(cbor2.CBORTag(55799, message))]


def _get_series_id(message: dict[Any, Any]) -> str:
    """Return `series_unique_id` of `message`, or else `series_id`, which a restart resets."""
    return sanitize_text(message.get("series_unique_id")) or require_identifier(
        message, "series_id"
    )


def _decode_image(value: object) -> Image:
    """Return the Image in `value`, a CBOR typed array. Raise CorruptError for any other value.

    Row-major pixels in native byte order stay compressed; others are decoded and converted.
    """
    match value:
        case cbor.Tag(order_tag, [list(shape), cbor.Tag(type_tag, content)]) if (
            order_tag in (_ROW_MAJOR, _COLUMN_MAJOR) and type_tag in _DTYPE_BY_TAG
        ):
            dtype = _DTYPE_BY_TAG[type_tag]
        case _:
            raise CorruptError("a channel is not a typed array")
    match content:
        case memoryview():
            encoding, data = Encoding.RAW, content
        case cbor.Tag(tag, [str(algorithm), int(element_size), memoryview() as data]) if (
            tag == _COMPRESSED
        ):
            if algorithm not in _ALGORITHMS or (
                algorithm == "bslz4" and element_size != dtype.itemsize
            ):
                raise CorruptError(
                    f"the compression {algorithm[:20]!r} of size {element_size} is not supported"
                )
            encoding = _ALGORITHMS[algorithm]
        case _:
            raise CorruptError("a typed array holds no bytes")
    stored_shape = shape if order_tag == _ROW_MAJOR else shape[::-1]
    image = make_validated_image(stored_shape, dtype.newbyteorder("="), encoding, data)
    if order_tag == _ROW_MAJOR and dtype.isnative:
        return image
    pixels = codec.decode(image).view(dtype).astype(image.dtype)
    return Image.from_array(pixels if order_tag == _ROW_MAJOR else pixels.T)


def _encode_image(image: Image) -> cbor2.CBORTag:
    """Return `image` as a row-major CBOR typed array."""
    if image.encoding is Encoding.LZ4_BLOCK:
        image = codec.encode(codec.decode(image))
    content: object = bytes(image.data)
    if image.encoding is not Encoding.RAW:
        size = image.dtype.itemsize if image.encoding is Encoding.BSLZ4 else 0
        content = cbor2.CBORTag(_COMPRESSED, [image.encoding.value, size, content])
    typed_array = cbor2.CBORTag(_TAG_BY_DTYPE[image.dtype], content)
    return cbor2.CBORTag(_ROW_MAJOR, [list(image.shape), typed_array])
