"""Messages are made by European XFEL's own serialiser."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from karabo_bridge.serializer import deserialize, serialize

from hitfinder import codec
from hitfinder.config.detector import InputSettings
from hitfinder.detector.setup import Metadata
from hitfinder.errors import CorruptError
from hitfinder.frame import Frame, Image
from hitfinder.sources import create_protocol
from hitfinder.sources.euxfel import find_pulse_indices, group_detector_sources, match_pulses
from hitfinder.sources.events import SeriesStart, Train

ONLINE, FILE = ("module", "fs", "ss", "frame"), ("frame", "module", "ss", "fs")
STACKED_SOURCE = "SPB_DET_AGIPD1M-1/CAL/APPEND_CORRECTED"
TRAIN = 2**32 + 5


def get_module_source(number):
    return f"SPB_DET_AGIPD1M-1/DET/{number}CH0:xtdf"


def make_message(sources, train=TRAIN, version="2.2"):
    metadata = {name: {"source": name, "timestamp.tid": train} for name in sources}
    return [bytes(part) for part in serialize(sources, metadata, version)]


def decode_message(parts, axes=FILE, **settings):
    return create_protocol("karabo", InputSettings(axes=axes, **settings)).decode(parts)


def filter_frames(events):
    return [event for event in events if isinstance(event, Frame)]


def make_train(pulses, ss=8, fs=4):
    return np.random.default_rng(0).random((pulses, 16, ss, fs), np.float32)


@pytest.mark.parametrize("version", ["2.2", "1.0"])
@pytest.mark.parametrize(("pulses", "ss", "fs"), [(3, 8, 4), (16, 8, 4), (16, 16, 16)])
def test_either_declared_order_gives_the_same_frames(pulses, ss, fs, version, stack_pixels):
    train = make_train(pulses, ss, fs)
    for axes, data in ((FILE, train), (ONLINE, train.transpose(1, 3, 2, 0).copy())):
        values = {"image.data": data, "image.pulseId": 4 * np.arange(pulses, dtype=np.uint64)}
        events = decode_message(make_message({STACKED_SOURCE: values}, version=version), axes)
        np.testing.assert_array_equal(stack_pixels(events), train.reshape(pulses, 16 * ss, fs))
        assert filter_frames(events)[2].event == f"{TRAIN}:8"


def test_an_undeclared_order_is_stored_but_never_guessed(stack_pixels):
    data = make_train(3)
    start, *events = decode_message(make_message({STACKED_SOURCE: {"image.data": data}}), axes=None)
    assert "(3 x 16 x 8 x 4) is not declared" in start.metadata.unjudgeable
    assert stack_pixels(events).tobytes() == data.tobytes()


def test_an_order_that_contradicts_the_ids_is_refused():
    values = {"image.data": make_train(3), "image.pulseId": np.arange(3)}
    with pytest.raises(CorruptError, match="3 pulse ids but 4 frames"):
        decode_message(make_message({STACKED_SOURCE: values}), ONLINE)


def test_modules_are_matched_by_pulse_and_keep_their_positions(stack_pixels):
    train, pulses = make_train(3), np.array([0, 4, 8])
    module_rows = {k: [2, 0] if k == 7 else [0, 1, 2] for k in range(16) if k != 4}
    sources = {
        get_module_source(k): {"image.data": train[rows, k], "image.pulseId": pulses[rows]}
        for k, rows in module_rows.items()
    }
    events = decode_message(make_message(sources), ("frame", "ss", "fs"))
    train[:, 4] = train[1, 7] = np.nan
    np.testing.assert_array_equal(stack_pixels(events), train.reshape(3, -1, 4))
    assert [frame.fields["missing_modules"] for frame in filter_frames(events)] == [1, 2, 1]


def test_modules_from_several_servers_are_joined(stack_pixels):
    train, names = make_train(2), (get_module_source(1), get_module_source(0))
    decoder = create_protocol("karabo", InputSettings(axes=("frame", "ss", "fs"), sources=names))
    assembler, ready_messages = decoder.create_assembler(2), []
    for number, k in ((1, 0), (2, 0), (2, 1), (3, 1)):  # module 1 skips train 1
        ready_messages += assembler.add(
            make_message({get_module_source(k): {"image.data": train[:, k]}}, number)
        )
    assert len(ready_messages) == 2
    frames = filter_frames(
        e for parts in ready_messages + assembler.flush() for e in decoder.decode(parts)
    )
    assert [frame.fields["missing_modules"] for frame in frames] == [1, 1, 0, 0, 1, 1]
    np.testing.assert_array_equal(stack_pixels(frames[2:4]), train[:, [1, 0]].reshape(2, -1, 4))


def make_separate_sources(modules):
    return {get_module_source(index): create_module_values([0, 4]) for index in modules}


def make_stacked_source(modules):
    flags = [index in modules for index in range(16)]
    return {STACKED_SOURCE: {"image.data": make_train(2), "modulesPresent": flags}}


@pytest.fixture(
    params=[(make_separate_sources, ("frame", "ss", "fs")), (make_stacked_source, FILE)],
    ids=["separate sources", "modulesPresent"],
)
def decode_trains(request):
    """A function that returns the frames of two-pulse trains that have `modules_by_train`."""
    make_sources, axes = request.param
    decoder = create_protocol("karabo", InputSettings(axes=axes))
    return lambda modules_by_train: filter_frames(
        event
        for train_id, modules in enumerate(modules_by_train, TRAIN)
        for event in decoder.decode(make_message(make_sources(modules), train_id))
    )


def test_a_module_that_never_delivered_is_counted_but_no_defect(decode_trains):
    frames = decode_trains([range(15)] * 2)
    assert [(frame.fields["missing_modules"], frame.defect) for frame in frames] == [(1, "")] * 4


def test_a_dropout_is_a_defect_even_beside_a_dead_module(decode_trains):
    frames = decode_trains([range(15), range(1, 15), range(15)])
    assert [bool(frame.defect) for frame in frames] == [False] * 2 + [True] * 2 + [False] * 2


def test_a_module_that_stops_is_a_defect_for_ten_trains(decode_trains):
    frames = decode_trains([range(16)] + [range(15)] * 11)
    assert [bool(frame.defect) for frame in frames] == [False] * 2 + [True] * 20 + [False] * 2


def test_a_dropped_pulse_is_a_defect_of_its_frame_only():
    sources = make_separate_sources([0]) | {get_module_source(2): create_module_values([0])}
    frames = filter_frames(decode_message(make_message(sources), ("frame", "ss", "fs")))
    assert [bool(frame.defect) for frame in frames] == [False, True]


def test_the_modules_of_each_detector_are_tracked_separately():
    decoder = create_protocol("karabo", InputSettings(axes=("frame", "ss", "fs")))
    sources = make_separate_sources([0]) | {"SPB_CAM/CAM/1:output": create_module_values([0])}
    assert [frame.defect for frame in filter_frames(decoder.decode(make_message(sources)))] == [
        ""
    ] * 3


def test_a_detector_of_unknown_size_that_loses_its_last_module_has_a_defect():
    decoder = create_protocol("karabo", InputSettings(axes=("frame", "ss", "fs")))
    events = []
    for module_count in (2, 1, 2):
        names = [f"SPB_DET/DET/{index}CH0:xtdf" for index in range(module_count)]
        events += decoder.decode(make_message({name: create_module_values([0]) for name in names}))
    assert [bool(frame.defect) for frame in filter_frames(events)] == [False, True, False]


def test_an_empty_train_is_counted_and_the_next_is_read():
    decoder = create_protocol("karabo", InputSettings(axes=FILE))
    sizes = enumerate((2, 0, 1), 1)
    trains = [
        decoder.decode(make_message({STACKED_SOURCE: {"image.data": make_train(n)}}, k))
        for k, n in sizes
    ]
    assert [len(filter_frames(events)) for events in trains] == [2, 0, 1]
    assert trains[1] == [Train(STACKED_SOURCE, 2)]


def test_the_mask_and_cell_id_follow_their_frame():
    train, bits = make_train(2), np.zeros((2, 16, 8, 4), np.uint32)
    bits[1, 0, 0, :2] = 1, 1 << 22  # the second only marks a large pixel
    detector = {"image.data": train, "image.mask": bits, "image.cellId": np.array([5, 6], "u2")}
    frame = filter_frames(decode_message(make_message({STACKED_SOURCE: detector})))[1]
    assert np.argwhere(codec.decode(frame.channels["mask"])).tolist() == [[0, 0]]
    assert frame.fields["cell_id"] == 6


def test_a_module_flagged_as_absent_is_masked_and_counted():
    detector = {"image.data": make_train(2), "modulesPresent": [k != 3 for k in range(16)]}
    frame = filter_frames(decode_message(make_message({STACKED_SOURCE: detector})))[1]
    masked_rows = np.flatnonzero(np.isnan(codec.decode(frame.image)).all(axis=1))
    assert (masked_rows.tolist(), frame.fields["missing_modules"]) == (list(range(24, 32)), 1)


def test_fields_come_from_other_sources_or_are_nan():
    detector = {"image.data": make_train(2), "blob": b"x" * 2**21}
    others = {"SA1/XGM/1:output": {"data.intensity": np.array([1.5, 2.5]), "on.value": True}}
    fields = {"xgm": "SA1/XGM/1:output/data.intensity", "laser": "SA1/XGM/1:output/on", "x": "y"}
    frame = filter_frames(
        decode_message(make_message({STACKED_SOURCE: detector, **others}), fields=fields)
    )[1]
    actual = [frame.fields[name] for name in ("xgm", "laser", "x", "timestamp")]
    assert actual == pytest.approx([2.5, 1, np.nan, np.nan], nan_ok=True)


def test_frames_under_another_key_need_dataset():
    parts = make_message({STACKED_SOURCE: {"data.image.pixels": make_train(2)}})
    with pytest.raises(CorruptError, match=r"under data\.image\.pixels; name one with --dataset"):
        decode_message(parts)
    assert len(filter_frames(decode_message(parts, dataset="data.image.pixels"))) == 2


def test_raw_planes_are_all_kept():
    raw = np.arange(2 * 2 * 8 * 4, dtype=np.uint16).reshape(2, 2, 8, 4)
    parts = make_message({get_module_source(0): {"image.data": raw}})
    frame = filter_frames(
        decode_message(parts, ("frame", "plane", "ss", "fs"), sources=(get_module_source(0),))
    )[1]
    np.testing.assert_array_equal(
        [codec.decode(image) for image in frame.channels.values()], raw[1]
    )


def test_the_makers_client_reads_what_is_sent():
    train = make_train(2)
    frames = [
        Frame(
            "r",
            str(k),
            {"data": Image.from_array(p.reshape(-1, 4))},
            {"train_id": 9, "pulse_id": 2 * k},
        )
        for k, p in enumerate(train)
    ]
    sender = create_protocol("karabo", InputSettings(axes=ONLINE))
    [(_, parts, count)] = sender.encode_events([SeriesStart("r", Metadata(modules=(16,))), *frames])
    data, metadata = deserialize(parts)
    assert (count, metadata["r"]["timestamp.tid"]) == (2, 9)
    np.testing.assert_array_equal(data["r"]["image.data"], train.transpose(1, 3, 2, 0))
    assert data["r"]["image.pulseId"].tolist() == [0, 2]


def test_jungfrau_modules_count_from_one():
    names = [f"SPB_IRDA_JF4M/DET/JNGFR0{k}:daqOutput" for k in (2, 8)]
    single_module = "FXE_XAD_JF500K/DET/JNGFR03:daqOutput"
    assert group_detector_sources([*names, single_module], ()) == {
        "SPB_IRDA_JF4M": ["", names[0], "", "", "", "", "", names[1]],
        "FXE_XAD_JF500K": [single_module],
    }


@given(st.lists(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 2)), max_size=6), min_size=1))
def test_matching_uses_every_row_once_under_its_own_ids(modules):
    ids = [np.array(rows, np.uint64).reshape(-1, 2).T for rows in modules]
    matched = match_pulses([(module_ids[0], module_ids[1]) for module_ids in ids])
    for rows, module_ids in zip(matched.rows, modules, strict=True):
        assert sorted(rows[rows >= 0]) == list(range(len(module_ids)))
        for frame in np.flatnonzero(rows >= 0):
            assert module_ids[rows[frame]] == (matched.train_ids[frame], matched.pulse_ids[frame])
    pairs = {pair for module_ids in modules for pair in module_ids}
    assert len(matched.train_ids) == sum(
        max(module_ids.count(pair) for module_ids in modules) for pair in pairs
    )


def create_module_values(pulse_ids):
    pulse_ids = np.array(pulse_ids, np.uint64)
    data = np.ones((len(pulse_ids), 8, 4), np.float32)
    return {"image.data": data, "image.pulseId": pulse_ids, "image.label": 10 * pulse_ids}


@pytest.mark.parametrize(
    ("module_pulse_ids", "path", "expected"),
    [
        ([[0, 8, 12]], "A/B/C:x/data.label", [0, 80, 120]),
        ([[4, 8, 12]], "A/B/C:x/data.label", [np.nan] * 3),
        ([[4, 12], [0, 4, 8, 12]], "A/B/C:x/data.label", [0, 40, 80, 120]),
        ([[8], [12, 0]], "image.label", [0, 80, 120]),
        ([[0, 4, 12]], "A/B/C:x/other.label", [np.nan, 40, 120]),
    ],
)
def test_fields_follow_their_pulses_when_frames_are_dropped(module_pulse_ids, path, expected):
    sources = {
        get_module_source(k): create_module_values(ids) for k, ids in enumerate(module_pulse_ids)
    }
    sources["A/B/C:x"] = {
        "data.label": np.array([0, 40, 80, 120]),
        "other.label": np.array([40, 80, 120]),
        "other.pulseId": np.array([4, 8, 12]),
    }
    events = decode_message(make_message(sources), ("frame", "ss", "fs"), fields={"label": path})
    actual = [frame.fields["label"] for frame in filter_frames(events)]
    assert actual == pytest.approx(expected, nan_ok=True)


def test_field_of_another_train_is_nan():
    parts = make_message({get_module_source(0): create_module_values([0, 4])})
    parts += make_message({"A/B/C:x": {"delay": 1.5}}, TRAIN - 1)
    events = decode_message(parts, ("frame", "ss", "fs"), fields={"delay": "A/B/C:x/delay"})
    assert (
        np.isnan([frame.fields["delay"] for frame in filter_frames(events)]).tolist() == [True] * 2
    )


@given(
    st.sets(st.integers(0, 7), min_size=1),
    st.sampled_from([0, 4, 6]),
    st.sampled_from([1, 4]),
    st.sampled_from([None, np.nan, 1.0]),
)
def test_pulse_indices_are_correct_or_unknown(recorded_indices, first_id, step, padding):
    expected = np.array(sorted(recorded_indices))
    values = np.concatenate([np.arange(8) + 10.0, [] if padding is None else [padding] * 30])
    actual = find_pulse_indices((first_id + step * expected).astype(np.uint64), values, True)
    assert ((actual == expected) | (actual == -1)).all()
    assert len(recorded_indices) < 8 or (actual == expected).all()


def test_raw_jungfrau_gain_stages_are_received_and_sent():
    codes = np.random.default_rng(0).choice(np.array([0, 1, 3], np.uint8), (8, 4, 2))
    values = {"data.adc": np.full(codes.shape, 9000, np.uint16), "data.gain": codes}
    axes = ("ss", "fs", "frame")
    events = decode_message(make_message({"FXE_JF500K/DET/JNGFR03:daqOutput": values}), axes)
    np.testing.assert_array_equal(
        codec.decode(filter_frames(events)[1].channels["gain"]), codes[..., 1]
    )
    sender = create_protocol("karabo", InputSettings(axes=axes, dataset="data.adc"))
    [(_, parts, _)] = sender.encode_events(events)
    [sent] = deserialize(parts)[0].values()
    np.testing.assert_array_equal(sent["data.gain"], codes)
