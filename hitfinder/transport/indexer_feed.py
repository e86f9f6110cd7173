"""Serving kept frames to a running indexamajig, in the ZeroMQ and MsgPack form that it reads.

Workers submit frames still compressed, and never block. A frame is decoded only on request, so a
slow or absent indexer costs a bounded queue and nothing else.
"""

import tempfile
import threading
import time
from contextlib import suppress
from math import nan

import numpy as np
import zmq
from msgspec import Struct, msgpack

from hitfinder.codec import decode
from hitfinder.detector.setup import EV_ANGSTROM, Setup, to_positive_float
from hitfinder.frame import Encoding, Image, Judgement
from hitfinder.serialization import deserialize, serialize
from hitfinder.store.rows import Row
from hitfinder.store.writer import StorageTarget
from hitfinder.transport.byte_queue import ByteBoundedQueue, Message
from hitfinder.transport.receiver import POLL_INTERVAL_MS, attach_socket

__all__ = [
    "DATA_KEY",
    "NOT_SERVED_WARNING",
    "PEAKS_KEY",
    "IndexerClient",
    "IndexerServer",
    "get_beam_values",
]

DATA_KEY, PEAKS_KEY = "detector_data", "peak_list"
NOT_SERVED_WARNING = (
    "the live indexer is slow or absent, so some kept frames reach it only in files"
)
_HIGH_WATER_MARK = 32
_DRAIN_TIMEOUT_S = 5.0  # at shutdown, for an indexer that still sends requests
_DRAIN_IDLE_S = 1.0


class _FrameHeader(Struct):
    shape: tuple[int, int]
    dtype: np.dtype
    encoding: Encoding
    peaks: np.ndarray
    values: dict[str, int | float | str]


def get_beam_values(setup: Setup) -> dict[str, float]:
    """Return the photon energy and the distance of `setup`, where known, by their message keys.

    They are sent with every frame, because they can change between series.
    """
    energy_ev = EV_ANGSTROM / setup.wavelength_a if setup.wavelength_a else None
    values = {"photon_energy_ev": energy_ev, "distance_m": setup.distance_m}
    return {name: value for name, value in values.items() if value}


class IndexerClient:
    """A worker's connection to the `IndexerServer` whose `submit_url` is `url`."""

    def __init__(self, url: str) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PUSH)
        self._socket.sndhwm, self._socket.linger = _HIGH_WATER_MARK, 1000
        self._socket.connect(url)

    def submit_frame(
        self, row: Row, image: Image, judgement: Judgement, target: StorageTarget
    ) -> bool:
        """Queue `image` with its peaks and mask; return False if the socket's queue is full."""
        values = row.fields | {
            name: to_positive_float(row.fields.get(name)) or default
            for name, default in get_beam_values(target.context.setup).items()
        }
        values |= {"index": str(row.index), "series": row.series, "event": row.event}
        values |= {"verdict": row.verdict.value, "file": row.file, "slot": row.slot}
        header = _FrameHeader(image.shape, image.dtype, image.encoding, judgement.peaks, values)
        try:
            parts = [serialize(header), image.data, target.mask_record.mask]
            self._socket.send_multipart(parts, zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return False
        return True

    def close(self) -> None:
        self._context.destroy()


class IndexerServer(threading.Thread):
    """Answers each request at `url` with the oldest queued frame.

    Above `capacity_bytes` it drops the oldest frames, and counts them in `not_served_count`.
    """

    def __init__(self, url: str, capacity_bytes: float) -> None:
        super().__init__(name="indexer", daemon=True)
        self.not_served_count = 0
        self._frames = ByteBoundedQueue(capacity_bytes)
        self._closing = threading.Event()
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="hitfinder-")
        self.submit_url = f"ipc://{self._temporary_directory.name}/frames"
        self._context = zmq.Context()
        self._frame_socket = self._context.socket(zmq.PULL)
        self._frame_socket.rcvhwm = _HIGH_WATER_MARK
        self._frame_socket.bind(self.submit_url)
        self._request_socket = socket = self._context.socket(zmq.ROUTER)
        socket.router_mandatory, socket.maxmsgsize, socket.sndhwm = True, 1024, 2
        socket.linger = int(_DRAIN_TIMEOUT_S * 1e3)
        try:
            attach_socket(socket, url, bind=True)
        except BaseException:
            self.close()
            raise
        self.start()

    def close(self) -> None:
        self._closing.set()
        if self.ident:
            self.join()
        self._context.destroy()
        self._temporary_directory.cleanup()

    def run(self) -> None:
        """Serve until `close`, drain briefly, and count the remaining frames as not served."""
        while not self._closing.is_set():
            self._poll_sockets(POLL_INTERVAL_MS / 1e3)
        deadline = time.monotonic() + _DRAIN_TIMEOUT_S
        self._poll_sockets(0)
        while self._frames and time.monotonic() < deadline and self._poll_sockets(_DRAIN_IDLE_S):
            pass
        self.not_served_count += len(self._frames)

    def _poll_sockets(self, timeout_s: float) -> bool:
        """Answer a request and queue new frames; return False if `timeout_s` passed without either.

        A request stays unread until there is a frame for it.
        """
        sockets = [self._frame_socket, *([self._request_socket] if self._frames else [])]
        readable = zmq.select(sockets, [], [], timeout_s)[0]
        if self._request_socket in readable:
            envelope = self._request_socket.recv_multipart()[:-1]
            with suppress(zmq.ZMQError):  # that client disconnected, so the frame stays queued
                reply = _encode_reply(self._frames.oldest)
                self._request_socket.send_multipart([*envelope, reply], zmq.NOBLOCK, copy=False)
                self._frames.pop_oldest()
        for _ in range(_HIGH_WATER_MARK):
            if not self._frame_socket.poll(0):
                break
            parts = self._frame_socket.recv_multipart(copy=False)
            self._frames.append([part.buffer for part in parts])
            while self._frames.is_full:
                self._frames.pop_oldest()
                self.not_served_count += 1
        return bool(readable)


def _encode_reply(message: Message) -> bytes:
    """Convert a `message` from `IndexerClient` to the MsgPack map that indexamajig reads."""
    packed_header, data, mask = message
    header = deserialize(packed_header, _FrameHeader)
    # CrystFEL reads no unsigned type and no mask from a message, but takes NaN for a bad pixel.
    pixels = decode(Image(header.shape, header.dtype, header.encoding, data)).astype("<f4")
    pixels[decode(Image(header.shape, np.dtype("<u2"), Encoding.BSLZ4, mask)) != 0] = nan
    reply: dict[str, object] = dict(header.values)
    reply[DATA_KEY] = {"type": "<f4", "shape": header.shape, "data": pixels.data.cast("B")}
    reply[PEAKS_KEY] = {name: header.peaks[name].tolist() for name in ("fs", "ss", "intensity")}
    # CrystFEL matches the first key that is a prefix of the requested one, so longer keys go first.
    return msgpack.encode({key: reply[key] for key in sorted(reply, key=len, reverse=True)})
