"""Axes are taken from evidence or from --axes, and are otherwise refused."""

import h5py
import numpy as np
import pytest

from hitfinder import codec
from hitfinder.errors import InputError

DATA = "/entry/data/data"
SCAN_AXES = ("frame", "frame", "ss", "fs")


@pytest.mark.parametrize("chunks", [None, (1, 1, 32, 24), (2, 2, 32, 24)])
def test_a_raster_scan_needs_axes(chunks, tmp_path, scan_run, frames):
    with h5py.File(path := tmp_path / "scan.h5", "w") as file:
        file.create_dataset(DATA, data=frames.reshape(2, 3, 32, 24), chunks=chunks)
    with pytest.raises(InputError, match="--axes frame,frame,ss,fs"):
        scan_run(path)
    assert scan_run(path, axes=SCAN_AXES) == (frames.tolist(), [])


@pytest.mark.parametrize(
    ("owner", "attribute", "value", "frame_count"),
    [
        ("/entry/data", "axes", ["scan_y", "scan_x", ".", "."], 6),
        (DATA, "NDArrayNumDims", 2, 6),
        (DATA, "axes", "experiment_identifier:module_identifier:y:x", 2),
    ],
)
def test_attributes_name_the_axes(
    owner, attribute, value, frame_count, write_hdf5, scan_run, frames
):
    path = write_hdf5("scan.h5", {DATA: frames.reshape(2, 3, 32, 24)})
    with h5py.File(path, "a") as file:
        file[owner].attrs[attribute] = value
    assert scan_run(path) == (frames.reshape(frame_count, -1, 24).tolist(), [])


@pytest.mark.parametrize(("image_shape", "frame_count"), [((619, 487), 6), ((185, 388), 2)])
def test_a_profile_distinguishes_detectors_from_modules(
    image_shape, frame_count, write_hdf5, read_frames
):
    assert (
        len(read_frames(write_hdf5("a.h5", {DATA: np.ones((2, 3, *image_shape), "u1")})))
        == frame_count
    )


def test_fields_of_a_scan_follow_its_frames(write_hdf5, read_frames, frames):
    content = {DATA: frames.reshape(2, 3, 32, 24), "x": np.arange(6).reshape(2, 3)}
    path = write_hdf5("scan.h5", content)
    actual = [frame.fields["x"] for frame in read_frames(path, axes=SCAN_AXES, fields={"x": "x"})]
    assert actual == list(range(6))


def test_a_field_along_one_scan_axis_is_refused(write_hdf5, read_frames, frames):
    path = write_hdf5("scan.h5", {DATA: frames.reshape(2, 3, 32, 24), "y": [0, 1]})
    with pytest.raises(InputError, match="no value for each frame"):
        read_frames(path, axes=SCAN_AXES, fields={"y": "y"})


def test_a_virtual_scan_over_a_flat_source(tmp_path, write_hdf5, write_virtual, scan_run, frames):
    write_hdf5("flat.h5", {"data": frames[:5]})
    mappings = [(row, "flat.h5", frames.shape, np.s_[3 * row : 3 * row + 3]) for row in range(2)]
    outcomes, missing = scan_run(write_virtual("scan.h5", (2, 3, 32, 24), mappings), axes=SCAN_AXES)
    assert (outcomes, len(missing)) == ([*frames[:5].tolist(), "corrupt"], 1)


@pytest.mark.parametrize("name", [DATA, "/stack", "/entry_1/data_1/data"])
@pytest.mark.parametrize("chunks", [None, (1, 24, 6)])
def test_frames_along_the_last_axis_need_axes(name, chunks, tmp_path, scan_run, frames):
    with h5py.File(path := tmp_path / "run.h5", "w") as file:
        file.create_dataset(name, data=frames.transpose(1, 2, 0), chunks=chunks)
    with pytest.raises(InputError, match="--axes ss,fs,frame"):
        scan_run(path)
    assert scan_run(path, axes=("ss", "fs", "frame")) == (frames.tolist(), [])


def test_chunks_show_that_frames_are_last(tmp_path, scan_run, frames):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.create_dataset(DATA, data=frames.transpose(1, 2, 0), chunks=(32, 24, 1))
    assert scan_run(tmp_path / "run.h5") == (frames.tolist(), [])


def test_spots_show_the_frame_axis_of_a_cube(write_hdf5, read_frames):
    generator = np.random.default_rng(0)
    cube = generator.poisson(3, (64, 64, 64)).astype("u2")
    for frame, row, column in generator.integers(0, 62, (40, 3)):
        cube[frame, row : row + 2, column : column + 2] += 80
    assert len(read_frames(write_hdf5("first.h5", {DATA: cube}))) == 64
    with pytest.raises(InputError, match="--axes"):
        read_frames(write_hdf5("last.h5", {DATA: cube.transpose(1, 2, 0)}))


def test_every_plane_is_a_channel(write_hdf5, read_frames, frames):
    path = write_hdf5("run.h5", {DATA: frames.reshape(3, 2, 32, 24)})
    channels = read_frames(path, axes=("frame", "plane", "ss", "fs"))[1].channels
    assert list(channels) == ["data", "plane_1"]
    np.testing.assert_array_equal(codec.decode(channels["plane_1"]), frames[3])
