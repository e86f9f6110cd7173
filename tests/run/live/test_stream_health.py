"""When decoding failures fail readiness or end a run, and which protocol is then suggested."""

import pytest

from hitfinder import sources
from hitfinder.frame import Frame, Image, Verdict
from hitfinder.run.live.stream_health import StreamHealth
from hitfinder.sources.wire.detection import detect_protocol
from hitfinder.store.rows import Row
from tools.faults import harness

CORRUPT_ROW = Row(0, "", "", Verdict.CORRUPT, 0.0, reason="the compression 'xz' is unknown")
MISS_ROW = Row(1, "s", "1", Verdict.MISS, 0.0)


@pytest.fixture
def health():
    return StreamHealth("dectris-v2", "pull")


@pytest.mark.parametrize("name", sources.PROTOCOLS)
def test_each_protocol_is_detected_from_one_of_its_messages(name):
    frame = Frame("1", "1", {"data": Image.from_array(harness.get_pixels(1, (64, 80)))})
    events = [harness.SeriesStart("1", harness.METADATA), frame]
    *_, (_, parts, _) = sources.create_protocol(name).encode_events(events)
    assert detect_protocol(parts) == name


def test_arbitrary_bytes_match_no_protocol():
    assert detect_protocol([b"not a message"]) is None


def test_a_stream_that_never_decodes_is_fatal_after_the_grace_period(health):
    health.record_rows([CORRUPT_ROW] * 10, now=0)
    assert health.get_fatal_error(now=1, queued_count=0) is None
    assert "'xz'" in str(health.get_fatal_error(now=6, queued_count=0))


def test_failures_are_not_fatal_while_a_parsed_frame_is_queued(health):
    health.record_rows([CORRUPT_ROW] * 500, now=0)
    assert health.get_fatal_error(now=60, queued_count=1) is None


def test_a_stream_that_decoded_before_only_fails_readiness(health):
    health.record_rows([MISS_ROW, *[CORRUPT_ROW] * 500], now=0)
    assert health.is_failing(now=1)
    assert health.get_fatal_error(now=60, queued_count=0) is None
    health.record_rows([MISS_ROW], now=2)
    assert not health.is_failing(now=2)
