"""Send many series: every frame must be logged, and memory and open files must not grow.

python -m tools.faults.soak [--frames 200000] [--series 20]
"""

import argparse
import tempfile
from pathlib import Path

import psutil

from tools.faults import harness

FRAME_SHAPE = (128, 128)
BURST_SIZE = 500  # sent before waiting for the daemon, so that no queue grows to hide a leak


def run_trial(output_directory, frame_count, series_count):
    """Send `frame_count` frames in `series_count` series, printing resource usage after each."""
    frames_per_series = frame_count // series_count
    with (
        harness.FakeDetector() as detector,
        harness.DaemonProcess(detector.url, output_directory, "--workers", 2) as daemon,
    ):
        processes = [psutil.Process(daemon.wait_until_ready().process.pid), *daemon.get_workers()]
        print("frames   resident MB (supervisor, workers)   open files")
        for series_index in range(series_count):
            series = f"soak-{series_index}"
            detector.send_start(series, frames_per_series)
            for first_event in range(0, frames_per_series, BURST_SIZE):
                detector.send_images(
                    series,
                    range(first_event, min(first_event + BURST_SIZE, frames_per_series)),
                    FRAME_SHAPE,
                )
                daemon.wait_for_metric(
                    "frames_total", series_index * frames_per_series + first_event
                )
            detector.send_end(series)
            daemon.wait_for_metric("frames_total", (series_index + 1) * frames_per_series)
            harness.wait_until(
                lambda: not list(output_directory.glob("unfinished/*")), "publication of all files"
            )
            resident_mb = [round(process.memory_info().rss / 1e6) for process in processes]
            print(
                (series_index + 1) * frames_per_series,
                resident_mb,
                [process.num_fds() for process in processes],
                flush=True,
            )
        summary = daemon.stop()
    rows = harness.audit_output(output_directory)
    assert (
        len({(row["series"], row["event"]) for row in rows})
        == len(rows)
        == frames_per_series * series_count
    )
    assert (summary["lost"], summary["missing"]) == (0, 0)
    print(f"sent = received = logged = {len(rows)}; {summary['verdicts']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=200_000)
    parser.add_argument("--series", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_trial(Path(temporary_directory) / "out", args.frames, args.series)
