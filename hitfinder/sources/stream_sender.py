"""Sends events as a detector would."""

import fcntl
import os
import termios
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import zmq
from zmq.utils.monitor import recv_monitor_message

from hitfinder.errors import CorruptError, InputError
from hitfinder.sources.events import Event, SeriesEnd, SeriesStart
from hitfinder.sources.files.run import FileRun
from hitfinder.sources.wire import StreamProtocol

__all__ = ["iter_run_events", "send_events"]

_SENDER_SOCKET_TYPES = {"pull": zmq.PUSH, "req": zmq.REP, "sub": zmq.XPUB}
_CONNECTION_EVENTS = zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED
_SEND_HIGH_WATER_MARK = 16


def iter_run_events(
    run: FileRun, on_corrupt_frame: Callable[[CorruptError], None]
) -> Iterator[Event]:
    """Yield a SeriesStart, the frames and a SeriesEnd for each part of `run`.

    A frame that cannot be read is skipped, and its error is passed to `on_corrupt_frame`.
    """
    for part in run.parts:
        yield SeriesStart(part.series, part.metadata, part.stop - part.start)
        for index in range(part.start, part.stop):
            try:
                frame = run.read_frame(index)
            except CorruptError as error:
                on_corrupt_frame(error)
            else:
                # Most protocols carry only numbers, and a receiver looks for gaps in them.
                event = frame.event if frame.event.isdecimal() else str(index - part.start)
                yield replace(frame, series=part.series, event=event)
        yield SeriesEnd(part.series)


def send_events(
    events: Iterable[Event],
    url: str | Sequence[str],
    protocol: StreamProtocol,
    rate_hz: float | None = None,
) -> int:
    """Send `events` on `url` in `protocol`, at up to `rate_hz` frames/s; return the frame count.

    Unlike a detector, it blocks for an absent or slow consumer and drops nothing. With several
    URLs, modules are assigned to them round-robin.
    """
    with ExitStack() as drain_stack, zmq.Context() as context, ExitStack() as stack:
        urls = [url] if isinstance(url, str) else url
        sockets = [
            stack.enter_context(context.socket(_SENDER_SOCKET_TYPES[protocol.socket_type]))
            for _ in urls
        ]
        monitors = [
            stack.enter_context(socket.get_monitor_socket(_CONNECTION_EVENTS))
            for socket, endpoint in zip(sockets, urls, strict=True)
            if endpoint.startswith("ipc://")
        ]
        for socket, endpoint in zip(sockets, urls, strict=True):
            _bind_or_connect(socket, endpoint, protocol)
        if protocol.socket_type == "sub":
            for socket in sockets:
                socket.recv()  # the first subscription
        sent_count, start_time = 0, None
        for port, parts, frame_count in protocol.encode_events(events):
            socket = sockets[port % len(sockets)]
            if rate_hz and start_time is not None and frame_count:
                time.sleep(max(start_time + sent_count / rate_hz - time.monotonic(), 0))
            if protocol.socket_type == "req":
                socket.recv_multipart()
            socket.send_multipart(parts, copy=False)
            start_time = start_time or time.monotonic()
            sent_count += frame_count
        for socket in sockets:
            socket.linger = -1  # flush on close, but only after a complete run
            socket.disable_monitor()
        for monitor in monitors:
            for descriptor in _get_open_descriptors(monitor):
                with suppress(OSError):  # the receiver has just disconnected
                    drain_stack.callback(_close_after_drain, os.dup(descriptor))
    return sent_count


def _get_open_descriptors(monitor: zmq.Socket) -> set[int]:
    """Return the file descriptors of the connections that `monitor` reports as still open."""
    descriptors: set[int] = set()
    while monitor.poll(0):
        event = recv_monitor_message(monitor)
        is_disconnected = event["event"] == zmq.EVENT_DISCONNECTED
        (descriptors.discard if is_disconnected else descriptors.add)(int(event["value"]))
    return descriptors


def _close_after_drain(descriptor: int) -> None:
    """Close the ipc connection `descriptor` once the receiver has read everything from it.

    A receiver whose queue is full drops its unread data when the sender disconnects.
    """
    with suppress(OSError):  # only Linux reports the unread byte count
        while any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))):
            time.sleep(0.01)
    os.close(descriptor)


def _bind_or_connect(socket: zmq.Socket, url: str, protocol: StreamProtocol) -> None:
    """Configure `socket`, and bind it to `url`, or connect if the receiver of `protocol` binds."""
    socket.ipv6, socket.immediate = "[" in url, True
    socket.linger, socket.sndhwm, socket.maxmsgsize = 0, _SEND_HIGH_WATER_MARK, 1024
    if protocol.socket_type == "sub":
        socket.setsockopt(zmq.XPUB_NODROP, 1)
    try:
        (socket.connect if protocol.settings.bind else socket.bind)(url)
    except zmq.ZMQError as error:
        raise InputError(
            f"cannot send on {url} ({zmq.strerror(error.errno or 0)}); "
            "choose a free address such as tcp://127.0.0.1:31001"
        ) from None
