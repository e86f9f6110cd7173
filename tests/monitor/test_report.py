"""report.html, as a replay writes it and as `hitfinder report` regenerates it."""

import json
import re
import shutil

import pytest

from hitfinder.cli import main
from hitfinder.monitor.logs import log
from tests.monitor.stream_text import HEADER, format_chunk, format_crystal
from tools.faults import harness

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>{0}"


@pytest.fixture(scope="module")
def replay_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    (root / "all.toml").write_text("[output]\nmiss_share = 1\n")
    run = harness.write_run(root / f"{MARKUP}.h5", 61)
    result = harness.run_hitfinder(
        "replay", run, "-o", root / MARKUP, "--config", root / "all.toml"
    )
    assert result.returncode == 0, result.stderr
    return root / MARKUP


@pytest.fixture
def directory(replay_directory, tmp_path):
    return shutil.copytree(replay_directory, tmp_path / "copy")


@pytest.fixture
def run_report(monkeypatch, capsys):
    """A function that runs the command in-process, and returns (exit code, stdout, stderr)."""
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["hitfinder", "report", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return run


def read_embedded_data(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])


def open_report(page, directory):
    page.goto((directory / "report.html").as_uri())
    page.wait_for_selector("body[data-drawn]")


def test_the_report_requests_no_other_file(page, replay_directory):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    open_report(page, replay_directory)
    assert requested_urls == [(replay_directory / "report.html").as_uri()]


def test_the_totals_account_for_every_frame(page, replay_directory):
    open_report(page, replay_directory)
    rows = [row.split("\t") for row in page.locator("#totals tr").all_inner_texts()]
    totals = {name: int(count) for name, count, *_ in rows}
    assert totals.pop("Received") == sum(totals.values()) == 61
    assert totals["Hit"] == sum(map(harness.is_hit, range(61)))


def test_the_report_shows_plots_gallery_and_settings(page, replay_directory):
    open_report(page, replay_directory)
    for name in ("timeline", "image-powder", "image-miss", "peakogram", "profile", "spots"):
        assert page.locator(f"#{name} canvas").is_visible()
    assert page.locator("#gallery canvas").count() == 9
    assert "output.miss_share\n1.0" in page.locator("#settings").inner_text()
    assert page.locator(".notice:visible, .alarm:visible").all_inner_texts() == []


def test_markup_in_a_path_is_shown_as_text(page, replay_directory):
    open_report(page, replay_directory)
    assert page.locator("#directory").inner_text().endswith(MARKUP)
    assert page.locator("img").count() == 0


def test_the_command_writes_the_same_plots_for_a_moved_directory(replay_directory, directory):
    (directory / "report.html").unlink()
    result = harness.run_hitfinder("report", directory)
    assert result.stdout == f"Report: {directory / 'report.html'}\n", result.stderr
    assert read_embedded_data(directory / "report.html") == read_embedded_data(
        replay_directory / "report.html"
    )


def test_a_stream_adds_completeness_and_the_warning(page, directory, run_report):
    lines = (directory / "hits.lst").read_text().splitlines()
    chunks = [
        format_chunk(*line.rsplit(" //", 1), format_crystal([(1, 0, 0), (1, 1, 1)]))
        for line in lines
    ]
    (directory / "hits.stream").write_text(HEADER + "".join(chunks) + chunks[0][:200])
    _, output, error = run_report(directory, "--symmetry", "mmm")
    assert "hit: 16 of 16 indexed (100.0%)" in output, error
    assert "20.0% of the reflections to 4.90 Å" in output
    open_report(page, directory)
    assert "The veto is too strict" in page.locator(".alarm").inner_text()
    assert "20.0% in P m m m" in page.locator("#completeness").inner_text()


def test_the_report_shows_the_self_test(page, replay_directory):
    veto = harness.read_summary(replay_directory)["veto"]
    open_report(page, replay_directory)
    text = page.locator("#self-test").inner_text()
    assert f"{veto['kept_count']} of {veto['trial_count']}" in text
    assert f"{veto['detection_limit_sigma']:g} sigma" in text


def test_a_failed_self_test_and_calibration_warnings_head_the_report(page, directory, run_report):
    summary = harness.read_summary(directory)
    summary |= {"veto": {"state": "failed", "reason": "3 were kept"}, "warnings": ["gain differs"]}
    (directory / "summary.json").write_text(json.dumps(summary))
    assert run_report(directory)[0] == 0
    open_report(page, directory)
    assert "3 were kept" in page.locator(".alarm").inner_text()
    assert page.locator(".notice:visible").all_inner_texts() == ["Gain differs"]


@pytest.mark.parametrize(("crystals", "exit_code"), [((), 0), ((format_crystal(),), 1)])
def test_check_fails_if_misses_stream_has_a_crystal(directory, run_report, crystals, exit_code):
    line = (directory / "misses.lst").read_text().splitlines()[0]
    chunk = format_chunk(*line.rsplit(" //", 1), *crystals)
    (directory / "misses.stream").write_text(HEADER + chunk)
    assert run_report(directory, "--check")[0] == exit_code


def test_check_fails_without_an_audit(directory, run_report):
    assert run_report(directory, "--check")[0] == 1


def test_a_stream_of_the_input_names_the_indexed_miss(
    page, replay_directory, directory, run_report
):
    event = next(event for event in range(1, 61) if not harness.is_hit(event))
    chunk = format_chunk(replay_directory.with_name(f"{MARKUP}.h5"), event, format_crystal())
    (directory / "input.stream").write_text(HEADER + chunk)
    code, output, _ = run_report(
        directory, "--stream", directory / "input.stream", "--resolution", 5
    )
    assert code == 0
    assert f"index {event}, series {MARKUP}, event {event}" in output
    open_report(page, directory)
    cells = page.locator("#indexed-misses td").all_inner_texts()
    assert cells[:3] == [str(event), MARKUP, str(event)]
    assert page.locator("img").count() == 0


def test_a_run_that_was_killed_early_has_its_totals(page, directory, run_report):
    (directory / "summary.json").unlink()
    (directory / ".hitfinder/views").unlink()
    assert run_report(directory)[0] == 0
    open_report(page, directory)
    text = page.locator("body").inner_text()
    assert "0 of the 61" in text
    assert "hitfinder recover" in text


@pytest.mark.parametrize(
    ("arguments", "message_part"),
    [
        ([".."], "holds no run"),
        ([".", "--stream", "absent.stream"], "cannot read absent.stream"),
        ([".", "--stream", "frames.csv"], "not a CrystFEL stream"),
        ([".", "--symmetry", "mmm"], "name the stream with --stream"),
        ([".", "-o", "frames.csv"], "ends in .html"),
    ],
)
def test_invalid_input_is_reported_and_leaves_the_report_unchanged(
    directory, run_report, monkeypatch, arguments, message_part
):
    original = (directory / "report.html").read_bytes()
    monkeypatch.chdir(directory)
    code, _, error = run_report(*arguments)
    assert code == 2
    assert message_part in error
    assert (directory / "report.html").read_bytes() == original
