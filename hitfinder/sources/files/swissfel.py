"""SwissFEL's JUNGFRAU files, raw or converted."""

import re

import h5py
import numpy as np

from hitfinder.detector.hdf5 import get_dataset
from hitfinder.detector.setup import HIGH_GAIN_FIELD, to_positive_float
from hitfinder.errors import InputError
from hitfinder.frame import MAX_PIXELS
from hitfinder.sources.files.columns import is_column
from hitfinder.sources.files.layout import ChannelLocation, Column, Layout

__all__ = ["detect_layout"]

_MODULE_ROWS = 512


def detect_layout(file: h5py.File, dataset_path: str | None) -> Layout | None:
    """Return the Layout of a SwissFEL `file`, or None for another format or `dataset_path`.

    Raises InputError if there are several detectors and none is selected.
    """
    group = file.get("/data")
    names = group if isinstance(group, h5py.Group) else ()
    group_paths = [f"/data/{name}" for name in names if re.fullmatch(r"JF\d+T\d+V\d+", name)]
    group_paths = [
        group_path
        for group_path in group_paths
        if f"{group_path}/data" in file and dataset_path in (None, f"{group_path}/data")
    ]
    if not group_paths:
        return None
    if len(group_paths) > 1:
        choices = " or ".join(f"{group_path}/data" for group_path in group_paths)
        raise InputError(f"{file.filename} holds several detectors; give --dataset {choices}")
    [group_path] = group_paths

    def find_dataset(name: str) -> h5py.Dataset | None:
        """Return the detector's dataset `name`, preferring the one under meta/, or None."""
        datasets = (get_dataset(file, f"{group_path}/{prefix}{name}") for prefix in ("meta/", ""))
        return next((dataset for dataset in datasets if dataset is not None), None)

    def find_column(name: str) -> Column | None:
        dataset = find_dataset(name)
        return Column(dataset.name) if dataset is not None and is_column(dataset) else None

    factor, modules = find_dataset("conversion_factor"), find_dataset("module_map")
    kev_per_unit = (
        to_positive_float(factor[()].item()) if factor is not None and factor.size == 1 else None
    )
    metadata_values: dict[str, object] = {
        "detector": f"JUNGFRAU {group_path[6:]}",
        "raw": False if factor is not None else None,
    }
    metadata_values["kev_per_unit"] = kev_per_unit or (1.0 if factor is not None else None)
    if factor is not None:  # conversion writes zero for a bad pixel, which would pass for data
        metadata_values["mask"] = _read_bad_pixels(find_dataset("pixel_mask"))
    module_map = None if modules is None or factor is not None else _read_module_map(modules)
    columns = {"pulse_id": find_column("pulse_id"), HIGH_GAIN_FIELD: find_column("daq_rec")}
    return Layout(
        "SwissFEL JUNGFRAU",
        {"data": ChannelLocation((f"{group_path}/data",))},
        columns={name: column for name, column in columns.items() if column},
        event_column=find_column("pulse_id"),
        validity_column=find_column("is_good_frame"),
        metadata_values=metadata_values,
        module_map=module_map,
    )


def _read_bad_pixels(pixel_mask: h5py.Dataset | None) -> np.ndarray | None:
    """Return `pixel_mask` inverted, so that True = bad, or None if it is not a valid 2D mask."""
    if (
        pixel_mask is None
        or pixel_mask.ndim != 2
        or pixel_mask.size > MAX_PIXELS
        or pixel_mask.dtype.kind not in "biu"
    ):
        return None
    return pixel_mask[()] == 0  # jungfrau_utils writes True for a valid pixel


def _read_module_map(modules: h5py.Dataset) -> tuple[int, tuple[int, ...]] | None:
    """Return (rows per module, each module's index in the data or -1) from the map `modules`.

    A raw file omits absent modules. Returns None if the map is invalid or the identity.
    """
    if modules.dtype.kind != "i" or not modules.size or modules.ndim not in (1, 2):
        return None
    module_indices = np.asarray(modules[0] if modules.ndim == 2 else modules[()])
    if np.array_equal(module_indices, np.arange(len(module_indices))):
        return None
    return _MODULE_ROWS, tuple(module_indices.tolist())
