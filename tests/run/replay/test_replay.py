"""A replay in local worker processes, from the input file to the output directory."""

import json
import shlex
import shutil
import signal
import subprocess

import h5py
import numpy as np
import pytest

from hitfinder.classify import compute_model_hash
from hitfinder.config import Config, load_config
from hitfinder.monitor.run_plots import RunPlots
from hitfinder.run.replay import run_replay
from tools.faults import harness

pytestmark = pytest.mark.slow

FRAME_COUNT = 600  # in `run_file`


def start_replay(run_file, directory, worker_count):
    """Return a replay's process once it has logged 20 frames."""
    log_path = directory / "frames.csv"

    def count_rows():
        return len(harness.read_csv(log_path)) if log_path.exists() else 0

    initial_count = count_rows()
    arguments = ["replay", run_file, "-o", directory, "--workers", str(worker_count)]
    process = subprocess.Popen(
        [*harness.HITFINDER_COMMAND, *arguments],
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    harness.wait_until(lambda: count_rows() > initial_count + 20, "20 more rows")
    return process


@pytest.fixture(scope="module")
def reference_rows(reference_directory):
    return harness.audit_output(reference_directory)


def test_each_frame_is_logged_once(reference_rows):
    assert sorted(int(row["index"]) for row in reference_rows) == list(range(FRAME_COUNT))


def test_hits_are_hits(reference_rows):
    assert {row["verdict"] for row in reference_rows if harness.is_hit(row["event"])} == {"hit"}


def test_blanks_are_discarded_except_for_the_sample(reference_rows):
    blank_rows = [row for row in reference_rows if not harness.is_hit(row["event"])]
    miss_rows = [row for row in blank_rows if row["verdict"] == "miss"]
    assert len(miss_rows) > 0.9 * len(blank_rows)
    assert {row["kept_as"] for row in miss_rows} == {"", "sample"}


def test_compressed_chunks_are_stored_unchanged(reference_directory, run_file):
    (path,) = reference_directory.glob("*.cxi")
    with h5py.File(path) as file, h5py.File(run_file) as source:
        index = file["/entry_1/result_1/index"][0]
        stored_chunk = file[harness.DATA_PATH].id.read_direct_chunk((0, 0, 0))
        assert stored_chunk == source[harness.DATA_PATH].id.read_direct_chunk((index, 0, 0))


def test_files_record_the_settings_and_the_model(reference_directory):
    (path,) = reference_directory.glob("*.cxi")
    with h5py.File(path) as file:
        process = file["/entry_1/process_1"]
        assert process["model_hash"].asstr()[()] == compute_model_hash(Config().model)
        assert json.loads(process["settings"][()])["output"]["miss_share"] == 0.01


def test_the_summary_times_the_stages(reference_directory):
    timing = harness.read_summary(reference_directory)["timing"]
    assert timing["frames"] == FRAME_COUNT
    assert {"read", "store", "observe"} <= timing["stage_s"].keys()
    assert timing["latency_ms"]["p50"] <= timing["latency_ms"]["p99"] <= timing["latency_ms"]["max"]


def test_a_failing_plot_loses_no_frame(
    run_file, reference_directory, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(RunPlots, "apply_updates", lambda *_: 1 / 0)
    assert run_replay([run_file], tmp_path / "out").complete
    assert harness.read_verdicts(tmp_path / "out") == harness.read_verdicts(reference_directory)
    assert "ZeroDivisionError" in caplog.text


def test_a_killed_worker_changes_no_verdict(run_file, reference_directory, tmp_path, set_fault):
    set_fault("slow")
    process = start_replay(run_file, tmp_path / "out", worker_count=2)
    harness.get_worker_processes(process)[0].kill()
    set_fault("")
    _, log_text = process.communicate()
    assert process.returncode == 0, log_text
    harness.audit_output(tmp_path / "out")
    assert harness.read_verdicts(tmp_path / "out") == harness.read_verdicts(reference_directory)


def test_a_replay_resumes_after_an_interrupt_and_after_a_kill(
    run_file, reference_directory, tmp_path, set_fault
):
    directory = tmp_path / "out"
    set_fault("slow")
    process = start_replay(run_file, directory, worker_count=1)
    process.send_signal(signal.SIGINT)
    assert "again to resume" in process.communicate()[1]
    assert process.returncode == 130
    assert len(harness.audit_output(directory)) < FRAME_COUNT
    process = start_replay(run_file, directory, worker_count=1)
    process.kill()
    process.communicate()
    set_fault("")
    assert run_replay([run_file], directory).complete
    harness.audit_output(directory)
    assert harness.read_verdicts(directory) == harness.read_verdicts(reference_directory)


def test_repeating_a_complete_replay_adds_no_row(run_file, reference_directory, tmp_path):
    directory = shutil.copytree(reference_directory, tmp_path / "copy")
    assert run_replay([run_file], directory).frames == FRAME_COUNT
    assert harness.read_csv(directory / "frames.csv") == harness.read_csv(
        reference_directory / "frames.csv"
    )


def test_other_settings_are_refused_and_change_no_row(run_file, reference_directory, tmp_path):
    directory = shutil.copytree(reference_directory, tmp_path / "copy")
    result = harness.run_hitfinder("replay", run_file, "-o", directory, "--keep-all")
    assert result.returncode == 2
    assert "output.keep_all" in result.stderr
    assert harness.read_csv(directory / "frames.csv") == harness.read_csv(
        reference_directory / "frames.csv"
    )


def test_a_frame_that_kills_workers_is_stored_and_can_be_classified_later(tmp_path, set_fault):
    run_path = harness.write_run(tmp_path / "run.h5", 1)
    set_fault("crash")
    summary = run_replay([run_path], tmp_path / "out")
    assert (summary.verdicts["unclassified"], summary.kept) == (1, 1)
    assert summary.restarts == 2
    set_fault("")
    _, *arguments = shlex.split(summary.next["judge the unclassified"])
    result = harness.run_hitfinder(*arguments)
    assert result.returncode == 0, result.stderr
    assert harness.read_summary(tmp_path / "out/later")["verdicts"]["hit"] == 1


@pytest.fixture(scope="module")
def two_layout_directory(tmp_path_factory):
    """The output of --keep-all for two files of 8 frames and different shapes; one is corrupt."""
    root = tmp_path_factory.mktemp("layouts")
    paths = [harness.write_run(root / "a.h5", 8), root / "b.h5"]
    with h5py.File(paths[0], "r+") as file:
        truncated_chunk = harness.make_frame("", 3).image.data[:999]
        file[harness.DATA_PATH].id.write_direct_chunk((3, 0, 0), truncated_chunk)
    with h5py.File(paths[1], "w") as file:
        file["data"] = [harness.get_pixels(event, (320, 256)) for event in range(8)]
    run_replay(paths, root / "out", load_config(None, {"output.keep_all": True}))
    harness.audit_output(root / "out")
    return root / "out"


def test_a_corrupt_frame_is_counted_and_the_others_are_kept(two_layout_directory):
    summary = harness.read_summary(two_layout_directory)
    assert (summary["frames"], summary["kept"], summary["verdicts"]["corrupt"]) == (16, 15, 1)


@pytest.mark.parametrize("name", ["hits.lst", "hits-2.lst", "misses.lst", "misses-2.lst"])
def test_each_layout_has_its_own_lists(two_layout_directory, name):
    lines = (two_layout_directory / name).read_text().splitlines()
    assert len({line.rpartition(" //")[0] for line in lines}) == 1


@pytest.fixture(scope="module")
def field_replay(tmp_path_factory):
    """The directory, rows and standard output for a run with two fields and a hot pixel."""
    root = tmp_path_factory.mktemp("fields")
    frames = np.array([harness.get_pixels(event) for event in range(60)])
    frames[:, 100, 200] += 500
    with h5py.File(root / "run.h5", "w") as file:
        file["data"], file["laser"] = frames, np.arange(60) % 2 == 1
        file["sample"] = [b"=lysozyme"] * 60
    flags = "--field", "laser=/laser", "--field", "sample=/sample", "--group-by", "laser"
    result = harness.run_hitfinder("replay", root / "run.h5", "-o", root / "out", *flags)
    assert result.returncode == 0, result.stderr
    return root / "out", harness.audit_output(root / "out", check_pixels=False), result.stdout


def test_fields_are_escaped_in_the_log_and_unchanged_in_the_files(field_replay):
    directory, rows, _ = field_replay
    assert [(row["laser"], row["sample"]) for row in rows[:2]] == [(n, "'=lysozyme") for n in "01"]
    with h5py.File(directory / rows[0]["file"]) as file:
        assert file["/entry_1/fields/sample"][0] == b"=lysozyme"


def test_a_hot_pixel_is_in_the_mask_file_and_in_the_cxi_file(field_replay):
    directory, rows, _ = field_replay
    with (
        h5py.File(directory / rows[0]["file"]) as file,
        h5py.File(directory / "masks/hits.h5") as mask_file,
    ):
        assert mask_file["/data/data"][100, 200] == 4
        np.testing.assert_array_equal(mask_file["/data/data"], file["/entry_1/data_1/mask"])


@pytest.mark.parametrize("text", ["0: 30 frames, 50.0% hit", "give --geometry"])
def test_the_printed_summary_has_the_groups_and_asks_for_a_geometry(field_replay, text):
    _, _, stdout = field_replay
    assert text in stdout


def test_the_report_is_written(field_replay):
    directory, _, _ = field_replay
    assert (directory / "report.html").exists()
