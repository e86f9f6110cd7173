from pathlib import Path

import msgspec
import numpy as np
import pytest

from hitfinder.indexing import (
    FrameCandidates,
    Indexer,
    Lattice,
    build_detector_model,
    create_unit_cell,
)
from tests.indexing.synthetic import (
    BRAVAIS_CELLS,
    DETECTOR,
    PIXEL_M,
    SIDE,
    create_candidates,
    create_description,
    create_frame,
    draw_basis,
    draw_spots,
    index_frame,
    is_same_lattice,
    list_reflections,
    project_rays,
    render_pixels,
)

LYSOZYME = BRAVAIS_CELLS["tP"]
LARGE_CELL = create_unit_cell((210, 260, 300, 90, 90, 90), "orthorhombic")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("cell", [*BRAVAIS_CELLS.values(), LARGE_CELL], ids=[*BRAVAIS_CELLS, "300"])
def test_lattice_is_found_with_its_own_cell(rng, cell):
    basis = draw_basis(rng, cell, edge_spread=0.006)
    (lattice,) = index_frame(cell, create_frame(rng, cell, [basis], 50))
    assert is_same_lattice(lattice.basis, basis, tolerance=0.003)
    assert lattice.spot_count >= 45


def test_five_of_six_lattices_are_returned(rng):
    bases = [draw_basis(rng, LYSOZYME) for _ in range(6)]
    lattices = index_frame(LYSOZYME, create_frame(rng, LYSOZYME, bases, 30))
    assert len(lattices) == 5
    assert sum(any(is_same_lattice(item.basis, b) for item in lattices) for b in bases) == 5


def test_split_spots_give_one_lattice(rng):
    candidates = create_frame(rng, LYSOZYME, [draw_basis(rng, LYSOZYME)], 50).candidates
    copies = candidates.copy()
    copies["fs"] += 1.5
    assert len(index_frame(LYSOZYME, FrameCandidates(np.concatenate([candidates, copies])))) == 1


@pytest.mark.parametrize("pattern", ["uniform", "ring", "streak"])
def test_spots_of_no_crystal_give_no_lattice(rng, pattern):
    for spot_count in (4, 8, 20, 60) * 2:
        angles, radii = rng.uniform(0, 2 * np.pi, spot_count), rng.uniform(30, 450, spot_count)
        if pattern == "ring":
            radii = rng.choice([340, 365, 390], spot_count)
        elif pattern == "streak":
            angles, radii = angles[0], 13.1 * (np.arange(spot_count) - spot_count // 2)
        positions = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)]) + SIDE / 2
        assert index_frame(LYSOZYME, FrameCandidates(create_candidates(positions))) == ()


def test_crystal_of_another_cell_gives_no_lattice(rng):
    other = create_unit_cell((79, 79, 47, 90, 90, 90), "tetragonal")
    for _ in range(8):
        assert index_frame(LYSOZYME, create_frame(rng, other, [draw_basis(rng, other)], 60)) == ()


def test_pixels_confirm_a_lattice_of_three_peaks(rng):
    basis = draw_basis(rng, LYSOZYME)
    positions = project_rays(draw_spots(rng, LYSOZYME, basis)[0][:60])
    pixels = render_pixels(rng, positions, [40] * 3 + [9] * 57)
    frame = FrameCandidates(create_candidates(positions[:3]))
    assert index_frame(LYSOZYME, frame) == ()
    (lattice,) = index_frame(LYSOZYME, frame, lambda: pixels)
    assert is_same_lattice(lattice.basis, basis)


def test_underestimated_noise_confirms_no_lattice(rng):
    pixels = render_pixels(rng, [], [])
    pixels.values[:] *= 3  # while the stated gain stays 1
    for _ in range(10):
        frame = FrameCandidates(create_candidates(rng.uniform(350, 650, (4, 2))))
        assert index_frame(LYSOZYME, frame, lambda: pixels) == ()


def test_pixels_are_not_loaded_for_a_blank_or_a_strong_frame(rng):
    frame = create_frame(rng, LYSOZYME, [draw_basis(rng, LYSOZYME)], 50)
    assert len(index_frame(LYSOZYME, frame, pytest.fail)) == 1
    frame.candidates["probability"] = 0.01
    assert index_frame(LYSOZYME, frame, pytest.fail) == ()
    assert index_frame(LYSOZYME, FrameCandidates(frame.candidates[:0]), pytest.fail) == ()


