"""PSI's slsReceiver: each UDP port publishes its part of a frame, as JSON and plain pixels."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import Any

import numpy as np

from hitfinder import codec
from hitfinder.config.detector import InputSettings
from hitfinder.detector.setup import (
    CELL_FIELD,
    HIGH_GAIN_FIELD,
    MISSING_MODULES_FIELD,
    Metadata,
    get_fill_value,
)
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Encoding, Frame, Image
from hitfinder.sources.events import Event, SeriesEnd, SeriesStart
from hitfinder.sources.limits import MAX_MODULES, parse_shape
from hitfinder.sources.wire.assembler import FragmentHeader, MessageAssembler, ModuleAssembler
from hitfinder.sources.wire.base import OutgoingMessage, StreamProtocol
from hitfinder.sources.wire.module_tracker import ModuleTracker
from hitfinder.sources.wire.values import (
    Fields,
    encode_json_parts,
    extract_fields,
    make_validated_image,
    parse_json_object,
    require_uint64,
    sanitize_text,
    to_finite_float,
    to_numeric_id,
)

__all__ = ["Sls"]

Header = dict[str, Any]

_JUNGFRAU_DETECTOR_TYPE = 3
_MODULE_SHAPE = (512, 1024)
_DTYPES = {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32)}
_TICKS_PER_SECOND = 1e7


class Sls(StreamProtocol):
    """Stacks the ports along rows in module order, which is the order of PSI's constants."""

    name = "sls"
    socket_types = ("sub",)
    max_message_bytes = 2**29

    def __init__(self, settings: InputSettings) -> None:
        super().__init__(settings)
        self._last_frame_id: tuple[str, int] | None = None
        self._module_tracker = ModuleTracker()

    def create_assembler(self, sender_count: int) -> MessageAssembler:
        return ModuleAssembler(_parse_fragment_header)

    def _decode(self, parts: list[memoryview]) -> list[Event]:
        """Return the frame in `parts`, after any implied SeriesStart, or else the series' end.

        A series is named after the receiver's file name and its first frame number.
        """
        if len(parts) == 1 and parse_json_object(parts[0]).get("data") == 0:
            return [SeriesEnd(self._last_frame_id[0])] if self._last_frame_id else []
        if len(parts) % 2:
            raise CorruptError("a message is not pairs of a header and pixels")
        headers = [parse_json_object(part) for part in parts[::2]]
        first_header = headers[0]
        pixels, missing_count = _assemble_frame(headers, parts[1::2])
        frame_number = require_uint64(first_header, "frameNumber")
        # `fileIndex` advances only if the receiver writes files, so it cannot name a series.
        first_frame_number = min(
            frame_number - require_uint64(header, "frameIndex") for header in headers
        )
        file_name = (sanitize_text(first_header.get("fname")) or "").rpartition("/")[2]
        series = f"{file_name or 'run'}_{first_frame_number}"
        headers_by_port = {_get_port_position(header): header for header in headers}
        self._module_tracker.record_exposure(headers_by_port)
        defect = self._module_tracker.get_defect(
            port for port, header in headers_by_port.items() if header.get("completeImage") != 0
        )
        fields = _parse_fields(first_header) | {MISSING_MODULES_FIELD: missing_count}
        fields |= extract_fields(first_header, self.settings.fields)
        is_jungfrau = first_header.get("detType") == _JUNGFRAU_DETECTOR_TYPE
        metadata = Metadata("JUNGFRAU", raw=True) if is_jungfrau else Metadata()
        if self._last_frame_id and frame_number <= self._last_frame_id[1]:
            self._announced_metadata.clear()  # a counter reset starts another acquisition
        self._last_frame_id = series, frame_number
        return [
            *self._announce_series(series, metadata),
            Frame(series, str(frame_number), {"data": pixels}, fields, defect),
        ]

    def encode_events(self, events: Iterable[Event]) -> Iterator[OutgoingMessage]:
        """Yield a message per port for each frame and end in `events`; a start sends nothing."""
        detector_type, port_count, first_frame_number = 0, 1, None
        for event in events:
            if isinstance(event, SeriesStart):
                name = (event.metadata.detector or "").upper()
                detector_type = (
                    _JUNGFRAU_DETECTOR_TYPE
                    if "JUNGFRAU" in name and event.metadata.raw is not False
                    else 0
                )
                first_frame_number = None
            elif isinstance(event, Frame):
                first_frame_number = (
                    to_numeric_id(event.event) if first_frame_number is None else first_frame_number
                )
                messages = _encode_module_messages(event, detector_type, first_frame_number)
                port_count = len(messages)
                yield from (
                    (port, parts, int(port == port_count - 1))
                    for port, parts in enumerate(messages)
                )
            elif isinstance(event, SeriesEnd):
                yield from (
                    (port, encode_json_parts({"data": 0, "jsonversion": 5}), 0)
                    for port in range(port_count)
                )


def _get_port_position(header: Header) -> tuple[int, int]:
    """Return (index in the stack, port count) for `header`. Ports count down each column.

    Raises CorruptError if the port lies outside the detector.
    """
    grid = parse_shape(header.get("detshape"), MAX_MODULES)
    row, column = require_uint64(header, "row"), require_uint64(header, "column")
    if len(grid) != 2 or column >= grid[0] or row >= grid[1]:
        raise CorruptError("a module lies outside its detector")
    return column * grid[1] + row, prod(grid)


