from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from hitfinder import HitFinder
from hitfinder.classify.guard.decision import Guard
from hitfinder.codec import decode
from hitfinder.detector.context import Calibration, Context, NoiseModel
from hitfinder.detector.setup import Setup
from hitfinder.frame import PEAK_DTYPE, Image, Judgement, Verdict
from hitfinder.pipeline.self_test import (
    FrameSurvey,
    Trial,
    TrialRound,
    TrialWindow,
    evaluate_sample,
    run_trial_round,
)
from hitfinder.pipeline.spot_templates import SpotOverlay, cut_templates
from hitfinder.veto import VetoState, VetoStatus, get_least_favourable
from tests.classify.guard.networks import write_veto_all_weights

SHAPE = (200, 240)


def get_status(kept_count, lost_count):
    window = TrialWindow()
    window.add_trials([Trial(False)] * lost_count + [Trial(True)] * kept_count)
    return window.get_status()


def make_context(dtype, gain=1.0, mask=None):
    return Context(Setup(SHAPE, np.dtype(dtype), mask=mask), Calibration(100, NoiseModel(gain)))


def make_blanks(count):
    return np.random.default_rng(0).poisson(2.0, (count, *SHAPE)).astype("u2")


def measure_added_signal(pixels, context, templates=(), seed=0):
    rng = np.random.default_rng(seed)
    overlay = SpotOverlay(Image.from_array(pixels), context, templates, 6, rng)
    return decode(overlay.render_image(8.0)).astype(float) - pixels


@pytest.mark.parametrize(
    ("kept_count", "lost_count", "expected"),
    [
        (0, 0, "pending"),
        (39, 0, "pending"),
        (38, 2, "passed"),
        (37, 3, "pending"),
        (95, 5, "passed"),
        (94, 6, "failed"),
        (0, 6, "failed"),
        (100, 50, "passed"),  # the losses have left the window
    ],
)
def test_state_follows_from_the_recent_trials(kept_count, lost_count, expected):
    assert get_status(kept_count, lost_count).state == expected


@given(st.lists(st.booleans(), max_size=130))
def test_the_veto_never_passes_below_95_percent(outcomes):
    window = TrialWindow()
    window.add_trials(map(Trial, outcomes))
    recent = outcomes[-100:]
    is_sufficient = len(recent) >= 40 and sum(recent) >= 0.95 * len(recent)
    assert (window.get_status().state == VetoState.PASSED) == is_sufficient


def test_the_detection_limit_is_the_median_of_the_measured_limits():
    window = TrialWindow()
    window.add_trials([Trial(True, 4.0), Trial(True), Trial(True, 6.0), Trial(False, np.inf)])
    assert window.get_status().detection_limit_sigma == 6


def test_the_least_favourable_status_is_the_failed_one():
    statuses = [VetoStatus(state) for state in ("passed", "failed", "pending")]
    assert get_least_favourable(statuses).state == "failed"


def test_a_sample_without_a_miss_stays_pending():
    status = evaluate_sample({0: FrameSurvey(False, [])}, lambda *_: [Trial(True)] * 40)
    assert (status.state, status.trial_count) == ("pending", 0)


@pytest.mark.parametrize("miss_count", [1, 7, 100])
def test_an_undecided_sample_gets_a_second_round(miss_count):
    def run_round(indices, trial_round):
        count = len(indices) * trial_round.trials_per_frame
        return [Trial(trial_round.number > 0 or number >= 3) for number in range(count)]

    status = evaluate_sample(dict.fromkeys(range(miss_count), FrameSurvey(True, [])), run_round)
    assert (status.state, status.trial_count) == ("passed", 100)


@pytest.mark.parametrize(("background", "expected_core"), [(0.01, 20), (100, 8 * 30)])
def test_added_spots_have_8_sigma_and_at_least_20_photons(background, expected_core):
    gain = 7.0
    pixels = (gain * np.random.default_rng(1).poisson(background, SHAPE)).astype("f4")
    cores = []
    for seed in range(10):
        photons = measure_added_signal(pixels, make_context("f4", gain), seed=seed) / gain
        core_sums = 9 * ndimage.uniform_filter(photons, 3)
        labels, count = ndimage.label(core_sums > expected_core / 4)
        cores += list(ndimage.maximum(core_sums, labels, range(1, count + 1)))
    assert len(cores) == pytest.approx(60, abs=2)
    assert np.mean(cores) == pytest.approx(expected_core, rel=0.12)


def test_spots_leave_masked_and_flagged_pixels_unchanged():
    pixels, mask = make_blanks(1)[0], np.zeros(SHAPE, bool)
    mask[::20], pixels[:, ::30] = True, 65535
    signal = measure_added_signal(pixels, make_context("u2", mask=mask))
    assert (signal[mask].sum(), signal[:, ::30].sum()) == (0, 0)
    assert signal.sum() > 120


def test_a_fully_masked_frame_cannot_be_tested():
    image, context = (
        Image.from_array(make_blanks(1)[0]),
        make_context("u2", 1, np.ones(SHAPE, bool)),
    )
    assert not SpotOverlay(image, context, [], 6, np.random.default_rng(0)).is_complete


def test_templates_keep_the_shape_of_the_runs_spots():
    pixels, peaks = make_blanks(1)[0], np.zeros(12, PEAK_DTYPE)
    peaks["ss"], peaks["fs"] = np.mgrid[50:151:50, 45:196:50].reshape(2, -1)
    peaks["snr"] = 100
    for ss, fs in zip(peaks["ss"].astype(int), peaks["fs"].astype(int), strict=True):
        pixels[ss, fs - 7 : fs + 8] += 300
    judgement = Judgement(Verdict.HIT, peaks=peaks)
    templates = cut_templates(Image.from_array(pixels), judgement, make_context("u2"))
    assert [np.argwhere(template > 0.1).shape[0] for template in templates] == [15] * 4


@pytest.fixture
def blind_model(tmp_path, monkeypatch):
    """Weights that veto every frame, with the guard disabled."""
    monkeypatch.setattr(Guard, "check_veto", lambda *_: None)
    return write_veto_all_weights(tmp_path / "blind.safetensors")


@pytest.mark.slow
def test_a_learning_finder_stops_vetoing_when_the_self_test_fails(blind_model):
    results = list(HitFinder(model=blind_model).judge_all(make_blanks(130)))
    assert {result.verdict for result in results[:90]} == {"miss"}
    assert {result.verdict for result in results[120:]} == {"unclassified"}
    assert "self-test failed" in results[-1].reason


@pytest.mark.slow
def test_calibrate_runs_the_self_test(blind_model):
    finder, blanks = HitFinder(model=blind_model), make_blanks(30)
    finder.calibrate(blanks)
    assert finder.judge(blanks[0]).verdict == "unclassified"


@pytest.mark.slow
def test_a_learning_finder_keeps_vetoing_with_the_default_model():
    verdicts = [result.verdict for result in HitFinder().judge_all(make_blanks(200))]
    assert verdicts[100:].count("miss") >= 98


def test_a_frame_too_bright_to_add_photons_to_gives_no_trial():
    image = Image.from_array(make_blanks(1)[0] * np.float32(1e29))
    trial_round = TrialRound(number=0, trials_per_frame=2, templates=[])
    processor = SimpleNamespace(probe_images=lambda *_: [Judgement(Verdict.HIT)])
    assert run_trial_round(processor, image, 0, make_context("f4"), trial_round) == []
