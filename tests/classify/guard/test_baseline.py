"""The guard's limits and the ice geometry, from made-up features."""

import numpy as np
import pytest

from hitfinder.classify.guard.baseline import get_fixed_limits, learn_baseline
from hitfinder.classify.guard.features import FEATURE_DTYPE
from hitfinder.classify.guard.kinds import Kind
from hitfinder.classify.selfcal.ice import compute_ring_radii, fit_ice_geometry
from hitfinder.config.model import ICE_RINGS_A
from hitfinder.detector.context import Calibration
from hitfinder.serialization import deserialize, serialize

AREA = np.random.default_rng(0).uniform(-500, 500, (1000, 2))
FIXED_LIMITS = get_fixed_limits(10**6)


def make_features(positions, kind):
    records = np.zeros(len(positions), FEATURE_DTYPE)
    records["position"], records["centre"], records["kind"] = positions, positions + 500, kind
    return records


def learn_from_counts(counts, kind, half_width=500):
    rng = np.random.default_rng(1)
    frames = [make_features(rng.uniform(-half_width, half_width, (n, 2)), kind) for n in counts]
    return learn_baseline(frames, (0.0, 0.0), np.empty(0), AREA, 10**6)


def draw_ring_features(rng, radii, count):
    angles = rng.uniform(0, 2 * np.pi, count)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    return make_features(rng.normal(rng.choice(radii, count), 0.7)[:, None] * directions, Kind.SPOT)


@pytest.mark.parametrize(("rate", "expected"), [(0, 4), (1, 5), (5, 13), (20, 35)])
def test_the_limit_follows_the_zinger_rate(rate, expected):
    limits = learn_from_counts(np.random.default_rng(2).poisson(rate, 100), Kind.POINT).limits
    assert (limits[0], limits[2]) == (3, pytest.approx(expected, abs=2))


@pytest.mark.parametrize("kind", [Kind.SPOT, Kind.SHARP, Kind.POINT])
@pytest.mark.parametrize(
    ("counts", "half_width"),
    [
        pytest.param(np.full(100, 15), 500, id="constant"),
        pytest.param(np.geomspace(5, 200, 100).astype(int), 500, id="widely spread"),
        pytest.param(np.random.default_rng(3).poisson(15, 100), 300, id="near the beam"),
    ],
)
def test_a_run_of_hits_does_not_raise_its_own_limit(kind, counts, half_width):
    assert learn_from_counts(counts, kind, half_width).limits[kind] <= FIXED_LIMITS[kind]


def test_ten_spots_always_reach_the_limit():
    counts = np.random.default_rng(4).poisson(12, 100)
    assert learn_from_counts(counts, Kind.SPOT).limits[0] <= 8


def test_a_baseline_survives_packing():
    baseline = learn_from_counts([3] * 30, Kind.POINT)
    restored = deserialize(
        serialize(Calibration(30, guard_baseline=baseline)), Calibration
    ).guard_baseline
    assert (restored.limits, restored.recurrent.shape) == (
        baseline.limits,
        baseline.recurrent.shape,
    )


def test_ice_rings_are_found_without_a_geometry():
    rng, radii = np.random.default_rng(5), compute_ring_radii(ICE_RINGS_A, 700.0, 1.3)[:5]
    geometry = fit_ice_geometry([draw_ring_features(rng, radii, 50) for _ in range(5)], (0.0, 0.0))
    assert compute_ring_radii(ICE_RINGS_A, *geometry)[:5] == pytest.approx(radii, abs=1.5)


def test_the_rings_of_another_powder_are_not_taken_for_ice():
    rng, radii = np.random.default_rng(6), 110 * np.sqrt([3, 4, 8, 11, 12, 16])
    frames = [draw_ring_features(rng, radii, 60) for _ in range(5)]
    assert fit_ice_geometry(frames, (0.0, 0.0)) is None
