import numpy as np
import pytest

from hitfinder.config.detector import DetectorSettings
from hitfinder.detector import describe_detector


@pytest.fixture
def describe_frames():
    """A shorthand for `describe_detector` that takes the detector settings as keywords."""

    def describe_with_settings(shape, dtype="f4", metadata=None, **settings):
        return describe_detector(shape, np.dtype(dtype), metadata, DetectorSettings(**settings))

    return describe_with_settings
