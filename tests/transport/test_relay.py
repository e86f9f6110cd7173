"""The relay process: alone behind a `RelayHandle`, and as part of a daemon."""

import threading
from contextlib import closing

import pytest
import zmq

from hitfinder.config import load_config
from hitfinder.errors import OutputError
from hitfinder.transport.relay_handle import RelayHandle, SaveUndelivered, StartReceiving
from hitfinder.transport.shared_memory import SharedMemoryReceiver
from tools.faults import harness

pytestmark = pytest.mark.slow


@pytest.fixture
def forward_url(tmp_path):
    return f"ipc://{tmp_path}/writer"


def start_relay(detector, flags=None):
    relay = RelayHandle([detector.url], load_config(None, {"live.queue_mb": 1} | (flags or {})))
    relay.send(StartReceiving())
    return closing(relay)


def connect_consumer(detector, url):
    socket = detector.context.socket(zmq.PULL)
    socket.rcvhwm, socket.rcvtimeo = 1, 60_000
    socket.connect(url)
    return socket


def connect_worker(detector, relay, should_stop=lambda: False):
    return SharedMemoryReceiver(detector.context, relay.directory, 1).iter_messages(should_stop)


def wait_for_status(relay, condition):
    def check_status():
        relay.update_status()
        return condition(relay.status)

    harness.wait_until(check_status, "the relay's status")


def queue_messages(detector, relay, count):
    """Send `count` messages of two parts, which no worker receives, and return them."""
    messages = [[b"header", bytes([number]) * 100] for number in range(count)]
    for parts in messages:
        detector.socket.send_multipart(parts)
    wait_for_status(relay, lambda status: status.undelivered_count == count)
    return messages


def test_an_absent_consumer_does_not_block_the_workers(detector, forward_url):
    with start_relay(detector, {"live.forward": forward_url}) as relay:
        messages = filter(None, connect_worker(detector, relay))
        for number in range(100):
            detector.socket.send(bytes([number]) * 100_000)
            assert next(messages)[0][0] == number
        wait_for_status(relay, lambda status: status.not_forwarded_count >= 85)
        consumer, forwarded = connect_consumer(detector, forward_url), []
        while forwarded[-1:] != [99]:
            forwarded.append(consumer.recv()[0])
    assert relay.status.not_forwarded_count <= 92
    assert forwarded == list(range(relay.status.not_forwarded_count, 100))


def test_a_slow_consumer_applies_backpressure_and_gets_every_message(detector, forward_url):
    with start_relay(detector, {"live.forward": forward_url}) as relay:
        stop_requested = threading.Event()
        messages = connect_worker(detector, relay, stop_requested.is_set)
        worker = threading.Thread(target=sum, args=[map(len, messages)], daemon=True)
        worker.start()
        consumer = connect_consumer(detector, forward_url)
        detector.socket.send(b"first")
        assert consumer.recv() == b"first"
        sent_count = 0
        while detector.socket.poll(500, zmq.POLLOUT):
            detector.socket.send(sent_count.to_bytes(2) * 250_000)
            sent_count += 1
            assert sent_count < 500
        forwarded = [int.from_bytes(consumer.recv()[:2]) for _ in range(sent_count)]
        stop_requested.set()
        worker.join()
    assert (forwarded, relay.status.not_forwarded_count) == (list(range(sent_count)), 0)


def test_queued_messages_reach_a_worker_after_an_exception_in_the_relay(detector, set_fault):
    with start_relay(detector) as relay:
        expected = queue_messages(detector, relay, 5)
        set_fault("relay_error")
        wait_for_status(relay, lambda _: relay.error)
        assert not relay.is_drained
        messages = filter(None, connect_worker(detector, relay))
        assert [[bytes(part) for part in next(messages)] for _ in expected] == expected
        wait_for_status(relay, lambda status: status.is_drained)
    assert "injected relay_error" in str(relay.error)


def test_a_failure_to_save_undelivered_messages_is_an_output_error(detector, tmp_path, capfd):
    with start_relay(detector) as relay:
        queue_messages(detector, relay, 1)
        relay.send(SaveUndelivered(tmp_path / "absent", 0))
    assert isinstance(relay.error, OutputError)
    assert (relay.status.undelivered_count, relay.status.has_saved_undelivered) == (1, False)
    assert "Traceback" not in capfd.readouterr().err


def test_a_daemon_forwards_every_message_in_order(start_daemon, detector, forward_url):
    config = "[live]\nstart_wait_s = 100\n"
    daemon = start_daemon("--forward", forward_url, workers=2, config=config).wait_until_ready()
    events = [
        harness.SeriesStart("s", harness.METADATA, 200),
        *(harness.make_frame("s", event) for event in range(200)),
    ]
    messages = [
        *map(harness.PROTOCOL.encode, events),
        [b"unknown", b"format"],
        harness.PROTOCOL.encode(harness.SeriesEnd("s")),
    ]
    for parts in messages:
        detector.socket.send_multipart(parts)
    daemon.wait_for_metric("frames_total", 201)  # although no consumer is connected yet
    consumer = connect_consumer(detector, forward_url)
    assert [consumer.recv_multipart() for _ in messages] == messages
    assert daemon.stop()["faults"] == {"corrupt": 1}
    rows = harness.audit_output(daemon.output_directory)
    assert len({int(row["index"]) // 10**10 for row in rows}) == 2


def test_a_killed_relay_ends_the_run_after_the_workers_queues(
    start_daemon, detector, forward_url, set_fault
):
    set_fault("hang")
    daemon = start_daemon("--forward", forward_url).wait_until_ready()
    detector.send_series("s", 40)
    daemon.wait_for_metric("received_frames_total", 40)
    daemon.get_relay().kill()
    daemon.wait_for_log("stopping after 40 queued frames")
    set_fault("")
    assert daemon.process.wait(harness.TIMEOUT_S) == 1
    assert "the relay process died" in daemon.log_text
    assert "Traceback" not in daemon.log_text
    rows = harness.audit_output(daemon.output_directory)  # which checks that the totals balance
    assert [row["verdict"] == "hit" for row in rows] == [harness.is_hit(n) for n in range(40)]
    summary = harness.read_summary(daemon.output_directory)
    assert not summary["complete"]
    assert summary["faults"]["not_forwarded"] > 0  # no consumer had read the relay's queue


def test_messages_that_no_worker_received_are_saved_and_counted_as_lost(
    start_daemon, detector, forward_url
):
    config = "[workers]\ncrash_limit = 1\n"
    daemon = start_daemon("--forward", forward_url, config=config).wait_until_ready()
    consumer = connect_consumer(detector, forward_url)
    (worker,) = daemon.get_workers()
    worker.suspend()
    detector.send_images("s", range(30))
    expected = [consumer.recv() for _ in range(30)]  # so the relay has received them
    worker.kill()
    assert daemon.process.wait(harness.TIMEOUT_S) == 1
    paths = sorted(daemon.output_directory.glob("rejected/*"))
    assert [path.read_bytes() for path in paths] == expected
    assert harness.audit_output(daemon.output_directory) == []
    assert harness.read_summary(daemon.output_directory)["lost"] == 30


def test_a_forward_address_in_use_is_an_input_error(start_daemon, detector):
    with harness.FakeDetector() as other_server:
        daemon = start_daemon("--forward", other_server.url)
        assert daemon.process.wait(harness.TIMEOUT_S) == 2
    assert f"cannot listen on {other_server.url}" in daemon.log_text
    assert "Traceback" not in daemon.log_text
