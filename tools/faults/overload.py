"""Send frames three times as fast as one worker classifies them, and measure its memory.

python -m tools.faults.overload [--seconds 60] [--queue-mb 512]
"""

import argparse
import tempfile
import time
from pathlib import Path

from tools.faults import harness

FRAME_SHAPE = (512, 512)


def count_classified_frames(daemon):
    metrics = daemon.get_metrics()
    return metrics["frames_total"] - metrics["frames_total:unclassified"]


def run_trial(output_directory, duration_s, queue_mb):
    """Overload a worker with a queue of `queue_mb` for `duration_s`; assert no frame is lost."""
    config = f"[workers]\ncount = 1\n[live]\nqueue_mb = {queue_mb}\n"
    with (
        harness.FakeDetector() as detector,
        harness.DaemonProcess(detector.url, output_directory, config=config) as daemon,
    ):
        daemon.wait_until_ready()
        detector.send_series("calibration", 300, shape=FRAME_SHAPE, rate_hz=50)
        daemon.wait_for_metric("frames_total", 300)
        (worker,) = daemon.get_workers()
        idle_bytes = worker.memory_info().rss
        # The worker's capacity is the rate at which it drains a queue.
        detector.send_series("capacity", 2000, shape=FRAME_SHAPE)
        start_time, initial_count = time.monotonic(), count_classified_frames(daemon)
        daemon.wait_for_metric("frames_total", 2300)
        capacity_hz = (count_classified_frames(daemon) - initial_count) / (
            time.monotonic() - start_time
        )
        frame_count = int(3 * capacity_hz * duration_s)
        start_time = time.monotonic()
        detector.send_series("overload", frame_count, shape=FRAME_SHAPE, rate_hz=3 * capacity_hz)
        sending_s = time.monotonic() - start_time
        peak_bytes = daemon.get_metrics()["worker_peak_memory_bytes"]
        summary = daemon.stop()
    harness.audit_output(output_directory)
    assert (summary["frames"], summary["lost"], summary["missing"]) == (frame_count + 2300, 0, 0)
    print(
        f"one worker classifies {capacity_hz:.0f} frames/s; "
        f"sent {frame_count} at {frame_count / sending_s:.0f}/s; "
        f"all logged, {summary['verdicts']['unclassified']} stored unclassified, none lost; "
        f"memory rose by {(peak_bytes - idle_bytes) / 1e6:.0f} MB "
        f"with a budget of {queue_mb:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--queue-mb", type=float, default=512)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_trial(Path(temporary_directory) / "out", args.seconds, args.queue_mb)
