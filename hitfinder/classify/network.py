"""The default model: a small ResNet that embeds patches, and a head that scores the frame."""

from math import log, log1p
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from torch.nn.utils import fuse_conv_bn_eval

from hitfinder.classify.features import FRAME_FEATURE_COUNT, PATCH_FEATURE_COUNT, SPOT_FEATURE_COUNT

__all__ = [
    "ARCHITECTURE",
    "FRAME_CLASSES",
    "PATCH_CLASSES",
    "FrameHead",
    "Network",
    "PatchNet",
    "SpotCounter",
    "compute_keep_score",
]

ARCHITECTURE = "patch-resnet-1"

# A "faint" spot or crystal is real, but is below the visibility limit or has under four spots.
PATCH_CLASSES = ("noise", "fault", "structure", "faint", "visible")
FRAME_CLASSES = ("blank", "faint", "maybe", "hit")

_STEM_CHANNELS, _BODY_CHANNELS, _EMBEDDING_SIZE = 16, 24, 24
_HIDDEN_SIZE, _POOL_COUNT = 48, 12
_INPUT_SIZE = (
    len(PATCH_CLASSES)
    + _EMBEDDING_SIZE
    + PATCH_FEATURE_COUNT
    + SPOT_FEATURE_COUNT
    + FRAME_FEATURE_COUNT
)
_EVEN_ODDS_COUNT, _COUNT_SLOPE = 14, 6.0  # the slope is in log odds per e-fold of the count
_HIT_FRACTION = 0.05  # of the candidates that are scattered X-rays


