"""Files written by release 0.1.0 open, recover and resume. README.md describes them."""

import fcntl
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from hitfinder import HitFinder
from hitfinder.classify import compute_model_hash
from hitfinder.config import Config
from hitfinder.detector.calibration_files import open_dark
from hitfinder.learn.labels import read_labels
from hitfinder.sources import open_run
from tools.faults import harness

ARCHIVE = Path(__file__).with_name("release-0.1.0.tar.xz")
ORIGINAL_DIRECTORY = Path("/tmp/hitfinder-release-0.1.0")
SHAPE = (80, 96)
FRAME_COUNT = 28
RELEASED_MODEL_HASH = "d2363e2bb6a302ba97ae9c4acb63be96554578a042e8de1086b071f9a80dff6a"

pytestmark = pytest.mark.slow


@pytest.fixture
def release():
    """Extract the archive at its original path, locked against concurrent test runs."""
    with ORIGINAL_DIRECTORY.with_name(f"{ORIGINAL_DIRECTORY.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(ORIGINAL_DIRECTORY, ignore_errors=True)
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(ORIGINAL_DIRECTORY, filter="data")
        yield ORIGINAL_DIRECTORY
        shutil.rmtree(ORIGINAL_DIRECTORY)


def run_command(*arguments):
    result = harness.run_hitfinder(*arguments)
    assert result.returncode == 0, result.stderr


def resume_replay(release, name, *flags):
    geometry = "--geometry", release / "detector.geom"
    return harness.run_hitfinder(
        "replay", release / "run.h5", "-o", release / name, *geometry, *flags
    )


def get_hit_events(rows):
    return sorted(int(row["event"]) for row in rows if row["verdict"] == "hit")


def test_recover_leaves_a_complete_directory_complete(release):
    run_command("recover", release / "complete")
    assert get_hit_events(harness.audit_output(release / "complete")) == list(
        range(0, FRAME_COUNT, 4)
    )
    summary = harness.read_summary(release / "complete")
    assert summary["complete"]
    assert summary["groups"]["0"] == {"hit": 7, "maybe": 0, "miss": 7}


def test_saved_plots_load(release):
    (release / "complete/summary.json").unlink()
    run_command("recover", release / "complete")
    groups = harness.read_summary(release / "complete")["groups"]
    assert {value: counts["miss"] for value, counts in groups.items()} == {"0": 7, "1": 14}


def test_report_is_written(release):
    run_command("report", release / "complete", "-o", release / "new.html")
    assert '"frames":28' in (release / "new.html").read_text()


def test_stored_frames_replay(release):
    run_command("replay", release / "complete/hits.lst", "-o", release / "again")
    verdicts = harness.read_summary(release / "again")["verdicts"]
    assert (verdicts["hit"] + verdicts["maybe"], sum(verdicts.values())) == (7, 8)


@pytest.mark.parametrize(
    ("name", "expected_hits"),
    [("killed-replay", [0, 4, 8, 12]), ("killed-live", [0, 4, 8, 12, 16, 20])],
)
def test_killed_run_recovers(release, name, expected_hits):
    run_command("recover", release / name)
    assert get_hit_events(harness.audit_output(release / name)) == expected_hits


@pytest.mark.parametrize("model", ["default", "adapted"])
def test_killed_replay_resumes(release, model):
    """A replay resumes with the weights that started it. Other default weights are refused."""
    name, flags = "killed-replay", ()
    if model == "adapted":
        name, flags = "killed-replay-adapted", ("--model", release / "adapted.safetensors")
    result = resume_replay(release, name, *flags)
    if model == "default" and compute_model_hash(Config().model) != RELEASED_MODEL_HASH:
        assert result.returncode == 2, result.stderr
        for text in ("different model", RELEASED_MODEL_HASH[:12], "--model", "hitfinder 0.1.0"):
            assert text in result.stderr
        run_command("recover", release / name)  # the refusal has lost no frame
        assert get_hit_events(harness.audit_output(release / name)) == [0, 4, 8, 12]
        return
    assert result.returncode == 0, result.stderr
    rows = harness.audit_output(release / name)
    assert sorted(int(row["index"]) for row in rows) == list(range(FRAME_COUNT))
    assert get_hit_events(rows) == list(range(0, FRAME_COUNT, 4))
    assert harness.read_summary(release / name)["timing"]["frames"] < FRAME_COUNT
    assert not (release / name / "hits-2.lst").exists()


def test_killed_live_run_continues_its_series(release):
    output_directory = release / "killed-live"
    with (
        harness.FakeDetector() as detector,
        harness.DaemonProcess(detector.url, output_directory, "--workers", 1) as daemon,
    ):
        daemon.wait_until_ready()
        detector.send_images("7", range(22, 40), shape=SHAPE)
        detector.send_end("7")
        daemon.wait_for_metric("frames_total", 18)
        summary = daemon.stop()
    rows = harness.audit_output(output_directory)
    assert get_hit_events(rows)[:6] == list(range(0, 22, 4))  # the verdicts of release 0.1.0
    crystal_events = [int(row["event"]) for row in rows if row["verdict"] in ("hit", "maybe")]
    assert sorted(crystal_events) == list(range(0, 40, 4))
    assert "no_start" not in summary["faults"]  # the saved start message was read
    assert not (output_directory / "hits-2.lst").exists()


def test_dark_opens(release):
    dark = open_dark(release / "dark.h5")
    ss, fs = np.indices((512, 1024))
    expected = (3000 + 16 * (ss // 64) + fs // 128).astype(np.float32)
    expected[100, 200] = np.nan
    assert (dark.scheme, np.argwhere(dark.bad_pixels).tolist()) == ("jungfrau", [[100, 200]])
    np.testing.assert_allclose(dark.read_pedestal(0)[0], expected, atol=0.01)


def test_labels_open(release):
    config = Config()
    with open_run([release / "run.h5"], config.input, config.detector) as run:
        labels = read_labels([release / "labels.csv"], run)
    assert labels == {0: "hit", 1: "miss", 4: "hit", 5: "miss"}


def test_adapted_weights_classify(release):
    finder = HitFinder(model=release / "adapted.safetensors", learn=False)
    verdicts = [finder.judge(harness.get_pixels(event, SHAPE)).verdict for event in range(4)]
    assert verdicts == ["hit", "miss", "miss", "miss"]
