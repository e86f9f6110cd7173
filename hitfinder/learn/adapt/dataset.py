"""The examples for adaptation: a run's frames, both unmodified and with injected spots."""

from dataclasses import dataclass, replace
from math import nan
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from hitfinder.classify.scanner import Scanner
from hitfinder.codec import decode
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Image
from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.learn.inject import SpotInjector, draw_spot_strengths
from hitfinder.learn.labels import get_run_ids
from hitfinder.learn.simulate.draw import draw_log_uniform
from hitfinder.learn.splits import split_frames
from hitfinder.learn.trainer import StageCallback
from hitfinder.learn.training.default_model import build_real_example
from hitfinder.learn.training.examples import FAINT, Examples, build_frame_example
from hitfinder.learn.training.fit import UNLABELLED
from hitfinder.learn.training.shards import load_simulated_examples
from hitfinder.pipeline.calibration import select_sample_indices

__all__ = ["MIN_FRAME_COUNT", "AdaptationDataset", "build_datasets"]

MIN_FRAME_COUNT = 100
_TRAINING_FRACTION = 0.65  # of the frames; the rest are held out
_INJECTIONS_PER_FRAME = 2  # each gives one more example


@dataclass(frozen=True, slots=True, eq=False)
class AdaptationDataset:
    """Examples for adaptation. In `real` and `injected`, `experiment` is the frame's index."""

    real: Examples
    injected: Examples  # only the added spots have a class
    simulated: Examples


def build_datasets(
    run: CalibratedRun,
    scanner: Scanner,
    max_frames: int,
    experiment_count: int,
    seed: int,
    worker_count: int,
    report: StageCallback,
) -> tuple[AdaptationDataset, AdaptationDataset]:
    """Return the training and the held-out dataset, from up to `max_frames` frames of `run`.

    Both also get a part of `experiment_count` simulated experiments. Raises InputError if too few
    frames are classifiable.
    """
    if len(run) < MIN_FRAME_COUNT:
        raise InputError(f"the input has {len(run)} frames; give at least {MIN_FRAME_COUNT}")
    real, injected, indices = [], [], select_sample_indices(np.arange(len(run)), max_frames)
    for completed, index in enumerate(indices, 1):
        if examples := _build_examples(run, scanner, index, np.random.default_rng([seed, index])):
            real.append(examples[0])
            injected += examples[1:]
        report("adding spots", completed, len(indices), nan)
    if len(real) < MIN_FRAME_COUNT // 2:
        raise InputError(
            f"only {len(real)} of {len(indices)} frames are classifiable; "
            "`hitfinder explain` says what is wrong with the others"
        )
    with TemporaryDirectory() as directory:
        parts = load_simulated_examples(
            Path(directory), seed, experiment_count, worker_count, report
        )
    unmodified, with_spots, simulated = map(Examples.concatenate_parts, (real, injected, parts))
    blocks = split_frames(
        get_run_ids(run.files, unmodified.experiment.tolist()), (_TRAINING_FRACTION, 1.0)
    )
    training_indices = unmodified.experiment[blocks.training]
    is_training = (
        np.isin(unmodified.experiment, training_indices),
        np.isin(with_spots.experiment, training_indices),
    )
    is_simulated_training = simulated.experiment % 3 != 1
    return (
        AdaptationDataset(
            unmodified.select_frames(is_training[0]),
            with_spots.select_frames(is_training[1]),
            simulated.select_frames(is_simulated_training),
        ),
        AdaptationDataset(
            unmodified.select_frames(~is_training[0]),
            with_spots.select_frames(~is_training[1]),
            simulated.select_frames(~is_simulated_training),
        ),
    )


def _build_examples(
    run: CalibratedRun, scanner: Scanner, index: int, rng: np.random.Generator
) -> list[Examples]:
    """Return the example of frame `index`, then those with injected spots; [] if unclassifiable."""
    context = run.get_context(index)
    if context.setup.unjudgeable or (context.calibration and context.calibration.unjudgeable):
        return []
    try:
        image = Image.from_array(decode(run.read_image(index)))
    except CorruptError:
        return []
    if not (unmodified := build_real_example(scanner, image, context, "miss", index)):
        return []
    injector, examples = SpotInjector(scanner, image, context), [unmodified]
    for _ in range(_INJECTIONS_PER_FRAME):
        # Cover every plausible spot shape, so that none is learned as an artefact.
        width, smear = draw_log_uniform(rng, 0.35, 1.8), rng.choice([0, rng.uniform(0, 2)])
        tails = rng.choice([0, 0, rng.uniform(0, 0.25)])
        strengths = draw_spot_strengths(rng, int(draw_log_uniform(rng, 3, 30)))
        strengths *= rng.choice([1, 1, 1, draw_log_uniform(rng, 1, 5)])
        shot = injector.inject_spots(rng, strengths, width, smear, tails)
        if example := build_frame_example(scanner, shot, context, index):
            classes = np.where(example.patch_classes >= FAINT, example.patch_classes, UNLABELLED)
            examples.append(replace(example, patch_classes=classes))
    return examples
