from math import inf, nan

import pytest

from hitfinder.detector.setup import to_positive_float


@pytest.mark.parametrize("value", [0, -1, nan, inf, 1e300, 5e-324, "0.1", None])
def test_to_positive_float_returns_none_for_implausible_values(value):
    assert to_positive_float(value) is None


def test_to_positive_float_accepts_a_pixel_size_in_metres():
    assert to_positive_float(7.5e-5) == 7.5e-5
