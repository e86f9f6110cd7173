"""Metadata and mask conversion for both DECTRIS stream versions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hitfinder import codec
from hitfinder.detector.setup import Metadata, to_positive_float
from hitfinder.errors import CorruptError
from hitfinder.frame import Image
from hitfinder.sources.wire.values import sanitize_text, to_finite_float

__all__ = ["decode_mask", "read_metadata", "write_metadata"]

_BAD_BITS = 0xFFFF  # the higher bits mark pixels that are usable
_COUNTING_DETECTOR_NAMES = ("dectris", "eiger", "pilatus")

# Metadata's name for a value, then its key in version 1 and in version 2
_METADATA_KEYS = (
    ("saturation", "countrate_correction_count_cutoff", "saturation_value"),
    ("pixel_m", "x_pixel_size", "pixel_size_x"),
    ("wavelength_a", "wavelength", "incident_wavelength"),
    ("distance_m", "detector_distance", "detector_distance"),
)
_DESCRIPTION_KEYS = {1: "description", 2: "detector_description"}


def decode_mask(image: Image) -> np.ndarray:
    """Return the DECTRIS pixel mask `image` as a boolean array; True = bad.

    Raises CorruptError unless it holds integers.
    """
    if image.dtype.kind not in "ui":
        raise CorruptError("a pixel mask does not hold integers")
    return (codec.decode(image).astype(np.uint32, copy=False) & _BAD_BITS) != 0


def read_metadata(values: Mapping[Any, Any], version: int, mask: np.ndarray | None) -> Metadata:
    """Return the Metadata in `values`, a start message of stream `version` 1 or 2, with `mask`."""
    numbers: dict[str, Any] = {
        keys[0]: to_positive_float(values.get(keys[version])) for keys in _METADATA_KEYS
    }
    translation = values.get("detector_translation")
    if not numbers["distance_m"] and isinstance(translation, list) and len(translation) == 3:
        numbers["distance_m"] = to_positive_float(abs(to_finite_float(translation[2]) or 0))
    beam_x, beam_y = (
        to_finite_float(values.get("beam_center_x")),
        to_finite_float(values.get("beam_center_y")),
    )
    detector = sanitize_text(values.get(_DESCRIPTION_KEYS[version]))
    # Other makers' detectors are sent in this format too, and need not count photons.
    counts_photons = any(word in (detector or "").lower() for word in _COUNTING_DETECTOR_NAMES)
    return Metadata(
        detector,
        mask,
        gain=1.0 if counts_photons else None,
        offset=0.0 if counts_photons else None,
        beam_px=(beam_x, beam_y)
        if beam_x is not None and beam_y is not None and (beam_x or beam_y)
        else None,
        **numbers,
    )


def write_metadata(metadata: Metadata, version: int) -> dict[str, Any]:
    """Return `metadata` as the keys and values of a start message of stream `version` 1 or 2."""
    values: dict[str, Any] = {
        keys[version]: getattr(metadata, keys[0]) or 0.0 for keys in _METADATA_KEYS
    }
    values[_METADATA_KEYS[0][version]] = int(metadata.saturation or 0)
    values["y_pixel_size" if version == 1 else "pixel_size_y"] = metadata.pixel_m or 0.0
    values["beam_center_x"], values["beam_center_y"] = metadata.beam_px or (0.0, 0.0)
    values["detector_translation"] = [0.0, 0.0, metadata.distance_m or 0.0]
    values[_DESCRIPTION_KEYS[version]] = metadata.detector or ""
    return values
