"""Planted spots through the whole scan, on the CPU and on the GPU."""

import numpy as np
import pytest

from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.scan import scan_images
from hitfinder.codec import encode
from hitfinder.detector.context import Context, NoiseModel
from hitfinder.detector.setup import Panel, Setup
from tests.classify.gpu.emulator import GPUS, get_backend

pytestmark = pytest.mark.parametrize("device", ["cpu", *GPUS])

SHAPE = 160, 210
ROWS, COLUMNS = np.indices(SHAPE)
POSITIONS = [(20.3, 30.6), (47.5, 119.8), (100.0, 60.2), (143.7, 190.4)]


def draw_spots(positions=POSITIONS, photons=400, sigma=1.0):
    shapes = [
        np.exp(-((ROWS - y) ** 2 + (COLUMNS - x) ** 2) / (2 * sigma**2)) for y, x in positions
    ]
    return sum(photons * shape / shape.sum() for shape in shapes)


def sample_counts(mean, dtype="u2"):
    return np.random.default_rng(1).poisson(np.broadcast_to(mean, SHAPE)).astype(dtype)


def measure_spots(device, pixels, beam=(0.0, 0.0), **setup):
    """Return the measurements of the candidates above 6 sigma in `pixels`, sorted by row."""
    layout = TileLayout(Context(Setup(SHAPE, pixels.dtype, **setup)))
    beams = layout.to_panel_coordinates(beam)
    (frame_scan,), _ = scan_images(
        get_backend(device), [encode(pixels)], layout, NoiseModel(), beams
    )
    significant = frame_scan.measures[frame_scan.measures[:, p.NARROW_Z] > 6]
    return significant[np.argsort(significant[:, p.SS])]


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i2", "i4", "f4"])
def test_spots_are_located_and_integrated_and_flags_are_not_spots(device, dtype):
    pixels = sample_counts(2 + draw_spots(), dtype)
    flag = np.nan if dtype == "f4" else np.array(-1).astype(dtype)
    pixels[70:78] = pixels[:, 150:152] = pixels[120, 20] = flag
    measures = measure_spots(device, pixels)
    np.testing.assert_allclose(measures[:, [p.SS, p.FS]], POSITIONS, atol=0.25)
    np.testing.assert_allclose(measures[:, p.PHOTONS], 400, rtol=0.2)
    assert not measures[:, p.OVERLOADS].any()


def test_a_top_value_inside_a_spot_is_an_overload(device):
    pixels = sample_counts(2 + draw_spots([(100, 60)], 60_000))
    pixels[100, 60] = 65535
    (spot,) = measure_spots(device, pixels)
    assert spot[p.OVERLOADS] == 1
    np.testing.assert_allclose(spot[[p.SS, p.FS]], (100, 60), atol=0.1)


def test_negative_values_about_a_pedestal_are_data(device):
    pixels = sample_counts(100 + draw_spots(photons=10_000), "i2") - 100
    np.testing.assert_allclose(measure_spots(device, pixels)[:, p.PHOTONS], 10_000, rtol=0.1)


def test_a_masked_spot_is_not_seen(device):
    mask = np.hypot(ROWS - 100, COLUMNS - 60) < 5
    measures = measure_spots(device, sample_counts(2 + draw_spots()), mask=mask)
    np.testing.assert_allclose(measures[:, [p.SS, p.FS]], np.delete(POSITIONS, 2, 0), atol=0.25)


def test_a_step_between_panels_is_no_feature(device):
    panels = [
        Panel(str(n), (0, 160), span, (0.0, 0.0)) for n, span in enumerate([(0, 99), (99, 210)])
    ]
    assert not len(
        measure_spots(device, sample_counts(np.where(COLUMNS < 99, 1, 300)), panels=tuple(panels))
    )


def test_a_ring_and_a_streak_show_in_their_own_measures(device):
    ring = 8 * np.exp(-((np.hypot(ROWS - 79.5, COLUMNS - 104.5) - 60) ** 2) / 2)
    streak = 8 * np.exp(-((ROWS - 79.5) ** 2) / 2)
    for mean, expected_field, other_field in (
        (ring, p.RING_Z, p.STREAK_Z),
        (streak, p.STREAK_Z, p.RING_Z),
    ):
        measures = measure_spots(
            device, sample_counts(2 + mean + draw_spots([(79.5, 164.5)])), beam=(105.0, 80.0)
        )
        brightest = measures[measures[:, p.SNR].argmax()]
        assert brightest[expected_field] > 8 > 4 > abs(brightest[other_field])
