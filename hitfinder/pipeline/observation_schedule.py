"""Selecting the frames to observe for the learner. Observing costs more than classifying."""

from math import inf

from hitfinder.classify.selfcal.learner import Learner
from hitfinder.classify.selfcal.noise_change import CONFIRMATION_FRAMES

__all__ = ["ObservationSchedule"]

_STALE_FRAMES_PER_BURST = 2  # consecutive ones; a single strong hit can distort its own noise fit
_MAX_BURSTS = 3.0  # the capacity of the token bucket that limits the rate of bursts
_BURSTS_PER_INTERVAL = 0.25


class ObservationSchedule:
    """Selects every frame while the learner needs them, and afterwards one per `interval`.

    `interval` is in the unit of `should_observe(position)`: seconds or frames. Frames that
    contradict the calibration start a burst of consecutive observations, from which the learner
    decides whether the change is lasting.
    """

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._last_position = -inf
        self._eager_count = Learner.EPOCH_FRAMES
        self._restart_count = 0
        self._burst_count = 0
        self._burst_tokens = _MAX_BURSTS
        self._stale_count = 0

    def follow_learner(self, is_learning: bool, restart_count: int) -> None:
        """Adopt the learner's `is_learning` and `restart_count`, after a new calibration."""
        if not is_learning:
            self._eager_count = 0
        elif restart_count != self._restart_count:
            self._eager_count = Learner.EPOCH_FRAMES
        self._restart_count = restart_count

    def record_judgement(self, is_calibration_stale: bool) -> None:
        """Request a burst once `is_calibration_stale` was True for enough consecutive frames."""
        self._stale_count = self._stale_count + 1 if is_calibration_stale else 0
        if self._stale_count >= _STALE_FRAMES_PER_BURST:
            self.request_burst()

    def request_burst(self) -> None:
        """Observe the next few frames, unless bursts have been too frequent."""
        if not (self._eager_count or self._burst_count) and self._burst_tokens >= 1:
            self._burst_tokens -= 1
            self._burst_count = 2 * CONFIRMATION_FRAMES

    def should_observe(self, position: float, *, is_overloaded: bool = False) -> bool:
        """Return True if the frame at `position` is to be observed, and count it as observed.

        Call it once per frame. While `is_overloaded`, a restarted learner gets only the periodic
        observations and the bursts.
        """
        if self._burst_count:
            self._burst_count -= 1
        elif self._eager_count and not (is_overloaded and self._restart_count):
            self._eager_count -= 1
        elif position - self._last_position >= self._interval:
            self._burst_tokens = min(self._burst_tokens + _BURSTS_PER_INTERVAL, _MAX_BURSTS)
        else:
            return False
        self._last_position = position
        return True
