"""The live page in a real browser, served from counters and plots that the tests fill."""

import io
import json
import socket
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from hitfinder.frame import Verdict
from hitfinder.monitor.counters import RunCounters
from hitfinder.monitor.run_plots import RunPlots
from hitfinder.monitor.server import serve_monitor
from hitfinder.store.rows import Row
from hitfinder.veto import VetoState, VetoStatus
from tests.monitor import factories
from tests.monitor.stream_text import HEADER, format_chunk, format_crystal
from tools.faults.harness import wait_until

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)></script>"


class FakeRun:
    def __init__(self):
        self.counters, self.plots, self.url = RunCounters(is_ready=True), RunPlots(is_live=True), ""
        self.counters.record_snapshot()

    def add_samples(self, *samples):
        self.plots.apply_updates(factories.collect_updates(samples))
        with self.counters.lock:
            for _, judgement in samples:
                self.counters.totals.verdicts[judgement.verdict] += 1
                self.counters.count_row(Row(0, "", "", judgement.verdict, time.time()))


@contextmanager
def serve_run(directory, address="0"):
    run = FakeRun()
    with serve_monitor(address, run.counters, run.plots, output_directory=directory) as run.url:
        yield run


@pytest.fixture
def run(tmp_path):
    with serve_run(tmp_path) as run:
        yield run


def capture_canvas(page):
    page.mouse.move(0, 0)  # off the canvas, to hide the resolution readout
    screenshot = page.locator("#frame canvas").screenshot()
    return np.asarray(Image.open(io.BytesIO(screenshot)).convert("RGB")).astype(int)


def find_blob_centres(mask):
    """Return the (x, y) centres of the blobs of over 3 pixels in `mask`, from left to right."""
    labels, _ = ndimage.label(ndimage.binary_dilation(mask))
    boxes = [box for box in ndimage.find_objects(labels) if mask[box].sum() > 3]
    return np.array(
        sorted(
            [(axis_range.start + axis_range.stop) / 2 for axis_range in box[::-1]] for box in boxes
        )
    )


def find_markers(pixels):
    return find_blob_centres(
        (pixels[..., 1] > pixels[..., 0] + 60) & (pixels[..., 1] > pixels[..., 2])
    )


def find_spots(pixels):
    return find_blob_centres(pixels.max(2) < 60)


def open_hit(page, run):
    """Show one hit with only its spots visible, and return the locator of the frame's card."""
    run.add_samples(factories.create_sample())
    page.goto(run.url)
    expect(page.locator("#caption")).to_contain_text("4 spots")
    card = page.locator("#frame")
    card.get_by_label("Rings").uncheck()
    card.get_by_label("Contrast").fill("-4")
    return card


def get_fitted_scale(pixels):
    height, width, _ = pixels.shape
    return min(width / 1021, height / 724)  # the panels span x from -400 to 621, y from -321 to 403


def convert_to_canvas(positions, pixels):
    """Return the canvas coordinates of detector `positions` in the unzoomed screenshot `pixels`."""
    height, width, _ = pixels.shape
    return (np.array(positions) - (110.5, 41)) * get_fitted_scale(pixels) + (width / 2, height / 2)


@pytest.mark.slow
def test_markers_are_drawn_on_the_spots_of_rotated_panels(page, run):
    open_hit(page, run)
    pixels = capture_canvas(page)
    expected = convert_to_canvas(sorted(factories.SPOTS.values()), pixels)
    assert find_spots(pixels) == pytest.approx(expected, abs=2)
    assert find_markers(pixels) == pytest.approx(expected, abs=2)


@pytest.mark.slow
def test_the_mask_overlay_is_drawn_on_the_masked_pixels(page, run):
    open_hit(page, run).get_by_label("Mask").check()
    pixels = capture_canvas(page)
    actual = find_blob_centres(pixels[..., 0] > pixels[..., 1] + 100)
    assert actual == pytest.approx(convert_to_canvas([(-80, -190)], pixels), abs=2)


@pytest.mark.slow
def test_zooming_loads_the_full_resolution(page, run):
    canvas = open_hit(page, run).locator("canvas")
    expect(canvas).to_have_attribute("data-step", "2")
    position = convert_to_canvas(factories.SPOTS[340, 80], capture_canvas(page))
    for _ in range(2):
        canvas.dblclick(position=dict(zip("xy", position, strict=True)))
    expect(canvas).to_have_attribute("data-step", "1")
    pixels = capture_canvas(page)
    assert find_spots(pixels) == pytest.approx(find_markers(pixels), abs=2)
    spot_area = (5 * 16 * get_fitted_scale(pixels)) ** 2
    assert (pixels.max(2) < 60).sum() == pytest.approx(spot_area, rel=0.1)


