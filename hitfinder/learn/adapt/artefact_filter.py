"""Separating a beamline's artefacts from its Bragg spots, and so its blanks from its weak hits.

A copy of the patch network is trained to distinguish the spots detected in real frames from
injected spots. Real Bragg spots resemble the injected ones, which are sampled more often, so they
cannot be distinguished. A candidate that is distinguished with confidence is an artefact.
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from hitfinder.classify.model import run_in_chunks
from hitfinder.classify.network import Network
from hitfinder.learn.adapt.dataset import AdaptationDataset
from hitfinder.learn.trainer import StageCallback
from hitfinder.learn.training.default_model import compute_frame_logits
from hitfinder.learn.training.examples import FAULT, VISIBLE, Examples
from hitfinder.learn.training.fit import (
    FRAME_LABELS,
    UNLABELLED,
    compute_candidate_weights,
    fit_patches,
)
from hitfinder.learn.training_loop import Schedule

__all__ = ["ArtefactFilter", "FilteredDataset", "count_per_frame"]

# For simulated candidates, injected spots, the spots of clear hits, and all other detected spots
_SAMPLING_WEIGHTS = (2.0, 3.0, 0.4, 1.0)
_MIN_ARTEFACT_PROBABILITY = 0.8  # a real spot's stays below 0.5
_MIN_CLEAR_HIT_SPOTS = 40  # a clear hit also needs three times the median count
_MAX_BLANK_SPOTS = 2  # with more, a frame may be a weak hit and is left out


@dataclass(frozen=True, slots=True, eq=False)
class FilteredDataset:
    """Frames sorted by `ArtefactFilter`. In `blanks` and `injected`, artefacts have class FAULT."""

    blanks: Examples
    injected: Examples  # those blanks with spots added
    clear_hits: Examples


def count_per_frame(examples: Examples, candidate_mask: np.ndarray) -> np.ndarray:
    """Return the number of True entries of `candidate_mask` in each frame of `examples`."""
    frame_indices = np.repeat(np.arange(len(examples.counts)), examples.counts)
    return np.bincount(frame_indices[candidate_mask], minlength=len(examples.counts))


class ArtefactFilter:
    """An artefact detector: a copy of the patch network of `network`, trained on `dataset`."""

    def __init__(
        self,
        network: Network,
        dataset: AdaptationDataset,
        steps: int,
        seed: int,
        report: StageCallback,
    ) -> None:
        self._network, self._patches = network, deepcopy(network.patches)
        real, is_spot = dataset.real, self._detect_spots(dataset.real)
        spot_counts = count_per_frame(real, is_spot)
        self._min_clear_hit_spots = max(_MIN_CLEAR_HIT_SPOTS, 3 * np.median(spot_counts))
        # Spots of clear hits count as true spots, in case no injected spot has their shape.
        in_clear_hit = np.repeat(spot_counts >= self._min_clear_hit_spots, real.counts)
        real = replace(real, patch_classes=np.where(in_clear_hit, VISIBLE, FAULT))
        simulated, injected = map(compute_candidate_weights, (dataset.simulated, dataset.injected))
        # A crystal's many spots weigh no more than a few artefacts in another frame.
        real_weights = is_spot * np.repeat(1 / np.maximum(spot_counts, 10), real.counts)
        groups = simulated, injected, real_weights * in_clear_hit, real_weights * ~in_clear_hit
        *labelled_weights, clear_hit_weights, suspect_weights = (
            group_weight * group / max(group.sum(), 1e-9)
            for group_weight, group in zip(_SAMPLING_WEIGHTS, groups, strict=True)
        )
        # With few suspected artefacts, sampling them at full weight would overfit.
        suspect_weights *= min(np.count_nonzero(suspect_weights) / 500, 1)
        weights = np.concatenate([*labelled_weights, clear_hit_weights + suspect_weights])
        examples = Examples.concatenate_parts([dataset.simulated, dataset.injected, real])
        schedule, report_stage = (
            Schedule(steps, 256, 2e-3, 0.03),
            partial(report, "finding artefacts"),
        )
        fit_patches(self._patches, examples, weights, schedule, seed, None, report_stage)

    def filter_dataset(self, dataset: AdaptationDataset) -> FilteredDataset:
        """Return the presumed blanks of `dataset`, their injected copies, and its clear hits."""
        real, spot_counts = self._label_artefacts(dataset.real)
        is_clear_hit = count_per_frame(real, self._detect_spots(real)) >= self._min_clear_hit_spots
        is_blank = (spot_counts <= _MAX_BLANK_SPOTS) & ~is_clear_hit
        classes = np.where(
            spot_counts, FRAME_LABELS.index("miss"), FRAME_LABELS.index("no-crystal")
        )
        blanks = replace(real, frame_classes=classes).select_frames(is_blank)
        injected, _ = self._label_artefacts(dataset.injected)
        on_blanks = np.isin(injected.experiment, blanks.experiment)
        return FilteredDataset(
            blanks, injected.select_frames(on_blanks), real.select_frames(is_clear_hit)
        )

    def _detect_spots(self, examples: Examples) -> np.ndarray:
        """Return True for each candidate of `examples` that the original network calls a spot."""
        return compute_frame_logits(self._network, examples)[1].numpy() > 0

    @torch.no_grad()
    def _label_artefacts(self, examples: Examples) -> tuple[Examples, np.ndarray]:
        """Return `examples` with artefacts labelled FAULT, and the other spots per frame."""
        inputs = torch.from_numpy(examples.patches), torch.from_numpy(examples.features)
        logits = run_in_chunks(lambda x, f: self._patches(x.float(), f), *inputs, 512, 512)
        is_artefact = (
            logits[:, : VISIBLE + 1].softmax(1)[:, FAULT].numpy() > _MIN_ARTEFACT_PROBABILITY
        )
        is_artefact &= examples.patch_classes == UNLABELLED
        classes = np.where(is_artefact, FAULT, examples.patch_classes)
        spot_counts = count_per_frame(examples, self._detect_spots(examples) & ~is_artefact)
        return replace(examples, patch_classes=classes), spot_counts
