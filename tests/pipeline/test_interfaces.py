"""`replay`, `CalibratedRun` and a calibrated `HitFinder` agree on one run."""

import h5py
import numpy as np
import pytest

from hitfinder import HitFinder
from hitfinder.config import Config
from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.pipeline.calibration import select_sample_indices
from hitfinder.run.replay import run_replay
from tools.faults import harness

pytestmark = pytest.mark.slow

FRAME_COUNT = 150  # more than the calibration's sample


@pytest.fixture(scope="module")
def frames():
    """Weak hits and blanks, with hot pixels that only a calibration can tell from spots."""
    frames = np.array(
        [harness.get_pixels(event, series=harness.WEAK_HIT_SERIES) for event in range(FRAME_COUNT)]
    )
    frames[:, 20:240:20, 100] += 300
    return frames


@pytest.fixture(scope="module")
def run_path(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("interfaces") / "run.h5"
    with h5py.File(path, "w") as file:
        file["data"] = frames
    return path


@pytest.fixture(scope="module")
def replay_rows(run_path):
    run_replay([run_path], run_path.with_name("out"))
    rows = harness.audit_output(run_path.with_name("out"), check_pixels=False)
    return sorted(rows, key=lambda row: int(row["index"]))


def assert_same_results(judgements, rows):
    assert [(j.verdict, j.spots) for j in judgements] == [
        (row["verdict"], int(row["spots"])) for row in rows
    ]
    expected_scores = [float(row["score"]) for row in rows]
    assert [j.score for j in judgements] == pytest.approx(expected_scores, abs=0.01)


def test_replay_keeps_the_weak_hits_and_vetoes_the_blanks(replay_rows):
    hit_verdicts = {row["verdict"] for row in replay_rows if harness.is_hit(row["event"])}
    blank_verdicts = [row["verdict"] for row in replay_rows if not harness.is_hit(row["event"])]
    assert hit_verdicts <= {"hit", "maybe"}
    assert blank_verdicts.count("miss") > 0.9 * len(blank_verdicts)


def test_a_calibrated_run_agrees_with_replay(run_path, replay_rows):
    with CalibratedRun([run_path], Config()) as run:
        assert_same_results(list(run.judge_frames(range(FRAME_COUNT))), replay_rows)


def test_a_finder_calibrated_from_the_same_sample_agrees_with_replay(frames, replay_rows):
    finder = HitFinder()
    finder.calibrate(frames[select_sample_indices(np.arange(FRAME_COUNT))])
    assert_same_results(list(finder.judge_all(frames)), replay_rows)
