"""An NXmx entry inside a CXI file, through which DIALS imports it. It links to the same pixels."""

from collections.abc import Mapping, Sequence
from math import hypot

import h5py
import numpy as np

from hitfinder.detector.setup import EV_ANGSTROM, Setup, to_positive_float

__all__ = ["write_nxmx"]

_SENSOR_THICKNESS_M = 450e-6  # DIALS requires a thickness, and CrystFEL geometry has none


def write_nxmx(
    pixels: h5py.Dataset, mask: h5py.Dataset, setup: Setup, fields: Sequence[Mapping[str, object]]
) -> None:
    """Add an NXmx entry that links to `pixels` and `mask` to their file.

    The geometry comes from `setup`, and a distance or wavelength that it lacks from the per-frame
    `fields`. Nothing is written if any of these is unknown. NeXus and CrystFEL use the same
    laboratory coordinates.
    """
    distances = [
        distance
        for frame_fields in fields
        if (distance := to_positive_float(frame_fields.get("distance_m")))
    ]
    distance = setup.distance_m or (float(np.median(distances)) if distances else None)
    energies = [to_positive_float(frame_fields.get("photon_energy_ev")) for frame_fields in fields]
    measured_wavelengths = [EV_ANGSTROM / energy for energy in energies if energy]
    default_wavelength = setup.wavelength_a or (
        float(np.median(measured_wavelengths)) if measured_wavelengths else None
    )
    if not (setup.beam_known and setup.pixel_m and distance and default_wavelength):
        return
    entry = _create_group(pixels.file, "entry", "NXentry")
    entry["definition"] = "NXmx"
    data = _create_group(entry, "data", "NXdata")
    data["data"], data.attrs["signal"] = pixels, "data"
    if setup.gain and setup.gain != 1:
        data["data_scale_factor"] = 1 / setup.gain
    sample = _create_group(entry, "sample", "NXsample")
    sample["name"], sample["depends_on"] = "unknown", "."
    instrument = _create_group(entry, "instrument", "NXinstrument")
    wavelengths = [EV_ANGSTROM / energy if energy else default_wavelength for energy in energies]
    beam = _create_group(instrument, "beam", "NXbeam")
    _create_dataset(
        beam,
        "incident_wavelength",
        wavelengths if measured_wavelengths else default_wavelength,
        units="angstrom",
    )
    detector = _create_group(instrument, "detector", "NXdetector")
    detector["pixel_mask"] = mask
    _write_response(detector, setup)
    _write_modules(detector, setup, setup.pixel_m, distance)


def _write_response(detector: h5py.Group, setup: Setup) -> None:
    """Write the sensor properties and the valid pixel range of `setup` to the `detector` group."""
    detector["sensor_material"] = "Silicon"
    _create_dataset(detector, "sensor_thickness", _SENSOR_THICKNESS_M, units="m", note="nominal")
    low, high = setup.valid_range
    high = min(high, setup.saturation or np.inf)
    if setup.dtype.kind == "u":
        detector["bit_depth_readout"] = 8 * setup.dtype.itemsize
        low, high = max(low, 0), min(high, np.iinfo(setup.dtype).max - 2)
    elif setup.dtype.kind == "i" and (setup.gain, setup.offset) == (1, 0):
        low = max(low, 0)  # a counting detector's negative values are flags
    for name, limit in (("underload_value", low), ("saturation_value", high)):
        if abs(limit) < 2**31:
            detector[name] = int(limit)


def _write_modules(detector: h5py.Group, setup: Setup, pixel_m: float, distance_m: float) -> None:
    """Write an NXdetector_module to `detector` for each panel of `setup`, at `distance_m`."""
    transformations = _create_group(detector, "transformations", "NXtransformations")
    distance_path = _create_translation(
        transformations, "distance", distance_m, (0, 0, 1), (0, 0, 0), "."
    )
    detector["depends_on"] = distance_path
    for panel_index, panel in enumerate(setup.panels):
        module = _create_group(detector, f"module_{panel_index:04}", "NXdetector_module")
        (top, bottom), (left, right) = panel.rows, panel.columns
        module["data_origin"], module["data_size"] = (top, left), (bottom - top, right - left)
        corner = panel.corner[0] * pixel_m, panel.corner[1] * pixel_m, 0
        for name, (x, y) in (("fast", panel.fs), ("slow", panel.ss)):
            step = hypot(x, y)
            direction = x / step, y / step, 0
            name = f"{name}_pixel_direction"
            _create_translation(module, name, step * pixel_m, direction, corner, distance_path)


def _create_translation(
    group: h5py.Group,
    name: str,
    length_m: float,
    vector: Sequence[float],
    offset_m: Sequence[float],
    depends_on: str,
) -> str:
    """Create the NeXus translation `name` of `length_m` along `vector`; return its HDF5 path."""
    return _create_dataset(
        group,
        name,
        length_m,
        units="m",
        transformation_type="translation",
        vector=np.array(vector, float),
        offset=np.array(offset_m, float),
        offset_units="m",
        depends_on=depends_on,
    ).name


def _create_group(parent: h5py.Group, name: str, nx_class: str) -> h5py.Group:
    group = parent.create_group(name)
    group.attrs["NX_class"] = nx_class
    return group


def _create_dataset(
    group: h5py.Group, name: str, value: object, **attributes: object
) -> h5py.Dataset:
    dataset = group.create_dataset(name, data=value)
    dataset.attrs.update(attributes)
    return dataset
