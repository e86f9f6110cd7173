"""Print the rows of the comparison in docs/networks.md, for runs from reference/reference_run.py.

    python tools/compare_models.py strong weak

It needs the learn extra, and for peakfinder8 `pip install --no-deps ondamonitor`. With
--saliency it measures instead how much of each network's saliency lies on a simulated run's spots.
"""

import argparse
import re
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from hitfinder.classify.scanner import Scanner
from hitfinder.classify.whole_frame import ARCHITECTURES, get_network_class
from hitfinder.classify.whole_frame.model import WholeFrameModel
from hitfinder.codec import decode
from hitfinder.config import load_config
from hitfinder.config.model import ModelSettings
from hitfinder.frame import Image, Verdict
from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.learn.explain.saliency import compute_fraction_near, compute_saliency
from hitfinder.learn.simulate import Simulator, build_standard_experiment, compute_visibility
from hitfinder.learn.texture import BASELINES, TextureBaseline

MODELS = ("default", *ARCHITECTURES, *BASELINES, "peakfinder8")
GROUPS = ("blank", "4-9", "10-29", "30+")


def import_reference_scoring():
    """Return the module tools/reference/score_run.py."""
    sys.path.insert(0, str(Path(__file__).with_name("reference")))
    import score_run

    return score_run


def measure_model(name, path):
    """Classify the reference run at `path` with the model `name`.

    Return the name, the share of each group kept at the model's threshold, the same at the
    threshold that keeps 1% of these blanks, and the CPU seconds per frame.
    """
    scoring = import_reference_scoring()
    config = load_config(None, {"model.name": "default" if name in BASELINES else name})
    with CalibratedRun([path.with_suffix(".cxi")], config) as run:
        judge_frames = run.judge
        if name in BASELINES:
            judge_frames = partial(TextureBaseline(name).judge, run, settings=config.model)
        list(judge_frames(range(8)))  # calibrates and compiles, outside the timing
        start_time = time.process_time()
        judgements = list(judge_frames(range(len(run))))
        seconds_per_frame = (time.process_time() - start_time) / len(run)
    groups = scoring.groups(path)
    is_kept = np.array([judgement.verdict is not Verdict.MISS for judgement in judgements])
    scores = np.nan_to_num([judgement.score for judgement in judgements], nan=np.inf)
    return (
        name,
        scoring.shares(is_kept, groups),
        scoring.shares_at_false_keep(scores, groups),
        seconds_per_frame,
    )


def measure_peakfinder8(path):
    """Like `measure_model`, for peakfinder8 tuned on the frames at `path` themselves."""
    from om.algorithms._crystallography import peakfinder_8

    scoring = import_reference_scoring()
    ((name, shares),) = scoring.peakfinder8_rows(path, scoring.groups(path)).items()
    snr, min_pixels = re.search(r"SNR ([\d.]+), (\d+) px", name).groups()
    with CalibratedRun([path.with_suffix(".cxi")], load_config(None, {})) as run:
        first_frame = decode(run.read_image(0))
        side, is_good = len(first_frame), (first_frame != scoring.FLAG).astype("i1")
        radius = np.hypot(*np.indices(first_frame.shape, dtype="f4") + 0.5 - side / 2)
        settings = 0, None, None, 0, side, side, 1, 1, 0.0, float(snr), int(min_pixels), 200, 3
        start_time = time.process_time()
        for index in range(frame_count := min(len(run), 100)):
            peakfinder_8(
                2048, decode(run.read_image(index)).astype("f4"), is_good, radius, *settings
            )
    return name, shares, shares, (time.process_time() - start_time) / frame_count


def measure_saliency_shares(name, frame_count, megapixels=1.0):
    """Return the share of saliency near visible spots, averaged over `frame_count` frames.

    The three values are for a uniform map, the untrained network `name` and the trained one.
    """
    experiment = build_standard_experiment(megapixels, crystal_share=1.0)
    sample = replace(experiment.sample, spots=(20, 100))
    simulator = Simulator(replace(experiment, sample=sample), seed=7)
    model, scanner, rows = WholeFrameModel(name), Scanner(ModelSettings()), []
    for index in range(frame_count):
        shot = simulator.simulate_shot(index)
        image = Image.from_array(shot.pixels)
        features, (scan,), _ = scanner.scan_images(
            [image], scanner.calibrate_from_frame(image, simulator.get_setup())
        )
        network_input = model.preprocess_frame(image, scan, features.layout)
        spots = shot.spots[compute_visibility(shot.spots["photons"], shot.spots["snr"]) >= 1]
        positions = model.view.to_image_coordinates(
            np.column_stack([spots["ss"], spots["fs"]]), image.shape
        )
        torch.manual_seed(index)
        saliency_maps = (
            compute_saliency(network, network_input)
            for network in (get_network_class(name)().eval(), model.network)
        )
        rows.append(
            [
                compute_fraction_near(values, positions)
                for values in (np.ones_like(network_input), *saliency_maps)
            ]
        )
    return np.mean(rows, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="paths given to reference_run.py")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--saliency", action="store_true")
    args = parser.parse_args()
    for name in ARCHITECTURES if args.saliency else ():
        uniform, untrained, trained = measure_saliency_shares(name, 40)
        print(f"| {name} | {trained:.1%} | {untrained:.1%} | {uniform:.1%} |")
    for path in args.runs:
        groups = import_reference_scoring().groups(path)
        print(path.name, ", ".join(f"{groups[group].sum()} {group}" for group in GROUPS))
        for model in args.models:
            row = (
                measure_peakfinder8(path) if model == "peakfinder8" else measure_model(model, path)
            )
            name, default_shares, equalized_shares, seconds_per_frame = row
            shares = [*(default_shares[group] for group in GROUPS), equalized_shares["4+"]]
            cells = ["-" if np.isnan(share) else f"{share:.1%}" for share in shares]
            print(
                "|", " | ".join([name, *cells, f"{1e3 * seconds_per_frame:.1f}"]), "|", flush=True
            )


if __name__ == "__main__":
    main()