@pytest.mark.slow
def test_the_hit_rate_is_a_dash_before_the_first_frame(page, run):
    page.goto(run.url)
    expect(page.locator("#state")).to_have_text("Waiting for frames")
    expect(page.locator("#hit-rate")).to_have_text("\N{EN DASH}")


@pytest.mark.slow
def test_the_recent_hit_rate_is_shown_beside_the_overall_rate(page):
    counters = RunCounters()
    counters.totals.verdicts |= {Verdict.HIT: 9, Verdict.MISS: 1}
    counters.record_snapshot()
    with serve_monitor("0", counters) as url:
        page.goto(url)
        expect(page.locator("#hit-rate-note")).to_have_text("90.0% overall")
        counters.totals.verdicts[Verdict.HIT] += 10
        expect(page.locator("#hit-rate")).to_have_text("100.0%")
        expect(page.locator("#hit-rate-note")).to_have_text("95.0% overall")
        page.goto("about:blank")


@pytest.mark.slow
def test_a_paused_page_steps_back_and_resumes_at_the_latest_frame(page, run):
    for event in ("first", "second"):
        run.add_samples(factories.create_sample(event=event))
    page.goto(run.url)
    caption = page.locator("#caption")
    expect(caption).to_contain_text("second")
    page.get_by_role("button", name="Pause").click()
    run.add_samples(factories.create_sample(event="third"))
    expect(page.locator("#hits")).to_have_text("3")
    expect(caption).to_contain_text("second")
    page.keyboard.press("ArrowLeft")
    expect(caption).to_contain_text("first")
    page.get_by_role("button", name="Resume").click()
    expect(caption).to_contain_text("third")


@pytest.mark.slow
def test_the_verdict_buttons_select_the_frame(page, run):
    run.add_samples(factories.create_sample(Verdict.MISS, event="blank"))
    page.goto(run.url)
    page.get_by_role("button", name="Maybe").click()
    expect(page.locator("#caption")).to_have_text("No maybe yet")
    page.get_by_role("button", name="Vetoed").click()
    expect(page.locator("#caption")).to_contain_text("blank")


@pytest.mark.slow
def test_normalising_redraws_the_frame(page, run):
    open_hit(page, run)
    original = capture_canvas(page)
    page.get_by_label("Normalised").check()
    wait_until(lambda: not np.array_equal(capture_canvas(page), original))


@pytest.mark.slow
def test_the_theme_button_inverts_the_frame(page, run):
    open_hit(page, run)
    light_mean = capture_canvas(page).mean()
    page.get_by_role("button", name="Light / dark").click()
    assert capture_canvas(page).mean() < 128 < light_mean


@pytest.mark.slow
def test_every_plot_is_drawn(page, run, tmp_path):
    hit = factories.create_sample(pulse=3, scan_x=1, scan_y=2)
    run.add_samples(hit, factories.create_sample(Verdict.MISS))
    chunk = format_chunk("a.cxi", 0, format_crystal([(1, 0, 0)]))
    (tmp_path / "hits.stream").write_text(HEADER + chunk)
    page.goto(run.url)
    plots = "recent pulses scan peakogram profile spots resolution completeness multiplicity cell-0"
    for name in [*plots.split(), "image-powder", "image-hit", "image-miss"]:
        expect(page.locator(f"#{name} canvas")).to_be_visible()


@pytest.mark.slow
def test_an_indexed_miss_raises_the_alarm(page, run, tmp_path):
    page.goto(run.url)
    (tmp_path / "frames.csv").write_text("verdict,file,slot\nmiss,a.cxi,0\n")
    chunk = format_chunk("a.cxi", 0, format_crystal([(1, 0, 0)]))
    (tmp_path / "hits.stream").write_text(HEADER + chunk)
    expect(page.locator("#warning")).to_contain_text("The veto is too strict")


@pytest.mark.slow
def test_the_veto_figure_follows_the_self_test(page, run):
    page.goto(run.url)
    expect(page.locator("#veto")).to_have_text("testing")
    run.counters.veto = VetoStatus(VetoState.FAILED, "only 3 were kept", 9, 3)
    expect(page.locator("#veto-notice")).to_contain_text("only 3 were kept")
    run.counters.veto = VetoStatus(VetoState.PASSED, "", 40, 40, 5.0)
    expect(page.locator("#veto")).to_have_text("on")
    expect(page.locator("#veto-note")).to_contain_text("5 sigma")
    expect(page.locator("#veto-notice")).to_be_hidden()


