import fabio
import h5py
import numpy as np
import pytest

from hitfinder.config.detector import DetectorSettings
from hitfinder.detector import describe_detector, validate_detector_files
from hitfinder.detector.masks import find_bad_pixels, read_mask
from hitfinder.detector.profiles import load_profile
from hitfinder.detector.setup import Metadata
from hitfinder.errors import InputError
from hitfinder.frame import Image

SHAPE = (100, 80)
BAD_PIXELS = np.arange(16 * 12).reshape(16, 12) % 10 == 0


@pytest.fixture
def write_mask(tmp_path):
    def write_file(values, name="mask.h5", dataset_path="/data/data"):
        if name.endswith(".npy"):
            np.save(tmp_path / name, values)
        elif name.endswith(".edf"):
            fabio.edfimage.EdfImage(values).write(str(tmp_path / name))
        else:
            with h5py.File(tmp_path / name, "w") as file:
                file[dataset_path] = values
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    "values", [BAD_PIXELS, ~BAD_PIXELS, BAD_PIXELS * np.uint16(512), (~BAD_PIXELS).astype("f4")]
)
def test_either_polarity_masks_the_same_pixels(values, write_mask, describe_frames):
    description = describe_frames(BAD_PIXELS.shape, mask=write_mask(values))
    np.testing.assert_array_equal(description.setup.mask, BAD_PIXELS)
    assert "10.4%" in description.notes[0]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("m.npy", BAD_PIXELS),
        ("m.edf", BAD_PIXELS.astype("i2")),
        ("m.h5", BAD_PIXELS.reshape(2, 8, 12)),
    ],
    ids=["numpy", "edf", "hdf5_with_module_axis"],
)
def test_mask_is_read_from_each_format(name, values, write_mask, describe_frames):
    path = write_mask(values, name, dataset_path="/entry/bad")
    np.testing.assert_array_equal(
        describe_frames(BAD_PIXELS.shape, mask=path).setup.mask, BAD_PIXELS
    )


def create_region_mask(bad_fraction, shape=SHAPE):
    """Return a mask that is True in the first `bad_fraction` of the rows."""
    bad = np.zeros(shape, bool)
    bad[: round(bad_fraction * shape[0])] = True
    return bad


def write_geometry(directory, mask_lines):
    panel = ["min_fs=0", "max_fs=79", "min_ss=0", "max_ss=99", "corner_x=0", "corner_y=0"]
    panel += ["fs=x", "ss=y"]
    path = directory / "detector.geom"
    path.write_text("\n".join([*mask_lines, *(f"p/{line}" for line in panel)]))
    return path


@pytest.mark.parametrize("bad_fraction", [0.1, 0.3, 0.5, 0.7, 0.9])
def test_mask_without_evidence_is_rejected(bad_fraction, write_mask, describe_frames):
    path = write_mask(create_region_mask(bad_fraction))
    with pytest.raises(InputError, match="--mask-good"):
        describe_frames(SHAPE, mask=path)


def test_mask_without_evidence_is_rejected_at_start_up(write_mask):
    path = write_mask(create_region_mask(0.7))
    with pytest.raises(InputError, match="--mask-good"):
        validate_detector_files(DetectorSettings(mask=path))


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize("bad_fraction", [0.2, 0.8])
def test_isolated_pixels_decide_polarity(bad_fraction, is_inverted, write_mask, describe_frames):
    bad = create_region_mask(bad_fraction)
    bad[85::4, 5::7] = True
    np.testing.assert_array_equal(
        describe_frames(SHAPE, mask=write_mask(bad ^ is_inverted)).setup.mask, bad
    )


def test_conflicting_evidence_is_rejected(write_mask, describe_frames):
    bad = create_region_mask(0.95)
    bad[97, 2::4] = True
    with pytest.raises(InputError, match="--mask-good"):
        describe_frames(SHAPE, mask=write_mask(bad))


@pytest.mark.parametrize("is_inverted", [False, True])
def test_masked_gaps_decide_polarity(is_inverted, write_mask, describe_frames):
    shape = (619, 487)
    bad = load_profile("pilatus").find_gaps(shape) | create_region_mask(0.15, shape)
    np.testing.assert_array_equal(
        describe_frames(shape, "i4", mask=write_mask(bad ^ is_inverted)).setup.mask, bad
    )


