"""The network of Souza et al. 2019, layer for layer."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from hitfinder.classify.pixels.parameters import f32
from hitfinder.classify.whole_frame.contrast import compute_local_moments
from hitfinder.classify.whole_frame.network import Convolution, WholeFrameNet
from hitfinder.classify.whole_frame.preprocessing import (
    DecodedFrame,
    Preprocessor,
    pool_root_photons,
)

__all__ = ["Network"]

_SIDE = 512


def _preprocess_frame(frame: DecodedFrame) -> np.ndarray:
    """Return the compressed contrast of `frame`, plus a weak background that locates the beam."""
    roots = pool_root_photons(frame, _SIDE)
    background, _ = compute_local_moments(roots, 3)
    image = np.arcsinh((roots - background) / 2) + np.log(background + f32(1e-3)) / 2
    is_valid = ~np.isnan(image)
    return np.where(is_valid, image - image.sum(where=is_valid) / max(int(is_valid.sum()), 1), 0)


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow = Convolution(inputs, width, 1, 1, bias=False)
        self.middle = Convolution(width, width, 3, stride, bias=False)
        self.widen = Convolution(width, 4 * width, 1, 1, bias=False)
        nn.init.zeros_(self.widen.get_parameter("1.weight"))  # it starts as the identity
        self.shortcut: nn.Module = nn.Identity()
        if inputs != 4 * width:
            self.shortcut = Convolution(inputs, 4 * width, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.widen(self.middle(self.narrow(x).relu_()).relu_())
        return residual.add_(self.shortcut(x)).relu_()


class Network(WholeFrameNet):
    classes = ("blank", "no-crystal", "weak", "good", "strong")
    verdicts = (0, 0, 1, 2, 2)
    preprocessor = Preprocessor(
        _SIDE, _SIDE, _preprocess_frame, lambda resized: resized - resized.mean()
    )
    schedule: ClassVar = {
        "step_count": 2400,
        "batch_size": 8,
        "learning_rate": 0.005,
        "weight_decay": 0.05,
    }

    def __init__(self) -> None:
        super().__init__()
        stem = Convolution(1, 8, 7, 2, bias=False), nn.MaxPool2d(3, 2, 1), nn.ReLU(inplace=True)
        self.stages, inputs = nn.ModuleList([nn.Sequential(*stem)]), 8
        for width, block_count, stride in ((8, 3, 1), (16, 4, 2), (32, 6, 2), (64, 3, 2)):
            first = _Bottleneck(inputs, width, stride)
            inputs = 4 * width
            remaining_blocks = (_Bottleneck(inputs, width, 1) for _ in range(block_count - 1))
            self.stages.append(nn.Sequential(first, *remaining_blocks))
        linear = nn.Linear(inputs * 5 * 5, len(self.classes))
        self.head = nn.Sequential(nn.AvgPool2d(7, 2), nn.Flatten(), linear)

    @classmethod
    def get_published_schedule(cls, frame_count: int) -> dict[str, Any]:
        optimiser = {
            "learning_rate": 0.0048,
            "weight_decay": 2.1e-5,
            "momentum": 0.88,
            "rate_policy": "tenths",
        }
        return {"step_count": 50 * max(frame_count // 8, 1), "batch_size": 8} | optimiser
