import io

import bitshuffle
import cbor2
import h5py
import hdf5plugin
import numpy as np
import pytest

from hitfinder.config.detector import InputSettings
from hitfinder.errors import CorruptError
from hitfinder.sources import create_protocol
from hitfinder.sources.events import SeriesEnd

TIMESTAMP = 1_100_000_000 << 32


def make_hdf5_message(write_content):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        write_content(file)
    return [buffer.getvalue()]


def decode_message(parts, **settings):
    return create_protocol("lclstreamer", InputSettings(**settings)).decode(parts)


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "gzip"}, hdf5plugin.Bitshuffle(), hdf5plugin.Zfp(reversible=True)],
)
def test_a_batch_is_split_into_events(options, frames, stack_pixels):
    data = frames.astype(np.float32).reshape(6, 2, 16, 24)

    def write_content(file):
        file.create_dataset("data", data=data, chunks=(1, 2, 16, 24), **options)
        file["timestamp"], file["evr/laser"] = (
            TIMESTAMP + np.arange(6, dtype="u8"),
            np.arange(6) % 2,
        )

    start, *events = decode_message(
        make_hdf5_message(write_content), fields={"group": "/evr/laser"}
    )
    np.testing.assert_array_equal(stack_pixels(events), frames)
    assert start.metadata.modules == (2,)
    assert (events[3].event, events[3].fields["group"]) == (str(TIMESTAMP + 3), 1)


def test_frames_are_found_and_get_distinct_ids_without_timestamps(frames):
    _, *events = decode_message(make_hdf5_message(lambda file: file.update({"epix/calib": frames})))
    assert len({frame.event for frame in events}) == 6


def test_a_message_cannot_read_this_machines_files(write_hdf5, frames):
    local = write_hdf5("local.h5", {"data": frames})
    layout = h5py.VirtualLayout(frames.shape, frames.dtype)
    layout[:] = h5py.VirtualSource(local, "data", frames.shape)
    for write_content in (
        lambda file: file.update(data=h5py.ExternalLink(local, "/data")),
        lambda file: file.create_virtual_dataset("data", layout),
        lambda file: file.create_dataset("data", (1, 16, 16), "u1", external=str(local)),
    ):
        with pytest.raises(CorruptError, match=r"has links|refers to other files"):
            decode_message(make_hdf5_message(write_content))


@pytest.mark.parametrize("chunks", [None, (1, 16, 16)])
@pytest.mark.parametrize("shape", [(1, 16, 16), (5000, 4000, 4000)])
def test_a_small_message_cannot_claim_pixels(shape, chunks):
    with pytest.raises(CorruptError):
        decode_message(
            make_hdf5_message(lambda file: file.create_dataset("data", shape, "f4", chunks=chunks))
        )


def make_simplon_messages(data):
    image = {"type": "image", "run": "355", "dtype": data.dtype.name, "timestamp": TIMESTAMP}
    image["compressed_data"] = bitshuffle.compress_lz4(data, 4096).tobytes()
    start = {"type": "start", "run_number": "355", "shape": "x".join(map(str, data.shape))}
    stop = {"type": "stop", "run": "355"}
    return [[letter + cbor2.dumps(m)] for letter, m in ((b"c", start), (b"m", image), (b"c", stop))]


@pytest.mark.parametrize("dtype", ["i8", "f8", "u2"])
@pytest.mark.parametrize("shape", [(2, 64, 64), (3, 51, 37)])
def test_simplon_images_get_their_shape_from_a_later_start(shape, dtype, stack_pixels):
    data = np.random.default_rng(0).integers(1000, size=shape).astype(dtype)
    start, image, stop = make_simplon_messages(data)
    assembler = create_protocol("lclstreamer").create_assembler(1)
    ready_messages = [
        parts for message in (image, start, image, stop) for parts in assembler.add(message)
    ]
    events = [
        event for parts in ready_messages for event in decode_message(parts)
    ]  # each by another worker
    np.testing.assert_array_equal(stack_pixels(events), [data.reshape(-1, shape[-1])] * 2)
    assert events[-1] == SeriesEnd("355")


def test_simplon_images_get_their_shape_from_the_settings(frames, stack_pixels):
    _, image, _ = make_simplon_messages(frames)
    events = decode_message(image, shape=frames.shape)
    np.testing.assert_array_equal(stack_pixels(events), frames.reshape(1, -1, 24))


@pytest.mark.parametrize("dtype", ["i8", "f8", "u2"])
@pytest.mark.parametrize("shape", [(2, 64, 64), (3, 51, 37)])
def test_a_simplon_image_without_a_shape_is_unclassifiable_but_complete(shape, dtype, stack_pixels):
    data = np.random.default_rng(0).integers(1000, size=shape).astype(dtype)
    _, image, _ = make_simplon_messages(data)
    events = decode_message(image)
    assert "set input.shape" in events[0].metadata.unjudgeable
    assert stack_pixels(events).tobytes() == data.tobytes()
