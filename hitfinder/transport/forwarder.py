"""The socket of `--forward`, which passes every message on unchanged."""

import zmq
from zmq.utils.monitor import recv_monitor_message

from hitfinder.transport.byte_queue import ByteBoundedQueue
from hitfinder.transport.receiver import attach_socket

__all__ = ["STALL_TIMEOUT_S", "Forwarder"]

STALL_TIMEOUT_S = 10.0  # at shutdown, for a consumer that has stopped reading


class Forwarder:
    """A PUSH socket bound to `url`. The caller appends to `pending`, then calls `send_pending`."""

    def __init__(self, context: zmq.Context, url: str, capacity_bytes: float) -> None:
        self.socket = context.socket(zmq.PUSH)
        self.socket.sndhwm, self.socket.linger, self.socket.maxmsgsize = 2, 0, 1024
        self.pending = ByteBoundedQueue(capacity_bytes)
        self.dropped_count = 0
        self._consumer_count = 0
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = self.socket.get_monitor_socket(events)
        attach_socket(self.socket, url, bind=True)

    def send_pending(self) -> bool:
        """Send what the consumers accept without blocking; return True if `pending` shrank.

        A slow consumer applies backpressure. With no consumer, the oldest messages are dropped
        and counted, so that hit finding continues.
        """
        initial_count = len(self.pending)
        try:
            while self.pending:
                self.socket.send_multipart(self.pending.oldest, zmq.NOBLOCK, copy=False)
                self.pending.pop_oldest()
        except zmq.Again:
            while self.pending.is_full and not self._has_consumer():
                self._drop_oldest()
        return len(self.pending) < initial_count

    def flush(self) -> None:
        """Send all of `pending`. If the consumer stalls, count the remainder as dropped."""
        timeout_ms = int(STALL_TIMEOUT_S * 1e3)
        while self.pending and self.socket.poll(timeout_ms, zmq.POLLOUT):
            self.send_pending()
        while self.pending:
            self._drop_oldest()
        self.socket.linger = timeout_ms

    def _drop_oldest(self) -> None:
        self.pending.pop_oldest()
        self.dropped_count += 1

    def _has_consumer(self) -> bool:
        """Count the new connections and disconnections; return True if a consumer is connected."""
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)["event"]
            change = 1 if event == zmq.EVENT_HANDSHAKE_SUCCEEDED else -1
            self._consumer_count = max(self._consumer_count + change, 0)
        return self._consumer_count > 0
