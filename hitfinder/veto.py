"""The state of the veto's self-test, which decides whether misses may be discarded."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

__all__ = ["VetoState", "VetoStatus", "get_least_favourable"]


class VetoState(StrEnum):
    """Listed from the least to the most favourable."""

    FAILED = "failed"  # what would be a miss is unclassified
    PENDING = "pending"  # misses are stored
    PASSED = "passed"  # the veto is in force: misses are discarded


@dataclass(frozen=True, slots=True)
class VetoStatus:
    """The result of a setup's recent trials. A trial adds six weak spots to one of its misses."""

    state: VetoState = VetoState.PENDING
    reason: str = ""  # why it failed
    trial_count: int = 0
    kept_count: int = 0
    # The strength at which six spots keep half of the frames; None until measured, or if none does
    detection_limit_sigma: float | None = None

    def format_description(self) -> str:
        """Return one sentence that says whether the veto is in force, and why."""
        if self.state == VetoState.FAILED:
            return f"the veto is off, and would-be misses are stored unclassified; {self.reason}"
        if self.state == VetoState.PENDING:
            return "the veto is off, and misses are stored, until its self-test has enough trials"
        limit = self.detection_limit_sigma
        return (
            f"the veto is in force: its self-test kept {self.kept_count} of {self.trial_count} "
            "weak hits" + (f", and detects six spots from {limit:g} sigma" if limit else "")
        )


def get_least_favourable(statuses: Iterable[VetoStatus]) -> VetoStatus:
    """Return the one of `statuses` with the worst state, and then the highest detection limit."""
    states = list(VetoState)
    return min(
        statuses,
        key=lambda status: (states.index(status.state), -(status.detection_limit_sigma or 0)),
        default=VetoStatus(),
    )
