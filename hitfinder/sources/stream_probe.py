"""Receives a few messages from a stream, for `hitfinder inspect`."""

import time
from collections.abc import Sequence

import zmq

from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame
from hitfinder.sources.events import Event
from hitfinder.sources.wire import StreamProtocol

__all__ = ["probe_stream"]

_SOCKET_TYPES = {"pull": zmq.PULL, "sub": zmq.SUB, "req": zmq.REQ}
_MAX_EVENTS = 20


def probe_stream(
    urls: Sequence[str], protocol: StreamProtocol, timeout_s: float
) -> list[Event | CorruptError]:
    """Return the events and decode errors from `urls`, up to the first frame or `timeout_s`.

    Raises InputError if nothing arrives. On a PULL or REQ stream, other consumers lose these
    messages.
    """
    assembler, events = protocol.create_assembler(len(urls)), list[Event | CorruptError]()

    def decode_messages(messages: Sequence[Sequence[bytes]]) -> None:
        for parts in messages:
            try:
                events.extend(protocol.decode(parts))
            except CorruptError as error:
                events.append(error)

    context, poller = zmq.Context(), zmq.Poller()
    try:
        for url in urls:
            poller.register(_open_socket(context, url, protocol), zmq.POLLIN)
        deadline = time.monotonic() + timeout_s
        while len(events) < _MAX_EVENTS and not any(isinstance(event, Frame) for event in events):
            if (remaining_s := deadline - time.monotonic()) <= 0:
                decode_messages(assembler.flush() if assembler else [])
                break
            for socket, _ in poller.poll(int(min(remaining_s, 1) * 1e3)):
                parts = socket.recv_multipart()
                decode_messages(assembler.add(parts) if assembler else [parts])
                if protocol.socket_type == "req" and not any(
                    isinstance(event, Frame) for event in events
                ):
                    socket.send(protocol.request_message)
    finally:
        context.destroy(linger=0)
    if not events:
        raise InputError(
            f"nothing came from {', '.join(urls)} in {timeout_s:g} s; check the address and "
            "--protocol, and that the detector is running"
        )
    return events


def _open_socket(context: zmq.Context, url: str, protocol: StreamProtocol) -> zmq.Socket:
    """Return a socket for `protocol`, connected or bound to `url`.

    A REQ socket has sent a request.
    """
    socket = context.socket(_SOCKET_TYPES[protocol.socket_type])
    socket.rcvhwm, socket.maxmsgsize, socket.sndtimeo = 1, protocol.max_message_bytes, 10_000
    socket.ipv6 = "[" in url
    if protocol.socket_type == "sub":
        socket.subscribe(b"")
    try:
        (socket.bind if protocol.settings.bind else socket.connect)(url)
        if protocol.socket_type == "req":
            socket.send(protocol.request_message)
    except zmq.ZMQError as error:
        raise InputError(
            f"cannot reach {url} ({zmq.strerror(error.errno or 0)}); "
            "give an address such as tcp://127.0.0.1:31001"
        ) from None
    return socket