def test_unmasked_gaps_are_no_evidence(write_mask, describe_frames):
    shape = (619, 487)
    with pytest.raises(InputError, match="--mask-good"):
        describe_frames(shape, "i4", mask=write_mask(create_region_mask(195 / 619, shape)))


@pytest.mark.parametrize(("dtype", "dead_value"), [("u2", 0), ("i4", -1), ("f4", np.nan)])
@pytest.mark.parametrize("bad_fraction", [0.2, 0.8])
def test_dead_region_of_a_frame_decides_polarity(bad_fraction, dtype, dead_value, write_mask):
    bad = create_region_mask(bad_fraction)
    pixels = np.where(bad, dead_value, np.random.default_rng(0).poisson(3, SHAPE)).astype(dtype)
    settings = DetectorSettings(mask=write_mask(bad))
    setup = describe_detector(SHAPE, pixels.dtype, None, settings, Image.from_array(pixels)).setup
    np.testing.assert_array_equal(setup.mask, bad)


@pytest.mark.parametrize(
    ("dataset_path", "is_true_good"),
    [("/entry/instrument/detector/pixel_mask", False), ("/data/JF07T32V01/meta/pixel_mask", True)],
)
def test_file_format_decides_polarity(dataset_path, is_true_good, write_mask, describe_frames):
    bad = create_region_mask(0.8)
    path = write_mask(bad ^ is_true_good, dataset_path=dataset_path)
    np.testing.assert_array_equal(describe_frames(SHAPE, mask=path).setup.mask, bad)


def test_geometry_bits_decide_polarity(tmp_path, write_mask, describe_frames):
    bad, geometry = create_region_mask(0.8), write_geometry(tmp_path, ["mask_good = 0x1"])
    np.testing.assert_array_equal(
        describe_frames(SHAPE, mask=write_mask(~bad), geometry=geometry).setup.mask, bad
    )


@pytest.mark.parametrize(
    ("mask_lines", "bad_fraction"),
    [(["mask = /entry_1/data_1/mask", "mask_bad = 0xffff"], 0.8), (["mask_bad = 0xffff"], 0.03)],
)
def test_geometry_bits_of_another_mask_are_not_applied(
    mask_lines, bad_fraction, tmp_path, write_mask, describe_frames
):
    path = write_mask(~create_region_mask(bad_fraction))
    with pytest.raises(InputError, match="--mask-good"):
        describe_frames(SHAPE, mask=path, geometry=write_geometry(tmp_path, mask_lines))


def test_mask_good_overrides_evidence(write_mask, describe_frames):
    path = write_mask(BAD_PIXELS.astype("u1"))
    setup = describe_frames(BAD_PIXELS.shape, mask=path, mask_good=1).setup
    np.testing.assert_array_equal(setup.mask, ~BAD_PIXELS)


def test_mask_good_that_no_pixel_has_is_rejected(write_mask, describe_frames):
    path = write_mask(BAD_PIXELS.astype("u1"))
    with pytest.raises(InputError, match="no pixel"):
        describe_frames(BAD_PIXELS.shape, mask=path, mask_good=7)


def test_transposed_mask_is_rejected_with_both_shapes(write_mask, describe_frames):
    with pytest.raises(InputError, match=r"12 x 16 .* 16 x 12; transpose"):
        describe_frames(BAD_PIXELS.shape, mask=write_mask(BAD_PIXELS.T))


def test_metadata_mask_of_another_shape_is_ignored_with_a_note(describe_frames):
    description = describe_frames(BAD_PIXELS.shape, metadata=Metadata(mask=BAD_PIXELS.T))
    assert description.setup.mask is None
    assert "not used" in description.notes[0]


def test_public_masks_use_one_for_good_pixels(test_data):
    for path in (test_data / "masks").iterdir():
        values = read_mask(path)
        np.testing.assert_array_equal(find_bad_pixels(values, path)[0], values == 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pilatus6m_chip_spots", "mpccd_spots"])
def test_masks_of_real_frames_use_one_for_bad_pixels(name, test_data, describe_frames):
    path = test_data / "serial" / f"{name}.h5"
    values = read_mask(path)
    validate_detector_files(DetectorSettings(mask=path))
    mask = describe_frames(values.shape, "i4", mask=path).setup.mask
    np.testing.assert_array_equal(mask[values == 1], True)
