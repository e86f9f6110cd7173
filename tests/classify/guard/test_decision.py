"""The guard alone, behind a network that vetoes every frame."""

import numpy as np
import pytest

from hitfinder import HitFinder
from hitfinder.classify.guard.decision import REASON_PREFIX, Guard

ROWS, COLUMNS = np.mgrid[-24:25, -24:25]
RADII = np.hypot(ROWS, COLUMNS)


def draw_streak(length, angle, width=0.7):
    along = ROWS * np.sin(angle) + COLUMNS * np.cos(angle)
    across = ROWS * np.cos(angle) - COLUMNS * np.sin(angle)
    return np.exp(-0.5 * (across / width) ** 2) / (1 + np.exp(2 * (abs(along) - length / 2)))


PROFILES = {
    "compact": np.exp(-0.5 * (RADII / 0.8) ** 2),
    "broad": np.exp(-0.5 * (RADII / 5) ** 2),
    "short streak": draw_streak(12, 0.5),
    "long streak": draw_streak(30, 2.0),
    "annulus": np.exp(-0.5 * ((RADII - 4) / 0.7) ** 2),
    "cross": draw_streak(16, 0.3) + draw_streak(16, 0.3 + np.pi / 2),
    "split": draw_streak(1, 0) + np.roll(draw_streak(1, 0), 3, 1),
}
POSITIONS = np.array(
    [(60, 90), (75, 330), (150, 441), (188, 170), (301, 66), (345, 290), (430, 150), (452, 420)]
)


def draw_profile(shape, profile, photons):
    """Return the expected photons of `profile` at POSITIONS, and its centroids."""
    image, profile = np.zeros(shape), profile / profile.sum()
    for row, column in POSITIONS:
        image[row - 24 : row + 25, column - 24 : column + 25] += photons * profile
    return image, POSITIONS + np.array([(profile * ROWS).sum(), (profile * COLUMNS).sum()])


def add_single_pixels(factory, frame, count):
    frame[tuple(factory.rng.integers(5, np.array(factory.shape) - 5, (count, 2)).T)] += 200
    return frame


@pytest.mark.parametrize("name", PROFILES)
def test_spots_of_any_shape_are_kept_and_listed_once(factory, judge_by_guard, name):
    signal, centroids = draw_profile(factory.shape, PROFILES[name], 6000)
    result = judge_by_guard(factory.make_frame(signal))
    assert (result.verdict, result.reason.startswith(REASON_PREFIX)) == ("maybe", True)
    peaks = result.peaks[result.peaks["snr"] > 10]
    peaks = peaks[np.argsort(peaks["ss"])]
    assert np.column_stack([peaks["ss"], peaks["fs"]]) == pytest.approx(centroids, abs=0.6)
    assert peaks["intensity"] == pytest.approx(6000, rel=0.12)


def test_ten_spots_of_ten_sigma_are_kept(factory, judge_by_guard):
    factory.shape = 256, 256
    results = [judge_by_guard(factory.make_hit(10, photons=65)) for _ in range(20)]
    assert [result.verdict for result in results] == ["maybe"] * 20


@pytest.mark.parametrize("level", [0.01, 3, 300])
def test_blanks_are_vetoed(factory, judge_by_guard, level):
    assert {judge_by_guard(factory.make_frame(level=level)).verdict for _ in range(3)} == {"miss"}


def test_without_the_guard_the_same_network_vetoes_a_hit(factory, judge_by_guard, monkeypatch):
    monkeypatch.setattr(Guard, "check_veto", lambda *_: None)
    assert judge_by_guard(factory.make_hit()).verdict == "miss"


def test_a_whole_frame_network_is_guarded_too(factory):
    frame = add_single_pixels(factory, factory.make_frame(), 15)
    assert HitFinder(model="alexnet", learn=False).judge(frame).verdict != "miss"


def test_a_close_row_of_spots_is_kept(factory, judge_by_guard):
    positions = [(150 + step, 200 + 3 * step) for step in range(20)]
    result = judge_by_guard(factory.make_frame(factory.draw_spots(positions, 300, sigma=0.6)))
    assert (result.verdict, result.spots >= 15) == ("maybe", True)


