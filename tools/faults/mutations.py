"""Send mutated messages to a running daemon whose workers have a memory limit.

python -m tools.faults.mutations [--messages 100000]
"""

import argparse
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from hitfinder.frame import Frame, Image
from tools.faults import harness

FRAME_SHAPE = (64, 80)
MEMORY_HEADROOM_BYTES = 2**30  # above an idle worker's usage
BURST_SIZE = 500


def make_valid_messages():
    mask = np.zeros(FRAME_SHAPE, bool)
    mask[30] = True
    hit, blank = harness.make_frame("m", 0, FRAME_SHAPE), harness.make_frame("m", 1, FRAME_SHAPE)
    events = [hit, blank] * 4 + [
        Frame("m", "2", {"a": blank.image, "b": hit.image}),
        Frame("m", "3", {"a": Image.from_array(harness.get_pixels(3, FRAME_SHAPE))}),
        harness.SeriesStart("m", replace(harness.METADATA, mask=mask), 10),
        harness.SeriesEnd("m"),
    ]
    return [harness.PROTOCOL.encode(event)[0] for event in events]


def mutate_message(message, rng):
    """Return `message` with one to eight random truncations, deletions, insertions or changes."""
    data = bytearray(message)
    for _ in range(rng.choice((1, 1, 2, 8))):
        # Half of the mutations target the first 200 bytes, which hold the CBOR structure.
        offset = rng.randrange(min(len(data), rng.choice((200, len(data)))) or 1)
        match rng.randrange(6):
            case 0:
                del data[offset:]
            case 1:
                del data[offset : offset + rng.randint(1, 16)]
            case 2:
                data[offset:offset] = rng.randbytes(rng.randint(1, 16))
            case 3:
                data[offset : offset + 4] = rng.choice(
                    (b"\xff" * 4, b"\0" * 4, b"\x7f\xff\xff\xff")
                )
            case _:
                data[offset : offset + 1] = rng.randbytes(1)
    return bytes(data)


def run_trial(daemon, detector, message_count, seed=0):
    """Send `message_count` mutants and a valid series; stop `daemon` and return its summary."""
    rng, valid_messages = random.Random(seed), make_valid_messages()
    daemon.wait_until_ready()
    for worker in daemon.get_workers():
        max_bytes = worker.memory_info().data + MEMORY_HEADROOM_BYTES
        worker.rlimit(psutil.RLIMIT_DATA, (max_bytes, max_bytes))
    for index in range(message_count):
        detector.socket.send(mutate_message(rng.choice(valid_messages), rng))
        if index % BURST_SIZE == 0:
            harness.wait_until(
                lambda: daemon.get_metrics()["in_flight_frames"] < 4 * BURST_SIZE, "a drained queue"
            )
    detector.send_series("good", 20)
    log_path = daemon.output_directory / "frames.csv"
    harness.wait_until(
        lambda: sum(row["series"] == "good" for row in harness.read_csv(log_path)) == 20,
        "the rows of the valid series",
    )
    summary = daemon.stop()
    rows = harness.audit_output(daemon.output_directory, check_pixels=False)
    valid_rows = [row for row in rows if row["series"] == "good"]
    assert len(valid_rows) == 20
    assert all(row["verdict"] == "hit" for row in valid_rows if harness.is_hit(row["event"]))
    assert (summary["restarts"], summary["lost"]) == (0, 0)
    assert not summary["faults"].keys() & {"model", "calibration"}, daemon.log_text[-3000:]
    return summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    start_time = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        harness.FakeDetector() as detector,
        harness.DaemonProcess(
            detector.url, Path(temporary_directory) / "out", "--workers", 1
        ) as daemon,
    ):
        summary = run_trial(daemon, detector, args.messages, args.seed)
    print(
        f"{args.messages} messages in {time.monotonic() - start_time:.0f} s, "
        f"no worker died or hung: {summary['verdicts']}; faults {summary['faults']}"
    )
