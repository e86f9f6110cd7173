"""CrystFEL converts each flag value to float32, and then to int32."""

import numpy as np
import pytest

from hitfinder.detector.geometry import Geometry, GeometryPanel
from hitfinder.detector.geometry_writer import DataLocations, format_geometry
from hitfinder.detector.setup import Setup, get_fill_value


def apply_flags(setup, values):
    """Return True for each of `values` that CrystFEL flags with the geometry of `setup`."""
    panel = GeometryPanel("p0", (0, 1), (0, 1), (0, 0), (1, 0, 0), (0, 1, 0))
    text = format_geometry(
        Geometry(None, (panel,)), (), setup, DataLocations("/data", "/peaks", None, {})
    )
    operators = {"flag_lessthan": np.less, "flag_morethan": np.greater, "flag_equal": np.equal}
    is_flagged = np.zeros(len(values), bool)
    for key, _, limit in (line.partition(" = ") for line in text.splitlines()):
        if key in operators:
            stored = int(np.float32(limit))
            assert -(2**31) <= stored < 2**31
            is_flagged |= operators[key](np.array(values, np.float32), np.float32(stored))
    return is_flagged.tolist()


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8"])
def test_only_absent_pixels_are_flagged(dtype):
    setup = Setup((1, 1), np.dtype(dtype))
    assert apply_flags(setup, [0, 100, get_fill_value(setup.dtype)]) == [False, False, True]


def test_geometry_flags_beyond_int32_are_clamped():
    setup = Setup((1, 1), np.dtype("f4"), valid_range=(-1e20, np.inf), flag_values=(2**32 - 1,))
    assert apply_flags(setup, [-1e21, -5, 1e6, 2**32 - 1]) == [True, False, False, True]


def test_fractional_flags_do_not_flag_valid_pixels():
    setup = Setup((1, 1), np.dtype("f4"), valid_range=(-1.5, 9.5), flag_values=(0.5,))
    assert apply_flags(setup, [-3, -1.2, 0, 9.2, 11]) == [True, False, False, False, True]
