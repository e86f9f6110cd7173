"""Inference of the default model on the candidates of a batch of frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hitfinder.classify.features import ContextFeatures, compute_patch_features
from hitfinder.classify.network import ARCHITECTURE, Network, PatchNet, compute_keep_score
from hitfinder.classify.pixels.parameters import PANEL, PREPROCESSING
from hitfinder.classify.scan import Scan
from hitfinder.classify.weights_file import read_weights
from hitfinder.errors import InputError

__all__ = ["PatchModel", "PatchRunner", "Prediction", "run_in_chunks"]

PatchRunner = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_CHUNK_SIZE, _SIZE_STEP = 256, 16


@dataclass(frozen=True, slots=True, eq=False)
class Prediction:
    """The model's output for one frame."""

    score: float
    probabilities: tuple[float, float, float]  # miss, maybe, hit
    spot_logits: np.ndarray  # for each candidate, the log odds that it is a Bragg spot

    @property
    def is_spot(self) -> np.ndarray:
        return self.spot_logits > 0


def run_in_chunks(
    run: PatchRunner, patches: torch.Tensor, features: torch.Tensor, chunk_size: int, size_step: int
) -> torch.Tensor:
    """Return `run(patches, features)`, computed in chunks of at most `chunk_size` rows.

    Each chunk is padded to a multiple of `size_step`, because every new batch size costs torch a
    compilation.
    """
    results = []
    for start in range(0, max(len(patches), 1), chunk_size):
        part = [tensor[start : start + chunk_size] for tensor in (patches, features)]
        count = len(part[0])
        if padding := -count % size_step if count else size_step:
            part = [torch.cat([t, t.new_zeros(padding, *t.shape[1:])]) for t in part]
        results.append(run(*part)[:count])
    return torch.cat(results)


class PatchModel:
    """The shipped model or weights file `name`, loaded for inference on the CPU."""

    def __init__(self, name: str) -> None:
        torch.set_num_threads(1)  # workers are the parallelism
        self.metadata, tensors = read_weights(name)
        self.network = Network()
        expected_shapes = {
            key: tuple(value.shape) for key, value in self.network.state_dict().items()
        }
        actual_shapes = {key: tensor.shape for key, tensor in tensors.items()}
        model_type = self.metadata.architecture, self.metadata.preprocessing
        if model_type != (ARCHITECTURE, PREPROCESSING) or actual_shapes != expected_shapes:
            raise InputError(f"{name} holds an unsupported network; upgrade hitfinder")
        self.network.load_state_dict({key: torch.tensor(value) for key, value in tensors.items()})
        self.network.eval().requires_grad_(False)
        self.network.patches.fold_batch_norm()

    def run_patch_network(self, patches: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """Return the patch network's logits and embedding for each of `patches` and `features`."""
        return run_in_chunks(self.network.patches, patches, features, _CHUNK_SIZE, _SIZE_STEP)

    @torch.inference_mode()
    def predict_frames(
        self,
        scans: Sequence[Scan],
        patches: Sequence[object],
        scene: ContextFeatures,
        run_patch_network: PatchRunner | None = None,
    ) -> list[Prediction]:
        """Return the model's output for each of `scans`, which share `scene`.

        `patches` are arrays or tensors whose concatenation has a row for each candidate.
        `run_patch_network` replaces the CPU's patch network, for patches on a GPU.
        """
        counts = np.array([len(scan.measures) for scan in scans])
        measures = np.concatenate([scan.measures for scan in scans])
        panels = np.concatenate([scan.candidates[:, PANEL] for scan in scans])
        features = torch.from_numpy(compute_patch_features(measures))
        run_patch_network = run_patch_network or self.run_patch_network
        patch_outputs = run_patch_network(
            torch.cat([torch.as_tensor(part) for part in patches]), features
        )
        weights = PatchNet.compute_scatter_probabilities(patch_outputs).numpy()
        neighbour_features = torch.from_numpy(
            scene.compute_spot_features(measures, panels, weights, counts)
        )
        frame_features = torch.from_numpy(scene.frame_features).expand(len(scans), -1)
        frame_indices = torch.from_numpy(np.repeat(np.arange(len(scans)), counts))
        logits, spots = self.network(
            patch_outputs,
            torch.cat([features, neighbour_features], 1),
            frame_features,
            frame_indices,
        )
        spot_logits = np.split(spots[:, 0].numpy(), np.cumsum(counts)[:-1])
        rows = zip(
            compute_keep_score(logits).tolist(),
            logits.softmax(1).tolist(),
            spot_logits,
            strict=True,
        )
        return [
            Prediction(score, (blank + faint, maybe, hit), frame_spot_logits)
            for score, (blank, faint, maybe, hit), frame_spot_logits in rows
        ]
