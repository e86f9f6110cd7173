"""Fitting the patch network, and then the frame head and the counter on its outputs."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hitfinder.classify.features import compute_spot_features
from hitfinder.classify.model import run_in_chunks
from hitfinder.classify.network import FrameHead, PatchNet, SpotCounter
from hitfinder.config.model import ModelSettings
from hitfinder.learn.simulate.simulator import HIT_SPOTS
from hitfinder.learn.training.examples import FAINT, VISIBLE, Examples
from hitfinder.learn.training_loop import (
    Schedule,
    StepCallback,
    autocast_bfloat16,
    run_training_loop,
)

__all__ = [
    "FRAME_LABELS",
    "UNLABELLED",
    "HeadInputs",
    "compute_candidate_weights",
    "compute_frame_losses",
    "fit_counter",
    "fit_head",
    "fit_patches",
]

UNLABELLED = -1  # the class of a real frame's candidates
# The label of each frame class. The first four are network outputs; the others allow two outputs.
FRAME_LABELS = ("no-crystal", "faint", "maybe", "hit", "miss", "diffraction")
_ALLOWED_CLASSES = torch.cat([torch.eye(4), torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1]])]).bool()
_MAX_HIT_COST = 5  # relative to a weak hit; the cost grows with the number of spots
_STRONG_HIT_SPOTS = 30  # visible spots
_MAX_FRAME_WEIGHT = 30  # the limit on the sum of a frame's candidate weights


def compute_candidate_weights(examples: Examples) -> np.ndarray:
    """Return a weight for each candidate of `examples`: less in crowded frames, 0 if unlabelled."""
    counts = examples.counts
    weights = np.repeat(np.minimum(_MAX_FRAME_WEIGHT / np.maximum(counts, 1), 1), counts)
    return weights * (examples.patch_classes != UNLABELLED)


def fit_patches(
    network: PatchNet,
    examples: Examples,
    weights: np.ndarray,
    schedule: Schedule,
    seed: int,
    checkpoint: Path | None,
    report: StepCallback,
) -> None:
    """Train the patch `network` in place, sampling candidates in proportion to `weights`."""
    cumulative_weights = np.cumsum(weights)
    if not cumulative_weights.any():
        return

    def compute_loss(step: int) -> Tensor:
        rng = np.random.default_rng([seed, 0, step])
        indices = np.searchsorted(
            cumulative_weights, rng.uniform(0, cumulative_weights[-1], schedule.batch_size), "right"
        )
        patches = torch.from_numpy(examples.patches[indices]).float()
        patches = patches.flip([axis for axis in (1, 2) if rng.random() < 0.5])
        if rng.random() < 0.5:
            patches = patches.transpose(1, 2).contiguous()
        with autocast_bfloat16(patches.device):
            logits = network(patches, torch.from_numpy(examples.features[indices]))[
                :, : VISIBLE + 1
            ]
        targets = torch.from_numpy(examples.patch_classes[indices]).long()
        return functional.cross_entropy(logits.float(), targets)

    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    run_training_loop(network, compute_loss, schedule, checkpoint, report)


class HeadInputs:
    """The frame head's inputs for all `examples`, computed once with the fixed patch `network`."""

    @torch.no_grad()
    def __init__(self, network: PatchNet, examples: Examples) -> None:
        patch_features = torch.from_numpy(examples.features)
        patches = torch.from_numpy(examples.patches)
        self.descriptors = run_in_chunks(
            lambda x, f: network(x.float(), f), patches, patch_features, 512, 512
        )
        weights = PatchNet.compute_scatter_probabilities(self.descriptors).numpy()
        self.counts, self.starts = examples.counts, np.cumsum(examples.counts) - examples.counts
        ring_width, neighbour_features = ModelSettings().ring_width_px, []
        for start, count, rings in zip(self.starts, self.counts, examples.rings, strict=True):
            rows = slice(start, start + count)
            candidates = examples.measures[rows], examples.positions[rows], weights[rows]
            neighbour_features.append(
                compute_spot_features(*candidates, np.array([count]), rings, ring_width)
            )
        self.features = torch.cat(
            [patch_features, torch.from_numpy(np.concatenate(neighbour_features))], 1
        )
        self.frame_features = torch.from_numpy(examples.frame_features)

    def run_head(self, head: nn.Module, indices: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Return the frame logits and candidate logits of `head` for the frames at `indices`.

        The third result holds those candidates' row indices in the examples.
        """
        counts = self.counts[indices]
        batch_indices = np.repeat(np.arange(len(indices)), counts)
        row_offsets = self.starts[indices] - (np.cumsum(counts) - counts)
        rows = torch.from_numpy(row_offsets[batch_indices] + np.arange(len(batch_indices)))
        inputs = self.descriptors[rows], self.features[rows], self.frame_features[indices]
        logits, spot_logits = head(*inputs, torch.from_numpy(batch_indices))
        return logits, spot_logits, rows


def compute_frame_losses(logits: Tensor, classes: np.ndarray) -> Tensor:
    """Return each frame's negative log probability of the outputs that its class allows.

    `classes` are indices into FRAME_LABELS.
    """
    return -logits.log_softmax(1).masked_fill(~_ALLOWED_CLASSES[classes], -1e9).logsumexp(1)


def fit_head(
    head: FrameHead,
    inputs: HeadInputs,
    examples: Examples,
    probabilities: np.ndarray | None,
    schedule: Schedule,
    seed: int,
    checkpoint: Path | None,
    report: StepCallback,
) -> None:
    """Train `head` in place on the frame labels and the candidate labels of `examples`.

    `probabilities` are the frames' sampling probabilities; None is uniform.
    """
    classes = torch.from_numpy(examples.patch_classes)
    is_spot = torch.stack([classes >= FAINT, classes == VISIBLE], 1).float()
    weights = torch.from_numpy(compute_candidate_weights(examples)).float()[:, None]
    costs = torch.from_numpy(np.clip(examples.visible / HIT_SPOTS, 1, _MAX_HIT_COST)).float()

    def compute_loss(step: int) -> Tensor:
        rng = np.random.default_rng([seed, 1, step])
        indices = rng.choice(len(examples.counts), schedule.batch_size, p=probabilities)
        logits, spot_logits, rows = inputs.run_head(head, indices)
        candidate_loss = functional.binary_cross_entropy_with_logits(
            spot_logits, is_spot[rows], weights[rows], reduction="sum"
        )
        # Candidate labels carry far more information than the single frame label.
        frame_loss = compute_frame_losses(logits, examples.frame_classes[indices]) @ costs[indices]
        return (frame_loss + 0.25 * candidate_loss) / schedule.batch_size

    run_training_loop(head, compute_loss, schedule, checkpoint, report)


def fit_counter(
    counter: SpotCounter,
    inputs: HeadInputs,
    examples: Examples,
    schedule: Schedule,
    seed: int,
    checkpoint: Path | None,
    report: StepCallback,
) -> None:
    """Train `counter` in place to detect visible spots, and to separate strong hits from blanks."""
    is_visible = torch.from_numpy(examples.patch_classes == VISIBLE).float()
    weights = torch.from_numpy(compute_candidate_weights(examples)).float()
    is_strong = torch.from_numpy(examples.visible >= _STRONG_HIT_SPOTS).float()
    is_unambiguous = is_strong + _ALLOWED_CLASSES[examples.frame_classes, 0].float()
    cross_entropy = partial(functional.binary_cross_entropy_with_logits, reduction="sum")

    def compute_loss(step: int) -> Tensor:
        indices = np.random.default_rng([seed, 2, step]).choice(len(is_strong), schedule.batch_size)
        strong_logits, spot_logits, rows = inputs.run_head(counter, indices)
        candidate_loss = cross_entropy(spot_logits[:, 0], is_visible[rows], weights[rows])
        return (
            cross_entropy(strong_logits[:, 0], is_strong[indices], is_unambiguous[indices])
            + 0.25 * candidate_loss
        ) / schedule.batch_size

    run_training_loop(counter, compute_loss, schedule, checkpoint, report)
