"""The base class and shared layers of the whole-frame networks."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from hitfinder.classify.whole_frame.preprocessing import Preprocessor

__all__ = ["Convolution", "WholeFrameNet"]


class Convolution(nn.Sequential):
    """A `size` x `size` convolution from `inputs` to `outputs` channels, then batch norm."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, bias: bool) -> None:
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)
        nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        super().__init__(layer, nn.BatchNorm2d(outputs))


class WholeFrameNet(nn.Module):
    """A network that maps images of shape [n, y, x] to class logits."""

    classes: ClassVar[tuple[str, ...]]
    verdicts: ClassVar[tuple[int, ...]]  # of each class: 0 miss, 1 maybe, 2 hit
    preprocessor: ClassVar[Preprocessor]
    schedule: ClassVar[dict[str, Any]]  # the fields of a `Schedule`, to train from random weights
    stages: nn.ModuleList
    head: nn.Module

    @classmethod
    def get_published_schedule(cls, frame_count: int) -> dict[str, Any]:
        """Return the paper's training schedule for a training set of `frame_count` frames."""
        return cls.schedule

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return the feature map that each stage outputs for `images`."""
        x, maps = images[..., None].permute(0, 3, 1, 2), []
        for stage in self.stages:
            maps.append(x := stage(x))
        return maps

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.compute_feature_maps(images)[-1])

    def pool_by_verdict(self, logits: Tensor) -> Tensor:
        """Return the class `logits` pooled into logits of miss, maybe and hit."""
        class_groups = (
            [index for index, class_verdict in enumerate(self.verdicts) if class_verdict == verdict]
            for verdict in range(3)
        )
        return torch.stack([logits[:, group].float().logsumexp(1) for group in class_groups], 1)

    def compute_score(self, logits: Tensor) -> Tensor:
        """Return the log odds of a maybe or a hit against a miss, from the class `logits`."""
        miss, maybe, hit = self.pool_by_verdict(logits).unbind(1)
        return torch.logaddexp(maybe, hit) - miss

    def fold_batch_norm(self) -> Self:
        """Merge batch norm into the convolutions in place, for inference, and return `self`."""
        for module in list(self.eval().modules()):
            if isinstance(module, Convolution):
                module[0] = fuse_conv_bn_eval(module[0], module.pop(1))  # type: ignore[arg-type,type-var]
        return self.requires_grad_(False)
