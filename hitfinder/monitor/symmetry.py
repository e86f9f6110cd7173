"""The space group and unit cell in which a stream's reflections are merged."""

import gemmi
import numpy as np

from hitfinder.errors import InputError
from hitfinder.monitor.crystfel_stream import Crystal

__all__ = [
    "are_cells_similar",
    "compute_reduced_cell",
    "find_space_group",
    "get_rotation_matrices",
    "symmetrize_cell",
]

_HOLOHEDRIES = {
    "triclinic": "-1",
    "monoclinic": "2/m",
    "orthorhombic": "mmm",
    "tetragonal": "4/mmm",
    "rhombohedral": "-3m",
    "hexagonal": "6/mmm",
    "cubic": "m-3m",
}
_TOLERANCE = np.array([0.05, 0.05, 0.05, 0, 0, 0]), np.array([0, 0, 0, 3, 3, 3])


def find_space_group(name: str | None, crystal: Crystal) -> gemmi.SpaceGroup:
    """Return the space group for merging `crystal`. Raises InputError if `name` does not fit.

    `name` is a space group, a point group in CrystFEL's notation, or None for the holohedry of the
    crystal's lattice.
    """
    centering = crystal.centering
    symbol = name or ("-3m" if centering == "H" else _HOLOHEDRIES.get(crystal.lattice, "-1"))
    if symbol[:1].upper() in tuple("PABCIFRH"):
        candidates = [f"{symbol}:R"] * (crystal.lattice == "rhombohedral") + [symbol]
    else:
        candidates = _list_symbol_candidates(symbol, crystal)
    for candidate in candidates:
        if group := gemmi.find_spacegroup_by_name(candidate):
            return group
    raise InputError(
        f"{symbol!r} is not a symmetry of a {crystal.lattice} {centering} lattice; "
        "give a space group such as P43212, or a point group such as 4/mmm"
    )


def _list_symbol_candidates(point_group: str, crystal: Crystal) -> list[str]:
    """Return symbols of the symmorphic space group with `point_group` on `crystal`'s lattice."""
    symbol, _, suffix = point_group.replace(" ", "").partition("_")
    if symbol in ("2", "m", "2/m"):
        axis = suffix.removeprefix("ua") or crystal.unique_axis
        axis = axis if axis in ("a", "b", "c") else "b"
        symbol = " ".join(symbol if axis_name == axis else "1" for axis_name in "abc")
    if crystal.centering in ("H", "R"):
        symbol = {"321": "32", "-3m1": "-3m"}.get(symbol, symbol)
        return [f"R {symbol}:{crystal.centering}"]
    return [f"{crystal.centering} {symbol}"]


def get_rotation_matrices(group: gemmi.SpaceGroup) -> np.ndarray:
    """Return the integer matrices R of `group`, such that `hkl @ R` is equivalent to `hkl`."""
    return np.array([op.rot for op in group.operations().sym_ops]) // gemmi.Op.DEN


def are_cells_similar(cell: np.ndarray, other: np.ndarray) -> bool:
    """Return True if `cell` is within 5% of the lengths and 3° of the angles of `other`."""
    relative, absolute = _TOLERANCE
    return bool((np.abs(cell - other) <= relative * other + absolute).all())


def compute_reduced_cell(crystal: Crystal) -> np.ndarray:
    """Return the three edges and the volume of the Niggli cell of `crystal`.

    Unlike its cell parameters, these do not depend on the setting that the indexer chose.
    """
    # CrystFEL's R is a primitive rhombohedral cell, and its H is what gemmi calls R.
    centering = {"H": "R"}.get(crystal.centering) or (
        crystal.centering if crystal.centering in tuple("ABCIF") else "P"
    )
    vector = gemmi.GruberVector(gemmi.UnitCell(*crystal.cell), centering)
    vector.niggli_reduce()
    cell = vector.get_cell()
    return np.array([*sorted(cell.parameters[:3]), cell.volume])


def symmetrize_cell(cell: np.ndarray, group: gemmi.SpaceGroup) -> gemmi.UnitCell:
    """Return the cell nearest to `cell` that has exactly the symmetry of `group`.

    Equivalent reflections then have the same resolution. Raises InputError if the result is not
    similar to `cell`.
    """
    lengths, (alpha, beta, gamma) = cell[:3], np.cos(np.radians(cell[3:]))
    cosines = np.array([[1, gamma, beta], [gamma, 1, alpha], [beta, alpha, 1]])
    rotations = get_rotation_matrices(group)
    metric = (
        rotations.transpose(0, 2, 1) @ (np.outer(lengths, lengths) * cosines) @ rotations
    ).mean(0)
    lengths = np.sqrt(metric.diagonal())
    cosines = metric / np.outer(lengths, lengths)
    symmetric_cell = np.array([*lengths, *np.degrees(np.arccos(cosines[[1, 0, 0], [2, 2, 1]]))])
    if np.linalg.det(metric) <= 0 or not are_cells_similar(cell, symmetric_cell):
        cell_text = " ".join(f"{value:.1f}" for value in cell)
        raise InputError(
            f"the crystals' cell ({cell_text}) cannot have the symmetry {group.hm}; "
            "give the symmetry that they were indexed in"
        )
    return gemmi.UnitCell(*symmetric_cell.round(9))
