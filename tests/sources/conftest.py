import h5py
import numpy as np
import pytest

from hitfinder import codec
from hitfinder.config.detector import DetectorSettings, InputSettings
from hitfinder.errors import CorruptError
from hitfinder.frame import Frame
from hitfinder.sources import open_run


@pytest.fixture
def frames():
    return np.random.default_rng(0).poisson(5, (6, 32, 24)).astype(np.uint16)


@pytest.fixture
def write_hdf5(tmp_path):
    """A function that writes `content`, a mapping of paths to values, to the HDF5 file `name`."""

    def write_file(name, content):
        with h5py.File(tmp_path / name, "w") as file:
            file.update(content)
        return tmp_path / name

    return write_file


@pytest.fixture
def read_frames():
    """A function that returns every frame of `inputs`, read with the input `settings`."""

    def read_all(*inputs, geometry=None, **settings):
        with open_run(
            inputs, InputSettings(**settings), DetectorSettings(geometry=geometry)
        ) as run:
            return [run.read_frame(index) for index in range(len(run))]

    return read_all


@pytest.fixture
def stack_pixels():
    """A function that returns the first channel of the frames in `events`, as one array."""
    return lambda events: np.stack(
        [codec.decode(event.image) for event in events if isinstance(event, Frame)]
    )


@pytest.fixture
def load_recording(test_data):
    """A function that returns the messages of the recorded stream `name`, as lists of parts."""

    def read_messages(name):
        parts_by_message = {}
        for path in sorted((test_data / "wire" / name).iterdir()):
            parts_by_message.setdefault(path.name.partition("_part")[0], []).append(
                path.read_bytes()
            )
        return list(parts_by_message.values())

    return read_messages


@pytest.fixture
def write_virtual(tmp_path):
    """Write a virtual dataset from (target index, file name, source shape, source index) tuples."""

    def write_virtual_file(name, shape, mappings, dataset="/entry/data/data", dtype="u2"):
        layout = h5py.VirtualLayout(shape, dtype)
        for target, file_name, source_shape, selection in mappings:
            source = h5py.VirtualSource(file_name, "data", source_shape)
            layout[target] = source if selection is None else source[selection]
        with h5py.File(tmp_path / name, "w") as file:
            file.create_virtual_dataset(dataset, layout)
        return tmp_path / name

    return write_virtual_file


@pytest.fixture
def scan_run():
    """Return (outcomes, missing): each frame's pixels if complete, else "defect" or "corrupt"."""

    def read_outcome(run, index):
        try:
            frame = run.read_frame(index)
        except CorruptError:
            return "corrupt"
        return "defect" if frame.defect else codec.decode(frame.image).tolist()

    def scan_inputs(*inputs, **settings):
        with open_run(inputs, InputSettings(**settings)) as run:
            return [read_outcome(run, index) for index in range(len(run))], run.missing_parts

    return scan_inputs
