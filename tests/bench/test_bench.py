"""The counts and text that the benchmark reports. Durations are not tested."""

import json
from collections import Counter

import numpy as np
import pytest

from hitfinder.bench import report, sources, workload
from hitfinder.bench.result import Result
from hitfinder.codec import decode, encode
from hitfinder.errors import InputError
from tools.faults.harness import run_hitfinder

FRAMES = np.random.default_rng(0).poisson(2, (120, 64, 80)).astype("u2")


def make_result(interface, frames_per_s, worker_count):
    return Result(
        interface=interface,
        frame_count=frames_per_s,
        duration_s=1,
        worker_count=worker_count,
        device="cpu",
        latency_ms=dict.fromkeys(("p50", "p90", "p99", "max"), 4.0),
        stage_s={"decode": 0.5},
        memory_bytes=4 * 10**8,
        kept_count=50,
        unclassified_count=0,
    )


def write_run(path, frame_count):
    workload.write_images(path, [encode(frame) for frame in FRAMES], range(frame_count))
    return path


@pytest.mark.slow
def test_every_interface_classifies_the_same_frames_and_leaves_no_scratch_files(tmp_path):
    sizes = "--megapixels", 0.1, "--frames", 200, "--crystal-share", 0.3, "--rate", 200
    paths = "--scratch", tmp_path, "--json", tmp_path / "a.json"
    process = run_hitfinder("bench", *sizes, "--device", "cpu", *paths)
    assert process.returncode == 0, process.stderr
    (run,) = json.loads((tmp_path / "a.json").read_text())["runs"]
    expected = ["memory", "api", "api in batches", "replay", "live", "live at 200 Hz"]
    assert [result["through"] for result in run["results"]] == expected
    for result in run["results"]:
        assert (result["frames"], result["unjudged"], result["device"]) == (200, 0, "cpu")
        assert (result["workers"], result["frames_per_s"]) == (1, 200 / result["seconds"])
        assert 54 <= result["kept"] <= 70
        assert result["memory_bytes"] > 0
        assert result["stage_s"]["contrast"] > 0
        assert f"\n{result['through']} " in process.stdout
    assert "Workers needed, by live" in process.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_the_tables_show_rates_and_stage_times():
    lines = report.format_tables([make_result("live", 500, 2)], frame_bytes=8_000_000)
    rows = [line.split() for line in lines]
    assert ["live", "cpu", "2", "500", "4.0", "4.0", "4.0", "4.0", "400", "10%", "0"] in rows
    assert ["live", "1.00", "4.00"] in rows


def test_the_worker_estimate_prefers_the_live_rate():
    results = [make_result("memory", 2000, 2), make_result("live", 500, 2)]
    (line,) = report.format_worker_estimate(results, 1000)
    assert "by live" in line
    assert " 6 at 1,000 Hz" in line


def test_each_frame_is_used_equally_often():
    assert Counter(workload.iter_shuffled_indices(100, 700)) == dict.fromkeys(range(100), 7)


def test_the_frames_of_an_input_run_are_unchanged(tmp_path):
    images = workload.read_first_frames([write_run(tmp_path / "run.cxi", 120)], None)
    np.testing.assert_array_equal([decode(image) for image in images], FRAMES)


def test_a_short_input_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="100 frames"):
        workload.read_first_frames([write_run(tmp_path / "run.cxi", 99)], None)


@pytest.mark.slow
def test_each_source_has_a_line_with_its_times_or_why_it_was_skipped(tmp_path, monkeypatch):
    def raise_missing_extra(frames, directory):
        raise InputError("install the extra")

    samples = {"a": sources.SAMPLES["dectris-v2"], "b": raise_missing_extra}
    monkeypatch.setattr(sources, "SAMPLES", samples)
    timed, skipped = (
        report.format_source_line(result).split()
        for result in sources.time_sources(tmp_path, frame_count=2)
    )
    assert timed[0] == "a"
    assert min(map(float, timed[1:])) > 0
    assert skipped == ["b", "install", "the", "extra"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--sweep", "--megapixels", 1], "give only one of"),
        (["--workers", 0], "workers.count"),
        (["absent.cxi", "--device", "cpu"], "absent.cxi"),
    ],
)
def test_invalid_arguments_give_one_error_line(arguments, expected_text):
    process = run_hitfinder("bench", *arguments)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert expected_text in process.stderr
