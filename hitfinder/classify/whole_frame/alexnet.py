"""The network of Ke et al. 2018, layer for layer."""

from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from torch import nn

from hitfinder.classify.whole_frame.contrast import normalise_contrast
from hitfinder.classify.whole_frame.network import Convolution, WholeFrameNet
from hitfinder.classify.whole_frame.preprocessing import DecodedFrame, Preprocessor
from hitfinder.classify.whole_frame.resample import resize_bilinear

__all__ = ["Network"]

_SIDE, _CROP = 960, 720


def _preprocess_frame(frame: DecodedFrame) -> np.ndarray:
    """Return `frame` resized, cropped and contrast-normalised, ignoring invalid pixels."""
    resized = resize_bilinear(frame.pixels, frame.valid_mask, frame.low, frame.high, _SIDE, _CROP)
    return normalise_contrast(resized, True, frame.gain / max(frame.pixels.size / _SIDE**2, 1))


class Network(WholeFrameNet):
    classes = ("miss", "maybe", "hit")
    verdicts = (0, 1, 2)
    preprocessor = Preprocessor(
        _SIDE, _CROP, _preprocess_frame, lambda resized: normalise_contrast(resized, False)
    )
    schedule: ClassVar = {
        "step_count": 3000,
        "batch_size": 8,
        "learning_rate": 0.02,
        "weight_decay": 0.02,
    }

    def __init__(self) -> None:
        super().__init__()
        # Pooling commutes with ReLU, so it runs first and ReLU sees a quarter of the values.
        self.stages = nn.ModuleList(
            nn.Sequential(
                Convolution(inputs, outputs, 7 if inputs == 1 else 3, 2, bias=True),
                nn.MaxPool2d(3 if inputs == 1 else 2, 2, ceil_mode=True),
                nn.ReLU(inplace=True),
            )
            for inputs, outputs in pairwise((1, 4, 8, 16, 32))
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(32 * 3 * 3, len(self.classes)))

    @classmethod
    def get_published_schedule(cls, frame_count: int) -> dict[str, Any]:
        return {
            "step_count": 120 * 100,
            "batch_size": 64,
            "learning_rate": 0.1,
            "weight_decay": 5e-4,
            "rate_policy": "exponential",
        }
