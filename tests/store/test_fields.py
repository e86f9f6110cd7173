import io
from math import nan

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hitfinder.store.fields import write_fields

TIMESTAMP = 1_700_000_000_123_456_789


def store_values(values):
    """Return the stored array for `values` (None: the frame lacks the field) and its sentinel."""
    with h5py.File(io.BytesIO(), "w") as file:
        write_fields(file, [{} if value is None else {"x": value} for value in values])
        dataset = file["/entry_1/fields/x"]
        return dataset[:], dataset.attrs.get("missing_value")


@pytest.mark.parametrize("absent", [None, nan])
@pytest.mark.parametrize("value", [TIMESTAMP, -TIMESTAMP, 2**63 + 1])
def test_a_64_bit_field_stays_exact_when_one_frame_lacks_it(value, absent):
    column, sentinel = store_values([value, absent, 3])
    assert column.tolist() == [value, int(sentinel), 3]


def test_small_integers_have_nan_where_a_frame_lacks_them():
    column, _ = store_values([7, None])
    np.testing.assert_array_equal(column, [7, nan])


def test_numbers_that_no_numeric_type_holds_become_text():
    column, _ = store_values([TIMESTAMP, 0.5, None])
    assert column.tolist() == [str(TIMESTAMP).encode(), b"0.5", b""]


@given(st.lists(st.none() | st.integers(-(2**63), 2**64 - 1)), st.integers(-(2**63), 2**64 - 1))
def test_no_integer_changes(values, last_value):
    values = [*values, last_value]
    column, sentinel = store_values(values)
    for actual, expected in zip(column.tolist(), values, strict=True):
        if expected is not None:
            assert int(actual) == expected
            assert sentinel is None or int(sentinel) != expected
