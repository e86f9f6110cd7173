"""Per-frame values of an HDF5 file."""

from collections.abc import Mapping
from math import nan, prod

import h5py
import numpy as np

from hitfinder.detector.geometry import Geometry
from hitfinder.detector.hdf5 import get_dataset
from hitfinder.detector.setup import EV_ANGSTROM
from hitfinder.sources.files.arrays import MAX_EVENTS
from hitfinder.sources.files.layout import Column

__all__ = [
    "FieldValue",
    "compute_finite_median",
    "get_geometry_columns",
    "get_row_value",
    "is_column",
    "read_column",
]

FieldValue = int | float | str


def is_column(dataset: h5py.Dataset | None, scan_shape: tuple[int, ...] = ()) -> bool:
    """Return True if `dataset` has one number or text for each frame, or one for all.

    `scan_shape` is the shape of the frame axes, where there are several.
    """
    if dataset is None or not 0 < dataset.size <= MAX_EVENTS:
        return False
    is_text = h5py.check_string_dtype(dataset.dtype) is not None
    if scan_shape:  # values along only one axis of a scan would go to the wrong frames
        is_flat = dataset.size == 1 or dataset.shape[:1] == (dataset.size,) == (prod(scan_shape),)
        has_valid_shape = is_flat or dataset.shape in (scan_shape, (*scan_shape, 1))
    else:
        has_valid_shape = dataset.size == (dataset.shape or (1,))[0]
    return (is_text or dataset.dtype.kind in "buif") and has_valid_shape


def read_column(file: h5py.File, column: Column, tag: str) -> np.ndarray:
    """Return `column` of the block `tag` as a 1D array, which is empty if `file` lacks it."""
    dataset = get_dataset(file, column.path.replace("%", tag) if tag else column.path)
    if dataset is None or not is_column(dataset, column.scan_shape):
        return np.empty(0)
    if dataset.dtype.kind not in "buif":
        texts = np.asarray(dataset.asstr("utf-8", "replace")[()], object).reshape(-1)
        return texts if column.scale is None else np.empty(0)
    values = np.asarray(dataset[()]).reshape(-1)
    if "missing_value" in dataset.attrs and values.dtype.kind in "iu":
        is_missing = values == dataset.attrs["missing_value"]
        values = values.astype(object)  # floats would round the other values
        values[is_missing] = nan
    if column.scale is None:
        return values.astype(np.uint8) if values.dtype.kind == "b" else values
    values = values.astype(float)
    if column.is_reciprocal:
        return column.scale / np.where(values > 0, values, nan)
    return values * column.scale + column.offset


def get_row_value(values: np.ndarray, row: int) -> FieldValue:
    """Return `values[row]`, or NaN past the end. A single value applies to every row."""
    if len(values) == 1:
        return values.item(0)
    return values.item(row) if row < len(values) else nan


def compute_finite_median(values: np.ndarray) -> float | None:
    """Return the median of the finite numbers in `values`, or None if there are none."""
    if values.dtype.kind not in "uif" or not (finite_values := values[np.isfinite(values)]).size:
        return None
    return float(np.median(finite_values))


def get_geometry_columns(geometry: Geometry) -> Mapping[str, Column]:
    """Return a column for each quantity that `geometry` gives as an HDF5 path."""
    columns = {}
    for name, quantity in (
        ("photon_energy_ev", geometry.photon_energy),
        ("distance_m", geometry.clen),
        ("shift_x_m", geometry.shift[0]),
        ("shift_y_m", geometry.shift[1]),
    ):
        if quantity and isinstance(quantity.source, str):
            offset = geometry.coffset_m if name == "distance_m" else 0.0
            columns[name] = Column(quantity.source, quantity.scale, offset)
    if (wavelength := geometry.wavelength) and isinstance(wavelength.source, str):
        scale = EV_ANGSTROM / wavelength.scale
        columns["photon_energy_ev"] = Column(wavelength.source, scale, is_reciprocal=True)
    return columns
