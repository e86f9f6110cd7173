"""Writing per-frame fields to a CXI file without changing any value."""

from collections.abc import Mapping, Sequence
from math import isnan, nan

import h5py
import numpy as np

from hitfinder.store.paths import get_field_path

__all__ = ["escape_text", "to_text_array", "write_fields"]

Value = int | float | str

_MAX_EXACT_INTEGER = 2**53  # in float64


def escape_text(value: object) -> str:
    """Return `value` as text with its null characters escaped."""
    return str(value).replace("\0", "\\x00")  # HDF5 strings end at a null


def to_text_array(values: Sequence[object]) -> np.ndarray:
    """Return `values` as an array of HDF5 variable-length strings."""
    return np.array([escape_text(value) for value in values], h5py.string_dtype())


def write_fields(file: h5py.File, frames: Sequence[Mapping[str, Value]]) -> None:
    """Write one data set for each field that any of `frames` has."""
    for name in {name for fields in frames for name in fields}:
        column, missing_value = _build_column([fields.get(name) for fields in frames])
        dataset = file.create_dataset(get_field_path(name), data=column)
        if missing_value is not None:
            dataset.attrs.create("missing_value", missing_value, dtype=column.dtype)


def _build_column(values: Sequence[Value | None]) -> tuple[np.ndarray, int | None]:
    """Return an array that holds `values` exactly, and the integer that stands for None or NaN.

    Floating-point columns have NaN where a frame lacks the field, and text columns "".
    """
    present = [value for value in values if not _is_missing(value)]
    integers = [value for value in present if isinstance(value, int)]
    is_complete = len(present) == len(values)
    fits_float = all(abs(value) <= _MAX_EXACT_INTEGER for value in integers)
    if len(integers) == len(present) and (is_complete or not fits_float):
        signed, unsigned = np.iinfo(np.int64), np.iinfo(np.uint64)
        for limits, sentinel in ((signed, signed.min), (unsigned, unsigned.max)):
            fits = limits.min <= min(integers) and max(integers) <= limits.max
            if fits and (is_complete or sentinel not in integers):
                filled = [sentinel if _is_missing(value) else value for value in values]
                return np.array(filled, limits.dtype), None if is_complete else sentinel
    if fits_float and not any(isinstance(value, str) for value in present):
        return np.array([nan if value is None else value for value in values], np.float64), None
    return to_text_array(["" if _is_missing(value) else value for value in values]), None


def _is_missing(value: Value | None) -> bool:
    return value is None or (isinstance(value, float) and isnan(value))
