"""Properties of every protocol."""

import numpy as np
import pytest

from hitfinder import codec
from hitfinder.config.detector import InputSettings
from hitfinder.detector.setup import Metadata
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame, Image
from hitfinder.sources import PROTOCOLS, create_protocol
from hitfinder.sources.events import SeriesEnd, SeriesStart
from hitfinder.sources.limits import MAX_PARTS
from tools import fuzz

FIELD_PATHS = {"dectris-v2": "user_data/delay", "sls": "addJsonHeader/delay"}


@pytest.mark.parametrize("name", PROTOCOLS)
@pytest.mark.parametrize("wrap", [Image.from_array, codec.encode])
@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
def test_what_is_sent_is_received(name, wrap, dtype, frames, stack_pixels):
    frames = frames.astype(dtype)
    sent = [Frame("7", str(k), {"data": wrap(p)}, {"delay": k / 2}) for k, p in enumerate(frames)]
    settings = InputSettings(fields={"delay": FIELD_PATHS.get(name, "delay")})
    messages = create_protocol(name, settings).encode_events(
        [SeriesStart("7", Metadata()), *sent, SeriesEnd("7")]
    )
    decoder = create_protocol(name, settings)

    events = [event for _, parts, _ in messages for event in decoder.decode(parts)]

    received = [event for event in events if isinstance(event, Frame)]
    assert stack_pixels(received).dtype == dtype
    np.testing.assert_array_equal(stack_pixels(received), frames)
    assert [frame.fields["delay"] for frame in received] == [k / 2 for k in range(6)]
    assert len({frame.event for frame in received}) == 6
    [start] = [event for event in events if isinstance(event, SeriesStart)]
    assert {frame.series for frame in received} == {start.series}
    assert not start.metadata.unjudgeable


@pytest.mark.parametrize("name", PROTOCOLS)
@pytest.mark.parametrize("parts", [[], [b""], [b"{}"], [b"\0"] * 2, [b"x"] * (MAX_PARTS + 1)])
def test_an_invalid_message_is_corrupt(name, parts):
    with pytest.raises(CorruptError):
        create_protocol(name).decode(parts)


@pytest.mark.parametrize(
    ("name", "settings", "message_pattern"),
    [
        ("eiger", {}, "dectris-v2, dectris-v1"),
        ("sls", {"socket": "req"}, "use sub"),
        ("karabo", {"axes": ("frame", "ss", "ss")}, "name ss and fs"),
    ],
)
def test_an_invalid_setting_is_refused_with_the_choices(name, settings, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        create_protocol(name, InputSettings(**settings))


@pytest.mark.slow
@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_damaged_input_is_read_or_refused(target, tmp_path):
    outcomes = dict(fuzz.run_cases(target, range(300), tmp_path))
    assert {seed: text for seed, text in outcomes.items() if text not in ("read", "refused")} == {}
    assert set(outcomes.values()) == {"read", "refused"}
