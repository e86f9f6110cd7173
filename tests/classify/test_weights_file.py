from dataclasses import replace

import numpy as np
import pytest

from hitfinder.classify.weights_file import BLANK_SHARES, read_weights


def test_the_threshold_is_the_one_that_the_blanks_gave():
    metadata, _ = read_weights("default")
    assert [
        metadata.compute_threshold(blank_share) for blank_share in BLANK_SHARES
    ] == pytest.approx(metadata.thresholds)


def test_mislabelled_blanks_cannot_raise_the_threshold_above_its_cap():
    metadata = replace(read_weights("default")[0], thresholds=(15.0,) * len(BLANK_SHARES))
    odds = np.exp([metadata.compute_threshold(blank_share) for blank_share in (0.001, 0.01, 0.2)])
    assert odds == pytest.approx([100, 10, 10])
