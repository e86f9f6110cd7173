"""A frame is read once, however many inputs lead to it."""

import h5py
import numpy as np
import pytest

from hitfinder.errors import InputError
from hitfinder.sources.samples.files import WRITERS

ALL = slice(None)


@pytest.mark.parametrize("kind", ["eiger", "nxmx"])
def test_a_renamed_master_replaces_its_data_files(kind, tmp_path, read_frames, scan_run, frames):
    WRITERS[kind](frames, tmp_path)[0].rename(tmp_path / "sample.h5")
    for inputs in ([tmp_path], [tmp_path / "*.h5"], sorted(tmp_path.iterdir())):
        assert scan_run(*inputs) == (frames.tolist(), [])
    assert {frame.series for frame in read_frames(tmp_path)} == {"sample"}


def test_two_masters_of_one_run(tmp_path, scan_run, frames):
    WRITERS["eiger"](frames, tmp_path)
    WRITERS["nxmx"](frames, tmp_path)[0].rename(tmp_path / "other.nxs")
    assert scan_run(tmp_path) == (frames.tolist(), [])


def test_a_similar_name_does_not_hide_a_file(write_hdf5, scan_run, frames, tmp_path):
    write_hdf5("run_000001.h5", {"data": frames[:3]})
    write_hdf5("run_master.h5", {"data": frames[3:]})
    assert scan_run(tmp_path) == (frames.tolist(), [])


def test_unmapped_frames_come_from_the_data_file(
    tmp_path, write_hdf5, write_virtual, scan_run, frames
):
    write_hdf5("b.h5", {"data": frames})
    write_virtual("a.h5", (2, 32, 24), [(ALL, "b.h5", frames.shape, np.s_[:2])])
    assert scan_run(tmp_path) == (frames.tolist(), [])


def test_module_files_and_nested_virtual_datasets(
    tmp_path, write_hdf5, write_virtual, scan_run, frames
):
    mappings = []
    for name, half in (("top.h5", np.s_[:, :16]), ("bottom.h5", np.s_[:, 16:])):
        write_hdf5(name, {"data": frames[half]})
        mappings.append((half, name, (6, 16, 24), None))
    write_virtual("inner.h5", frames.shape, mappings, dataset="data")
    write_virtual("outer.h5", frames.shape, [(ALL, "inner.h5", frames.shape, None)])
    assert scan_run(tmp_path) == (frames.tolist(), [])


def test_different_regions_are_different_frames(write_hdf5, write_virtual, scan_run, frames):
    write_hdf5("data.h5", {"data": frames})
    masters = [
        write_virtual(name, (6, 16, 24), [(ALL, "data.h5", frames.shape, half)])
        for name, half in (("top.h5", np.s_[:, :16]), ("bottom.h5", np.s_[:, 16:]))
    ]
    assert scan_run(*masters) == (frames[:, :16].tolist() + frames[:, 16:].tolist(), [])


def test_a_masters_mask_and_metadata_files_are_not_frames(tmp_path, write_hdf5, scan_run, frames):
    master, _ = WRITERS["eiger"](frames, tmp_path)
    write_hdf5("bad.h5", {"data": frames[0] > 9})
    write_hdf5("notes.h5", {"value": 1})
    with h5py.File(master, "a") as file:
        file["/entry/instrument/detector/pixel_mask"] = h5py.ExternalLink("bad.h5", "data")
        file["/entry/note"] = h5py.ExternalLink("notes.h5", "value")
    assert scan_run(tmp_path) == (frames.tolist(), [])


@pytest.mark.parametrize("kind", ["cxi", "eiger", "sacla-cheetah", "tiff"])
@pytest.mark.parametrize("make_link", ["symlink_to", "hardlink_to"])
def test_links_to_the_same_files(kind, make_link, tmp_path, scan_run, frames):
    for name in ("raw", "links"):
        (tmp_path / name).mkdir()
    WRITERS[kind](frames, tmp_path / "raw")
    for path in (tmp_path / "raw").iterdir():
        getattr(tmp_path / "links" / path.name, make_link)(path)
    inputs = tmp_path / "raw", tmp_path / "links", tmp_path / "links/../raw"
    assert scan_run(*inputs) == (frames.tolist(), [])


def test_list_lines_that_name_one_frame(tmp_path, scan_run, frames):
    WRITERS["eiger"](frames, tmp_path)
    lines = "run_master.h5 //4", "run_master.h5 data_000002//1", "run_data_000002.h5 //1"
    (tmp_path / "hits.lst").write_text("\n".join(lines))
    assert scan_run(tmp_path / "hits.lst") == (frames[4:5].tolist(), [])


@pytest.mark.parametrize("kind", ["eiger", "nxmx"])
def test_a_symbolic_link_to_a_master(kind, tmp_path, scan_run, frames):
    (tmp_path / "raw").mkdir()
    (tmp_path / "link.h5").symlink_to(WRITERS[kind](frames, tmp_path / "raw")[0])
    assert scan_run(tmp_path / "link.h5") == (frames.tolist(), [])


def test_a_dead_link_in_a_pattern_is_missing(tmp_path, write_hdf5, scan_run, frames):
    write_hdf5("a.h5", {"data": frames})
    (tmp_path / "b.h5").symlink_to(tmp_path / "archived.h5")
    assert "b.h5 does not exist" in scan_run(tmp_path / "*.h5")[1][0]


def test_a_virtual_file_with_its_european_xfel_run_is_refused(tmp_path, scan_run, frames):
    pytest.importorskip("extra_data")
    WRITERS["euxfel"](np.tile(frames, (1, 8, 1)), tmp_path)
    name = "INSTRUMENT/SPB_DET_AGIPD1M-1/CORR/0CH0:output/image/data"
    with h5py.File(tmp_path / "run.cxi", "w") as file:
        file["/entry_1/data_1/data"] = h5py.ExternalLink("CORR-R0001-AGIPD00-S00000.h5", name)
    with pytest.raises(InputError, match="only one of them"):
        scan_run(tmp_path)
