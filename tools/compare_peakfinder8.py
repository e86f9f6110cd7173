"""Time hitfinder and peakfinder8 on the same frames, alternately, on one core.

    pip install --no-deps ondamonitor
    python tools/reference/reference_run.py big --size 2048 --frames 100 \\
        --crystal-share 0.1 --log-strength 1.5 2.5
    OMP_NUM_THREADS=1 python tools/compare_peakfinder8.py big.cxi --geometry big.geom

The peer's float copy counts only toward the whole job, and it stores nothing. Its settings are
SNR 4 and 4 pixels.
"""

import argparse
import os
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import bitshuffle
import h5py
import numpy as np
from om.algorithms._crystallography import peakfinder_8

from hitfinder.bench import report, workload
from hitfinder.bench.offline import time_replay
from hitfinder.bench.probe import build_calibrated_context
from hitfinder.bench.result import Trial
from hitfinder.classify import Classifier
from hitfinder.codec import decode
from hitfinder.codec.framing import HEADER
from hitfinder.config.model import ModelSettings
from hitfinder.store.paths import DATA_PATH

SAMPLES_PER_RING = 100  # in fast mode
SHORT_FRAME_COUNT, LONG_FRAME_COUNT = 300, 1800  # of the replays


class Peakfinder8:
    """peakfinder8 for a centred beam, with the pixel mask `is_good`."""

    def __init__(self, is_good):
        rows, columns = is_good.shape
        y, x = np.indices(is_good.shape, dtype="f4") + 0.5
        self.radius, self.is_good = np.hypot(y - rows / 2, x - columns / 2), is_good.astype("i1")
        self.settings = columns, rows, 1, 1, 0.0, 4.0, 4, 200, 3
        rings = np.rint(self.radius).astype("i4").reshape(-1)
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(is_good))
        shuffled = shuffled[np.argsort(rings[shuffled], kind="stable")]
        rank = np.arange(len(shuffled)) - np.searchsorted(rings[shuffled], rings[shuffled])
        sample = np.sort(shuffled[rank < SAMPLES_PER_RING]).astype("i4")
        self.modes = {
            "standard": (0, None, None, 0),
            "fast": (len(sample), sample, rings[sample], 1),
        }

    def count_peaks(self, pixels, mode):
        """Return the number of peaks in `pixels`, found in `mode` "standard" or "fast"."""
        peak_columns = peakfinder_8(
            2048, pixels, self.is_good, self.radius, *self.modes[mode], *self.settings
        )
        return len(peak_columns[0])


def read_and_decode(dataset, index):
    """Return frame `index` of `dataset` by bitshuffle's decoder, which is faster than HDF5's."""
    chunk = dataset.id.read_direct_chunk((index, 0, 0))[1]
    blocks, block_bytes = np.frombuffer(chunk, "u1")[HEADER.size :], HEADER.unpack_from(chunk)[1]
    return bitshuffle.decompress_lz4(
        blocks, dataset.shape[1:], dataset.dtype, block_bytes // dataset.dtype.itemsize
    )


def time_steps(images, run_path, geometry_path):
    """Return the CPU seconds per frame of each step, for `images`, also stored at `run_path`."""
    classifier = Classifier(ModelSettings(device="cpu"))
    context = build_calibrated_context(classifier, images, geometry_path)
    classifier.judge(images[:1], context)
    cpu_seconds, frame_counts = Counter(), Counter()

    @contextmanager
    def time_step(step, count=1):
        start = process_time()
        yield
        cpu_seconds[step] += process_time() - start
        frame_counts[step] += count

    with h5py.File(run_path) as file:
        dataset = file[DATA_PATH]
        first_frame = read_and_decode(dataset, 0)
        flag_value = (
            np.iinfo(first_frame.dtype).max - 1 if first_frame.dtype.kind == "u" else np.inf
        )
        peer = Peakfinder8(~context.build_mask() & (first_frame >= 0) & (first_frame < flag_value))
        floats, buffer = np.empty(first_frame.shape, "f4"), np.empty(first_frame.nbytes, "u1")
        for start in range(0, len(images), classifier.batch_size):
            batch = images[start : start + classifier.batch_size]
            for index in range(start, start + len(batch)):
                with time_step("read"):
                    np.copyto(floats, read_and_decode(dataset, index))
                with time_step("fast"):
                    peer.count_peaks(floats, "fast")
            with time_step("standard"):
                peer.count_peaks(floats, "standard")
            with time_step("judge", len(batch)):
                classifier.judge(batch, context)
            with time_step("decode", len(batch)):
                for image in batch:
                    decode(image, buffer)
    return {step: cpu_seconds[step] / frame_counts[step] for step in cpu_seconds}


def measure_replay(trial):
    """Return the result of a replay of `trial`, and the CPU seconds of all its processes."""
    initial_cpu_s = sum(os.times()[2:4])
    return time_replay(trial), sum(os.times()[2:4]) - initial_cpu_s


def main():
    formatter = argparse.RawTextHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--geometry")
    args = parser.parse_args()

    images = workload.read_first_frames([args.run], None)
    with TemporaryDirectory() as directory:
        run_path = Path(directory) / "distinct.cxi"
        workload.write_images(run_path, images, range(len(images)))
        step_s = time_steps(images, run_path, args.geometry)
        trials = [
            (SHORT_FRAME_COUNT, 1),
            (SHORT_FRAME_COUNT, 1),
            (LONG_FRAME_COUNT, 1),
            (LONG_FRAME_COUNT, 2),
        ]  # the first fills the caches
        _, (short, short_s), (one_worker, long_s), (two_workers, _) = (
            measure_replay(Trial(str(run_path), *trial, "cpu", args.geometry)) for trial in trials
        )
    classify_s, peer_total_s = step_s["judge"] - step_s["decode"], step_s["read"] + step_s["fast"]
    replay_s = (long_s - short_s) / (one_worker.frame_count - short.frame_count)
    lines = {
        "peakfinder8": step_s["standard"],
        "peakfinder8, fast mode": step_s["fast"],
        "read, decode and fast mode": peer_total_s,
        "hitfinder, decode": step_s["decode"],
        "hitfinder, contrast and network": classify_s,
        "hitfinder replay, less start-up": replay_s,
    }
    print(
        f"{report.describe_machine()}; {len(images)} frames of {images[0].shape}; CPU ms per frame"
    )
    for name, seconds in lines.items():
        print(f"  {name:32}{1e3 * seconds:7.2f}")
    print(f"Contrast and network: {step_s['standard'] / classify_s:.1f} times peakfinder8")
    print(f"Contrast and network: {step_s['fast'] / classify_s:.1f} times its fast mode")
    print(f"Whole replay: {peer_total_s / replay_s:.1f} times read, decode and fast mode")
    print(f"Wall time, one worker: {one_worker.frames_per_s:.0f} frames/s")
    speedup = two_workers.frames_per_s / one_worker.frames_per_s
    print(f"Wall time, two workers: {speedup:.2f} times one")
    print(f"Wall time, first verdict: {one_worker.first_verdict_s:.1f} s after the command")


if __name__ == "__main__":
    main()
