"""Parsing of the values in a geometry file: numbers, units, directions and paths."""

import re
from dataclasses import dataclass
from math import isfinite
from pathlib import Path

from hitfinder.detector.geometry import Dim, Quantity, Vector
from hitfinder.errors import InputError

__all__ = ["GeometryLine"]

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_DIRECTION_TERM = re.compile(rf"([+-]?)({_NUMBER})?\*?([xyz])")
_NUMBER_WITH_UNIT = re.compile(rf"([+-]?{_NUMBER})\s*([^\W\d]*)")


@dataclass(frozen=True, slots=True)
class GeometryLine:
    """One `key = text` line. The `parse_*` methods raise InputError with its path and number."""

    path: Path
    number: int
    key: str
    text: str

    def create_error(self, advice: str) -> InputError:
        """Return an InputError that quotes this line, followed by `advice` on how to correct it."""
        content = f"{self.key} = {self.text}" if self.text else self.key
        return InputError(f"{self.path}, line {self.number} ({content[:80]!r}): {advice}")

    @property
    def _normalised_text(self) -> str:
        return self.text.lower().replace("\N{MINUS SIGN}", "-")

    def parse_float(self) -> float:
        match = _NUMBER_WITH_UNIT.fullmatch(self._normalised_text)
        if not match or match[2]:
            raise self.create_error("write one number, with a decimal point and no separators")
        return self._parse_finite(match[1])

    def parse_positive_float(self) -> float:
        if self.parse_float() < 1e-30:
            raise self.create_error("write a number above zero")
        return self.parse_float()

    def parse_index(self) -> int:
        value = self.parse_float()
        if not value.is_integer() or not 0 <= value < 2**31:
            raise self.create_error("write a non-negative integer below 2**31")
        return int(value)

    def parse_bits(self) -> int:
        """Return the value as a bit mask of up to 63 bits. It may be decimal or hexadecimal."""
        if re.fullmatch(r"0x[0-9a-f]{1,16}|\d{1,19}", self._normalised_text):
            return int(self._normalised_text, 16 if "x" in self._normalised_text else 10) & (
                2**63 - 1
            )
        return self.parse_index()

    def parse_bool(self) -> bool:
        """Return the value as a boolean: true, yes, false, no, or a number, of which 0 is False."""
        words = {"true": True, "yes": True, "false": False, "no": False}
        return (
            words[self._normalised_text]
            if self._normalised_text in words
            else self.parse_float() != 0
        )

    def parse_dim(self) -> Dim:
        """Return the value of a `dimN` key: "%", "ss", "fs" or a fixed index."""
        return (
            self._normalised_text
            if self._normalised_text in ("%", "ss", "fs")
            else self.parse_index()
        )

    def parse_path(self) -> Path:
        """Return the value as a path, relative to the geometry file's directory.

        If the file exists only relative to the working directory, where CrystFEL looks, return that
        path instead.
        """
        given_path = Path(self.text)
        adjacent_path = self.path.parent / given_path
        return adjacent_path if adjacent_path.exists() or not given_path.exists() else given_path

    def parse_direction(self) -> Vector:
        """Return the (x, y, z) of a direction such as `+0.005x -0.999y`."""
        text = "".join(self._normalised_text.split())
        terms = _DIRECTION_TERM.findall(text)
        components = {
            axis: self._parse_finite(sign + (magnitude or "1")) for sign, magnitude, axis in terms
        }
        if (
            _DIRECTION_TERM.sub("", text)
            or len(components) != len(terms)
            or not any(components.values())
        ):
            raise self.create_error("write a direction such as +0.005x -0.999y")
        return components.get("x", 0.0), components.get("y", 0.0), components.get("z", 0.0)

    def parse_quantity(
        self, units: dict[str, float], number_unit: str | None, path_unit: str | None
    ) -> Quantity:
        """Return the value as a number or a dataset path, with the scale of its unit.

        `units` maps each allowed unit to its scale. `number_unit` and `path_unit` are the default
        units of the two forms; None makes the unit mandatory.
        """
        source: float | str
        if match := _NUMBER_WITH_UNIT.fullmatch(self._normalised_text):
            source, unit = self._parse_finite(match[1]), match[2] or number_unit
        elif re.match(r"[/a-z_]", self._normalised_text) and len(words := self.text.split()) <= 2:
            source, unit = words[0], words[1] if len(words) == 2 else path_unit
        else:
            raise self.create_error(
                "write a number with a decimal point, or a data path, then its unit"
            )
        scales = {name.lower(): scale for name, scale in units.items()}
        if unit is None or unit.lower() not in scales:
            raise self.create_error(f"give the unit as {' or '.join(units)}")
        return Quantity(source, scales[unit.lower()])

    def _parse_finite(self, text: str) -> float:
        if not isfinite(value := float(text)) or abs(value) > 1e30:
            raise self.create_error("the number is too large; correct it")
        return value
