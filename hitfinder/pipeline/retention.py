"""The decision to keep or discard a frame. No other code discards one."""

import hashlib

from hitfinder.config.run import OutputSettings
from hitfinder.frame import Frame, Judgement, Verdict
from hitfinder.store.rows import KeepReason
from hitfinder.veto import VetoState, VetoStatus

__all__ = ["get_keep_reason"]


def get_keep_reason(
    frame: Frame,
    judgement: Judgement,
    settings: OutputSettings,
    veto: VetoStatus | None,
    *,
    is_warming_up: bool = False,
    has_start_message: bool = True,
) -> KeepReason:
    """Return why `frame` is stored, or `KeepReason.NO` if it is discarded. This is a pure function.

    Only a miss can be discarded, and only if `veto` has passed its self-test. `is_warming_up` is
    true for the first frames of a live setup, and `has_start_message` is false if the metadata of
    the frame's series never arrived.
    """
    if judgement.verdict != Verdict.MISS:
        return KeepReason.VERDICT
    if _is_sampled(frame, settings.miss_share):
        return KeepReason.SAMPLE
    if settings.keep_all:
        return KeepReason.KEEP_ALL
    if is_warming_up:
        return KeepReason.WARMUP
    if not has_start_message:
        return KeepReason.NO_START
    return KeepReason.NO if veto and veto.state == VetoState.PASSED else KeepReason.SELF_TEST


def _is_sampled(frame: Frame, share: float) -> bool:
    """Return True for `share` of all frames, chosen by their ids so that every run agrees."""
    digest = hashlib.blake2b(f"{frame.series}\0{frame.event}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) < share * 2**48
