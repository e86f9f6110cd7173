import h5py
import numpy as np
import pytest

from hitfinder import codec
from hitfinder.detector.calibration_files import write_dark
from hitfinder.detector.dark import measure_dark
from hitfinder.detector.prepare import prepare_frame
from hitfinder.detector.setup import Metadata
from hitfinder.errors import InputError
from hitfinder.frame import Frame, Image
from tests.detector.raw_frames import PEDESTALS, SHAPE, make_dark_frames, make_frame

JUNGFRAU = Metadata("JUNGFRAU", raw=True, wavelength_a=1.2398419843)


def correct_raw(raw, setup, **fields):
    """Return the corrected pixels of a frame with the values `raw` and the per-frame `fields`."""
    return codec.decode(prepare_frame(make_frame(raw, **fields), setup).image)


def get_unclassifiable_reason(setup, **fields):
    return prepare_frame(make_frame(np.zeros(setup.shape), **fields), setup).unclassifiable_reason


def write_dark_file(directory, frames, scheme="jungfrau"):
    write_dark(directory / "dark.h5", measure_dark(frames, scheme))
    return directory / "dark.h5"


@pytest.fixture
def psi_files(tmp_path):
    """The settings that name a pedestal file and a gain map in PSI's format."""
    planes = np.ones((4, *SHAPE), np.float32)
    with h5py.File(tmp_path / "pedestal.h5", "w") as file:
        file["gains"] = planes * np.array([*PEDESTALS, 2500])[:, None, None]
        file["pixel_mask"] = np.arange(128).reshape(SHAPE) == 127
    with h5py.File(tmp_path / "gain.h5", "w") as file:
        file["gains"] = planes * np.array([40, -1.25, -0.1, 100])[:, None, None]
    return {"dark": tmp_path / "pedestal.h5", "gain_map": tmp_path / "gain.h5"}


@pytest.fixture
def psi_setup(psi_files, describe_frames):
    return describe_frames(SHAPE, "u2", JUNGFRAU, **psi_files).setup


@pytest.fixture
def two_cell_setup(tmp_path, describe_frames):
    """A setup whose dark has the first stage of memory cells 0 and 1, 10 keV apart."""
    frames = [*make_dark_frames(3000, cell_id=0), *make_dark_frames(3415, cell_id=1)]
    return describe_frames(SHAPE, "u2", JUNGFRAU, dark=write_dark_file(tmp_path, frames)).setup


def test_each_gain_stage_uses_its_pedestal_and_gain(psi_setup):
    raw = np.full(SHAPE, 3000)
    raw[0, :6] = 3400, 1 << 14 | 13000, 3 << 14 | 14000, 0xC000, 0xFFFF, 0xFFFE
    expected = [400 / 40, -1000 / -1.25, -1000 / -0.1, -15000 / -0.1, np.nan, np.nan, 0]
    assert correct_raw(raw, psi_setup)[0, :7] == pytest.approx(expected, nan_ok=True)


def test_high_gain_mode_replaces_only_the_first_stage(psi_setup):
    raw = np.full(SHAPE, 3400)
    raw[0, 1] = 1 << 14 | 13000
    assert correct_raw(raw, psi_setup, high_gain=1)[0, :2] == pytest.approx([900 / 100, 800])


def test_raw_and_corrected_pixels_are_both_stored(psi_setup):
    frame = make_frame(np.full(SHAPE, 3000))
    prepared = prepare_frame(frame, psi_setup)
    assert prepared.frame.channels == {"data": frame.image, "corrected": prepared.image}


def test_setup_describes_the_corrected_frames(psi_setup):
    assert (psi_setup.dtype, psi_setup.gain) == (np.float32, pytest.approx(10))
    assert np.argwhere(psi_setup.mask).tolist() == [[7, 15]]


@pytest.mark.parametrize(
    ("shape", "metadata", "expected"),
    [
        (SHAPE, JUNGFRAU, "hitfinder dark"),
        ((4096, 1024), None, "JUNGFRAU 4M frames are raw"),
        ((8192, 128), None, "the facility's corrected data"),
    ],
)
def test_raw_frames_without_constants_are_unclassifiable(
    shape, metadata, expected, describe_frames
):
    assert expected in get_unclassifiable_reason(describe_frames(shape, "u2", metadata).setup)


@pytest.mark.parametrize(("dtype", "settings"), [("u2", {"raw": False}), ("f4", {})])
def test_corrected_frames_need_no_constants(dtype, settings, describe_frames):
    assert describe_frames((4096, 1024), dtype, **settings).setup.unjudgeable == ""


def test_gain_map_given_as_dark_is_rejected(psi_files, describe_frames):
    with pytest.raises(InputError, match="gains, not pedestals"):
        describe_frames(SHAPE, "u2", JUNGFRAU, dark=psi_files["gain_map"])