def _make_convolution(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    """Return a 3 x 3 convolution from `inputs` to `outputs` channels, with batch norm."""
    padding = 1 if stride == 1 else 0
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def _make_perceptron(inputs: int, outputs: int) -> nn.Sequential:
    """Return a perceptron with one hidden layer, from `inputs` to `outputs` features."""
    first, second = nn.Linear(inputs, _HIDDEN_SIZE), nn.Linear(_HIDDEN_SIZE, outputs)
    return nn.Sequential(first, nn.ReLU(inplace=True), second)


class PatchNet(nn.Module):
    """The ResNet that classifies and embeds the patch around each candidate."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [
                _make_convolution(2, _STEM_CHANNELS, 2),  # 15 x 15 to 7 x 7
                _make_convolution(_STEM_CHANNELS, _BODY_CHANNELS, 2),  # to 3 x 3
                _make_convolution(_BODY_CHANNELS, _BODY_CHANNELS, 1),
                _make_convolution(_BODY_CHANNELS, _BODY_CHANNELS, 1),
            ]
        )
        self.embed = _make_perceptron(9 * _BODY_CHANNELS + PATCH_FEATURE_COUNT, _EMBEDDING_SIZE)
        self.classes = nn.Linear(_EMBEDDING_SIZE, len(PATCH_CLASSES))

    def forward(self, patches: Tensor, features: Tensor) -> Tensor:
        """Return each patch's class logits followed by its embedding.

        `patches` has shape [n, y, x, channel], and `features` has a row for each patch.
        """
        # A logarithm keeps the shape of a spot of a million sigmas, and of one of five.
        x = (patches.abs() * 0.5).log1p_().copysign_(patches).to(features.dtype)
        stem, downsample, first, second = self.layers
        x = downsample(stem(x.permute(0, 3, 1, 2)).relu_()).relu_()
        x = (x + second(first(x).relu_())).relu_()
        embedding = self.embed(torch.cat([x.permute(0, 2, 3, 1).flatten(1), features], 1))
        return torch.cat([self.classes(embedding.relu()), embedding], 1)

    def fold_batch_norm(self) -> None:
        """Merge batch norm into the convolutions in place, for inference."""
        for index, layer in enumerate(self.eval().layers):
            self.layers[index] = fuse_conv_bn_eval(*cast(Any, layer))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @staticmethod
    def compute_scatter_probabilities(patch_outputs: Tensor) -> Tensor:
        """Return, from `patch_outputs`, each patch's probability of being scattered X-rays."""
        return patch_outputs[:, : len(PATCH_CLASSES)].float().softmax(1)[:, 2:].sum(1)


def _pool_log_counts(logits: Tensor, frame_indices: Tensor, frame_count: int) -> Tensor:
    """Return log(1 + sum of sigmoid(`logits`)) per frame, grouping rows by `frame_indices`."""
    return (
        logits.new_zeros(frame_count, logits.shape[1])
        .index_add_(0, frame_indices, logits.sigmoid())
        .log1p()
    )


def _concatenate_inputs(
    patch_outputs: Tensor, features: Tensor, frame_features: Tensor, frame_indices: Tensor
) -> Tensor:
    """Return one row per candidate: its patch output, its `features` and its frame's."""
    class_logits = patch_outputs[:, : len(PATCH_CLASSES)]
    embedding = patch_outputs[:, len(PATCH_CLASSES) :]
    return torch.cat(
        [class_logits.softmax(1), embedding / 4, features, frame_features[frame_indices]], 1
    )


class SpotCounter(nn.Module):
    """Counts visible spots, classifying each from its own patch and neighbour features alone."""

    def __init__(self) -> None:
        super().__init__()
        self.visible = _make_perceptron(_INPUT_SIZE, 1)

    def forward(
        self, patch_outputs: Tensor, features: Tensor, frame_features: Tensor, frame_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the log odds that each frame has many spots, and each candidate is visible."""
        visible = self.visible(
            _concatenate_inputs(patch_outputs, features, frame_features, frame_indices)
        )
        return _COUNT_SLOPE * (
            _pool_log_counts(visible, frame_indices, len(frame_features)) - log1p(_EVEN_ODDS_COUNT)
        ), visible


class FrameHead(nn.Module):
    """Scores each candidate alone, then again given the whole frame, and pools the scores."""

    def __init__(self) -> None:
        super().__init__()
        self.alone = _make_perceptron(_INPUT_SIZE, _HIDDEN_SIZE)
        self.crowd = _make_perceptron(_POOL_COUNT + FRAME_FEATURE_COUNT, _HIDDEN_SIZE)
        self.together = _make_perceptron(_HIDDEN_SIZE, _POOL_COUNT)
        self.verdict = _make_perceptron(2 * _POOL_COUNT + FRAME_FEATURE_COUNT, len(FRAME_CLASSES))

    def forward(
        self, patch_outputs: Tensor, features: Tensor, frame_features: Tensor, frame_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the frame logits, and two logits per candidate: Bragg spot, visible spot."""
        alone = self.alone(
            _concatenate_inputs(patch_outputs, features, frame_features, frame_indices)
        )
        crowd = torch.cat(
            [
                _pool_log_counts(alone[:, :_POOL_COUNT], frame_indices, len(frame_features)),
                frame_features,
            ],
            1,
        )
        together = self.together((alone + self.crowd(crowd)[frame_indices]).relu())
        counts = _pool_log_counts(together, frame_indices, len(frame_features))
        return self.verdict(torch.cat([counts, crowd], 1)), together[:, :2]


class Network(nn.Module):
    """The patch network, the frame head and the spot counter of the default model."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.head, self.counter = PatchNet(), FrameHead(), SpotCounter()

    def forward(
        self, patch_outputs: Tensor, features: Tensor, frame_features: Tensor, frame_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the head's frame and spot logits, raised where the counter finds many spots.

        `patch_outputs` and `features` have a row per candidate, and `frame_indices` gives each
        one's row in `frame_features`. The counter prevents the veto of a strong hit whose spot
        pattern is outside the head's training distribution.
        """
        logits, spots = self.head(patch_outputs, features, frame_features, frame_indices)
        count_logit, visible = self.counter(patch_outputs, features, frame_features, frame_indices)
        # A few isolated spots among very many grains may be a powder's impurities.
        scatter_logits = PatchNet.compute_scatter_probabilities(patch_outputs).logit(1e-6)[:, None]
        log_fraction = _pool_log_counts(
            visible, frame_indices, len(frame_features)
        ) - _pool_log_counts(scatter_logits, frame_indices, len(frame_features))
        veto_logits, keep_logits = logits.split(2, 1)
        floor = veto_logits.logsumexp(1, keepdim=True) + count_logit
        hit = 2 * (log_fraction - log(_HIT_FRACTION))
        floors = floor + logsigmoid(torch.cat([-hit, hit], 1))
        raised_keep_logits = torch.logaddexp(keep_logits, floors)
        if not self.training:
            raised_keep_logits = _raise_hit_odds(
                raised_keep_logits, torch.minimum(count_logit, hit)
            )
        raised = torch.cat([veto_logits, raised_keep_logits], 1)
        is_overridden = (floor > keep_logits.logsumexp(1, keepdim=True)) & (count_logit > 0)
        return raised, torch.where(
            is_overridden[frame_indices], torch.maximum(spots, visible), spots
        )


def _raise_hit_odds(keep_logits: Tensor, counter_log_odds: Tensor) -> Tensor:
    """Return the maybe and hit `keep_logits`, divided as the counter says where it finds a hit.

    The head can call a crowded hit a maybe. Their sum, and so the keep score, does not change.
    """
    head_log_odds = keep_logits[:, 1:] - keep_logits[:, :1]
    shares = logsigmoid(torch.cat([-counter_log_odds, counter_log_odds], 1))
    is_raised = counter_log_odds > head_log_odds.clamp(min=0)
    return torch.where(is_raised, keep_logits.logsumexp(1, keepdim=True) + shares, keep_logits)


def compute_keep_score(logits: Tensor) -> Tensor:
    """Return the log odds of four or more visible spots against a blank, from frame `logits`.

    Keeping a fainter crystal is not an error, so the faint class has a low weight.
    """
    blank, faint, maybe, hit = logits.unbind(1)
    return torch.logaddexp(maybe, hit) - torch.logaddexp(blank, faint - 3)