def test_spots_between_sharp_rings_are_kept_and_the_rings_are_not(factory, judge_by_guard):
    radii = factory.compute_radii()
    rings = 100 * np.exp(-0.5 * (radii % 20 - 10) ** 2) * (radii < 240)
    angles, spot_radii = 2.4 * np.arange(9), 40 + 20 * np.arange(9)
    positions = 256 + spot_radii[:, None] * np.column_stack([np.sin(angles), np.cos(angles)])
    assert judge_by_guard(factory.make_frame(rings)).verdict == "miss"
    spots = factory.draw_spots(positions, 300)
    assert judge_by_guard(factory.make_frame(rings + spots)).verdict == "maybe"


def test_jets_that_point_at_no_common_centre_are_vetoed(factory, judge_by_guard):
    rows, columns = np.indices(factory.shape)
    jets = sum(
        np.exp(-0.5 * ((columns - start - 0.1 * rows) / 1.5) ** 2 - rows / 25)
        for start in (50, 170, 290, 410)
    )
    frame = factory.make_frame(400 * jets * (1 + 0.3 * np.cos(1.5 * rows)), level=0.01)
    assert judge_by_guard(frame).verdict == "miss"


def test_pixels_that_flicker_both_ways_are_vetoed(factory, judge_by_guard):
    frame = factory.make_frame(dtype="f4") + factory.rng.normal(0, 0.1, factory.shape)
    for row, column in factory.pick_positions(20):
        frame[row, column : column + 4] += 200, 150, -180, 90
    assert judge_by_guard(frame).verdict == "miss"


@pytest.mark.parametrize("flag", [-1, 65535, np.nan])
def test_spots_with_flagged_overloads_are_listed_once_as_saturated(factory, judge_by_guard, flag):
    frame = factory.make_frame(factory.draw_spots(POSITIONS, 20_000, sigma=1.2), dtype="f4")
    frame[frame > 400] = flag
    peaks = judge_by_guard(frame.astype("u2") if flag == 65535 else frame).peaks
    assert peaks["saturated"].tolist() == [True] * len(POSITIONS)


@pytest.mark.parametrize("hit_fraction", [0.1, 0.9, 1.0])
@pytest.mark.slow
def test_single_pixel_spots_are_kept_at_any_hit_rate(factory, guard_finder, hit_fraction):
    factory.shape = 256, 256
    is_hit = np.arange(50) < 50 * hit_fraction
    counts = 15 * is_hit + factory.rng.poisson(1, 50)
    frames = [add_single_pixels(factory, factory.make_frame(), count) for count in counts]
    guard_finder.calibrate(frames)
    is_kept = np.array([result.verdict != "miss" for result in guard_finder.judge_all(frames)])
    assert is_kept[is_hit].all()
    assert is_kept[~is_hit].sum() <= 2


@pytest.mark.slow
def test_many_zingers_become_ordinary_once_learned(factory, guard_finder, judge_by_guard):
    factory.shape = 256, 256
    counts = factory.rng.poisson(20, 60)
    frames = [add_single_pixels(factory, factory.make_frame(), count) for count in counts]
    guard_finder.calibrate(frames[:50])
    assert {result.verdict for result in guard_finder.judge_all(frames[50:])} == {"miss"}
    assert judge_by_guard(frames[-1]).verdict == "maybe"
    assert guard_finder.judge(factory.make_hit(6)).verdict == "maybe"


@pytest.mark.parametrize(("count", "expected"), [(6, "miss"), (20, "maybe")])
@pytest.mark.slow
def test_a_few_recurrent_spots_are_explained_but_a_held_crystal_is_not(
    factory, guard_finder, count, expected
):
    factory.shape = 256, 256
    signal = factory.draw_spots(factory.pick_positions(count), 200)
    guard_finder.calibrate(factory.make_frame(signal) for _ in range(25))
    assert guard_finder.judge(factory.make_frame(signal)).verdict == expected


def test_bright_spots_on_smooth_rings_are_not_explained_by_them(factory, judge_by_guard):
    radii = factory.compute_radii()
    rings = 100 * np.exp(-0.5 * (radii % 40 - 20) ** 2) * (radii < 240)
    angles, spot_radii = 2.4 * np.arange(5), 60 + 40 * np.arange(5)
    positions = 256 + spot_radii[:, None] * np.column_stack([np.sin(angles), np.cos(angles)])
    frame = factory.make_frame(rings + factory.draw_spots(positions, 3000))
    assert judge_by_guard(frame).verdict == "maybe"
