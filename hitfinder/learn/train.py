"""Training any model on simulated frames, labelled real ones, or both."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from hitfinder.classify.weights_file import compute_model_hash, read_weights
from hitfinder.classify.whole_frame import ARCHITECTURES
from hitfinder.config.model import ModelSettings
from hitfinder.errors import InputError
from hitfinder.learn.classes import get_verdict_indices
from hitfinder.learn.job import TrainingJob
from hitfinder.learn.labelled_frames import LabelledFrames
from hitfinder.learn.results import format_results
from hitfinder.learn.search import search_schedule
from hitfinder.learn.splits import DatasetSplit, compute_balanced_probabilities, split_frames
from hitfinder.learn.texture import BASELINES, TextureTrainer
from hitfinder.learn.trainer import CACHE_VERSION, StageCallback, Trainer
from hitfinder.learn.training.default_model import DefaultModelTrainer
from hitfinder.learn.training_loop import Schedule
from hitfinder.learn.whole_frame.trainer import WholeFrameTrainer
from hitfinder.monitor.logs import log
from hitfinder.serialization import compute_digest

__all__ = ["check_job", "get_model_kind", "train_model"]

_MIN_REAL_BLANKS = 100  # fewer do not affect the thresholds, if there are simulated ones


def get_model_kind(model: str) -> str:
    """Return "default" or the architecture of `model`, which is a model name or a weights file."""
    if model in ("default", *ARCHITECTURES, *BASELINES):
        return model
    architecture = read_weights(model)[0].architecture
    return architecture if architecture in (*ARCHITECTURES, *BASELINES) else "default"


def check_job(job: TrainingJob) -> None:
    """Raise InputError if an option of `job` does not apply to its model."""
    kind = get_model_kind(job.model)
    if job.search and not find_spec("optuna"):
        raise InputError("--search needs Optuna; pip install 'hitfinder[learn]'")
    if job.patch_steps is not None and kind != "default":
        raise InputError(f"{kind} has no patches; leave out --patch-steps")
    if kind in BASELINES and (
        job.search or job.steps or job.batch or job.rate or job.model != kind
    ):
        raise InputError(
            f"{kind} is fitted from scratch in one step; name it with --model, and leave out "
            "--search, --steps, --batch and --rate"
        )
    if kind == "default" and job.published:
        raise InputError("--published is for the papers' models; name one with --model")
    if kind == "default" and job.fresh and not job.experiments:
        raise InputError("the default model learns spots from the simulator; raise --experiments")


def train_model(
    job: TrainingJob, labelled_frames: LabelledFrames | None, output: Path, report: StageCallback
) -> list[str]:
    """Train the model of `job`, write its weights to `output`, and return the report's lines."""
    trainer = _create_trainer(job, labelled_frames, report)
    sets = _split_dataset(trainer, job, bool(labelled_frames and labelled_frames.has_test_set))
    torch.set_num_threads(job.workers)
    torch.backends.cudnn.deterministic = True
    initial_hash = (
        None
        if job.fresh or job.model in BASELINES
        else compute_model_hash(ModelSettings(job.model))
    )
    step_counts = job.patch_steps, trainer.schedule.step_count
    identity = (
        CACHE_VERSION,
        get_model_kind(job.model),
        initial_hash,
        job.published,
        job.seed,
        job.experiments,
        step_counts,
    )

    def fit_schedule(schedule: Schedule) -> None:
        name = compute_digest(
            identity, labelled_frames and labelled_frames.cache_key, repr(schedule)
        )[:16]
        torch.manual_seed(job.seed)
        trainer.fit_frames(
            sets.training, schedule, job.work_directory / f"checkpoint-{name}.safetensors"
        )

    def compute_validation_loss(schedule: Schedule) -> float:
        fit_schedule(schedule)
        indices = sets.validation
        weights = compute_balanced_probabilities(
            get_verdict_indices(trainer.labels[indices]), trainer.is_simulated[indices]
        )
        return float(weights @ trainer.predict_frames(indices).losses)

    best, lines = trainer.schedule, []
    if job.search:
        best = search_schedule(best, compute_validation_loss, job.search, job.seed)
        lines.append(
            f"best of {job.search} trials: rate {best.learning_rate:.3g}, batch {best.batch_size}, "
            f"momentum {best.momentum:.2f}, weight decay {best.weight_decay:.3g}"
        )
    fit_schedule(best)
    # Users label uncertain frames first, so real misses alone could set too high a threshold.
    blank_score_sets = [
        trainer.predict_frames(indices).scores
        for indices in _list_blank_sets(trainer, sets.validation)
    ]
    blank_scores = min(blank_score_sets, key=lambda scores: np.quantile(scores, 0.99))
    command = job.format_command() + (
        f" (and {len(labelled_frames)} labelled frames)" if labelled_frames else ""
    )
    metadata = trainer.save_weights(output, blank_scores, command)
    threshold = metadata.compute_threshold(ModelSettings().blank_share)
    for origin, has_origin in (
        ("simulated", trainer.is_simulated),
        ("labelled", ~trainer.is_simulated),
    ):
        if len(indices := sets.test[has_origin[sets.test]]):
            predictions = trainer.predict_frames(indices)
            lines += format_results(
                f"{origin} test frames", trainer.labels[indices], predictions, threshold
            )
    summary = (
        f"trained on {len(sets.training):,} frames; "
        f"{len(blank_scores):,} other blanks set the threshold"
    )
    return [*lines, summary]


