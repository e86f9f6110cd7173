"""Saliency maps: the regions of an image that raised a whole-frame network's score."""

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from hitfinder.classify.whole_frame.network import WholeFrameNet

__all__ = ["compute_fraction_near", "compute_saliency"]


def compute_saliency(network: WholeFrameNet, image: np.ndarray) -> np.ndarray:
    """Return gradient times input for the score of `image`, smoothed and clipped at zero."""
    inputs = torch.from_numpy(image)[None].requires_grad_()
    (gradient,) = torch.autograd.grad(network.compute_score(network(inputs)).sum(), inputs)
    return np.maximum(gaussian_filter(gradient[0].numpy() * image, 1.5), 0)


def compute_fraction_near(values: np.ndarray, positions: np.ndarray, radius: int = 4) -> float:
    """Return the fraction of the sum of `values` within `radius` pixels of `positions`."""
    is_near = np.zeros(values.shape, bool)
    for start, stop in zip(positions - radius, positions + radius + 1, strict=True):
        (top, left), (bottom, right) = np.maximum([start, stop], 0).astype(int)
        is_near[top:bottom, left:right] = True
    return float(values[is_near].sum() / max(values.sum(), 1e-30))
