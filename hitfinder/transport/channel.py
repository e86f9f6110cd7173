"""Typed MsgPack messages over a child process's control socket."""

import threading
from multiprocessing.connection import Connection
from typing import Any

from msgspec import Struct

from hitfinder.serialization import deserialize, serialize

__all__ = ["MessageChannel"]


class MessageChannel:
    """One end of a socket pair. Any thread may send; one thread receives.

    The channel owns `descriptor`, and decodes what it receives as `incoming_type`.
    """

    def __init__(self, descriptor: int, incoming_type: Any) -> None:
        self._connection = Connection(descriptor)
        self._incoming_type = incoming_type
        self._send_lock = threading.Lock()

    def send(self, message: Struct | bytes) -> None:
        """Send `message`. Bytes are a message that is already serialised, as for a broadcast."""
        data = message if isinstance(message, bytes) else serialize(message)
        with self._send_lock:
            self._connection.send_bytes(data)

    def has_message(self) -> bool:
        """Return True if `receive_message` would not block."""
        return self._connection.poll()

    def receive_message(self) -> Any:
        """Wait for the next message and return it, or None once the other end is closed."""
        try:
            data = self._connection.recv_bytes()
        except (EOFError, OSError):
            return None
        return deserialize(data, self._incoming_type)

    def close(self) -> None:
        self._connection.close()
