import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hitfinder.classify.scan import merge_maxima


def test_the_stronger_of_two_near_maxima_stays_unless_it_is_broad():
    maxima = [
        (10, 10, 0, 5), (11, 12, 0, 7),  # narrow and near
        (30, 10, 0, 6), (30, 14, 0, 8),  # narrow and apart
        (50, 10, 0, 4.5), (50, 15, 0, -9),  # a broad one on a narrow one's flank
        (70, 10, 0, 4.7), (70, 11, 1, -4.6),  # on two panels
    ]  # fmt: skip
    expected = [[30, 14, 0], [11, 12, 0], [30, 10, 0], [70, 10, 0], [70, 11, 1], [50, 10, 0]]
    assert merge_maxima(np.array(maxima, "f4")).tolist() == expected


@given(st.integers(0, 200), st.integers(0, 2**32))
def test_the_order_of_the_maxima_does_not_matter(count, seed):
    rng = np.random.default_rng(seed)
    positions = np.divmod(rng.choice(3600, count, replace=False), 60)
    sigmas = rng.choice([-6, 5, 6, 7], count)
    maxima = np.column_stack([*positions, np.zeros(count), sigmas]).astype("f4")
    np.testing.assert_array_equal(merge_maxima(maxima), merge_maxima(rng.permutation(maxima)))
