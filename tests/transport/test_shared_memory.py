from contextlib import closing

import numpy as np
import pytest

from hitfinder.transport.shared_memory import SharedMemoryDispatcher, SharedMemoryReceiver
from tools.faults import harness


@pytest.fixture
def dispatcher(tmp_path, detector):
    with closing(SharedMemoryDispatcher(detector.context, tmp_path, 1e6)) as dispatcher:
        yield dispatcher


@pytest.fixture
def connect_worker(tmp_path, detector, dispatcher):
    """A function that returns the message iterator of the worker with a given serial."""
    return lambda serial: SharedMemoryReceiver(detector.context, tmp_path, serial).iter_messages(
        lambda: False
    )


def queue_message(dispatcher, *parts):
    dispatcher.pending.append([memoryview(part) for part in parts])


def receive_message(dispatcher, messages):
    def send_and_receive():
        dispatcher.send_pending()
        return next(messages)

    return harness.wait_until(send_and_receive, "a message")


def test_the_parts_of_a_message_arrive_unchanged(dispatcher, connect_worker):
    parts = [b"header", b"", bytes(range(256)) * 100]
    queue_message(dispatcher, *parts)
    assert [bytes(part) for part in receive_message(dispatcher, connect_worker(1))] == parts


def test_memory_is_reused_only_after_its_last_view_is_released(dispatcher, connect_worker):
    messages = connect_worker(1)
    queue_message(dispatcher, b"header", b"first" * 1000)
    retained_view = receive_message(dispatcher, messages)[1][5:]
    addresses = set()
    for number in range(40):
        queue_message(dispatcher, bytes([number]) * 9000)
        (part,) = receive_message(dispatcher, messages)
        assert bytes(part) == bytes([number]) * 9000
        addresses.add(np.frombuffer(part, np.uint8).ctypes.data)
    assert bytes(retained_view) == b"first" * 999
    assert len(addresses) < 20


def test_a_dead_workers_unacknowledged_messages_go_to_its_replacement(dispatcher, connect_worker):
    first_worker = connect_worker(1)
    for number in range(5):
        queue_message(dispatcher, bytes([number]))
    assert receive_message(dispatcher, first_worker)[0][0] == 0
    harness.wait_until(lambda: len(dispatcher.list_undelivered()) == 4, "the acknowledgement")
    dispatcher.remove_worker(1)
    replacement = connect_worker(2)
    assert [receive_message(dispatcher, replacement)[0][0] for _ in range(4)] == [1, 2, 3, 4]
