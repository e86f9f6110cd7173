import h5py
import numpy as np
import pytest
from matplotlib.image import imread

from hitfinder.config import load_config
from hitfinder.frame import PEAK_DTYPE
from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.learn.explain.candidates import Candidate, match_peak_list
from hitfinder.learn.explain.frame import explain_frame
from hitfinder.learn.simulate.files import write_run
from tests.learn.commands import create_small_simulator
from tools.compare_models import measure_saliency_shares

pytestmark = pytest.mark.slow

SIMULATOR = create_small_simulator(1, 0.25, crystal_share=1, zingers=8, ice=1)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("run") / "run.cxi", SIMULATOR, range(4))[0]


def test_the_candidates_are_those_behind_the_verdict(frames):
    config, fault_reasons, reasons = load_config(None, {}), [], set()
    with CalibratedRun([frames], config) as run:
        for index, judgement in enumerate(run.judge_frames(range(4))):
            candidates = explain_frame(run, index, config.model).candidates
            positions = [(c.ss, c.fs) for c in candidates if c.is_peak]
            assert sorted(positions) == sorted(judgement.peaks[["ss", "fs"]].tolist())
            assert all((c.score > 0.5) == (c.reason in ("", "part")) for c in candidates)
            shot = SIMULATOR.simulate_shot(index)
            fault_positions = np.column_stack(np.divmod(shot.fault_pixels, shot.pixels.shape[1]))
            fault_reasons += [
                c.reason
                for c in candidates
                if (abs(fault_positions - (c.ss, c.fs)).max(1) < 1).any()
            ]
            reasons |= {c.reason for c in candidates}
    assert fault_reasons.count("fault") > len(fault_reasons) / 2
    assert reasons & {"listed", "ring", "structure"}


def test_merged_and_added_peaks_get_their_reasons():
    candidates = [
        Candidate(10, 10, 9, 0.9, ""),
        Candidate(10, 16, 7, 0.8, ""),
        Candidate(50, 50, 20, 0.1, "fault"),
        Candidate(70, 70, 4, 0.1, "noise"),
    ]
    peaks = np.zeros(3, PEAK_DTYPE)
    peaks["ss"], peaks["fs"] = (10, 50, 90), (12, 50, 90)
    assert [(c.fs, c.reason, c.format_score()) for c in match_peak_list(candidates, peaks)] == [
        (12, "", "0.90"),
        (16, "part", "0.80"),
        (50, "guard", "0.10"),
        (70, "noise", "0.10"),
        (90, "guard", "-"),
    ]


def test_peaks_are_explained_in_a_frame_without_candidates():
    assert [c.reason for c in match_peak_list([], np.zeros(2, PEAK_DTYPE))] == ["guard", "guard"]


@pytest.mark.parametrize("model", ["default", "alexnet"])
def test_the_command_writes_a_figure(hitfinder, frames, tmp_path, model):
    output = hitfinder("explain", frames, "--frame", 1, "--model", model, "-o", tmp_path / "a.png")
    assert "frame 1 is a" in output
    assert ("a spot" in output) == (model == "default")
    assert imread(tmp_path / "a.png").std() > 0.05


def test_a_frame_beyond_the_input_is_refused(hitfinder, frames):
    assert "frames 0 to 3" in hitfinder("explain", frames, "--frame", 4, code=2)


def test_an_unclassified_frame_gets_its_reason(hitfinder, tmp_path):
    with h5py.File(tmp_path / "flagged.cxi", "w") as file:
        file["entry_1/data_1/data"] = np.full((1, 128, 128), 65535, "u2")
    output = hitfinder("explain", tmp_path / "flagged.cxi", "-o", tmp_path / "a.svg")
    assert "unclassified, and kept: most of the frame" in output


@pytest.mark.parametrize("model", ["alexnet", "deepfreak"])
def test_saliency_lies_on_true_spots(model):
    area, untrained, trained = measure_saliency_shares(model, 4)
    assert trained > max(1.5 * untrained, 5 * area)
