"""Calibrating a setup: once from a fixed sample of frames, or online as frames arrive."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt

import numpy as np

from hitfinder.classify import Learner, Observation, learn_calibration
from hitfinder.detector.context import Calibration
from hitfinder.detector.setup import Setup
from hitfinder.errors import format_exception

__all__ = [
    "CalibrationUpdate",
    "OnlineCalibrator",
    "calibrate_from_sample",
    "select_sample_indices",
]

_GOLDEN_RATIO_FRACTION = (sqrt(5) - 1) / 2


@dataclass(frozen=True, slots=True)
class CalibrationUpdate:
    """A new calibration, with the state of the learner that produced it."""

    calibration: Calibration
    is_learning: bool = False  # the learner still needs every frame
    restart_count: int = 0  # how often a changed noise level has restarted the learner
    error: str = ""  # why learning failed; `calibration` then makes frames unclassified


def select_sample_indices(indices: np.ndarray, count: int = Learner.EPOCH_FRAMES) -> list[int]:
    """Return one of `indices` from each of `count` equal bins, or all if there are fewer.

    The offset within a bin follows the golden ratio. A fixed stride would alias with any periodic
    condition, such as a pump laser on alternate frames.
    """
    if len(indices) <= count:
        return indices.tolist()
    return [
        int(bin_indices[int(bin_number * _GOLDEN_RATIO_FRACTION % 1 * len(bin_indices))])
        for bin_number, bin_indices in enumerate(np.array_split(indices, count))
    ]


def calibrate_from_sample(
    setup: Setup, observations: Iterable[Observation | None]
) -> CalibrationUpdate:
    """Return the calibration of `setup` from `observations`, of which None is skipped."""
    usable_observations = list(filter(None, observations))
    try:
        return CalibrationUpdate(learn_calibration(setup, usable_observations))
    except Exception as error:  # noqa: BLE001  # whatever the cause, the frames must be stored
        return _create_failed_update(error)


class OnlineCalibrator:
    """Calibrates `setup` repeatedly, from the frames that an `ObservationSchedule` selects."""

    def __init__(self, setup: Setup) -> None:
        self._learner = Learner(setup)

    def add_observation(self, observation: Observation) -> CalibrationUpdate | None:
        """Return an update if `observation` completes a new calibration, or makes learning fail."""
        learner = self._learner
        try:
            calibration = learner.add_observation(observation)
        except Exception as error:  # noqa: BLE001  # whatever the cause, the frames must be stored
            return _create_failed_update(error, learner.is_learning, learner.restart_count)
        if calibration is None:
            return None
        return CalibrationUpdate(calibration, learner.is_learning, learner.restart_count)


def _create_failed_update(
    error: Exception, is_learning: bool = False, restart_count: int = 0
) -> CalibrationUpdate:
    """Return an update whose calibration makes frames unclassified because of `error`."""
    reason = f"calibration failed ({format_exception(error)})"
    return CalibrationUpdate(Calibration(0, unjudgeable=reason), is_learning, restart_count, reason)
