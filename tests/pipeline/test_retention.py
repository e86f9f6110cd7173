from itertools import product

import pytest

from hitfinder.config.run import OutputSettings
from hitfinder.frame import Frame, Judgement, Verdict
from hitfinder.pipeline.retention import get_keep_reason
from hitfinder.veto import VetoState, VetoStatus

FRAME = Frame("s", "0", {})
MISS = Judgement(Verdict.MISS)
NO_SAMPLE = OutputSettings(miss_share=0)
PASSED = VetoStatus(VetoState.PASSED)


def find_sampled_events(series, share):
    settings = OutputSettings(miss_share=share)
    return {
        n for n in range(5000) if get_keep_reason(Frame(series, str(n), {}), MISS, settings, PASSED)
    }


@pytest.mark.parametrize("verdict", [verdict for verdict in Verdict if verdict != Verdict.MISS])
def test_every_verdict_but_a_miss_is_kept_for_its_verdict(verdict):
    reasons = {
        get_keep_reason(
            FRAME,
            Judgement(verdict),
            OutputSettings(keep_all=keep_all, miss_share=share),
            PASSED,
            is_warming_up=is_warming_up,
            has_start_message=has_start_message,
        )
        for keep_all, share, is_warming_up, has_start_message in product((0, 1), repeat=4)
    }
    assert reasons == {"verdict"}


@pytest.mark.parametrize(
    ("settings", "state", "expected"),
    [
        (NO_SAMPLE, {}, ""),
        (NO_SAMPLE, {"has_start_message": False}, "no_start"),
        (NO_SAMPLE, {"has_start_message": False, "is_warming_up": True}, "warmup"),
        (OutputSettings(miss_share=0, keep_all=True), {"is_warming_up": True}, "keep_all"),
        (OutputSettings(miss_share=1, keep_all=True), {"is_warming_up": True}, "sample"),
    ],
)
def test_a_miss_gets_the_reason_of_highest_priority(settings, state, expected):
    assert get_keep_reason(FRAME, MISS, settings, PASSED, **state) == expected


@pytest.mark.parametrize("veto", [None, VetoStatus(), VetoStatus(VetoState.FAILED)])
def test_a_miss_is_kept_unless_the_self_test_has_passed(veto):
    assert get_keep_reason(FRAME, MISS, NO_SAMPLE, veto) == "self_test"


def test_the_sample_has_the_configured_share():
    assert len(find_sampled_events("s", 0.1)) == pytest.approx(500, abs=70)


def test_a_larger_sample_contains_a_smaller_one():
    assert find_sampled_events("s", 0.01) < find_sampled_events("s", 0.1)


def test_each_series_has_its_own_sample():
    assert len(find_sampled_events("a", 0.1) & find_sampled_events("b", 0.1)) < 100


def test_the_default_sample_is_one_in_a_hundred():
    assert len(find_sampled_events("s", OutputSettings().miss_share)) == pytest.approx(50, abs=20)
