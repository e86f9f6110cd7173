"""Decides whether frames are raw, and adds their correction to a Setup."""

from dataclasses import replace
from math import inf

import numpy as np

from hitfinder.config.detector import DetectorSettings
from hitfinder.detector.calibration_files import open_dark
from hitfinder.detector.correction_setup import (
    compute_saturation,
    create_correction,
    describe_correction,
)
from hitfinder.detector.profiles import Profile, RawFormat, detect_profile, load_profile
from hitfinder.detector.setup import Metadata, Setup
from hitfinder.detector.slab import format_shape
from hitfinder.errors import InputError

__all__ = ["add_correction", "is_raw", "select_profile", "select_raw_scheme"]

Shape = tuple[int, int]


def select_profile(shape: Shape, metadata: Metadata, settings: DetectorSettings) -> Profile | None:
    """Return the profile that `settings` name, or else one detected from `metadata` or `shape`."""
    return (
        load_profile(settings.name) if settings.name else detect_profile(metadata.detector, shape)
    )


def is_raw(shape: Shape, dtype: np.dtype, metadata: Metadata, settings: DetectorSettings) -> bool:
    """Return True if frames of `shape` and `dtype` need pedestal and gain correction.

    `settings.raw` decides, or else `metadata.raw`. Otherwise uint16 frames of a multi-gain detector
    are assumed to be raw, so that they are stored unclassified and not wrongly vetoed. A dark in
    `settings` also implies raw frames, if it can apply to `dtype`.
    """
    if (declared_raw := metadata.raw if settings.raw is None else settings.raw) is not None:
        return declared_raw
    profile = select_profile(shape, metadata, settings)
    if profile and profile.raw.scheme != "plain" and profile.matches_shape(shape):
        return dtype == np.uint16 and (metadata.gain is None or settings.dark is not None)
    if settings.dark:
        return dtype == np.uint16 or open_dark(settings.dark).scheme == "plain"
    return False


def select_raw_scheme(
    shape: Shape, dtype: np.dtype, metadata: Metadata, settings: DetectorSettings
) -> str:
    """Return the key of GAIN_SCHEMES with which to read dark frames of `shape` and `dtype`.

    `metadata` and `settings` identify the detector. Raises InputError if the frames are already
    corrected, or if only the facility can correct them.
    """
    profile = select_profile(shape, metadata, settings)
    if profile is None or profile.raw.scheme == "plain":
        return "plain"
    if profile.raw.scheme == "facility":
        raise InputError(f"hitfinder cannot correct raw {profile.title}; use the corrected data")
    if dtype != np.uint16 or metadata.raw is False:
        raise InputError(f"these {profile.title} frames are already corrected; give raw ones")
    return profile.raw.scheme


def add_correction(
    setup: Setup,
    profile: Profile | None,
    settings: DetectorSettings,
    bad_pixels: np.ndarray,
    notes: list[str],
) -> Setup:
    """Return `setup` with the correction for its raw frames, from the constants in `settings`.

    If there are no constants, or `profile` cannot be corrected, the result has the reason in
    `unjudgeable` instead. Adds the dark's bad pixels to `bad_pixels` and appends to `notes`. Raises
    InputError if the dark does not match the frames.
    """
    raw_format = profile.raw if profile else RawFormat()
    if raw_format.scheme == "facility" or not settings.dark:
        advice = "make constants with `hitfinder dark` and give them with --dark"
        if raw_format.scheme == "facility":
            advice = "use the facility's corrected data"
        # The identity of a resumable replay includes this text, so it must not change.
        subject = f"{setup.detector} frames".strip()
        reason = f"the {subject} are raw; {advice}, or set detector.raw = false if they are not"
        return replace(setup, unjudgeable=setup.unjudgeable or reason)
    dark = open_dark(settings.dark)
    if dark.shape != setup.shape:
        raise InputError(
            f"{dark.path} is for {format_shape(dark.shape)} pixels but the frames are "
            f"{format_shape(setup.shape)}; give the dark of this detector"
        )
    if dark.scheme != "plain" and setup.dtype != np.uint16:
        raise InputError(f"{dark.path} is for uint16 frames, not {setup.dtype}; leave it out")
    if raw_format.scheme not in ("plain", dark.scheme):
        raise InputError(
            f"{dark.path} was not made for the gain stages of {setup.detector}; make it again "
            "with --detector"
        )
    correction = create_correction(dark, raw_format, settings)
    notes += describe_correction(correction, dark)
    if dark.bad_pixels is not None:
        bad_pixels |= dark.bad_pixels
    # The offset, limits and flags of the geometry and metadata are in raw units, so reset them.
    return replace(
        setup,
        dtype=np.dtype(np.float32),
        correction=correction,
        gain=None if correction.in_kev else setup.gain,
        offset=None,
        saturation=compute_saturation(correction, dark),
        valid_range=(-inf, inf),
        flag_values=(),
    )
