"""The solution files of an output directory, each with its refined geometry and its cell.

CrystFEL takes one geometry for a solution file. So a file's geometry is frozen with its first line,
and lattices that were found with a clearly different one go to a further set of files.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from math import dist
from pathlib import Path

from msgspec.structs import replace

from hitfinder.indexing import (
    IndexingContext,
    Lattice,
    Refinement,
    format_cell_file,
    format_refined_geometry,
    format_solution_line,
)
from hitfinder.store.file_io import append_text, write_atomic
from hitfinder.store.paths import STATE_DIRECTORY
from hitfinder.store.run_state import RunState, SolutionSet

__all__ = ["SolutionFiles", "get_solution_paths"]

_MAX_SHIFT_PX, _MAX_DISTANCE_CHANGE = 2.0, 0.006  # between a lattice's geometry and its file's
_TYPICAL_DISTANCE_M = 0.15  # sets the scale of the limit where only the frames state a distance


def get_solution_paths(directory: Path, solution_set: SolutionSet) -> tuple[Path, Path, Path]:
    """Return the paths of the solution, geometry and cell files of `solution_set`."""
    suffix = solution_set.suffix
    return (
        directory / f"hits{suffix}.sol",
        directory / f"refined{suffix}.geom",
        directory / f"hits{suffix}.cell",
    )


class SolutionFiles:
    """Keeps the sets in `state` and their files in `directory` in step, through `save_state`."""

    def __init__(self, directory: Path, state: RunState, save_state: Callable[[], None]) -> None:
        self._directory, self._sets, self._save_state = directory, state.solution_sets, save_state

    def register_context(
        self, list_name: str, geometry: str, context: IndexingContext, *, is_final: bool
    ) -> None:
        """Provide a set for the lattices that `context` finds in the frames of `list_name`.

        `geometry` is the text of the list's given geometry. Unless `is_final`, a later call may
        still improve the geometry of a set that has no line.
        """
        if not (path := self._get_given_geometry_path(list_name)).exists():
            write_atomic(path, geometry.encode(), durable=True)
        detector = context.detector
        distance_m = detector.distance_m or _TYPICAL_DISTANCE_M
        new_set = SolutionSet(
            "", list_name, context.cell, context.refinement, detector.pixel_m, distance_m, is_final
        )
        existing = self._find_set(new_set, context.refinement)
        if existing and existing.is_frozen:
            self._sets.append(self._sets.pop(self._sets.index(existing)))
            self._save_state()
            return
        unused = [item for item in self._list_sets(list_name) if not item.is_frozen]
        for item in unused:
            self._sets.remove(item)
        self._add_set(new_set, len(self._sets))

    def format_lines(
        self, list_name: str, cxi_path: Path, lattices: Iterable[tuple[int, Lattice]]
    ) -> Iterator[tuple[Path, str]]:
        """Yield the solution file and the line for each slot and lattice in `lattices`."""
        for slot, lattice in lattices:
            target = self._select_set(list_name, lattice)
            line = format_solution_line(
                str(cxi_path), slot, lattice, target.cell, target.refinement, target.distance_m
            )
            yield get_solution_paths(self._directory, target)[0], line

    def _select_set(self, list_name: str, lattice: Lattice) -> SolutionSet:
        """Return a frozen set that suits `lattice`, which is created if there is none."""
        latest = self._list_sets(list_name)[-1]
        geometry = Refinement(lattice.shift_m, lattice.distance_offset_m)
        target = self._find_set(latest, geometry)
        if target is None:
            target = replace(latest, refinement=geometry, is_frozen=True)
            self._add_set(target, 0)
        elif not target.is_frozen:
            self._write_files(target)  # a kill may have left the geometry of a later refinement
            target.is_frozen = True
            self._save_state()
        return target

    def _list_sets(self, list_name: str) -> list[SolutionSet]:
        return [item for item in self._sets if item.list_name == list_name]

    def _find_set(self, template: SolutionSet, geometry: Refinement) -> SolutionSet | None:
        """Return the latest set with the list and cell of `template` that is near `geometry`."""
        for item in reversed(self._list_sets(template.list_name)):
            shift_px = dist(item.refinement.shift_m, geometry.shift_m) / item.pixel_m
            change = (
                item.refinement.distance_offset_m - geometry.distance_offset_m
            ) / item.distance_m
            is_near = shift_px < _MAX_SHIFT_PX and abs(change) < _MAX_DISTANCE_CHANGE
            if is_near and item.cell == template.cell:
                return item
        return None

    def _add_set(self, new_set: SolutionSet, position: int) -> None:
        """Give `new_set` its list's first free suffix, write its files and insert it."""
        base, used = new_set.list_name.removeprefix("hits"), {item.suffix for item in self._sets}
        for suffix in chain([base], (f"{base}_{number}" for number in count(2))):
            new_set.suffix = suffix
            if suffix not in used and not self._would_overwrite(new_set):
                break
        self._write_files(new_set)
        self._sets.insert(position, new_set)
        self._save_state()

    def _would_overwrite(self, solution_set: SolutionSet) -> bool:
        """Return True if a user's file has a name of `solution_set`, as a refined.geom may."""
        solution_path, *other_paths = get_solution_paths(self._directory, solution_set)
        if solution_path.exists():  # an empty one is hitfinder's own, since it is created first
            return solution_path.stat().st_size > 0
        return any(path.exists() for path in other_paths)

    def _write_files(self, solution_set: SolutionSet) -> None:
        """Create the solution file of `solution_set`, and write its refined geometry and cell."""
        solution_path, geometry_path, cell_path = get_solution_paths(self._directory, solution_set)
        append_text(solution_path, "")
        given = self._get_given_geometry_path(solution_set.list_name).read_bytes().decode()
        refined = format_refined_geometry(given, solution_set.refinement)
        write_atomic(geometry_path, refined.encode(), durable=True)
        write_atomic(cell_path, format_cell_file(solution_set.cell).encode(), durable=True)

    def _get_given_geometry_path(self, list_name: str) -> Path:
        """Return the path of a copy of the list's geometry, since users may edit the original."""
        return self._directory / STATE_DIRECTORY / f"{list_name}.geom"
