import json

import numpy as np
import pytest

from hitfinder.errors import CorruptError
from hitfinder.frame import Frame
from hitfinder.sources import create_protocol
from hitfinder.sources.events import SeriesEnd, SeriesStart

MODULES = np.arange(4 * 6 * 8, dtype=np.uint16).reshape(4, 6, 8)
END = [b'{"data": 0, "jsonversion": 5}']


def make_port_message(index, number=101, **changes):
    header = {"data": 1, "bitmode": 16, "shape": [8, 6], "detshape": [2, 2], "detType": 3}
    header |= {"row": index % 2, "column": index // 2, "fname": "/data/lyso", "completeImage": 1}
    header |= {"frameNumber": number, "frameIndex": number - 100, "timestamp": 5 * 10**6}
    header |= {"detSpec1": 77, "detSpec3": 0x301} | changes
    return [json.dumps(header).encode(), MODULES[index].tobytes()]


def receive_messages(messages):
    decoder = create_protocol("sls")
    assembler = decoder.create_assembler(4)
    ready_messages = [joined for parts in messages for joined in assembler.add(parts)]
    return [
        event for parts in ready_messages + assembler.flush() for event in decoder.decode(parts)
    ]


def test_ports_are_stacked_in_module_order_however_they_arrive(stack_pixels):
    start, first, second, end = receive_messages(
        [
            make_port_message(2),
            make_port_message(2, 102),
            END,
            make_port_message(0),
            make_port_message(3),
            make_port_message(1),
        ]
        + [message for k in (0, 1, 3) for message in (make_port_message(k, 102), END)]
    )
    np.testing.assert_array_equal(stack_pixels([first, second]), [MODULES.reshape(24, 8)] * 2)
    assert (start.series, start.metadata.raw, end) == ("lyso_100", True, SeriesEnd("lyso_100"))
    assert first.event == "101"
    expected = {"time_s": 0.5, "pulse_id": 77, "cell_id": 3, "high_gain": 1, "missing_modules": 0}
    assert first.fields == expected


def test_absent_and_incomplete_modules_are_counted(stack_pixels):
    _, frame = receive_messages(
        [
            make_port_message(0),
            make_port_message(1, completeImage=0),
            make_port_message(3, flipRows=1),
        ]
    )
    expected = [MODULES[0], MODULES[1], np.full((6, 8), 0xFFFE), MODULES[3, ::-1]]
    np.testing.assert_array_equal(stack_pixels([frame])[0], np.concatenate(expected))
    assert frame.fields["missing_modules"] == 2


def receive_frames(ports_by_frame):
    messages = [
        make_port_message(port, number)
        for number, ports in enumerate(ports_by_frame, 100)
        for port in ports
    ]
    return receive_messages(messages)[1:]


def test_a_port_that_never_delivered_is_counted_but_no_defect():
    frames = receive_frames([range(3)] * 2)
    assert [(frame.fields["missing_modules"], frame.defect) for frame in frames] == [(1, "")] * 2


def test_a_dropout_is_a_defect_even_beside_a_dead_port():
    frames = receive_frames([range(3), range(2), range(3)])
    assert [bool(frame.defect) for frame in frames] == [False, True, False]


def test_a_port_that_stops_is_a_defect_for_ten_frames():
    frames = receive_frames([range(4)] + [range(3)] * 12)
    assert [bool(frame.defect) for frame in frames] == [False] + [True] * 10 + [False] * 2


def test_lost_packets_are_always_a_defect():
    messages = [
        make_port_message(port, number, completeImage=port)
        for number in range(100, 112)
        for port in range(4)
    ]
    _, *frames = receive_messages(messages)
    assert ["lost packets" in frame.defect for frame in frames] == [True] * 12


def test_a_corrupt_module_does_not_invalidate_the_others():
    decoder = create_protocol("sls")
    assembler = decoder.create_assembler(4)
    [corrupt_message] = assembler.add([make_port_message(0)[0], b"short"])
    with pytest.raises(CorruptError):
        decoder.decode(corrupt_message)
    assert [assembler.add(make_port_message(k)) for k in (1, 2, 3)] == [[], [], []]
    assert decoder.decode(*assembler.flush())[1].fields["missing_modules"] == 1


def test_a_dead_module_delays_frames_but_loses_none():
    assembler = create_protocol("sls").create_assembler(4)
    ready_messages = [
        joined
        for n in range(100, 1100)
        for k in range(3)
        for joined in assembler.add(make_port_message(k, n))
    ]
    assert len(ready_messages) > 700
    assert [len(parts) for parts in ready_messages + assembler.flush()] == [6] * 1000


def test_a_reset_counter_starts_the_series_again():
    events = receive_messages(
        [make_port_message(k, number) for number in (100, 101, 100) for k in range(4)]
    )
    assert [type(event) for event in events] == [SeriesStart, Frame, Frame, SeriesStart, Frame]


def test_keys_from_before_version_7():
    header = json.loads(make_port_message(0, detshape=[1, 1])[0])
    header["bunchId"], header["debug"] = header.pop("detSpec1"), header.pop("detSpec3")
    _, frame = receive_messages([[json.dumps(header).encode(), make_port_message(0)[1]]])
    assert (frame.fields["pulse_id"], frame.fields["cell_id"]) == (77, 3)
