"""Reading and writing of calibration files: hitfinder's darks, PSI's pedestals and gain maps."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from pathlib import Path

import h5py
import numpy as np

from hitfinder.detector.gain_schemes import GAIN_SCHEMES
from hitfinder.detector.hdf5 import HDF5_ERRORS, get_dataset, open_hdf5
from hitfinder.errors import InputError
from hitfinder.frame import MAX_PIXELS

__all__ = [
    "ANY_CELL",
    "DarkConstants",
    "DarkFile",
    "hash_files",
    "is_dark_file",
    "open_dark",
    "read_gains",
    "write_dark",
]

DARK_FORMAT_VERSION = 1
ANY_CELL = -1  # the memory cell id of constants that apply to all cells
_PSI_DATASET_PATH = "/gains"  # PSI's pedestal files use this path too
_MAX_PLANES = 8


@dataclass(frozen=True, slots=True, eq=False)
class DarkConstants:
    """The result of a dark run. `scheme` is a key of GAIN_SCHEMES, and `cells` are memory cells."""

    scheme: str
    cells: tuple[int, ...]
    pedestal: np.ndarray  # (cell, plane, ss, fs); NaN where bad or not measured
    noise: np.ndarray  # standard deviation in ADU, with the shape of `pedestal`
    frame_counts: np.ndarray  # (cell, plane): the number of frames averaged
    bad_pixels: np.ndarray  # (ss, fs): True if the pixel is bad in every cell


@dataclass(frozen=True, slots=True, eq=False)
class DarkFile:
    """The metadata of a pedestal file. `read_pedestal` loads the pedestals of one memory cell."""

    path: Path
    scheme: str
    cells: tuple[int, ...]
    is_measured: np.ndarray  # (cell, plane)
    shape: tuple[int, int]
    bad_pixels: np.ndarray | None

    def read_pedestal(self, cell_index: int) -> np.ndarray:
        """Return the (plane, ss, fs) pedestals in ADU of the memory cell `cells[cell_index]`."""
        with open_hdf5(self.path) as file:
            is_hitfinder_file = "hitfinder_dark" in file.attrs
            return _read_float32(
                file["/pedestal" if is_hitfinder_file else _PSI_DATASET_PATH],
                cell_index if is_hitfinder_file else (),
                self.path,
            )


def write_dark(path: Path, dark: DarkConstants) -> None:
    """Write `dark` to a new HDF5 file at `path`. Raises OSError if the file exists."""
    with h5py.File(path, "x") as file:
        file.attrs.update(hitfinder_dark=DARK_FORMAT_VERSION, scheme=dark.scheme)
        file["cells"], file["frames"] = dark.cells, dark.frame_counts
        file["pixel_mask"] = dark.bad_pixels.view(np.uint8)
        chunks = (1, 1, *dark.bad_pixels.shape)
        for name, values in (("pedestal", dark.pedestal), ("noise", dark.noise)):
            dataset = file.create_dataset(name, values.shape, "f4", chunks=chunks, fillvalue=np.nan)
            dataset.attrs.update(axes="cell:plane:ss:fs", units="ADU")
            for cell, plane in np.argwhere(dark.frame_counts):
                dataset[cell, plane] = values[cell, plane]


def is_dark_file(path: Path) -> bool:
    """Return True if the HDF5 file at `path` is a hitfinder dark or a PSI pedestal file."""
    with open_hdf5(path) as file:
        return "hitfinder_dark" in file.attrs or (
            _PSI_DATASET_PATH in file and "/pixel_mask" in file
        )


def open_dark(path: Path) -> DarkFile:
    """Return the metadata of the pedestal file at `path`. Raises InputError if it is invalid."""
    with open_hdf5(path) as file:
        try:
            return _parse_dark_file(file, path)
        except InputError:
            raise
        except HDF5_ERRORS:
            raise InputError(f"{path} is corrupt; make it again with `hitfinder dark`") from None


def _parse_dark_file(file: h5py.File, path: Path) -> DarkFile:
    """Return the metadata of `file`, opened from `path`. Raises ValueError for invalid shapes."""
    if "hitfinder_dark" in file.attrs:
        if file.attrs["hitfinder_dark"] > DARK_FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer hitfinder; upgrade to read it")
        dataset, scheme = file["/pedestal"], str(file.attrs["scheme"])
        cells, is_measured = tuple(file["/cells"][()].tolist()), file["/frames"][()] > 0
        if (
            not dataset.shape[:-2]
            == is_measured.shape
            == (len(cells), GAIN_SCHEMES[scheme].plane_count)
        ):
            raise ValueError
    elif (
        (dataset := get_dataset(file, _PSI_DATASET_PATH)) is not None
        and dataset.ndim == 3
        and len(dataset) > 2
    ):
        # Gain maps have the same layout, but no mask, and negative values.
        if np.median(_read_float32(dataset, np.s_[1, ::16], path)) < 0:
            raise InputError(f"{path} holds gains, not pedestals; give it with --gain-map")
        scheme, cells, is_measured = "jungfrau", (ANY_CELL,), np.arange(4)[None] < len(dataset)
    else:
        raise InputError(f"{path} holds no pedestals; make them with `hitfinder dark`")
    shape, mask = dataset.shape[-2:], get_dataset(file, "/pixel_mask")
    if prod(shape) > MAX_PIXELS or dataset.shape[-3] > _MAX_PLANES:
        raise ValueError
    bad_pixels = mask[()] != 0 if mask is not None and mask.shape == shape else None
    return DarkFile(path, scheme, cells, is_measured, shape, bad_pixels)


def read_gains(path: Path, cell: int = ANY_CELL) -> np.ndarray:
    """Return the (plane, ss, fs) gains in ADU per keV from the gain map at `path`.

    If the map has a leading axis of memory cells, `cell` indexes it; ANY_CELL selects the first.
    Raises InputError if the file is not a gain map or lacks that cell.
    """
    with open_hdf5(path) as file:
        dataset = get_dataset(file, _PSI_DATASET_PATH)
        if dataset is None or dataset.ndim not in (3, 4) or dataset.dtype.kind not in "uif":
            raise InputError(
                f"{path} has no {_PSI_DATASET_PATH} of (stage, ss, fs); give a gain map"
            )
        if prod(dataset.shape[-2:]) > MAX_PIXELS or dataset.shape[-3] > _MAX_PLANES:
            raise InputError(
                f"{path} has more than {MAX_PIXELS} pixels or {_MAX_PLANES} planes; give a gain map"
            )
        if dataset.ndim == 4 and cell >= len(dataset):
            raise InputError(f"{path} has no gains for memory cell {cell}; give a map that does")
        return _read_float32(dataset, max(cell, 0) if dataset.ndim == 4 else (), path)


def _read_float32(dataset: h5py.Dataset, index: object, path: Path) -> np.ndarray:
    try:
        return np.asarray(dataset[index], np.float32)
    except HDF5_ERRORS:
        raise InputError(f"{path} is corrupt; use an intact copy") from None


def hash_files(*paths: Path | None) -> str:
    """Return the hexadecimal SHA-256 of the contents of `paths`, skipping those that are None.

    Raises InputError if a file is unreadable.
    """
    digest = hashlib.sha256()
    for path in filter(None, paths):
        try:
            file_stat = path.stat()
            digest.update(_hash_file(path, file_stat.st_size, file_stat.st_mtime_ns))
        except OSError as error:
            raise InputError(f"{path} cannot be read ({error.strerror}); check it") from None
    return digest.hexdigest()


@lru_cache(8)
def _hash_file(path: Path, size: int, mtime_ns: int) -> bytes:
    """Return the SHA-256 of the file at `path`. `size` and `mtime_ns` only key the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
