import h5py
import numpy as np
import pytest

import hitfinder
from hitfinder.detector.pedestal import get_raw_frame_reason


def draw_windows(level, sigma):
    return np.random.default_rng(0).normal(level, sigma, (128, 256)).round().astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "dtype", "level", "sigma"),
    [
        ((512, 1024), "u2", 3000, 10),
        ((1536, 1024), "f8", 3000, 130),
        ((1024, 1024), "u2", 3000, 130),
        ((1408, 384), "u2", 19400, 70),
        ((512, 128), "i4", 5000, 200),
        ((185, 388), "i2", 1400, 100),
        ((300, 300), "u2", 19400, 75),
    ],
)
def test_pedestal_is_recognised(shape, dtype, level, sigma, describe_frames):
    assert "raw" in get_raw_frame_reason(
        draw_windows(level, sigma), describe_frames(shape, dtype).setup
    )


@pytest.mark.parametrize(
    ("shape", "level", "sigma", "settings"),
    [
        ((512, 1024), 20, 5, {}),
        ((1024, 1024), 5000, 5000**0.5, {}),
        ((1024, 1024), 2000, 10, {}),
        ((300, 300), 3000, 170, {"gain": 10}),
        ((512, 1024), 3000, 130, {"raw": False}),
    ],
)
def test_counts_and_corrected_frames_are_not_raw(shape, level, sigma, settings, describe_frames):
    setup = describe_frames(shape, "u2", **settings).setup
    assert get_raw_frame_reason(draw_windows(level, sigma), setup) == ""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jungfrau_raw_dark", "epix10k_raw_dark"])
def test_single_raw_frame_is_unclassified(name, test_data):
    with h5py.File(test_data / "serial" / f"{name}.h5") as file:
        judgement = hitfinder.judge(file["data"][0])
    assert judgement.verdict == "unclassified"
    assert "raw" in judgement.reason
