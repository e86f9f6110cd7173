"""Geometry, profiles, masks and calibration."""

from hitfinder.detector.description import (
    DetectorDescription,
    describe_detector,
    validate_detector_files,
)
from hitfinder.detector.geometry_parser import find_adjacent_geometry

__all__ = [
    "DetectorDescription",
    "describe_detector",
    "find_adjacent_geometry",
    "validate_detector_files",
]
