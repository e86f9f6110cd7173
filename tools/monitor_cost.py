"""Measure the cost of monitoring a replay.

    python tools/monitor_cost.py RUN [more arguments of replay]

It alternates between replays with no server, and replays with the page open in Chromium while
/metrics is scraped twice as often as in deploy/. Use a run that takes ten seconds or more, on an
idle machine.
"""

import json
import re
import shutil
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from playwright.sync_api import Page, sync_playwright

ROUND_COUNT = 5
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get_cpu_seconds(processes: list[psutil.Process]) -> float:
    """Return the user and system CPU time of those `processes` that still exist."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def measure_replay(page: Page | None) -> tuple[float, float, float]:
    """Run a replay, shown in `page` if given.

    Return its frames per second, and the fractions of a core used by the supervisor and the
    browser.
    """
    browser_processes = psutil.Process().children(recursive=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        (log_path := Path(scratch, "log")).open("w") as log_file,
    ):
        output_directory, url, samples = Path(scratch, "out"), "", []
        command = [
            sys.executable,
            "-m",
            "hitfinder",
            "replay",
            *sys.argv[1:],
            "-o",
            str(output_directory),
        ]
        process = psutil.Popen(
            command + ["--http", "0"] * bool(page), stdout=log_file, stderr=log_file
        )
        while process.poll() is None:
            if page and not url and (match := re.search(r"http://[\d.:]+", log_path.read_text())):
                page.goto(url := match[0])
            with suppress(OSError):
                if url:
                    OPENER.open(f"{url}/metrics").close()
                if (
                    output_directory / "frames.csv"
                ).stat().st_size > 10_000:  # frames are being logged
                    samples.append(
                        (
                            time.monotonic(),
                            get_cpu_seconds([process]),
                            get_cpu_seconds(browser_processes),
                        )
                    )
            time.sleep(1)
        if process.returncode or len(samples) < 4:
            sys.exit(f"the replay failed or was too short to measure:\n{log_path.read_text()}")
        if page:
            page.goto("about:blank")
        elapsed_s, supervisor_s, browser_s = (
            last - first for first, last in zip(samples[1], samples[-2], strict=True)
        )
        timing = json.loads((output_directory / "summary.json").read_text())["timing"]
        return timing["frames_per_s"], supervisor_s / elapsed_s, browser_s / elapsed_s


def main() -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        rounds = [(measure_replay(None), measure_replay(page)) for _ in range(ROUND_COUNT)]
    for name, results in zip(("unmonitored", "monitored"), zip(*rounds, strict=True), strict=True):
        rates, supervisor_loads, browser_loads = zip(*results, strict=True)
        print(
            f"{name}: {median(rates):.0f} frames/s ({min(rates):.0f} to {max(rates):.0f}); "
            f"supervisor {median(supervisor_loads):.1%} of a core, "
            f"browser {median(browser_loads):.1%}"
        )


if __name__ == "__main__":
    main()
