"""How a replay divides its input into segments, and which geometry it uses."""

import h5py
import numpy as np
import pytest

from hitfinder.config import Config
from hitfinder.errors import InputError
from hitfinder.run.replay.plan import build_plan
from hitfinder.sources import FileRun
from tools.faults import harness


def write_run_with_geometry(directory, column_count):
    run_path = harness.write_run(directory / "run.h5", 2)
    panel = "min_fs = 0", f"max_fs = {column_count - 1}", "min_ss = 0", "max_ss = 255"
    panel += "fs = x", "ss = y", "corner_x = -160", "corner_y = -128"
    header = "clen = 0.1\nphoton_energy = 9000\nres = 10000\nadu_per_photon = 1\n"
    run_path.with_suffix(".geom").write_text(header + "".join(f"p0/{line}\n" for line in panel))
    return run_path


def test_files_of_one_setup_are_joined_and_divided_into_equal_segments(tmp_path):
    paths = [tmp_path / "a.h5", tmp_path / "b.h5"]
    for path in paths:
        with h5py.File(path, "w") as file:
            file["data"] = np.ones((12_000, 32, 32), "u1")
    segments = build_plan(paths, Config()).segments
    assert [len(segment.indices) for segment in segments] == [8000] * 3
    assert len({id(segment.setup) for segment in segments}) == 1


@pytest.mark.parametrize(("column_count", "is_used"), [(320, True), (999, False)])
def test_a_geometry_beside_the_input_is_used_if_it_fits(tmp_path, column_count, is_used):
    (segment,) = build_plan([write_run_with_geometry(tmp_path, column_count)], Config()).segments
    assert (segment.geometry is not None) == is_used


def test_a_temporary_io_error_does_not_discard_the_geometry_beside_the_input(tmp_path, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise InputError("Stale file handle")

    monkeypatch.setattr(FileRun, "read_frame", fail_once)
    (segment,) = build_plan([write_run_with_geometry(tmp_path, 320)], Config()).segments
    assert segment.geometry is not None
