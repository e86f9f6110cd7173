"""The region kernels, on the CPU and on the GPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hitfinder.classify.guard import columns as c
from hitfinder.classify.pixels.cpu import CpuBackend
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.scan import scan_images
from hitfinder.detector.context import Context, NoiseModel
from hitfinder.detector.setup import Setup
from hitfinder.frame import Image
from tests.classify.gpu.emulator import GPUS, get_backend


def find_regions(backend, frames):
    layout = TileLayout(Context(Setup(frames[0].shape, frames[0].dtype)))
    images, beams = (
        [Image.from_array(frame) for frame in frames],
        layout.to_panel_coordinates((0.0, 0.0)),
    )
    return [
        frame_scan.regions
        for frame_scan in scan_images(backend, images, layout, NoiseModel(), beams)[0]
    ]


@pytest.mark.parametrize("device", GPUS)
def test_a_gpu_measures_the_regions_of_the_cpu(factory, device):
    factory.shape = 200, 260
    signals = [factory.draw_spots([(50, 60), (140, 190)], 5000, sigma) for sigma in (0.7, 5)]
    frames = [factory.make_frame(signal) for signal in (signals[0], 0.0, signals[1])]
    for frame, actual in zip(frames, find_regions(get_backend(device), frames), strict=True):
        (expected,) = find_regions(CpuBackend(), [frame])
        np.testing.assert_allclose(actual.table, expected.table, rtol=0.01, atol=0.01)


def test_a_line_is_unbounded_and_a_spot_beside_it_is_bounded(factory):
    signal = factory.draw_spots([(100, 300)], 500)
    signal[:, 100] += 50
    (regions,) = find_regions(CpuBackend(), [factory.make_frame(signal)])
    is_strong = regions.table[:, c.Z] > 7
    bounded = regions.table[is_strong & (regions.table[:, c.IS_BOUNDED] > 0)]
    assert is_strong.sum() > 20
    assert bounded[:, [c.SS, c.FS]] == pytest.approx(np.array([[100, 300]]), abs=0.2)


@given(st.integers(1, 60), st.integers(1, 60), st.integers(0, 2**32 - 1))
def test_any_frame_gives_finite_regions_near_their_seeds(rows, columns, seed):
    rng = np.random.default_rng(seed)
    frame = rng.poisson(2, (rows, columns)).astype("f4")
    values = rng.choice([np.nan, np.inf, -1, -1e20, 300, 1e20], 12)
    frame[rng.integers(rows, size=12), rng.integers(columns, size=12)] = values
    (regions,) = find_regions(CpuBackend(), [frame])
    assert np.isfinite(regions.table[:, [c.SS, c.FS, c.PHOTONS]]).all()
    assert (abs(regions.table[:, :2] - regions.seeds[:, :2]) < 100).all()