def test_dark_given_as_gain_map_is_rejected(psi_files, describe_frames):
    with pytest.raises(InputError, match="pedestals, not gains"):
        describe_frames(SHAPE, "u2", JUNGFRAU, dark=psi_files["dark"], gain_map=psi_files["dark"])


def test_dark_of_another_shape_is_rejected(psi_files, describe_frames):
    with pytest.raises(InputError, match=r"8 x 16 .* 16 x 8"):
        describe_frames((16, 8), "u2", JUNGFRAU, **psi_files)


def test_constants_that_change_during_a_run_are_not_used(psi_files, psi_setup):
    with h5py.File(psi_files["dark"], "a") as file:
        file["note"] = "measured again"
    assert "changed" in get_unclassifiable_reason(psi_setup)


@pytest.mark.parametrize(("cell_id", "expected_kev"), [(0, 10), (1.0, 0)])
def test_memory_cell_selects_the_pedestal(cell_id, expected_kev, two_cell_setup):
    pixels = correct_raw(np.full(SHAPE, 3415), two_cell_setup, cell_id=cell_id)
    assert pixels.mean() == pytest.approx(expected_kev, abs=0.02)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"cell_id": 2}, "memory cell 2"), ({"cell_id": 1, "high_gain": 1}, "high gain")],
)
def test_readout_mode_without_a_pedestal_is_unclassifiable(fields, expected, two_cell_setup):
    assert expected in get_unclassifiable_reason(two_cell_setup, **fields)


def test_stage_without_a_pedestal_is_saturated_not_masked(tmp_path, describe_frames):
    dark_path = write_dark_file(tmp_path, make_dark_frames(3000))
    description = describe_frames(SHAPE, "u2", JUNGFRAU, dark=dark_path)
    raw = np.full(SHAPE, 3000)
    raw[0, :3] = 0x3FFE, 1 << 14 | 13000, 3 << 14 | 14000
    values = correct_raw(raw, description.setup)[0]
    assert values[0] < description.setup.saturation < values[1] < values[2]
    assert "G1 or G2" in " ".join(description.notes)


def test_epix_common_mode_is_removed_but_scattering_is_not(tmp_path, describe_frames):
    shape = (352, 384)
    options = {"count": 10, "shape": shape, "noise": 1}
    frames = [*make_dark_frames(3000, **options), *make_dark_frames(2800, gain_code=1, **options)]
    dark_path = write_dark_file(tmp_path, frames, "epix10k")
    setup = describe_frames(shape, "u2", name="epix10k2m", dark=dark_path).setup
    raw = np.full(shape, 3000)
    raw[:176, :48] += 12
    raw[:176, 48:96] += 3 * 156  # three photons in every pixel
    raw[5, 5:7] = 3012 + 164, 1 << 14 | 2800 + 164
    values = correct_raw(raw, setup)
    assert np.nanmedian(values[:176, :48]) == pytest.approx(0, abs=0.02)
    assert np.nanmedian(values[:176, 48:96]) == pytest.approx(3 * 156 / 16.4, abs=0.02)
    assert values[5, 5:7] == pytest.approx([10, 1000], rel=0.01)


def test_plain_dark_subtracts_the_pedestal_in_adu(tmp_path, describe_frames):
    dark_path = write_dark_file(tmp_path, make_dark_frames(40_000), "plain")
    setup = describe_frames(SHAPE, "u2", dark=dark_path, gain=7).setup
    values = correct_raw(np.full(SHAPE, 50_000), setup)
    assert (values.mean(), setup.gain) == (pytest.approx(10_000, abs=1), 7)


@pytest.mark.parametrize(
    ("dtype", "fill_value"), [("f4", np.nan), ("u2", 0xFFFE), ("i4", -(2**31))]
)
def test_per_frame_mask_changes_only_the_classified_image(dtype, fill_value, describe_frames):
    pixels, mask = np.ones(SHAPE, dtype), np.eye(*SHAPE, dtype=np.uint8)
    frame = Frame("1", "1", {"data": Image.from_array(pixels), "mask": Image.from_array(mask)})
    prepared = prepare_frame(frame, describe_frames(SHAPE, dtype).setup)
    np.testing.assert_array_equal(codec.decode(prepared.image), np.where(mask, fill_value, 1))
    assert prepared.frame is frame
    np.testing.assert_array_equal(pixels, 1)


def test_gain_channel_selects_the_stage(psi_setup):
    adc, gain_codes = np.full(SHAPE, 3000, np.uint16), np.zeros(SHAPE, np.uint8)
    adc[0, :4], gain_codes[0, :4] = (3400, 13000, 14000, 3000), (0, 1, 3, 255)
    frame = Frame("1", "1", {"data": Image.from_array(adc), "gain": Image.from_array(gain_codes)})
    prepared = prepare_frame(frame, psi_setup)
    expected = [10, 800, 10_000, np.nan]
    assert codec.decode(prepared.image)[0, :4] == pytest.approx(expected, nan_ok=True)
    assert list(prepared.frame.channels) == ["data", "gain", "corrected"]
