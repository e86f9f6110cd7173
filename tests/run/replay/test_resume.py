"""Which changes a replay accepts between the command that starts it and one that resumes it."""

import os

import h5py
import numpy as np
import pytest

from hitfinder.config import load_config
from hitfinder.errors import InputError
from hitfinder.frame import Verdict
from hitfinder.run.replay.plan import build_plan
from hitfinder.run.replay.resume import check_resume
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.store.rows import Row
from tools.faults import harness

SHAPE = (48, 40)


def write_mask(path, bad_row):
    with h5py.File(path, "w") as file:
        file["mask"] = np.indices(SHAPE)[0] == bad_row
    return path


def resume_replay(directory, flags=None, model_hash="a" * 64):
    root = directory.path.parent
    config = load_config(None, {"detector.mask": root / "mask.h5"} | (flags or {}))
    check_resume(build_plan([root / "run.h5"], config), model_hash, directory)


@pytest.fixture
def directory(tmp_path):
    """An output directory in which a replay has logged one frame."""
    harness.write_run(tmp_path / "run.h5", 2, SHAPE)
    write_mask(tmp_path / "mask.h5", 0)
    with OutputDirectory(tmp_path / "out") as directory:
        resume_replay(directory)
        directory.append_rows([Row(0, "run", "0", Verdict.MISS, 0.0)])
        directory.save_state()
    with OutputDirectory(tmp_path / "out") as directory:
        yield directory


def test_a_different_model_is_named_with_the_way_to_finish(directory):
    with pytest.raises(InputError, match=r"different model \(default, SHA-256 a{12}.*--model"):
        resume_replay(directory, model_hash="b" * 64)


@pytest.mark.parametrize(
    ("name", "value"),
    [("detector.gain", 2.0), ("model.blank_share", 0.1), ("output.keep_all", True)],
)
def test_a_changed_setting_is_named(directory, name, value):
    with pytest.raises(InputError, match=f"{name} was .* and is {value}"):
        resume_replay(directory, {name: value})


def test_an_edited_mask_is_refused(directory, tmp_path):
    write_mask(tmp_path / "mask.h5", 1)
    with pytest.raises(InputError, match=r"detector\.mask was"):
        resume_replay(directory)


def test_a_modified_input_is_refused(directory, tmp_path):
    os.utime(tmp_path / "run.h5", (1, 1))
    with pytest.raises(InputError, match="input files differ"):
        resume_replay(directory)


def test_a_moved_mask_and_other_resources_are_accepted(directory, tmp_path):
    identity = directory.state.replay
    flags = {"workers.count": 3, "model.device": "cpu", "output.file_frames": 5}
    resume_replay(directory, flags | {"detector.mask": write_mask(tmp_path / "copy.h5", 0)})
    assert directory.state.replay == identity


def test_a_setting_added_by_a_later_release_must_have_its_default(directory):
    del directory.state.replay.settings["model.ring_width_px"]
    directory.state.replay.settings["model.removed_setting"] = 1
    with pytest.raises(InputError, match=r"model\.ring_width_px"):
        resume_replay(directory, {"model.ring_width_px": 5.0})
    resume_replay(directory)
    assert "model.ring_width_px" in directory.state.replay.settings
