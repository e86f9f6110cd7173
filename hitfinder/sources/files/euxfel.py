"""European XFEL runs: a file for each module and range of trains, indexed by EXtra-data."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import nan, prod
from pathlib import Path
from typing import Any

import numpy as np

from hitfinder import codec
from hitfinder.detector.extras import import_extra
from hitfinder.detector.geometry import Dim
from hitfinder.detector.hdf5 import HDF5_ERRORS, get_dataset
from hitfinder.detector.setup import (
    CELL_FIELD,
    GAIN_CHANNEL,
    MASK_CHANNEL,
    MISSING_MODULES_FIELD,
    Metadata,
    get_fill_value,
)
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame, Image
from hitfinder.sources.euxfel import (
    DATA_KEYS,
    MatchedPulses,
    convert_mask_bits,
    find_pulse_indices,
    get_auxiliary_key,
    get_pulse_id_key,
    group_detector_sources,
    match_field_pulses,
    match_pulses,
    split_field,
)
from hitfinder.sources.files.arrays import FrameDataset, open_frame_dataset
from hitfinder.sources.files.handle_cache import HandleCache
from hitfinder.sources.files.stack import FrameStack, InputContents, ReadOptions

__all__ = ["get_run_key", "open_run_files"]

_FILE_NAME_PATTERN = re.compile(r"((?:RAW|CORR)-R\d+)-(\w+)-S(\d+)\.h5")


def get_run_key(path: Path) -> Hashable | None:
    """Return a key that is equal for all files of the run of `path`; None for another format."""
    match = _FILE_NAME_PATTERN.fullmatch(path.name)
    return match and (path.absolute().parent, match[1])


@dataclass(frozen=True, slots=True, eq=False)
class _ModuleFile:
    """One module's frames in one file."""

    path: Path
    group: str
    key: str
    rows: np.ndarray  # in the dataset; a JUNGFRAU's row is a train of several cells
    train_ids: np.ndarray  # this and the next two have one value for each frame
    pulse_ids: np.ndarray
    cell_ids: np.ndarray
    has_ids: bool  # False: `pulse_ids` are ranks in a train, which a dropped frame shifts

    def get_dataset_path(self, key: str) -> str:
        """Return the HDF5 path of this source's Karabo `key`, such as image.data."""
        return f"{self.group}/{key.replace('.', '/')}"


@dataclass(frozen=True, slots=True)
class _Channel:
    key: str
    plane: int
    dtype: np.dtype


@dataclass(frozen=True, slots=True, eq=False)
class _FieldTable:
    """One source's entries of a field, sorted by train."""

    train_ids: np.ndarray
    values: np.ndarray  # a number or a row of numbers for each entry
    pulse_ids: np.ndarray | None  # one for each number, where the source records them

    def get_values(self, train_id: int, pulse_ids: np.ndarray, has_ids: bool) -> list[Any]:
        """Return the value for each of `pulse_ids` in train `train_id`, or None if unknown."""
        entries = _find_train_rows(self.train_ids, train_id)
        values = self.values[entries].ravel()
        if self.pulse_ids is not None and has_ids:
            indices = match_field_pulses(pulse_ids, self.pulse_ids[entries])
        else:
            indices = find_pulse_indices(pulse_ids, values, has_ids)
        return [values.item(index) if index >= 0 else None for index in indices.tolist()]


