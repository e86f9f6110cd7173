"""Fitting a whole-frame network to an image dataset."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hitfinder.classify.whole_frame.network import WholeFrameNet
from hitfinder.learn.classes import GRADES, get_allowed_grades, get_verdict_indices
from hitfinder.learn.splits import compute_balanced_probabilities
from hitfinder.learn.training_loop import (
    Schedule,
    StepCallback,
    autocast_bfloat16,
    run_training_loop,
)
from hitfinder.learn.whole_frame.dataset import ImageDataset

__all__ = ["augment_image", "compute_class_losses", "compute_logits", "fit_network"]

_MAX_SHIFT = 24  # pixels
_PROBED_SIDES = range(12, 65)  # feature maps of these sizes get a spot probe
_SPOT_WEIGHT = 0.7


def augment_image(
    image: np.ndarray, spots: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `image` and `spots` after a random symmetry of the square and a small cyclic shift.

    `spots` has rows of (row, column). Those outside the image are dropped.
    """
    side = len(image)
    spots = spots[((spots >= 0) & (spots < side)).all(1)]
    for axis in (0, 1):
        if rng.random() < 0.5:
            image, spots[:, axis] = np.flip(image, axis), side - spots[:, axis]
    if rng.random() < 0.5:
        image, spots = image.T, spots[:, ::-1]
    shift = rng.integers(-_MAX_SHIFT, _MAX_SHIFT + 1, 2)
    return np.roll(image, shift, (0, 1)), (spots + shift) % side


def compute_class_losses(network: WholeFrameNet, logits: Tensor, labels: np.ndarray) -> Tensor:
    """Return each frame's negative log probability of the classes that its label allows."""
    allowed = get_allowed_grades(labels)
    if network.classes != GRADES:  # the classes are the verdicts
        allowed = allowed @ np.eye(3, dtype=bool)[get_verdict_indices(np.array(GRADES))]
    log_probabilities = logits.float().log_softmax(1)
    return -log_probabilities.masked_fill(
        torch.from_numpy(~allowed).to(logits.device), -1e9
    ).logsumexp(1)


class _ProbedNetwork(nn.Module):
    """`network` with auxiliary layers that predict spot positions from its feature maps.

    Spot positions carry far more information than a frame label. The probes are discarded after
    training. `side` is the size of the input images.
    """

    def __init__(self, network: WholeFrameNet, side: int) -> None:
        super().__init__()
        self.network, self.side, self.probes = network, side, nn.ModuleDict()
        for n, output in enumerate(network.eval().compute_feature_maps(torch.zeros(1, side, side))):
            if output.shape[-1] in _PROBED_SIDES:
                self.probes[str(n)] = nn.Conv2d(output.shape[1], 1, 3, padding=1)

    def compute_spot_losses(self, maps: list[Tensor], spots: list[np.ndarray]) -> Tensor:
        """Return each frame's probe loss on `maps`, roughly divided by its number of `spots`."""
        frame_indices = np.repeat(np.arange(len(spots)), list(map(len, spots)))
        losses = []
        for n, probe in self.probes.items():
            logits = probe(maps[int(n)])[:, 0].float()
            side = logits.shape[-1]
            stride = 2 ** np.ceil(np.log2(self.side / side))
            rows, columns = (np.concatenate(spots) // stride).astype(int).T
            targets = torch.zeros_like(logits)
            targets[frame_indices, rows, columns] = 1
            prior_log_odds = np.log(10 / side**2)  # the odds that a cell holds a spot
            cell_losses = functional.binary_cross_entropy_with_logits(
                logits + prior_log_odds, targets, reduction="none"
            )
            losses.append(cell_losses.sum((1, 2)) / (20 + targets.sum((1, 2))))
        return torch.stack(losses).mean(0)


def fit_network(
    network: WholeFrameNet,
    dataset: ImageDataset,
    indices: np.ndarray,
    schedule: Schedule,
    seed: int,
    device: torch.device,
    checkpoint: Path | None,
    report: StepCallback,
) -> None:
    """Train `network` in place on the frames of `dataset` at `indices`.

    Each combination of verdict and origin (simulated or real) is sampled equally often.
    """
    probabilities = compute_balanced_probabilities(
        get_verdict_indices(dataset.labels[indices]), dataset.is_simulated[indices]
    )
    probed_network = _ProbedNetwork(network, len(dataset.read_sample(0)[0]))
    probed_network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compute_loss(step: int) -> Tensor:
        rng = np.random.default_rng([seed, step])
        batch_indices = rng.choice(indices, schedule.batch_size, p=probabilities)
        images, spots = zip(
            *(augment_image(*dataset.read_sample(n), rng) for n in batch_indices), strict=True
        )
        with autocast_bfloat16(device):
            maps = network.compute_feature_maps(
                torch.from_numpy(np.stack(images)).to(device).float()
            )
            losses = compute_class_losses(
                network, network.head(maps[-1]), dataset.labels[batch_indices]
            )
            has_spot_labels = torch.from_numpy(dataset.is_simulated[batch_indices]).to(device)
            return (
                losses
                + _SPOT_WEIGHT
                * has_spot_labels
                * probed_network.compute_spot_losses(maps, list(spots))
            ).mean()

    run_training_loop(probed_network, compute_loss, schedule, checkpoint, report)


@torch.no_grad()
def compute_logits(network: WholeFrameNet, dataset: ImageDataset, indices: np.ndarray) -> Tensor:
    """Return the logits of `network`, on the CPU, for the frames of `dataset` at `indices`."""
    was_training, device = network.training, next(network.parameters()).device
    network.eval()
    images = (torch.from_numpy(dataset.read_sample(n)[0]).to(device).float() for n in indices)
    logits = [network(image[None]).cpu() for image in images]
    network.train(was_training)
    return torch.cat([torch.empty(0, len(network.classes)), *logits])
