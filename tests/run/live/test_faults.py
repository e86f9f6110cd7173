"""Failures of a daemon's model, processes and disk, and overload."""

import resource
import signal

import h5py
import pytest

from tests.run.fault_injection import inject_faults
from tests.run.live.shared_run import open_shared_run
from tools.faults import harness, kills

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def overloaded_run(tmp_path_factory):
    """The model raises on events 0 to 9, and hangs until event 399 arrives. Then the GPU fails."""
    with (
        inject_faults(tmp_path_factory.mktemp("faults")) as set_fault,
        open_shared_run(tmp_path_factory, config="[live]\nqueue_mb = 2\n") as run,
    ):
        detector, daemon = run.detector, run.daemon
        detector.send_start("s")
        set_fault("raise")
        detector.send_images("s", range(10))
        run.snapshots["raised"] = daemon.wait_for_metric("frames_total:unclassified", 10)
        set_fault("hang")
        detector.send_images("s", range(10, 30))
        run.snapshots["queued"] = daemon.wait_for_metric("received_frames_total", 30)
        detector.send_images("s", range(30, 400))
        run.snapshots["full"] = daemon.wait_for_metric("received_frames_total", 400)
        set_fault("gpu")
    run.rows.sort(key=lambda row: int(row["event"]))
    return run


def test_model_faults_and_overload_lose_no_frame(overloaded_run):
    assert [int(row["event"]) for row in overloaded_run.rows] == list(range(400))


def test_a_model_exception_is_counted_and_is_the_reason_of_its_frames(overloaded_run):
    assert overloaded_run.snapshots["raised"]["faults_total:model"] == 10
    assert "CUDA error" in overloaded_run.rows[0]["reason"]


def test_frames_that_fit_in_the_queue_wait_for_the_classifier(overloaded_run):
    assert overloaded_run.snapshots["queued"]["frames_total"] == 10


def test_a_gpu_failure_is_counted_and_the_cpu_classifies_its_frames(overloaded_run):
    assert overloaded_run.summary["faults"]["device"] >= 1
    assert "unclassified" not in {row["verdict"] for row in overloaded_run.rows[10:30]}


def test_the_queue_fills_up_to_its_limit(overloaded_run):
    assert 1e6 < overloaded_run.snapshots["full"]["queue_bytes"] <= 2e6


def test_frames_beyond_the_queue_limit_are_stored_unclassified(overloaded_run):
    summary = overloaded_run.summary
    assert summary["faults"]["overload"] == summary["verdicts"]["unclassified"] - 10 > 300


def test_a_mask_of_another_shape_stores_frames_unclassified(start_daemon, detector, tmp_path):
    with h5py.File(tmp_path / "mask.h5", "w") as file:
        file["mask"] = harness.get_pixels(1).T > 6
    daemon = start_daemon("--mask", tmp_path / "mask.h5").wait_until_ready()
    detector.send_series("s", 10)
    summary = daemon.stop()
    assert summary["verdicts"]["unclassified"] == summary["kept"] == 10
    assert "320" in harness.audit_output(daemon.output_directory)[0]["reason"]


def test_a_killed_workers_queue_is_counted_as_lost(start_daemon, detector, set_fault):
    daemon = start_daemon().wait_until_ready()
    detector.send_start("s", 40)
    detector.send_images("s", range(20))
    daemon.wait_for_metric("frames_total", 20)
    set_fault("hang")
    detector.send_images("s", range(20, 30))
    daemon.wait_for_metric("received_frames_total", 30)
    daemon.get_workers()[0].kill()
    daemon.wait_for_metric("lost_frames_total", 10)
    set_fault("")
    daemon.wait_until_ready()
    detector.send_images("s", range(30, 40))
    detector.send_end("s")
    summary = daemon.stop()
    assert len(harness.audit_output(daemon.output_directory)) == 30
    assert (summary["received"], summary["lost"], summary["missing"]) == (40, 10, 0)
    lost_rows = harness.read_csv(daemon.output_directory / "missing.csv")
    assert [(int(row["first"]), row["cause"]) for row in lost_rows] == [
        (event, "lost_with_worker") for event in range(20, 30)
    ]


@pytest.fixture(scope="module")
def hung_run(tmp_path_factory):
    """A worker compiles for longer than the batch timeout and then hangs. Its replacement stops."""
    directory = tmp_path_factory.mktemp("hung")
    config = "[workers]\ncount = 1\nhang_s = 1\ncrash_limit = 2\n"
    with (
        inject_faults(directory) as set_fault,
        harness.FakeDetector() as detector,
        harness.DaemonProcess(detector.url, directory / "out", config=config) as daemon,
    ):
        set_fault("compile")
        daemon.wait_until_ready()
        detector.send_series("compile", 1)
        daemon.wait_for_metric("frames_total", 1)
        set_fault("hang")
        detector.send_series("hang", 20)
        daemon.wait_for_metric("worker_restarts_total", 1)
        daemon.wait_until_ready()
        daemon.get_workers()[0].suspend()
        daemon.process.wait(harness.TIMEOUT_S)
    return daemon


@pytest.mark.parametrize(
    ("series", "expected"), [("compile", ["hit"]), ("hang", ["unclassified"] * 20)]
)
def test_the_batch_timeout_applies_to_a_hang_but_not_to_compilation(hung_run, series, expected):
    rows = harness.audit_output(hung_run.output_directory)
    assert [row["verdict"] for row in rows if row["series"] == series] == expected


