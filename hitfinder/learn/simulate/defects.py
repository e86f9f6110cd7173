"""Sensor defects of more than a few pixels: stuck lines, noisy patches and bipolar clusters."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hitfinder.detector.setup import Panel
from hitfinder.learn.simulate.draw import draw_log_uniform

__all__ = ["Defect", "draw_defect"]


@dataclass(frozen=True, slots=True, eq=False)
class Defect:
    """A group of faulty pixels. Values are in photons."""

    pixels: np.ndarray  # flat indices
    offsets: np.ndarray
    noise: np.ndarray | float  # sigma
    is_stuck: bool = False  # the pixels do not respond to photons

    def draw_values(self, rng: np.random.Generator, values: np.ndarray) -> np.ndarray:
        """Return what the pixels read in one frame, where sound ones would read `values`."""
        return rng.normal(self.offsets, self.noise) + (0 if self.is_stuck else values)


def draw_defect(
    rng: np.random.Generator, panels: Sequence[Panel], frame_width: int, read_noise: float
) -> Defect:
    """Return a random defect on one of `panels`, in a frame of `frame_width` columns."""
    panel = panels[int(rng.integers(len(panels)))]

    def draw_rectangle(length: float, width: float) -> np.ndarray:
        """Return the flat indices of a rectangle on the panel, which often touches its edge."""
        ranges = []
        for (start, stop), size in zip(
            (panel.rows, panel.columns), rng.permutation([int(length), int(width)]), strict=True
        ):
            choices = np.array([start, stop - size, rng.integers(start, stop)])
            first = rng.choice(choices, p=[0.1, 0.1, 0.8])
            ranges.append(np.arange(max(first, start), min(first + size, stop)))
        return (ranges[0][:, None] * frame_width + ranges[1]).ravel()

    match rng.integers(4):
        case 0:  # a stuck line, which may end in a hot pixel
            pixels = draw_rectangle(draw_log_uniform(rng, 8, 400), rng.choice([1, 1, 2]))
            offsets = np.full(len(pixels), draw_log_uniform(rng, 0.5, 100))
            offsets[0] *= rng.choice([1, draw_log_uniform(rng, 3, 100)])
            return Defect(pixels, offsets, 0.0, is_stuck=True)
        case 1:  # a noisy patch
            pixels = draw_rectangle(draw_log_uniform(rng, 6, 80), draw_log_uniform(rng, 2, 16))
            return Defect(pixels, np.zeros(len(pixels)), max(read_noise, 0.2) * rng.uniform(1.5, 5))
        case _:  # scattered pixels that read far too high or too low
            pixels = draw_rectangle(draw_log_uniform(rng, 3, 20), draw_log_uniform(rng, 1, 7))
            count = max(round(len(pixels) * draw_log_uniform(rng, 0.1, 1)), 2)
            pixels = rng.permutation(pixels)[:count]
            levels = draw_log_uniform(rng, 2, 200) * rng.lognormal(0, 1, len(pixels))
            signs = np.resize([1, -1], len(pixels))
            return Defect(pixels, levels * signs, levels * draw_log_uniform(rng, 0.02, 1))
