import warnings

import extra_geom
import h5py
import numpy as np
import pytest

from hitfinder.config.detector import DetectorSettings
from hitfinder.detector import validate_detector_files
from hitfinder.detector.geometry_parser import read_geometry
from hitfinder.detector.geometry_writer import DataLocations, format_geometry
from hitfinder.detector.setup import Metadata, Setup
from hitfinder.detector.slab import Slab, compute_slab_shape
from hitfinder.errors import InputError

HEADER = "clen = 140 mm\nphoton_energy = 9.3 keV\nres = 5000\nadu_per_photon = 2\n"
DIMS = "dim0 = %\ndim2 = ss\ndim3 = fs\n"
MASK_KEYS = "mask_file = mask.h5\nmask = /m\nmask_good = 0x1\nmask_bad = 2\n"
SHAPE = (16, 12)


def format_panel(index):
    keys = {"dim1": index, "min_fs": 0, "max_fs": 11, "min_ss": 0, "max_ss": 7, "fs": "+0.01x -1y"}
    keys |= {"ss": "x", "corner_x": 10 * index - 9.5, "corner_y": 6, "coffset": 0.001 * index}
    return "".join(f"p{index}/{key} = {value}\n" for key, value in keys.items())


GEOMETRY = HEADER + DIMS + format_panel(0) + format_panel(1)


@pytest.fixture
def write_geometry(tmp_path):
    def write_text(text):
        (tmp_path / "a.geom").write_text(text, "utf-8", newline="")
        return tmp_path / "a.geom"

    return write_text


def read_pixel_positions(path):
    """Return the (ss, fs, 2) lab positions in metres of the slab of the geometry at `path`."""
    geometry = read_geometry(path)
    slab = Slab(geometry, compute_slab_shape(geometry))
    positions_m = np.full((*slab.shape, 2), np.nan)
    for panel in slab.panels:
        positions_px = np.stack(panel.compute_pixel_positions(), -1)
        positions_m[slice(*panel.rows), slice(*panel.columns)] = positions_px / (panel.res or 1)
    return positions_m


def test_units_are_converted(write_geometry, describe_frames):
    setup = describe_frames(SHAPE, geometry=write_geometry(GEOMETRY)).setup
    assert (setup.pixel_m, setup.gain) == (2e-4, 2)
    assert (setup.distance_m, setup.wavelength_a) == pytest.approx((0.1405, 1.33316), abs=1e-5)


def test_panels_on_a_module_axis_are_stacked(write_geometry, describe_frames):
    panels = describe_frames(SHAPE, geometry=write_geometry(GEOMETRY)).setup.panels
    assert [panel.rows for panel in panels] == [(0, 8), (8, 16)]
    assert [panel.corner for panel in panels] == [(-9.5, 6), (0.5, 6)]


def test_pixel_positions_follow_the_panel_vectors(write_geometry):
    position_px = read_pixel_positions(write_geometry(GEOMETRY))[9, 2] * 5000
    assert position_px == pytest.approx((0.5 + 0.025 + 1.5, 6 - 2.5))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + GEOMETRY.replace("\n", "\r\n"),
        GEOMETRY.replace(" = ", "\t=").replace("\n", "  ; Å\n\n"),
        GEOMETRY.replace("140 mm", "0.14").replace("9.3 keV", "9300"),
        GEOMETRY.replace("140 mm", "140mm").replace("max_fs = 11", "max_fs = 11.0"),
        GEOMETRY.replace("-", "\N{MINUS SIGN}").replace(" ", "\N{NO-BREAK SPACE}"),
        GEOMETRY.replace("res = 5000\n", "") + "res = 5e3",
        "my detector\nunknown_key = 4\nrigid_group_a = p0,p1\n" + GEOMETRY,
    ],
    ids=["bom", "comments", "default_units", "numbers", "unicode", "late_default", "unknown_keys"],
)
def test_equivalent_syntax_gives_the_same_geometry(text, write_geometry):
    expected = read_geometry(write_geometry(GEOMETRY))
    actual = read_geometry(write_geometry(text))
    assert actual.panels == expected.panels
    assert actual.distance_m == pytest.approx(0.1405)
    assert actual.wavelength_a == pytest.approx(expected.wavelength_a)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("140 mm", "140", "line 1 .*add m or mm"),
        ("140 mm", "0,14", "line 1 .*decimal point"),
        ("140 mm", "14 in", "line 1 .*m or mm"),
        ("9.3 keV", "9.3", "line 2 .*add eV or keV"),
        ("res = 5000", "res 5000", "line 3 .*key = value"),
        ("p1/corner_y = 6\n", "", "line 18 .*corner_y"),
        ("p0/ss = x", "p0/ss = -y", "line 14 .*parallel"),
        ("p0/max_ss = 7", "p0/max_ss = 2000000000", "limit"),
    ],
)
def test_invalid_or_ambiguous_line_is_rejected(old, new, message, write_geometry):
    settings = DetectorSettings(geometry=write_geometry(GEOMETRY.replace(old, new)))
    with pytest.raises(InputError, match=message):
        validate_detector_files(settings)


def test_defaults_do_not_alter_earlier_panels(write_geometry):
    path = write_geometry(HEADER + DIMS + format_panel(0) + "res = 100\n" + format_panel(1))
    assert [panel.res for panel in read_geometry(path).panels] == [5000, 100]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("min_fs=2 max_fs=3 min_ss=2 max_ss=2 panel=p1", [[10, 2], [10, 3]]),
        ("min_x=7.6 max_x=9 min_y=5 max_y=6", [[15, 0]]),
    ],
    ids=["array_indices", "lab_positions"],
)
def test_bad_region_is_masked(keys, expected, write_geometry, describe_frames):
    path = write_geometry(GEOMETRY + "".join(f"bad_a/{key}\n" for key in keys.split()))
    assert np.argwhere(describe_frames(SHAPE, geometry=path).setup.mask).tolist() == expected


