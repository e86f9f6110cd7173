import numpy as np
import pytest

from hitfinder.detector.setup import Setup
from hitfinder.pipeline.calibration import (
    OnlineCalibrator,
    calibrate_from_sample,
    select_sample_indices,
)

SETUP = Setup((32, 32), np.dtype("u2"))
INVALID_OBSERVATION = object()


@pytest.mark.parametrize("frame_count", [200, 400, 1000, 10_000])
def test_the_sample_is_spread_evenly_and_does_not_alias_with_alternate_frames(frame_count):
    sample = np.array(select_sample_indices(np.arange(frame_count), 100))
    np.testing.assert_array_equal(sample * 100 // frame_count, np.arange(100))
    assert 35 <= (sample % 2).sum() <= 65


def test_the_sample_of_a_short_run_is_the_whole_run():
    assert select_sample_indices(np.arange(5, 10), 100) == [5, 6, 7, 8, 9]


def test_a_failed_calibration_from_a_sample_makes_frames_unclassifiable():
    update = calibrate_from_sample(SETUP, [INVALID_OBSERVATION])
    assert "AttributeError" in update.error
    assert update.calibration.unjudgeable == update.error


def test_a_failed_online_calibration_makes_frames_unclassifiable():
    update = OnlineCalibrator(SETUP).add_observation(INVALID_OBSERVATION)
    assert "AttributeError" in update.error
    assert update.calibration.unjudgeable == update.error
