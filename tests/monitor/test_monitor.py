import json
import logging
import socket
import urllib.request
from math import inf, isnan
from types import SimpleNamespace
from urllib.error import HTTPError

import pynvml
import pytest

from hitfinder.errors import InputError
from hitfinder.frame import Verdict
from hitfinder.monitor import logs
from hitfinder.monitor.counters import LatencyHistogram, RunCounters, WorkerGauges
from hitfinder.monitor.disk_forecast import DiskForecast
from hitfinder.monitor.metrics import format_metrics
from hitfinder.monitor.server import serve_monitor
from hitfinder.monitor.terminal import format_status
from hitfinder.store.rows import Row
from hitfinder.veto import VetoState, VetoStatus

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def stderr_log(monkeypatch):
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logs.log, name, getattr(logs.log, name))
    return logs.log_to_stderr


@pytest.fixture
def clock(monkeypatch):
    """An object whose attribute `now` is the value of `time.monotonic()`."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("time.monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def active_counters(clock):
    """Counters one second into a run with nine hits, a miss and an unclassified frame."""
    counters = RunCounters()
    counters.record_snapshot()
    counters.totals.verdicts |= {Verdict.HIT: 9, Verdict.MISS: 1, Verdict.UNCLASSIFIED: 1}
    clock.now = 1
    return counters


def test_the_hit_rate_excludes_unclassified_frames(active_counters):
    rates = active_counters.get_recent_rates()
    assert (rates.hit_share, rates.frames_per_s) == (0.9, 11)
    assert "hit 90.0%" in format_status(active_counters)


def test_the_hit_rate_becomes_nan_when_the_source_stops(active_counters, clock):
    active_counters.record_snapshot()
    clock.now = 6
    active_counters.record_snapshot()
    assert isnan(parse_metrics(active_counters)["recent_hit_ratio"])


@pytest.mark.parametrize(("now", "is_healthy"), [(59, True), (61, False)])
def test_health_requires_a_snapshot_in_the_last_minute(active_counters, clock, now, is_healthy):
    clock.now = now
    assert active_counters.is_healthy == is_healthy


def test_metrics_do_not_grow_with_worker_restarts():
    counters = RunCounters()
    lines = set()
    for restart in range(100):
        counters.workers[0], counters.restarts = WorkerGauges(restart, 1), restart
        lines.add(format_metrics(counters).count(b"\n"))
        del counters.workers[0]
        assert b'worker="0"' not in format_metrics(counters)
    assert len(lines) == 1


def test_latency_quantiles_are_within_one_bin():
    latencies = LatencyHistogram()
    for ms in range(1, 1001):
        latencies.observe_value(ms / 1000)
    assert 0.5 <= latencies.get_quantile(0.5) <= 0.53
    assert latencies.get_quantile(1) == 1


def test_a_bare_port_is_on_loopback():
    with serve_monitor("0", RunCounters()) as url:
        assert url.startswith("http://127.0.0.1:")


def test_an_idle_connection_does_not_block_a_scrape():
    with (
        serve_monitor("0", RunCounters()) as url,
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))),
        OPENER.open(f"{url}/metrics") as response,
    ):
        assert b'hitfinder_frames_total{verdict="hit"} 0.0' in response.read()


def test_readyz_fails_until_the_workers_are_ready():
    with serve_monitor("0", RunCounters()) as url, pytest.raises(HTTPError, match="503"):
        OPENER.open(f"{url}/readyz")


@pytest.mark.parametrize("address", ["", "localhost", ":70000", "127.0.0.1:-1"])
def test_an_address_without_a_port_is_refused(address):
    with pytest.raises(InputError, match="no valid port"), serve_monitor(address, RunCounters()):
        pass


def test_an_idle_disk_with_free_space_gives_no_warning():
    forecast = DiskForecast()
    forecast.update(0, 0, 10**11)
    assert (forecast.full_in_s, forecast.get_warning()) == (inf, None)


@pytest.fixture
def filling_disk():
    forecast = DiskForecast()
    forecast.update(0, 0, 10**11)
    forecast.update(60, 6 * 10**9, 6 * 10**10)
    return forecast


def test_the_forecast_follows_from_free_space_and_write_rate(filling_disk):
    assert filling_disk.full_in_s == 600
    assert "10 minutes" in filling_disk.get_warning()


def test_a_run_that_ends_before_the_disk_is_full_gives_no_warning(filling_disk):
    assert filling_disk.get_warning(remaining_s=100) is None


def test_warnings_are_rate_limited_and_counted(stderr_log, capsys, clock):
    throttle = logs.WarningThrottle(10)
    stderr_log("json")
    for second in range(11):
        clock.now = second
        throttle.log_warning("corrupt", "bad")
    lines = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    assert [(line["kind"], line["count"]) for line in lines] == [("corrupt", 1), ("corrupt", 10)]


def test_untrusted_text_cannot_forge_a_log_line(stderr_log, capsys):
    stderr_log("text")
    logs.log.log(logging.INFO, "series %s", "a\n\x1b[2Jb")
    assert capsys.readouterr().err.endswith("series a\\n\\x1b[2Jb\n")


def parse_metrics(counters, masked_pixels=None):
    lines = format_metrics(counters, masked_pixels).decode().splitlines()
    pairs = (line.removeprefix("hitfinder_").rsplit(" ", 1) for line in lines if line[0] != "#")
    return {name: float(value) for name, value in pairs}


@pytest.mark.parametrize(
    "name", ["last_frame_timestamp_seconds", "masked_pixels", "veto_detection_limit_sigma"]
)
def test_an_unknown_value_has_no_sample(name):
    assert name not in parse_metrics(RunCounters())


def test_spots_resolution_and_stages_are_histograms():
    counters = RunCounters()
    counters.count_row(Row(0, "", "", Verdict.HIT, 5.0, spots=20, saturated=3, resolution_a=2.1))
    counters.count_row(Row(1, "", "", Verdict.MISS, 6.0, spots=3, resolution_a=9.0))
    counters.count_row(Row(2, "", "", Verdict.CORRUPT, 7.0))
    counters.record_stage_time("decode", 0.012, 8)
    counters.workers[0] = WorkerGauges(25, 1, 100)
    expected = {
        "saturated_spots_total": 3,
        'spots_bucket{le="3.0"}': 1,
        "spots_count": 2,
        "spots_sum": 23,
        'resolution_angstroms_bucket{le="2.0"}': 0,
        'resolution_angstroms_bucket{le="2.25"}': 1,
        "resolution_angstroms_count": 1,
        'stage_seconds_bucket{le="0.001",stage="decode"}': 0,
        'stage_seconds_bucket{le="0.002",stage="decode"}': 8,
        'stage_seconds_sum{stage="decode"}': 0.012,
        'queue_fill_ratio{worker="0"}': 0.25,
        "last_frame_timestamp_seconds": 7,
        "masked_pixels": 40,
    }
    actual = parse_metrics(counters, 40)
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_a_gpu_without_utilization_is_omitted(monkeypatch):
    def get_utilization(gpu):
        if gpu == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=40)

    monkeypatch.setattr("hitfinder.monitor.gpus._count_gpus", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda number: number)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", get_utilization)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(used=7))
    actual = {name: value for name, value in parse_metrics(RunCounters()).items() if "gpu" in name}
    assert actual == {'gpu_busy_ratio{gpu="1"}': 0.4, 'gpu_memory_bytes{gpu="1"}': 7}


@pytest.mark.parametrize(
    ("state", "is_keeping_all", "is_in_force", "status_text"),
    [
        (VetoState.PASSED, False, 1, "veto on (limit 5 sigma)"),
        (VetoState.PASSED, True, 0, "veto off (--keep-all)"),
        (VetoState.PENDING, False, 0, "veto testing"),
        (VetoState.FAILED, False, 0, "veto off (self-test failed)"),
    ],
)
def test_the_veto_is_shown_in_metrics_and_terminal(state, is_keeping_all, is_in_force, status_text):
    counters = RunCounters(veto=VetoStatus(state, "", 50, 48, 5.0), is_keeping_all=is_keeping_all)
    actual = {name: value for name, value in parse_metrics(counters).items() if "veto" in name}
    assert actual == {
        "veto_in_force": is_in_force,
        **{f'veto_self_test_state{{state="{other}"}}': other == state for other in VetoState},
        "veto_self_test_trials": 50,
        "veto_self_test_kept_ratio": 0.96,
        "veto_detection_limit_sigma": 5,
    }
    assert status_text in format_status(counters)
