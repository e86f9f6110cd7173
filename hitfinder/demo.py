"""A simulated detector, the daemon and storage, connected over loopback."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, cycle, islice
from pathlib import Path

import zmq
from msgspec.structs import replace

from hitfinder.config import Config
from hitfinder.config.run import IndexingSettings
from hitfinder.frame import Frame
from hitfinder.monitor.counters import RunCounters
from hitfinder.run.controls import RunControls
from hitfinder.run.live import run_live
from hitfinder.run.summary import Summary
from hitfinder.sources.events import SeriesEnd, SeriesStart
from hitfinder.sources.wire.values import Fields

__all__ = ["run_demo"]

_DISTINCT_FRAME_COUNT = 400  # sent cyclically, since rendering is slower than classifying
_GROUPS = ("pump on", "pump off")
_PULSES_PER_TRAIN = 30


def run_demo(
    output_directory: Path,
    frame_count: int | None,
    rate_hz: float,
    config: Config,
    controls: RunControls,
) -> Summary:
    """Send `frame_count` simulated frames at `rate_hz` through `live`, and return its summary.

    If `frame_count` is None, run until `controls` requests a stop. The daemon uses `config`, and
    writes to `output_directory`.
    """
    show_progress = controls.on_progress
    fields = {name: f"user_data/{name}" for name in ("group", "pulse")}
    indexing = IndexingSettings(_write_cell_file(output_directory))
    config = replace(config, input=replace(config.input, fields=fields), indexing=indexing)
    with (
        zmq.Context() as context,
        context.socket(zmq.PUSH) as socket,
        ThreadPoolExecutor(1) as executor,
    ):
        socket.linger, socket.sndhwm, socket.maxmsgsize = 0, 16, 1024
        url = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        detector = _SimulatedDetector(socket, controls)
        send_future = executor.submit(detector.send_series, frame_count, rate_hz)

        def on_progress(counters: RunCounters) -> None:
            counters.expected = frame_count
            detector.is_armed |= counters.is_ready
            if send_future.done() and not controls.stop_count:
                send_future.result()
                controls.request_stop()  # the run then drains the socket until it is idle
            show_progress(counters)

        controls.on_progress = on_progress
        try:
            return run_live([url], output_directory, config, controls=controls)
        finally:
            controls.request_stop()


def _write_cell_file(output_directory: Path) -> Path:
    """Write the simulated crystals' cell in `output_directory`, and return its path."""
    from hitfinder.indexing import create_unit_cell, format_cell_file
    from hitfinder.learn.simulate.experiment import Sample
    from hitfinder.store.file_io import translate_write_errors

    path = output_directory.absolute() / "demo.cell"
    with translate_write_errors(path):
        output_directory.mkdir(parents=True, exist_ok=True)
        path.write_text(format_cell_file(create_unit_cell(Sample().cell, "tetragonal")))
    return path


class _SimulatedDetector:
    """Sends a series on `socket` once `is_armed` is set, unless `controls` requests a stop."""

    def __init__(self, socket: zmq.Socket, controls: RunControls) -> None:
        self.is_armed = False
        self._socket = socket
        self._controls = controls

    def send_series(self, frame_count: int | None, rate_hz: float) -> None:
        """Send `frame_count` frames (None: unlimited) at `rate_hz` in DECTRIS stream version 2."""
        from hitfinder.codec import encode
        from hitfinder.learn.simulate import simulate_demo_run
        from hitfinder.sources import create_protocol

        protocol = create_protocol("dectris-v2")
        metadata, shots = simulate_demo_run(0)
        images = map(
            encode, islice(shots, min(frame_count or _DISTINCT_FRAME_COUNT, _DISTINCT_FRAME_COUNT))
        )
        prerendered = []
        while not self.is_armed and not self._controls.stop_count:  # render while the workers start
            if image := next(images, None):
                prerendered.append(image)
            else:
                time.sleep(0.02)
        series = f"demo-{secrets.token_hex(4)}"
        self._send_message(protocol.encode(SeriesStart(series, metadata, frame_count)))
        next_send_time = time.monotonic()
        for index, image in enumerate(islice(cycle(chain(prerendered, images)), frame_count)):
            if self._controls.stop_count:
                return
            time.sleep(max(next_send_time - time.monotonic(), 0))
            next_send_time = max(next_send_time, time.monotonic() - 0.1) + 1 / rate_hz
            fields: Fields = {"group": _GROUPS[index % 2], "pulse": index % _PULSES_PER_TRAIN}
            self._send_message(
                protocol.encode(Frame(series, str(index), {"threshold_1": image}, fields))
            )
        self._send_message(protocol.encode(SeriesEnd(series)))

    def _send_message(self, parts: list[bytes]) -> None:
        """Send `parts` when the socket is writable, or drop them if a stop is requested first."""
        while not self._controls.stop_count:
            if self._socket.poll(100, zmq.POLLOUT):
                self._socket.send_multipart(parts, copy=False)
                return
