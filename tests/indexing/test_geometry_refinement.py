import numpy as np
import pytest

from hitfinder.indexing import (
    FrameCandidates,
    Lattice,
    Refinement,
    build_detector_model,
    describe_geometry_error,
    format_refined_geometry,
    format_solution_line,
    refine_geometry,
)
from tests.indexing.synthetic import (
    BRAVAIS_CELLS,
    DETECTOR,
    DISTANCE_M,
    PIXEL_M,
    create_candidates,
    create_description,
    create_frame,
    draw_basis,
)

CELL = BRAVAIS_CELLS["tP"]


@pytest.fixture(scope="module")
def frames():
    rng = np.random.default_rng(0)
    return [create_frame(rng, CELL, [draw_basis(rng, CELL, 0.002)], 60) for _ in range(20)]


@pytest.mark.parametrize("beam_px", [None, (5.2, -3.5)])
def test_centre_and_distance_are_recovered(frames, beam_px):
    detector = build_detector_model(create_description((506, 516), 1.02 * DISTANCE_M))
    refinement = refine_geometry(CELL, detector, frames, beam_px)
    assert np.divide(refinement.shift_m, PIXEL_M) == pytest.approx((-6, 4), abs=0.1)
    assert refinement.distance_offset_m / DISTANCE_M == pytest.approx(-0.02, abs=0.002)
    assert "x = +6.0 and y = -4.0" in describe_geometry_error(refinement, detector)


def test_error_in_the_cell_file_is_not_blamed_on_the_distance(frames):
    cell = CELL.replace_parameters((79 * 1.01, 79 * 1.01, 38 * 1.01, 90, 90, 90))
    refinement = refine_geometry(cell, DETECTOR, frames)
    assert refinement.cell_parameters == pytest.approx(CELL.parameters, rel=0.003)
    assert describe_geometry_error(refinement, DETECTOR) is None


def test_blanks_with_hot_pixels_do_not_hide_one_crystal(frames):
    hot_pixels = create_candidates(np.random.default_rng(0).uniform(0, 1000, (10, 2)))
    refinement = refine_geometry(CELL, DETECTOR, [FrameCandidates(hot_pixels)] * 4 + frames[:1])
    assert refinement.lattice_count == 1


def test_no_frames_give_no_refinement():
    assert refine_geometry(CELL, DETECTOR, []) is None


@pytest.mark.slow
def test_wrong_cell_gives_no_refinement(frames):
    assert refine_geometry(BRAVAIS_CELLS["cP"], DETECTOR, frames) is None


@pytest.mark.parametrize("fields", [{}, {"distance_m": "/distance"}])
def test_refined_geometry_file_places_the_detector_as_the_refinement_does(tmp_path, fields):
    refinement = Refinement((3 * PIXEL_M, -2 * PIXEL_M), 0.004)
    text = create_description().format_geometry("/data", "/peaks", None, fields)
    (tmp_path / "refined.geom").write_text(format_refined_geometry(text, refinement))
    description = create_description(geometry=tmp_path / "refined.geom")
    (panel,) = description.slab.panels
    assert panel.corner == pytest.approx((-509, -514))
    clen = description.slab.geometry.clen.value or DISTANCE_M
    assert clen + panel.coffset_m == pytest.approx(DISTANCE_M + 0.004)


def test_solution_line_is_relative_to_the_refined_geometry():
    basis = (0.1, 0, 0), (0, 0.2, 0), (0, 0, -0.3)
    lattice = Lattice(basis, (4e-5, -2e-5), 0.001, 50, 9, 3.0, 3e-4)
    line = format_solution_line("/a b/c.cxi", 7, lattice, CELL, Refinement((3e-5, 0)), 0.2)
    path, event, *values, symbol = line.rsplit(" ", 13)
    assert (path, event, symbol) == ("/a b/c.cxi", "//7", "tPc\n")
    assert list(map(float, values)) == [0.1005, 0, 0, 0, 0.201, 0, 0, 0, -0.3015, 0.01, -0.02]
