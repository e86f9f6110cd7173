"""DECTRIS Stream V1: multipart messages of JSON and blobs, with one threshold."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from hitfinder import codec
from hitfinder.errors import CorruptError
from hitfinder.frame import Encoding, Frame, Image
from hitfinder.sources.events import Event, SeriesEnd, SeriesStart
from hitfinder.sources.limits import parse_dtype
from hitfinder.sources.wire.base import StreamProtocol
from hitfinder.sources.wire.dectris import decode_mask, read_metadata, write_metadata
from hitfinder.sources.wire.values import (
    Fields,
    encode_json_parts,
    extract_fields,
    make_validated_image,
    parse_json_object,
    require_identifier,
    to_finite_float,
    to_numeric_id,
)

__all__ = ["DectrisV1"]

_ENCODING_PATTERN = re.compile(r"(?:(?:bs(8|16|32|64)-)?(lz4))?([<>])")
_MESSAGE_START_PATTERN = re.compile(
    rb'\{.*"htype":\s*"(dimage|dheader|dseries_end)-1\.0"', re.DOTALL
)
_MASK_HTYPE = "dpixelmask-1.0"
_FULL_HEADER_PARTS = 8


class DectrisV1(StreamProtocol):
    """A stateless decoder, since a series' header and its images may go to different workers."""

    name = "dectris-v1"
    socket_types = ("pull", "sub")
    max_message_bytes = 2**30

    def _decode(self, parts: list[memoryview]) -> list[Event]:
        if parts[0][:3] == b"\xd9\xd9\xf7":
            raise CorruptError("a message is CBOR, not JSON; is this dectris-v2?")
        # Some senders pack several messages into one, such as the last image and the end.
        message_starts = [
            index
            for index in range(1, len(parts))
            if len(parts[index]) < 256 and _MESSAGE_START_PATTERN.match(parts[index])
        ]
        return [
            self._decode_event(parts[start:stop])
            for start, stop in pairwise((0, *message_starts, len(parts)))
        ]

    def _decode_event(self, parts: list[memoryview]) -> Event:
        """Return the frame, series start or series end in `parts`, or raise CorruptError."""
        header = parse_json_object(parts[0])
        match header.get("htype"):
            case "dimage-1.0":
                return self._decode_frame(header, parts)
            case "dheader-1.0":
                return _decode_series_start(header, parts)
            case "dseries_end-1.0":
                return SeriesEnd(require_identifier(header, "series"))
        raise CorruptError("a message is not a header, an image or an end")

    def _decode_frame(self, header: dict[str, Any], parts: list[memoryview]) -> Frame:
        """Return the frame in the image message `parts`, whose parsed first part is `header`.

        Raises CorruptError if the message is invalid.
        """
        if len(parts) < 3:
            raise CorruptError(f"an image has {len(parts)} parts, not 4")
        image = _decode_image(parse_json_object(parts[1]), parts[2])
        values = dict(header)
        for part in parts[3:5]:
            with suppress(CorruptError):  # the appendix is free text, and pixels need neither
                values |= parse_json_object(part)
        start_ns = to_finite_float(values.get("start_time"))
        fields: Fields = {"time_s": np.nan if start_ns is None else start_ns / 1e9}
        fields |= extract_fields(values, self.settings.fields)
        return Frame(
            require_identifier(header, "series"),
            require_identifier(header, "frame"),
            {"data": image},
            fields,
        )

    def encode(self, event: Event) -> list[bytes]:
        """Return the header, image or end message of `event`. Pixels are sent as bitshuffle-LZ4."""
        series = to_numeric_id(event.series)
        if isinstance(event, Frame):
            image = event.image
            if image.encoding is not Encoding.BSLZ4:
                image = codec.encode(codec.decode(image))
            encoding = {"encoding": f"bs{8 * image.dtype.itemsize}-lz4<", "size": len(image.data)}
            start_ns = round(1e9 * (to_finite_float(event.fields.get("time_s")) or 0))
            return encode_json_parts(
                {"htype": "dimage-1.0", "series": series, "frame": to_numeric_id(event.event)},
                _make_image_header("dimage_d-1.0", image) | encoding,
                bytes(image.data),
                {"htype": "dconfig-1.0", "start_time": start_ns, "stop_time": 0, "real_time": 0},
                dict(event.fields),
            )
        if isinstance(event, SeriesStart):
            return _encode_series_start(series, event)
        return encode_json_parts({"htype": "dseries_end-1.0", "series": series})


