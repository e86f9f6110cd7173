"""The self-test in `replay` and `live`: no miss is discarded unless it has passed."""

import os
import signal
from collections import Counter

import pytest

from tests.classify.guard.networks import write_veto_all_weights
from tools.faults import harness

pytestmark = pytest.mark.slow

SHAPE = (160, 192)
DISABLE_GUARD = """
import sys

if "hitfinder.run.worker_process" in sys.orig_argv:
    from hitfinder.classify.guard.decision import Guard

    Guard.check_veto = lambda *_: None
"""


@pytest.fixture
def blind_model(tmp_path, monkeypatch):
    """Weights that veto every frame, with the guard disabled in every worker."""
    (tmp_path / "sitecustomize.py").write_text(DISABLE_GUARD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return write_veto_all_weights(tmp_path / "blind.safetensors")


def replay_frames(directory, *flags):
    run = harness.write_run(directory / "run.h5", 120, SHAPE)
    result = harness.run_hitfinder("replay", run, "-o", directory / "out", *flags)
    assert result.returncode == 0, result.stderr
    return harness.read_summary(directory / "out"), harness.audit_output(directory / "out")


def stream_until_state(detector, daemon, state, events):
    """Send frames of `events` until the veto has `state`."""

    def has_state():
        detector.send_images("s", [next(events) for _ in range(10)], shape=SHAPE)
        return state in daemon.log_text

    harness.wait_until(has_state, state)


def test_a_replay_passes_before_it_discards_its_first_miss(tmp_path):
    summary, rows = replay_frames(tmp_path)
    veto = summary["veto"]
    assert (veto["state"], veto["trial_count"] >= 40) == ("passed", True)
    assert 2 <= veto["detection_limit_sigma"] <= 8
    assert {row["kept_as"] for row in rows if row["verdict"] == "miss"} <= {"", "sample"}


def test_a_replay_with_a_blind_decision_discards_nothing(tmp_path, blind_model):
    summary, rows = replay_frames(tmp_path, "--model", blind_model)
    assert (summary["veto"]["state"], summary["veto"]["kept_count"]) == ("failed", 0)
    assert Counter((row["verdict"], row["kept"]) for row in rows) == {("unclassified", "1"): 120}


def test_live_stores_misses_until_it_passes_and_tests_a_new_model_again(tmp_path, blind_model):
    config, events = "[live]\nwarmup_frames = 0\n", iter(range(10**6))
    with (
        harness.FakeDetector() as detector,
        harness.DaemonProcess(
            detector.url, tmp_path / "out", "--workers", 1, config=config
        ) as daemon,
    ):
        daemon.wait_until_ready()
        detector.send_start("s")
        stream_until_state(detector, daemon, "the veto is in force", events)
        detector.send_images("s", [next(events) for _ in range(20)], shape=SHAPE)
        daemon.wait_for_metric("frames_total", next(events))
        daemon.config_path.write_text(f"{config}[model]\nname = '{blind_model}'\n")
        daemon.process.send_signal(signal.SIGHUP)
        stream_until_state(detector, daemon, "self-test failed", events)
        summary = daemon.stop()
    rows = harness.audit_output(tmp_path / "out")
    first_misses = [row for row in rows[:100] if row["verdict"] == "miss"]
    assert {row["kept_as"] for row in first_misses} - {"sample"} == {"self_test"}
    assert {row["kept"] for row in rows if row["settings"] == "1"} == {"0", "1"}
    assert {row["kept"] for row in rows if row["settings"] == "2"} == {"1"}
    assert summary["veto"]["state"] == "failed"
