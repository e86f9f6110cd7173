"""Frames that cannot be classified get a reason; frames that are only empty are misses."""

import numpy as np
import pytest

from hitfinder import HitFinder


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
def test_a_frame_with_the_beam_off_is_a_miss(factory, judge, dtype):
    for frame in (np.zeros(factory.shape, dtype), factory.make_frame(level=0.0005, dtype=dtype)):
        result = judge(frame)
        assert (result.verdict, result.spots, np.isfinite(result.score)) == ("miss", 0, True)


def test_read_noise_alone_is_a_miss(factory, judge):
    assert judge(factory.rng.normal(0, 4, factory.shape).astype("f4")).verdict == "miss"
    assert judge(factory.rng.normal(100, 4, factory.shape).astype("u2")).verdict == "miss"


@pytest.mark.parametrize("rows", [450, 512])
def test_a_mostly_masked_frame_is_unclassified(factory, judge, rows):
    mask = np.zeros(factory.shape, bool)
    mask[:rows] = True
    with_mask = HitFinder(mask=mask).judge(factory.make_hit())
    flagged = judge(np.where(mask, np.nan, factory.make_hit(dtype="f4")))
    assert (with_mask.verdict, with_mask.spots, "masked" in with_mask.reason) == (
        "unclassified",
        0,
        True,
    )
    assert (flagged.verdict, "flagged" in flagged.reason) == ("unclassified", True)


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_frame_with_data_only_under_the_mask_is_unclassified(factory, dtype, calibrated):
    frame, mask = factory.make_hit(dtype=dtype), np.zeros(factory.shape, bool)
    mask[:256], frame[256:] = True, 0
    frame[400:408] = np.nan if dtype == "f4" else np.array(-1).astype(dtype)  # an unmasked gap
    finder = HitFinder(mask=mask, learn=False)
    if calibrated:
        finder.calibrate([frame] * 4)
    judgement = finder.judge(frame)
    assert judgement.verdict == "unclassified"
    assert "--mask-good" in judgement.reason


@pytest.mark.parametrize("masked_value", [0, 65535])
def test_a_zero_frame_with_no_data_under_the_mask_is_a_miss(masked_value):
    frame, mask = np.zeros((256, 256), "u2"), np.zeros((256, 256), bool)
    frame[100:110], mask[100:110] = masked_value, True
    assert HitFinder(mask=mask).judge(frame).verdict == "miss"


@pytest.mark.parametrize("limit", [4095, 16383, 65535])
def test_a_mostly_saturated_frame_is_unclassified(factory, judge, limit):
    frame = factory.make_frame(level=50)
    frame[:400] = limit
    assert "saturated" in judge(frame).reason


@pytest.mark.parametrize("switched_fraction", [0.002, 0.05, 0.3])
def test_raw_gain_bits_are_unclassified(factory, judge, switched_fraction):
    frame = factory.rng.normal(3000, 15, factory.shape).astype("u2")
    is_switched = factory.rng.random(factory.shape) < switched_fraction
    frame[is_switched] = factory.rng.choice(
        [0x4000, 0xC000], is_switched.sum()
    ) + factory.rng.integers(9000, 14000, is_switched.sum())
    result = judge(frame)
    assert (result.verdict, "hitfinder dark" in result.reason) == ("unclassified", True)


def test_pedestals_that_were_never_subtracted_are_unclassified(factory):
    pedestals = factory.rng.normal(2500, 300, factory.shape)
    frames = [(pedestals + 40 * factory.make_hit(level=0.5)).astype("u2") for _ in range(6)]
    finder = HitFinder()
    finder.calibrate(frames)
    assert "hitfinder dark" in finder.judge(frames[0]).reason


@pytest.mark.parametrize("kind", ["uniform", "cauchy", "checkers"])
def test_noise_that_no_detector_makes_is_unclassified(factory, judge, kind):
    frame = {
        "uniform": factory.rng.uniform(0, 1000, factory.shape),
        "cauchy": factory.rng.standard_cauchy(factory.shape),
        "checkers": 100.0 * (np.indices(factory.shape).sum(0) % 2) + factory.make_frame(),
    }[kind]
    assert judge(frame.astype("f4")).verdict == "unclassified"


@pytest.mark.parametrize("shape", [(1, 1), (3, 700), (700, 2), (17, 17)])
def test_tiny_frames_get_an_answer(judge, shape):
    frame = np.random.default_rng(0).poisson(3, shape).astype("u2")
    assert judge(frame).verdict in ("miss", "unclassified")


def make_lattice_frame(factory, spacing, photons, rows=512):
    positions = np.mgrid[4:rows:spacing, 4:508:spacing].reshape(2, -1).T
    return factory.make_frame(
        factory.draw_spots(positions, factory.rng.exponential(photons, len(positions)), 1.2)
    )


@pytest.mark.parametrize("photons", [1e3, 1e5])
def test_spots_in_most_windows_do_not_pass_for_noise(factory, judge, photons):
    result = judge(make_lattice_frame(factory, 14, photons, rows=420))
    assert (result.verdict, result.spots > 500) == ("hit", True)


def test_a_frame_that_spots_cover_whole_is_kept(factory):
    finder = HitFinder()
    finder.calibrate(factory.make_frame() for _ in range(10))
    assert finder.judge(make_lattice_frame(factory, 7, 3e4)).verdict != "miss"
