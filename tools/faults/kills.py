"""SIGKILL a worker or the whole daemon at random times, and audit the output directory.

python -m tools.faults.kills [--kills 50]
"""

import argparse
import random
import tempfile
import threading
import time
from itertools import count
from pathlib import Path

import zmq

from tools.faults import harness

# Small files, so that some kills occur during file rotation
CONFIG = "[output]\nfile_frames = 25\n[workers]\ncount = 2\ncrash_limit = 1000\n"


def send_frames(detector, sending_enabled, stop_requested):
    """Send series of 300 frames while `sending_enabled` is set, until `stop_requested` is."""
    detector.socket.sndtimeo = 0  # like a detector, drop frames when no consumer is ready
    for index in count():
        sending_enabled.wait()
        series = f"s{index // 300}"
        messages = [harness.make_frame(series, index % 300)]
        if index % 300 == 0:
            messages.insert(0, harness.SeriesStart(series, harness.METADATA, 300))
        if index % 300 == 299:
            messages.append(harness.SeriesEnd(series))
        try:
            for message in messages:
                detector.send_event(message)
        except zmq.Again:
            pass
        if stop_requested.wait(0.004):
            return


def run_trial(output_directory, kill_targets, seed=0):
    """Kill each of `kill_targets` ("worker" or "daemon") in turn; return the final summary.json."""
    rng, sending_enabled, stop_requested = random.Random(seed), threading.Event(), threading.Event()
    with harness.FakeDetector() as detector:
        sender = threading.Thread(
            target=send_frames, args=[detector, sending_enabled, stop_requested]
        )
        sender.start()
        daemon = harness.DaemonProcess(detector.url, output_directory, config=CONFIG)
        try:
            for target in kill_targets:
                daemon.wait_until_ready()
                sending_enabled.set()
                daemon.wait_for_metric(
                    "kept_frames_total", daemon.get_metrics()["kept_frames_total"] + 5
                )
                time.sleep(rng.uniform(0, 0.7))
                workers = daemon.get_workers()
                if target == "worker":
                    restart_count = daemon.get_metrics()["worker_restarts_total"]
                    rng.choice(workers).kill()
                    daemon.wait_for_metric("worker_restarts_total", restart_count + 1)
                    sending_enabled.clear()
                    continue
                daemon.process.kill()
                daemon.process.wait()
                sending_enabled.clear()
                harness.wait_until(
                    lambda processes=workers: all(map(is_dead, processes)), "the workers' exit", 20
                )
                if rng.random() < 0.5:  # otherwise `live` recovers as it starts
                    assert harness.run_hitfinder("recover", output_directory).returncode == 0
                    harness.audit_output(output_directory)
                daemon = harness.DaemonProcess(detector.url, output_directory, config=CONFIG)
            daemon.wait_until_ready()
            summary = daemon.stop()
        finally:
            stop_requested.set()
            sending_enabled.set()
            sender.join()
            daemon.process.kill()
    harness.audit_output(output_directory)
    return summary


def is_dead(process):
    """Return True if the psutil `process` has exited."""
    try:
        return process.status() == "zombie"
    except harness.psutil.NoSuchProcess:
        return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    kill_targets = random.Random(args.seed).choices(["worker", "daemon"], k=args.kills)
    with tempfile.TemporaryDirectory() as temporary_directory:
        summary = run_trial(Path(temporary_directory) / "out", kill_targets, args.seed)
    print(
        f"{kill_targets.count('worker')} kills of a worker and "
        f"{kill_targets.count('daemon')} of the daemon: "
        f"{summary['frames']} frames logged, {summary['kept']} kept and verified bit for bit in "
        f"{summary['files']} files, {summary['lost']} counted as lost"
    )