def open_run_files(paths: Sequence[Path], options: ReadOptions) -> InputContents:
    """Return the frames of one detector in the run files `paths`, matched by train and pulse."""
    extra_data = import_extra("extra_data", "euxfel", paths[0])
    file_errors = {path: f"{path} is missing" for path in _find_missing_sequences(paths)}
    files = []
    for path in paths:
        try:
            files += extra_data.H5File(path).files
        except (*HDF5_ERRORS, extra_data.exceptions.FileStructureError):
            file_errors[path] = f"{path} is {'damaged' if path.exists() else 'missing'}"
    run = extra_data.DataCollection(files) if files else None
    data_keys = [options.settings.dataset] if options.settings.dataset else DATA_KEYS
    keys = {
        source: key
        for file in files
        for source in file.instrument_sources
        for key in data_keys
        if (data := get_dataset(file.file, f"INSTRUMENT/{source}/{key.replace('.', '/')}"))
        if data.ndim > 2
    }
    name, sources = _select_detector(keys, options, paths[0].parent, list(file_errors.values()))
    modules = [
        list(_iter_module_files(files, source, keys.get(source, ""), file_errors))
        for source in sources
    ]
    missing = list(file_errors.values())
    missing += [
        f"module {index} of {name} is absent" for index, source in enumerate(sources) if not source
    ]
    reference_file = next(
        (module_file for module_files in modules for module_file in module_files), None
    )
    if reference_file is None:
        return InputContents("European XFEL", [], [*missing, f"{name} recorded no frame"])
    matched = match_pulses([_concatenate_ids(module_files) for module_files in modules])
    fields = {
        field: _read_field(run, field, path, sources)
        for field, path in options.settings.fields.items()
    }
    channels = _find_channels(options.handles, reference_file)
    array = open_frame_dataset(
        options.handles,
        reference_file.path,
        reference_file.get_dataset_path(reference_file.key),
        _get_dims(0),
    )
    metadata = Metadata(
        name,
        modules=(len(modules),) if len(modules) > 1 else (),
        # A RAW file may also hold a detector that needs no correction.
        raw=paths[0].name.startswith("RAW") and (array.dtype.kind == "u" or None),
        frame_masks=MASK_CHANNEL in channels,
    )
    shape = len(modules) * array.shape[0], array.shape[1]
    series = f"{name} {paths[0].name.split('-')[1].lower()}"
    stack_arguments = (
        paths[0],
        series,
        shape,
        array.dtype,
        len(matched.train_ids),
        lambda: metadata,
        "",
        0,
    )
    starts = [
        np.cumsum([0, *(len(module_file.train_ids) for module_file in module_files)])
        for module_files in modules
    ]
    stack = _TrainStack(
        *stack_arguments,
        options.handles,
        modules,
        starts,
        matched,
        channels,
        fields,
        reference_file.has_ids,
        _find_incomplete_modules(modules, file_errors),
    )
    return InputContents("European XFEL", [stack], missing)


def _get_writer_name(path: Path) -> str:
    """Return the name of the process that wrote the run file `path`, such as AGIPD04."""
    return path.name.split("-")[2]


def _get_writer_type(writer_name: str) -> str:
    """Return `writer_name` without its number, such as AGIPD."""
    return writer_name.rstrip("0123456789")


def _find_incomplete_modules(
    modules: Sequence[Sequence[_ModuleFile]], lost_paths: Iterable[Path]
) -> list[int]:
    """Return the indices of the `modules` whose frames may have been in `lost_paths`.

    `lost_paths` are missing, damaged or truncated. A module without frames that none of them can
    belong to was dead or switched off.
    """
    writers_by_module = [{_get_writer_name(file.path) for file in files} for files in modules]
    known_writers = set().union(*writers_by_module)
    lost_writers = set(map(_get_writer_name, lost_paths))
    unknown_types = set(map(_get_writer_type, lost_writers - known_writers))
    has_unknown_writer = not unknown_types.isdisjoint(map(_get_writer_type, known_writers))
    return [
        index
        for index, writers in enumerate(writers_by_module)
        if has_unknown_writer or writers & lost_writers
    ]


def _find_missing_sequences(paths: Sequence[Path]) -> Iterator[Path]:
    """Yield the path of each sequence file that `paths` lack.

    All modules of a detector start a new file at about the same train, so they have equally many.
    """
    numbers: dict[str, dict[str, set[int]]] = {}
    for match in filter(None, (_FILE_NAME_PATTERN.fullmatch(path.name) for path in paths)):
        writer_type = _get_writer_type(match[2])
        numbers.setdefault(writer_type, {}).setdefault(f"{match[1]}-{match[2]}", set()).add(
            int(match[3])
        )
    for writer_type, writers in numbers.items():
        all_numbers = set().union(*writers.values())
        for writer, writer_numbers in writers.items() if writer_type != "DA" else ():
            for number in sorted(
                set(range(min(all_numbers), min(max(all_numbers) + 1, 10**4))) - writer_numbers
            ):
                yield paths[0].parent / f"{writer}-S{number:05}.h5"


