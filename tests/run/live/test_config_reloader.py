"""Reloading the settings of a daemon with SIGHUP while frames arrive."""

import json
import signal

import h5py
import numpy as np
import pytest

from tests.run.live.shared_run import open_shared_run, send_until_discarded
from tools.faults import harness

pytestmark = pytest.mark.slow

INVALID_CONFIGS = {
    "unknown_key": "[model]\nblank_shar = 0.1",
    "transposed_mask": "[detector]\nmask = 'transposed.h5'",
    "restart_only_key": "[live]\nlink = 'x'",
}
VALID_CONFIG = (
    "[model]\nblank_share = 0.05\n[output]\nkeep_all = true\n[detector]\nmask = 'mask.h5'"
)


def write_masks(directory):
    mask = np.zeros(harness.FRAME_SHAPE, "u1")
    mask[:, :8] = 1
    for name, values in (("mask.h5", mask), ("transposed.h5", mask.T)):
        with h5py.File(directory / name, "w") as file:
            file["mask"] = values


def request_reload(daemon, config):
    daemon.config_path.write_text(config)
    daemon.process.send_signal(signal.SIGHUP)


@pytest.fixture(scope="module")
def reloaded_run(tmp_path_factory):
    with open_shared_run(tmp_path_factory, config="[live]\nwarmup_frames = 0\n") as run:
        detector, daemon = run.detector, run.daemon
        write_masks(daemon.config_path.parent)
        detector.send_start("s")
        run.snapshots["first_count"] = first_count = send_until_discarded(detector, daemon, "s")
        for fault_count, (name, config) in enumerate(INVALID_CONFIGS.items(), 1):
            request_reload(daemon, config)
            run.snapshots[name] = daemon.wait_for_metric("faults_total:reload", fault_count)
        request_reload(daemon, VALID_CONFIG)
        detector.send_images("s", range(first_count, first_count + 100), rate_hz=200)
        daemon.wait_for_metric("settings_version", 2)
        daemon.wait_for_metric("frames_total", first_count + 100)
        detector.send_images("s", range(first_count + 100, first_count + 150), rate_hz=100)
    run.rows.sort(key=lambda row: int(row["event"]))
    return run


@pytest.mark.parametrize("name", INVALID_CONFIGS)
def test_an_invalid_config_is_refused(reloaded_run, name):
    assert reloaded_run.snapshots[name]["settings_version"] == 1


def test_a_reload_loses_no_frame(reloaded_run):
    frame_count = reloaded_run.snapshots["first_count"] + 150
    assert [int(row["event"]) for row in reloaded_run.rows] == list(range(frame_count))


def test_earlier_frames_follow_the_old_settings(reloaded_run):
    rows = reloaded_run.rows[: reloaded_run.snapshots["first_count"]]
    assert {(row["settings"], row["kept"]) for row in rows} == {("1", "0"), ("1", "1")}


def test_later_frames_follow_the_new_settings(reloaded_run):
    reasons = {row["kept_as"] for row in reloaded_run.rows if row["settings"] == "2"}
    assert reasons - {"sample"} == {"verdict", "keep_all"}


def test_later_files_hold_the_new_mask_and_settings(reloaded_run):
    with h5py.File(reloaded_run.directory / reloaded_run.rows[-1]["file"]) as file:
        assert file["/entry_1/data_1/mask"][:, :8].all()
        assert json.loads(file["/entry_1/process_1/settings"][()])["model"]["blank_share"] == 0.05