def _create_trainer(
    job: TrainingJob, labelled_frames: LabelledFrames | None, report: StageCallback
) -> Trainer:
    """Return the trainer for the model of `job`, which calls `report` with its progress."""
    kind = get_model_kind(job.model)
    if kind == "default":
        return DefaultModelTrainer(job, labelled_frames, report)
    return (TextureTrainer if kind in BASELINES else WholeFrameTrainer)(
        job, kind, labelled_frames, report
    )


def _split_dataset(trainer: Trainer, job: TrainingJob, has_test_set: bool) -> DatasetSplit:
    """Split the simulated and the real frames of `trainer` separately, so each set has both.

    With `has_test_set`, no further real frames go to the test set. Raises InputError if training
    lacks hits or misses, or validation lacks blanks.
    """
    training, validation = (0.5, 0.2) if job.published else (0.7, 0.2)
    real_fractions = (
        (training / (training + validation), 1.0) if has_test_set else (training, validation)
    )
    pieces: list[list[np.ndarray]] = [[], [], [np.flatnonzero(trainer.run_ids < 0)]]
    for has_origin, fractions in (
        (trainer.is_simulated, (0.8, 0.15)),
        (~trainer.is_simulated, real_fractions),
    ):
        if len(indices := np.flatnonzero(has_origin & (trainer.run_ids >= 0))):
            subsets = split_frames(trainer.run_ids[indices], fractions)
            for piece, part in zip(
                pieces, (subsets.training, subsets.validation, subsets.test), strict=True
            ):
                piece.append(indices[part])
    sets = DatasetSplit(*(np.sort(np.concatenate([np.empty(0, int), *piece])) for piece in pieces))
    is_hit = get_verdict_indices(trainer.labels[sets.training]) > 0
    if is_hit.all() or not is_hit.any() or not _list_blank_sets(trainer, sets.validation):
        raise InputError(
            "training needs hits, and misses both early and late in the run; "
            "label more frames, or raise --experiments"
        )
    is_real_hit = is_hit[~trainer.is_simulated[sets.training]]
    if len(is_real_hit) and (is_real_hit.all() or not is_real_hit.any()):
        missing_label, risk = ("miss", "keep") if is_real_hit.all() else ("hit", "veto")
        log.warning(
            "no labelled %s is trained on, so the model may learn to %s this detector's frames",
            missing_label,
            risk,
        )
    return sets


def _list_blank_sets(trainer: Trainer, indices: np.ndarray) -> list[np.ndarray]:
    """Return the simulated and the real blanks among `indices`, where each can set thresholds."""
    is_blank = np.isin(trainer.labels, ("miss", "blank", "no-crystal")) & ~trainer.is_ambiguous
    indices = indices[is_blank[indices]]
    simulated, real = (
        indices[trainer.is_simulated[indices]],
        indices[~trainer.is_simulated[indices]],
    )
    use_real = len(real) >= _MIN_REAL_BLANKS or not len(simulated)
    return [part for part in (simulated, real)[: 1 + use_real] if len(part)]
