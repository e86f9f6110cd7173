"""Distinguishes a module's dropout from a module that is dead or switched off."""

from collections import deque
from collections.abc import Hashable, Iterable

__all__ = ["DROPOUT_EXPOSURE_COUNT", "ModuleTracker"]

# A module that is absent from more consecutive exposures than this is inactive.
DROPOUT_EXPOSURE_COUNT = 10


class ModuleTracker:
    """Tracks which modules of one detector are active. An exposure is a train or a single frame.

    A frame that lacks an active module has a defect, since that module may have had the spots. An
    inactive module is no defect, or else it would stop the veto and calibration for a whole run.
    """

    def __init__(self) -> None:
        self._recent_exposures: deque[frozenset[Hashable]] = deque(
            maxlen=DROPOUT_EXPOSURE_COUNT + 1
        )
        self._active_modules: frozenset[Hashable] = frozenset()

    def record_exposure(self, modules: Iterable[Hashable]) -> None:
        """Record the next exposure, to which `modules` delivered pixels."""
        self._recent_exposures.append(frozenset(modules))
        self._active_modules = frozenset().union(*self._recent_exposures)

    def get_defect(self, complete_modules: Iterable[Hashable]) -> str:
        """Return the defect of a frame of the last exposure that has `complete_modules`, or ""."""
        if self._active_modules.difference(complete_modules):
            return "an active module is absent from the frame, or lost packets"
        return ""