def build_group_data(crystal_count, median_edge_a):
    """Return the plot data of a group in which half of the searched frames have a lattice."""
    histogram = {"edges": [0, 100], "counts": [crystal_count], "median": median_edge_a}
    return {
        **{"searched": 2 * crystal_count, "indexed": crystal_count, "crystals": crystal_count},
        **{"multiple": 0, "crystals_per_minute": 12, "completeness_share": 0.25, "target_s": 600},
        "orientation": {"counts": [[1, 3]], "expected": [[2, 2]], "excess": 1.5},
        "cells": [histogram] * 6,
        "outlook": "",
    }


@pytest.mark.slow
def test_lattice_statistics_are_shown_for_the_selected_group(page, run):
    lattices = {"overall": build_group_data(9, 79), "groups": {MARKUP: build_group_data(4, 81)}}
    data = {"outlook": "", "lattices": lattices}
    page.route("**/api/indexing", lambda route: route.fulfill(json=data))
    page.goto(run.url)
    cells = [MARKUP, "50.0%", "4", "12", "0.0%", "25.0%", "10 min"]
    expect(page.locator("#lattices tbody tr").last.locator("td")).to_have_text(cells)
    expect(page.locator("#orientations canvas")).to_be_visible()
    expect(page.locator("#cell-0 h2")).to_contain_text("79.00")
    page.locator("#lattice-group").select_option(MARKUP)
    expect(page.locator("#cell-0 h2")).to_contain_text("81.00")


@pytest.mark.slow
def test_setup_warnings_are_shown(page, run):
    run.counters.warnings = ["the gain differs"]
    page.goto(run.url)
    expect(page.locator("#setup-warnings")).to_have_text("The gain differs")


@pytest.mark.slow
def test_markup_from_the_source_is_shown_as_text(page, run):
    run.add_samples(factories.create_sample(series=MARKUP, event="second", group=MARKUP))
    page.goto(run.url)
    expect(page.locator("#caption")).to_contain_text(f"{MARKUP} / second")
    expect(page.locator("#groups")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


@pytest.mark.slow
def test_the_page_recovers_after_a_restart(page, tmp_path):
    with serve_run(tmp_path) as run:
        run.add_samples(factories.create_sample(event="before"))
        page.goto(run.url)
        expect(page.locator("#caption")).to_contain_text("before")
    expect(page.locator("#state")).to_contain_text("No connection")
    expect(page.locator("#hit-rate")).to_have_text("\N{EN DASH}")
    with serve_run(tmp_path, run.url.rpartition(":")[2]) as run:
        run.add_samples(factories.create_sample(event="after"))
        expect(page.locator("#caption")).to_contain_text("after")
        expect(page.locator("#state")).not_to_contain_text("No connection")
        page.goto("about:blank")
    page.errors[:] = [error for error in page.errors if "net::ERR_" not in error]


def fetch_url(url, **request):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, **request)) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_a_stalled_client_does_not_block_others(run):
    run.add_samples(factories.create_sample())
    with socket.create_connection(("127.0.0.1", int(run.url.rpartition(":")[2]))) as stalled_client:
        stalled_client.sendall(b"GET /api/frame?number=1 HTTP/1.1\r\nHost: localhost\r\n\r\n" * 200)
        run.add_samples(factories.create_sample())
        status = json.loads(fetch_url(f"{run.url}/api/status")[1])
        assert (status["verdicts"]["hit"], status["previews"]["hit"]) == (2, [1, 2])
        assert fetch_url(f"{run.url}/api/frame?number=2")[0] == 200


@pytest.mark.parametrize(
    "query",
    [
        "",
        "number=x",
        "number=1&window=1,2",
        "number=1&window=0,0,nan,1",
        "number=1&window=0,0,1e99,1",
    ],
)
def test_a_malformed_query_gets_status_400(run, query):
    assert fetch_url(f"{run.url}/api/frame?{query}")[0] == 400


def test_the_server_is_read_only(run):
    assert fetch_url(f"{run.url}/api/status", method="POST")[0] == 405


@pytest.mark.parametrize(("host", "status"), [("localhost:8000", 200), ("elsewhere.example", 403)])
def test_only_local_host_headers_are_accepted(run, host, status):
    assert fetch_url(run.url, headers={"Host": host})[0] == status
