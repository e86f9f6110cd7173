"""The noise model, module edges and beam centre that are learned from the frames."""

import numpy as np
import pytest

from hitfinder.classify.scanner import Scanner
from hitfinder.classify.selfcal.learner import learn_calibration
from hitfinder.config.model import ModelSettings
from hitfinder.detector.setup import Setup
from hitfinder.frame import Image

GAIN = 22.0


def calibrate_frames(frames, **declared):
    setup, scanner = Setup(frames[0].shape, frames[0].dtype, **declared), Scanner(ModelSettings())
    return learn_calibration(
        setup, [scanner.observe_frame(Image.from_array(frame), setup) for frame in frames]
    )


def read_out(factory, photons, read_noise=0.15):
    """Return `photons` as charge, with read noise and a common mode for each of 16 chips."""
    common_mode = np.kron(factory.rng.normal(0, 0.5, (4, 4)), np.ones(np.array(factory.shape) // 4))
    noise = read_noise * (factory.rng.normal(size=factory.shape) + common_mode)
    return np.rint(GAIN * (photons + noise)).astype("i2")


@pytest.mark.parametrize("level", [0.0005, 0.02, 0.4, 3])
@pytest.mark.parametrize("read_noise", [0.05, 0.15])
def test_the_gain_is_learned_at_any_photon_rate(factory, level, read_noise):
    frame = read_out(factory, factory.make_frame(level=level), read_noise)
    assert calibrate_frames([frame]).response.gain == pytest.approx(0.95 * GAIN, rel=0.25)


def test_read_noise_is_measured_apart_from_photons_and_common_mode(factory):
    response = calibrate_frames([read_out(factory, factory.make_frame(level=0.001))]).response
    assert response.read_noise == pytest.approx(0.15 * GAIN, rel=0.1)


@pytest.mark.parametrize("level", [0, 0.001, 3])
def test_a_declared_gain_is_used(factory, level):
    calibration = calibrate_frames([read_out(factory, factory.make_frame(level=level))], gain=GAIN)
    assert (calibration.response.gain, calibration.warning) == (GAIN, "")


@pytest.mark.parametrize("level", [0.001, 3])
@pytest.mark.parametrize("declared", [2.0, 200.0])
def test_a_contradicted_gain_is_replaced_with_a_warning(factory, level, declared):
    frame = read_out(factory, factory.make_frame(level=level))
    calibration = calibrate_frames([frame], gain=declared)
    assert calibration.response.gain == pytest.approx(GAIN, rel=0.2)
    assert f"declared gain of {declared:g}" in calibration.warning


def test_equal_spots_on_a_dark_frame_are_not_taken_for_photons(factory, judge):
    photons = factory.rng.poisson(factory.draw_spots(factory.pick_positions(40), 25, sigma=0.6))
    assert judge(read_out(factory, photons, read_noise=0.35)).verdict != "miss"


def test_weak_spots_over_sparse_photons_are_kept_and_the_blank_is_not(factory, judge):
    blank = factory.make_frame(level=0.001)
    spots = factory.rng.poisson(factory.draw_spots(factory.pick_positions(6), 20, sigma=0.6))
    verdicts = [judge(read_out(factory, photons)).verdict for photons in (blank, blank + spots)]
    assert verdicts == ["miss", "maybe"]


def test_module_edges_are_found_where_stacked_modules_differ(factory):
    levels = np.repeat([1.0, 3.0, 1.0, 4.0], 128)[:, None]
    frames = [factory.rng.poisson(levels, factory.shape).astype("u2") for _ in range(4)]
    assert calibrate_frames(frames).module_edges == ((128, 256, 384), ())


def test_a_bright_sensor_edge_is_a_module_edge(factory):
    signal = np.zeros(factory.shape)
    signal[:, 255:257] = 4
    frames = [factory.make_frame(signal) for _ in range(4)]
    assert calibrate_frames(frames).module_edges == ((), (256,))


def test_a_smooth_frame_has_no_module_edges(factory):
    assert calibrate_frames([factory.make_hit() for _ in range(4)]).module_edges == ((), ())


def test_a_large_shadow_does_not_move_the_beam(factory):
    ring = 1 + 3 * np.exp(-0.5 * ((factory.compute_radii() - 150) / 25) ** 2)
    is_lit = np.indices(factory.shape).sum(0) > 400
    frames = [factory.rng.poisson(ring * is_lit).astype("u2") for _ in range(4)]
    assert calibrate_frames(frames).beam_px == pytest.approx((256, 256), abs=4)
