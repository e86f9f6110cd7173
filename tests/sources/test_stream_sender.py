from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import zmq

from hitfinder.config.detector import InputSettings
from hitfinder.frame import Frame, Image
from hitfinder.sources import create_protocol
from hitfinder.sources.stream_sender import send_events


@pytest.mark.parametrize("bind", [False, True])
def test_a_slow_consumer_on_a_local_socket_gets_the_last_frames(bind, frames, tmp_path_factory):
    url = f"ipc://{tmp_path_factory.mktemp('ipc')}/s"
    protocol = create_protocol("dectris-v2", InputSettings(bind=bind))
    events = [
        Frame("1", str(k), {"data": Image.from_array(frames[0].repeat(4, 0))}) for k in range(8)
    ]
    with zmq.Context() as context, context.socket(zmq.PULL) as socket, ThreadPoolExecutor() as pool:
        socket.rcvhwm, socket.rcvtimeo = 1, 30_000
        (socket.bind if bind else socket.connect)(url)
        send_future = pool.submit(send_events, events, url, protocol)
        wait([send_future], 0.3)  # long enough for a sender that does not drain to disconnect
        received = [protocol.decode(socket.recv_multipart())[0].event for _ in events]
    assert (send_future.result(), received) == (8, [event.event for event in events])
