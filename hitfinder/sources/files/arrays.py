"""Reads frames from one HDF5 dataset, leaving them compressed where that is possible."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hitfinder.detector.geometry import Dim
from hitfinder.detector.hdf5 import HDF5_ERRORS, check_filters, get_dataset, get_filters
from hitfinder.detector.setup import get_fill_value
from hitfinder.detector.slab import format_shape
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import MAX_PIXELS, Encoding, Image
from hitfinder.sources.files.allocation import is_filled_with, read_chunk_map
from hitfinder.sources.files.handle_cache import HandleCache
from hitfinder.sources.files.io_errors import ReadError, raise_if_io_error, raise_if_transient
from hitfinder.sources.files.links import get_file_id, resolve_external_link
from hitfinder.sources.files.origins import Origin
from hitfinder.sources.files.virtual import Hyperslab, VirtualMapping, read_mappings

__all__ = [
    "DatasetRole",
    "FrameDataset",
    "axes_to_dims",
    "describe_missing_dataset",
    "open_frame_dataset",
]

MAX_EVENTS = 10**8
_DIM_BY_AXIS_NAME: dict[str, Dim] = {"frame": "%", "plane": 0}
_PIXEL_DIMS = ("module", "ss", "fs")
_MAX_CACHED_BYTES = 2**28
_MAX_NESTING = 4  # of virtual datasets, which may refer to themselves
_BITSHUFFLE, _LZ4, _BITSHUFFLE_USES_LZ4 = 32008, 32004, 2
_COMPLETE, _PARTIAL, _ABSENT = range(3)  # the values of `FrameDataset.frame_states`


class DatasetRole(Enum):
    """What a dataset holds, which decides how its fill value is interpreted."""

    FRAMES = auto()  # a frame of nothing but the fill value may never have been written
    MASK = auto()  # the fill value is valid, even in a chunk that was never written
    OTHER = auto()  # the fill value is valid in a chunk that was written


def describe_missing_dataset(file: h5py.File, name: str) -> str:
    """Return a clause that says why `name` cannot be opened in `file`."""
    parent, _, leaf = name.rpartition("/")
    group = file.get(parent or "/")
    link = group.get(leaf, getlink=True) if leaf and isinstance(group, h5py.Group) else None
    if isinstance(link, h5py.ExternalLink):
        target = resolve_external_link(link.filename, Path(file.filename))
        return f"{target} is {'damaged' if target.exists() else 'missing'}"
    return f"{file.filename} has no dataset {name}"


def axes_to_dims(axes: Sequence[str] | None, rank: int) -> tuple[Dim, ...]:
    """Return the user's `axes` as dims; by default frames, then modules, then ss and fs.

    Raises InputError if their number differs from `rank`.
    """
    if not axes:
        return ("%", *["module"] * (rank - 3), "ss", "fs")[-rank:]
    if len(axes) != rank:
        raise InputError(f"the frames have {rank} axes, not {len(axes)}; name each in --axes")
    return tuple(_DIM_BY_AXIS_NAME.get(axis, axis) for axis in axes)


def open_frame_dataset(
    handles: HandleCache,
    path: Path,
    name: str,
    dims: tuple[Dim, ...] = (),
    role: DatasetRole = DatasetRole.OTHER,
    depth: int = 0,
) -> "FrameDataset":
    """Return a reader for the frames of the dataset `name` in the file `path`.

    `dims` gives each axis as % (frame), ss, fs, module or a fixed index; the default order is used
    if its length is not the dataset's rank. `depth` counts the enclosing virtual datasets. Raises
    InputError if the dataset is absent or holds no images.
    """
    file = handles.open_file(path)
    dataset = get_dataset(file, name)
    if dataset is None:
        raise InputError(describe_missing_dataset(file, name))
    if dataset.ndim < 2 or dataset.dtype.kind not in "buif" or dataset.dtype.itemsize > 8:
        raise InputError(f"{name} in {path} holds no images; name the frames with --dataset")
    if len(dims) != dataset.ndim:
        dims = axes_to_dims(None, dataset.ndim)
    if dataset.is_virtual:
        return VirtualFrameDataset(handles, path, name, dims, dataset, role, depth)
    return FrameDataset(handles, path, name, dims, dataset, role)


class FrameDataset:
    """The frames of a dataset. Several frame axes are counted in C order."""

    def __init__(
        self,
        handles: HandleCache,
        path: Path,
        name: str,
        dims: tuple[Dim, ...],
        dataset: h5py.Dataset,
        role: DatasetRole = DatasetRole.OTHER,
    ) -> None:
        check_filters(dataset)
        self.handles, self.path, self.name, self.dims, self.role = handles, path, name, dims, role
        self.dataset_shape: tuple[int, ...] = dataset.shape
        sizes = list(zip(dims, self.dataset_shape, strict=True))
        self.module_shape = tuple(size for dim, size in sizes if dim == "module")
        self.shape = prod(self.module_shape) * dict(sizes)["ss"], dict(sizes)["fs"]
        self.frame_axes = tuple(axis for axis, dim in enumerate(dims) if dim == "%")
        self.scan_shape = tuple(self.dataset_shape[axis] for axis in self.frame_axes)
        self.frame_count: int = prod(self.scan_shape)
        self.dtype: np.dtype = dataset.dtype.newbyteorder("=")
        if not 0 < prod(self.shape) <= MAX_PIXELS or self.frame_count > MAX_EVENTS:
            raise InputError(
                f"{name} in {path} is {format_shape(dataset.shape)}, and the limits are "
                f"{MAX_PIXELS} pixels and {MAX_EVENTS} frames; name the frames with --dataset"
            )
        self.storage_path = Path(dataset.file.filename)  # not `path` behind an external link
        self.is_linked: bool = dataset.is_virtual or self.storage_path != path
        self._dataset_id = h5py.h5g.get_objinfo(dataset.id).objno
        self._pixel_axes = [axis for axis, dim in enumerate(dims) if dim in _PIXEL_DIMS]
        ranks = [_PIXEL_DIMS.index(str(dims[axis])) for axis in self._pixel_axes]
        self._axis_permutation = sorted(range(len(ranks)), key=ranks.__getitem__)
        self._is_chunked = dataset.chunks is not None
        self._chunk_shape: tuple[int, ...] = dataset.chunks or self.dataset_shape
        # A compressed chunk that spans many frames would be decoded again for each of them.
        self._cached_frame_count = 1
        if dataset.chunks and self.frame_axes == (0,) and get_filters(dataset):
            max_count = _MAX_CACHED_BYTES // (prod(self.shape) * self.dtype.itemsize)
            self._cached_frame_count = max(min(dataset.chunks[0], max_count), 1)
        # Where storage is allocated before a frame is written, only its values can show that.
        allocation_time = dataset.id.get_create_plist().get_alloc_time()
        self._is_preallocated = allocation_time == h5py.h5d.ALLOC_TIME_EARLY
        shares_chunks = any(self._chunk_shape[axis] > 1 for axis in self.frame_axes)
        is_ambiguous = role is DatasetRole.FRAMES and (self._is_preallocated or shares_chunks)
        self.fill_value = dataset.fillvalue if is_ambiguous and not dataset.is_virtual else None
        frame_shape = tuple(size if dim in _PIXEL_DIMS else 1 for dim, size in sizes)
        is_direct = dataset.chunks == frame_shape and dataset.dtype.isnative
        is_direct &= (
            self._axis_permutation == sorted(self._axis_permutation) and self.fill_value is None
        )
        self._encoding = _get_chunk_encoding(dataset) if is_direct else None

    @cached_property
    def frame_states(self) -> np.ndarray:
        """An array with _COMPLETE, _PARTIAL or _ABSENT for each frame."""
        states = np.zeros(self.frame_count, np.uint8)
        if self._chunk_map is not None and self.role is not DatasetRole.MASK:
            for state, reduce in ((_PARTIAL, np.all), (_ABSENT, np.any)):
                states[~self._reduce_chunk_flags(self._chunk_map, reduce)] = state
        if self.fill_value is not None:
            states[self._find_unwritten_tail(states) :] = _ABSENT
        return states

    @property
    def missing_parts(self) -> list[str]:
        """A clause for each way in which the dataset lacks frames or parts of frames."""
        return self._describe_states(
            {_ABSENT: "never written", _PARTIAL: "only partly written"}, self.frame_states
        )

    @property
    def has_absent_pixels(self) -> bool:
        """Whether some frames have pixels that are set to `get_fill_value`."""
        return bool((self.frame_states == _PARTIAL).any())

    @property
    def is_absent(self) -> bool:
        """Whether the dataset declares frames but none was written."""
        return bool(self.frame_count and (self.frame_states == _ABSENT).all())

    def get_origins(self) -> Iterator[Origin]:
        """Yield where the frames are physically stored, for the detection of duplicates."""
        rows = range(self.frame_count)
        yield Origin(self._file_id, self._dataset_id, self.frame_axes, rows, rows)

    def trace_origins(
        self, outer_rows: np.ndarray, rows: np.ndarray, region: Hashable
    ) -> Iterator[Origin]:
        """Yield the origins of a virtual dataset whose `outer_rows` map `region` of `rows`."""
        yield Origin(self._file_id, self._dataset_id, self.frame_axes, outer_rows, rows, region)

    def get_defect(self, row: int, image: Image) -> str:
        """Return why frame `row`, read as `image`, may lack pixels; empty if it is complete."""
        if self.frame_states[row] == _PARTIAL and self._has_lost_pixels[row]:
            return "part of the frame is absent from the input"
        if self.fill_value is None:
            return ""
        is_fill = is_filled_with(np.frombuffer(image.data, image.dtype), self.fill_value)
        return "the frame is all zero and may never have been written" if is_fill else ""

    def read_image(self, row: int, name: str | None = None) -> Image:
        """Read frame `row`, from the dataset `name` if given, which has the same layout.

        Raises CorruptError if the frame is absent.
        """
        if name is not None and name != self.name:
            return self._read_small_sibling(name) or self._open_sibling(name).read_image(row)
        if row >= self.frame_count:
            raise CorruptError(f"{self.name} in {self.path} ends before frame {row}")
        return self._read_image(row)

    def check_readable(self) -> None:
        """Raise OSError if a file of this dataset has vanished since it was opened."""
        self.storage_path.stat()

    @cached_property
    def _file_id(self) -> Hashable:
        return get_file_id(self.storage_path)

    @cached_property
    def _chunk_map(self) -> np.ndarray | None:
        return read_chunk_map(self._get_dataset())

    @cached_property
    def _has_lost_pixels(self) -> np.ndarray:
        """For each frame, whether it lacks pixels other than those of an inactive module.

        A module is inactive (dead or switched off) if none of several frames has its pixels.
        """
        assert self._chunk_map is not None
        if np.count_nonzero(self.frame_states != _ABSENT) < 2:
            return self.frame_states == _PARTIAL
        is_inactive = ~self._chunk_map.any(self.frame_axes, keepdims=True)
        return ~self._reduce_chunk_flags(self._chunk_map | is_inactive, np.all)

    def _reduce_chunk_flags(self, flags: np.ndarray, reduce: Callable[..., Any]) -> np.ndarray:
        """Return, for each frame, `reduce` of the `flags` of its chunks."""
        indices = [
            [dim // step] if isinstance(dim, int) else np.arange(size) // step
            for dim, size, step in zip(
                self.dims, self.dataset_shape, self._chunk_shape, strict=True
            )
            if dim not in _PIXEL_DIMS
        ]
        return np.asarray(reduce(flags, tuple(self._pixel_axes)))[np.ix_(*indices)].reshape(-1)

    def _describe_states(self, texts: dict[int, str], states: np.ndarray) -> list[str]:
        """Return a clause, ending in `texts[state]`, for each state that occurs in `states`."""
        return [
            f"{len(rows)} frame(s) of {self.name} in {self.path}, from frame {rows[0]}: {text}"
            for state, text in texts.items()
            if len(rows := np.flatnonzero(states == state))
        ]

    def _find_unwritten_tail(self, states: np.ndarray) -> int:
        """Return the index of the first trailing frame of only the fill value, or `frame_count`."""
        assert self.fill_value is not None
        for row in np.flatnonzero(states != _ABSENT)[::-1].tolist():
            one_line = list(self._get_frame_selection(row))
            one_line[self.dims.index("ss")] = self.dataset_shape[self.dims.index("ss")] // 3
            try:
                is_fill = is_filled_with(self._get_dataset()[tuple(one_line)], self.fill_value)
                if not (is_fill and is_filled_with(self._read_pixels(row), self.fill_value)):
                    return row + 1
            except HDF5_ERRORS as error:
                raise_if_io_error(error, self.path)
                return row + 1  # a damaged chunk is reported when its frames are read
        # Storage that is allocated on demand proves that these zeros were written.
        return 0 if self._is_preallocated or self.fill_value != 0 else self.frame_count

    def _open_sibling(self, name: str) -> "FrameDataset":
        """Open the dataset `name` in the same file, with the same dims and role.

        Raises CorruptError unless it holds one complete frame.
        """
        sibling = open_frame_dataset(self.handles, self.path, name, self.dims, self.role)
        if not self.frame_axes and sibling.frame_count != 1:
            raise CorruptError(f"{name} in {self.path} holds {sibling.frame_count} frames, not one")
        if sibling.has_absent_pixels and self.role is DatasetRole.FRAMES:
            raise CorruptError(f"{name} in {self.path} was only partly written")
        return sibling

    def _read_small_sibling(self, name: str) -> Image | None:
        """Return the image in the contiguous dataset `name`, or None if its layout differs.

        This is a fast path for files with thousands of datasets of one image each.
        """
        if self._is_chunked or self.dims != ("ss", "fs"):
            return None
        dataset = h5py.h5d.open(self.handles.open_file(self.path).id, name.encode())
        has_same_layout = (dataset.shape, dataset.dtype) == (self.dataset_shape, self.dtype)
        if dataset.get_offset() is None or not has_same_layout:
            return None
        pixels = np.empty(self.shape, self.dtype)
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, pixels)
        return Image.from_array(pixels)

    def _read_image(self, row: int) -> Image:
        """Return frame `row`, still compressed if possible. Raises CorruptError if never written.

        Unwritten pixels of a partly written frame get the value of `get_fill_value`.
        """
        state = self.frame_states[row]
        if state == _ABSENT:
            raise CorruptError(f"frame {row} of {self.name} in {self.path} was never written")
        if self._encoding and (self.role is not DatasetRole.MASK or self._chunk_map is None):
            offset = tuple(0 if isinstance(i, slice) else i for i in self._get_frame_selection(row))
            filter_mask, data = self._get_dataset().id.read_direct_chunk(offset)
            # HDF5 skips an optional filter on a chunk that it would not shrink.
            encoding = Encoding.RAW if filter_mask else self._encoding
            return Image(self.shape, self.dtype, encoding, data)
        pixels = self._read_pixels(row)
        if self.fill_value and is_filled_with(pixels, self.fill_value):
            raise CorruptError(f"frame {row} of {self.name} in {self.path} was never written")
        if state == _PARTIAL:
            pixels[~self._find_written_pixels(row)] = get_fill_value(self.dtype)
        return self._to_slab_image(pixels)

    def _read_pixels(self, row: int) -> np.ndarray:
        """Return frame `row` in the dataset's axis order. Chunks of several frames are cached."""
        dataset, selection = self._get_dataset(), self._get_frame_selection(row)
        if self._cached_frame_count == 1:
            return dataset[selection]
        first = row - row % self._cached_frame_count
        block = (slice(first, first + self._cached_frame_count), *selection[1:])
        key = self.name, *(dim for dim in self.dims if isinstance(dim, int))
        pixels = self.handles.get_or_replace(key, (self.path, first), lambda: dataset[block])
        return pixels[row - first].copy()

    def _find_written_pixels(self, row: int) -> np.ndarray:
        """Return a boolean array that is True where frame `row` lies in an allocated chunk."""
        assert self._chunk_map is not None
        axes = zip(
            self._get_frame_selection(row), self.dataset_shape, self._chunk_shape, strict=True
        )
        indices = [np.atleast_1d(np.arange(size)[index]) // step for index, size, step in axes]
        return self._chunk_map[np.ix_(*indices)].reshape(
            [self.dataset_shape[a] for a in self._pixel_axes]
        )

    def _get_dataset(self) -> h5py.Dataset:
        return self.handles.get_or_create((self.path, self.name), self._reopen_dataset)

    def _reopen_dataset(self) -> h5py.Dataset:
        file = self.handles.open_file(self.path)
        dataset = get_dataset(file, self.name)
        if dataset is None:
            raise ReadError(
                f"{describe_missing_dataset(file, self.name)}; restore it and run the command again"
            )
        return dataset

    def _get_frame_selection(self, row: int) -> tuple[int | slice, ...]:
        """Return the HDF5 index that selects frame `row`."""
        position = iter(np.unravel_index(row, self.scan_shape) if self.frame_axes else ())
        return tuple(
            int(next(position)) if dim == "%" else dim if isinstance(dim, int) else slice(None)
            for dim in self.dims
        )

    def _to_slab_image(self, pixels: np.ndarray) -> Image:
        """Return `pixels`, in the dataset's axis order, as a 2D image of stacked modules."""
        ordered = pixels.transpose(self._axis_permutation).astype(self.dtype, copy=False)
        return Image.from_array(ordered.reshape(self.shape))


def _get_chunk_encoding(dataset: h5py.Dataset) -> Encoding | None:
    """Return the Encoding of the raw chunks of `dataset`, or None if HDF5 must decode them."""
    match get_filters(dataset):
        case []:
            return Encoding.RAW
        case [(filter_id, _, _, _)] if filter_id == _LZ4:
            return Encoding.LZ4
        case [(filter_id, _, options, _)] if filter_id == _BITSHUFFLE:
            is_lz4 = options[2:5:2] == (dataset.dtype.itemsize, _BITSHUFFLE_USES_LZ4)
            return Encoding.BSLZ4 if is_lz4 else None
    return None


def _get_frame_indices(hyperslab: Hyperslab, array: FrameDataset) -> np.ndarray:
    """Return the frames of `array` that `hyperslab` selects, in C order; -1 beyond its extent."""
    rows = np.zeros(1, np.int64)
    for axis in array.frame_axes:
        indices, size = np.asarray(hyperslab[axis], np.int64), array.dataset_shape[axis]
        is_inside = (rows[:, None] >= 0) & (indices < size)
        rows = np.where(is_inside, rows[:, None] * size + indices, -1).ravel()
    return rows


@dataclass(frozen=True, slots=True, eq=False)
class _MappedRegion:
    """The pixels that one source provides to some frames of a virtual dataset."""

    source: FrameDataset
    rows: np.ndarray  # the frames for which the source has them; all mapped ones if it is empty
    pixel_indices: Hyperslab


class VirtualFrameDataset(FrameDataset):
    """Reads whole frames from their sources, and never returns the fill value as data."""

    def __init__(
        self,
        handles: HandleCache,
        path: Path,
        name: str,
        dims: tuple[Dim, ...],
        dataset: h5py.Dataset,
        role: DatasetRole,
        depth: int,
    ) -> None:
        if depth > _MAX_NESTING:
            raise InputError(f"{name} in {path} refers to itself")
        super().__init__(handles, path, name, dims, dataset, role)
        self._depth = depth
        self._sources: dict[Hashable, FrameDataset] = {}
        self._source_extents: dict[tuple[Path, str], tuple[int, ...]] = {}
        self._source_errors: dict[str, None] = {}
        self._direct_sources: list[FrameDataset] = []  # those that provide whole frames unchanged
        self._direct_source_index = np.full(self.frame_count, -1, np.int32)
        self._direct_row = np.zeros(self.frame_count, np.int32)
        self._regions: list[_MappedRegion] = []
        self._empty_regions: list[_MappedRegion] = []  # whose source exists but has no frame
        self._origins: list[Origin] = []
        self._pixel_counts = np.zeros(self.frame_count, np.int64)  # provided by the sources
        self._lacks_source = np.zeros(self.frame_count, bool)
        for mapping in read_mappings(dataset):
            self._add_mapping(mapping)

    @cached_property
    def frame_states(self) -> np.ndarray:
        """The state of each frame. Unmapped pixels, such as module gaps, do not make it partial."""
        states = np.where(self._lacks_source, _PARTIAL, _COMPLETE).astype(np.uint8)
        for region in self._empty_regions:
            states[region.rows] = _PARTIAL
        states[self._pixel_counts == 0] = _ABSENT
        return states

    @property
    def missing_parts(self) -> list[str]:
        texts = {_ABSENT: "no source", _PARTIAL: "part of the source is absent"}
        return [*self._source_errors, *self._describe_states(texts, self.frame_states)]

    @property
    def has_absent_pixels(self) -> bool:
        has_gaps = (self._pixel_counts > 0) & (self._pixel_counts < prod(self.shape))
        return bool(has_gaps.any()) or any(
            source.has_absent_pixels for source in self._sources.values()
        )

    def get_origins(self) -> Iterator[Origin]:
        return iter(self._origins)

    def trace_origins(
        self, outer_rows: np.ndarray, rows: np.ndarray, region: Hashable
    ) -> Iterator[Origin]:
        for origin in self._origins:
            stored_rows = np.full(self.frame_count, -1)
            stored_rows[origin.rows] = origin.stored_rows
            if (is_mapped := stored_rows[rows] >= 0).any():
                yield Origin(
                    origin.file_id,
                    origin.dataset_id,
                    origin.frame_axes,
                    outer_rows[is_mapped],
                    stored_rows[rows[is_mapped]],
                    origin.region if region is None else (origin.region, region),
                )

    def get_defect(self, row: int, image: Image) -> str:
        if (index := self._direct_source_index[row]) >= 0:
            return self._direct_sources[index].get_defect(int(self._direct_row[row]), image)
        pixels = np.frombuffer(image.data, image.dtype)
        if any(is_filled_with(pixels, value) for value in self._source_fill_values):
            return "the frame holds only the fill value and may never have been written"
        return super().get_defect(row, image)

    def check_readable(self) -> None:
        for source in self._sources.values():
            source.check_readable()

    @cached_property
    def _has_lost_pixels(self) -> np.ndarray:
        """An empty source is an inactive module, unless other frames have the same pixels."""
        has_lost_pixels = self._lacks_source.copy()
        if self._empty_regions:
            is_active = np.zeros([self.dataset_shape[axis] for axis in self._pixel_axes], bool)
            for region in self._regions:
                is_active[_to_index(region.pixel_indices)] |= len(region.rows) > 0
            for region in self._empty_regions:
                has_lost_pixels[region.rows] |= is_active[_to_index(region.pixel_indices)].any()
        return has_lost_pixels

    @cached_property
    def _source_fill_values(self) -> set[float]:
        return {s.fill_value for s in self._sources.values() if s.fill_value is not None}

    def _add_mapping(self, mapping: VirtualMapping) -> None:
        """Record the pixels that `mapping` provides, or the frames that lack its source."""
        for target in mapping.targets:
            planes = zip(self.dims, target, strict=True)
            if not all(dim in indices for dim, indices in planes if isinstance(dim, int)):
                continue
            rows = _get_frame_indices(target, self)
            if not len(rows):  # an unlimited mapping that provides nothing yet
                self._open_source(mapping, 0)
                continue
            source = self._open_source(mapping, len(rows))
            if source is None:
                self._lacks_source[rows[rows >= 0]] = True
            elif (rows < 0).all():
                self._source_errors[f"{mapping.file} follows a gap, where {self.path} ends"] = None
            else:
                self._add_region(mapping, target, rows, source)

    def _open_source(self, mapping: VirtualMapping, frame_count: int) -> FrameDataset | None:
        """Open the source, preferring dims by which `mapping` selects `frame_count` frames."""
        if not mapping.file.exists():
            self._source_errors[f"{mapping.file} is missing"] = None
            return None
        try:
            extent = self._get_source_extent(mapping.file, mapping.dataset)
            dims = self._choose_dims(mapping, extent, frame_count)
            if (key := (mapping.file, mapping.dataset, dims)) not in self._sources:
                self._sources[key] = open_frame_dataset(
                    self.handles, mapping.file, mapping.dataset, dims, self.role, self._depth + 1
                )
                if isinstance(nested := self._sources[key], VirtualFrameDataset):
                    self._source_errors |= nested._source_errors
        except HDF5_ERRORS as error:
            raise_if_transient(error, mapping.file)
            self._source_errors[str(error)] = None
            return None
        return self._sources[key]

    def _get_source_extent(self, path: Path, name: str) -> tuple[int, ...]:
        """Return the shape of the dataset `name` in `path`, or () if it is absent."""
        if (path, name) not in self._source_extents:
            dataset = get_dataset(self.handles.open_file(path), name)
            self._source_extents[path, name] = () if dataset is None else dataset.shape
        return self._source_extents[path, name]

    def _choose_dims(
        self, mapping: VirtualMapping, extent: tuple[int, ...], frame_count: int
    ) -> tuple[Dim, ...]:
        """Return dims for a source of shape `extent`.

        Dims by which `mapping` selects `frame_count` frames are preferred.
        """
        sizes = extent if mapping.selection is None else list(map(len, mapping.selection))
        candidates = [
            self.dims,
            axes_to_dims(None, len(sizes)),
            ("%",) * (len(sizes) - 2) + ("ss", "fs"),
        ]
        candidates = [dims for dims in candidates if len(dims) == len(sizes) == len(extent)]
        for dims in candidates:
            if prod(s for dim, s in zip(dims, sizes, strict=True) if dim == "%") == frame_count:
                return dims
        return candidates[0] if candidates else ()

    def _add_region(
        self, mapping: VirtualMapping, target: Hyperslab, rows: np.ndarray, source: FrameDataset
    ) -> None:
        """Record what `source` provides to the frames `rows`, which are those of `target`."""
        selection = mapping.selection or tuple(map(range, source.dataset_shape))
        if len(selection) != len(source.dataset_shape):
            self._lacks_source[rows[rows >= 0]] = True
            return
        source_rows = _get_frame_indices(selection, source)
        other_axes = [axis for axis, dim in enumerate(source.dims) if dim != "%"]
        source_size = prod(len(selection[axis]) for axis in other_axes)
        target_size = prod(len(i) for dim, i in zip(self.dims, target, strict=True) if dim != "%")
        # A source that is shorter than its mapping ends early.
        shortfall = -(-len(rows) * target_size // source_size) - len(source_rows)
        source_rows = np.append(source_rows, np.full(max(shortfall, 0), -1))
        states = np.append(source.frame_states, _ABSENT)[source_rows]
        if any(selection[axis][-1] >= source.dataset_shape[axis] for axis in other_axes):
            states[:] = _ABSENT

        # Frame rows[i] takes its pixels from source_rows[starts[i]:stops[i]].
        is_leading = all(a.frame_axes == tuple(range(len(a.frame_axes))) for a in (self, source))
        is_aligned = mapping.is_regular and (is_leading or source.dims == self.dims)
        positions = np.arange(len(rows))
        if is_aligned and (is_leading or source_size == target_size):
            starts = positions * target_size // source_size
            stops = -(-(positions + 1) * target_size // source_size)
        else:
            starts, stops = np.zeros_like(positions), np.full_like(positions, len(source_rows))
        incomplete_counts = np.append(0, np.cumsum(states != _COMPLETE))
        is_complete = incomplete_counts[starts] == incomplete_counts[stops]
        pixel_indices = tuple(target[axis] for axis in self._pixel_axes)
        has_errors = isinstance(source, VirtualFrameDataset) and source._source_errors
        if (source.is_absent or not source.frame_count) and not has_errors:
            self._empty_regions.append(_MappedRegion(source, rows[rows >= 0], pixel_indices))
        else:
            self._lacks_source[rows[~is_complete & (rows >= 0)]] = True

        pixel_count = prod(map(len, pixel_indices))
        is_whole = source_size == prod(source.dataset_shape[axis] for axis in other_axes)
        is_direct = is_aligned and is_whole and source_size == target_size
        is_direct &= (source.shape, source.dtype) == (self.shape, self.dtype)
        is_direct &= pixel_count == prod(self.shape) and self._axis_permutation == sorted(
            self._axis_permutation
        )
        is_direct &= source.dims == self.dims or target_size == pixel_count
        is_present = (rows >= 0) & (states[starts] != _ABSENT if is_direct else is_complete)
        present_rows = rows[is_present]
        self._pixel_counts[present_rows] += pixel_count
        self._regions.append(_MappedRegion(source, present_rows, pixel_indices))
        self._direct_source_index[present_rows] = len(self._direct_sources) if is_direct else -1
        if is_direct:
            self._direct_row[present_rows] = source_rows[starts[is_present]]
            self._direct_sources.append(source)

        region = None if is_whole else tuple(hash(tuple(selection[axis])) for axis in other_axes)
        lengths = stops - starts
        offsets = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        outer_rows = np.repeat(rows, lengths)
        inner_rows = source_rows[np.repeat(starts, lengths) + offsets]
        is_stored = (outer_rows >= 0) & (inner_rows >= 0)
        self._origins += source.trace_origins(outer_rows[is_stored], inner_rows[is_stored], region)

    def _read_image(self, row: int) -> Image:
        """Return frame `row`, directly from its source if one provides all of it.

        Pixels without a source get the value of `get_fill_value`. Raises CorruptError if all lack
        one.
        """
        if (index := self._direct_source_index[row]) >= 0:
            return self._direct_sources[index].read_image(int(self._direct_row[row]))
        if not self._pixel_counts[row]:
            raise CorruptError(f"the source of frame {row} of {self.path} is missing")
        regions = [self._regions[index] for index in self._find_regions(row)]
        if self._empty_regions:  # HDF5 cannot read a mapping of a whole source of length 0
            pixels = self._read_regions(row, regions)
        else:
            pixels = self._get_dataset()[self._get_frame_selection(row)]
        for region in regions:
            region.source.check_readable()  # or else HDF5 has returned the fill value
        if self._lacks_source[row] or self._pixel_counts[row] != prod(self.shape):
            is_provided = np.zeros(pixels.shape, bool)
            for region in regions:
                is_provided[_to_index(region.pixel_indices)] = True
            pixels[~is_provided] = get_fill_value(self.dtype)
        return self._to_slab_image(pixels)

    def _read_regions(self, row: int, regions: Sequence[_MappedRegion]) -> np.ndarray:
        """Return frame `row`, read only within the bounding boxes of `regions`; zero elsewhere."""
        pixels = np.zeros([self.dataset_shape[axis] for axis in self._pixel_axes], self.dtype)
        selection = list(self._get_frame_selection(row))
        for region in regions:
            box = tuple(slice(indices[0], indices[-1] + 1) for indices in region.pixel_indices)
            for axis, bounds in zip(self._pixel_axes, box, strict=True):
                selection[axis] = bounds
            pixels[box] = self._get_dataset()[tuple(selection)]
        return pixels

    def _find_regions(self, row: int) -> np.ndarray:
        """Return the indices in `_regions` of the regions that provide pixels to frame `row`."""
        rows, region_indices = self._region_table
        return region_indices[rows.searchsorted(row) : rows.searchsorted(row, "right")]

    @cached_property
    def _region_table(self) -> tuple[np.ndarray, np.ndarray]:
        """Each (frame, index into `_regions`) pair, as two arrays sorted by frame."""
        rows = np.concatenate([region.rows for region in self._regions])
        lengths = [len(region.rows) for region in self._regions]
        order = np.argsort(rows)
        return rows[order], np.repeat(np.arange(len(lengths)), lengths)[order]


def _to_index(hyperslab: Hyperslab) -> tuple[slice, ...] | tuple[np.ndarray, ...]:
    """Return a NumPy index that selects `hyperslab`."""
    ranges = [indices for indices in hyperslab if isinstance(indices, range)]
    if len(ranges) == len(hyperslab):
        return tuple(slice(indices.start, indices.stop, indices.step) for indices in ranges)
    return np.ix_(*hyperslab)
