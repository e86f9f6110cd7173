from dataclasses import replace

import h5py
import numpy as np
import pytest

from hitfinder.indexing import IndexingContext, Lattice, Refinement
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.store.recovery import recover_files
from tests.indexing.synthetic import BRAVAIS_CELLS, DETECTOR, PIXEL_M
from tests.store.harness import copy_as_if_killed

GEOMETRY = f"clen = 0.15 m\np0/corner_x = -512\np0/res = {1 / PIXEL_M}\n"
LATTICE = Lattice(((0.1, 0, 0), (0, 0.1, 0), (0, 0, 0.3)), (0, 0), 0, 50, 9, 3.0, 3e-4)


def register_shift(directory, shift_px, cell="tP"):
    context = IndexingContext(BRAVAIS_CELLS[cell], DETECTOR, Refinement((shift_px * PIXEL_M, 0)))
    directory.register_indexing("hits", GEOMETRY, context, is_final=False)


def create_lattice(shift_px):
    return replace(LATTICE, shift_m=(shift_px * PIXEL_M, 0))


def read_lines(path):
    return [line.rsplit(" ", 13) for line in path.read_text().splitlines()]


def read_corner(path):
    return float(path.read_text().split("corner_x = ")[1].split()[0])


def test_lattices_are_in_the_solution_file_the_cxi_file_and_the_log(directory, harness):
    register_shift(directory, 0)
    for lattices in ((), (LATTICE, LATTICE), None):
        harness.write_frame(lattices=lattices)
    (path,) = harness.close()
    assert [line[:2] for line in read_lines(directory.path / "hits.sol")] == [
        [str(path), "//1"]
    ] * 2
    with h5py.File(path) as file:
        assert file["entry_1/result_1/lattices"][:].tolist() == [0, 2, -1]
        assert np.array_equal(file["entry_1/result_1/latticeBasis"][1, 1], LATTICE.basis)
    rows = (directory.path / "frames.csv").read_text().splitlines()
    assert [row.rpartition(",")[2] for row in rows] == ["lattices", "0", "2", ""]


def test_solution_file_survives_a_kill_and_a_move(directory, harness):
    register_shift(directory, 0)
    harness.write_frame(lattices=(LATTICE,))
    killed_path = copy_as_if_killed(directory)
    with OutputDirectory(killed_path) as killed:
        recover_files(killed)
    moved_path = killed_path.rename(killed_path.with_name("moved"))
    with OutputDirectory(moved_path):
        (line,) = read_lines(moved_path / "hits.sol")
    assert " ".join(line[:2]) + "\n" == (moved_path / "hits.lst").read_text()
    assert line[0].startswith(str(moved_path))


def test_geometry_follows_refinements_until_the_first_line(directory, harness):
    register_shift(directory, 0)
    register_shift(directory, 6)
    harness.write_frame(lattices=(create_lattice(7),))
    harness.close()
    register_shift(directory, 7)
    assert read_corner(directory.path / "refined.geom") == pytest.approx(-506)
    (line,) = read_lines(directory.path / "hits.sol")
    assert float(line[11]) == pytest.approx(1e3 * PIXEL_M)


def test_lattice_of_a_distant_geometry_starts_another_set(directory, harness):
    register_shift(directory, 6)
    harness.write_frame(lattices=(create_lattice(0),))
    harness.write_frame(lattices=(create_lattice(6),))
    harness.close()
    assert [line[1] for line in read_lines(directory.path / "hits.sol")] == ["//1"]
    assert [line[1] for line in read_lines(directory.path / "hits_2.sol")] == ["//0"]
    assert read_corner(directory.path / "refined_2.geom") == pytest.approx(-512)


def test_another_cell_starts_another_set(directory, harness):
    register_shift(directory, 0)
    harness.write_frame(lattices=(LATTICE,))
    harness.close()
    register_shift(directory, 0, "cF")
    assert "tetragonal" in (directory.path / "hits.cell").read_text()
    assert "cubic" in (directory.path / "hits_2.cell").read_text()


def test_users_refined_geometry_is_not_overwritten(directory, harness):
    (directory.path / "refined.geom").write_text("mine")
    register_shift(directory, 0)
    assert (directory.path / "refined.geom").read_text() == "mine"
    assert (directory.path / "refined_2.geom").exists()
