"""One plain NumPy reference for the pixel pass, on the CPU and on the GPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import correlate2d

from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.codec import encode
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Panel, Setup
from hitfinder.frame import Image
from tests.classify.gpu.emulator import GPUS, get_backend

TYPES = ["u1", "u2", "u4", "i2", "i4", "f4", "i1", "i8", "f8", ">u2"]


def compute_reference_windows(pixels, layout):
    """Each tile's window, with NaN where it is masked, listed as a flag or off its panel."""
    setup, windows = layout.setup, []
    values = np.where(np.isin(pixels, setup.flag_values), np.nan, pixels).astype("f4")
    for top, left, panel in layout.tiles:
        first, last, start, stop = layout.bounds[panel]
        padded = np.full(np.add(pixels.shape, 32), np.nan, "f4")
        region = np.s_[first:last, start:stop]
        padded[16:, 16:][region] = np.where(setup.mask[region], np.nan, values[region])
        windows.append(padded[top + 16 : top + 32, left + 16 : left + 32])
    return np.array(windows)


def compute_reference_contrast(window, low, high):
    valid = (low <= window) & (window <= high)
    mean = window[valid].mean(dtype=float) if valid.any() else 0.0
    filled = np.where(valid, window.astype(float), mean)
    narrow = correlate2d(filled, np.outer([1, 2, 1], [1, 2, 1]), "same")[2:-2, 2:-2]
    broad = correlate2d(filled, np.ones((5, 5)), "same")[2:-2:2, 2:-2]
    return mean, narrow.max(), broad.max()


def list_flag_values(dtype):
    if dtype.kind == "f":
        return [np.nan, np.inf, -np.inf]
    top = np.iinfo(dtype).max
    return [top, top - 1] if dtype.kind == "u" else [-1, -2, np.iinfo(dtype).min]


@st.composite
def draw_frame(draw, dtype):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, columns = shape = draw(st.sampled_from([(1, 1), (3, 70), (50, 5), (41, 77), (54, 130)]))
    max_value = 1e6 if dtype.kind == "f" else min(np.iinfo(dtype).max - 2, 1e6)
    level = min(draw(st.sampled_from([0.01, 3, 60, 2500, 2600, 40_000])), max_value / 2)
    pixels = rng.poisson(level, shape) + (rng.random(shape) < 0.001) * 50 * level
    pedestal = draw(st.booleans()) and dtype.kind != "u"
    pixels = np.minimum(pixels - pedestal * level, max_value).astype(dtype)
    for flag in list_flag_values(dtype):
        pixels[rng.random(shape) < draw(st.sampled_from([0, 0, 0.001, 0.4]))] = flag
    mask = rng.random(shape) < draw(st.sampled_from([0, 0, 0.001, 0.5, 1]))
    panels = ()
    if min(shape) > 4 and draw(st.booleans()):  # three, which leave a corner and a gap uncovered
        row, column = rng.integers(2, rows - 1), rng.integers(2, columns - 1)
        spans = [
            ((0, row), (0, column)),
            ((0, row), (column, columns)),
            ((row + 1, rows), (1, column)),
        ]
        panels = tuple(Panel(str(n), *span, (0.0, 0.0)) for n, span in enumerate(spans))
    flag_values = draw(st.sampled_from([(), (), (), (2.0, 1e20)]))
    low = -level * 2 if pedestal else draw(st.sampled_from([0, 0, 1]))
    high = draw(st.sampled_from([max_value, max_value, level * 1.1 + 2]))
    setup = Setup(shape, dtype, panels, mask=mask, flag_values=flag_values)
    return pixels, TileLayout(Context(setup)), np.array([[low, high, 1, 0]], "f4")


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("dtype", TYPES)
@settings(max_examples=40)
@given(data=st.data())
@pytest.mark.slow
def test_windows_and_contrast_match_the_reference(device, dtype, data):
    pixels, layout, scales = data.draw(draw_frame(np.dtype(dtype)))
    backend = get_backend(device)
    image = encode(pixels) if data.draw(st.booleans()) else Image.from_array(pixels)
    backend.load_frames([image], layout)
    assert backend.collect_decode_errors() == [""]
    windows = compute_reference_windows(pixels, layout)
    actual = backend.read_windows(np.arange(len(windows)))[0]
    np.testing.assert_array_equal(actual, windows.reshape(-1, p.AREA))
    expected = np.array(
        [compute_reference_contrast(window, *scales[0, :2]) for window in windows]
    ).T
    tolerance = 1e-5 * abs(scales[0, p.LOW]) + 1e-5
    np.testing.assert_allclose(
        backend.compute_contrast(scales)[0], expected, rtol=1e-5, atol=tolerance
    )


@pytest.mark.parametrize("count", [2620, 2621, 2622, 4095, 4096, 65533])
def test_counts_that_would_overflow_sixteen_bits_are_summed_exactly(count):
    pixels = np.zeros((60, 200), "u2")
    pixels[20:45, 90:140] = count
    layout = TileLayout(Context(Setup(pixels.shape, pixels.dtype, mask=pixels > 65534)))
    backend = get_backend("cpu")
    backend.load_frames([Image.from_array(pixels)], layout)
    expected = [
        compute_reference_contrast(w, 0, 65533) for w in compute_reference_windows(pixels, layout)
    ]
    actual = backend.compute_contrast(np.array([[0, 65533, 1, 0]], "f4"))[0]
    np.testing.assert_array_equal(actual.T, expected)


@given(data=st.data())
def test_the_cores_cover_each_usable_pixel_once(data):
    _, layout, _ = data.draw(draw_frame(np.dtype("u2")))
    covered = np.zeros(layout.valid_mask.shape, int)
    for (top, left, _), bits in zip(layout.tiles, layout.valid_bits, strict=True):
        rows, columns = np.nonzero(bits[2:-2, None] >> np.arange(2, 14) & 1)
        covered[top + 2 + rows, left + 2 + columns] += 1
    np.testing.assert_array_equal(covered, layout.valid_mask)
