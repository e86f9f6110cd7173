"""A module that has no data in any frame is masked, and is no defect."""

import h5py
import numpy as np
import pytest

MODULE_SHAPE = (16, 24)
FIRST_MODULE, SECOND_MODULE = np.s_[:, :16], np.s_[:, 16:]


@pytest.fixture
def masked_frames(frames):
    """The pixels of `frames` as lists, with the second module set to the fill value."""
    masked = frames.copy()
    masked[SECOND_MODULE] = 0xFFFE
    return masked.tolist()


def write_empty_source(path, frame_count):
    with h5py.File(path, "w") as file:
        shape, max_shape = (frame_count, *MODULE_SHAPE), (None, *MODULE_SHAPE)
        file.create_dataset("data", shape, "u2", chunks=(1, *MODULE_SHAPE), maxshape=max_shape)


def test_an_unmapped_module(write_hdf5, write_virtual, scan_run, frames, masked_frames):
    write_hdf5("a.h5", {"data": frames[FIRST_MODULE]})
    mappings = [(FIRST_MODULE, "a.h5", (6, *MODULE_SHAPE), None)]
    assert scan_run(write_virtual("master.h5", frames.shape, mappings)) == (masked_frames, [])


@pytest.mark.parametrize("selection", [None, np.s_[:6]])
@pytest.mark.parametrize("declared_count", [0, 6])
def test_a_module_whose_source_is_empty(
    declared_count, selection, tmp_path, write_hdf5, write_virtual, scan_run, frames, masked_frames
):
    write_hdf5("a.h5", {"data": frames[FIRST_MODULE]})
    write_empty_source(tmp_path / "b.h5", declared_count)
    mappings = [
        (FIRST_MODULE, "a.h5", (6, *MODULE_SHAPE), selection),
        (SECOND_MODULE, "b.h5", (6, *MODULE_SHAPE), selection),
    ]
    outcomes, [missing] = scan_run(write_virtual("master.h5", frames.shape, mappings))
    assert outcomes == masked_frames
    assert missing.startswith("6 frame(s)")


def test_an_empty_source_of_an_active_module_is_a_defect(
    tmp_path, write_hdf5, write_virtual, scan_run, frames
):
    write_hdf5("a.h5", {"data": frames[FIRST_MODULE]})
    write_hdf5("b.h5", {"data": frames[:3, 16:]})
    write_empty_source(tmp_path / "c.h5", 3)
    mappings = [
        (FIRST_MODULE, "a.h5", (6, *MODULE_SHAPE), None),
        (np.s_[:3, 16:], "b.h5", (3, *MODULE_SHAPE), None),
        (np.s_[3:, 16:], "c.h5", (3, *MODULE_SHAPE), None),
    ]
    outcomes, _ = scan_run(write_virtual("master.h5", frames.shape, mappings))
    assert outcomes == frames[:3].tolist() + ["defect"] * 3


def test_a_missing_file_behind_a_nested_source_is_a_defect(
    write_hdf5, write_virtual, scan_run, frames
):
    shape = (6, *MODULE_SHAPE)
    write_hdf5("a.h5", {"data": frames[FIRST_MODULE]})
    write_virtual("b.h5", shape, [(np.s_[:], "c.h5", shape, None)], dataset="data")
    mappings = [(FIRST_MODULE, "a.h5", shape, None), (SECOND_MODULE, "b.h5", shape, None)]
    outcomes, missing = scan_run(write_virtual("master.h5", frames.shape, mappings))
    assert outcomes == ["defect"] * 6
    assert "c.h5 is missing" in missing[0]


def test_a_module_whose_chunks_were_never_written(tmp_path, scan_run, frames, masked_frames):
    with h5py.File(path := tmp_path / "run.h5", "w") as file:
        dataset = file.create_dataset("data", frames.shape, "u2", chunks=(1, 8, 24))
        dataset[:5, :16], dataset[5, :8] = frames[:5, :16], frames[5, :8]
    assert scan_run(path)[0] == [*masked_frames[:5], "defect"]
