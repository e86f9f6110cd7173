import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hitfinder import simd
from hitfinder.jit import jit_kernel


@jit_kernel
def apply_lanewise(a, b, out):
    x, y = simd.load_vector(a, 1, 8), simd.load_vector(b, 1, 8)
    results = x + y, x - y, x * y, simd.maximum(x, y), simd.minimum(x, y), simd.rotate_lanes(x, 3)
    for index, result in enumerate(
        (*results, simd.select_lanes(x < y, x, simd.broadcast_scalar(b[0], 8)))
    ):
        simd.store_vector(out, 8 * index, result)
    return (
        simd.reduce_sum(x),
        simd.reduce_max(x),
        simd.get_first_lane(simd.slice_lanes(x, 5, 2)),
        simd.all_lanes_true(x <= y),
    )


@jit_kernel
def convert_rows(raw, dtype_index, floats, counts):
    both_rows = simd.concatenate_vectors(
        simd.load_rows(raw, 1, 9, 2, dtype_index, simd.broadcast_scalar(np.float32(0), 8))
    )
    for index, quarter in enumerate(simd.split_vector(both_rows, 4)):
        simd.store_vector(floats, 4 * index, quarter)
    simd.store_vector(
        counts,
        0,
        simd.load_rows(raw, 1, 0, 1, dtype_index, simd.broadcast_scalar(np.uint16(0), 8))[0],
    )


@jit_kernel
def expand_bits(raw, out):
    mask, one = (
        simd.unpack_bits(simd.load_vector(raw, 0, 2)),
        simd.broadcast_scalar(np.uint8(1), 16),
    )
    widened = simd.convert_lanes(simd.select_lanes(mask, one << one | one, one & one), np.uint16)
    simd.store_vector(out, 0, simd.reinterpret_lanes(widened, np.uint8))


@pytest.mark.parametrize("dtype", ["f4", "u2", "i4"])
@given(data=st.data())
def test_operations_match_numpy(dtype, data):
    values = st.integers(-1000, 1000) if dtype == "f4" else None  # so that float sums are exact
    a, b = data.draw(arrays(dtype, (2, 9), elements=values))
    out, x, y = np.empty((7, 8), dtype), a[1:], b[1:]
    assert apply_lanewise(a, b, out) == (x.sum(dtype=dtype), x.max(), x[5], (x <= y).all())
    expected = x + y, x - y, x * y, np.maximum(x, y), np.minimum(x, y), np.roll(x, -3)
    np.testing.assert_array_equal(out, [*expected, np.where(x < y, x, b[0])])


@pytest.mark.parametrize("dtype_index", range(len(simd.PIXEL_DTYPES)))
@given(data=st.data())
def test_load_rows_converts_each_pixel_dtype(dtype_index, data):
    dtype = simd.PIXEL_DTYPES[dtype_index]
    stored = data.draw(arrays(dtype, (2, 9)))
    floats, counts = np.empty((2, 8), "f4"), np.empty(8, "u2")
    convert_rows(stored.reshape(-1).view("u1"), dtype_index, floats, counts)
    with np.errstate(over="ignore", invalid="ignore"):
        np.testing.assert_array_equal(floats, stored[:, 1:].astype("f4"))
    unsigned = stored[0, 1:].view(f"u{dtype.itemsize}").astype("u8")
    expected_counts = 65535 if dtype.kind == "f" else np.minimum(unsigned, 65535)
    np.testing.assert_array_equal(counts, expected_counts)


@given(arrays("u1", 2))
def test_unpack_bits_puts_the_lowest_bit_first(raw):
    out = np.empty(16, "u2")
    expand_bits(raw, out)
    np.testing.assert_array_equal(out, 1 + 2 * np.unpackbits(raw, bitorder="little"))
