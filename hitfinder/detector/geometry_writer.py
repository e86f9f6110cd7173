"""Writes the geometry file with which CrystFEL reads the stored frames and their peak lists."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hitfinder.detector.geometry import Geometry, GeometryPanel, Vector
from hitfinder.detector.setup import EV_ANGSTROM, Setup

__all__ = ["DataLocations", "format_geometry"]

KeyValue = tuple[str, object]

_MAX_FLAG_VALUE = 2**31 - 128  # the largest float32 that fits an int32
_MAX_FLAG_COUNT = 16  # CrystFEL refuses a geometry with more for one panel


@dataclass(frozen=True, slots=True)
class DataLocations:
    """The dataset paths in a CXI file, or the keys in a message, that a geometry file refers to."""

    data: str
    peaks: str
    mask: str | None
    fields: Mapping[str, str]
    frame_mask: str | None = None

    @property
    def is_file(self) -> bool:
        return self.data.startswith("/")


def format_geometry(
    geometry: Geometry, panels: Sequence[GeometryPanel], setup: Setup, locations: DataLocations
) -> str:
    """Return the text of a CrystFEL geometry file for 2D frames stored at `locations`.

    `panels` are those of `geometry`, with their rows on the slab. `setup` gives the flag values,
    and the gain and beam parameters that `geometry` lacks.
    """
    lines = ["; Written by hitfinder for the frames that it kept.", ""]
    global_entries = [
        *_get_beam_entries(geometry, setup, locations),
        *_get_layout_entries(locations),
        *_get_flag_entries(setup),
    ]
    lines += [
        f"{key} = {value}" if value else f"; {key} is unknown" for key, value in global_entries
    ]
    # A per-frame distance is the mean over the panels, so it already includes the mean coffset.
    common_offset = 0.0 if geometry.distance_m is not None else geometry.coffset_m
    for panel in panels:
        panel_entries = [
            *_get_position_entries(panel, setup, common_offset),
            *_get_gain_entries(panel, setup),
        ]
        lines += ["", *(f"{panel.name}/{key} = {value}" for key, value in panel_entries)]
    lines += [
        "",
        *(f"{key} = {value}" for key, value in geometry.passthrough_lines if "group" in key),
    ]
    return "\n".join(lines).rstrip() + "\n"


def _format_number(value: float, sign: bool = False) -> str:
    """Return `value` without an exponent, which CrystFEL rejects in a direction.

    `sign` adds a plus sign to a positive value.
    """
    return np.format_float_positional(value, precision=12, trim="-", sign=sign)


def _format_direction(vector: Vector) -> str:
    terms = zip(vector, "xyz" if vector[2] else "xy", strict=False)
    return " ".join(_format_number(magnitude, sign=True) + axis for magnitude, axis in terms)


def _get_beam_entries(
    geometry: Geometry, setup: Setup, locations: DataLocations
) -> Iterator[KeyValue]:
    """Yield the photon energy, camera length, detector shift and global pass-through entries.

    Each value comes from `geometry`, or else a per-frame field in `locations`, or else `setup`. It
    is None if none of them has it.
    """

    def format_quantity(
        geometry_value: float | None, field: str, default_value: float | None, unit: str
    ) -> str | None:
        if geometry_value is None and field in locations.fields:
            return f"{locations.fields[field]} {unit}"
        value = default_value if geometry_value is None else geometry_value
        return None if value is None else f"{_format_number(value)} {unit}"

    geometry_ev, default_ev = (
        EV_ANGSTROM / wavelength if wavelength else None
        for wavelength in (geometry.wavelength_a, setup.wavelength_a)
    )
    if not any(key.lower() == "electron_voltage" for key, _ in geometry.passthrough_lines):
        yield "photon_energy", format_quantity(geometry_ev, "photon_energy_ev", default_ev, "eV")
    clen = geometry.clen.value if geometry.clen else None
    yield "clen", format_quantity(clen, "distance_m", setup.distance_m, "m")
    for axis, shift in zip("xy", geometry.shift, strict=True):
        if shift:
            yield (
                f"detector_shift_{axis}",
                format_quantity(shift.value, f"shift_{axis}_m", None, "m"),
            )
    yield from ((key, value) for key, value in geometry.passthrough_lines if "group" not in key)


def _get_layout_entries(locations: DataLocations) -> Iterator[KeyValue]:
    """Yield the entries that give the axes, and the `locations` of the pixels, peaks and masks."""
    yield "data", locations.data
    dims = ("%", "ss", "fs") if locations.is_file else ("ss", "fs")
    yield from ((f"dim{index}", dim) for index, dim in enumerate(dims))
    yield "peak_list", locations.peaks
    if locations.is_file:
        yield "peak_list_type", "cxi"
    if locations.mask:
        yield from (("mask", locations.mask), ("mask_good", "0x0"), ("mask_bad", "0xffff"))
    if locations.frame_mask:
        yield from (("mask1_data", locations.frame_mask), ("mask1_badbits", "0xff"))


def _get_flag_entries(setup: Setup) -> Iterator[KeyValue]:
    """Yield the `flag_*` entries that mark the invalid pixel values of `setup`.

    CrystFEL reads each value as a float32 and stores it as an int32, so values are limited to
    integers that both types can hold.
    """
    low, high = setup.valid_range
    if setup.dtype.kind == "u":
        high = min(high, np.iinfo(setup.dtype).max - 2)
    elif setup.dtype.kind == "i" and (setup.gain, setup.offset) == (1, 0):
        low = max(low, 0)  # a counting detector's negative values are flags
    elif setup.dtype.kind == "i":
        low = max(low, np.iinfo(setup.dtype).min + 1)  # the minimum is the fill value
    equal_values = []
    for value in setup.flag_values:
        if value > _MAX_FLAG_VALUE:
            high = min(high, value)
        elif value < -_MAX_FLAG_VALUE:
            low = max(low, value)
        elif float(value).is_integer():  # a fraction would be truncated, and flag other pixels
            equal_values.append(value)
    # Limits are rounded outward, since truncation could flag valid pixels.
    if np.isfinite(low):
        yield "flag_lessthan", _format_number(max(np.floor(low), -_MAX_FLAG_VALUE))
    if np.isfinite(high):
        yield "flag_morethan", _format_number(min(np.ceil(high), _MAX_FLAG_VALUE))
    yield from (
        ("flag_equal", _format_number(value)) for value in equal_values[: _MAX_FLAG_COUNT - 2]
    )


def _get_position_entries(
    panel: GeometryPanel, setup: Setup, common_offset: float
) -> Iterator[KeyValue]:
    """Yield the index ranges and lab position of `panel`, with `common_offset` off its coffset."""
    for axis, (start, stop) in (("fs", panel.columns), ("ss", panel.rows)):
        yield from ((f"min_{axis}", start), (f"max_{axis}", stop - 1))
    yield from (("fs", _format_direction(panel.fs)), ("ss", _format_direction(panel.ss)))
    yield from (
        ("corner_x", _format_number(panel.corner[0])),
        ("corner_y", _format_number(panel.corner[1])),
    )
    if res := panel.res or (setup.pixel_m and 1 / setup.pixel_m):
        yield "res", _format_number(res)
    yield "coffset", _format_number(panel.coffset_m - common_offset)
    if panel.no_index:
        yield "no_index", 1


def _get_gain_entries(panel: GeometryPanel, setup: Setup) -> Iterator[KeyValue]:
    """Yield the gain and saturation entries of `panel`, with defaults from `setup`."""
    if setup.correction and setup.correction.in_kev:
        yield "adu_per_eV", "0.001"
        if setup.saturation:
            yield "max_adu", _format_number(setup.saturation)
        return
    if panel.adu_per_ev:
        yield "adu_per_eV", _format_number(panel.adu_per_ev)
    else:
        yield "adu_per_photon", _format_number(panel.adu_per_photon or setup.gain or 1)
    if saturation := panel.max_adu or setup.saturation:
        yield "max_adu", _format_number(saturation)
    if panel.saturation_map and not panel.fixed_indices:
        yield "saturation_map_file", panel.saturation_map[0].resolve()
        yield "saturation_map", panel.saturation_map[1]
