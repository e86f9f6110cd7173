"""The relay process: one receiver in front of the workers. It reads no pixels.

It serves `--forward`, and sources that the workers cannot divide among their own sockets. Only a
single receiver can assemble a frame's modules, or forward a series' messages in their order.
`RelayHandle` starts and controls it.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NoReturn

import zmq

from hitfinder import sources
from hitfinder.config.run import MB
from hitfinder.errors import HitfinderError, format_exception
from hitfinder.store.rejected import RejectedMessageWriter
from hitfinder.transport.byte_queue import Message
from hitfinder.transport.channel import MessageChannel
from hitfinder.transport.forwarder import STALL_TIMEOUT_S, Forwarder
from hitfinder.transport.process import exit_with_parent
from hitfinder.transport.receiver import POLL_INTERVAL_MS, StreamReceiver
from hitfinder.transport.relay_handle import (
    CloseRelay,
    RelayCommand,
    RelayFailed,
    RelayJob,
    RelayStatus,
    RemoveWorker,
    SaveUndelivered,
    StartReceiving,
    StopReceiving,
)
from hitfinder.transport.shared_memory import SharedMemoryDispatcher

__all__ = ["main"]

_MODULE_TIMEOUT_S = 1.0  # of idle time, after which a frame is passed on without its late modules
_STATUS_INTERVAL_S = 0.05


class _Relay:
    """The main thread moves messages. Two more read commands and send the status."""

    def __init__(self, job: RelayJob, channel: MessageChannel) -> None:
        self._job = job
        self._channel = channel
        self._protocol = sources.create_protocol(job.config.input.protocol, job.config.input)
        self._context = zmq.Context(io_threads=min(len(job.urls), 4) + 1)
        capacity_bytes, forward_url = job.config.live.queue_mb * MB, job.config.live.forward
        self._dispatcher = SharedMemoryDispatcher(self._context, job.directory, capacity_bytes)
        self._forwarder = (
            Forwarder(self._context, forward_url, capacity_bytes) if forward_url else None
        )
        self._receiver: StreamReceiver | None = None
        self._is_drained = self._has_saved_undelivered = False
        self._save_request: SaveUndelivered | None = None
        self._status_lock = threading.Lock()
        self._started, self._stopping, self._closing = (threading.Event() for _ in range(3))

    def run(self) -> None:
        """Relay the stream between the start and stop commands, drain it, and wait to close."""
        self._send_status()
        threading.Thread(target=self._read_commands, daemon=True).start()
        threading.Thread(target=self._send_status_periodically, daemon=True).start()
        self._started.wait()
        if not self._stopping.is_set():
            with _report_errors(self._channel):  # the queued messages are still delivered
                self._receive_stream()
        while self._dispatcher.undelivered_count and not self._closing.is_set():
            self._dispatcher.socket.poll(POLL_INTERVAL_MS)
            self._dispatcher.send_pending()
        self._is_drained = True
        if self._forwarder:
            self._forwarder.flush()
        self._closing.wait()  # a worker that is starting needs this process to map the memory
        if self._save_request:
            with _report_errors(self._channel):
                self._save_undelivered(self._save_request)
        self._context.destroy()
        self._send_status()

    def _save_undelivered(self, request: SaveUndelivered) -> None:
        """Save the messages that no worker acknowledged in rejected/, as `request` says."""
        writer = RejectedMessageWriter.from_config(
            request.output_directory, self._job.config.output
        )
        for index, parts in enumerate(self._dispatcher.list_undelivered(), request.first_index):
            writer.write_message(index, parts)
        self._has_saved_undelivered = True

    def _read_commands(self) -> None:
        """Apply the supervisor's commands until `CloseRelay` or its exit, then signal shutdown."""
        while not isinstance(command := self._channel.receive_message(), CloseRelay | None):
            match command:
                case StartReceiving():
                    self._started.set()
                case StopReceiving():
                    self._stopping.set()
                    self._started.set()
                case RemoveWorker(serial):
                    self._dispatcher.remove_worker(serial)
                case SaveUndelivered():
                    self._save_request = command
        for event in (self._closing, self._stopping, self._started):
            event.set()

    def _send_status_periodically(self) -> None:
        while not self._closing.wait(_STATUS_INTERVAL_S):
            self._send_status()

    def _send_status(self) -> None:
        with self._status_lock:
            status = RelayStatus(
                hang_up_count=self._receiver.hang_up_count if self._receiver else 0,
                not_forwarded_count=self._forwarder.dropped_count if self._forwarder else 0,
                forward_queue_count=len(self._forwarder.pending) if self._forwarder else 0,
                undelivered_count=self._dispatcher.undelivered_count,
                is_drained=self._is_drained,
                has_saved_undelivered=self._has_saved_undelivered,
            )
            self._channel.send(status)

    def _receive_stream(self) -> None:
        urls, config = self._job.urls, self._job.config
        self._receiver = StreamReceiver(self._context, urls, config, self._protocol)
        with closing(self._receiver):
            self._relay_messages(self._receiver)

    def _relay_messages(self, receiver: StreamReceiver) -> None:
        """Forward, assemble and dispatch messages until a stop, then flush the assembler."""
        assembler = self._protocol.create_assembler(len(self._job.urls))
        last_message_time = time.monotonic()
        for parts in receiver.iter_messages(self._stopping.is_set):
            if parts:
                last_message_time = time.monotonic()
                if self._forwarder:
                    self._forwarder.pending.append(parts)
                self._dispatch_messages(assembler.add(parts) if assembler else [parts], receiver)
            elif assembler and time.monotonic() - last_message_time > _MODULE_TIMEOUT_S:
                self._dispatch_messages(assembler.flush(), receiver)
            else:
                self._dispatch_messages([], receiver)
        self._dispatch_messages(assembler.flush() if assembler else [], receiver)

    def _dispatch_messages(self, messages: Sequence[Message], receiver: StreamReceiver) -> None:
        """Queue `messages` and send; return once `receiver` has more and no queue is full."""
        dispatcher, forwarder = self._dispatcher, self._forwarder
        outputs = [output for output in (dispatcher, forwarder) if output]
        for message in messages:
            dispatcher.pending.append(message)
        last_progress_time = time.monotonic()
        while not self._closing.is_set():
            if sum(output.send_pending() for output in outputs):
                last_progress_time = time.monotonic()
            if not any(output.pending for output in outputs):
                return
            is_full = any(output.pending.is_full for output in outputs)
            inputs = [] if is_full else [socket for socket in receiver.sockets if not socket.closed]
            blocked = [forwarder.socket] if forwarder and forwarder.pending else []
            readable, writable, _ = zmq.select(
                [dispatcher.socket, *inputs], blocked, [], POLL_INTERVAL_MS / 1e3
            )
            if self._stopping.is_set() and time.monotonic() - last_progress_time > STALL_TIMEOUT_S:
                return
            if not (is_full or writable or readable == [dispatcher.socket]):
                return


@contextmanager
def _report_errors(channel: MessageChannel) -> Iterator[None]:
    """Send an exception in the `with` block to the supervisor on `channel`, and suppress it."""
    try:
        yield
    except HitfinderError as error:
        channel.send(RelayFailed(str(error), error.exit_code))
    except Exception as error:  # noqa: BLE001  # a bug must not lose the queued messages
        traceback.print_exc()
        message = f"the relay failed ({format_exception(error)}); see the log above"
        channel.send(RelayFailed(message, HitfinderError.exit_code))


def main(descriptor: int) -> NoReturn:
    """Run the relay, controlled through the socket `descriptor`, and exit the process."""
    exit_with_parent()
    channel = MessageChannel(descriptor, RelayCommand)
    try:
        with _report_errors(channel):
            if job := channel.receive_message():
                _Relay(job, channel).run()
    finally:
        os._exit(0)  # a normal exit would block on the open sockets


if __name__ == "__main__":
    main(int(sys.argv[1]))
