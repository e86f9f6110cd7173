"""Reads detector and beam metadata from the standard paths of NeXus, CXI and other files."""

from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from hitfinder.detector.hdf5 import get_dataset
from hitfinder.detector.setup import EV_ANGSTROM, to_positive_float
from hitfinder.frame import MAX_PIXELS
from hitfinder.sources.files.layout import Column

__all__ = [
    "CXI_BAD_BITS",
    "find_standard_columns",
    "read_embedded_mask",
    "read_header",
    "read_text",
]

# Invalid, hot, dead, shadowed, bad, missing and noisy. A saturated pixel may be part of a spot.
CXI_BAD_BITS = 1 | 4 | 8 | 16 | 128 | 512 | 1024

_NX_DETECTOR = "/entry/instrument/detector"
_CXI_DETECTOR = "/entry_1/instrument_1/detector_1"
_EV_PER_JOULE = 1 / 1.602176634e-19
_LENGTH_UNIT_SCALES = {
    "m": 1.0,
    "cm": 1e-2,
    "mm": 1e-3,
    "um": 1e-6,
    "µm": 1e-6,
    "microns": 1e-6,
    "nm": 1e-9,
}
_LENGTH_UNIT_SCALES |= {"a": 1e-10, "å": 1e-10, "angstrom": 1e-10, "angstroms": 1e-10}
_UNIT_SCALES = _LENGTH_UNIT_SCALES | {"ev": 1.0, "kev": 1e3, "j": _EV_PER_JOULE}

# Each quantity's paths by priority, with its default unit. A leading @ marks a root attribute.
_QUANTITY_PATHS: dict[str, tuple[tuple[str, str], ...]] = {
    "distance_m": (
        (f"{_NX_DETECTOR}/distance", "m"),
        (f"{_NX_DETECTOR}/detector_distance", "m"),
        (f"{_CXI_DETECTOR}/distance", "m"),
        ("@distance_mm", "mm"),
    ),
    "pixel_m": (
        (f"{_NX_DETECTOR}/x_pixel_size", "m"),
        (f"{_CXI_DETECTOR}/x_pixel_size", "m"),
        ("@pixel_mm", "mm"),
    ),
    "wavelength_m": (
        ("/entry/instrument/beam/incident_wavelength", "a"),
        ("/entry/sample/beam/incident_wavelength", "a"),
        ("/LCLS/photon_wavelength_A", "a"),
        ("@wavelength_A", "a"),
    ),
    "energy_ev": (
        ("/LCLS/photon_energy_eV", "ev"),
        ("/entry_1/instrument_1/source_1/energy", "j"),
        (f"{_NX_DETECTOR}/detectorSpecific/photon_energy", "ev"),
    ),
    "saturation": (
        (f"{_NX_DETECTOR}/saturation_value", ""),
        (f"{_NX_DETECTOR}/detectorSpecific/countrate_correction_count_cutoff", ""),
    ),
    "beam_x": ((f"{_NX_DETECTOR}/beam_center_x", ""), ("@beam_x_px", "")),
    "beam_y": ((f"{_NX_DETECTOR}/beam_center_y", ""), ("@beam_y_px", "")),
}
_DETECTOR_NAME_PATHS = (f"{_NX_DETECTOR}/description", f"{_CXI_DETECTOR}/description", "@detector")
_PIXEL_MASK_GROUPS = (_NX_DETECTOR, f"{_NX_DETECTOR}/detectorSpecific", f"{_NX_DETECTOR}/%_channel")


def read_text(file: h5py.File, path: str) -> str | None:
    """Return the string at `path` in `file`, or None. A leading @ names a root attribute."""
    if path.startswith("@"):
        return _decode_text(file.attrs.get(path[1:]))
    dataset = get_dataset(file, path)
    return _decode_text(dataset[()]) if dataset is not None and dataset.size == 1 else None


def _decode_text(value: Any) -> str | None:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return " ".join(value.split()) or None if isinstance(value, str) else None


def _read_unit(dataset: h5py.Dataset, default_unit: str) -> str:
    return (_decode_text(dataset.attrs.get("units")) or default_unit).lower()