def test_frame_uses_its_own_energy_and_distance(rng):
    basis = draw_basis(rng, LYSOZYME)
    frame = create_frame(rng, LYSOZYME, [basis], 50, wavelength_a=1.1, distance_m=0.2)
    fields = {"photon_energy_ev": 12398.42 / 1.1, "distance_m": 0.2}
    (lattice,) = index_frame(LYSOZYME, FrameCandidates(frame.candidates, fields))
    assert is_same_lattice(lattice.basis, basis, tolerance=0.003)


def test_tilted_and_offset_panels_are_placed_in_three_dimensions(rng, tmp_path: Path):
    # The upper panel is upside down, tilted, and 10 mm further away.
    corners = np.array([(-512, -512, 0.15 / PIXEL_M), (512, 512, 0.16 / PIXEL_M)])
    axes = np.array([[(1, 0, 0), (0, 1, 0)], [(-0.995, 0, 0.0999), (0, -1, 0)]])
    lines = ["clen = 0.15 m", "wavelength = 1.3 A", f"res = {1 / PIXEL_M}"]
    for n, (corner, (fs, ss)) in enumerate(zip(corners, axes, strict=True)):
        keys = {"min_fs": 0, "max_fs": 1023, "min_ss": 512 * n, "max_ss": 512 * n + 511}
        keys |= {"corner_x": corner[0], "corner_y": corner[1], "coffset": 0.01 * n}
        keys |= {"fs": "{:+}x {:+}y {:+}z".format(*fs), "ss": "{:+}x {:+}y {:+}z".format(*ss)}
        lines += [f"p{n}/{key} = {value}" for key, value in keys.items()]
    (tmp_path / "two.geom").write_text("\n".join(lines))
    basis = draw_basis(rng, LYSOZYME)
    parts = []
    for ray in draw_spots(rng, LYSOZYME, basis)[0][:50]:
        n = int(ray[1] > 0)
        fs, ss, _ = np.linalg.solve(np.transpose([*axes[n], -ray]), -corners[n])
        parts.append(create_candidates([(fs - 0.5, ss - 0.5 + 512 * n)], n))
    candidates = np.concatenate(parts)
    detector = build_detector_model(create_description(geometry=tmp_path / "two.geom"))
    indexer = Indexer(LYSOZYME, detector)
    (lattice,) = indexer.index_frame(FrameCandidates(candidates))
    assert is_same_lattice(lattice.basis, basis, tolerance=0.002)
    predicted = indexer.predict_reflections(lattice, {}, 3.0)
    errors = np.hypot(*(predicted[axis] - candidates[axis][:, None] for axis in ("fs", "ss")))
    assert (errors.min(1) < 0.3).mean() > 0.9


@pytest.mark.parametrize("name", ["mC", "hH", "cF"])
def test_predicted_reflections_have_conventional_indices(rng, name):
    cell = BRAVAIS_CELLS[name]
    basis = draw_basis(rng, cell)
    lattice = Lattice(tuple(map(tuple, basis)), (0, 0), 0, 100, 50, 4.0, 2e-4)
    predicted = Indexer(cell, DETECTOR).predict_reflections(lattice, {})
    indices, rays, _ = list_reflections(cell, basis)
    expected = dict(zip(map(tuple, indices.tolist()), project_rays(rays), strict=True))
    assert len(predicted) > 30
    for *key, fs, ss, _ in predicted[predicted["resolution_a"] < 50].tolist():
        assert (fs, ss) == pytest.approx(expected[tuple(key)], abs=0.01)


def test_lattice_survives_serialization(rng):
    (lattice,) = index_frame(LYSOZYME, create_frame(rng, LYSOZYME, [draw_basis(rng, LYSOZYME)], 50))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(lattice), type=Lattice) == lattice


def test_compiling_leaves_no_kernel_for_the_first_frame(rng):
    from hitfinder.indexing import fit, pixel_evidence, projection, search

    def count_signatures():
        modules = fit, pixel_evidence, projection, search
        kernels = [getattr(module, name) for module in modules for name in module.__all__]
        return sum(len(getattr(kernel, "signatures", ())) for kernel in kernels)

    Indexer(LYSOZYME, DETECTOR).compile_kernels(np.dtype("u2"))
    expected = count_signatures()
    frame = create_frame(rng, LYSOZYME, [draw_basis(rng, LYSOZYME)], 4)
    index_frame(LYSOZYME, frame, lambda: render_pixels(rng, [], []))
    assert count_signatures() == expected
