import numpy as np
import pytest

from hitfinder.config.detector import DetectorSettings, InputSettings
from hitfinder.errors import InputError
from hitfinder.sources import open_run
from hitfinder.sources.samples.files import WRITERS


@pytest.fixture
def run_directory(write_hdf5, frames, tmp_path):
    write_hdf5("run 10.h5", {"data": frames[3:]})
    write_hdf5("run 2.h5", {"data": frames[:3]})
    return tmp_path


@pytest.mark.parametrize("names", [["."], ["run*.h5"], [".", "run 2.h5"]])
def test_directories_and_patterns_are_read_in_natural_order(
    names, run_directory, read_frames, stack_pixels, frames
):
    (run_directory / "notes.txt").write_text("beam back at 3")
    (run_directory / "._run 2.h5").write_text("left by a Mac")
    inputs = [run_directory / name for name in names]
    np.testing.assert_array_equal(stack_pixels(read_frames(*inputs)), frames)


def test_a_directory_does_not_repeat_a_masters_frames_or_read_its_mask(
    tmp_path, write_hdf5, frames
):
    WRITERS["eiger"](frames, tmp_path)
    mask = write_hdf5("mask.h5", {"/data/data": frames[0] > 3})
    with open_run([tmp_path], InputSettings(), DetectorSettings(mask=mask)) as run:
        assert (len(run), run.missing_parts) == (6, [])


def test_a_directory_is_read_past_a_damaged_file(run_directory):
    (run_directory / "run 5.h5").write_text("")
    with open_run([run_directory], InputSettings()) as run:
        assert len(run) == 6
        assert "run 5.h5 is not an HDF5 file" in run.missing_parts[0]


@pytest.mark.parametrize(
    "text",
    [
        "run 10.h5 //2\nrun 10.h5 //0\nrun 2.h5\n",
        "\ufeffrun 10.h5 //2\r\nrun 10.h5\t//0  \r\n\r\nrun 2.h5",
        '# hits\n"run 10.h5" //2\n  ./run 10.h5 //0\nrun 10.h5 //2\n"run 2.h5"\n',
        "run 10.h5 //2\rrun 10.h5 //0\rrun 2.h5 //\r",
    ],
)
def test_lists_allow_quotes_comments_and_any_line_ending(
    text, run_directory, read_frames, stack_pixels, frames
):
    (run_directory / "hits.lst").write_text(text, "utf-8", newline="")
    np.testing.assert_array_equal(
        stack_pixels(read_frames(run_directory / "hits.lst")), frames[[5, 3, 0, 1, 2]]
    )


def test_a_list_names_what_is_absent(run_directory):
    (run_directory / "hits.lst").write_text("run 2.h5 //1\nrun 2.h5 //3\ngone.h5 //0\n")
    with open_run([run_directory / "hits.lst"], InputSettings()) as run:
        assert len(run) == 1
        assert "has no event //3" in run.missing_parts[0]
        assert "gone.h5 does not exist" in run.missing_parts[1]


def test_a_list_selects_by_tag(tmp_path, read_frames, stack_pixels, frames):
    path, _ = WRITERS["sacla-cheetah"](frames, tmp_path)
    (tmp_path / "hits.lst").write_text(f"{path} tag-1001//\n")
    np.testing.assert_array_equal(stack_pixels(read_frames(tmp_path / "hits.lst")), frames[3:4])


@pytest.mark.parametrize(
    ("content", "message_pattern"),
    [(b"run 2.h5 //x\n", "line 1 has the event"), ("a.h5".encode("utf-16"), "not UTF-8")],
)
def test_a_bad_list_is_refused(content, message_pattern, run_directory, read_frames):
    (run_directory / "hits.lst").write_bytes(content)
    with pytest.raises(InputError, match=message_pattern):
        read_frames(run_directory / "hits.lst")