def _select_detector(
    keys: dict[str, str], options: ReadOptions, directory: Path, missing: list[str]
) -> tuple[str, list[str]]:
    """Return the name and the module sources of the one detector that `options` selects.

    `keys` maps each source to its pixel key. Raises InputError if there is no detector, or several.
    """
    detectors = group_detector_sources(keys, options.settings.sources)
    if len(detectors) > 1:  # cameras have the same key as detectors, but no module number
        detectors = {
            name: sources for name, sources in detectors.items() if name not in keys
        } or detectors
    if len(detectors) == 1:
        return next(iter(detectors.items()))
    if missing and not keys:
        raise InputError(f"{missing[0]}; give the whole run")
    if not keys:
        raise InputError(f"{directory} holds no detector's frames; name their key with --dataset")
    choices = ", ".join(group_detector_sources(keys, ()))
    raise InputError(f"{directory} holds {choices}; name one of them in input.sources")


def _iter_module_files(
    files: Sequence[Any], source: str, key: str, file_errors: dict[Path, str]
) -> Iterator[_ModuleFile]:
    """Yield the frames of `source` in each of `files`. Truncated files go in `file_errors`."""
    for file in files:
        if source not in file.instrument_sources:
            continue
        first_rows, counts = (v.astype(np.int64) for v in file.get_index(source, key.split(".")[0]))
        group = file.file[f"INSTRUMENT/{source}"]
        data = group[key.replace(".", "/")]
        indexed_count = counts.sum()
        counts = np.clip(counts, 0, np.maximum(len(data) - first_rows, 0))
        if absent_count := indexed_count - counts.sum():
            file_errors[Path(file.filename)] = (
                f"{file.filename} lacks {absent_count} entries that its index lists"
            )
        if not counts.any():
            continue
        entry_offsets = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        rows, trains = (
            np.repeat(first_rows, counts) + entry_offsets,
            np.repeat(file.train_ids, counts),
        )
        frames_per_entry = data.shape[1] if key == DATA_KEYS[1] else 1
        ids = [
            (entry_offsets[:, None] * frames_per_entry + np.arange(frames_per_entry)).ravel(),
            np.full(len(rows) * frames_per_entry, -1),
        ]
        has_ids = key == DATA_KEYS[1]  # a JUNGFRAU's frame keeps its index in the train
        for index, id_kind in enumerate(("pulse", "cell")):
            id_dataset = get_dataset(group, get_auxiliary_key(key, id_kind).replace(".", "/"))
            if id_dataset is not None and id_dataset.size == len(data) * frames_per_entry:
                ids[index] = (
                    id_dataset[()]
                    .reshape(len(data), frames_per_entry)[rows]
                    .ravel()
                    .astype(np.int64)
                )
                has_ids |= id_kind == "pulse"
        trains = np.repeat(trains, frames_per_entry)
        yield _ModuleFile(
            Path(file.filename), group.name, key, rows, trains, ids[0], ids[1], has_ids
        )


def _concatenate_ids(module_files: Sequence[_ModuleFile]) -> tuple[np.ndarray, np.ndarray]:
    """Return (train ids, pulse ids) for all frames in one module's `module_files`."""
    if not module_files:
        return np.empty(0, np.uint64), np.empty(0, np.uint64)
    return np.concatenate([file.train_ids for file in module_files]), np.concatenate(
        [file.pulse_ids for file in module_files]
    )


def _get_dims(second_axis_index: int) -> tuple[Dim, ...]:
    """Return the dims that select `second_axis_index`: a raw AGIPD's plane or a JUNGFRAU's cell.

    Datasets of three axes ignore these dims.
    """
    return "%", second_axis_index, "ss", "fs"


