import os
from pathlib import Path

import h5py
import pytest

from hitfinder.detector.hdf5 import HDF5_ERRORS, get_dataset, open_hdf5


@pytest.fixture
def hdf5_file(tmp_path):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file["group/data"] = [1, 2, 3]
        file["empty"] = h5py.Empty("f4")
        file["dangling"] = h5py.ExternalLink("absent.h5", "/data")
        file["cycle"] = h5py.SoftLink("/cycle")
    with open_hdf5(tmp_path / "run.h5") as file:
        yield file


def test_get_dataset_returns_the_dataset(hdf5_file):
    assert get_dataset(hdf5_file, "group/data")[()].tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["absent", "group", "empty", "dangling", "cycle"])
def test_get_dataset_returns_none_without_a_dataset(name, hdf5_file):
    assert get_dataset(hdf5_file, name) is None


def test_get_dataset_reraises_io_errors(hdf5_file):
    with Path(os.devnull).open("wb") as write_only:
        os.dup2(write_only.fileno(), hdf5_file.id.get_vfd_handle())  # each read now fails
    with pytest.raises(HDF5_ERRORS, match="errno"):
        get_dataset(hdf5_file, "group/data")
