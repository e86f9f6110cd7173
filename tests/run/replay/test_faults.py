"""A replay reports success only when each input frame was read once and is on disk."""

import json
import os
import threading
from dataclasses import replace
from pathlib import Path

import h5py
import pytest

from hitfinder.errors import InputError
from hitfinder.pipeline.frame_processor import FrameProcessor
from hitfinder.run.replay import dask_worker, run_replay
from hitfinder.sources import FileRun
from tools.faults import harness

pytestmark = pytest.mark.slow

SHAPE = (80, 96)
FRAME_COUNT = 24
FAILING_READER = """
from hitfinder.errors import InputError
from hitfinder.sources import FileRun

def read_failing(self, index, read=FileRun.read_frame):
    if index == 17:
        raise InputError("Stale file handle")
    return read(self, index)

FileRun.read_frame = read_failing
"""


@pytest.fixture
def input_file(tmp_path):
    return harness.write_run(tmp_path / "run.h5", FRAME_COUNT, SHAPE)


@pytest.fixture
def scheduler():
    """A Dask cluster of two threads in this process, so that tests can patch its workers."""
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, processes=False, memory_limit=0, **options
    ) as local_cluster:
        yield local_cluster.scheduler_address


def read_logged_indices(output_directory):
    return sorted(int(row["index"]) for row in harness.audit_output(output_directory))


def test_an_io_error_stops_a_local_replay_resumably(input_file, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAILING_READER)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        with pytest.raises(InputError, match=r"Stale file handle.*resume"):
            run_replay([input_file], tmp_path / "out")
    assert not harness.read_summary(tmp_path / "out")["complete"]
    assert run_replay([input_file], tmp_path / "out").complete
    assert read_logged_indices(tmp_path / "out") == list(range(FRAME_COUNT))


def test_an_io_error_stops_a_dask_replay_resumably(input_file, tmp_path, monkeypatch, scheduler):
    read_indices = []

    def read_failing(self, index, read=FileRun.read_frame):
        read_indices.append(index)
        if index == 17 and read_indices.count(index) > 1:  # the first read is for the calibration
            raise InputError("Stale file handle")
        return read(self, index)

    with monkeypatch.context() as patch:
        patch.setattr(FileRun, "read_frame", read_failing)
        with pytest.raises(InputError, match=r"Stale file handle.*resume"):
            run_replay([input_file], tmp_path / "out", scheduler=scheduler)
    assert run_replay([input_file], tmp_path / "out", scheduler=scheduler).complete
    assert read_logged_indices(tmp_path / "out") == list(range(FRAME_COUNT))


def test_dask_workers_of_one_host_get_different_gpu_indices(
    input_file, tmp_path, monkeypatch, scheduler
):
    indices = {}

    def create_processor(settings, worker_index, *arguments, **options):
        indices[threading.get_ident()] = worker_index
        return FrameProcessor(settings, worker_index, *arguments, **options)

    monkeypatch.setattr(dask_worker, "FrameProcessor", create_processor)
    run_replay([input_file], tmp_path / "out", scheduler=scheduler)
    assert sorted(indices.values()) == [0, 1]


def test_a_frame_with_absent_pixels_is_never_a_miss(input_file, tmp_path, monkeypatch, scheduler):
    def read_with_defect(self, index, read=FileRun.read_frame):
        return replace(read(self, index), defect="a module is absent" if index in (4, 5) else "")

    monkeypatch.setattr(FileRun, "read_frame", read_with_defect)
    run_replay([input_file], tmp_path / "out", scheduler=scheduler)
    verdicts = {row["index"]: row["verdict"] for row in harness.audit_output(tmp_path / "out")}
    assert verdicts["4"] in ("hit", "maybe")
    assert verdicts["5"] == "unclassified"


def test_an_unreadable_frame_fails_the_command(input_file, tmp_path):
    with h5py.File(input_file, "r+") as file:
        file[harness.DATA_PATH].id.write_direct_chunk(
            (3, 0, 0), harness.make_frame("", 3, SHAPE).image.data[:999]
        )
    result = harness.run_hitfinder("replay", input_file, "-o", tmp_path / "out")
    summary = harness.read_summary(tmp_path / "out")
    assert (result.returncode, summary["complete"], summary["frames"]) == (1, False, FRAME_COUNT)
    assert "1 frame(s) are unreadable" in result.stderr


def test_an_absent_input_makes_the_replay_incomplete(input_file, tmp_path):
    (tmp_path / "inputs.lst").write_text(f"{input_file}\n{tmp_path / 'absent.h5'}\n")
    summary = run_replay([tmp_path / "inputs.lst"], tmp_path / "out")
    assert (summary.complete, summary.remaining_frames, len(summary.absent_inputs)) == (False, 0, 1)


def test_files_and_directories_are_synced_before_the_summary(input_file, tmp_path, monkeypatch):
    synced_inodes = set()

    def record_sync(descriptor, fsync=os.fsync):
        if not (tmp_path / "out/summary.json").exists():
            synced_inodes.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_sync)
    directory = Path(run_replay([input_file], tmp_path / "out").directory)
    names = ("", "..", "frames.csv", "hits.lst", "masks/hits.h5", "summary.json")
    paths = [*(directory / name for name in names), *directory.glob("*.cxi")]
    assert [path for path in paths if path.stat().st_ino not in synced_inodes] == []


def test_kept_frames_that_a_power_failure_lost_are_read_again(input_file, tmp_path):
    directory = Path(run_replay([input_file], tmp_path / "out").directory)
    (cxi_file,) = directory.glob("*.cxi")
    cxi_file.unlink()
    for list_path in directory.glob("*.lst"):
        list_path.write_text("")
    state_path = directory / ".hitfinder/ledger.json"
    state = json.loads(state_path.read_text())
    state["totals"] |= {"files": 0, "bytes_stored": 0}
    state_path.write_text(json.dumps(state))
    assert run_replay([input_file], directory).complete
    assert read_logged_indices(directory) == list(range(FRAME_COUNT))
