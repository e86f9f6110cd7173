"""Unit cells, and the tables that the search derives from their Bravais lattice."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import gemmi
import numpy as np

from hitfinder.errors import InputError

__all__ = [
    "LATTICE_TYPES",
    "CellParameters",
    "CellTables",
    "UnitCell",
    "build_cell_tables",
    "compute_cell_parameters",
    "create_unit_cell",
]

CellParameters = tuple[float, float, float, float, float, float]  # Å, then degrees

# For each lattice type: its letter in a solution file, the Hall symbol of its proper rotations with
# unique axis c, and the centerings that these rotations preserve.
_LATTICES = {
    "triclinic": ("a", "P 1", "PABCIF"),
    "monoclinic": ("m", "P 2", "PABCIF"),
    "orthorhombic": ("o", "P 2 2", "PABCIF"),
    "tetragonal": ("t", "P 4 2", "PI"),
    "rhombohedral": ("r", "P 3* 2", "R"),
    "hexagonal": ("h", "P 6 2", "PH"),
    "cubic": ("c", "P 4 2 3", "PIF"),
}
LATTICE_TYPES = tuple(_LATTICES)
_TYPES_WITH_UNIQUE_AXIS = ("monoclinic", "tetragonal", "hexagonal")
_MIN_EDGE_A, _MAX_EDGE_A = 2.0, 2000.0
# A histogram's peak values break the symmetry slightly; larger deviations are input errors.
_EDGE_TOLERANCE, _ANGLE_TOLERANCE_DEG = 0.01, 1.0


@dataclass(frozen=True, slots=True)
class UnitCell:
    """A conventional cell in CrystFEL's terms. `create_unit_cell` validates one."""

    parameters: CellParameters
    lattice_type: str  # one of LATTICE_TYPES
    centering: str  # P, A, B, C, I, F, R (rhombohedral axes) or H (hexagonal axes, obverse)
    unique_axis: str = "*"  # a, b or c; * where the lattice type has none
    space_group: str = ""  # known only from a PDB file

    @property
    def lattice_symbol(self) -> str:
        """The last column of a solution file, such as `tPc`."""
        return _LATTICES[self.lattice_type][0] + self.centering + self.unique_axis.strip("*")

    def replace_parameters(self, parameters: CellParameters) -> Self:
        return replace(self, parameters=parameters)


@dataclass(frozen=True, slots=True, eq=False)
class CellTables:
    """Vectors are rows in 1/Å, in a Cartesian frame that is fixed to the crystal."""

    basis: np.ndarray  # of the reduced primitive reciprocal lattice
    to_conventional: np.ndarray  # conventional reciprocal basis = to_conventional @ basis
    rotations: np.ndarray  # the lattice's proper rotations
    strains: np.ndarray  # the strains that keep the symmetry; the first is isotropic
    volume: float  # of the primitive cell, in Å³


def create_unit_cell(
    parameters: CellParameters,
    lattice_type: str,
    centering: str = "P",
    unique_axis: str = "*",
    space_group: str = "",
) -> UnitCell:
    """Return a cell whose `parameters` have exactly the symmetry of `lattice_type`.

    A `unique_axis` of `*` is inferred from `parameters`. Raises InputError for an impossible cell.
    """
    _check_parameters(parameters)
    if lattice_type not in _LATTICES:
        raise InputError(f"lattice_type is {lattice_type!r}; use one of {', '.join(_LATTICES)}")
    if lattice_type in ("rhombohedral", "hexagonal") and centering in ("R", "H"):
        # Both letters are in use for both settings, so the angles decide.
        has_hexagonal_axes = abs(parameters[5] - parameters[3]) > 15
        lattice_type, centering = (
            ("hexagonal", "H") if has_hexagonal_axes else ("rhombohedral", "R")
        )
    elif lattice_type == "rhombohedral" and centering == "P":
        centering = "R"
    if centering not in tuple(centerings := _LATTICES[lattice_type][2]):
        raise InputError(
            f"centering is {centering!r}; for {lattice_type} use {' or '.join(centerings)}"
        )
    if lattice_type not in _TYPES_WITH_UNIQUE_AXIS:
        axes = "*"
    elif centering == "H":
        axes = "c"
    elif unique_axis in ("a", "b", "c", "*"):
        axes = "bca" if unique_axis == "*" else unique_axis
    else:
        raise InputError(f"unique_axis is {unique_axis!r}; use a, b or c")
    cells = [UnitCell(parameters, lattice_type, centering, axis, space_group) for axis in axes]
    cell = min(cells, key=lambda cell: round(_measure_asymmetry(cell), 6))
    if _measure_asymmetry(cell) > 1:
        setting = f" with unique axis {axes}" if axes in ("a", "b", "c") else ""
        raise InputError(
            f"the cell {' '.join(f'{value:g}' for value in parameters)} is not {lattice_type}"
            f"{setting}; correct the parameters or the symmetry"
        )
    return cell.replace_parameters(_symmetrize_parameters(cell))


