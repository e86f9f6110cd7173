"""The receiving end of a ZeroMQ stream."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from hitfinder.config import Config
from hitfinder.config.run import MB
from hitfinder.errors import InputError
from hitfinder.sources import StreamProtocol

__all__ = ["HANG_UP_WARNING", "POLL_INTERVAL_MS", "StreamReceiver", "attach_socket"]

HANG_UP_WARNING = (
    "the source sent a message over the size limit (live.message_mb), or violated the ZeroMQ "
    "protocol; reconnecting"
)
POLL_INTERVAL_MS = 50
# "req" uses DEALER: a REQ socket that repeats an unanswered request discards queued replies.
_SOCKET_TYPES = {"pull": zmq.PULL, "sub": zmq.SUB, "req": zmq.DEALER}
_HIGH_WATER_MARK = 2
_SUB_HIGH_WATER_MARK = 64  # for small messages: a publisher drops whatever exceeds it
_RECONNECT_CHECK_INTERVAL_S = 0.1
_DRAIN_IDLE_S = 0.3
_DRAIN_TIMEOUT_S = 3.0


def attach_socket(socket: zmq.Socket, url: str, *, bind: bool) -> None:
    """Bind `socket` to `url`, or connect it. On failure, close it and raise InputError."""
    socket.ipv6 = "[" in url
    try:
        (socket.bind if bind else socket.connect)(url)
    except zmq.ZMQError as error:
        socket.close(linger=0)
        raise InputError(
            f"cannot {'listen on' if bind else 'connect to'} {url}: "
            f"{zmq.strerror(error.errno or 0)}; "
            f"give {'a free' if bind else 'an'} address such as tcp://127.0.0.1:31001"
        ) from None


class StreamReceiver:
    """Receives from `urls` with one socket each, so that a stalled sender blocks no other."""

    def __init__(
        self, context: zmq.Context, urls: Sequence[str], config: Config, protocol: StreamProtocol
    ) -> None:
        self.hang_up_count = 0  # connections closed on an oversized or malformed message
        self._connections = [_Connection(context, url, config, protocol) for url in urls]
        self._readable: deque[_Connection] = deque()
        self.sockets = [connection.socket for connection in self._connections]
        self.max_buffered_messages = sum(c.max_buffered_messages for c in self._connections)

    def iter_messages(self, should_stop: Callable[[], bool]) -> Iterator[list[memoryview]]:
        """Yield each message's parts, and an empty list after each poll interval without one.

        A sender counts messages in transit as delivered. So once `should_stop()` is true, this
        reads on until the stream is idle, for a few seconds at most, and then closes the sockets.
        """
        last_check_time = 0.0
        while not should_stop():
            if time.monotonic() - last_check_time > _RECONNECT_CHECK_INTERVAL_S:
                last_check_time = time.monotonic()
                self.hang_up_count += sum(c.reconnect_if_needed() for c in self._connections)
            yield self._receive_parts()
        for connection in self._connections:
            connection.request = None
        deadline, idle_s = time.monotonic() + _DRAIN_TIMEOUT_S, 0.0
        while time.monotonic() < deadline and idle_s < _DRAIN_IDLE_S:
            parts = self._receive_parts()
            idle_s = 0.0 if parts else idle_s + POLL_INTERVAL_MS / 1e3
            yield parts
        self.close()

    def close(self) -> None:
        for connection in self._connections:
            if not connection.socket.closed:
                connection.close()

    def _receive_parts(self) -> list[memoryview]:
        """Return the next message's parts from any URL, or [] after the poll interval."""
        if len(self._connections) == 1:
            return self._connections[0].receive_parts()
        if not self._readable:  # round robin, which keeps a detector's modules synchronised
            sockets = zmq.select(self.sockets, [], [], POLL_INTERVAL_MS / 1e3)[0]
            self._readable.extend(c for c in self._connections if c.socket in sockets)
        return self._readable.popleft().receive_parts() if self._readable else []


class _Connection:
    """The socket for one URL."""

    def __init__(
        self, context: zmq.Context, url: str, config: Config, protocol: StreamProtocol
    ) -> None:
        socket_type = protocol.socket_type
        self._uses_requests = socket_type == "req"
        self.request = protocol.request_message if self._uses_requests else None
        self._has_pending_request = False
        self._awaits_retry = False  # disconnected, and ZeroMQ has not tried to reconnect
        self._url = url
        self._is_bound = config.input.bind
        max_bytes = int((config.live.message_mb or 0) * MB) or protocol.max_message_bytes
        queue_capacity = int(config.live.queue_mb * MB) // max_bytes if socket_type == "sub" else 0
        high_water_mark = max(min(queue_capacity, _SUB_HIGH_WATER_MARK), _HIGH_WATER_MARK)
        # ZeroMQ also holds the message that it is reading.
        self.max_buffered_messages = 1 if self._uses_requests else high_water_mark + 1
        self.socket = socket = context.socket(_SOCKET_TYPES[socket_type])
        socket.linger, socket.rcvhwm, socket.rcvtimeo = 0, high_water_mark, POLL_INTERVAL_MS
        socket.maxmsgsize = max_bytes
        # Enable TCP keepalive: a powered-off peer sends no FIN, so the socket would stay half-open.
        socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 5, 2
        socket.tcp_keepalive_cnt = 3
        if socket_type == "sub":
            socket.subscribe(b"")
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._monitor = socket.get_monitor_socket(events)
        attach_socket(socket, url, bind=self._is_bound)

    def receive_parts(self) -> list[memoryview]:
        """Return the next message's parts, or an empty list after the poll interval."""
        try:
            parts = [self.socket.recv(copy=False)]
        except zmq.Again:
            return []
        while parts[-1].more:
            parts.append(self.socket.recv(copy=False))
        self._has_pending_request = False
        self._send_request()
        if self._uses_requests and len(parts) > 1:
            del parts[0]  # the empty envelope
        return [part.buffer for part in parts]

    def reconnect_if_needed(self) -> bool:
        """Reconnect if ZeroMQ closed the connection on a bad message; return True if so.

        ZeroMQ retries a connection that the peer broke, but not one that it closed itself.
        """
        must_reconnect = self._awaits_retry
        if self.socket.poll(0):  # disconnecting would drop the queued messages
            return False
        while self._monitor.poll(0):
            must_reconnect = False
            is_disconnected = recv_monitor_message(self._monitor)["event"] == zmq.EVENT_DISCONNECTED
            self._awaits_retry = is_disconnected and not self._is_bound
            self._has_pending_request &= not is_disconnected
        if must_reconnect:
            self._awaits_retry = self._has_pending_request = False
            with suppress(zmq.ZMQError):
                self.socket.disconnect(self._url)
            self.socket.connect(self._url)
        self._send_request()
        return must_reconnect

    def close(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close()
        self.socket.close()

    def _send_request(self) -> None:
        """Send the protocol's request, if it has one and none is unanswered. This never blocks."""
        if self.request and not self._has_pending_request:
            with suppress(zmq.Again):
                self.socket.send_multipart([b"", self.request], zmq.NOBLOCK)
                self._has_pending_request = True
