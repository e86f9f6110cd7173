"""MsgPack serialisation of structs, dataclasses and arrays. Unlike pickle, it executes no code."""

import hashlib
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from hitfinder.errors import InputError

__all__ = ["compute_digest", "deserialize", "serialize"]

T = TypeVar("T")


def serialize(value: object) -> bytes:
    """Return `value` as MsgPack. Raises InputError if it holds a file name that is not UTF-8."""
    try:
        return msgspec.msgpack.encode(value, enc_hook=_encode_custom_type)
    except UnicodeEncodeError as error:  # how Python holds a file name in another encoding
        raise InputError(f"the name {error.object!a} is not UTF-8; rename it") from None


def deserialize(data: bytes | memoryview, target_type: type[T]) -> T:
    """Return `data` as `target_type`. Arrays are read-only; annotate them as plain `np.ndarray`."""
    return msgspec.msgpack.decode(data, type=target_type, dec_hook=_decode_custom_type)


def compute_digest(*values: object) -> str:
    """Return the SHA-256, in hexadecimal, of the serialised `values`."""
    return hashlib.sha256(serialize(values)).hexdigest()


def _encode_custom_type(value: object) -> object:
    """Return the NumPy object or path `value` in built-in types, or raise TypeError."""
    if isinstance(value, np.ndarray):
        return np.lib.format.dtype_to_descr(value.dtype), value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype):
        return value.str
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"cannot serialise a {type(value).__name__}")


def _decode_custom_type(target_type: type, value: Any) -> object:
    if target_type is np.ndarray:
        layout, shape, data = value
        dtype = np.dtype(layout if isinstance(layout, str) else [tuple(f) for f in layout])
        return np.frombuffer(data, dtype).reshape(shape)
    return target_type(value)
