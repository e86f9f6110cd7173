import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hitfinder.detector.context import Calibration, Context
from hitfinder.detector.setup import Panel, Setup
from hitfinder.frame import Image
from hitfinder.monitor.display_geometry import DisplayGeometry, Grid
from hitfinder.monitor.display_image import DisplayImage
from hitfinder.monitor.pooling import compute_contrast, pool_image
from tests.monitor import factories


def compute_positions(geometry, *indices):
    ss, fs = np.array(indices, float).T
    return geometry.compute_positions(ss, fs, geometry.find_panels(ss, fs)).tolist()


def test_positions_on_rotated_panels():
    geometry = DisplayGeometry.from_context(factories.create_context(), 0)
    assert compute_positions(geometry, *factories.SPOTS) == [
        list(position) for position in factories.SPOTS.values()
    ]


@pytest.mark.parametrize(
    ("beam_px", "position", "optics"),
    [(None, [-9.5, -4.5], None), ((4, 3), [-3.5, -2.5], (1000, 1))],
)
def test_an_image_without_panels_has_optics_only_with_a_beam_centre(beam_px, position, optics):
    setup = Setup((10, 20), np.dtype("u2"), pixel_m=1e-4, distance_m=0.1, wavelength_a=1)
    geometry = DisplayGeometry.from_context(Context(setup, Calibration(9, beam_px=beam_px)), 0)
    assert (compute_positions(geometry, (0, 0)), geometry.optics) == ([position], optics)


@given(st.integers(2, 30), st.integers(1, 30), st.integers(1, 900), st.integers(0, 99))
def test_pooling_equals_numpy(rows, columns, max_cells, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(65500, 65536, (rows, columns)).astype("u2")
    mask, split_row = rng.random(pixels.shape) < 0.3, rng.integers(1, rows)
    panels = tuple(
        Panel("p", span, (0, columns), (0, 0)) for span in ((0, split_row), (split_row, rows))
    )
    grid = Grid(
        DisplayGeometry.from_context(Context(Setup(pixels.shape, pixels.dtype, panels)), 0),
        max_cells=max_cells,
    )
    pooled = pool_image(Image.from_array(pixels), mask, grid)
    ss, fs = np.indices(pixels.shape).reshape(2, -1)
    cell_indices = grid.find_cells(ss, fs, grid.geometry.find_panels(ss, fs))
    is_valid = (~mask & (pixels < 65534)).ravel()
    for cell in range(grid.size):
        cell_pixels = pixels.ravel()[(cell_indices == cell) & is_valid]
        expected = (cell_pixels.max(), cell_pixels.mean()) if len(cell_pixels) else (np.nan, np.nan)
        assert (pooled.maxima[cell], pooled.means[cell]) == pytest.approx(expected, nan_ok=True)
        assert pooled.masked[cell] == (len(cell_pixels) < (cell_indices == cell).sum())


@pytest.mark.parametrize(
    ("dtype", "flag"),
    [("u4", 2**32 - 1), ("i4", -(2**31)), (">f8", np.nan), ("f4", np.inf), ("f4", 7)],
)
def test_flagged_pixels_are_excluded(dtype, flag):
    pixels = np.array([[0, 4], [2, flag]], dtype)
    geometry = DisplayGeometry.from_context(
        Context(Setup((2, 2), pixels.dtype, flag_values=(7,))), 0
    )
    pooled = pool_image(
        Image.from_array(pixels), np.zeros((2, 2), bool), Grid(geometry, max_cells=1)
    )
    assert [part.tolist() for part in pooled] == [[4], [2], [True]]


def test_a_window_holds_only_what_it_shows_at_full_resolution():
    context = factories.create_context()
    x, y = factories.SPOTS[340, 80]
    grid = Grid(DisplayGeometry.from_context(context, 0), (x - 10.5, y - 5.5, x + 10.5, y + 5.5))
    assert (grid.step, grid.bounds.tolist()) == (1, [[330, 351, 75, 86]])
    pooled = pool_image(factories.create_sample()[0].image, context.build_mask(), grid)
    assert (pooled.maxima == 500).sum() == 25


def test_a_window_outside_the_detector_gives_an_empty_image():
    context = factories.create_context()
    outside_grid = Grid(DisplayGeometry.from_context(context, 0), (5000, 5000, 5001, 5001))
    empty = pool_image(factories.create_sample()[0].image, context.build_mask(), outside_grid)
    assert DisplayImage.from_values(compute_contrast(empty, outside_grid), outside_grid).tiles == []


def test_contrast_is_in_sigmas_whatever_the_background():
    pixels = np.full((60, 120), 100, "u2")
    pixels[:, 60:], pixels[30, 30], pixels[30, 90] = 400, 150, 500
    grid = Grid(DisplayGeometry.from_context(Context(Setup(pixels.shape, pixels.dtype)), 0))
    (sigmas,) = grid.split_by_panel(
        compute_contrast(pool_image(Image.from_array(pixels), pixels == 0, grid), grid)
    )
    assert sigmas[30, [10, 30, 90]] == pytest.approx([0, 5, 5], abs=0.05)


def test_an_encoded_image_keeps_values_to_a_few_percent():
    grid = Grid(DisplayGeometry.from_context(Context(Setup((100, 100), np.dtype("f4"))), 0))
    values = np.random.default_rng(0).uniform(1000, 1010, grid.size).astype("f4")
    values[:3] = np.nan, 1100, 2000
    image = DisplayImage.from_values(values, grid, np.arange(grid.size) == 1)
    codes = np.frombuffer(zlib.decompress(image.codes), np.uint8)
    assert (codes[0], (codes >= 128).sum()) == (128, 2)
    decoded = image.unit * np.sinh(((codes[1:] & 127) - 1.0) * image.stride)
    assert decoded == pytest.approx(values[1:] - image.black, rel=0.04, abs=0.2)
