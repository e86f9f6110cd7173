"""What was learned is not held against frames from a detector that has since changed."""

import numpy as np
import pytest
from scipy import ndimage

from hitfinder import HitFinder
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.selfcal.learner import Learner
from hitfinder.classify.selfcal.staleness import (
    BadPixelCause,
    has_valid_data,
    select_probe_pixels,
)
from hitfinder.detector.context import Calibration, Context
from hitfinder.detector.setup import Setup
from hitfinder.frame import Image
from hitfinder.pipeline.observation_schedule import ObservationSchedule
from tests.classify.gpu.emulator import GPUS, get_backend

SHAPE = (256, 320)
MODULE = np.s_[:, :100]
GAIN = 100.0


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def make_photons(rng, spot_count=0):
    """Return a Poisson frame with `spot_count` spots, all inside MODULE."""
    signal = np.zeros(SHAPE)
    signal[rng.integers(10, 246, spot_count), rng.integers(10, 90, spot_count)] = 400
    return rng.poisson(2 + ndimage.gaussian_filter(signal, 0.9))


def make_flagged_frames(rng, count, dtype="u2", flag=65535):
    frames = np.array([make_photons(rng) for _ in range(count)], dtype)
    frames[:, *MODULE] = flag
    return frames


def make_integrating_frames(rng, count, *, has_beam):
    return [
        (GAIN * (has_beam * make_photons(rng) + rng.normal(0, 0.3, SHAPE))).astype("f4")
        for _ in range(count)
    ]


def count_kept(finder, frames):
    return sum(result.verdict != "miss" for result in finder.judge_all(frames))


@pytest.mark.parametrize(("dtype", "flag"), [("u2", 65535), ("i4", -1), ("f4", np.nan)])
def test_a_fixed_calibration_does_not_hide_spots_on_a_recovered_module(rng, dtype, flag):
    finder, flagged_frames = HitFinder(device="cpu"), make_flagged_frames(rng, 6, dtype, flag)
    finder.calibrate(flagged_frames)
    assert finder.mask(flagged_frames[0])[MODULE].all()
    hit = make_photons(rng, 20).astype(dtype)
    results = list(finder.judge_all([flagged_frames[0], hit, flagged_frames[1]]))
    assert [result.verdict for result in results] == ["miss", "hit", "miss"]
    assert [result.is_calibration_stale for result in results] == [False, True, False]
    assert results[1].spots >= 15


@pytest.mark.slow
def test_a_recovered_module_is_unmasked_within_a_few_frames(rng):
    finder = HitFinder(device="cpu")
    count_kept(finder, make_flagged_frames(rng, Learner.EPOCH_FRAMES + 4))
    hits = [make_photons(rng, 20).astype("u2") for _ in range(4)]
    assert [finder.judge(hit).verdict for hit in hits] == ["hit"] * 4
    assert not finder.mask(hits[0]).any()


@pytest.mark.slow
@pytest.mark.parametrize("dark_count", [30, 120])
def test_the_beam_after_dark_frames_restarts_learning(rng, dark_count):
    finder = HitFinder(device="cpu")
    count_kept(finder, make_integrating_frames(rng, dark_count, has_beam=False))
    count_kept(finder, make_integrating_frames(rng, 16, has_beam=True))
    assert count_kept(finder, make_integrating_frames(rng, 40, has_beam=True)) <= 4


def test_every_region_of_a_large_flagged_area_contains_a_probe():
    is_flagged = np.zeros((600, 600), bool)
    is_flagged[:300] = is_flagged[400, 17] = True
    pixels = np.flatnonzero(is_flagged).astype(np.int32)
    causes = np.full(len(pixels), BadPixelCause.FLAGGED, np.uint8)
    probes = select_probe_pixels(Calibration(9, bad_pixels=pixels, bad_pixel_causes=causes))
    assert len(probes) < len(pixels) / 10
    assert np.diff(probes[:-1]).max() <= 15
    assert probes[-1] == 400 * 600 + 17


@pytest.mark.parametrize(
    ("values", "expected"),
    [([-1, -1], False), ([np.nan, 0], True), ([4e9, 4e9], False), ([4e9, 4e9, 3], True)],
)
def test_probe_values_are_data_unless_invalid_or_a_plateau(values, expected):
    assert has_valid_data(np.array(values), 0.0, 1e30) is expected


@pytest.mark.slow
@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_the_gpu_reads_the_probe_pixels_of_each_frame(rng, device, dtype):
    frames, indices = rng.integers(1000, size=(2, 33, 35)).astype(dtype), np.array([0, 7, 1154])
    backend, layout = get_backend(device), TileLayout(Context(Setup((33, 35), frames.dtype)))
    backend.load_frames([Image.from_array(frame) for frame in frames], layout)
    assert np.array_equal(backend.gather_pixels(indices), frames.reshape(2, -1)[:, indices])


def count_observed(schedule, positions, *, is_stale=False):
    observed_count = 0
    for position in positions:
        schedule.record_judgement(is_stale)
        observed_count += schedule.should_observe(position)
    return observed_count


def test_the_schedule_observes_every_frame_only_while_learning():
    schedule = ObservationSchedule(interval=50)
    assert count_observed(schedule, range(100)) == 100
    assert count_observed(schedule, range(100, 600)) == 10
    schedule.follow_learner(is_learning=True, restart_count=1)
    assert count_observed(schedule, range(600, 700)) == 100


def test_permanently_stale_frames_do_not_cause_permanent_observation():
    schedule = ObservationSchedule(interval=50)
    schedule.follow_learner(is_learning=False, restart_count=0)
    assert count_observed(schedule, range(8), is_stale=True) == 8
    assert count_observed(schedule, range(8, 5000), is_stale=True) < 400
