from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hitfinder.learn.simulate import (
    Artefacts,
    Beam,
    Sample,
    Simulator,
    build_standard_experiment,
    draw_random_experiment,
)
from hitfinder.learn.simulate.crystal import draw_reflections
from hitfinder.learn.simulate.draw import draw_poisson

SMALL_EXPERIMENT = build_standard_experiment(0.1, "f4", crystal_share=1.0)


def test_a_shot_depends_only_on_the_seed_and_its_number():
    experiment = build_standard_experiment(0.1, dirty=True)
    first, again, other = (Simulator(experiment, seed) for seed in (1, 1, 2))
    first.simulate_shot(0)
    np.testing.assert_array_equal(first.simulate_shot(5).pixels, again.simulate_shot(5).pixels)
    assert not np.array_equal(first.simulate_shot(5).pixels, other.simulate_shot(5).pixels)


@pytest.mark.parametrize("mean", [0.001, 0.5, 7, 39, 41, 3000])
def test_counts_follow_the_poisson_law(mean):
    counts = draw_poisson(np.random.default_rng(0), np.full(400_000, mean, "f4"))
    values = np.unique(counts)
    empirical_cdf = np.searchsorted(np.sort(counts), values, "right") / len(counts)
    assert abs(empirical_cdf - stats.poisson.cdf(values, mean)).max() < 0.004


def test_reflections_satisfy_braggs_law_for_the_cell():
    sample, beam = Sample(cell=(20, 20, 20, 90, 90, 90), domain_a=1000), Beam(wavelength_a=1.0)
    rng = np.random.default_rng(0)
    x, y, _ = np.concatenate([draw_reflections(rng, sample, beam, 0.4) for _ in range(20)]).T
    squares = (20 * 2 * np.sin(np.arctan(np.hypot(x, y)) / 2)) ** 2  # h² + k² + l²
    assert len(squares) > 200
    assert abs(squares - np.rint(squares)).max() < 0.2
    assert not {7, 15, 23, 28} & set(np.rint(squares))  # no three squares add up to these


def test_ground_truth_photons_match_the_pixels():
    sample = replace(SMALL_EXPERIMENT.sample, spots=(30, 30), boost=(20, 20), second_lattice=0)
    shot = Simulator(
        replace(SMALL_EXPERIMENT, sample=sample, artefacts=Artefacts()), 3
    ).simulate_shot(0)
    ratios = []
    for spot in np.sort(shot.spots, order="photons")[-20:]:
        ss, fs = round(spot["ss"]), round(spot["fs"])
        core = shot.pixels[ss - 1 : ss + 2, fs - 1 : fs + 2]
        ratios.append(np.nansum(core) / SMALL_EXPERIMENT.detector.gain / spot["photons"])
    assert np.median(ratios) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("expected_count", [3, 8, 40])
def test_a_crystal_shows_as_many_spots_as_asked(expected_count):
    simulator = Simulator(
        replace(
            SMALL_EXPERIMENT,
            sample=replace(SMALL_EXPERIMENT.sample, spots=(expected_count, expected_count)),
        )
    )
    assert {simulator.simulate_shot(n).visible_count for n in range(5)} == {expected_count}


@pytest.mark.parametrize(
    "artefact",
    [
        {"beam_off": 1}, {"jet": 1}, {"ice": 1}, {"salt": 1}, {"small_angle": 1},
        {"powder": "smooth"}, {"powder": "grainy"}, {"stray_spots": 1}, {"speckles": 5},
        {"halo": 50}, {"shadows": 3}, {"hot_pixels": 50}, {"dead_pixels": 500}, {"zingers": 9},
        {"panel_offsets": 30}, {"common_mode": 3},
    ],
    ids=str,
)  # fmt: skip
def test_each_artefact_shows_in_the_pixels_and_is_no_crystal(artefact):
    def compute_statistics(artefacts):
        blank = replace(SMALL_EXPERIMENT.sample, crystal_share=0, air=3, water=0)
        steady = replace(SMALL_EXPERIMENT.beam, flux_scatter=0)
        simulator = Simulator(
            replace(SMALL_EXPERIMENT, beam=steady, sample=blank, artefacts=artefacts)
        )
        shots = [simulator.simulate_shot(n) for n in range(4)]
        assert {(shot.lattice_count, shot.visible_count) for shot in shots} == {(0, 0)}
        frames = np.array([shot.pixels for shot in shots])
        invalid_fraction = np.mean(np.isnan(frames) | (frames == 0))
        return np.array(
            [np.nanmean(frames), np.nanstd(frames), np.nanmax(frames), invalid_fraction + 1e-3]
        )

    assert (
        abs(compute_statistics(Artefacts(**artefact)) / compute_statistics(Artefacts()) - 1).max()
        > 0.05
    )


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_any_random_experiment_gives_frames_of_its_setup(seed):
    simulator = Simulator(draw_random_experiment(np.random.default_rng(seed), 0.05), seed)
    shot, setup = simulator.simulate_shot(0), simulator.get_setup()
    assert (shot.pixels.shape, shot.pixels.dtype) == (setup.shape, setup.dtype)
    assert all(np.isfinite(shot.spots[name]).all() for name in shot.spots.dtype.names)
    assert not np.isinf(shot.pixels).any()
