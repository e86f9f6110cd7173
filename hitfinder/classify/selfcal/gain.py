"""Choosing a setup's noise model from the declared gain, single photons and the variance."""

from collections.abc import Sequence

import numpy as np

from hitfinder.classify.selfcal import moments
from hitfinder.classify.selfcal.response import fit_response
from hitfinder.classify.selfcal.single_photons import PhotonSample, estimate_photon_gain
from hitfinder.detector.context import NoiseModel
from hitfinder.detector.setup import Setup

__all__ = ["describe_gain_conflict", "estimate_noise_model", "get_declared_response", "is_counting"]

# Charge sharing lowers the gain that the variance shows, and a few photons give a rough peak.
_MAX_GAIN_RATIO = 1.35


def get_declared_response(setup: Setup) -> NoiseModel:
    """Return the noise model that `setup` declares; by default, that of a photon counter."""
    return NoiseModel(float(setup.gain or 1), float(setup.offset or 0))


def _get_value_step(statistics: np.ndarray) -> float:
    """Return the smallest usual difference between two pixel values of these windows."""
    steps = statistics[statistics[:, moments.VALID_FRACTION] > 0, moments.VALUE_STEP]
    return float(np.quantile(steps, 0.2, method="lower")) if len(steps) else 0.0


def is_counting(statistics: np.ndarray, gain: float, offset: float) -> bool:
    """Return True if `gain` and `offset`, fitted to `statistics`, describe whole photon counts."""
    return offset == 0 and gain == _get_value_step(statistics)


def _matches_declared(gain: float, declared_gain: float | None) -> bool:
    return bool(declared_gain and 1 / _MAX_GAIN_RATIO < gain / declared_gain < _MAX_GAIN_RATIO)


def estimate_noise_model(
    setup: Setup, statistics: np.ndarray, photon_samples: Sequence[PhotonSample]
) -> NoiseModel:
    """Return the noise model of frames of `setup` with these window `statistics` and events."""
    declared = get_declared_response(setup)
    gain, offset, read_noise = fit_response(statistics, declared.gain, declared.offset)
    if read_noise and not setup.gain:  # dark frames cannot confirm a gain that is only a default
        gain, offset, read_noise = fit_response(statistics, read_noise / 100, declared.offset)
    if is_counting(statistics, gain, offset):
        return NoiseModel(gain, offset, read_noise)
    if estimate := estimate_photon_gain(photon_samples, _get_value_step(statistics)):
        photon_gain, pedestal, is_resolved = estimate
        if _matches_declared(photon_gain, setup.gain) or (setup.gain == gain and not is_resolved):
            photon_gain = declared.gain
        fitted = fit_response(statistics, photon_gain, pedestal)
        # An offset far below zero says that read noise, and not the gain, explains the variance.
        is_gain_unknown = offset < -gain / 2 and (gain < photon_gain / 2 or gain == photon_gain)
        if fitted[0] == photon_gain and (is_resolved or is_gain_unknown):
            return NoiseModel(*fitted)
    if gain != declared.gain and _matches_declared(gain, setup.gain):
        level = float(
            np.median(statistics[statistics[:, moments.VALID_FRACTION] > 0, moments.MEAN])
        )
        # The same variance at the typical level
        gain, offset = declared.gain, level - (level - offset) * gain / declared.gain
    return NoiseModel(gain, offset, read_noise)


def describe_gain_conflict(setup: Setup, response: NoiseModel) -> str:
    """Return a warning if `response` replaces the gain that `setup` declares, or else ""."""
    if not setup.gain or _matches_declared(response.gain, setup.gain):
        return ""
    return (
        f"the frames' noise contradicts the declared gain of {setup.gain:.4g} a photon, so "
        f"{response.gain:.3g} is used; check adu_per_photon or detector.gain"
    )
