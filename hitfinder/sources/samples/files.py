"""Writers of sample files in each facility's format."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from hitfinder import codec
from hitfinder.config.detector import InputSettings
from hitfinder.detector.extras import import_extra
from hitfinder.hdf5_filters import BITSHUFFLE_LZ4
from hitfinder.sources.files import open_run
from hitfinder.sources.samples.sample import FrameReader, SourceSample

__all__ = ["WRITERS", "open_file_sample", "write_euxfel_module"]

SampleInput = tuple[Path, FrameReader]  # the input path, and its baseline reader

_PULSES_PER_TRAIN = 4


@contextmanager
def open_file_sample(name: str, frames: np.ndarray, directory: Path) -> Iterator[SourceSample]:
    """Write `frames` into `directory` in the format `name`, and yield a sample that reads them."""
    path, read_baseline = WRITERS[name](frames, directory)
    with open_run([path], InputSettings()) as run:
        yield SourceSample(
            lambda: (codec.decode(run.read_frame(index).image) for index in range(len(run))),
            read_baseline,
        )


def _write_stack(group: h5py.Group, name: str, frames: np.ndarray) -> h5py.Dataset:
    return group.create_dataset(name, data=frames, chunks=(1, *frames.shape[1:]), **BITSHUFFLE_LZ4)


def _make_stack_input(path: Path, *names: str) -> SampleInput:
    """Return `path` with a baseline reader for its 3D datasets `names`."""

    def read_baseline() -> Iterator[np.ndarray]:
        with h5py.File(path) as file:
            for name in names:
                yield from file[name]

    return path, read_baseline


def _write_cxi(frames: np.ndarray, directory: Path) -> SampleInput:
    with h5py.File(path := directory / "run.cxi", "w") as file:
        _write_stack(file, "/entry_1/data_1/data", frames)
        file["/LCLS/photon_energy_eV"] = 9500.0 + np.arange(len(frames))
    return _make_stack_input(path, "/entry_1/data_1/data")


def _write_data_files(frames: np.ndarray, directory: Path) -> Iterator[tuple[str, int, np.ndarray]]:
    """Write `frames` as two EIGER data files; yield each one's name, first index and frames."""
    first_index = 0
    for number, part in enumerate(np.array_split(frames, 2), 1):
        with h5py.File(directory / (name := f"run_data_{number:06}.h5"), "w") as file:
            _write_stack(file, "/entry/data/data", part).attrs["image_nr_low"] = first_index + 1
        yield name, first_index, part
        first_index += len(part)


def _write_eiger(frames: np.ndarray, directory: Path) -> SampleInput:
    with h5py.File(path := directory / "run_master.h5", "w") as file:
        for name, _, _ in _write_data_files(frames, directory):
            file[f"/entry/data/{name[4:-3]}"] = h5py.ExternalLink(name, "/entry/data/data")
    return _make_stack_input(path, "/entry/data/data_000001", "/entry/data/data_000002")


def _write_nxmx(frames: np.ndarray, directory: Path) -> SampleInput:
    layout = h5py.VirtualLayout(frames.shape, frames.dtype)
    for name, first_index, part in _write_data_files(frames, directory):
        layout[first_index : first_index + len(part)] = h5py.VirtualSource(
            name, "/entry/data/data", part.shape
        )
    with h5py.File(path := directory / "run.nxs", "w") as file:
        file.create_virtual_dataset("/entry/data/data", layout)
    return _make_stack_input(path, "/entry/data/data")


def _write_swissfel(frames: np.ndarray, directory: Path) -> SampleInput:
    with h5py.File(path := directory / "acq0001.JF07T02V01.h5", "w") as file:
        group = file.create_group("/data/JF07T02V01")
        _write_stack(group, "data", frames)
        group["pulse_id"] = 10**10 + np.arange(len(frames))[:, None]
        group["is_good_frame"] = np.ones((len(frames), 1), np.uint64)
        group["daq_rec"] = np.zeros((len(frames), 1), np.int64)
    return _make_stack_input(path, "/data/JF07T02V01/data")


def _make_shot_input(path: Path, shots: list[list[str]]) -> SampleInput:
    """Return `path` with a baseline reader; `shots` lists the datasets of each frame."""

    def read_baseline() -> Iterator[np.ndarray]:
        with h5py.File(path) as file:
            for names in shots:
                parts = [file[name][()] for name in names]
                yield np.concatenate(parts) if len(parts) > 1 else parts[0]

    return path, read_baseline


def _write_sacla_cheetah(frames: np.ndarray, directory: Path) -> SampleInput:
    with h5py.File(path := directory / "run1-0.h5", "w") as file:
        file["/metadata/run_number"] = 1
        for tag, pixels in enumerate(frames, 998):
            file.create_dataset(f"/tag-{tag}/data", data=pixels, compression="gzip")
            file[f"/tag-{tag}/photon_energy_ev"] = 7000.0 + tag
    return _make_shot_input(path, [[f"/tag-{998 + index}/data"] for index in range(len(frames))])