def test_panel_edges_are_masked(write_geometry, describe_frames):
    path = write_geometry(GEOMETRY + "p0/mask_edge_pixels = 1\n")
    expected = np.zeros(SHAPE, bool)
    expected[:8] = np.pad(np.zeros((6, 10), bool), 1, constant_values=True)
    np.testing.assert_array_equal(describe_frames(SHAPE, geometry=path).setup.mask, expected)


def test_mask_file_is_read_with_its_good_and_bad_bits(write_geometry, describe_frames, tmp_path):
    values = np.ones((2, 8, 12), np.uint16)
    values[1, 4, 4:6] = 0, 3
    with h5py.File(tmp_path / "mask.h5", "w") as file:
        file["m"] = values
    setup = describe_frames(SHAPE, geometry=write_geometry(MASK_KEYS + GEOMETRY)).setup
    assert np.argwhere(setup.mask).tolist() == [[12, 4], [12, 5]]


def test_missing_mask_file_is_rejected(write_geometry, describe_frames):
    with pytest.raises(InputError, match=r"mask\.h5.*does not exist"):
        describe_frames(SHAPE, geometry=write_geometry(MASK_KEYS + GEOMETRY))


def test_flag_sets_the_valid_range(write_geometry, describe_frames):
    path = write_geometry("flag_lessthan = -5\n" + GEOMETRY)
    assert describe_frames(SHAPE, geometry=path).setup.valid_range == (-5, np.inf)


def test_geometry_of_another_detector_is_rejected(write_geometry, describe_frames):
    with pytest.raises(InputError, match=r"2 x 8 x 12 .* 64 x 64"):
        describe_frames((64, 64), geometry=write_geometry(GEOMETRY))


def test_geometry_of_too_few_modules_is_rejected(write_geometry, describe_frames):
    with pytest.raises(InputError, match=r"2 x 8 x 12 .* 64 x 12"):
        describe_frames((64, 12), geometry=write_geometry(GEOMETRY))


def test_written_geometry_is_flat_and_refers_to_stored_values(write_geometry, describe_frames):
    source_path = write_geometry(GEOMETRY.replace("140 mm", "/z"))
    expected_positions = read_pixel_positions(source_path)
    description = describe_frames(SHAPE, "u2", geometry=source_path)
    text = description.format_geometry("/d", "/p", "/m", {"distance_m": "/f"}, {"mask": "/fm"})
    written = read_geometry(write_geometry(text))
    np.testing.assert_allclose(read_pixel_positions(written.path), expected_positions)
    assert {panel.dims for panel in written.panels} == {("%", "ss", "fs")}
    assert (written.clen.source, written.clen.scale, written.coffset_m) == ("/f", 1, 0)
    assert [rule.dataset for rule in written.mask_rules] == ["/m", "/fm"]
    assert ("flag_morethan", 65533) in written.panels[0].flags


def test_geometry_is_written_from_complete_metadata(write_geometry, describe_frames):
    metadata = Metadata(beam_px=(4, 5), pixel_m=1e-4, distance_m=0.2, wavelength_a=1.0)
    text = describe_frames(SHAPE, "u2", metadata).format_geometry("/d", "/p", None, {})
    written = read_geometry(write_geometry(text))
    assert (written.panels[0].corner, written.distance_m) == ((-4, -5), 0.2)


def test_no_geometry_is_written_from_a_beam_centre_alone(describe_frames):
    description = describe_frames(SHAPE, "u2", Metadata(beam_px=(4, 5)))
    assert description.format_geometry("/d", "/p", None, {}) is None


@pytest.mark.slow
def test_public_geometries_round_trip(test_data, write_geometry):
    paths = [*(test_data / "geom").iterdir(), test_data / "files" / "test.stream"]
    assert len(paths) > 50
    for path in paths:
        geometry = read_geometry(path)
        slab = Slab(geometry, compute_slab_shape(geometry))
        setup = Setup(slab.shape, np.dtype("f4"))
        text = format_geometry(geometry, slab.panels, setup, DataLocations("/d", "/p", None, {}))
        for old, new in zip(slab.panels, read_geometry(write_geometry(text)).panels, strict=True):
            assert (old.rows, old.columns, ()) == (new.rows, new.columns, new.fixed_indices)
            assert (*new.corner, *new.fs, *new.ss) == pytest.approx((*old.corner, *old.fs, *old.ss))


@pytest.mark.slow
def test_positions_agree_with_extra_geom(test_data):
    classes_by_shape = {
        (8192, 128): extra_geom.AGIPD_1MGeometry,
        (4096, 1024): extra_geom.JUNGFRAUGeometry,
    }
    compared_names = []
    for path in sorted((test_data / "geom").iterdir()):
        shape = compute_slab_shape(read_geometry(path))
        if shape not in classes_by_shape:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                reference = classes_by_shape[shape].from_crystfel_geom(path)
        except (RuntimeError, KeyError, ValueError):
            continue  # EXtra-geom requires keys that some real files omit
        expected = reference.get_pixel_positions()[..., :2].reshape(*shape, 2)
        max_error_m = np.abs(read_pixel_positions(path) - expected).max()
        assert max_error_m < 1e-9 * reference.pixel_size, path.name
        compared_names.append(path.name)
    assert len(compared_names) >= 17
