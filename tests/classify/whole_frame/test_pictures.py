import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from hitfinder.classify.whole_frame import ARCHITECTURES, get_network_class
from hitfinder.classify.whole_frame.contrast import normalise_contrast
from hitfinder.classify.whole_frame.preprocessing import DecodedFrame
from hitfinder.classify.whole_frame.resample import pool_maximum, resize_bilinear

VIEWS = {name: get_network_class(name).preprocessor for name in ARCHITECTURES}
sides, seeds = st.integers(8, 90), st.integers(0, 2**32)


def make_decoded_frame(pixels, mask=None, gain=1.0):
    valid_mask = np.ones(pixels.shape, "u1") if mask is None else (~mask).view("u1")
    return DecodedFrame(pixels.astype("f4"), valid_mask, -1e30, 1e30, gain, 0.0)


def make_blank(shape=(960, 960)):
    return np.random.default_rng(0).poisson(5, shape).astype("f4")


@given(sides, sides, seeds)
def test_the_non_robust_normalisation_is_the_published_formula(rows, columns, seed):
    rng = np.random.default_rng(seed)
    x = rng.poisson(rng.uniform(1, 50), (rows, columns)) + rng.uniform(0, 1000) + 0.0
    x[tuple(rng.integers((rows, columns), size=(5, 2)).T)] += rng.uniform(10, 3000, 5)
    boxes = sliding_window_view(np.pad(x, 2, "reflect"), (5, 5))
    published = (x - boxes.mean((2, 3))) / np.maximum(boxes.std((2, 3)), x.std())
    assert normalise_contrast(x.astype("f4"), robust=False) == pytest.approx(published, abs=1e-3)


@given(sides, sides, st.integers(4, 30), seeds)
def test_resizing_is_bilinear_with_negatives_at_zero(rows, columns, half, seed):
    x = np.random.default_rng(seed).normal(1, 1, (rows, columns)).astype("f4")
    clipped = torch.from_numpy(x).clamp(min=0)[None, None]
    expected = torch.nn.functional.interpolate(clipped, 2 * half, mode="bilinear", antialias=True)
    actual = resize_bilinear(x, np.ones(x.shape, "u1"), -np.inf, np.inf, 2 * half, 2 * half - 4)
    assert actual == pytest.approx(expected[0, 0, 2:-2, 2:-2].numpy(), abs=1e-4)


@given(st.integers(2, 90), st.integers(2, 90), st.integers(1, 40), seeds)
def test_shrinking_keeps_the_brightest_usable_block(rows, columns, side, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 1, (rows, columns)).astype("f4")
    valid_mask = rng.random((rows, columns)) > 0.1
    blocks = sliding_window_view(np.where(valid_mask & (x <= 2), x, np.nan), (2, 2)).sum((2, 3))
    actual = pool_maximum(x, valid_mask.view("u1"), np.float32(-9), np.float32(2), side)
    best = [np.fmax.reduce(values, None) for values in (actual, blocks)]
    assert best[0] == pytest.approx(best[1], abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
class TestRobustPreprocessing:
    @pytest.mark.parametrize("level", [0, 7, np.nan])
    def test_a_flat_frame_gives_zeros(self, view, level):
        image = view.preprocess_frame(make_decoded_frame(np.full((300, 200), level)), True)
        assert image.shape == (view.crop, view.crop)
        assert abs(image).max() < 1e-3

    def test_one_huge_pixel_changes_nothing_far_from_it(self, view):
        pixels = make_blank()
        before = view.preprocess_frame(make_decoded_frame(pixels), True)
        pixels[200, 200] = 1e25
        after = view.preprocess_frame(make_decoded_frame(pixels), True)
        assert np.isfinite(after).all()
        assert abs(after - before)[300:, 300:].max() < 0.02

    def test_what_lies_under_the_mask_has_no_effect(self, view):
        pixels, mask = make_blank(), np.zeros((960, 960), bool)
        mask[400:430], mask[::37, ::41] = True, True
        before = view.preprocess_frame(make_decoded_frame(pixels, mask), True)
        assert (
            view.preprocess_frame(make_decoded_frame(np.where(mask, 1e6, pixels), mask), True)
            == before
        ).all()
        assert abs(before).max() < 3  # the mask's edges do not look like spots

    def test_the_gain_has_no_effect(self, view):
        pixels = make_blank((500, 700))
        scaled = view.preprocess_frame(make_decoded_frame(16 * pixels, gain=16), True)
        assert np.allclose(
            scaled, view.preprocess_frame(make_decoded_frame(pixels), True), atol=1e-3
        )

    def test_a_spot_appears_at_its_position(self, view):
        pixels = make_blank((700, 1300))
        pixels[250:252, 800:802] += 300
        image = view.preprocess_frame(make_decoded_frame(pixels), True)
        position = np.add(np.unravel_index(image.argmax(), image.shape), 0.5)
        assert position == pytest.approx(
            view.to_image_coordinates(np.array([250.5, 800.5]), pixels.shape), abs=1.2
        )


def test_as_published_one_huge_pixel_rescales_the_frame():
    pixels = make_blank()
    pixels[200, 200] = 1e7
    assert (
        abs(VIEWS["alexnet"].preprocess_frame(make_decoded_frame(pixels), False)[300:]).max() < 0.01
    )
