"""What a frame's pixels add where its candidates are too few to decide."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hitfinder.indexing.detector_model import DetectorModel, Placement, shift_placement
from hitfinder.indexing.pixel_evidence import (
    find_faint_maxima,
    measure_positions,
    score_measurements,
)
from hitfinder.indexing.projection import find_length_limit, predict_positions
from hitfinder.indexing.records import PixelLoader
from hitfinder.indexing.solver import CONCLUSIVE_SIGNIFICANCE, MIN_SIGNIFICANCE, Fit

__all__ = ["PixelAnalysis"]

_FAINT_SIGMAS, _MAX_FAINT_COUNT = 2.9, 40
_FAINT_SPOT_COUNT = 3.0  # that a weak crystal is expected to have among the faint maxima
_MAX_FAINT_LENGTH = 0.25  # 1/Å; the water ring hides faint spots beyond
_MAX_PIXEL_TESTS = 24
_PIXEL_TEST_REFLECTIONS, _PIXEL_TEST_SIGMAS = 160, 1.6
_CONTROL_ANGLES = (0.31, 0.73, 1.27)  # radians about the beam; no symmetry rotation
_CONTROL_ROTATIONS = [
    np.array([[math.cos(a), math.sin(a), 0], [-math.sin(a), math.cos(a), 0], [0, 0, 1]])
    for a in _CONTROL_ANGLES
]


@dataclass(frozen=True)
class PixelAnalysis:
    """A frame's pixels, loaded on first use. Candidates are rows of fs, ss, panel, SNR, weight."""

    detector: DetectorModel
    placement: Placement
    volume: float  # of the primitive cell
    excitation_width: float
    load_pixels: PixelLoader

    @property
    def max_length(self) -> float:
        """The length of the longest scattering vector that is tested."""
        depth = _PIXEL_TEST_SIGMAS * self.excitation_width
        return find_length_limit(_PIXEL_TEST_REFLECTIONS, depth, self.volume)

    def add_faint_candidates(self, candidates: np.ndarray) -> np.ndarray:
        """Return `candidates` followed by low-angle maxima that are too faint to be among them."""
        max_length = min(self.max_length, _MAX_FAINT_LENGTH)
        boxes = self.detector.find_boxes(self.placement, max_length)
        maxima = find_faint_maxima(boxes, *self._pixels, _FAINT_SIGMAS)
        sigmas = measure_positions(maxima, *self._pixels, candidates)
        chosen = np.argsort(-sigmas)[:_MAX_FAINT_COUNT]  # NaN sorts last
        chosen = chosen[sigmas[chosen] > _FAINT_SIGMAS]
        if not len(chosen):
            return candidates
        # Noise falls off as a Gaussian, and spots far more slowly.
        odds = np.exp(
            (sigmas[chosen] ** 2 - _FAINT_SIGMAS**2) / 2 - 0.7 * (sigmas[chosen] - _FAINT_SIGMAS)
        )
        odds *= _FAINT_SPOT_COUNT / len(maxima)
        faint = np.column_stack([maxima[chosen], sigmas[chosen], odds / (1 + 2 * odds)])
        return np.concatenate([candidates, faint])

    def add_evidence(self, hypotheses: list[Fit], candidates: np.ndarray) -> Fit:
        """Return the most significant of `hypotheses` with the evidence in the pixels added."""
        max_length = min(self.max_length, 1 / self.placement[4])

        def measure_basis(fit: Fit, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            shifted = shift_placement(self.placement, *fit.get_shift_m(self.detector.pixel_m))
            predictions = predict_positions(
                basis, self.detector.panels, shifted, max_length, fit.noise[1], _PIXEL_TEST_SIGMAS
            )
            return predictions, measure_positions(predictions, *self._pixels, candidates)

        results = []
        for fit in hypotheses[:_MAX_PIXEL_TESTS]:
            predictions, sigmas = measure_basis(fit, fit.basis)
            total = fit.significance + score_measurements(predictions, sigmas, max_length)
            results.append((total, fit, predictions, sigmas))
            if total > CONCLUSIVE_SIGNIFICANCE:
                break
        total, fit, predictions, sigmas = max(results, key=lambda result: result[0])
        if fit.significance < MIN_SIGNIFICANCE <= total:
            # The noise model may be wrong, so measure it where the lattice predicts nothing.
            turned = [measure_basis(fit, fit.basis @ turn)[1] for turn in _CONTROL_ROTATIONS]
            controls = np.concatenate(turned)
            controls = controls[~np.isnan(controls)]
            if len(controls) < 10:
                return hypotheses[0]
            sigmas = (sigmas - max(controls.mean(), 0)) / max(controls.std(), 1)
            total = fit.significance + score_measurements(predictions, sigmas, max_length)
        return replace(fit, significance=total)

    @cached_property
    def _pixels(self) -> tuple[np.ndarray, np.ndarray, tuple[float, ...]]:
        """The kernels' values, is_good and reading, in types that limit their compilations."""
        pixels, shape = self.load_pixels(), self.detector.shape
        if not pixels.values.shape == pixels.is_good.shape == shape:  # kernels check no bounds
            raise ValueError(
                f"values and is_good have the shapes {pixels.values.shape} and "
                f"{pixels.is_good.shape}; the detector's is {shape}"
            )
        dtype = pixels.values.dtype
        dtype = dtype if dtype.isnative and dtype.char in "bBhHiIlLqQfd" else np.dtype("f4")
        values = np.ascontiguousarray(pixels.values, dtype).view()
        is_good = np.ascontiguousarray(pixels.is_good).view(np.uint8)
        values.flags.writeable = is_good.flags.writeable = False
        return values, is_good, tuple(map(float, (*pixels.valid_range, pixels.gain, pixels.offset)))