def _write_sacla(frames: np.ndarray, directory: Path) -> SampleInput:
    shots = [
        [f"/run_1/detector_2d_{sensor}/tag_{998 + index}/detector_data" for sensor in range(1, 9)]
        for index in range(len(frames))
    ]
    with h5py.File(path := directory / "run1.h5", "w") as file:
        file["/file_info/run_number_list"] = [1]
        file["/run_1/run_info/sacla_config/photon_energy_in_eV"] = 7000.0
        for names, pixels in zip(shots, frames, strict=True):
            file.update(zip(names, np.split(pixels, len(names)), strict=True))
    return _make_shot_input(path, shots)


def _write_cxidb(frames: np.ndarray, directory: Path) -> SampleInput:
    with h5py.File(path := directory / "r0001_2000.h5", "w") as file:
        header = {"idh5_version": "idh5_v1.0", "PIXEL_SIZE": 0.11, "SATURATED_VALUE": 60_000}
        file.create_group("metadata").update(header | {"BEAM_CENTER_X": 2.2, "BEAM_CENTER_Y": 3.3})
        for name, part in zip("ab", np.array_split(frames, 2), strict=True):
            file[f"/data/{name}/images"] = part
            file[f"/data/{name}/distance"] = np.full(len(part), 120.0)
            file[f"/data/{name}/wavelength"] = np.full(len(part), 1.3)
    return _make_stack_input(path, "/data/a/images", "/data/b/images")


def write_euxfel_module(
    path: Path, source: str, trains: np.ndarray, values: dict[str, np.ndarray]
) -> None:
    """Write the data of `source` to `path`, in European XFEL's file format 0.5.

    `trains` has the train id of each entry, and `values` maps each key to an array with a row for
    each entry.
    """
    ids, first_rows, counts = np.unique(
        trains.astype(np.uint64), return_index=True, return_counts=True
    )
    group = next(iter(values)).split(".")[0]
    with h5py.File(path, "w") as file:
        file["METADATA/dataSourceId"] = [f"INSTRUMENT/{source}/{group}".encode()]
        file["INDEX/trainId"] = ids
        file[f"INDEX/{source}/{group}/first"] = first_rows.astype(np.uint64)
        file[f"INDEX/{source}/{group}/count"] = counts.astype(np.uint64)
        for key, rows in values.items():
            chunks = (1, *rows.shape[1:]) if rows.ndim > 2 else None
            name = f"INSTRUMENT/{source}/{key.replace('.', '/')}"
            file.create_dataset(name, data=rows, chunks=chunks)


def _write_euxfel(frames: np.ndarray, directory: Path) -> SampleInput:
    import_extra("extra_data", "euxfel", "European XFEL runs")
    trains, pulses = np.divmod(np.arange(len(frames), dtype=np.uint64), _PULSES_PER_TRAIN)
    locations = []
    for module, pixels in enumerate(np.split(frames, 16, axis=1)):
        path = directory / f"CORR-R0001-AGIPD{module:02}-S00000.h5"
        source = f"SPB_DET_AGIPD1M-1/CORR/{module}CH0:output"
        values = {"image.data": pixels, "image.pulseId": pulses, "image.cellId": pulses}
        write_euxfel_module(path, source, trains + 10_000, values)
        locations.append((path, f"INSTRUMENT/{source}/image/data"))

    def read_baseline() -> Iterator[np.ndarray]:
        stacks = [h5py.File(path)[name] for path, name in locations]
        return (np.concatenate([stack[index] for stack in stacks]) for index in range(len(frames)))

    return directory, read_baseline


def _write_images(
    suffix: str, fabio_format: str, frames: np.ndarray, directory: Path
) -> SampleInput:
    fabio = import_extra("fabio", "formats", f"{suffix} files")
    paths = [directory / f"shot_{index:05}.{suffix}" for index in range(len(frames))]
    for path, pixels in zip(paths, frames, strict=True):
        image = fabio.factory(fabio_format)
        image.data = pixels.astype(np.int32) if suffix == "cbf" else pixels
        image.write(str(path))
    return directory, lambda: (fabio.open(str(path)).data for path in paths)


WRITERS: dict[str, Callable[[np.ndarray, Path], SampleInput]] = {
    "cxi": _write_cxi,
    "eiger": _write_eiger,
    "nxmx": _write_nxmx,
    "swissfel": _write_swissfel,
    "sacla-cheetah": _write_sacla_cheetah,
    "sacla": _write_sacla,
    "cxidb-76": _write_cxidb,
    "euxfel": _write_euxfel,
    "cbf": partial(_write_images, "cbf", "cbfimage"),
    "smv": partial(_write_images, "img", "dtrekimage"),
    "edf": partial(_write_images, "edf", "edfimage"),
    "tiff": partial(_write_images, "tif", "tifimage"),
}
