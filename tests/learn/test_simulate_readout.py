"""The simulated detector: charge transport, overloads, module layouts and defects."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import find_peaks

from hitfinder.learn.simulate import Artefacts, Beam, Detector, Experiment, Simulator
from hitfinder.learn.simulate.charge import bloom_charge, share_charge

SIDE = 64
DETECTOR = Detector((1, 1), (SIDE, SIDE), dtype="f4", read_noise=0.05)
FAR_BEAM = Beam(distance_px=1e5, centre=(-1, -1), beamstop=0, flux_scatter=0)


def read_frame(expected_photons, artefacts=None, seed=0, **detector_fields):
    """Return a frame and its faulty pixels, for a detector in no shadow."""
    detector = replace(DETECTOR, **detector_fields)
    simulator = Simulator(Experiment(detector, FAR_BEAM, artefacts=artefacts or Artefacts()), seed)
    image = np.broadcast_to(np.float32(expected_photons), simulator.geometry.shape)
    return simulator.readout.read_frame(np.random.default_rng(0), image)


@given(st.floats(0.02, 0.5), st.integers(0, 1000))
def test_charge_sharing_conserves_charge(sigma, photon_count):
    photons = np.zeros((5, 5), np.float32)
    photons[2, 2] = photon_count
    charge = share_charge(np.random.default_rng(0), photons, sigma)
    assert charge.sum() == pytest.approx(photon_count, rel=1e-4)


def test_each_photon_is_shared_differently():
    photons = np.zeros((120, 120), np.float32)
    photons[1::3, 1::3] = 1
    collected = share_charge(np.random.default_rng(0), photons, 0.1)[1::3, 1::3]
    assert 0.2 < np.mean(collected > 0.98) < 0.5
    assert 0.1 < np.mean(collected < 0.6) < 0.3


@pytest.mark.parametrize(("is_round", "expected_shape"), [(False, (9, 1)), (True, (3, 3))])
def test_blooming_fills_the_nearest_pixels(is_round, expected_shape):
    charge = np.zeros((41, 41), np.float32)
    charge[20, 20] = 9 * 101
    bloom_charge(charge, 100, is_round)
    assert tuple(np.ptp(np.argwhere(charge > 100), 0) + 1) == expected_shape
    assert charge.sum() == 9 * 101


@pytest.mark.parametrize(
    ("dtype", "overload", "expected"),
    [
        ("i4", "clip", 1000),
        ("i4", "flag", -1),
        ("u2", "flag", 65535),
        ("f4", "flag", np.nan),
        ("f4", "zero", 0),
        ("i4", "wrap", 500),
    ],
)
def test_an_overload_is_stored_in_the_chosen_way(dtype, overload, expected):
    frame, _ = read_frame(1500, dtype=dtype, overload=overload, saturation=1000)
    assert frame.mean() == pytest.approx(expected, rel=0.01, nan_ok=True)


def test_module_edges_have_their_gain():
    frame, _ = read_frame(1000, edge_gain=2, edge_width=2)
    expected = [2000, 2000, 1000, 1000, 2000, 2000]
    assert frame[2:-2].mean(0)[[0, 1, 2, -3, -2, -1]] == pytest.approx(expected, rel=0.02)


def test_column_noise_is_shared_by_a_column():
    frame, _ = read_frame(0, Artefacts(column_noise=1))
    assert frame.mean(0).std() == pytest.approx(1, rel=0.25)
    assert frame.std(0).mean() == pytest.approx(0.05, rel=0.1)


def test_modules_differ_in_read_noise():
    frame, _ = read_frame(0, modules=(8, 1), stacked=True, module_scatter=0.3)
    assert np.log(frame.reshape(8, -1).std(1)).std() > 0.1


@given(st.integers(0, 10**6))
def test_defects_change_only_the_pixels_that_are_listed(seed):
    frame, fault_pixels = read_frame(0, Artefacts(defects=3), seed)
    assert abs(frame.ravel()[fault_pixels]).max() > 0.3
    assert abs(np.delete(frame, fault_pixels)).max() < 0.3


def test_a_spot_on_a_slab_lands_on_the_pixel_with_its_lab_position():
    detector = replace(DETECTOR, modules=(3, 3), stacked=True, slab=True)
    geometry = Simulator(Experiment(detector)).geometry
    x, y = geometry.x[5::17, 3::19].ravel(), geometry.y[5::17, 3::19].ravel()
    blobs = geometry.project_blobs(x, y, np.arange(len(x)), np.ones(len(x)), 1)
    assert (geometry.shape, geometry.is_sensor.all()) == ((3 * SIDE, 3 * SIDE), True)
    blobs = np.sort(blobs, order="photons")
    ss, fs = np.mgrid[5 : 3 * SIDE : 17, 3 : 3 * SIDE : 19].reshape(2, -1)
    assert blobs["ss"] == pytest.approx(ss, abs=1e-3)
    assert blobs["fs"] == pytest.approx(fs, abs=1e-3)


def test_sharp_rings_recur_at_the_same_radii():
    experiment = Experiment(replace(DETECTOR, module_shape=(400, 400)), Beam(distance_px=1e4))
    generator = Simulator(
        replace(experiment, artefacts=Artefacts(sharp_rings=10))
    ).background_generator
    first, second = (
        find_peaks(generator.draw_background(np.random.default_rng(n), 1).photons.diagonal())[0]
        for n in range(2)
    )
    assert len(first) >= 10
    np.testing.assert_array_equal(first, second)


def test_obstacles_cast_sharp_shadows():
    experiment = Experiment(DETECTOR, Beam(beamstop=-9))
    clear, shadowed = (
        Simulator(replace(experiment, artefacts=Artefacts(obstacles=n))).geometry.transmission
        for n in (0, 4)
    )
    assert abs(np.diff(clear)).max() < 0.01
    assert abs(np.diff(shadowed)).max() > 0.2
