"""Rings and streaks make no hit, and hide no crystal."""

import numpy as np
import pytest

from hitfinder import HitFinder
from hitfinder.config.model import ModelSettings

DISTANCE_PX, WAVELENGTH_A = 330.0, 1.3
GEOMETRY = f"""
photon_energy = {12398.42 / WAVELENGTH_A} eV
clen = {DISTANCE_PX * 1e-4} m
res = 10000
adu_per_photon = 1
p/min_fs = 0
p/max_fs = 511
p/min_ss = 0
p/max_ss = 511
p/fs = x
p/ss = y
p/corner_x = -256
p/corner_y = -256
"""


@pytest.fixture
def geometry(tmp_path):
    (tmp_path / "a.geom").write_text(GEOMETRY)
    return tmp_path / "a.geom"


def compute_ring_radius(spacing_a):
    return DISTANCE_PX * np.tan(2 * np.arcsin(WAVELENGTH_A / (2 * spacing_a)))


def draw_grains(factory, spacings_a, count):
    radii = np.repeat(compute_ring_radius(np.array(spacings_a)), count)
    angles = factory.rng.uniform(0, 2 * np.pi, len(radii))
    positions = 256 + radii[:, None] * np.column_stack([np.sin(angles), np.cos(angles)])
    return factory.draw_spots(positions, factory.rng.exponential(300, len(radii)))


def draw_streak(factory, angle):
    y, x = np.indices(factory.shape) - 255.5
    across = x * np.sin(angle) - y * np.cos(angle)
    fringes = 1 + 0.7 * np.cos(factory.compute_radii() / 2)
    return 300 * np.exp(-0.5 * (across / 1.2) ** 2 - factory.compute_radii() / 60) * fringes


@pytest.mark.parametrize("count", [12, 40, 200])
@pytest.mark.parametrize("has_geometry", [True, False])
def test_grainy_ice_is_no_hit_but_a_crystal_beside_it_is(factory, geometry, count, has_geometry):
    finder = HitFinder(geometry=geometry if has_geometry else None, learn=False)
    ice = draw_grains(factory, (3.90, 3.67, 2.25), count)
    assert finder.judge(factory.make_frame(ice)).verdict == "miss"
    crystal = factory.draw_spots(factory.pick_positions(30), 30 + factory.rng.exponential(100, 30))
    expected = (
        {"hit"} if count < 200 else {"hit", "maybe"}
    )  # 600 grains outnumber the spots 20 to 1
    assert finder.judge(factory.make_frame(ice + crystal)).verdict in expected


@pytest.mark.parametrize("angle", [0, 0.4, np.pi / 2, 2.5])
def test_a_fringed_streak_is_no_hit_but_a_crystal_beside_it_is(factory, judge, angle):
    assert judge(factory.make_frame(draw_streak(factory, angle))).verdict == "miss"
    crystal = factory.draw_spots(factory.pick_positions(20), 150)
    assert judge(factory.make_frame(draw_streak(factory, angle) + crystal)).verdict == "hit"


def test_smooth_rings_and_small_angle_scatter_are_misses(factory, judge):
    rings = sum(
        200 * np.exp(-0.5 * ((factory.compute_radii() - r) / 1.2) ** 2) for r in (60, 97, 171, 230)
    )
    fringes = 1e4 * np.sinc(factory.compute_radii() / 25) ** 2
    assert [judge(factory.make_frame(s)).verdict for s in (rings, fringes)] == ["miss", "miss"]


def test_the_list_of_rings_and_their_width_can_be_set(factory, geometry, tmp_path):
    spacings = (5.1, 4.4, 3.1, 2.9)
    assert not set(spacings) & set(ModelSettings().rings_a)
    frames = [factory.make_frame(draw_grains(factory, spacings, 2)) for _ in range(6)]

    def compute_mean_score(settings):
        (tmp_path / "a.toml").write_text(f"[model]\n{settings}")
        finder = HitFinder(geometry=geometry, config=tmp_path / "a.toml", learn=False)
        return np.mean([result.score for result in finder.judge_all(frames)])

    rings_setting = f"rings_a = {list(spacings)}\n"
    assert compute_mean_score(rings_setting) < compute_mean_score("") - 2
    assert (
        compute_mean_score(rings_setting)
        < compute_mean_score(rings_setting + "ring_width_px = 0.02") - 2
    )


def test_resolution_is_that_of_the_outer_spots(factory, geometry):
    positions = factory.pick_positions(200)
    positions = positions[np.hypot(*(positions - 256).T) < compute_ring_radius(3.0)]
    frame = factory.make_frame(factory.draw_spots(positions, 300))
    assert 3.0 <= HitFinder(geometry=geometry).judge(frame).resolution_a < 3.3
    assert np.isnan(HitFinder().judge(frame).resolution_a)
