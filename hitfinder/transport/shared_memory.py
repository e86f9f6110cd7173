"""Shared memory, through which the relay passes messages to the workers.

The relay copies each message in once, and sends a worker only the allocation's offset. The worker
reads it there. The allocation is freed once the worker has released its last view of it.
"""

import mmap
import os
import queue
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import zmq
from msgspec import Struct, msgpack

from hitfinder.interval_set import IntervalSet
from hitfinder.transport.byte_queue import ByteBoundedQueue, Message
from hitfinder.transport.receiver import POLL_INTERVAL_MS

__all__ = ["SharedMemoryDispatcher", "SharedMemoryReceiver"]

# The lowest free offset is allocated first, so only the peak usage is ever resident.
_ADDRESS_SPACE_BYTES = 2**38
_ALIGNMENT = 64
_MAX_UNACKNOWLEDGED_MESSAGES, _MAX_UNACKNOWLEDGED_BYTES = 16, 2**25  # for each worker


class _Allocation(Struct, array_like=True):
    offset: int
    size: int
    parts: list[tuple[int, int]]  # each part's offset within the allocation, and its length


class _Acknowledgement(Struct, array_like=True):
    received_count: int
    released_offsets: list[int]


_ALLOCATION_DECODER = msgpack.Decoder(_Allocation)
_ACKNOWLEDGEMENT_DECODER = msgpack.Decoder(_Acknowledgement)


@dataclass(eq=False)
class _WorkerState:
    unacknowledged: ByteBoundedQueue = field(
        default_factory=lambda: ByteBoundedQueue(_MAX_UNACKNOWLEDGED_BYTES)
    )
    allocation_sizes: dict[int, int] = field(default_factory=dict)  # by offset
    allocated_bytes: int = 0

    @property
    def has_capacity(self) -> bool:
        messages = self.unacknowledged
        return len(messages) < _MAX_UNACKNOWLEDGED_MESSAGES and not messages.is_full


class SharedMemoryDispatcher:
    """The relay's end. The caller appends to `pending`, and then calls `send_pending`.

    Workers find the memory and the socket in `directory`. Only `remove_worker` is thread-safe.
    """

    def __init__(self, context: zmq.Context, directory: Path, capacity_bytes: float) -> None:
        self.pending = ByteBoundedQueue(capacity_bytes)
        self._workers: dict[bytes, _WorkerState] = {}  # by routing id, least recently used first
        self._removed_ids: set[bytes] = set()
        self._removal_requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._allocated = IntervalSet()
        # Unlike a file in /dev/shm, a memfd has no size limit and cannot outlive a killed run.
        self._descriptor = os.memfd_create("hitfinder")
        os.ftruncate(self._descriptor, _ADDRESS_SPACE_BYTES)
        self._memory = np.frombuffer(_map_memory(self._descriptor, mmap.ACCESS_WRITE), np.uint8)
        (directory / "memory").symlink_to(f"/proc/{os.getpid()}/fd/{self._descriptor}")
        self.socket = context.socket(zmq.ROUTER)
        self.socket.linger = 0
        self.socket.bind(f"ipc://{directory}/allocations")

    @property
    def undelivered_count(self) -> int:
        """The number of messages that no worker has acknowledged."""
        workers = list(self._workers.values())
        return len(self.pending) + sum(len(worker.unacknowledged) for worker in workers)

    def list_undelivered(self) -> list[Message]:
        """Return the messages that no worker has acknowledged."""
        self._read_acknowledgements()
        queues = (*(worker.unacknowledged for worker in self._workers.values()), self.pending)
        return [message for messages in queues for message in messages]

    def remove_worker(self, serial: int) -> None:
        """Free the memory of the dead worker `serial`, and requeue its unacknowledged messages."""
        self._removal_requests.put(_get_routing_id(serial))

    def send_pending(self) -> bool:
        """Send pending messages to the least loaded workers; return True if any was sent."""
        self._read_acknowledgements()
        initial_count = len(self.pending)
        while self.pending:
            available_ids = [key for key, worker in self._workers.items() if worker.has_capacity]
            if not available_ids or not (allocation := self._copy_to_memory(self.pending.oldest)):
                break
            routing_id = min(available_ids, key=lambda key: self._workers[key].allocated_bytes)
            worker = self._workers[routing_id] = self._workers.pop(routing_id)
            worker.unacknowledged.append(self.pending.pop_oldest())
            worker.allocation_sizes[allocation.offset] = allocation.size
            worker.allocated_bytes += allocation.size
            self.socket.send_multipart([routing_id, msgpack.encode(allocation)])
        return len(self.pending) < initial_count

    def close(self) -> None:
        os.close(self._descriptor)
        del self._memory

    def _copy_to_memory(self, message: Message) -> _Allocation | None:
        """Return the allocation that now holds `message`, or None if no gap is large enough."""
        parts, size = [], 0
        for part in message:
            parts.append((size, len(part)))
            size += len(part) // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT
        gaps = self._allocated.iter_gaps(0, _ADDRESS_SPACE_BYTES)
        offset = next((start for start, stop in gaps if stop - start >= size), None)
        if offset is None:
            return None
        self._allocated.add_interval(offset, offset + size)
        for (part_offset, length), part in zip(parts, message, strict=True):
            self._memory[offset + part_offset :][:length] = np.frombuffer(part, np.uint8)
        return _Allocation(offset, size, parts)

    def _read_acknowledgements(self) -> None:
        """Free the memory that workers have released, and requeue removed workers' messages."""
        # Removals are read first and applied last, so that a worker's last acknowledgement counts.
        removed_ids = [self._removal_requests.get() for _ in range(self._removal_requests.qsize())]
        while self.socket.poll(0):
            routing_id, body = self.socket.recv_multipart()
            if routing_id in self._removed_ids:
                continue
            acknowledgement = _ACKNOWLEDGEMENT_DECODER.decode(body)
            worker = self._workers.setdefault(routing_id, _WorkerState())
            for _ in range(acknowledgement.received_count):
                worker.unacknowledged.pop_oldest()
            self._free_allocations(worker, acknowledgement.released_offsets)
        for routing_id in removed_ids:
            self._removed_ids.add(routing_id)
            worker = self._workers.pop(routing_id, _WorkerState())
            self._free_allocations(worker, list(worker.allocation_sizes))
            self.pending.prepend_all(worker.unacknowledged)

    def _free_allocations(self, worker: _WorkerState, offsets: list[int]) -> None:
        for offset in offsets:
            size = worker.allocation_sizes.pop(offset)
            worker.allocated_bytes -= size
            self._allocated.remove_interval(offset, offset + size)


