"""Measure `hitfinder adapt` on a simulated detector with an artefact that is absent from training.

    python tools/adapt_benchmark.py DIRECTORY --artefact comets

It adapts to one unlabelled run, and scores both models against the ground truth of a second one.
"""

import argparse
import resource
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from hitfinder.classify.guard.decision import REASON_PREFIX
from hitfinder.config import load_config
from hitfinder.frame import Verdict
from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.learn.labels import read_labels
from hitfinder.learn.simulate import Shot, Simulator, build_standard_experiment
from hitfinder.learn.simulate.files import write_run

_Y, _X = np.mgrid[-7:8, -7:8]
ARTEFACTS = {
    "none": 0 * _X,
    # Charge that trails along a row as it is read out
    "comets": np.exp(-(_Y**2) / 1.0) * np.where(_X < 0, np.exp(-(_X**2) / 0.8), np.exp(-_X / 1.8)),
    # A burst of interference, flat over a few pixels and soft at its edges
    "blocks": 0.4 / (1 + np.exp(4 * (np.maximum(abs(_X), abs(_Y)) - 1.9))),
}


class ArtefactSimulator(Simulator):
    """Adds 2 to 12 copies of `artefact`, of random brightness, to this `share` of the frames."""

    def __init__(self, artefact, megapixels, seed, share=1.0, crystal_share=0.3):
        experiment = build_standard_experiment(megapixels, crystal_share=crystal_share)
        sample = replace(experiment.sample, spots=(2, 100))
        super().__init__(replace(experiment, sample=sample), seed)
        self.template, self.frame_share = ARTEFACTS[artefact], share

    def simulate_shot(self, index: int) -> Shot:
        shot, rng = super().simulate_shot(index), np.random.default_rng([self.seed, 2, index])
        for _ in range(rng.integers(2, 13) * (rng.random() < self.frame_share)):
            top, left = rng.integers(np.array(shot.pixels.shape) - len(self.template))
            region = slice(top, top + len(self.template)), slice(left, left + len(self.template))
            photons = rng.poisson(self.template * 10 ** rng.uniform(1.4, 2.3))
            shot.pixels[region] += (photons * self.geometry.is_sensor[region]).astype(
                shot.pixels.dtype
            )
        return shot


def score_labelled_run(path, model):
    """Classify the run at `path` with `model`; return arrays of labels, scores and kept flags.

    The flags are the network's: a frame that only the guard keeps counts as not kept.
    """
    with CalibratedRun([path], load_config(None, {"model.name": str(model)})) as run:
        labels = read_labels([path.with_suffix(".labels.csv")], run.files)
        judgements = list(run.judge_frames(labels))
    scores = np.nan_to_num([judgement.score for judgement in judgements], nan=np.inf)
    is_kept = np.array(
        [
            judgement.verdict is not Verdict.MISS and not judgement.reason.startswith(REASON_PREFIX)
            for judgement in judgements
        ]
    )
    return np.array(list(labels.values())), scores, is_kept


def compute_false_keep_rate(recall, labels, scores):
    """Return the fraction of blanks kept at the threshold that keeps `recall` of the crystals."""
    threshold = np.quantile(scores[np.isin(labels, ("maybe", "hit"))], 1 - recall, method="lower")
    return np.mean(scores[labels == "miss"] >= threshold)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--artefact", choices=ARTEFACTS, default="comets")
    parser.add_argument(
        "--share", type=float, default=1.0, help="fraction of frames with the artefact"
    )
    parser.add_argument("--crystal-share", type=float, default=0.3)
    parser.add_argument("--megapixels", type=float, default=1.0)
    parser.add_argument("--frames", type=int, default=600)
    args, adapt_arguments = parser.parse_known_args()
    adaptation_path, test_path = args.directory / "own.cxi", args.directory / "fresh.cxi"
    simulator = ArtefactSimulator(args.artefact, args.megapixels, 5, args.share, args.crystal_share)
    for run_index, path in enumerate((adaptation_path, test_path)):
        if not path.exists():
            write_run(
                path, simulator, range(run_index * args.frames, (run_index + 1) * args.frames)
            )

    weights_path, start_time = args.directory / "adapted.safetensors", time.perf_counter()
    weights_path.unlink(missing_ok=True)
    command = [
        sys.executable,
        "-m",
        "hitfinder",
        "adapt",
        adaptation_path,
        "-o",
        weights_path,
        *adapt_arguments,
    ]
    subprocess.run(command, check=True)
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"adapt took {time.perf_counter() - start_time:.0f} s, and {cpu_s:.0f} s of CPU time")
    for model in ("default", weights_path)[: 1 + weights_path.exists()]:
        labels, scores, is_kept = score_labelled_run(test_path, model)
        kept_shares = (
            f"{is_kept[labels == label].mean():.1%} of {np.sum(labels == label)} {label}"
            for label in ("miss", "maybe", "hit")
        )
        false_keep_rates = (
            f"{compute_false_keep_rate(recall, labels, scores):.1%} at {recall:.0%}"
            for recall in (0.95, 0.99)
        )
        print(
            f"{Path(model).stem}: the network keeps {', '.join(kept_shares)}; "
            f"blanks, by recall: {', '.join(false_keep_rates)}"
        )


if __name__ == "__main__":
    main()
