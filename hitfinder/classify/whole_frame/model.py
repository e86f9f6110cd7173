"""Running a whole-frame network on a batch of frames."""

from collections.abc import Sequence
from math import nan

import numpy as np
import torch

from hitfinder.classify.pixels.cpu import decode_for_kernels
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.scan import Scan
from hitfinder.classify.weights_file import ModelMetadata, read_weights
from hitfinder.classify.whole_frame import ARCHITECTURES, get_network_class
from hitfinder.classify.whole_frame.network import WholeFrameNet
from hitfinder.classify.whole_frame.preprocessing import DecodedFrame, describe_preprocessing
from hitfinder.errors import InputError
from hitfinder.frame import Image

__all__ = ["WholeFrameModel", "decode_frame", "load_network"]

ScoreAndProbabilities = tuple[float, tuple[float, float, float]]  # the score; miss, maybe and hit


def decode_frame(image: Image, scale: Sequence[float], layout: TileLayout) -> DecodedFrame:
    """Return `image` decoded, with the mask of `layout` and `scale` (low, high, gain, offset)."""
    return DecodedFrame(decode_for_kernels(image, layout), layout.valid_mask, *scale)


def load_network(name: str) -> tuple[ModelMetadata, WholeFrameNet]:
    """Return the metadata and the network of the shipped model or weights file `name`.

    Raises InputError unless it holds a supported whole-frame network.
    """
    card, tensors = read_weights(name)
    if card.architecture not in ARCHITECTURES:
        raise InputError(f"{name} is not one of the networks {' and '.join(ARCHITECTURES)}")
    network = get_network_class(card.architecture)()
    expected_shapes = {key: tuple(value.shape) for key, value in network.state_dict().items()}
    is_supported = card.preprocessing in (
        describe_preprocessing(True),
        describe_preprocessing(False),
    )
    if not is_supported or expected_shapes != {
        key: tensor.shape for key, tensor in tensors.items()
    }:
        raise InputError(f"{name} holds an unsupported network; upgrade hitfinder")
    network.load_state_dict({key: torch.tensor(value) for key, value in tensors.items()})
    return card, network


class WholeFrameModel:
    """The whole-frame network `name`, loaded for inference on the torch `device`."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        self.name = name
        self.metadata, network = load_network(name)
        self.network = network.fold_batch_norm()
        self.view = network.preprocessor
        self.device = torch.device(device)
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def preprocess_frame(self, image: Image, scan: Scan, layout: TileLayout) -> np.ndarray:
        """Return the network's input for `image`, using the noise model in its `scan`."""
        frame = decode_frame(image, scan.noise.scale, layout)
        return self.view.preprocess_frame(frame, bool(self.metadata.preprocessing["mends"]))

    @torch.inference_mode()
    def predict_frames(
        self, images: Sequence[Image], scans: Sequence[Scan], layout: TileLayout
    ) -> list[ScoreAndProbabilities]:
        """Return (score, verdict probabilities) for each of `images`; NaN for a corrupt one."""
        results: list[ScoreAndProbabilities] = [(nan, (nan, nan, nan))] * len(images)
        intact_indices = [index for index, scan in enumerate(scans) if not scan.decode_error]
        # The activations of one image fit a CPU's cache. A GPU needs a batch to be saturated.
        batch_size = 1 if self.device.type == "cpu" else 32
        for start in range(0, len(intact_indices), batch_size):
            batch = intact_indices[start : start + batch_size]
            inputs = np.stack(
                [self.preprocess_frame(images[index], scans[index], layout) for index in batch]
            )
            logits = self.network(torch.from_numpy(inputs).to(self.device))
            scores = self.network.compute_score(logits).tolist()
            probabilities = self.network.pool_by_verdict(logits).softmax(1).tolist()
            for index, score, (miss, maybe, hit) in zip(batch, scores, probabilities, strict=True):
                results[index] = score, (miss, maybe, hit)
        return results