class SharedMemoryReceiver:
    """The end of the worker `serial`. It has the interface of a `StreamReceiver`."""

    hang_up_count = 0
    max_buffered_messages = 0  # unacknowledged messages are in the relay's memory

    def __init__(self, context: zmq.Context, directory: Path, serial: int) -> None:
        with (directory / "memory").open("rb") as file:
            self._memory = _map_memory(file.fileno(), mmap.ACCESS_READ)
        self._released_offsets: deque[int] = deque()  # appended by the thread that drops a view
        self._socket = context.socket(zmq.DEALER)
        self._socket.routing_id, self._socket.rcvtimeo = _get_routing_id(serial), POLL_INTERVAL_MS
        self._socket.connect(f"ipc://{directory}/allocations")

    def iter_messages(self, should_stop: Callable[[], bool]) -> Iterator[list[memoryview]]:
        """Yield each message's parts, or an empty list when idle, until `should_stop()`."""
        with self._socket:
            self._send_acknowledgement(0)  # registers this worker with the dispatcher
            while not should_stop():
                yield self._receive_parts()

    def _receive_parts(self) -> list[memoryview]:
        """Return the next message as views of shared memory, or [] after the poll interval.

        Its allocation is released once the last view has been garbage-collected.
        """
        try:
            allocation = _ALLOCATION_DECODER.decode(self._socket.recv())
        except zmq.Again:
            if self._released_offsets:
                self._send_acknowledgement(0)
            return []
        self._send_acknowledgement(1)
        block = np.frombuffer(self._memory, np.uint8, allocation.size, allocation.offset)
        weakref.finalize(block, self._released_offsets.append, allocation.offset)
        view = block.data
        return [view[offset : offset + length] for offset, length in allocation.parts]

    def _send_acknowledgement(self, received_count: int) -> None:
        """Acknowledge `received_count` messages, and report the allocations released so far."""
        offsets = [self._released_offsets.popleft() for _ in range(len(self._released_offsets))]
        self._socket.send(msgpack.encode(_Acknowledgement(received_count, offsets)))


def _map_memory(descriptor: int, access: int) -> mmap.mmap:
    memory = mmap.mmap(descriptor, _ADDRESS_SPACE_BYTES, access=access)
    memory.madvise(mmap.MADV_DONTDUMP)  # a core dump would write out every unused page
    return memory


def _get_routing_id(serial: int) -> bytes:
    return b"w%d" % serial
