import numpy as np
import pytest

from hitfinder.sources.samples import SAMPLES


@pytest.mark.parametrize("name", SAMPLES)
def test_hitfinder_and_the_baseline_read_the_same_pixels(name, frames, tmp_path):
    with SAMPLES[name](frames, tmp_path) as sample:
        for read_sample in (sample.read_frames, sample.read_baseline, sample.read_frames):
            np.testing.assert_array_equal(list(read_sample()), frames)
