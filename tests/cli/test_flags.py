"""Each flag reaches its setting."""

from operator import attrgetter
from pathlib import Path

import pytest

import hitfinder.config
from hitfinder.config import load_config
from hitfinder.errors import InputError

REPLAY, LIVE = "replay run.h5 -o out", "live ipc://source -o out"
DETECTOR_FLAGS = [
    ("--dataset frames", "input.dataset", "frames"),
    ("--axes frame,ss,fs", "input.axes", ("frame", "ss", "fs")),
    ("--field delay=/a=b", "input.fields", {"delay": "/a=b"}),
    ("--detector eiger", "detector.name", "eiger"),
    ("--geometry /a.geom", "detector.geometry", Path("/a.geom")),
    ("--mask /mask.h5", "detector.mask", Path("/mask.h5")),
    ("--mask-good 0", "detector.mask_good", 0),
    ("--dark /dark.h5", "detector.dark", Path("/dark.h5")),
    ("--gain-map /gain.h5", "detector.gain_map", Path("/gain.h5")),
]
RUN_FLAGS = [
    ("--model alexnet", "model.name", "alexnet"),
    ("--device cpu", "model.device", "cpu"),
    ("--blank-share 0.05", "model.blank_share", 0.05),
    ("--cell /a.cell", "indexing.cell", Path("/a.cell")),
    ("--keep-all", "output.keep_all", True),
    ("--workers 3", "workers.count", 3),
    ("--http 0", "monitor.http", "0"),
    ("--group-by delay", "monitor.group_by", "delay"),
    ("--log-format json", "monitor.log_format", "json"),
]
STREAM_FLAGS = [
    ("--protocol sls", "input.protocol", "sls"),
    ("--socket sub", "input.socket", "sub"),
    ("--bind", "input.bind", True),
]
LIVE_FLAGS = [
    ("--forward ipc://forward", "live.forward", "ipc://forward"),
    ("--indexer ipc://indexer", "live.indexer", "ipc://indexer"),
    ("--link ipc://link", "live.link", "ipc://link"),
    ("--peer ipc://peer", "live.peers", ("ipc://peer",)),
]


@pytest.fixture
def get_config(run_command, monkeypatch):
    """A function that returns the configuration of a command line, without running it."""
    configs = []

    def load_config_and_exit(*arguments):
        configs.append(load_config(*arguments))
        raise InputError("stopped by the test")

    def run_until_configured(command_line):
        _, output = run_command(*command_line.split())
        assert len(configs) == 1, output
        return configs[0]

    monkeypatch.setattr(hitfinder.config, "load_config", load_config_and_exit)
    return run_until_configured


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (REPLAY, DETECTOR_FLAGS + RUN_FLAGS),
        (LIVE, DETECTOR_FLAGS + RUN_FLAGS + STREAM_FLAGS + LIVE_FLAGS),
        ("inspect run.h5", DETECTOR_FLAGS + STREAM_FLAGS),
    ],
    ids=["replay", "live", "inspect"],
)
def test_each_flag_sets_its_setting(get_config, command, flags):
    config = get_config(" ".join([command, *(flag for flag, _, _ in flags)]))
    actual = {setting: attrgetter(setting)(config) for _, setting, _ in flags}
    assert actual == {setting: value for _, setting, value in flags}


def test_a_switch_that_is_off_leaves_the_value_in_the_file(get_config, tmp_path):
    (tmp_path / "a.toml").write_text("[output]\nkeep_all = true\n")
    assert get_config(f"{REPLAY} --config {tmp_path}/a.toml").output.keep_all is True


def test_a_field_without_a_name_is_refused(run_command):
    exit_code, output = run_command("inspect", "run.h5", "--field", "/delay")
    assert exit_code == 2
    assert "NAME=PATH" in output
