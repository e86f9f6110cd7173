"""The link between daemons on several hosts that pull from one detector.

Each message of a series reaches only one daemon, so they publish starts, ends and event ids.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence

import msgspec
import zmq

from hitfinder.errors import CorruptError
from hitfinder.frame import MAX_PIXELS
from hitfinder.serialization import deserialize, serialize
from hitfinder.transport.receiver import attach_socket
from hitfinder.transport.series_messages import EventsReceived, SeriesEnded, SeriesStarted

__all__ = ["PeerLink"]

PeerMessage = SeriesStarted | SeriesEnded | EventsReceived

_MAX_MESSAGES_PER_POLL = 1000


class _Envelope(msgspec.Struct):
    sender: str
    message: PeerMessage = msgspec.field(name="news")


class PeerLink:
    """Publishes at `link_url` and subscribes to `peer_urls`.

    A peer that connects is sent the start messages that `get_active_starts` returns.
    """

    def __init__(
        self,
        link_url: str,
        peer_urls: Sequence[str],
        get_active_starts: Callable[[], list[SeriesStarted]],
    ) -> None:
        # A daemon ignores its own messages, so that every host can use the same `peer_urls`.
        self._sender_id = secrets.token_hex(8)
        self._get_active_starts = get_active_starts
        self._context = zmq.Context()
        try:
            self._publisher = self._context.socket(zmq.XPUB)
            self._publisher.xpub_verbose, self._publisher.maxmsgsize = True, 1024
            attach_socket(self._publisher, link_url, bind=True)
            self._subscriber = self._context.socket(zmq.SUB)
            self._subscriber.maxmsgsize = MAX_PIXELS + 2**20  # a start message and its mask
            self._subscriber.subscribe(b"")
            for url in peer_urls:
                attach_socket(self._subscriber, url, bind=False)
        except BaseException:
            self.close()
            raise

    def send(self, message: PeerMessage) -> None:
        self._publisher.send(serialize(_Envelope(self._sender_id, message)))

    def poll_messages(self) -> Iterator[PeerMessage | CorruptError]:
        """Yield the peers' queued messages, and a CorruptError for each that does not decode."""
        has_new_subscriber = False
        while self._publisher.poll(0):
            has_new_subscriber |= self._publisher.recv().startswith(b"\x01")
        for started in self._get_active_starts() if has_new_subscriber else ():
            self.send(started)
        for _ in range(_MAX_MESSAGES_PER_POLL):
            if not self._subscriber.poll(0):
                return
            try:
                envelope = deserialize(self._subscriber.recv(), _Envelope)
            except (msgspec.MsgspecError, ValueError, TypeError, RecursionError) as error:
                yield CorruptError(f"a message on the link is not from hitfinder: {error}")
                continue
            if envelope.sender != self._sender_id:
                yield envelope.message

    def close(self) -> None:
        self._context.destroy(linger=500)
