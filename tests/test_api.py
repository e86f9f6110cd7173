import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import hitfinder
from hitfinder import HitFinder, HitfinderError
from hitfinder.classify import Classifier
from hitfinder.learn.simulate import Simulator, build_standard_experiment

pytestmark = pytest.mark.slow  # each test loads the model


@pytest.fixture(scope="module")
def frames():
    """Twelve simulated frames, from the strongest hit to a blank."""
    simulator = Simulator(build_standard_experiment(0.25, crystal_share=0.5), seed=904)
    shots = [simulator.simulate_shot(n) for n in range(12)]
    return np.stack([shot.pixels for shot in sorted(shots, key=lambda shot: -shot.visible_count)])


def approximate_scores(results):
    return pytest.approx([result.score for result in results], abs=1e-3)


def test_one_call_gives_verdict_score_and_peaks(frames):
    hit, blank = hitfinder.judge(frames[0]), hitfinder.judge(frames[-1])
    assert (hit.verdict, blank.verdict) == ("hit", "miss")
    assert hit.score > blank.score
    assert len(hit.peaks) == hit.spots > 10
    assert sum(hit.probabilities) == pytest.approx(1)


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda frame: frame.astype(">u2"), id="big_endian"),
        pytest.param(np.asfortranarray, id="fortran_order"),
        pytest.param(lambda frame: np.repeat(frame, 2, axis=1)[:, ::2], id="strided"),
        pytest.param(lambda frame: frame.astype("f8"), id="float64"),
        pytest.param(lambda frame: frame.tolist(), id="list"),
        pytest.param(lambda frame: frame.reshape(2, 256, 512), id="modules"),
    ],
)
def test_any_array_of_the_same_values_gives_the_same_peaks(frames, convert):
    expected = hitfinder.judge(frames[0]).spots
    assert hitfinder.judge(convert(frames[0])).spots == pytest.approx(expected, abs=3)


@pytest.fixture(scope="module")
def calibrated_finder(frames):
    finder = HitFinder()
    finder.calibrate(frames)
    return finder


@pytest.fixture(scope="module")
def single_call_scores(calibrated_finder, frames):
    return [calibrated_finder.judge(frame).score for frame in frames]


def test_a_batch_agrees_with_single_calls(calibrated_finder, frames, single_call_scores):
    assert single_call_scores == approximate_scores(calibrated_finder.judge_all(frames))


def test_a_reader_may_reuse_its_buffer(calibrated_finder, frames, single_call_scores):
    def iter_frames_in_one_buffer():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    judgements = calibrated_finder.judge_all(iter_frames_in_one_buffer())
    assert single_call_scores == approximate_scores(judgements)


def test_threads_agree_with_single_calls(calibrated_finder, frames, single_call_scores):
    with ThreadPoolExecutor(4) as pool:
        assert single_call_scores == approximate_scores(pool.map(calibrated_finder.judge, frames))


def test_a_classifier_exception_makes_the_frame_unclassified(frames, monkeypatch):
    monkeypatch.setattr(Classifier, "judge", lambda *_, **__: 1 / 0)
    judgement = hitfinder.judge(frames[-1])
    assert judgement.verdict == "unclassified"
    assert "ZeroDivisionError" in judgement.reason


def test_frames_of_several_shapes_keep_their_order(frames):
    mixed = [frames[0], frames[-1][:400], frames[-1], frames[0][:, :400]]
    assert [r.verdict for r in HitFinder().judge_all(mixed)] == ["hit", "miss", "miss", "hit"]


def test_repeating_one_frame_never_masks_its_spots(frames):
    finder = HitFinder()
    spot_counts = [finder.judge(frames[0]).spots for _ in range(110)]
    assert min(spot_counts) > 0.9 * spot_counts[0]


@pytest.mark.parametrize("mask_kind", ["array", "file", "masked_array"])
def test_no_peak_is_in_the_mask(frames, tmp_path, mask_kind):
    mask = np.zeros(frames[0].shape, bool)
    mask[:150] = True
    with h5py.File(tmp_path / "mask.h5", "w") as file:
        file["data/data"] = (~mask).astype("u1")
    if mask_kind == "masked_array":
        judgement = hitfinder.judge(np.ma.array(frames[0], mask=mask))
    else:
        file_options = {"mask": str(tmp_path / "mask.h5"), "mask_good": 1}
        finder = HitFinder(mask=mask) if mask_kind == "array" else HitFinder(**file_options)
        judgement = finder.judge(frames[0])
    assert judgement.peaks["ss"].min() > 149 > hitfinder.judge(frames[0]).peaks["ss"].min()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: hitfinder.judge(np.zeros(5)), "2D array"),
        (lambda: hitfinder.judge(np.zeros((4, 4), complex)), "complex"),
        (lambda: hitfinder.judge(np.zeros((0, 4))), "pixels"),
        (lambda: hitfinder.judge(np.broadcast_to(0, (10**5, 10**5))), "pixels"),
        (lambda: HitFinder(mask=np.ones((4, 4), int)), "boolean"),
        (lambda: HitFinder(mask=np.ones((4, 5), bool)).judge(np.zeros((9, 9))), "4.*5"),
        (lambda: HitFinder(model="absent"), "no model"),
        (lambda: HitFinder(geometry="absent.geom"), "absent.geom"),
        (lambda: HitFinder(blank_share=2), "blank_share"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(HitfinderError, match=cause):
        call()


def test_importing_the_package_and_the_commands_loads_no_large_library():
    code = (
        "import sys, hitfinder.cli\nsys.argv[1:] = ['--help']\n"
        "try: hitfinder.cli.main()\n"
        "finally: print(sorted({'numpy', 'torch', 'numba', 'h5py'} & set(sys.modules)))"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout.splitlines()[-1] == "[]"
