"""The base class of the stream protocols. It uses no sockets."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

from hitfinder.config.detector import InputSettings
from hitfinder.detector.setup import Metadata
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame
from hitfinder.serialization import serialize
from hitfinder.sources.axes import check_axes
from hitfinder.sources.events import Event, SeriesStart
from hitfinder.sources.limits import MAX_MESSAGE_BYTES, MAX_PARTS
from hitfinder.sources.wire.assembler import MessageAssembler

__all__ = ["BytesLike", "OutgoingMessage", "StreamProtocol"]

BytesLike = bytes | memoryview
# The port index, the message parts, and the number of frames that the message completes
OutgoingMessage = tuple[int, list[bytes], int]

_MAX_ANNOUNCED_SERIES = 64


class StreamProtocol(ABC):
    """Decodes and encodes one wire format. An instance serves one receiver or one sender."""

    name: ClassVar[str]
    socket_types: ClassVar[tuple[str, ...]] = ("pull",)  # the first is the default
    request_message: ClassVar[bytes] = b"next"  # what a REQ socket sends for each message
    has_sequential_ids: ClassVar[bool] = True  # whether ids increase by one, so gaps are losses
    max_message_bytes: ClassVar[int] = MAX_MESSAGE_BYTES

    def __init__(self, settings: InputSettings) -> None:
        check_axes(settings.axes)
        self.settings = settings
        self._announced_metadata: dict[str, bytes] = {}
        self.socket_type: str = settings.socket or self.socket_types[0]
        if self.socket_type not in self.socket_types:
            choices = " or ".join(self.socket_types)
            raise InputError(f"{self.name} has no {self.socket_type} socket; use {choices}")

    def create_assembler(self, sender_count: int) -> MessageAssembler | None:
        """Return an assembler for `sender_count` URLs, or None if each message decodes alone.

        Received messages must pass through the assembler, in one process, before `decode`.
        """
        return None

    @property
    def distribution_mode(self) -> Literal["socket", "receiver"]:
        """ "socket" if each worker can open its own socket; "receiver" if one must feed all."""
        needs_single_socket = self.socket_type == "sub" or self.settings.bind
        return "receiver" if needs_single_socket else "socket"

    def decode(self, parts: Sequence[BytesLike]) -> list[Event]:
        """Return the events in the message `parts`. Their pixels may be views on `parts`.

        Raises CorruptError, and no other error, for an invalid message.
        """
        if not 0 < len(parts) <= MAX_PARTS:
            raise CorruptError(f"a message has {len(parts)} parts; the limit is {MAX_PARTS}")
        views = [memoryview(part) for part in parts]
        if sum(view.nbytes for view in views) > self.max_message_bytes:
            raise CorruptError(f"a message is over the limit of {self.max_message_bytes} bytes")
        return self._decode([view.cast("B") if view.nbytes else memoryview(b"") for view in views])

    @abstractmethod
    def _decode(self, parts: list[memoryview]) -> list[Event]:
        """Implement `decode` for `parts`, which are flat byte views within the size limits."""

    def _announce_series(self, series: str, metadata: Metadata) -> list[Event]:
        """Return an implied SeriesStart if `series` is new or its `metadata` changed, else [].

        Protocols without start messages call this before each frame.
        """
        if self._announced_metadata.get(series) == (serialized := serialize(metadata)):
            return []
        if len(self._announced_metadata) >= _MAX_ANNOUNCED_SERIES:
            self._announced_metadata.clear()
        self._announced_metadata[series] = serialized
        return [SeriesStart(series, metadata, implied=True)]

    def encode(self, event: Event) -> list[bytes]:
        """Return the message parts for `event`, or [] if the protocol has no such message."""
        return []

    def encode_events(self, events: Iterable[Event]) -> Iterator[OutgoingMessage]:
        """Yield (port index, parts, frame count) for each message that encodes `events`."""
        for event in events:
            if parts := self.encode(event):
                yield 0, parts, int(isinstance(event, Frame))