def test_repeated_hangs_end_the_run_at_the_crash_limit(hung_run):
    assert hung_run.process.returncode == 1
    assert "died 2 times" in hung_run.log_text
    assert "Traceback" not in hung_run.log_text


def test_a_worker_that_cannot_store_fails_readiness_and_saves_its_queue(
    start_daemon, detector, set_fault
):
    set_fault("writer_error")
    daemon = start_daemon(config="[workers]\ncrash_limit = 2\n").wait_until_ready()
    detector.send_series("first", 30)
    daemon.wait_for_metric("worker_restarts_total", 1)
    detector.send_series("second", 30)
    assert daemon.http_get("/readyz")[0] == 503
    assert daemon.process.wait(harness.TIMEOUT_S) == 1
    assert "died 2 times (last: ValueError: injected writer_error)" in daemon.log_text
    assert "out of memory" not in daemon.log_text
    rows = harness.audit_output(daemon.output_directory)
    assert len(rows) == 60
    for row in rows:
        saved_bytes = (daemon.output_directory / f"rejected/{row['index']}_0.bin").read_bytes()
        assert saved_bytes == harness.make_frame("", row["event"]).image.data


def test_a_worker_exception_stores_its_queue_as_unclassified(start_daemon, detector, set_fault):
    set_fault("preview_error")
    daemon = start_daemon().wait_until_ready()
    detector.send_series("first", 30)
    daemon.wait_for_metric("worker_restarts_total", 1)
    set_fault("")
    detector.send_series("second", 10)
    daemon.wait_until_ready()
    daemon.process.terminate()
    assert daemon.process.wait(harness.TIMEOUT_S) == 0
    summary = harness.read_summary(daemon.output_directory)
    assert (summary["verdicts"]["unclassified"], summary["lost"]) == (30, 0)
    assert len(harness.audit_output(daemon.output_directory)) == 40


def test_kills_at_random_times_lose_no_kept_frame(tmp_path):
    assert kills.run_trial(tmp_path / "out", ["worker", "daemon", "daemon"])["kept"] > 15


@pytest.fixture(scope="module")
def restarted_run(tmp_path_factory):
    """A daemon is killed after 100 frames and recovered. A second one is stopped by two signals."""
    root, snapshots = tmp_path_factory.mktemp("restarted"), {}
    directory = root / "out"
    with inject_faults(root) as set_fault, harness.FakeDetector() as detector:
        with harness.DaemonProcess(detector.url, directory, "--workers", 1) as daemon:
            daemon.wait_until_ready()
            snapshots["locked_recovery"] = harness.run_hitfinder("recover", directory)
            detector.send_start("s")
            detector.send_images("s", range(100))
            daemon.wait_for_metric("frames_total", 100)
            (worker,) = daemon.get_workers()
            worker.suspend()  # it must exit although it cannot see its control socket close
        harness.wait_until(lambda: kills.is_dead(worker), "the worker's exit")
        snapshots["files_before_recovery"] = list(directory.glob("*.cxi"))
        snapshots["recoveries"] = [harness.run_hitfinder("recover", directory) for _ in range(2)]
        snapshots["recovered_rows"] = harness.audit_output(directory)
        set_fault("slow")
        with harness.DaemonProcess(detector.url, directory, "--workers", 1) as daemon:
            daemon.wait_until_ready()
            detector.send_images("s", range(100, 1100))
            daemon.wait_for_metric("received_frames_total", 1000)
            daemon.process.send_signal(signal.SIGINT)
            daemon.wait_for_log("signal again")
            snapshots["summary"] = daemon.stop()
    return snapshots | {"rows": harness.audit_output(directory)}


def test_recover_refuses_the_directory_of_a_running_daemon(restarted_run):
    assert restarted_run["locked_recovery"].returncode == 3
    assert "another run is writing" in restarted_run["locked_recovery"].stderr


def test_recover_finishes_the_open_file_of_a_killed_daemon(restarted_run):
    assert restarted_run["files_before_recovery"] == []
    assert "Finished 1 open" in restarted_run["recoveries"][0].stdout
    assert len(restarted_run["recovered_rows"]) == 100


def test_a_second_recovery_finds_no_open_file(restarted_run):
    assert "No file was left open" in restarted_run["recoveries"][1].stdout


def test_a_restarted_daemon_has_the_start_message_of_the_open_series(restarted_run):
    assert "no_start" not in restarted_run["summary"]["faults"]


def test_a_second_signal_stores_the_queue_unclassified(restarted_run):
    assert len(restarted_run["rows"]) == 1100
    assert restarted_run["summary"]["verdicts"]["unclassified"] > 0


def test_a_write_error_ends_the_run_and_leaves_the_files_valid(start_daemon, detector):
    daemon = start_daemon().wait_until_ready()
    detector.send_series("first", 10)
    harness.wait_until(lambda: list(daemon.output_directory.glob("*.cxi")), "the first file")
    daemon.get_workers()[0].rlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
    detector.send_series("second", 25)
    assert daemon.process.wait(harness.TIMEOUT_S) == 3
    assert "hitfinder: cannot write" in daemon.log_text
    assert "Traceback" not in daemon.log_text
    assert 10 < len(harness.audit_output(daemon.output_directory)) < 35
