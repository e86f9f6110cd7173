"""Spot shapes of the simulator, and the labels of the candidates on them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from hitfinder.classify.scanner import Scanner
from hitfinder.config.model import ModelSettings
from hitfinder.frame import Image
from hitfinder.learn.simulate import Sample, Simulator, build_standard_experiment
from hitfinder.learn.simulate.draw import BLOB, add_blobs
from hitfinder.learn.simulate.spot_shapes import draw_satellites
from hitfinder.learn.training.examples import FAINT, build_frame_example

CENTRE = 50


def create_blobs(**fields):
    blobs = np.zeros(1, BLOB)
    defaults = {"ss": CENTRE, "fs": CENTRE, "photons": 1, "along": 0.6, "across": 0.6}
    for name, value in (defaults | fields).items():
        blobs[name] = value
    return blobs


def render_blobs(blobs, tails=0.0):
    image = np.zeros((2 * CENTRE + 1,) * 2, np.float32)
    add_blobs(image, blobs, tails)
    return image


def create_simulator(**sample_fields):
    experiment = build_standard_experiment(0.25, crystal_share=1)
    sample = replace(experiment.sample, second_lattice=0, **sample_fields)
    return Simulator(replace(experiment, sample=sample))


@given(
    length=st.floats(0.1, 36),
    arc=st.floats(0, 36),
    across=st.floats(0.05, 2),
    angle=st.floats(-4, 4),
    curvature=st.floats(0, 0.03),
    taper=st.floats(-5, 5),
    tails=st.sampled_from([0.0, 0.2]),
)
def test_a_swept_spot_conserves_its_photons(length, arc, across, angle, curvature, taper, tails):
    blobs = create_blobs(
        length=length, arc=arc, across=across, angle=angle, curvature=curvature, taper=taper
    )
    assert render_blobs(blobs, tails).sum() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize(
    ("offset", "expected"), [(0, [0, 1, 0]), (0.2, [0, 1, 0]), (0.5, [0, 0.5, 0.5])]
)
def test_a_narrow_spot_fills_one_pixel_unless_it_lies_on_an_edge(offset, expected):
    image = render_blobs(create_blobs(fs=CENTRE + offset, along=0.05, across=0.05))
    assert image[CENTRE, CENTRE - 1 : CENTRE + 2] == pytest.approx(expected, abs=1e-3)


def test_a_streak_has_its_length_in_the_direction_of_its_angle():
    image = render_blobs(create_blobs(length=30, angle=np.pi / 2))
    assert (image > image.max() / 2).sum(0).max() == pytest.approx(30, abs=1)
    assert (image > image.max() / 2).sum(1).max() == 1


def test_a_tapered_streak_has_a_head_and_a_tail():
    profile = render_blobs(create_blobs(length=20, taper=2)).sum(0)
    assert profile[CENTRE + 5] / profile[CENTRE - 5] == pytest.approx(np.e**2, rel=0.05)


def test_an_arc_follows_the_circle_of_its_curvature():
    image = render_blobs(create_blobs(arc=30, curvature=1 / 40))
    ss, fs = np.nonzero(image > image.max() / 3)
    assert np.ptp(ss) >= 28
    assert np.hypot(ss - CENTRE, fs - CENTRE + 40) == pytest.approx(40, abs=1)


def test_a_spot_outside_the_image_adds_nothing():
    assert not render_blobs(create_blobs(ss=-200, length=30, arc=5)).any()


def test_streaks_grow_with_the_radius():
    simulator, rng = create_simulator(streak_length=12), np.random.default_rng(0)
    blobs = np.concatenate([simulator.draw_lattice_spots(rng) for _ in range(10)])
    radii = 1 / blobs["curvature"]
    assert np.median(blobs["length"][radii > 230]) > 2 * np.median(blobs["length"][radii < 80])


def test_a_split_spot_has_one_weaker_twin():
    (twin,) = draw_satellites(np.random.default_rng(0), create_blobs(), Sample(split=5))
    assert 3.5 <= np.hypot(twin["ss"] - CENTRE, twin["fs"] - CENTRE) <= 6
    assert 0.15 <= twin["photons"] < 1


def test_fringes_are_symmetric_and_fade_with_their_order():
    fringes = draw_satellites(np.random.default_rng(0), create_blobs(), Sample(fringe_spacing=4))
    distances = np.hypot(fringes["ss"] - CENTRE, fringes["fs"] - CENTRE)
    assert distances[:6] / distances[2] == pytest.approx([3, 2, 1, 1, 2, 3])
    assert fringes["photons"][3] > fringes["photons"][4] > fringes["photons"][5] > 0


def test_an_aligned_crystal_with_a_long_axis_gives_close_rows():
    simulator = create_simulator(cell=(15, 15, 120, 90, 90, 90), domain_a=300, aligned=True)
    rng, beam, distances = np.random.default_rng(0), simulator.experiment.beam, []
    for _ in range(10):
        blobs = simulator.draw_lattice_spots(rng)
        points = np.column_stack([blobs["ss"], blobs["fs"]])
        distances += KDTree(points).query(points, 2)[0][:, 1].tolist()
    expected = beam.wavelength_a * beam.distance_px / 120
    assert np.median(distances) == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("shape", ["streak_length", "arc_length"])
def test_every_candidate_on_an_extended_spot_is_labelled_a_spot(shape):
    simulator = create_simulator(spots=(10, 10), boost=(10, 10), **{shape: 40})
    shot, scanner = simulator.simulate_shot(0), Scanner(ModelSettings())
    context = scanner.calibrate_from_frame(Image.from_array(shot.pixels), simulator.get_setup())
    example = build_frame_example(scanner, shot, context, 0)
    assert example.counts[0] > 30
    assert np.mean(example.patch_classes >= FAINT) > 0.85