def _iter_quantities(file: h5py.File, name: str) -> Iterator[tuple[float, str]]:
    """Yield (median value, unit) from each path of the quantity `name` that `file` has."""
    for path, unit in _QUANTITY_PATHS[name]:
        values: Any = file.attrs.get(path[1:]) if path.startswith("@") else None
        dataset = None if path.startswith("@") else get_dataset(file, path)
        if dataset is not None and dataset.ndim <= 1:
            values, unit = (
                dataset[:4096] if dataset.ndim else dataset[()],
                _read_unit(dataset, unit),
            )
        values = np.asarray(values)
        if values.dtype.kind in "uif" and (finite_values := values[np.isfinite(values)]).size:
            yield float(np.median(finite_values)), unit


def _read_quantity(file: h5py.File, name: str) -> float | None:
    """Return the first positive value of the quantity `name`, in metres or eV, or None."""
    values = (
        to_positive_float(value * _UNIT_SCALES.get(unit, 0))
        for value, unit in _iter_quantities(file, name)
    )
    return next(filter(None, values), None)


def read_header(file: h5py.File) -> dict[str, Any]:
    """Return the keyword arguments for Metadata that `file` provides."""
    pixel_m, energy = _read_quantity(file, "pixel_m"), _read_quantity(file, "energy_ev")
    wavelength = _read_quantity(file, "wavelength_m")
    beam_centre = [
        value * _LENGTH_UNIT_SCALES[unit] / pixel_m
        if unit in _LENGTH_UNIT_SCALES and pixel_m
        else value
        for name in ("beam_x", "beam_y")
        for value, unit in list(_iter_quantities(file, name))[:1]
    ]
    return {
        "detector": next(
            filter(None, (read_text(file, path) for path in _DETECTOR_NAME_PATHS)), None
        ),
        "saturation": next(
            (to_positive_float(value) for value, _ in _iter_quantities(file, "saturation")), None
        ),
        "beam_px": tuple(beam_centre) if len(beam_centre) == 2 and any(beam_centre) else None,
        "pixel_m": pixel_m,
        "distance_m": _read_quantity(file, "distance_m"),
        "wavelength_a": wavelength * 1e10 if wavelength else energy and EV_ANGSTROM / energy,
    }


def find_standard_columns(file: h5py.File) -> dict[str, Column]:
    """Return columns for the photon energy and the distance, where `file` has them per frame."""
    columns = {}
    for field, name in (
        ("photon_energy_ev", "wavelength_m"),
        ("photon_energy_ev", "energy_ev"),
        ("distance_m", "distance_m"),
    ):
        for path, unit in reversed(_QUANTITY_PATHS[name]):
            dataset = None if path.startswith("@") else get_dataset(file, path)
            if dataset is None or dataset.ndim != 1 or dataset.dtype.kind not in "uif":
                continue
            if (scale := _UNIT_SCALES.get(_read_unit(dataset, unit))) and name == "wavelength_m":
                columns[field] = Column(path, EV_ANGSTROM / 1e10 / scale, is_reciprocal=True)
            elif scale:
                columns[field] = Column(path, scale)
    return columns


def read_embedded_mask(
    file: h5py.File,
    frames_path: str,
    channel: str,
    infer_bad: Callable[[np.ndarray, str], np.ndarray],
) -> np.ndarray | None:
    """Return the fixed mask of the dataset `frames_path`; True = bad.

    `infer_bad` is given the values and name of a mask whose polarity no format defines.
    """
    sibling = frames_path.rpartition("/")[0] + "/mask"
    candidates: list[tuple[str, int | None]] = [
        (f"{group}/pixel_mask".replace("%", channel), 0xFFFF) for group in _PIXEL_MASK_GROUPS
    ]
    if sibling != frames_path:
        candidates.append((sibling, CXI_BAD_BITS if frames_path.startswith("/entry_") else None))
    for name, bad_bits in candidates:
        mask = get_dataset(file, name)
        if mask is None or mask.dtype.kind not in "buif" or mask.size > MAX_PIXELS:
            continue
        data = get_dataset(file, frames_path)
        if mask.ndim >= 2 and (mask.ndim == 2 or (data is not None and mask.ndim < data.ndim)):
            values = mask[()].reshape(-1, mask.shape[-1])
            if bad_bits is None:
                return infer_bad(values, name)
            return (values.astype(np.uint32) & bad_bits) != 0
    return None
