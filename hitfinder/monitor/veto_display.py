"""The state of the veto in words, as the live page, the report and the terminal show it."""

from dataclasses import dataclass

from hitfinder.veto import VetoState, VetoStatus

__all__ = ["VetoDisplay", "describe_veto"]


@dataclass(frozen=True, slots=True)
class VetoDisplay:
    label: str  # "on" if misses are being discarded, otherwise "testing" or "off"
    css_class: str
    note: str  # a few words: the detection limit, or why the veto is not on
    description: str  # one or two sentences


def describe_veto(status: VetoStatus, *, is_keeping_all: bool) -> VetoDisplay:
    """Return the texts for the self-test `status`. `is_keeping_all` is the flag --keep-all."""
    limit_sigma = status.detection_limit_sigma
    limit_note = f"limit {limit_sigma:g} sigma" if limit_sigma else ""
    limit_text = (
        f" The detection limit is {limit_sigma:g} sigma: six spots that strong keep half of the "
        "frames."
        if limit_sigma
        else ""
    )
    trials = f"{status.kept_count:,} of {status.trial_count:,} misses with weak spots added"
    if status.state == VetoState.FAILED:
        description = "The veto is off, and frames that it would discard are stored unclassified"
        description += f": {status.reason}." if status.reason else "."
        return VetoDisplay("off", "bad", "self-test failed", description + limit_text)
    if status.state == VetoState.PENDING:
        description = "The veto is not in force: every miss is stored until its self-test passes."
        description += f" So far it kept {trials}." if status.trial_count else ""
        return VetoDisplay("testing", "maybe", "misses are stored", description + limit_text)
    if is_keeping_all:
        description = f"The veto is off because of --keep-all. Its self-test kept {trials}."
        return VetoDisplay("off", "", "--keep-all", description + limit_text)
    description = f"The veto is in force. Its self-test kept {trials}."
    return VetoDisplay("on", "hit", limit_note or "self-test passed", description + limit_text)
