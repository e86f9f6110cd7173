"""What a run records in its output directory, without worker processes."""

import json
import shlex
import time

import pytest

from hitfinder.config import load_config
from hitfinder.frame import Verdict
from hitfinder.monitor.counters import RunCounters
from hitfinder.monitor.logs import log
from hitfinder.run.messages import FRAME_INDICES_PER_WORKER, Arrival, WorkerReport
from hitfinder.run.recorder import open_recorder
from hitfinder.run.recover import claim_and_recover, recover_directory
from hitfinder.run.report import regenerate_report
from hitfinder.store.output_directory import LIVE_JOB
from hitfinder.store.rows import Row
from tools.faults import harness

PURPOSE = "judge the unclassified"


def open_live_recorder(path, flags=None):
    return open_recorder(
        path,
        load_config(None, flags),
        RunCounters(model_hash="ab"),
        is_live=True,
        on_progress=lambda _: None,
        prepare_directory=lambda directory: claim_and_recover(directory, LIVE_JOB),
        kill_workers=lambda: None,
    )


def record_run(path, flags=None, fields=(), verdict=Verdict.HIT):
    """Record one row for each of `fields` in the directory `path`, and return the summary."""
    rows = [
        Row(index, "s", str(index), verdict, time.time(), fields=values)
        for index, values in enumerate(fields)
    ]
    with open_live_recorder(path, flags) as recorder:
        recorder.record_report(WorkerReport(rows=rows))
        return recorder.finish_run(is_complete=True)


def count_hits(summary):
    return {label: counts["hit"] for label, counts in summary.groups.items()}


def test_a_dead_worker_loses_only_its_own_unlogged_frames(tmp_path):
    first, second = FRAME_INDICES_PER_WORKER, 2 * FRAME_INDICES_PER_WORKER
    arrivals = [Arrival(first, "s", "0"), Arrival(first + 1, "s", "1"), Arrival(second, "s", "2")]
    with open_live_recorder(tmp_path) as recorder:
        row = Row(first, "s", "0", Verdict.MISS, time.time())
        recorder.record_report(WorkerReport(arrivals=arrivals, rows=[row]))
        recorder.record_recovery(1, [])
        totals = recorder.counters.totals
    assert (totals.received, totals.row_count, totals.lost, totals.in_flight) == (3, 1, 1, 1)
    assert [row["first"] for row in harness.read_csv(tmp_path / "missing.csv")] == ["1"]


def test_the_counters_cover_one_command_and_the_summary_covers_the_directory(tmp_path):
    record_run(tmp_path, fields=[{}] * 3)
    with open_live_recorder(tmp_path) as recorder:
        recorder.record_report(WorkerReport(rows=[Row(3, "s", "3", Verdict.MISS, time.time())]))
        summary = recorder.finish_run(is_complete=True)
    assert (recorder.counters.totals.row_count, summary.timing.frames, summary.frames) == (1, 1, 4)


def test_another_group_field_recounts_every_frame(tmp_path):
    delays = [{"delay": 0.5}, {"delay": float("nan")}, {"delay": "=x"}, {}]
    record_run(tmp_path, {"monitor.group_by": "laser"}, [{"laser": 1} | delay for delay in delays])
    summary = record_run(tmp_path, {"monitor.group_by": "delay"})
    assert (summary.group_by, count_hits(summary)) == ("delay", {"0.5": 1, "=x": 1, "none": 2})


def test_groups_beyond_the_limit_share_a_row(tmp_path):
    record_run(tmp_path, fields=[{"delay": value} for value in range(20)])
    hits = count_hits(record_run(tmp_path, {"monitor.group_by": "delay"}))
    assert (hits["other"], sum(hits.values())) == (4, 20)


def test_a_field_that_no_frame_has_is_warned_about(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    flags = {"input.fields": {"delay": "user_data/dealy", "laser": "user_data/laser"}}
    record_run(tmp_path, flags, [{}, {"laser": 1}])
    assert "delay=user_data/dealy" in caplog.text
    assert "laser" not in caplog.text


def test_the_command_for_unclassified_frames_has_the_same_settings(tmp_path):
    flags = {
        "detector.stage_gains": [41.0, -1.4, -0.1],
        "detector.raw": True,
        "detector.gain": 9.0,
        "detector.mask": tmp_path / 'a "quoted" mask.h5',
        "model.rings_a": [3.1],
        "output.keep_all": True,
    }
    source_flags = {"input.dataset": "/raw", "live.forward": "ipc://forward"}
    summary = record_run(tmp_path / "out", flags | source_flags, [{}], Verdict.UNCLASSIFIED)
    *_, flag, path = shlex.split(summary.next[PURPOSE])
    assert flag == "--config"
    assert load_config(tmp_path / path) == load_config(None, flags)


def test_the_settings_of_a_killed_run_survive_recovery(tmp_path):
    with open_live_recorder(tmp_path, {"detector.gain": 9.0}) as recorder:
        recorder.record_report(WorkerReport(rows=[Row(0, "s", "0", Verdict.UNCLASSIFIED, 0.0)]))
    _, summary = recover_directory(tmp_path)
    assert load_config(tmp_path / shlex.split(summary.next[PURPOSE])[-1]).detector.gain == 9


@pytest.mark.parametrize(
    "command",
    [recover_directory, lambda path: regenerate_report(path, path / "report.html", {}, None)],
)
def test_commands_and_lists_follow_a_moved_directory(tmp_path, command):
    old, new = tmp_path / "before", tmp_path / "after"
    record_run(old, {"detector.mask": old / "mask.h5"}, [{}], Verdict.UNCLASSIFIED)
    (old / "frames_1.cxi").touch()
    (old / "unjudged.lst").write_text(f"{old}/frames_1.cxi //0\n")
    old.rename(new)
    command(new)
    assert (new / "unjudged.lst").read_text() == f"{new}/frames_1.cxi //0\n"
    assert load_config(new / "unjudged.toml").detector.mask == new / "mask.h5"
    arguments = shlex.split(json.loads((new / "summary.json").read_text())["next"][PURPOSE])
    assert arguments[2] == f"{new}/unjudged.lst"
    assert f"{old}/unjudged" not in (new / "report.html").read_text()
