"""Masks, flags and faulty pixels make no hit, and hide none."""

import numpy as np
import pytest

from hitfinder import HitFinder


def has_peak_near(peaks, positions, max_distance=1.0):
    offsets = np.column_stack([peaks["ss"], peaks["fs"]])[:, None] - positions
    return (np.hypot(*offsets.T) <= max_distance).any(1)


@pytest.mark.parametrize("level", [0.5, 50, 2000])
@pytest.mark.parametrize("has_mask", [True, False])
def test_strips_of_zeros_make_no_peaks(factory, level, has_mask):
    frame, mask = factory.make_frame(level=level), np.zeros(factory.shape, bool)
    mask[200:208] = mask[:, 301:309] = True
    frame[mask] = 0
    result = HitFinder(mask=mask if has_mask else None).judge(frame)
    assert (result.verdict, result.spots) == ("miss", 0)


@pytest.mark.parametrize("step", [(0, 1), (1, 0), (-1, -1)])
def test_spots_that_touch_masked_pixels_are_found(factory, step):
    positions, mask = factory.pick_positions(12), np.zeros(factory.shape, bool)
    mask[tuple((positions + step).T)] = True
    frame = factory.make_frame(factory.draw_spots(positions, 300))
    frame[mask] = 0
    result = HitFinder(mask=mask).judge(frame)
    assert result.verdict == "hit"
    assert has_peak_near(result.peaks, positions).all()


@pytest.mark.parametrize(
    ("dtype", "flag"),
    [("u1", 255), ("u2", 65535), ("u2", 65534), ("u4", 2**32 - 1), ("i2", -1), ("i4", -2),
     ("f4", np.nan), ("f4", np.inf), ("f8", np.nan), ("i8", -1)],
)  # fmt: skip
def test_flags_count_as_masked_without_a_mask(factory, judge, dtype, flag):
    blank, hit = factory.make_frame(dtype=dtype), factory.make_hit(dtype=dtype)
    for frame in (blank, hit):
        frame[:100, :256] = frame[250:259] = frame[tuple(factory.pick_positions(100).T + 9)] = flag
    assert (judge(blank).verdict, judge(blank).spots) == ("miss", 0)
    assert judge(hit).verdict == "hit"
    assert np.isfinite([judge(blank).score, judge(hit).score]).all()


def test_negatives_about_a_pedestal_are_data(factory, judge):
    noise = factory.rng.normal(0, 0.3, factory.shape)
    positions = factory.pick_positions(15)
    frame = (
        9.0 * (factory.make_frame(factory.draw_spots(positions, 40), level=0.05) + noise)
    ).astype("f4")
    assert has_peak_near(judge(frame).peaks, positions, 1.5).all()
    assert judge((9.0 * (factory.make_frame(level=0.05) + noise)).astype("f4")).verdict == "miss"


def test_the_top_value_is_an_overload_in_a_spot_and_not_in_a_gap(factory):
    positions, mask = factory.pick_positions(14), np.zeros(factory.shape, bool)
    positions = positions[abs(positions[:, 0] - 254) > 15]
    frame = factory.make_frame(factory.draw_spots(positions, 2000))
    frame[250:259], mask[250:259] = 65535, True
    frame[tuple(positions[0])] = 65535
    for given_mask in (mask, None):
        peaks = HitFinder(mask=given_mask).judge(frame).peaks
        assert has_peak_near(peaks, positions).all()
        assert peaks["saturated"].sum() == 1
        assert has_peak_near(peaks[peaks["saturated"]], positions[:1]).all()


def test_spots_that_are_all_overloaded_make_a_hit(factory, judge):
    frame = factory.make_frame(factory.draw_spots(factory.pick_positions(15), 3000), dtype="u4")
    assert judge(np.minimum(frame, 255).astype("u1")).verdict == "hit"


def test_spots_near_saturation_are_counted(factory, judge):
    photons = np.where(np.arange(20) < 3, 230_000, 2000)
    result = judge(factory.make_frame(factory.draw_spots(factory.pick_positions(20), photons)))
    assert (result.spots, result.peaks["saturated"].sum()) == (20, 3)


@pytest.mark.parametrize("period", [1, 2, 5])
def test_hot_pixels_are_learned_whether_steady_or_flickering(factory, period):
    hot = tuple(factory.rng.integers(512, size=(2, 200)))
    frames = [factory.make_frame() for _ in range(40)]
    for frame in frames[::period]:
        frame[hot] += factory.rng.integers(30, 300, 200).astype("u2")
    finder = HitFinder()
    finder.calibrate(frames)
    assert {result.verdict for result in finder.judge_all(frames)} == {"miss"}
    assert finder.mask(frames[0])[hot].mean() > 0.97
    assert finder.judge(frames[0] + factory.make_hit(level=0)).verdict == "hit"


@pytest.mark.parametrize("sigma", [0.45, 0.8, 1.5])
def test_the_spots_of_a_crystal_that_holds_still_are_not_hot_pixels(factory, sigma):
    positions = factory.pick_positions(30)
    frames = [factory.make_frame(factory.draw_spots(positions, 300, sigma)) for _ in range(40)]
    finder = HitFinder()
    finder.calibrate(frames)
    assert not finder.mask(frames[0])[tuple(positions.T)].any()
    assert {result.verdict for result in finder.judge_all(frames)} == {"hit"}


def test_a_few_zingers_and_a_track_make_no_hit(factory, judge):
    frame = factory.make_frame()
    for ss, fs in factory.pick_positions(4):
        frame[ss : ss + factory.rng.integers(1, 3), fs : fs + factory.rng.integers(1, 3)] += 200
    frame[np.arange(100, 140), np.arange(300, 340)] += 80
    assert judge(frame).verdict == "miss"


def test_a_masked_spot_is_never_listed(factory):
    positions, mask = factory.pick_positions(30), np.zeros(factory.shape, bool)
    mask[:256] = True
    peaks = HitFinder(mask=mask).judge(factory.make_frame(factory.draw_spots(positions, 300))).peaks
    assert len(peaks) and (peaks["ss"] > 255).all()
