"""Fine-tuning the default model on one beamline's frames, without labels."""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from hitfinder.classify.scanner import Scanner
from hitfinder.classify.weights_file import read_weights
from hitfinder.config.model import ModelSettings
from hitfinder.learn.adapt.artefact_filter import ArtefactFilter
from hitfinder.learn.adapt.dataset import build_datasets
from hitfinder.learn.adapt.verify import Comparison, compare_networks
from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.learn.trainer import StageCallback
from hitfinder.learn.training.default_model import (
    TrainingConfig,
    fit_network,
    load_network,
    save_network,
)
from hitfinder.learn.training.examples import Examples

__all__ = ["AdaptationConfig", "adapt_model"]

_LEARNING_RATE = 1.5e-3


@dataclass(frozen=True, slots=True)
class AdaptationConfig:
    """The options of `hitfinder adapt`."""

    max_frames: int
    experiment_count: int  # simulated, to prevent catastrophic forgetting
    steps: int
    seed: int
    worker_count: int


def adapt_model(
    run: CalibratedRun,
    settings: ModelSettings,
    config: AdaptationConfig,
    output: Path,
    report: StageCallback,
) -> Comparison:
    """Fine-tune the model of `settings` on `run`, and compare both versions on held-out frames.

    The new weights are written to `output` only if the returned comparison has no rejection reason.
    """
    metadata, original = read_weights(settings.name)[0], load_network(settings.name)
    training_set, held_out = build_datasets(
        run,
        Scanner(settings),
        config.max_frames,
        config.experiment_count,
        config.seed,
        config.worker_count,
        report,
    )
    torch.set_num_threads(config.worker_count)
    artefact_filter = ArtefactFilter(original, training_set, config.steps, config.seed, report)
    filtered, adapted = artefact_filter.filter_dataset(training_set), deepcopy(original)
    if len(filtered.blanks.counts):
        parts = [training_set.simulated, filtered.blanks, filtered.injected]
        sizes = [len(part.counts) for part in parts]
        probabilities = np.repeat(np.array([2, 1, 1]) / np.maximum(sizes, 1), sizes)
        training_config, probabilities = (
            TrainingConfig(config.steps, config.steps, _LEARNING_RATE),
            probabilities / probabilities.sum(),
        )
        fit_network(
            adapted,
            Examples.concatenate_parts(parts),
            training_config,
            config.seed,
            report,
            None,
            probabilities,
        )
    threshold = metadata.compute_threshold(settings.blank_share)
    comparison = compare_networks(
        original, adapted, threshold, held_out, artefact_filter.filter_dataset(held_out)
    )
    if not comparison.rejection_reason:
        # Presumed blanks may hide weak hits, which would raise any threshold taken from them.
        thresholds = tuple(old - comparison.threshold_reduction for old in metadata.thresholds)
        command = f"{metadata.command}; hitfinder adapt --seed {config.seed} --steps {config.steps}"
        save_network(output, adapted, thresholds, command)
    return comparison
