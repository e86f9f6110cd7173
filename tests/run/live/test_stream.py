"""A daemon on a well-formed stream, and on streams that are disordered, corrupt or interrupted."""

import signal
from dataclasses import replace

import psutil
import pytest

from hitfinder.frame import Frame
from tests.run.live.shared_run import open_shared_run, send_until_discarded
from tools.faults import harness, mutations

pytestmark = pytest.mark.slow

LONG_START_WAIT = "[live]\nstart_wait_s = 100\n"  # so that no start times out on a loaded machine
FIRST_COUNT, WEAK_COUNT = 1500, 500
HOSTILE_SERIES = "=cmd|../x\n"


@pytest.fixture(scope="module")
def normal_run(tmp_path_factory):
    """Two workers, and three series of one setup. The hits of the last are weak."""
    with open_shared_run(tmp_path_factory, workers=2, config=LONG_START_WAIT) as run:
        detector, daemon = run.detector, run.daemon
        run.snapshots["health_status"] = daemon.http_get("/healthz")[0]
        detector.send_images("first", range(10))  # ahead of their start message
        detector.send_start("first", FIRST_COUNT)
        detector.send_images("first", range(10, FIRST_COUNT))
        detector.send_end("first")
        daemon.wait_for_metric("frames_total", FIRST_COUNT)
        harness.wait_until(
            lambda: not list(run.directory.glob("unfinished/*")), "the series' files to close"
        )
        detector.send_start("self_test")
        frame_count = FIRST_COUNT + send_until_discarded(detector, daemon, "self_test") + WEAK_COUNT
        detector.send_end("self_test")
        run.snapshots["frame_count"] = frame_count
        detector.send_series(harness.WEAK_HIT_SERIES, WEAK_COUNT)
        run.snapshots["metrics"] = daemon.wait_for_metric("frames_total", frame_count)
        run.snapshots["thread_counts"] = [worker.num_threads() for worker in daemon.get_workers()]
        memory_maps = psutil.Process(daemon.process.pid).memory_maps()
        run.snapshots["supervisor_libraries"] = [memory_map.path for memory_map in memory_maps]
        daemon.stop(signal.SIGINT)
    run.rows.sort(key=lambda row: float(row["received"]))
    return run


def test_the_health_endpoint_answers(normal_run):
    assert normal_run.snapshots["health_status"] == 200


def test_the_log_warns_that_a_pull_socket_competes_with_other_consumers(normal_run):
    assert "--forward" in normal_run.daemon.log_text


def test_each_frame_is_logged_once_without_a_fault(normal_run):
    ids = {(row["series"], row["event"]) for row in normal_run.rows}
    assert len(ids) == len(normal_run.rows) == normal_run.snapshots["frame_count"]
    assert (normal_run.summary["missing"], normal_run.summary["faults"]) == (0, {})


