"""Helpers for live tests. A module-scoped fixture executes a `SharedRun` once for many tests."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from tools.faults import harness


@dataclass
class SharedRun:
    detector: harness.FakeDetector
    daemon: harness.DaemonProcess
    snapshots: dict = field(default_factory=dict)  # values that the fixture saved during the run
    summary: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)

    @property
    def directory(self):
        return self.daemon.output_directory

    def get_series_rows(self, series):
        return [row for row in self.rows if row["series"] == series]


def send_until_discarded(detector, daemon, series, sent_count=0):
    """Continue `series` after `sent_count` frames until the veto is in force; return the new count.

    Every frame that was sent earlier must already be logged.
    """
    logged_count = daemon.get_metrics()["frames_total"]
    for start in range(sent_count, 10_000, 20):
        detector.send_images(series, range(start, start + 20))
        logged_count += 20
        metrics = daemon.wait_for_metric("frames_total", logged_count)
        if metrics["kept_frames_total"] < metrics["frames_total"]:
            return start + 20
    raise AssertionError(f"no frame was discarded: {daemon.log_text}")


@contextmanager
def open_shared_run(tmp_path_factory, *arguments, workers=1, config="", check_pixels=True):
    """Yield a run whose daemon is ready. Afterwards stop it, and fill in `summary` and `rows`."""
    directory, flags = tmp_path_factory.mktemp("live") / "out", ("--workers", workers, *arguments)
    with (
        harness.FakeDetector() as detector,
        harness.DaemonProcess(detector.url, directory, *flags, config=config) as daemon,
    ):
        run = SharedRun(detector, daemon.wait_until_ready())
        yield run
        run.summary = daemon.stop()  # sends no signal if the fixture has stopped it
    run.rows = harness.audit_output(directory, check_pixels=check_pixels)
