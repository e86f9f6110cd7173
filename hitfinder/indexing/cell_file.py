"""Reads CrystFEL cell files and the CRYST1 record of PDB files, and writes cell files."""

import re
from math import degrees
from pathlib import Path

import gemmi

from hitfinder.errors import InputError
from hitfinder.indexing.unit_cell import UnitCell, create_unit_cell

__all__ = ["format_cell_file", "read_cell_file"]

_HEADER = "CrystFEL unit cell file version 1.0"
_MAX_CHARACTERS = 2**23  # CRYST1 precedes the atoms, and a stream's cell precedes its chunks
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_LENGTH_UNITS = {"A": 1.0, "Å": 1.0, "\N{ANGSTROM SIGN}": 1.0, "angstrom": 1.0, "nm": 10.0}
_ANGLE_UNITS = {"deg": 1.0, "°": 1.0, "degrees": 1.0, "rad": degrees(1)}
_PARAMETER_KEYS = ("a", "b", "c", "al", "be", "ga")
_SYMMETRY_KEYS = ("lattice_type", "centering", "unique_axis")
_KEY_ALIASES = {"alpha": "al", "beta": "be", "gamma": "ga", "centring": "centering"}


def read_cell_file(path: Path) -> UnitCell:
    """Return the cell in a CrystFEL cell file, a stream's header or a PDB file.

    Raises InputError with the path, and the line where one is at fault.
    """
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_CHARACTERS)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    try:
        if "\0" in text:
            raise InputError("it is not UTF-8 text; give a CrystFEL cell file or a PDB file")
        if record := re.search(r"(?im)^[^\S\n]*CRYST1(.*)", text):
            return _parse_cryst1(record[1])
        return _parse_crystfel_cell(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def format_cell_file(cell: UnitCell) -> str:
    """Return `cell` in the exact spelling that CrystFEL requires."""
    lines = [_HEADER, "", f"lattice_type = {cell.lattice_type}", f"centering = {cell.centering}"]
    if cell.unique_axis != "*":
        lines.append(f"unique_axis = {cell.unique_axis}")
    for key, value in zip(_PARAMETER_KEYS, cell.parameters, strict=True):
        lines.append(f"{key} = {value:.4f} {'A' if len(key) == 1 else 'deg'}")
    return "\n".join(lines) + "\n"


def _parse_cryst1(record: str) -> UnitCell:
    """Return the cell in `record`, the values of a PDB CRYST1 line. Raises InputError."""
    # Split on white space and not by column, since this record is often typed or pasted.
    words = record.split()
    if len(words) < 7 or not all(re.fullmatch(_NUMBER, word) for word in words[:6]):
        raise InputError(
            f"its CRYST1 record is {record.strip()[:80]!r}; it needs three edges and three angles "
            "with decimal points, then the space group"
        )
    a, b, c, alpha, beta, gamma = map(float, words[:6])
    symbol = record.split(None, 6)[6].strip()
    # The optional last column is Z. Where it stands apart, it cannot be part of the symbol.
    names = re.sub(r"\s{2,}\d+$", "", symbol), re.sub(r"\s*\d{1,3}$", "", symbol)
    for name in names:
        is_symbol = name[:1].isalpha() and name.isascii()
        if is_symbol and (group := gemmi.find_spacegroup_by_name(name, alpha, gamma)):
            break
    else:
        raise InputError(
            f"its CRYST1 record has the unknown space group {symbol[:40]!r}; "
            "write it as in P 43 21 2"
        )
    lattice_type, centering = group.crystal_system_str(), group.hm[0]
    if lattice_type == "trigonal":
        lattice_type = "hexagonal"  # `create_unit_cell` recognises rhombohedral axes
    unique_axis = group.monoclinic_unique_axis() if lattice_type == "monoclinic" else "c"
    parameters = a, b, c, alpha, beta, gamma
    return create_unit_cell(parameters, lattice_type, centering, unique_axis, group.xhm())


def _parse_crystfel_cell(text: str) -> UnitCell:
    """Return the cell in `text`, a CrystFEL cell file or stream header. Raises InputError."""
    before, marker, rest = text.partition("----- Begin unit cell -----")
    if marker:
        text = "\n" * before.count("\n") + rest.partition("----- End unit cell")[0]
    entries: dict[str, tuple[int, str]] = {}
    unknown_keys = []
    for number, line in enumerate(text.split("\n"), 1):
        key, separator, value = re.split("[;#]", line)[0].partition("=")
        key, value = key.strip().lower(), value.strip().strip("\"'")
        key = _KEY_ALIASES.get(key, key)
        if key in (*_PARAMETER_KEYS, *_SYMMETRY_KEYS):
            if entries.setdefault(key, (number, value))[1] != value:
                raise InputError(f"lines {entries[key][0]} and {number} both set {key}; remove one")
        elif separator or key.startswith(_SYMMETRY_KEYS):
            unknown_keys.append((number, key))
    if not entries.keys() & set(_PARAMETER_KEYS):
        raise InputError(
            "it holds no unit cell; give a CrystFEL cell file or a PDB file with CRYST1"
        )
    if unknown_keys:  # a misspelt centering would silently select another lattice
        number, key = unknown_keys[0]
        raise InputError(
            f"line {number} has the unknown key {key[:40]!r}; write key = value with one of "
            f"{', '.join((*_SYMMETRY_KEYS, *_PARAMETER_KEYS))}"
        )
    if missing := [key for key in _PARAMETER_KEYS if key not in entries]:
        raise InputError(f"it lacks {', '.join(missing)}; indexing needs all six cell parameters")
    a, b, c, alpha, beta, gamma = (_parse_quantity(key, *entries[key]) for key in _PARAMETER_KEYS)
    lattice_type, centering, unique_axis = (
        entries[key][1].lower() if key in entries else default
        for key, default in zip(_SYMMETRY_KEYS, ("triclinic", "p", "*"), strict=True)
    )
    parameters = a, b, c, alpha, beta, gamma
    return create_unit_cell(
        parameters, lattice_type, centering.upper(), unique_axis.replace("?", "*")
    )


def _parse_quantity(key: str, line_number: int, value: str) -> float:
    """Return the `value` of parameter `key` in ångström or degrees."""
    units, examples = (_LENGTH_UNITS, "A or nm") if len(key) == 1 else (_ANGLE_UNITS, "deg or rad")
    scales = {name.lower(): scale for name, scale in units.items()}
    match = re.fullmatch(rf"({_NUMBER})\s*(\S+)", value[:80])
    if not match or match[2].lower() not in scales:
        raise InputError(
            f"line {line_number} sets {key} to {value[:40]!r}; write a number with a decimal "
            f"point, then its unit, {examples}"
        )
    return float(match[1]) * scales[match[2].lower()]
