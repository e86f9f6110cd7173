"""Validation and conversion of the untrusted values in a message."""

import json
import zlib
from collections.abc import Mapping
from math import isfinite, nan
from typing import Any

import numpy as np

from hitfinder.errors import CorruptError
from hitfinder.frame import Encoding, Image
from hitfinder.sources.limits import MAX_DEPTH, MAX_HEADER_BYTES, MAX_TEXT_LENGTH, parse_shape

__all__ = [
    "Fields",
    "encode_json_parts",
    "extract_fields",
    "make_validated_image",
    "parse_json_object",
    "require_identifier",
    "require_uint64",
    "sanitize_text",
    "to_field_value",
    "to_finite_float",
    "to_numeric_id",
]

Fields = dict[str, int | float | str]


def parse_json_object(part: memoryview | str) -> dict[str, Any]:
    """Return the JSON object in `part`. Raise CorruptError if it is invalid or too large."""
    if len(part) > MAX_HEADER_BYTES:
        raise CorruptError(f"a JSON part is over the limit of {MAX_HEADER_BYTES} bytes")
    try:
        value = json.loads(part if isinstance(part, str) else bytes(part).rstrip(b"\0"))
    except (ValueError, RecursionError):
        raise CorruptError("a message part is not valid JSON") from None
    if not isinstance(value, dict):
        raise CorruptError("a JSON part is not a map")
    return value


def encode_json_parts(*parts: Mapping[str, Any] | bytes) -> list[bytes]:
    """Return `parts` as message parts: mappings are encoded as JSON, and bytes are unchanged."""
    return [part if isinstance(part, bytes) else json.dumps(part).encode() for part in parts]


def to_finite_float(value: object) -> float | None:
    """Return `value` as a float, or None if it is not a number of magnitude under 1e300."""
    if isinstance(value, int | float) and abs(value) < 1e300 and isfinite(value):
        return float(value)
    return None


def require_uint64(values: Mapping[Any, Any], key: str) -> int:
    """Return `values[key]`. Raise CorruptError unless it is an unsigned 64-bit integer."""
    value = values.get(key)
    if type(value) is not int or not 0 <= value < 2**64:
        raise CorruptError(f"the message has no valid {key}")
    return value


def sanitize_text(value: object) -> str | None:
    """Return `value` cut to MAX_TEXT_LENGTH, with unprintable characters as spaces.

    Return None if it is not a string.
    """
    if not isinstance(value, str):
        return None
    text = value[:MAX_TEXT_LENGTH]
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def require_identifier(values: Mapping[Any, Any], key: str) -> str:
    """Return `values[key]` as text. Raise CorruptError unless it is non-empty text or a uint64."""
    return sanitize_text(values.get(key)) or str(require_uint64(values, key))


def to_numeric_id(text: str) -> int:
    """Return the number in `text`, or else its CRC-32, for protocols whose ids are integers."""
    is_number = text.isascii() and text.isdigit() and len(text) < 20
    return int(text) if is_number else zlib.crc32(text.encode(errors="replace"))


def make_validated_image(
    sizes: object, dtype: np.dtype, encoding: Encoding, data: memoryview
) -> Image:
    """Return an Image of shape `sizes` that wraps `data`, without decoding it.

    Raises CorruptError unless `sizes` is a valid 2D shape that agrees with the size of `data`.
    """
    shape = parse_shape(sizes)
    if len(shape) != 2:
        raise CorruptError(f"an image has {len(shape)} dimensions, not 2")
    image = Image((shape[0], shape[1]), dtype, encoding, data)
    if encoding is Encoding.LZ4_BLOCK:
        declared_bytes = image.decoded_bytes
    else:
        declared_bytes = len(data) if encoding is Encoding.RAW else int.from_bytes(data[:8])
    # LZ4 shrinks nothing by more than 255 times, so a short message cannot claim a large frame.
    if declared_bytes != image.decoded_bytes or declared_bytes > 255 * len(data):
        raise CorruptError(
            f"{len(data)} bytes of pixels do not match the shape {shape} and type {dtype}"
        )
    return image


def extract_fields(values: Mapping[Any, Any], field_paths: Mapping[str, str]) -> Fields:
    """Return, for each name in `field_paths`, the value at its path in `values`, or NaN.

    A path is one key, or several joined by "/".
    """
    return {
        name: to_field_value(_find_nested_value(values, path)) for name, path in field_paths.items()
    }


def _find_nested_value(value: Any, path: str) -> object:
    """Return the item of `value` at `path`, through maps, lists and JSON text; None if absent."""
    if path in value:
        return value[path]
    for key in path.strip("/").split("/")[:MAX_DEPTH]:
        if isinstance(value, str | memoryview):  # user data is often JSON held as text
            try:
                value = parse_json_object(value)
            except CorruptError:
                return None
        if isinstance(value, list) and key.isdecimal() and len(key) < 10 and int(key) < len(value):
            value = value[int(key)]
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def to_field_value(value: object) -> int | float | str:
    """Return `value` as a per-frame field: an int, a float or sanitised text, or else NaN."""
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return int(value)
    converted = sanitize_text(value) if isinstance(value, str) else to_finite_float(value)
    return nan if converted is None else converted