def _find_channels(handles: HandleCache, reference_file: _ModuleFile) -> dict[str, _Channel]:
    """Return the pixel channel of `reference_file`, and its gain and mask channels if present.

    Raises InputError if the gain's shape does not fit the pixels.
    """
    file = handles.open_file(reference_file.path)
    data = file[reference_file.get_dataset_path(reference_file.key)]
    dtype = data.dtype.newbyteorder("=")
    channels = {"data": _Channel(reference_file.key, 0, dtype)}
    if reference_file.key != DATA_KEYS[1] and data.ndim == 4 and data.shape[1] == 2:
        channels[GAIN_CHANNEL] = _Channel(reference_file.key, 1, dtype)
    gain_key = get_auxiliary_key(reference_file.key, GAIN_CHANNEL)
    gain = get_dataset(file, reference_file.get_dataset_path(gain_key))
    is_raw_jungfrau = reference_file.key == DATA_KEYS[1] and dtype == np.uint16
    if is_raw_jungfrau and gain is not None and (gain.is_virtual or gain.id.get_storage_size()):
        if gain.shape != data.shape:
            raise InputError(
                f"{gain_key} in {reference_file.path} has the shape {gain.shape}, but "
                f"{reference_file.key} has {data.shape}; use a complete copy of the file"
            )
        channels[GAIN_CHANNEL] = _Channel(gain_key, 0, gain.dtype.newbyteorder("="))
    mask = get_dataset(
        file, reference_file.get_dataset_path(get_auxiliary_key(reference_file.key, "mask"))
    )
    if mask is not None and mask.shape == data.shape:
        channels[MASK_CHANNEL] = _Channel(
            get_auxiliary_key(reference_file.key, "mask"), 0, np.dtype(np.uint8)
        )
    return channels


def _read_field(run: Any, field: str, path: str, module_sources: list[str]) -> list[_FieldTable]:
    """Return the table of the source in `path`, or one for each module if it names only a key.

    Raises InputError if the run lacks the key, or it is not a number for each frame.
    """
    named_source, key = split_field(path, "")
    sources = [named_source] if named_source else list(filter(None, module_sources))
    tables = []
    for source in sources:
        if (data := _select_key(run, source, key)) is None:
            continue
        if data.dtype.kind not in "buif" or len(data.entry_shape) > 1:
            raise InputError(f"{source}/{key} is not a number for each frame; correct {field}")
        train_ids, values = data.train_id_coordinates(), data.ndarray() + np.uint8(0)
        order = np.argsort(train_ids, kind="stable")
        ids = _select_key(run, source, get_pulse_id_key(key))
        has_ids = ids is not None and ids.dtype.kind in "iu" and prod(ids.shape) == values.size
        pulse_ids = ids.ndarray().reshape(values.shape)[order] if has_ids else None
        tables.append(_FieldTable(train_ids[order], values[order], pulse_ids))
    if not tables:
        raise InputError(f"the run has no {sources[0]}/{key}; correct the field {field}")
    return tables


def _select_key(run: Any, source: str, key: str) -> Any:
    """Return EXtra-data's KeyData for `key` of `source`, or None if `run` lacks it."""
    try:
        return run[source, key]
    except KeyError:
        return None


def _find_train_rows(train_ids: np.ndarray, train_id: int) -> slice:
    """Return the rows of the sorted `train_ids` that equal `train_id`."""
    return slice(*(int(train_ids.searchsorted(train_id, side)) for side in ("left", "right")))