def _parse_fragment_header(parts: list[memoryview]) -> FragmentHeader | None:
    """Return the FragmentHeader of one port's message `parts`, or None for its end message.

    Raises CorruptError if the message is invalid.
    """
    header = parse_json_object(parts[0])
    if header.get("data") == 0:
        return None
    if len(parts) != 2:
        raise CorruptError("a message is not a header and pixels")
    _decode_module(header, parts[1])  # a corrupt module must not invalidate the whole frame
    return FragmentHeader(require_uint64(header, "frameNumber"), *_get_port_position(header))


def _decode_module(header: Header, blob: memoryview) -> np.ndarray:
    """Return one port's pixels from `blob`, with the rows flipped if `header` says so.

    Raises CorruptError for an unsupported bit depth.
    """
    if (dtype := _DTYPES.get(require_uint64(header, "bitmode"))) is None:
        raise CorruptError("pixels are not of 8, 16 or 32 bits")
    sizes = parse_shape(header.get("shape"))[::-1]
    pixels = codec.decode(make_validated_image(sizes, dtype, Encoding.RAW, blob))
    return pixels[::-1] if header.get("flipRows") == 1 else pixels


def _assemble_frame(headers: list[Header], blobs: list[memoryview]) -> tuple[Image, int]:
    """Return the ports' `blobs` as one image, and how many ports are absent or lost packets.

    Raises CorruptError if the ports differ in layout, or share a position.
    """
    modules = {
        _get_port_position(header): _decode_module(header, blob)
        for header, blob in zip(headers, blobs, strict=True)
    }
    (_, port_count), reference = next(iter(modules.items()))
    layouts = {(count, pixels.shape, pixels.dtype) for (_, count), pixels in modules.items()}
    if len(layouts) > 1 or len(modules) < len(headers):
        raise CorruptError("the modules of a frame differ in layout, or have the same position")
    # The receiver pads lost packets with the type's maximum, which counts as masked.
    missing_count = port_count - sum(header.get("completeImage") != 0 for header in headers)
    if port_count == 1:
        return Image.from_array(reference), missing_count
    stack = np.empty(parse_shape((port_count, *reference.shape)), reference.dtype)
    for index, module in enumerate(stack):
        module[:] = modules.get((index, port_count), get_fill_value(reference.dtype))
    return Image.from_array(stack.reshape(-1, reference.shape[1])), missing_count


def _parse_fields(header: Header) -> Fields:
    """Return the time in `header` and, for a JUNGFRAU, the pulse id, cell id and gain mode."""

    def get_integer(key: str, legacy_key: str) -> int:  # the keys were renamed in version 7
        value = header.get(key, header.get(legacy_key))
        return value if type(value) is int and 0 <= value < 2**63 else 0

    fields: Fields = {"time_s": (to_finite_float(header.get("timestamp")) or 0) / _TICKS_PER_SECOND}
    if header.get("detType") == _JUNGFRAU_DETECTOR_TYPE:
        daq_state = get_integer("detSpec3", "debug")
        fields["pulse_id"] = get_integer("detSpec1", "bunchId")
        fields |= {CELL_FIELD: daq_state >> 8 & 15, HIGH_GAIN_FIELD: daq_state & 1}
    return fields


def _encode_module_messages(
    frame: Frame, detector_type: int, first_frame_number: int
) -> list[list[bytes]]:
    """Return one message for each module of `frame`.

    `frameIndex` counts from `first_frame_number`. Raises InputError unless its pixels are unsigned.
    """
    pixels = codec.decode(frame.image)
    if pixels.dtype not in _DTYPES.values():
        raise InputError(f"sls carries unsigned pixels, not {pixels.dtype}; use dectris-v2")
    is_stack = pixels.shape[1] == _MODULE_SHAPE[1] and pixels.shape[0] % _MODULE_SHAPE[0] == 0
    modules = pixels.reshape(-1, *(_MODULE_SHAPE if is_stack else pixels.shape))
    frame_number, fields = to_numeric_id(frame.event), frame.fields

    def get_integer_field(name: str, default: int = 0) -> int:
        value = fields.get(name)
        return value if isinstance(value, int) else default

    header = {
        "jsonversion": 5,
        "data": 1,
        "bitmode": 8 * pixels.itemsize,
        "detshape": [1, len(modules)],
        "shape": modules.shape[:0:-1],
        "size": modules[0].nbytes,
        "fname": frame.series,
        "frameNumber": frame_number,
        "acqIndex": frame_number,
        "frameIndex": max(frame_number - first_frame_number, 0),
        "completeImage": 1,
        "timestamp": round((to_finite_float(fields.get("time_s")) or 0) * _TICKS_PER_SECOND),
        "detType": detector_type,
        "detSpec1": get_integer_field("pulse_id"),
        "detSpec3": get_integer_field(CELL_FIELD, 15) << 8 | get_integer_field(HIGH_GAIN_FIELD) & 1,
        "column": 0,
        "flipRows": 0,
        "addJsonHeader": dict(fields),
    }
    return [
        encode_json_parts(header | {"row": row}, part.tobytes()) for row, part in enumerate(modules)
    ]
