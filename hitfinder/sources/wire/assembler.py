"""Joins the separate messages of a detector's modules into one message for each exposure.

Only headers are read, and no pixel is copied, so one receiver can feed many workers.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from hitfinder.errors import CorruptError

__all__ = ["FragmentHeader", "Message", "MessageAssembler", "ModuleAssembler"]

Message = list[Any]  # the parts: any objects that support the buffer protocol

_MAX_PENDING_EXPOSURES = 256  # modules are never this far apart unless one has stopped
_MAX_PENDING_BYTES = 2**29


class MessageAssembler(Protocol):
    """Buffers received messages until they can be joined into messages that decode alone."""

    def add(self, parts: Sequence[Any]) -> list[Message]:
        """Buffer the message `parts`, and return the joined messages that are ready, oldest first.

        A message that cannot be parsed is returned unchanged, so that the decoder reports it.
        """

    def flush(self) -> list[Message]:
        """Return all buffered messages, complete or not.

        Call it when the stream is idle or has ended.
        """


@dataclass(frozen=True, slots=True)
class FragmentHeader:
    """Identifies the exposure and the sender of one module's message."""

    exposure: Hashable
    sender: Hashable
    sender_count: int  # senders that contribute to a complete exposure


@dataclass(slots=True)
class _PendingExposure:
    parts: Message = field(default_factory=list)
    senders: set[Hashable] = field(default_factory=set)
    byte_count: int = 0


class ModuleAssembler:
    """A MessageAssembler that groups messages by exposure.

    `parse_header` returns a message's FragmentHeader, or None for a sender's end-of-series message.
    """

    def __init__(self, parse_header: Callable[[list[memoryview]], FragmentHeader | None]) -> None:
        self._parse_header = parse_header
        self._pending_exposures: dict[Hashable, _PendingExposure] = {}
        self._pending_bytes = 0
        self._end_messages: list[Message] = []
        self._active_sender_count = 0  # senders that have yet to end

    def add(self, parts: Sequence[Any]) -> list[Message]:
        """Buffer `parts`, and return the exposures that are complete or cannot be completed.

        Beyond the buffer's limits, the oldest are returned incomplete too.
        """
        views = [memoryview(part) for part in parts]
        try:
            header = self._parse_header(views)
        except CorruptError:
            return [list(parts)]
        if header is None:
            self._end_messages = [list(parts)]
            self._active_sender_count -= 1
            return self.flush() if self._active_sender_count == 0 else []
        if not self._end_messages:
            self._active_sender_count = header.sender_count
        ready_messages = []
        pending = self._pending_exposures.get(header.exposure)
        if pending and header.sender in pending.senders:  # the detector restarted its counter
            ready_messages.append(self._pop_exposure(header.exposure))
        pending = self._pending_exposures.setdefault(header.exposure, _PendingExposure())
        byte_count = sum(view.nbytes for view in views)
        pending.parts += parts
        pending.senders.add(header.sender)
        pending.byte_count += byte_count
        self._pending_bytes += byte_count
        if len(pending.senders) >= header.sender_count:
            # Each sender sends in order, so earlier exposures can no longer be completed.
            while header.exposure in self._pending_exposures:
                ready_messages.append(self._pop_exposure(next(iter(self._pending_exposures))))
        while len(self._pending_exposures) > (
            2 if self._pending_bytes > _MAX_PENDING_BYTES else _MAX_PENDING_EXPOSURES
        ):
            ready_messages.append(self._pop_exposure(next(iter(self._pending_exposures))))
        return ready_messages

    def flush(self) -> list[Message]:
        end_messages, self._end_messages = self._end_messages, []
        return [
            *(self._pop_exposure(exposure) for exposure in list(self._pending_exposures)),
            *end_messages,
        ]

    def _pop_exposure(self, exposure: Hashable) -> Message:
        """Remove `exposure` from the buffer, and return the parts received for it."""
        pending = self._pending_exposures.pop(exposure)
        self._pending_bytes -= pending.byte_count
        return pending.parts
