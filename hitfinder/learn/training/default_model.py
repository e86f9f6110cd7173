"""Training the default model on examples, and saving its weights."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hitfinder.classify.network import ARCHITECTURE, FRAME_CLASSES, Network, compute_keep_score
from hitfinder.classify.pixels.parameters import PREPROCESSING
from hitfinder.classify.scanner import Scanner
from hitfinder.classify.weights_file import BLANK_SHARES, ModelMetadata, read_weights, write_weights
from hitfinder.codec import decode
from hitfinder.detector.context import Context
from hitfinder.frame import Image
from hitfinder.learn.classes import get_verdict_indices
from hitfinder.learn.job import TrainingJob
from hitfinder.learn.labelled_frames import LabelledFrames
from hitfinder.learn.simulate import Shot
from hitfinder.learn.simulate.draw import BLOB
from hitfinder.learn.simulate.simulator import SPOT
from hitfinder.learn.splits import compute_balanced_probabilities
from hitfinder.learn.trainer import Predictions, StageCallback, compute_thresholds
from hitfinder.learn.training.examples import (
    FAINT,
    STRUCTURE,
    VISIBLE,
    Examples,
    build_frame_example,
)
from hitfinder.learn.training.fit import (
    FRAME_LABELS,
    UNLABELLED,
    HeadInputs,
    compute_candidate_weights,
    compute_frame_losses,
    fit_counter,
    fit_head,
    fit_patches,
)
from hitfinder.learn.training.shards import load_simulated_examples
from hitfinder.learn.training_loop import Schedule

__all__ = [
    "DefaultModelTrainer",
    "TrainingConfig",
    "build_real_example",
    "compute_frame_logits",
    "compute_frame_scores",
    "fit_network",
    "load_network",
    "save_network",
]

_PATCH_BATCH_SIZE = 512
_MIN_POWDER_GRAINS = 200
_FRAME_LABEL_BY_GRADE = {"blank": "no-crystal", "weak": "maybe", "good": "hit", "strong": "hit"}


@dataclass(frozen=True, slots=True)
class TrainingConfig:
    """Step counts and optimiser settings for the stages of the default model."""

    patch_steps: int = 18_000
    head_steps: int = 12_000
    learning_rate: float = 5e-3
    weight_decay: float = 0.03
    momentum: float = 0.9
    batch_size: int = 96  # frames in a batch of the frame head


def load_network(name: str) -> Network:
    """Load the default-architecture network from `name`, a shipped model or a weights file."""
    network = Network()
    tensors = read_weights(name)[1]
    network.load_state_dict({key: torch.tensor(value) for key, value in tensors.items()})
    return network.eval()


def build_real_example(
    scanner: Scanner, image: Image, context: Context, label: str, run_id: int
) -> Examples | None:
    """Return the example for `image`, which has a frame `label` but no candidate labels.

    `run_id` groups frames for splitting. Returns None if the frame is unclassifiable.
    """
    no_spots = np.empty(0, SPOT)
    shot = Shot(decode(image), 0, no_spots, no_spots, np.empty(0, BLOB), np.empty(0, int), ())
    example = build_frame_example(scanner, shot, context, run_id)
    return example and replace(
        example,
        patch_classes=np.full_like(example.patch_classes, UNLABELLED),
        frame_classes=np.array([FRAME_LABELS.index(_FRAME_LABEL_BY_GRADE.get(label, label))]),
    )


def fit_network(
    network: Network,
    examples: Examples,
    config: TrainingConfig,
    seed: int,
    report: StageCallback,
    checkpoint: Path | None = None,
    probabilities: np.ndarray | None = None,
) -> None:
    """Train `network` in place on `examples`: the patch network, the frame head, then the counter.

    A stage for which `config` has no steps is skipped. Each stage resumes from its own file, named
    after `checkpoint`. `probabilities` are the frames' sampling probabilities for the head; None is
    uniform.
    """
    optimiser_settings = config.learning_rate, config.weight_decay, config.momentum
    if config.patch_steps:
        schedule = Schedule(config.patch_steps, _PATCH_BATCH_SIZE, *optimiser_settings)
        stage_checkpoint = checkpoint and checkpoint.with_stem(f"{checkpoint.stem}-patches")
        weights, report_stage = compute_candidate_weights(examples), partial(report, "patches")
        fit_patches(
            network.patches, examples, weights, schedule, seed, stage_checkpoint, report_stage
        )
    if config.head_steps:
        schedule = Schedule(config.head_steps, config.batch_size, *optimiser_settings)
        inputs, report_stage = HeadInputs(network.patches.eval(), examples), partial(report, "head")
        fit_head(
            network.head, inputs, examples, probabilities, schedule, seed, checkpoint, report_stage
        )
        schedule = replace(schedule, step_count=max(schedule.step_count // 3, 1))
        stage_checkpoint = checkpoint and checkpoint.with_stem(f"{checkpoint.stem}-counter")
        report_stage = partial(report, "counter")
        fit_counter(
            network.counter, inputs, examples, schedule, seed, stage_checkpoint, report_stage
        )


@torch.no_grad()
def compute_frame_logits(network: Network, examples: Examples) -> tuple[Tensor, Tensor]:
    """Return the class logits of each frame of `examples`, and each candidate's spot log odds."""
    inputs = HeadInputs(network.eval().patches, examples)
    batches = np.array_split(np.arange(len(examples.counts)), len(examples.counts) // 256 + 1)
    frames, spots, _ = zip(*(inputs.run_head(network, batch) for batch in batches), strict=True)
    return torch.cat(frames), torch.cat(spots)[:, 0]


def compute_frame_scores(network: Network, examples: Examples) -> np.ndarray:
    """Return the score that `network` gives each frame of `examples`; higher is more hit-like."""
    return compute_keep_score(compute_frame_logits(network, examples)[0]).numpy()


def save_network(
    path: Path, network: Network, thresholds: tuple[float, ...], command: str
) -> ModelMetadata:
    """Write `network` to `path` and return its metadata.

    `thresholds` has one score for each of BLANK_SHARES. `command` records how it was trained.
    """
    metadata = ModelMetadata(
        ARCHITECTURE, FRAME_CLASSES, PREPROCESSING, BLANK_SHARES, thresholds, command
    )
    tensors = {key: value.contiguous().numpy() for key, value in network.state_dict().items()}
    write_weights(path, metadata, tensors)
    return metadata


class DefaultModelTrainer:
    """The `Trainer` of the default model.

    `schedule` is that of the frame head. The patch network's steps scale in proportion to it.
    """

    def __init__(
        self, job: TrainingJob, labelled_frames: LabelledFrames | None, report: StageCallback
    ) -> None:
        self._job, self._report = job, report
        parts = load_simulated_examples(
            job.work_directory, job.seed, job.experiments, job.workers, report
        )
        simulated_count = sum(len(part.counts) for part in parts)
        if labelled_frames:
            real_examples = (
                build_real_example(labelled_frames.scanner, *frame)
                for frame in labelled_frames.iter_frames(report)
            )
            parts += filter(None, real_examples)
        self._examples = examples = Examples.concatenate_parts(parts)
        self.labels = np.array(FRAME_LABELS)[examples.frame_classes]
        self.run_ids = examples.experiment
        self.is_simulated = np.arange(len(self.run_ids)) < simulated_count
        # Rejecting powders and stray Bragg spots would take a threshold that loses weak hits.
        is_powder = examples.count_candidates(STRUCTURE) > _MIN_POWDER_GRAINS
        spot_counts = examples.count_candidates(FAINT) + examples.count_candidates(VISIBLE)
        self.is_ambiguous = examples.is_ambiguous | is_powder | (spot_counts > 0)
        defaults = TrainingConfig() if job.fresh else TrainingConfig(0, 1500, 1e-3)
        self.schedule = job.override_schedule(
            Schedule(
                defaults.head_steps,
                defaults.batch_size,
                defaults.learning_rate,
                defaults.weight_decay,
            )
        )
        patch_steps = defaults.patch_steps if job.patch_steps is None else job.patch_steps
        self._patch_step_ratio = patch_steps / self.schedule.step_count

    def fit_frames(self, indices: np.ndarray, schedule: Schedule, checkpoint: Path) -> None:
        """Train on `indices`, sampling real and simulated frames equally often.

        The real ones are also balanced by verdict.
        """
        job, is_real = self._job, ~self.is_simulated[indices]
        self._network = Network() if job.fresh else load_network(job.model)
        probabilities = None
        if is_real.any():  # the simulator draws its classes in the right proportions already
            probabilities = np.full(len(indices), 1 / max(int((~is_real).sum()), 1))
            probabilities[is_real] = compute_balanced_probabilities(
                get_verdict_indices(self.labels[indices][is_real])
            )
            probabilities /= probabilities.sum()
        optimiser_settings = (
            schedule.learning_rate,
            schedule.weight_decay,
            schedule.momentum,
            schedule.batch_size,
        )
        config = TrainingConfig(
            round(self._patch_step_ratio * schedule.step_count),
            schedule.step_count,
            *optimiser_settings,
        )
        examples = self._select_examples(indices)
        fit_network(
            self._network, examples, config, job.seed, self._report, checkpoint, probabilities
        )

    def predict_frames(self, indices: np.ndarray) -> Predictions:
        examples = self._select_examples(indices)
        logits, _ = compute_frame_logits(self._network, examples)
        losses = compute_frame_losses(logits, examples.frame_classes).numpy()
        classes = np.array(["no-crystal", "miss", "maybe", "hit"])[logits.argmax(1).numpy()]
        return Predictions(compute_keep_score(logits).numpy(), losses, classes)

    def save_weights(self, path: Path, blank_scores: np.ndarray, command: str) -> ModelMetadata:
        return save_network(path, self._network, compute_thresholds(blank_scores), command)

    def _select_examples(self, indices: np.ndarray) -> Examples:
        return self._examples.select_frames(np.isin(np.arange(len(self.run_ids)), indices))
