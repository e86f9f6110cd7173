import h5py
import pytest

from hitfinder.detector.profiles import detect_profile, list_profile_names, load_profile
from hitfinder.detector.setup import Metadata
from hitfinder.errors import InputError


@pytest.mark.parametrize("name", list_profile_names())
def test_profile_is_detected_from_each_of_its_shapes(name):
    profile = load_profile(name)
    for shape in profile.shapes:
        assert profile.matches_shape(shape)
        assert detect_profile(profile.title, shape) == profile  # stored files record the title
        assert detect_profile(None, shape) == (profile if profile.by_shape else None)


@pytest.mark.parametrize(
    ("name", "shape", "title"),
    [
        ("Dectris Eiger 16M", (4362, 4148), "EIGER2"),
        ("Dectris EIGER1 Si 1M", (1065, 1030), "EIGER"),
        ("Dectris EIGER2 Si 500K", (512, 1028), "EIGER2"),
        ("JUNGFRAU JF07T32V01", (16384, 1024), "JUNGFRAU 16M"),
        ("FXE_XAD_JF500K", (512, 1024), "JUNGFRAU"),
        ("SPB_DET_AGIPD1M-1/CAL/APPEND_CORRECTED", (8192, 128), "AGIPD"),
        ("Rayonix MX340, 4x4 binned", (1920, 1920), "Rayonix"),
        (None, (1920, 1920), None),
        (None, (1024, 1024), None),
    ],
)
def test_profile_is_detected_from_name_and_shape(name, shape, title):
    assert getattr(detect_profile(name, shape), "title", None) == title


def test_stacked_modules_are_panels_with_their_large_pixels_masked(describe_frames):
    setup = describe_frames((8192, 128), metadata=Metadata(beam_px=(5, 5))).setup
    assert (len(setup.panels), setup.pixel_m, setup.beam_known) == (16, pytest.approx(2e-4), False)
    assert setup.mask[512 + 62 : 512 + 66, 0].tolist() == [False, True, True, False]
    assert setup.unjudgeable == ""


def test_binned_frames_get_the_gain_but_no_gaps_or_pixel_size(describe_frames):
    setup = describe_frames((1081, 1034), "u4", name="EIGER 2").setup
    assert (setup.gain, setup.mask, setup.pixel_m) == (1, None, None)


def test_profile_file_overrides_a_builtin_profile(tmp_path, describe_frames):
    path = tmp_path / "mine.toml"
    path.write_text('title = "Mine"\nlike = "pilatus"\nmodule = [10, 20]\ngap = [2, 0]\n')
    assert describe_frames((22, 20), "i4", name=str(path)).setup.mask.sum() == 40


def test_invalid_profile_file_is_rejected(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('title = "Mine"\nmodule = [0, 20]\n')
    with pytest.raises(InputError, match="module"):
        load_profile(str(path))


def test_unknown_profile_name_lists_the_choices():
    with pytest.raises(InputError, match="agipd, cspad"):
        load_profile("agip")


@pytest.mark.parametrize(
    "name", ["pilatus1m_ceo2_powder", "eiger2_4m_spots", "eiger16m_weak_spots"]
)
def test_gaps_are_flagged_in_real_frames(name, test_data):
    with h5py.File(test_data / "frames" / f"{name}.h5") as file:
        frame = file["data"][0]
    gaps = frame[detect_profile(None, frame.shape).find_unusable_pixels(frame.shape)]
    assert gaps[(gaps >= 0) & (gaps < 65534)].size == 0