def test_both_workers_receive_frames(normal_run):
    assert len({int(row["index"]) // 10**10 for row in normal_run.rows}) == 2


def test_the_metrics_cover_every_frame(normal_run):
    metrics = normal_run.snapshots["metrics"]
    assert metrics["frames_total"] == metrics["latency_seconds_count"] == len(normal_run.rows)
    assert 0 < metrics["stored_bytes_total"] < metrics["received_bytes_total"]
    assert metrics["stage_seconds_sum:store"] > 0


def test_workers_start_no_thread_pools(normal_run):
    assert max(normal_run.snapshots["thread_counts"]) <= 12


def test_the_supervisor_does_not_load_torch(normal_run):
    assert [path for path in normal_run.snapshots["supervisor_libraries"] if "torch" in path] == []


def test_bright_hits_are_hits(normal_run):
    rows = normal_run.get_series_rows("first")
    assert {row["verdict"] for row in rows if harness.is_hit(row["event"])} == {"hit"}


def test_weak_hits_are_kept_by_their_verdict(normal_run):
    rows = normal_run.get_series_rows(harness.WEAK_HIT_SERIES)
    hit_rows = [row for row in rows if harness.is_hit(row["event"])]
    assert len(hit_rows) > 125
    assert [row for row in hit_rows if row["verdict"] not in ("hit", "maybe")] == []


def test_the_warmup_keeps_the_first_frames_and_all_uncalibrated_ones(normal_run):
    rows = harness.read_csv(normal_run.directory / "frames.csv")  # in the order of their verdicts
    expected = {"verdict", "sample", "warmup"}
    assert {row["kept_as"] for row in rows[:200]} <= expected
    assert {row["kept_as"] for row in rows if row["context"] == rows[0]["context"]} <= expected
    assert "" in {row["kept_as"] for row in rows[200:]}


def test_a_sample_of_the_misses_is_kept(normal_run):
    reasons = [row["kept_as"] for row in normal_run.rows if row["verdict"] == "miss"]
    assert reasons.count("sample") / len(reasons) == pytest.approx(0.01, abs=0.007)


def test_a_later_series_of_one_setup_starts_calibrated_and_self_tested(normal_run):
    rows = normal_run.get_series_rows(harness.WEAK_HIT_SERIES)
    assert {row["kept_as"] for row in rows} == {"", "verdict", "sample"}
    assert normal_run.rows[0]["context"] not in {row["context"] for row in rows}


def test_series_of_one_setup_share_a_list_and_a_geometry(normal_run):
    assert "clen = 0.1 m" in (normal_run.directory / "hits.geom").read_text()
    assert [path.name for path in normal_run.directory.glob("hits*.lst")] == ["hits.lst"]


@pytest.fixture(scope="module")
def disordered_run(tmp_path_factory):
    """One series for each kind of disorder, and then a well-formed series that restarts."""
    config = "[live]\nstart_wait_s = 0.5\nquiet_s = 0.5\nwarmup_frames = 0\n"
    with open_shared_run(tmp_path_factory, config=config + "[output]\nrejected_mb = 0.2\n") as run:
        detector, daemon = run.detector, run.daemon
        detector.send_images("no_start", range(1, 4))
        detector.send_start("ids")
        detector.send_images("ids", [5, 6, 2, 7, 7, 2**32 + 8])
        detector.send_end("ids")
        detector.send_start(HOSTILE_SERIES, 6)
        detector.send_images(HOSTILE_SERIES, [1, 2])
        detector.send_images(HOSTILE_SERIES, [4], shape=(320, 256))
        detector.send_end(HOSTILE_SERIES)
        image = harness.make_frame("", 0).image
        detector.send_start("corrupt")
        detector.send_event(Frame("corrupt", "0", {"a": replace(image, data=image.data[:-100])}))
        detector.send_event(Frame("corrupt", "1", {"a": harness.make_frame("", 1).image}))
        for _ in range(50):
            detector.socket.send(b"not a message")
        detector.send_series("valid", 8)
        daemon.wait_for_metric("frames_total", 72)
        daemon.wait_for_metric("faults_total:no_end", 1)
        detector.send_series("valid", 8)
        daemon.wait_for_metric("frames_total", 80)
    return run


def test_a_series_without_a_start_message_is_stored_whole(disordered_run):
    rows = disordered_run.get_series_rows("no_start")
    assert [row["kept_as"] for row in rows] == ["no_start"] * 3


def test_unordered_and_repeated_ids_are_logged_as_they_arrive(disordered_run):
    events = [row["event"] for row in disordered_run.get_series_rows("ids")]
    assert events == ["5", "6", "2", "7", "7", "4294967304"]


def test_a_valid_series_after_the_disorder_is_classified(disordered_run):
    assert [row["verdict"] for row in disordered_run.get_series_rows("valid")].count("hit") == 4


def test_each_corrupt_message_has_a_row(disordered_run):
    assert sum(row["series"] in ("corrupt", "") for row in disordered_run.rows) == 52


def test_each_kind_of_disorder_is_counted(disordered_run):
    kinds = "no_start", "repeated_id", "unordered_id", "shape_change", "series_restart"
    expected = {"corrupt": 51} | dict.fromkeys(kinds, 1)
    assert {kind: disordered_run.summary["faults"].get(kind) for kind in expected} == expected


def test_warnings_about_corrupt_messages_are_throttled(disordered_run):
    assert 0 < disordered_run.daemon.log_text.count("is corrupt") < 10


def test_rejected_messages_are_saved_up_to_the_limit(disordered_run):
    assert len(list(disordered_run.directory.glob("rejected/*"))) == 3


def test_gaps_are_logged_with_an_escaped_series_name(disordered_run):
    rows = harness.read_csv(disordered_run.directory / "missing.csv")
    gaps = [(r["first"], r["last"], r["count"]) for r in rows if r["series"].startswith("'=cmd")]
    assert gaps == [("0", "0", "1"), ("3", "3", "1"), ("5", "5", "1")]
    assert disordered_run.summary["missing"] == sum(int(row["count"]) for row in rows)


def test_the_wrong_protocol_ends_the_run_and_every_message_is_saved(start_daemon, detector):
    daemon = start_daemon("--protocol", "dectris-v1").wait_until_ready()
    detector.send_series("s", 8)
    assert daemon.process.wait(harness.TIMEOUT_S) == 2
    assert "use --protocol dectris-v2" in daemon.log_text
    assert len(list(daemon.output_directory.glob("rejected/*"))) == 10


def test_the_wrong_socket_type_ends_the_run(start_daemon):
    daemon = start_daemon("--protocol", "sls")
    assert daemon.process.wait(harness.TIMEOUT_S) == 2
    assert "SUB socket of --protocol sls" in daemon.log_text


def test_the_warmup_lasts_until_the_calibration_is_in_use(start_daemon, detector):
    daemon = start_daemon(config="[live]\nwarmup_frames = 5\n").wait_until_ready()
    detector.send_start("s")
    detector.send_images("s", range(60))  # less than an epoch
    assert daemon.wait_for_metric("frames_total", 60)["kept_frames_total"] == 60
    send_until_discarded(detector, daemon, "s", sent_count=60)
    daemon.stop()
    rows = harness.audit_output(daemon.output_directory)
    assert {row["kept_as"] for row in rows[:60]} - {"sample"} == {"verdict", "warmup"}


def test_mutated_messages_stop_no_worker(start_daemon, detector):
    summary = mutations.run_trial(start_daemon(), detector, 600)
    assert summary["verdicts"]["corrupt"] > 200


def test_linked_daemons_share_start_messages_and_count_a_gap_once(start_daemon, detector, tmp_path):
    links = {name: f"ipc://{tmp_path}/{name}.link" for name in "ab"}
    peer_flags = [word for link in links.values() for word in ("--peer", link)]
    config = LONG_START_WAIT + "warmup_frames = 0\n"
    daemons = [
        start_daemon("--link", link, *peer_flags, name=name, config=config)
        for name, link in links.items()
    ]
    for daemon in daemons:
        daemon.wait_until_ready()
    detector.send_start("s", 100)
    detector.send_images("s", [event for event in range(100) if event != 50], rate_hz=200)
    detector.send_end("s")

    def sum_metric(name):
        return sum(daemon.get_metrics()[name] for daemon in daemons)

    harness.wait_until(
        lambda: sum_metric("frames_total") == 99 and sum_metric("missing_frames_total")
    )
    assert sum(daemon.stop()["missing"] for daemon in daemons) == 1
    for daemon in daemons:
        keep_reasons = {row["kept_as"] for row in harness.audit_output(daemon.output_directory)}
        assert keep_reasons
        assert "no_start" not in keep_reasons
        assert "no_start" not in harness.read_summary(daemon.output_directory)["faults"]
        assert (daemon.output_directory / "hits.geom").exists()


@pytest.fixture(scope="module")
def interrupted_run(tmp_path_factory):
    with open_shared_run(tmp_path_factory, config="[live]\nmessage_mb = 1\n") as run:
        run.detector.socket.send(bytes(2_000_000))
        run.daemon.wait_for_metric("faults_total:hang_up", 1)
        run.detector.send_series("after_oversized", 5)
        run.daemon.wait_for_metric("frames_total", 5)
        run.detector.restart_socket()
        run.detector.send_series("after_restart", 5)
        run.daemon.wait_for_metric("frames_total", 10)
    return run


@pytest.mark.parametrize("series", ["after_oversized", "after_restart"])
def test_the_daemon_reconnects(interrupted_run, series):
    assert [row["event"] for row in interrupted_run.get_series_rows(series)] == list("01234")


def test_an_oversized_message_is_a_fault_and_a_detector_restart_is_not(interrupted_run):
    assert interrupted_run.summary["faults"] == {"hang_up": 1}
