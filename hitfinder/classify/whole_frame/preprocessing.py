"""The preprocessing that turns a frame into a whole-frame network's input image."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hitfinder.classify.pixels.parameters import f32
from hitfinder.classify.whole_frame.resample import pool_maximum, resize_bilinear

__all__ = ["DecodedFrame", "Preprocessor", "describe_preprocessing", "pool_root_photons"]

_VERSION = 1


@dataclass(frozen=True, slots=True, eq=False)
class DecodedFrame:
    """A decoded frame with its mask, valid range and noise model."""

    pixels: np.ndarray
    valid_mask: np.ndarray  # uint8; zero where masked
    low: float  # the range of values that are data and not flags
    high: float
    gain: float
    offset: float


@dataclass(frozen=True, slots=True)
class Preprocessor:
    """A network's preprocessing: resize to `side` pixels, then keep the central `crop`."""

    side: int
    crop: int
    robust: Callable[[DecodedFrame], np.ndarray]
    published: Callable[[np.ndarray], np.ndarray]  # of the resized frame

    def preprocess_frame(self, frame: DecodedFrame, robust: bool) -> np.ndarray:
        """Return the input image for `frame`: the `robust` variant, or else as published."""
        if robust:
            return self.robust(frame)
        all_valid = np.ones_like(frame.valid_mask)
        resized = resize_bilinear(frame.pixels, all_valid, -np.inf, np.inf, self.side, self.crop)
        return self.published(np.nan_to_num(resized))

    def to_image_coordinates(self, points: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """Return (ss, fs) `points` of a frame of `shape` as (row, column) in the input image.

        The origin of the result is the outer corner of the image's first pixel.
        """
        return (points + 0.5) * self.side / np.array(shape) - (self.side - self.crop) // 2


def describe_preprocessing(robust: bool) -> dict[str, float]:
    """Return a weights file's preprocessing record, for the `robust` or published variant."""
    return {"version": _VERSION, "mends": float(robust)}


def pool_root_photons(frame: DecodedFrame, side: int) -> np.ndarray:
    """Return `frame` max-pooled to `side` x `side`, Anscombe-transformed to unit noise.

    Each cell holds its highest sum of 2 x 2 pixels.
    """
    limits = f32(frame.low), f32(frame.high)
    sums = pool_maximum(frame.pixels, frame.valid_mask, *limits, side)
    photons = (sums - f32(4 * frame.offset)) / f32(frame.gain)
    return 2 * np.sqrt(np.maximum(photons, 0) + f32(0.375))
