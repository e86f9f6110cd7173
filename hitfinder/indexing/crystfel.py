"""The text of the files with which CrystFEL integrates the lattices."""

import re
from pathlib import Path

from hitfinder.indexing.records import Lattice, Refinement
from hitfinder.indexing.unit_cell import UnitCell

__all__ = ["format_refined_geometry", "format_solution_line", "list_indexamajig_options"]

# CrystFEL's own refinement and checks need ten or more peaks, and would reject the weak crystals.
_OPTIONS = (
    "--indexing=file",
    "--no-refine",
    "--no-check-peaks",
    "--no-check-cell",
    "--no-retry",
    "--no-revalidate",
)
_RADIUS_PER_WIDTH = 1.25e10  # from the excitation width in 1/Å to its value near 5 Å, in 1/m

_MOVED_LINE = re.compile(r"(?m)^(?:(.+)/(corner_x|corner_y|coffset) = (\S+)|clen = (-?[\d.]+) m)$")


def list_indexamajig_options(solution_path: Path, refinement: Refinement) -> list[str]:
    """Return the options with which `indexamajig` integrates the lattices in `solution_path`."""
    options = [*_OPTIONS, f"--fromfile-input-file={solution_path.absolute()}"]
    if refinement.lattice_count:
        # CrystFEL would estimate it from each crystal's peaks, of which weak ones have too few.
        radius = _RADIUS_PER_WIDTH * refinement.excitation_width
        options.append(f"--fix-profile-radius={radius:.0f}")
    return options


def format_solution_line(
    cxi_path: str,
    slot: int,
    lattice: Lattice,
    cell: UnitCell,
    geometry: Refinement,
    distance_m: float,
) -> str:
    """Return the line of a solution file that places `lattice` in the refined `geometry`.

    The shift columns take up a difference of the centres. A small one of the distances, of which
    `distance_m` is the given one, becomes a change of the cell that keeps the spots in place.
    CrystFEL compares `cxi_path` with the list file's as text, so spell the two alike.
    """
    scale = (distance_m + lattice.distance_offset_m) / (distance_m + geometry.distance_offset_m)
    basis = " ".join(f"{scale * value:+.8f}" for vector in lattice.basis for value in vector)
    shifts = zip(lattice.shift_m, geometry.shift_m, strict=True)
    shift_mm = " ".join(f"{1e3 * (own - common):.5f}" for own, common in shifts)
    return f"{cxi_path} //{slot} {basis} {shift_mm} {cell.lattice_symbol}\n"


def format_refined_geometry(geometry_text: str, refinement: Refinement) -> str:
    """Return `geometry_text`, as hitfinder writes it, with the detector moved by `refinement`.

    The distance goes into `clen` where that is a number, and otherwise into each `coffset`.
    """
    pixels_per_metre = dict(re.findall(r"(?m)^(.+)/res = (\S+)$", geometry_text))
    has_fixed_clen = any(match[4] for match in _MOVED_LINE.finditer(geometry_text))

    def move_line(match: re.Match[str]) -> str:
        panel, key, value, clen = match.groups()
        if clen:
            return f"clen = {float(clen) + refinement.distance_offset_m:.8f} m"
        if key == "coffset":
            change = 0.0 if has_fixed_clen else refinement.distance_offset_m
        else:
            change = refinement.shift_m[key == "corner_y"] * float(pixels_per_metre[panel])
        return f"{panel}/{key} = {float(value) + change:.8f}"

    header = (
        f"; Refined on {refinement.lattice_count} lattices, with an excitation width of "
        f"{refinement.excitation_width:.3e} per angstrom."
    )
    return f"{header}\n{_MOVED_LINE.sub(move_line, geometry_text)}"
