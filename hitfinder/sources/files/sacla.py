"""SACLA: Cheetah files, with a group for each shot, and facility files, with one per sensor."""

import re

import h5py

from hitfinder.errors import InputError
from hitfinder.sources.files.generic import find_blocks, natural_sort_key
from hitfinder.sources.files.layout import ChannelLocation, Column, Layout

__all__ = ["detect_cheetah_layout", "detect_facility_layout"]


def detect_cheetah_layout(file: h5py.File, dataset_path: str | None) -> Layout | None:
    """Return the Layout of a `file` with tag-N groups; None for another format or dataset."""
    if dataset_path not in (None, "/%/data") or not any(name.startswith("tag-") for name in file):
        return None
    blocks = [block for block in find_blocks(file, "/%/data") if block.tag.startswith("tag-")]
    empty_tags = {name for name in file if name.startswith("tag-")} - {b.tag for b in blocks}
    return Layout(
        "SACLA Cheetah",
        {"data": ChannelLocation(("/%/data",))},
        blocks,
        missing_parts=[f"{file.filename} has no dataset /{tag}/data" for tag in sorted(empty_tags)],
        columns={"photon_energy_ev": Column("/%/photon_energy_ev", 1.0)},
    )


def detect_facility_layout(file: h5py.File, dataset_path: str | None) -> Layout | None:
    """Return the Layout of a `file` with run_N groups, of which `dataset_path` may select one.

    Returns None for another format. Raises InputError if there are several runs and none is
    selected.
    """
    runs = [f"/{name}" for name in file if re.fullmatch(r"run_\d+", name)]
    runs = [
        run for run in runs if dataset_path in (None, run) and isinstance(file.get(run), h5py.Group)
    ]
    runs = [run for run in runs if _list_sensors(file[run])]
    if not runs:
        return None
    if len(runs) > 1:
        raise InputError(f"{file.filename} holds several runs; give --dataset {' or '.join(runs)}")
    [run] = runs
    paths = tuple(f"{run}/{sensor}/%/detector_data" for sensor in _list_sensors(file[run]))
    energy_path = f"{run}/run_info/sacla_config/photon_energy_in_eV"
    blocks = find_blocks(file, paths[0])
    sensor_tags = [
        {name for name in file[path.partition("%")[0]] if name.startswith("tag_")} for path in paths
    ]
    complete_tags = set.intersection(*sensor_tags) & {block.tag for block in blocks}
    partial_tags = sorted(set.union(*sensor_tags) - complete_tags, key=natural_sort_key)
    return Layout(
        "SACLA",
        {"data": ChannelLocation(paths)},
        blocks,
        missing_parts=[f"{tag} in {file.filename} lacks a sensor's data" for tag in partial_tags],
        columns={"photon_energy_ev": Column(energy_path, 1.0)},
        metadata_values={"detector": "MPCCD"},
    )


def _list_sensors(run: h5py.Group) -> list[str]:
    return sorted(
        (name for name in run if re.fullmatch(r"detector_2d_\d+", name)), key=natural_sort_key
    )
