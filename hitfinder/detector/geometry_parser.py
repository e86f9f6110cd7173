"""The parser of CrystFEL geometry files. It ignores unknown keys and rejects ambiguous values."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import sqrt
from pathlib import Path
from typing import TypeVar

from hitfinder.detector.geometry import BadRegion, Dim, Geometry, GeometryPanel, MaskRule, Quantity
from hitfinder.detector.geometry_values import GeometryLine
from hitfinder.errors import InputError

__all__ = ["MAX_PANELS", "find_adjacent_geometry", "read_geometry"]

T = TypeVar("T")
LinesByKey = dict[str, GeometryLine]

MAX_CHARACTERS = 8 * 2**20
MAX_LINE_LENGTH = 20_000  # a group of every panel is one line
MAX_VALUE_LENGTH = 1024
MAX_PANELS = 4096

_LENGTH_UNITS = {"m": 1.0, "mm": 1e-3}
_REQUIRED_PANEL_KEYS = ("min_fs", "max_fs", "min_ss", "max_ss", "fs", "ss", "corner_x", "corner_y")
_LEGACY_KEYS = {
    "mask": "mask0_data",
    "mask_file": "mask0_file",
    "mask_good": "mask0_goodbits",
    "mask_bad": "mask0_badbits",
}
_PANEL_KEY = re.compile(
    "|".join(_REQUIRED_PANEL_KEYS) + r"|res|coffset|data|dim\d|adu_per_(photon|ev)|max_adu|no_index"
    r"|flag_(lessthan|morethan|equal)|mask_edge_pixels|mask[0-7]_(data|file|goodbits|badbits)"
    r"|saturation_map(_file)?"
)
_GLOBAL_KEY = re.compile(r"clen|photon_energy|wavelength|detector_shift_[xy]")
_PASSTHROUGH_KEY = re.compile(
    r"(rigid_)?group_.*|bandwidth|photon_energy_bandwidth|electron_voltage"
)
_UNUSED_KEY = re.compile(r"badrow_direction|peak_list(_type)?|peak_info_location")
_REGION_KEY = re.compile(r"(min|max)_(fs|ss|x|y)|panel|dim\d")


def find_adjacent_geometry(path: Path) -> Path | None:
    """Return the `.geom` file with the directory and stem of the input `path`, or None."""
    geometry_path = path.parent / f"{path.stem}.geom"
    return geometry_path if geometry_path.is_file() else None


def read_geometry(path: Path) -> Geometry:
    """Return the geometry in the CrystFEL geometry file, or stream file header, at `path`.

    Raises InputError, with the line number, if a value is invalid or ambiguous.
    """
    sections = _Sections()
    for line in _read_lines(path):
        sections.add_line(line)
    if not sections.panels:
        raise InputError(f"{path} defines no panel; give a CrystFEL geometry file, saved as UTF-8")
    sections.apply_late_defaults()
    clen, offsets = _parse_distances(sections)
    notes = [f"{path}: ignored {', '.join(sections.ignored[:8])}."] if sections.ignored else []
    panels = tuple(
        _parse_panel(name, keys, offsets[name]) for name, keys in sections.panels.items()
    )
    for panel in panels:
        if len(panel.fixed_indices) != len(panels[0].fixed_indices):
            raise _get_first_line(sections.panels[panel.name]).create_error(
                f"give panel {panel.name} as many fixed dimN indices as panel {panels[0].name}"
            )
    return Geometry(
        path,
        panels,
        tuple(_parse_bad_region(keys, sections) for keys in sections.regions.values()),
        clen,
        _parse_optional(sections.global_keys, "photon_energy", _parse_photon_energy),
        _parse_wavelength(sections.global_keys),
        (_parse_shift(sections.global_keys, "x"), _parse_shift(sections.global_keys, "y")),
        tuple((line.key, line.text) for line in sections.passthrough_keys.values()),
        tuple(notes),
    )


def _read_lines(path: Path) -> Iterator[GeometryLine]:
    """Yield the lines of the geometry at `path`, without comments and blank lines.

    Raises InputError if the file is unreadable, too large or not UTF-8.
    """
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    before, marker, rest = text.partition("----- Begin geometry file -----")
    if marker:
        text = "\n" * before.count("\n") + rest.partition("----- End geometry file")[0]
    if len(text) > MAX_CHARACTERS or "\0" in text:
        raise InputError(f"{path} is not UTF-8 text of up to 8 MB; give a CrystFEL geometry file")
    for line_number, line_text in enumerate(text.split("\n"), 1):
        content = line_text[:MAX_LINE_LENGTH].partition(";")[0].strip()
        if content and not content.startswith("#"):
            key, _, value = content.partition("=")
            value = value.strip().strip("\"'")
            yield GeometryLine(path, line_number, key.strip(), value)


@dataclass
class _Sections:
    """The lines of a geometry file, grouped into global keys, defaults, panels and bad regions."""

    global_keys: LinesByKey = field(default_factory=dict)
    passthrough_keys: LinesByKey = field(default_factory=dict)
    defaults: LinesByKey = field(default_factory=dict)
    unused_defaults: LinesByKey = field(default_factory=dict)
    panels: dict[str, LinesByKey] = field(default_factory=dict)
    regions: dict[str, LinesByKey] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)

    def add_line(self, line: GeometryLine) -> None:
        """Add `line` to the group that its key belongs to, or record it in `ignored`."""
        name, _, key = (part.strip() for part in line.key.rpartition("/"))
        key = _LEGACY_KEYS.get(key.lower(), key.lower())
        if _PASSTHROUGH_KEY.fullmatch(key) and not name:
            self.passthrough_keys[key] = line
            return
        if not line.text or len(line.text) > MAX_VALUE_LENGTH:
            first_word = re.split(r"[\s:,]", line.key)[0].rpartition("/")[2].lower()
            first_word = _LEGACY_KEYS.get(first_word, first_word)
            if _PANEL_KEY.fullmatch(first_word) or _GLOBAL_KEY.fullmatch(first_word):
                raise line.create_error("write it as key = value, or start a comment with ;")
            self.ignored.append(f"line {line.number}")
            return
        # Flag keys can repeat, so their storage key includes the value.
        storage_key = f"{key} {line.text}" if key.startswith("flag_") else key
        if name.lower().startswith("bad") and _REGION_KEY.fullmatch(key):
            self.regions.setdefault(name, {})[key] = line
        elif name and not name.lower().startswith("bad") and self._is_panel_key(key):
            self._get_panel_keys(name, line)[storage_key] = line
        elif not name and _GLOBAL_KEY.fullmatch(key):
            self.global_keys[key] = line
        elif not name and _PANEL_KEY.fullmatch(key):
            self.defaults[storage_key] = self.unused_defaults[storage_key] = line
        elif not _UNUSED_KEY.fullmatch(key):
            self.ignored.append(f"{line.key[:40]!r} on line {line.number}")

    @staticmethod
    def _is_panel_key(key: str) -> bool:
        return key == "clen" or bool(_PANEL_KEY.fullmatch(key))

    def _get_panel_keys(self, name: str, line: GeometryLine) -> LinesByKey:
        """Return the lines of the panel `name`. A new panel is added, with the current defaults.

        Raises InputError for `line` if there are too many panels or keys.
        """
        if name not in self.panels:
            if len(self.panels) == MAX_PANELS:
                raise line.create_error(f"use at most {MAX_PANELS} panels")
            self.panels[name] = dict(self.defaults)
            self.unused_defaults.clear()
        if len(self.panels[name]) > 100:
            raise line.create_error("use at most 16 flags")
        return self.panels[name]

    def apply_late_defaults(self) -> None:
        """Apply defaults that follow the last panel to all panels. A conflict is an InputError."""
        for storage_key, line in self.unused_defaults.items():
            for keys in self.panels.values():
                if (earlier_line := keys.setdefault(storage_key, line)).text != line.text:
                    raise line.create_error(
                        f"it follows the last panel and contradicts line {earlier_line.number}; "
                        "remove one of the two"
                    )


def _parse_optional(keys: LinesByKey, key: str, parse: Callable[[GeometryLine], T]) -> T | None:
    """Return `parse(keys[key])`, or None if `key` is absent."""
    return parse(keys[key]) if key in keys else None


def _get_first_line(keys: LinesByKey) -> GeometryLine:
    """Return the line of `keys` to cite in an error: the earliest, preferring non-default ones."""
    return min(keys.values(), key=lambda line: ("/" not in line.key, line.number))


def _parse_clen(line: GeometryLine) -> Quantity:
    """Return the camera length in `line`. A number above 30 must have a unit."""
    clen = line.parse_quantity(_LENGTH_UNITS, "m", "mm")
    if abs(clen.value or 0) > 30 and not line.text.lower().endswith("m"):
        raise line.create_error("a bare number means metres, which seems too far; add m or mm")
    return clen


def _parse_photon_energy(line: GeometryLine) -> Quantity:
    """Return the photon energy in `line`. A number below 100 must have a unit."""
    energy = line.parse_quantity({"eV": 1.0, "keV": 1e3}, "eV", "eV")
    if 0 < (energy.value or 0) < 100 and not line.text.lower().endswith("ev"):
        raise line.create_error("a bare number means eV, which seems too low; add eV or keV")
    return energy


def _parse_shift(global_keys: LinesByKey, axis: str) -> Quantity | None:
    return _parse_optional(
        global_keys,
        f"detector_shift_{axis}",
        lambda line: line.parse_quantity(_LENGTH_UNITS, "m", "m"),
    )


def _parse_wavelength(global_keys: LinesByKey) -> Quantity | None:
    units = {"A": 1.0, "Å": 1.0, "nm": 10.0, "m": 1e10}
    return _parse_optional(
        global_keys, "wavelength", lambda line: line.parse_quantity(units, None, None)
    )


def _parse_distances(sections: _Sections) -> tuple[Quantity | None, dict[str, float]]:
    """Return the first panel's camera length, and each panel's difference from it in metres.

    The differences are non-zero only if `sections` has a `clen` per panel, as old files do.
    """
    lines = {
        name: keys.get("clen", sections.global_keys.get("clen"))
        for name, keys in sections.panels.items()
    }
    panel_clens = {name: (line, _parse_clen(line)) for name, line in lines.items() if line}
    offsets = dict.fromkeys(lines, 0.0)
    common_clen = next(iter(panel_clens.values()))[1] if panel_clens else None
    for name, (line, clen) in panel_clens.items():
        if common_clen and clen != common_clen:
            if clen.value is None or common_clen.value is None:
                raise line.create_error(
                    "give all panels one clen, and their differences as coffset"
                )
            offsets[name] = clen.value - common_clen.value
    return common_clen, offsets


def _parse_bounds(
    keys: LinesByKey, axis: str, parse: Callable[[GeometryLine], float]
) -> tuple[float, float]:
    """Return `min_{axis}` and `max_{axis}` of `keys`, each converted by `parse`.

    Raises InputError if the maximum is below the minimum.
    """
    low, high = parse(keys[f"min_{axis}"]), parse(keys[f"max_{axis}"])
    if high < low:
        raise keys[f"max_{axis}"].create_error(f"it is below min_{axis}; swap or correct the two")
    return low, high


def _parse_index_range(keys: LinesByKey, axis: str) -> tuple[int, int]:
    """Return the half-open range (start, stop) that `keys` give for `axis`."""
    low, high = _parse_bounds(keys, axis, GeometryLine.parse_index)
    return int(low), int(high) + 1


def _parse_panel(name: str, keys: LinesByKey, offset_m: float) -> GeometryPanel:
    """Return the panel `name` from its `keys`, with `offset_m` added to its `coffset`.

    Raises InputError if a key is missing, or fs and ss are parallel.
    """
    if missing_keys := [key for key in _REQUIRED_PANEL_KEYS if key not in keys]:
        raise _get_first_line(keys).create_error(
            f"panel {name} also needs {', '.join(missing_keys)}"
        )
    fs, ss = keys["fs"].parse_direction(), keys["ss"].parse_direction()
    dot_product = sum(a * b for a, b in zip(fs, ss, strict=True))
    if abs(dot_product) >= 0.999 * sqrt(sum(a * a for a in fs) * sum(b * b for b in ss)):
        raise keys["ss"].create_error("it is parallel to fs; correct one of the two")
    saturation_map = None
    if "saturation_map" in keys and "saturation_map_file" in keys:
        saturation_map = keys["saturation_map_file"].parse_path(), keys["saturation_map"].text
    return GeometryPanel(
        name,
        _parse_index_range(keys, "ss"),
        _parse_index_range(keys, "fs"),
        (keys["corner_x"].parse_float(), keys["corner_y"].parse_float()),
        fs,
        ss,
        res=_parse_optional(keys, "res", GeometryLine.parse_positive_float),
        coffset_m=(_parse_optional(keys, "coffset", GeometryLine.parse_float) or 0.0) + offset_m,
        data=_parse_optional(keys, "data", lambda line: line.text),
        dims=_parse_dims(keys),
        adu_per_photon=_parse_optional(keys, "adu_per_photon", GeometryLine.parse_positive_float),
        adu_per_ev=_parse_optional(keys, "adu_per_ev", GeometryLine.parse_positive_float),
        max_adu=_parse_optional(keys, "max_adu", _parse_max_adu),
        flags=tuple(
            (key.split()[0], line.parse_float())
            for key, line in keys.items()
            if key.startswith("flag_")
        ),
        masks=tuple(_parse_mask_rules(keys)),
        edge_pixels=_parse_optional(keys, "mask_edge_pixels", GeometryLine.parse_index) or 0,
        no_index=bool(_parse_optional(keys, "no_index", GeometryLine.parse_bool)),
        saturation_map=saturation_map,
    )


def _parse_max_adu(line: GeometryLine) -> float | None:
    return None if line.text.lower().lstrip("+") in ("inf", "infinity") else line.parse_float()


def _parse_dims(keys: LinesByKey) -> tuple[Dim, ...]:
    """Return the `dimN` values of `keys` in order, or () if they are incomplete but not needed."""
    names = sorted(key for key in keys if key.startswith("dim"))
    dims = tuple(keys[name].parse_dim() for name in names)
    in_order = names == [f"dim{index}" for index in range(len(names))]
    if in_order and dims.count("ss") == dims.count("fs") == 1:
        return dims
    if any(isinstance(dim, int) for dim in dims):
        raise keys[names[-1]].create_error("number the axes from dim0, with ss and fs once each")
    return ()  # without a fixed index the panel's position in the data does not depend on them


def _parse_mask_rules(keys: LinesByKey) -> Iterator[MaskRule]:
    """Yield a rule for each `maskN_*` group in a panel's `keys`, in the order of N."""
    for prefix in sorted({key[:5] for key in keys if re.match(r"mask\d", key)}):
        yield MaskRule(
            _parse_optional(keys, f"{prefix}_data", lambda line: line.text),
            _parse_optional(keys, f"{prefix}_file", GeometryLine.parse_path),
            _parse_optional(keys, f"{prefix}_goodbits", GeometryLine.parse_bits) or 0,
            _parse_optional(keys, f"{prefix}_badbits", GeometryLine.parse_bits) or 0,
        )


def _parse_bad_region(keys: LinesByKey, sections: _Sections) -> BadRegion:
    """Return the bad region that `keys` define. Its panel, if any, must be in `sections`."""
    bounds = {key for key in keys if key.startswith(("min_", "max_"))}
    for first_axis, second_axis in (("x", "y"), ("fs", "ss")):
        if bounds == {
            f"{end}_{axis}" for end in ("min", "max") for axis in (first_axis, second_axis)
        }:
            break
    else:
        raise _get_first_line(keys).create_error(
            "give the region min_ and max_ of x and y, or of fs and ss"
        )
    panel = _parse_optional(keys, "panel", lambda line: line.text)
    if panel is not None and panel not in sections.panels:
        raise keys["panel"].create_error("name one of the file's panels")
    dims = (keys[key].parse_dim() for key in sorted(keys) if key.startswith("dim"))
    fixed_indices = tuple(dim for dim in dims if isinstance(dim, int))
    ranges = (
        _parse_bounds(keys, first_axis, GeometryLine.parse_float),
        _parse_bounds(keys, second_axis, GeometryLine.parse_float),
    )
    return BadRegion(first_axis == "x", *ranges, panel, fixed_indices)