def _decode_image(image_header: dict[str, Any], blob: memoryview) -> Image:
    """Return the pixels in `blob`, with the shape, type and encoding given by `image_header`.

    Raises CorruptError if they are invalid.
    """
    dtype, sizes = parse_dtype(image_header.get("type")), image_header.get("shape")
    match = _ENCODING_PATTERN.fullmatch(str(image_header.get("encoding", "<")))
    if not match or (match[1] and int(match[1]) != 8 * dtype.itemsize):
        raise CorruptError(f"an image's encoding is unknown, or does not match its type {dtype}")
    encoding = Encoding.BSLZ4 if match[1] else Encoding.LZ4_BLOCK if match[2] else Encoding.RAW
    image = make_validated_image(
        sizes[::-1] if isinstance(sizes, list) else None, dtype, encoding, blob
    )
    return image if match[3] == "<" else Image.from_array(codec.decode(image).byteswap())


def _decode_series_start(header: dict[str, Any], parts: list[memoryview]) -> SeriesStart:
    """Return the SeriesStart for the header message `parts`, whose parsed first part is `header`.

    If a later part is corrupt, the readable values are used and `metadata.damage` holds the error.
    """
    header_detail = header.get("header_detail")
    settings: dict[str, Any] = {}
    mask, decode_error = None, ""
    try:
        if header_detail in ("basic", "all"):
            settings = parse_json_object(parts[1] if len(parts) > 1 else "")
        if header_detail == "all":
            mask = _decode_header_mask(parts)
    except CorruptError as error:
        decode_error = f"the header is damaged: {error}"
    image_count, trigger_count = settings.get("nimages"), settings.get("ntrigger", 1)
    frame_count = (
        image_count * trigger_count if type(image_count) is type(trigger_count) is int else 0
    )
    metadata = replace(read_metadata(settings, 1, mask), damage=decode_error)
    return SeriesStart(
        require_identifier(header, "series"),
        metadata,
        frame_count if 0 < frame_count < 2**63 else None,
    )


def _decode_header_mask(parts: list[memoryview]) -> np.ndarray:
    """Return the pixel mask (True = bad) in the `parts` of a header with full detail.

    Raises CorruptError if a part or the mask is absent.
    """
    if len(parts) < _FULL_HEADER_PARTS:
        raise CorruptError(f"it has {len(parts)} parts, not {_FULL_HEADER_PARTS}")
    mask_header = parse_json_object(parts[4])
    if mask_header.get("htype") != _MASK_HTYPE:
        raise CorruptError("its pixel mask is absent")
    return decode_mask(_decode_image(mask_header, parts[5]))


def _make_image_header(htype: str, image: Image) -> dict[str, Any]:
    return {"htype": htype, "shape": image.shape[::-1], "type": image.dtype.name}


def _encode_series_start(series: int, start: SeriesStart) -> list[bytes]:
    """Return the header message for `start`, with full detail if it has a mask."""
    mask = start.metadata.mask
    header_detail = "basic" if mask is None else "all"
    parts = encode_json_parts(
        {"htype": "dheader-1.0", "series": series, "header_detail": header_detail},
        write_metadata(start.metadata, 1) | {"nimages": start.frames or 0, "ntrigger": 1},
    )
    if mask is not None:
        for htype, values in (
            ("dflatfield-1.0", np.ones(mask.shape, "f4")),
            (_MASK_HTYPE, mask.astype("u4")),
            ("dcountrate_table-1.0", np.zeros((1, 2), "f4")),
        ):
            parts += encode_json_parts(
                _make_image_header(htype, Image.from_array(values)), values.tobytes()
            )
    return parts
