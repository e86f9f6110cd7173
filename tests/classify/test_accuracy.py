"""Verdicts, peak lists and calibration against ground truth."""

from dataclasses import replace

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

from hitfinder import HitFinder
from hitfinder.classify import Classifier, Learner, learn_calibration
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Calibration, Context
from hitfinder.detector.setup import Setup
from hitfinder.frame import MAX_PEAKS, Image
from hitfinder.learn.evaluate.peaks import match_peaks
from hitfinder.learn.simulate import Simulator, build_standard_experiment

REAL = {
    "bruker_ccd_spots", "eiger16m_weak_spots", "eiger2_4m_spots", "kappaccd_broad_spots",
    "pilatus1m_ceo2_powder", "pilatus300k_saxs_rings", "pilatus300k_water_blank",
    "pilatus6m_grid_blank", "pilatus6m_grid_spots", "rayonix_lcls_spots",
}  # fmt: skip
ALLOWED = {0: {"miss"}, 2: {"hit", "maybe"}, -1: {"miss", "maybe"}}
# Labelled blank, but it has three spots of 7 to 8 sigma and scores just above the threshold.
BORDERLINE = {("pilatus6m_grid_blank", 0): {"miss", "maybe"}}


@pytest.fixture(scope="module", params=["u2", "f4"])
def judged(request):
    simulator = Simulator(build_standard_experiment(0.25, request.param, 0.5, dirty=True), seed=901)
    shots = [simulator.simulate_shot(n) for n in range(160)]
    finder = HitFinder()
    finder.calibrate(shot.pixels for shot in shots[:100])
    return shots, list(finder.judge_all([shot.pixels for shot in shots]))


@pytest.mark.slow
def test_a_dirty_run_keeps_its_hits_and_vetoes_its_blanks(judged):
    kept = np.array([result.verdict != "miss" for result in judged[1]])
    assert kept[[shot.visible_count >= 4 for shot in judged[0]]].mean() >= 0.95
    assert kept[[not shot.lattice_count for shot in judged[0]]].mean() <= 0.04


@pytest.mark.slow
def test_peak_lists_are_complete_clean_and_precise(judged):
    match = match_peaks((s, j) for s, j in zip(*judged, strict=True) if j.verdict != "miss")
    assert match.spot_count > 1000
    assert (match.recall > 0.95, match.false_fraction < 0.05, match.median_error_px < 0.3) == (
        True,
    ) * 3


def test_a_peak_has_the_cxi_position_and_its_photons_in_frame_units(factory, judge):
    positions = factory.pick_positions(20)
    peaks = judge(30 * factory.make_frame(factory.draw_spots(positions, 5000), dtype="u4")).peaks
    peaks = peaks[np.lexsort((np.rint(peaks["fs"]), np.rint(peaks["ss"])))]
    assert np.column_stack([peaks["ss"], peaks["fs"]]) == pytest.approx(
        positions[np.lexsort(positions.T[::-1])], abs=0.08
    )
    assert np.median(peaks["intensity"]) == pytest.approx(30 * 5000, rel=0.05)


def test_a_list_is_cut_to_the_strongest_peaks(factory, judge):
    factory.shape = 1024, 1024
    positions = factory.rng.integers(10, 1014, (3500, 2))
    result = judge(
        factory.make_frame(factory.draw_spots(positions, 50 + factory.rng.exponential(300, 3500)))
    )
    assert (result.verdict, result.spots) == ("hit", MAX_PEAKS)


def test_fixed_frames_keep_their_verdicts(factory, judge):
    """A change here changes what users keep, and belongs in the changelog."""
    results = [judge(factory.make_hit(count, photons=120)) for count in (0, 1, 6, 7, 15, 60)]
    assert [r.verdict for r in results] == ["miss", "miss", "maybe", "maybe", "hit", "hit"]
    assert [r.spots for r in results[2:]] == [6, 7, 16, 61]  # a hit's list may hold a noise peak


def test_tolerating_more_blanks_only_ever_keeps_more(factory):
    frames = [factory.make_hit(count, photons=50) for count in range(8) for _ in range(3)]
    kept = [
        np.array(
            [r.verdict != "miss" for r in HitFinder(blank_share=blank_share).judge_all(frames)]
        )
        for blank_share in (0.001, 0.01, 0.3)
    ]
    assert (np.diff(np.array(kept, int), axis=0) >= 0).all()
    assert kept[0].sum() < kept[2].sum()


@pytest.mark.parametrize("blank_share", [0.001, 0.02, 0.5])
@pytest.mark.parametrize("calibration", [None, Calibration(0), Calibration(4), Calibration(19)])
def test_the_threshold_is_no_stricter_with_less_calibration(blank_share, calibration):
    classifier = Classifier(ModelSettings(device="cpu", blank_share=blank_share))
    setup = Setup((64, 64), np.dtype("u2"))
    calibrated_threshold = classifier.get_threshold(Context(setup, Calibration(100)))
    assert classifier.get_threshold(Context(setup, calibration)) <= calibrated_threshold


@pytest.mark.parametrize("name", sorted(REAL))
@pytest.mark.slow
def test_real_frames_are_right_however_they_are_turned_or_scaled(test_data, judge, name):
    with h5py.File(test_data / "frames" / f"{name}.h5") as file:
        frames, labels = file["data"][:], file["label"][:]
    for index, frame in enumerate(frames.reshape(-1, *frames.shape[-2:])):
        allowed = BORDERLINE.get((name, index), ALLOWED[labels[index]])
        for view in (frame, frame[::-1], frame[:, ::-1], frame.T, frame * np.float32(30)):
            assert judge(view).verdict in allowed


def observe_shots(simulator, setup, shots):
    classifier = Classifier(ModelSettings(device="cpu"))
    return (
        classifier.observe_frame(Image.from_array(simulator.simulate_shot(n).pixels), setup)
        for n in shots
    )


@pytest.mark.parametrize("declared", [None, 300.0])
@pytest.mark.slow
def test_gain_and_beam_are_learned_even_against_a_wrong_declaration(declared):
    simulator = Simulator(build_standard_experiment(0.25, "f4", dirty=True), seed=902)
    setup = Setup(simulator.geometry.shape, simulator.readout.dtype, gain=declared)
    calibration = learn_calibration(setup, observe_shots(simulator, setup, range(30)))
    assert calibration.response.gain == pytest.approx(9.5, rel=0.15)
    assert calibration.beam_px == pytest.approx(
        -np.array(simulator.geometry.panels[0].corner), abs=2
    )


@pytest.mark.slow
def test_a_learner_follows_drift():
    before = build_standard_experiment(0.1, "f4")
    after = replace(before, detector=replace(before.detector, gain=25.0))
    setup = Setup(Simulator(before).geometry.shape, np.dtype("f4"))
    learner, gains = Learner(setup), []
    for experiment in (before, after):
        observations = observe_shots(Simulator(experiment, 903), setup, range(Learner.EPOCH_FRAMES))
        gains.append(
            [learner.add_observation(observation) for observation in observations][-1].response.gain
        )
    assert gains == pytest.approx([9.5, 25.0], rel=0.15)
