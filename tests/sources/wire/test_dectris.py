import json
from math import isnan

import cbor2
import lz4.block
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hitfinder import codec
from hitfinder.config.detector import InputSettings
from hitfinder.detector.setup import Metadata
from hitfinder.errors import CorruptError
from hitfinder.frame import Encoding, Frame
from hitfinder.sources import create_protocol
from hitfinder.sources.events import SeriesEnd, SeriesStart
from hitfinder.sources.wire import cbor

V1, V2 = create_protocol("dectris-v1"), create_protocol("dectris-v2")


def make_v1_message(blob, encoding, shape=(24, 32), dtype="uint16", tail=(b'{"start_time": 2e9}',)):
    header = {"htype": "dimage-1.0", "series": 3, "frame": 2**40}
    image_header = {"htype": "dimage_d-1.0", "shape": shape, "type": dtype, "encoding": encoding}
    return [json.dumps(header).encode(), json.dumps(image_header).encode(), blob, *tail]


def make_v2_message(**channels):
    return [cbor2.dumps({"type": "image", "series_id": 3, "image_id": 0, "data": channels})]


def make_typed_array(content, shape=(32, 24), tag=69, order=40):
    return cbor2.CBORTag(order, [list(shape), cbor2.CBORTag(tag, content)])


@pytest.mark.parametrize(
    ("name", "sums"),
    [
        ("v1_maxiv_eiger1m", [164540197071459]),
        ("v1_odin", [16473358719]),
        ("v2_maxiv_eiger1m", [163767103009467]),
        ("v2_tickit", [82120283837]),
        ("v2_dectris", [909218, 7414309, 908237, 909336]),
    ],
)
def test_recordings_decode_to_their_published_sums(name, sums, load_recording):
    decoder = V1 if name.startswith("v1") else V2
    events = [event for parts in load_recording(name) for event in decoder.decode(parts)]
    frames = [event for event in events if isinstance(event, Frame)]
    assert [codec.decode(f.image).sum(dtype=np.uint64) for f in frames[: len(sums)]] == sums
    for start in (event for event in events if isinstance(event, SeriesStart)):
        assert start.series == frames[0].series
        assert start.metadata.gain == 1
        if "maxiv" in name:
            assert start.metadata.mask.shape == frames[0].image.shape
            assert (start.metadata.distance_m, start.metadata.beam_px) == (None, None)
        assert bool(start.metadata.damage) == (name in ("v1_odin", "v2_tickit"))


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [
        ("<", lambda p: p.tobytes()),
        (">", lambda p: p.byteswap().tobytes()),
        ("lz4<", lambda p: lz4.block.compress(p.tobytes(), store_size=False)),
        ("bs16-lz4<", lambda p: bytes(codec.encode(p).data)),
    ],
)
def test_v1_encodings(encoding, encode, frames):
    [frame] = V1.decode(make_v1_message(encode(frames[0]), encoding))
    np.testing.assert_array_equal(codec.decode(frame.image), frames[0])
    assert (frame.series, frame.event, frame.fields) == ("3", str(2**40), {"time_s": 2.0})


def test_v1_pixels_survive_damaged_times(frames):
    [frame] = V1.decode(make_v1_message(frames[0].tobytes(), "<", tail=(b"{", b"free text")))
    assert isnan(frame.fields["time_s"])


def test_a_truncated_blob_is_corrupt(frames):
    [frame] = V1.decode(make_v1_message(bytes(codec.encode(frames[0]).data[:-9]), "bs16-lz4<"))
    with pytest.raises(CorruptError, match="truncated"):
        codec.decode(frame.image)


INVALID_SHAPES = [(10**5, 10**5), (4000, 4000), (0, 5), (24,), ("24", 32)]


@pytest.mark.parametrize("shape", INVALID_SHAPES)
def test_v1_sizes_are_checked_before_allocating(shape):
    with pytest.raises(CorruptError):
        V1.decode(make_v1_message(b"\0" * 100, "lz4<", shape))


@pytest.mark.parametrize("shape", INVALID_SHAPES)
def test_v2_sizes_are_checked_before_allocating(shape):
    with pytest.raises(CorruptError):
        V2.decode(
            make_v2_message(
                a=make_typed_array(cbor2.CBORTag(56500, ["bslz4", 2, b"\0" * 100]), shape)
            )
        )


@pytest.mark.parametrize("protocol", [V1, V2])
def test_a_start_carries_its_metadata(protocol, frames):
    sent = Metadata("EIGER", frames[0] > 8, beam_px=(3.5, 4), distance_m=0.1, wavelength_a=1.2)
    [start] = protocol.decode(protocol.encode(SeriesStart("4", sent, 9)))
    actual = start.metadata
    assert (start.frames, actual.beam_px, actual.distance_m, actual.wavelength_a) == (
        9,
        (3.5, 4),
        0.1,
        1.2,
    )
    np.testing.assert_array_equal(actual.mask, sent.mask)


@pytest.mark.parametrize("protocol", [V1, V2])
def test_messages_that_were_packed_into_one(protocol, frames):
    sent = [SeriesStart("4", Metadata()), Frame("4", "0", {"a": codec.encode(frames[0])})]
    parts = [part for event in (*sent, SeriesEnd("4")) for part in protocol.encode(event)]
    assert [type(event) for event in protocol.decode(parts)] == [SeriesStart, Frame, SeriesEnd]


@pytest.mark.parametrize(("sender", "decoder"), [(V1, V2), (V2, V1)])
def test_the_other_version_is_suggested(sender, decoder):
    with pytest.raises(CorruptError, match=sender.name):
        decoder.decode(sender.encode(SeriesEnd("1")))


def test_v2_keeps_every_threshold_and_puts_the_selected_one_first(frames):
    names = ("difference", "threshold_1", "threshold_2")
    message = make_v2_message(
        **{name: make_typed_array(frames[k].tobytes()) for k, name in enumerate(names)}
    )
    [default_frame] = V2.decode(message)
    [selected_frame] = create_protocol("dectris-v2", InputSettings(channel="threshold_2")).decode(
        message
    )
    assert list(default_frame.channels) == ["threshold_1", "threshold_2", "difference"]
    np.testing.assert_array_equal(codec.decode(selected_frame.image), frames[2])


def test_v2_big_endian_and_column_major(frames):
    stored = frames[0].T.astype(">u2").tobytes()
    [frame] = V2.decode(make_v2_message(a=make_typed_array(stored, tag=65, order=1040)))
    assert frame.image.encoding is Encoding.RAW
    np.testing.assert_array_equal(codec.decode(frame.image), frames[0])


SCALARS = st.none() | st.booleans() | st.integers(-(2**64), 2**64 - 1) | st.text() | st.binary()


@pytest.mark.slow
@given(
    st.recursive(
        SCALARS | st.floats(allow_nan=False),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=12,
    )
)
def test_cbor_agrees_with_cbor2(value):
    assert cbor.decode_value(memoryview(cbor2.dumps(value))) == value


def test_cbor_nesting_is_limited():
    with pytest.raises(CorruptError, match="deep"):
        cbor.decode_value(memoryview(b"\x81" * 10_000 + b"\0"))
