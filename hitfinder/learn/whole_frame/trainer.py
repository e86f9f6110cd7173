"""Training a whole-frame network on simulated and labelled frames, and saving its weights."""

from functools import partial
from math import log
from pathlib import Path

import numpy as np
import torch

from hitfinder.classify.weights_file import BLANK_SHARES, ModelMetadata, write_weights
from hitfinder.classify.whole_frame import get_network_class
from hitfinder.classify.whole_frame.model import decode_frame, load_network
from hitfinder.classify.whole_frame.preprocessing import describe_preprocessing
from hitfinder.detector.context import Context
from hitfinder.frame import Image
from hitfinder.learn.job import TrainingJob
from hitfinder.learn.labelled_frames import LabelledFrames
from hitfinder.learn.trainer import (
    CACHE_VERSION,
    Predictions,
    StageCallback,
    compute_thresholds,
    simulate_shards,
)
from hitfinder.learn.training_loop import Schedule
from hitfinder.learn.whole_frame.dataset import (
    EXPERIMENTS_PER_SHARD,
    ImageDataset,
    write_shard,
    write_simulated_shard,
)
from hitfinder.learn.whole_frame.fit import compute_class_losses, compute_logits, fit_network
from hitfinder.learn.whole_frame.simulated import TrainingSample

__all__ = ["WholeFrameTrainer", "build_dataset"]

_FRAMES_PER_SHARD = 64
# A few blanks, with zingers or stray spots, get very high scores. A threshold above those
# would veto confident hits, so odds of 4 to 1 always keep a frame.
_MAX_THRESHOLD = log(4)
_FINE_TUNING_SCHEDULE = Schedule(600, 8, 1e-3, 0.02)


def build_dataset(
    job: TrainingJob,
    architecture: str,
    repair_pixels: bool,
    labelled_frames: LabelledFrames | None,
    report: StageCallback,
) -> ImageDataset:
    """Return the simulated frames of `job` and any `labelled_frames`, as preprocessed images.

    The preprocessing is that of `architecture`: as published, unless `repair_pixels`. Shards are
    written to the job's work directory, or reused from there. `report` receives the progress.
    """
    write = partial(
        write_simulated_shard, job.work_directory, architecture, repair_pixels, job.seed
    )
    shard_paths = list(
        simulate_shards(write, job.experiments, EXPERIMENTS_PER_SHARD, job.workers, report)
    )
    if labelled_frames is None:
        return ImageDataset(shard_paths)

    def build_sample(image: Image, context: Context, label: str, run_id: int) -> TrainingSample:
        context_features, (scan,), _ = labelled_frames.scanner.scan_images([image], context)
        return TrainingSample(
            decode_frame(image, scan.noise.scale, context_features.layout), label, run_id
        )

    prefix = f"{architecture}-v{CACHE_VERSION}-repair{repair_pixels:d}"
    for start in range(0, len(labelled_frames), _FRAMES_PER_SHARD):
        shard_paths.append(
            job.work_directory / f"{prefix}-{labelled_frames.cache_key}-{start:07}.npy"
        )
        if not shard_paths[-1].exists():
            frames = labelled_frames.iter_frames(
                report, slice(start, start + _FRAMES_PER_SHARD), raw=not repair_pixels
            )
            write_shard(
                shard_paths[-1],
                (build_sample(*frame) for frame in frames),
                architecture,
                repair_pixels,
            )
    return ImageDataset(shard_paths)


class WholeFrameTrainer:
    """The `Trainer` of a whole-frame network."""

    def __init__(
        self,
        job: TrainingJob,
        architecture: str,
        labelled_frames: LabelledFrames | None,
        report: StageCallback,
    ) -> None:
        self._job, self._architecture, self._report = job, architecture, report
        self._repair_pixels = not job.published
        if not job.fresh:
            self._repair_pixels = bool(load_network(job.model)[0].preprocessing["mends"])
        self._dataset = dataset = build_dataset(
            job, architecture, self._repair_pixels, labelled_frames, report
        )
        self.labels, self.run_ids = dataset.labels, dataset.run_ids
        self.is_simulated, self.is_ambiguous = dataset.is_simulated, dataset.is_grainy
        self._network_class = get_network_class(architecture)
        default_schedule = (
            Schedule(**self._network_class.schedule) if job.fresh else _FINE_TUNING_SCHEDULE
        )
        if job.published:
            default_schedule = Schedule(
                **self._network_class.get_published_schedule(int((dataset.run_ids >= 0).sum()))
            )
        self.schedule = job.override_schedule(default_schedule)

    def fit_frames(self, indices: np.ndarray, schedule: Schedule, checkpoint: Path) -> None:
        job = self._job
        self._network = self._network_class() if job.fresh else load_network(job.model)[1]
        device, report = torch.device(job.device), partial(self._report, "training")
        fit_network(
            self._network, self._dataset, indices, schedule, job.seed, device, checkpoint, report
        )

    def predict_frames(self, indices: np.ndarray) -> Predictions:
        network = self._network
        logits = compute_logits(network, self._dataset, indices)
        losses = compute_class_losses(network, logits, self.labels[indices]).numpy()
        classes = np.array(network.classes)[logits.argmax(1).numpy()]
        return Predictions(network.compute_score(logits).numpy(), losses, classes)

    def save_weights(self, path: Path, blank_scores: np.ndarray, command: str) -> ModelMetadata:
        """Write the weights to `path`, with capped thresholds from `blank_scores`."""
        network = self._network
        thresholds = tuple(min(score, _MAX_THRESHOLD) for score in compute_thresholds(blank_scores))
        description = (
            self._architecture,
            network.classes,
            describe_preprocessing(self._repair_pixels),
        )
        metadata = ModelMetadata(*description, BLANK_SHARES, thresholds, command)
        state = network.state_dict().items()
        write_weights(
            path, metadata, {key: value.cpu().contiguous().numpy() for key, value in state}
        )
        return metadata
