"""Stream samples over a loopback socket. The baseline reader uses fixed pixel offsets."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import zmq

from hitfinder import codec
from hitfinder.config.detector import InputSettings
from hitfinder.detector.setup import Metadata
from hitfinder.frame import Frame, Image
from hitfinder.sources.events import Event, SeriesStart
from hitfinder.sources.samples.sample import SourceSample
from hitfinder.sources.wire import create_protocol

__all__ = ["open_stream_sample"]

_PULSES_PER_TRAIN = 8
_MODULE_COUNT = 16


@contextmanager
def open_stream_sample(name: str, frames: np.ndarray, directory: Path) -> Iterator[SourceSample]:
    """Yield a sample that sends and receives `frames` in the protocol `name`.

    `directory` is unused.
    """
    settings = InputSettings(axes=("module", "fs", "ss", "frame") if name == "karabo" else None)
    images = [codec.encode(pixels) for pixels in frames]
    events: list[Event] = [SeriesStart("1", Metadata(modules=(_MODULE_COUNT,)), len(frames))]
    for index, image in enumerate(images):
        fields = {"train_id": index // _PULSES_PER_TRAIN, "pulse_id": index % _PULSES_PER_TRAIN}
        events.append(Frame("1", str(index), {"data": image}, fields))
    messages = [parts for _, parts, _ in create_protocol(name, settings).encode_events(events)]
    with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        sender.linger = 0
        port = sender.bind_to_random_port("tcp://127.0.0.1")
        with context.socket(zmq.PULL) as receiver:
            receiver.connect(f"tcp://127.0.0.1:{port}")

            def receive_messages() -> Iterator[list[memoryview]]:
                for parts in messages:
                    sender.send_multipart(parts, copy=False)
                    yield [part.buffer for part in receiver.recv_multipart(copy=False)]

            def read_frames() -> Iterator[np.ndarray]:
                decoder = create_protocol(name, settings)
                assembler = decoder.create_assembler(1)
                for parts in receive_messages():
                    for joined in assembler.add(parts) if assembler else [parts]:
                        decoded = decoder.decode(joined)
                        yield from (
                            codec.decode(event.image)
                            for event in decoded
                            if isinstance(event, Frame)
                        )

            yield SourceSample(
                read_frames, lambda: _decode_baseline(name, receive_messages(), images)
            )


def _decode_baseline(
    name: str, messages: Iterator[list[memoryview]], images: list[Image]
) -> Iterator[np.ndarray]:
    """Yield the pixels of `messages` in the protocol `name`, without parsing or validation.

    `images` are the frames that were sent, which give the shape, the type and DECTRIS's payload.
    """
    shape, dtype = images[0].shape, images[0].dtype
    if name == "karabo":
        for parts in messages:
            train = np.frombuffer(parts[-1], dtype).reshape(
                _MODULE_COUNT, shape[1], shape[0] // _MODULE_COUNT, -1
            )
            yield from np.ascontiguousarray(train.transpose(3, 0, 2, 1)).reshape(-1, *shape)
    elif name == "sls":
        modules: list[np.ndarray] = []
        for parts in messages:
            modules.append(np.frombuffer(parts[1], dtype).reshape(-1, shape[1]))
            if sum(map(len, modules)) == shape[0]:
                yield np.concatenate(modules) if len(modules) > 1 else modules[0]
                modules = []
    elif name == "lclstreamer":
        for parts in messages:
            with h5py.File(io.BytesIO(parts[0])) as file:
                yield file["data"][0]
    else:
        next(messages)  # the start
        yield from (codec.decode(image) for _, image in zip(messages, images, strict=True))
