import json
import re
import signal
import subprocess
import sys
import urllib.request
from urllib.error import HTTPError

import pytest

from hitfinder.frame import Judgement, Verdict
from hitfinder.learn.label_files import read_label_records
from hitfinder.learn.labelling.order import order_frames
from hitfinder.learn.simulate.files import write_run
from tests.learn.commands import create_small_simulator

FRAMES = 20


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Yield the page's URL, the labels file and the true labels. Frame 5 has a wrong label."""
    directory = tmp_path_factory.mktemp("label")
    frames, _, truth, _ = write_run(
        directory / "<b>run.cxi", create_small_simulator(), range(FRAMES)
    )
    labels = [record.label for record in read_label_records(truth)]
    (directory / "old.csv").write_text(
        f"index,label\n5,{'miss' if labels[5] == 'hit' else 'hit'}\n"
    )
    command = [
        sys.executable,
        "-m",
        "hitfinder",
        "label",
        frames,
        "--labels",
        directory / "old.csv",
    ]
    with subprocess.Popen(
        [*command, "-o", directory / "labels.csv"], stdout=subprocess.PIPE
    ) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline().decode())[0]
            yield url, directory / "labels.csv", labels
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate(timeout=60)
    assert server.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_token", "headers", "body", "status"),
    [
        (False, {}, {}, 403),
        (False, {"X-Hitfinder-Token": "guess"}, {}, 403),
        (True, {"Sec-Fetch-Site": "cross-site"}, {}, 403),
        (True, {"Host": "elsewhere.invalid"}, {}, 403),
        (True, {}, {"label": "=1+1"}, 400),
        (True, {}, {"position": -1}, 400),
    ],
)
def test_an_invalid_request_writes_no_label(served, has_token, headers, body, status):
    url, label_path, _ = served
    opener, before = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
        label_path.read_text(),
    )
    with opener.open(url) as response:
        assert response.headers["X-Frame-Options"] == "DENY"
        token_header = {
            "X-Hitfinder-Token": re.search('data-token="(.*?)"', response.read().decode())[1]
        }
    headers = token_header | headers if has_token else headers
    data = json.dumps({"position": 0, "label": "hit"} | body).encode()
    with pytest.raises(HTTPError) as refused:
        opener.open(urllib.request.Request(f"{url}/api/label", data, headers))
    with refused.value:
        assert refused.value.code == status
    assert label_path.read_text() == before


@pytest.mark.slow
def test_frames_are_labelled_in_a_browser_and_then_trained_on(served, page, hitfinder, tmp_path):
    from playwright.sync_api import expect

    url, label_path, truth = served

    def read_saved_labels():
        latest = {record.frame: record.label for record in read_label_records(label_path)}
        return {frame: label for frame, label in latest.items() if label != "unknown"}

    def press_key(key, count):
        page.keyboard.press(key)
        expect(page.locator("#progress")).to_have_text(f"{count} labelled")

    page.goto(url)
    expect(page.locator("#reason")).to_contain_text("disagrees")
    expect(page.locator("#frame-name")).to_contain_text("<b>run.cxi, frame 5")
    press_key("m", 1)
    assert read_saved_labels() == {5: "maybe"}
    press_key("u", 0)
    assert read_saved_labels() == {}
    for count in range(1, FRAMES + 1):
        index = int(page.locator("#frame").get_attribute("data-index"))
        press_key("h" if truth[index] == "hit" else "x", count)
    expect(page.locator("#caption")).to_contain_text("last frame")
    assert read_saved_labels() == dict(enumerate(truth))

    options = "--experiments", 0, "--steps", 3, "--batch", 2, "--workers", 1
    weights = tmp_path / "ours.safetensors"
    output = hitfinder(
        "train", "--model", "alexnet", "--labels", label_path, *options, "-o", weights
    )
    assert "trained on 14 frames" in output
    assert weights.exists()


def test_disagreements_come_first_and_then_uncertain_frames():
    scores = {0: -9.0, 1: 0.5, 2: 12.0, 3: 9.0, 4: -7.0, 5: -0.1, 6: -2.0, 7: 0.2}
    judgements = {
        n: Judgement(Verdict.HIT if s > 0 else Verdict.MISS, s) for n, s in scores.items()
    }
    judgements[8] = Judgement(Verdict.CORRUPT)
    entries = order_frames(
        judgements, 0.0, {4: "hit", 7: "hit"}, unindexed={0, 3}, already_labelled={5}
    )
    assert [entry.index for entry in entries] == [4, 3, 1, 6, 0, 2, 7, 5]
