"""`StreamReceiver` on a request and reply stream."""

from contextlib import closing

import pytest
import zmq

from hitfinder.config import Config
from hitfinder.sources import create_protocol
from hitfinder.transport.receiver import StreamReceiver
from tools.faults import harness


@pytest.fixture
def bridge():
    with harness.FakeDetector(zmq.REP) as bridge:
        yield bridge


@pytest.fixture
def receiver(bridge):
    protocol = create_protocol("karabo")
    with closing(StreamReceiver(bridge.context, [bridge.url], Config(), protocol)) as receiver:
        yield receiver


def receive_request(bridge, messages):
    harness.wait_until(lambda: not next(messages) and bridge.socket.poll(0), "a request")
    return bridge.socket.recv_multipart()


def exchange_message(bridge, messages, parts):
    """Reply with `parts`, and return what `messages` yields."""
    bridge.socket.send_multipart(parts)
    return [bytes(part) for part in harness.wait_until(lambda: next(messages), "the reply")]


def test_a_late_reply_is_received_and_followed_by_a_request(bridge, receiver):
    messages, parts = receiver.iter_messages(lambda: False), [b"header", b"", b"pixels"]
    assert receive_request(bridge, messages) == [b"next"]
    assert [next(messages) for _ in range(10)] == [[]] * 10
    assert exchange_message(bridge, messages, parts) == parts
    assert receive_request(bridge, messages) == [b"next"]


def test_a_request_is_repeated_after_the_server_restarts_without_replying(bridge, receiver):
    messages = receiver.iter_messages(lambda: False)
    receive_request(bridge, messages)
    bridge.restart_socket()
    assert receive_request(bridge, messages) == [b"next"]
    assert exchange_message(bridge, messages, [b"pixels"]) == [b"pixels"]
    assert receiver.hang_up_count == 0
