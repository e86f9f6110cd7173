import pytest

from hitfinder.config.detector import InputSettings
from hitfinder.sources import open_run
from hitfinder.sources.samples.files import WRITERS


@pytest.mark.parametrize("kind", ["eiger", "sacla-cheetah", "euxfel"])
def test_frame_ids_equal_those_of_the_frame(kind, tmp_path, frames):
    path, _ = WRITERS[kind](frames, tmp_path)
    with open_run([path], InputSettings()) as run:
        frame, (stack, row) = run.read_frame(4), run.locate_frame(4)
        assert stack.get_frame_ids(row) == (frame.series, frame.event)


def test_hdf5_frame_ids_need_no_pixels(tmp_path, write_hdf5, write_virtual, frames):
    write_hdf5("a.h5", {"data": frames[:3]})
    master = write_virtual("run_master.h5", frames.shape, [(slice(3), "a.h5", (3, 32, 24), None)])
    with open_run([master], InputSettings()) as run:
        stack, row = run.locate_frame(5)
        assert stack.get_frame_ids(row) == ("run", "5")


def test_ids_and_fields_belong_to_the_same_row(write_hdf5, read_frames, frames):
    path = write_hdf5("run.h5", {"data": frames, "delay": [0, 10, 20, 30, 40, 50]})
    frame = read_frames(path, fields={"delay": "/delay"})[4]
    assert (frame.series, frame.event, frame.fields["delay"]) == ("run", "4", 40)