@dataclass(eq=False)
class _TrainStack(FrameStack):
    """The frames of one detector, assembled from the files of its modules."""

    handles: HandleCache
    modules: list[list[_ModuleFile]]
    starts: list[np.ndarray]  # for each module, the index of the first frame of each file
    matched: MatchedPulses
    channels: dict[str, _Channel]
    fields: dict[str, list[_FieldTable]]
    has_ids: bool
    incomplete_modules: list[int]  # those that may have lost a file, or part of one

    def read_frame(self, row: int) -> Frame:
        """Return frame `row`, stacked from its modules, with its ids and its train's fields.

        It has a defect if it lacks a module whose files are incomplete.
        """
        locations = [
            self._locate_frame(module, frame_index)
            for module, frame_index in enumerate(self.matched.rows[:, row])
        ]
        images = {name: self._read_image(name, locations) for name in self.channels}
        module_file, frame = next(filter(None, locations))
        train_id, cell_id = self.matched.train_ids[row], int(module_file.cell_ids[frame])
        fields: dict[str, int | float | str] = {
            "train_id": int(train_id),
            "pulse_id": int(self.matched.pulse_ids[row]),
            CELL_FIELD: cell_id if cell_id >= 0 else nan,
            MISSING_MODULES_FIELD: locations.count(None),
        }
        rows = _find_train_rows(self.matched.train_ids, train_id)
        columns = self.handles.get_or_replace(
            "fields", (self, train_id), lambda: self._match_fields(rows)
        )
        fields |= {name: column[row - rows.start] for name, column in columns.items()}
        defects = (
            f"module {module} is absent, and the run's files are incomplete"
            for module in self.incomplete_modules
            if locations[module] is None
        )
        defect = next(defects, "")
        return Frame(self.series, self.matched.format_event_id(row), images, fields, defect)

    def _match_fields(self, rows: slice) -> dict[str, list[Any]]:
        """Return each field's values for one train's `rows`, from the first table that has each."""
        train_id, pulse_ids = self.matched.train_ids[rows.start], self.matched.pulse_ids[rows]
        columns = {}
        for name, tables in self.fields.items():
            candidates = [table.get_values(train_id, pulse_ids, self.has_ids) for table in tables]
            columns[name] = [
                next((value for value in values if value is not None), nan)
                for values in zip(*candidates, strict=True)
            ]
        return columns

    def _locate_frame(self, module: int, frame_index: int) -> tuple[_ModuleFile, int] | None:
        """Return (file, index in the file) for frame `frame_index` of `module`; None for -1."""
        if frame_index < 0:
            return None
        number = int(self.starts[module].searchsorted(frame_index, "right")) - 1
        return self.modules[module][number], int(frame_index - self.starts[module][number])

    def _read_image(self, name: str, locations: list[tuple[_ModuleFile, int] | None]) -> Image:
        """Return the channel `name`, stacked from the modules at `locations` (None: absent).

        Raises CorruptError if the modules' frames differ in layout.
        """
        is_mask = name == MASK_CHANNEL
        channel = self.channels[name]
        stack = np.empty(self.shape, channel.dtype)
        for module, location in zip(np.split(stack, len(locations)), locations, strict=True):
            if location is None:
                module[:] = get_fill_value(self.dtype) if name == "data" else 0
                continue
            module_file, frame = location
            entry, cell = divmod(frame, len(module_file.train_ids) // len(module_file.rows))
            pixels = codec.decode(
                self._get_array(module_file, channel.key, channel.plane + cell).read_image(
                    int(module_file.rows[entry])
                )
            )
            if pixels.shape != module.shape or not (is_mask or pixels.dtype == channel.dtype):
                raise CorruptError(
                    f"the frames in {module_file.path} differ from the other modules'"
                )
            module[:] = convert_mask_bits(pixels) if is_mask else pixels
        return Image.from_array(stack)

    def _get_array(
        self, module_file: _ModuleFile, key: str, second_axis_index: int
    ) -> FrameDataset:
        """Return the cached reader of `key` in `module_file`, at `second_axis_index`."""
        arrays = self.handles.get_or_create((module_file, key), dict[int, FrameDataset])
        if second_axis_index not in arrays:
            arrays[second_axis_index] = open_frame_dataset(
                self.handles,
                module_file.path,
                module_file.get_dataset_path(key),
                _get_dims(second_axis_index),
            )
        return arrays[second_axis_index]