def compute_cell_parameters(reciprocal_basis: np.ndarray) -> CellParameters:
    """Return the direct cell of `reciprocal_basis`, whose rows are a*, b* and c* in 1/Å."""
    return _convert_metric(np.linalg.inv(reciprocal_basis @ reciprocal_basis.T))


def build_cell_tables(cell: UnitCell) -> CellTables:
    """Return the reduced reciprocal basis, rotations, allowed strains and volume of `cell`."""
    direct = _compute_direct_basis(cell.parameters)
    # The reduction depends on rounding near equal edges, but any reduced basis will do.
    centering = {"R": "P", "H": "R"}.get(cell.centering, cell.centering)
    reduction = gemmi.GruberVector(gemmi.UnitCell(*cell.parameters), centering, True)
    reduction.niggli_reduce()
    to_primitive = np.array(reduction.change_of_basis.rot).T / gemmi.Op.DEN
    rotations = direct.T @ _get_rotations(cell) @ np.linalg.inv(direct.T)
    primitive = to_primitive @ direct
    return CellTables(
        np.ascontiguousarray(np.linalg.inv(primitive).T),
        to_primitive.T,
        np.ascontiguousarray(rotations),
        _list_invariant_strains(rotations),
        float(abs(np.linalg.det(primitive))),
    )


def _check_parameters(parameters: CellParameters) -> None:
    """Raise InputError if an edge in `parameters` is out of range, or the cell has no volume."""
    for name, edge in zip("abc", parameters[:3], strict=True):
        if not _MIN_EDGE_A <= edge <= _MAX_EDGE_A:
            raise InputError(
                f"cell edge {name} is {edge:g} Å, outside {_MIN_EDGE_A:g} to {_MAX_EDGE_A:g} Å; "
                "check the value and its unit"
            )
    angles = parameters[3:]
    if not all(0 < angle < 180 for angle in angles) or (
        np.linalg.det(_compute_metric((1, 1, 1, *angles))) < 0.01
    ):
        raise InputError(
            f"the cell angles {', '.join(f'{angle:g}' for angle in angles)} degrees enclose no "
            "volume; check the values and their unit"
        )


def _compute_metric(parameters: CellParameters) -> np.ndarray:
    alpha, beta, gamma = np.cos(np.radians(parameters[3:]))
    cosines = [[1, gamma, beta], [gamma, 1, alpha], [beta, alpha, 1]]
    return np.outer(parameters[:3], parameters[:3]) * cosines


def _convert_metric(metric: np.ndarray) -> CellParameters:
    edges = np.sqrt(np.diag(metric))
    cosines = (metric / np.outer(edges, edges))[(1, 0, 0), (2, 2, 1)]
    a, b, c, alpha, beta, gamma = np.round([*edges, *np.degrees(np.arccos(cosines))], 9).tolist()
    return a, b, c, alpha, beta, gamma


def _compute_direct_basis(parameters: CellParameters) -> np.ndarray:
    return np.linalg.cholesky(_compute_metric(parameters))


@cache
def _read_hall_rotations(symbol: str) -> np.ndarray:
    return np.array([op.rot for op in gemmi.symops_from_hall(symbol).sym_ops]) // gemmi.Op.DEN


def _get_rotations(cell: UnitCell) -> np.ndarray:
    """Return the proper rotations of `cell`, acting on columns of fractional coordinates."""
    symbol = 'R 3 2"' if cell.centering == "H" else _LATTICES[cell.lattice_type][1]
    shift = {"a": 1, "b": 2}.get(cell.unique_axis, 0)
    return np.roll(_read_hall_rotations(symbol), (shift, shift), (1, 2))


def _symmetrize_parameters(cell: UnitCell) -> CellParameters:
    rotations = _get_rotations(cell)
    return _convert_metric((rotations.mT @ _compute_metric(cell.parameters) @ rotations).mean(0))


def _measure_asymmetry(cell: UnitCell) -> float:
    """Return the largest deviation of a parameter from the symmetry, in tolerances."""
    given, symmetric = np.array(cell.parameters), np.array(_symmetrize_parameters(cell))
    tolerances = [*(_EDGE_TOLERANCE * given[:3]), *[_ANGLE_TOLERANCE_DEG] * 3]
    return float(np.max(abs(given - symmetric) / tolerances))


def _list_invariant_strains(rotations: np.ndarray) -> np.ndarray:
    """Return orthogonal strains that commute with `rotations`, each with largest eigenvalue 1."""
    units = np.eye(9).reshape(9, 1, 3, 3)
    projected = (rotations @ (units + units.mT) @ rotations.mT).mean(1) / 2
    projected -= np.trace(projected, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3
    _, singular_values, vectors = np.linalg.svd(projected.reshape(9, 9))
    strains = np.concatenate([np.eye(3)[None], vectors[singular_values > 0.5].reshape(-1, 3, 3)])
    return strains / abs(np.linalg.eigvalsh(strains)).max(1)[:, None, None]
