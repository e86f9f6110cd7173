"""An I/O error says nothing about a frame, so it must not be logged as a corrupt frame."""

import errno

import h5py
import pytest

from hitfinder.config.detector import InputSettings
from hitfinder.errors import CorruptError, InputError
from hitfinder.sources import open_run
from hitfinder.sources.samples.files import WRITERS


@pytest.mark.parametrize("kind", ["cxi", "eiger", "nxmx", "sacla", "cbf", "tiff"])
def test_a_vanished_file_can_be_read_once_it_is_back(kind, tmp_path, stack_pixels, frames):
    path, _ = WRITERS[kind](frames, tmp_path)
    last_file = max(file for file in tmp_path.iterdir() if "master" not in file.name)
    with open_run([path], InputSettings()) as run:
        moved = last_file.rename(tmp_path / "moved")
        with pytest.raises(InputError, match=last_file.name):
            run.read_frame(5)
        moved.rename(last_file)
        assert stack_pixels([run.read_frame(5)]).tolist() == frames[5:].tolist()


def test_a_vanished_module_is_not_read_as_zeros(tmp_path, write_hdf5, write_virtual, frames):
    source = write_hdf5("a.h5", {"data": frames})
    master = write_virtual(
        "m.h5", (6, 64, 24), [((slice(None), slice(32)), "a.h5", frames.shape, None)]
    )
    with open_run([master], InputSettings()) as run:
        source.unlink()
        with pytest.raises(InputError, match=r"a\.h5"):
            run.read_frame(0)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ESTALE, "Stale file handle"), InputError),
        (RuntimeError("file read failed: errno = 5, error message = 'I/O error'"), InputError),
        (OSError("Can't read data (filter returned failure during read)"), CorruptError),
    ],
)
def test_system_errors_are_distinguished_from_corruption(
    error, expected, write_hdf5, frames, monkeypatch
):
    def fail_read(*_):
        raise error

    with open_run([write_hdf5("run.h5", {"data": frames})], InputSettings()) as run:
        monkeypatch.setattr(h5py.Dataset, "__getitem__", fail_read)
        with pytest.raises(expected):
            run.read_frame(0)
