"""Verdicts and peak lists on the project's simulator, against its ground truth.

    python tools/simulated_accuracy.py

The standard experiments are lysozyme in a jet. The random ones are drawn as for training, from
other seeds, and so span every detector, background and artefact that the simulator has.
"""

import argparse
from dataclasses import replace

import numpy as np

from hitfinder import HitFinder
from hitfinder.learn.evaluate.labelled import score_judgements
from hitfinder.learn.evaluate.peaks import match_peaks
from hitfinder.learn.simulate import (
    Simulator,
    build_standard_experiment,
    draw_random_experiment,
    get_true_verdict,
)


def classify_shots(experiment, seed, frame_count, model):
    """Yield (shot, judgement) for `frame_count` shots of `experiment`, without a geometry."""
    simulator, finder = Simulator(experiment, seed), HitFinder(model=model)
    shots = [simulator.simulate_shot(index) for index in range(frame_count)]
    finder.calibrate(shot.pixels for shot in shots[:100])
    for shot, judgement in zip(shots, finder.judge_all(shot.pixels for shot in shots), strict=True):
        yield replace(shot, pixels=None), judgement  # frees the pixels


def print_scores(name, pairs):
    """Print the accuracy of verdicts and peaks in (shot, judgement) `pairs`, headed by `name`."""
    shots, judgements = zip(*pairs, strict=True)
    labels = [
        "faint"
        if shot.lattice_count and shot.visible_count < 4
        else get_true_verdict(shot.visible_count)
        for shot in shots
    ]
    scores = score_judgements(labels, judgements)
    kept_text = " ".join(f"{label} {share:.1%}" for label, share in scores.kept.items())
    unclassified_share = np.mean([judgement.verdict == "unclassified" for judgement in judgements])
    peaks = match_peaks(
        (shot, judgement)
        for shot, judgement in zip(shots, judgements, strict=True)
        if judgement.verdict in ("hit", "maybe") and shot.lattice_count
    )
    print(f"{name}: {len(shots)} frames; kept: {kept_text}; unclassified {unclassified_share:.1%}")
    print(f"  calibration error {scores.calibration_error:.1%}; {peaks}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=7001)
    parser.add_argument("--frames", type=int, default=400, help="frames per standard experiment")
    parser.add_argument(
        "--experiments", type=int, default=80, help="random experiments, of 30 frames"
    )
    parser.add_argument("--model")
    args = parser.parse_args()
    for name, dtype, is_dirty in (
        ("clean, counting", "u2", False),
        ("dirty, integrating", "f4", True),
    ):
        experiment = build_standard_experiment(1.0, dtype, 0.5, is_dirty)
        print_scores(name, classify_shots(experiment, args.seed, args.frames, args.model))
    rng = np.random.default_rng(args.seed)
    runs = (
        classify_shots(
            draw_random_experiment(rng, rng.choice([0.25, 0.5, 1])),
            args.seed + index,
            30,
            args.model,
        )
        for index in range(args.experiments)
    )
    print_scores("random", (pair for run in runs for pair in run))
    for megapixels, frame_count in ((0.25, 400), (4, 100), (18, 40)):
        blanks = build_standard_experiment(megapixels, "u2", 0.0, dirty=True)
        verdicts = [
            judgement.verdict
            for _, judgement in classify_shots(blanks, args.seed, frame_count, args.model)
        ]
        kept_count = frame_count - verdicts.count("miss")
        print(
            f"dirty blanks of {megapixels} megapixels: {kept_count} of {frame_count} kept",
            flush=True,
        )


if __name__ == "__main__":
    main()
