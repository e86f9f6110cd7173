"""A FIFO queue of multipart messages, bounded by their size in bytes."""

from collections import deque
from collections.abc import Iterator, Sequence

__all__ = ["ByteBoundedQueue", "Message"]

Message = Sequence[memoryview]

_MESSAGE_OVERHEAD_BYTES = 1024  # Python objects around each message


class ByteBoundedQueue:
    """The queue never blocks or drops: the caller checks `is_full` and applies its own policy."""

    def __init__(self, capacity_bytes: float) -> None:
        self._capacity_bytes = capacity_bytes
        self._size_bytes = 0
        self._messages: deque[Message] = deque()

    def __len__(self) -> int:
        return len(self._messages)

    def __iter__(self) -> Iterator[Message]:
        return iter(self._messages)

    @property
    def is_full(self) -> bool:
        """True when over capacity. One message always fits, whatever its size."""
        return self._size_bytes > self._capacity_bytes and len(self._messages) > 1

    @property
    def oldest(self) -> Message:
        return self._messages[0]

    def append(self, message: Message) -> None:
        self._messages.append(message)
        self._size_bytes += _get_size(message)

    def pop_oldest(self) -> Message:
        message = self._messages.popleft()
        self._size_bytes -= _get_size(message)
        return message

    def prepend_all(self, other: "ByteBoundedQueue") -> None:
        """Put the messages of `other`, in their order, ahead of this queue's own."""
        self._messages.extendleft(reversed(other._messages))
        self._size_bytes += other._size_bytes


def _get_size(message: Message) -> int:
    return sum(map(len, message)) + _MESSAGE_OVERHEAD_BYTES
