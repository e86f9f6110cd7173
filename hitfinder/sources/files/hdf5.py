"""Turns a format's Layout into stacks of frames."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hitfinder import codec
from hitfinder.detector.geometry import Dim, MaskRule
from hitfinder.detector.hdf5 import get_dataset
from hitfinder.detector.mask_polarity import AmbiguousMaskError, infer_bad_pixels
from hitfinder.detector.masks import reshape_to_slab
from hitfinder.detector.setup import (
    EUXFEL_BAD_BITS,
    EV_ANGSTROM,
    MASK_CHANNEL,
    Metadata,
    get_fill_value,
    to_positive_float,
)
from hitfinder.detector.slab import Slab
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame, Image
from hitfinder.sources.files import columns
from hitfinder.sources.files.arrays import (
    DatasetRole,
    FrameDataset,
    axes_to_dims,
    describe_missing_dataset,
    open_frame_dataset,
)
from hitfinder.sources.files.axis_inference import infer_dims
from hitfinder.sources.files.header import (
    CXI_BAD_BITS,
    find_standard_columns,
    read_embedded_mask,
    read_header,
)
from hitfinder.sources.files.layout import Block, Column, Layout
from hitfinder.sources.files.links import get_file_id
from hitfinder.sources.files.origins import Origin
from hitfinder.sources.files.stack import FrameStack, InputContents, ReadOptions
from hitfinder.sources.limits import MAX_CHANNELS

__all__ = ["read_layout"]


def read_layout(path: Path, layout: Layout, options: ReadOptions) -> InputContents:
    """Return the frame stacks and absent parts that `layout` gives for the HDF5 file `path`."""
    source = _Hdf5Source(path, layout, options)
    missing = list(layout.missing_parts)
    stacks: list[FrameStack] = list(source.iter_stacks(missing))
    return InputContents(layout.format, stacks, list(dict.fromkeys(missing)))


def _substitute_tag(path: str, tag: str) -> str:
    """Return `path` with % replaced by `tag`, unless `tag` is empty."""
    return path.replace("%", tag) if tag else path


def _read_first_frame(array: FrameDataset) -> np.ndarray | None:
    try:
        return codec.decode(array.read_image(0))
    except CorruptError:
        return None


class _Hdf5Source:
    """One file, as its layout and the user's geometry describe it."""

    def __init__(self, path: Path, layout: Layout, options: ReadOptions) -> None:
        self.path, self.layout, self.options = path, layout, options
        self.handles, self.geometry = options.handles, options.geometry
        requested_channel = options.settings.channel
        self.channel_locations = dict(
            sorted(layout.channels.items(), key=lambda item: item[0] != requested_channel)
        )
        self.primary_channel, self.primary_location = next(iter(self.channel_locations.items()))
        if requested_channel not in (None, self.primary_channel):
            choices = " or ".join(self.channel_locations)
            raise InputError(f"{path} has no channel {requested_channel}; use {choices}")
        self.template_arrays: dict[str, list[FrameDataset]] = {}  # of the first present block
        self.template_tag = ""
        self.frame_masks: dict[MaskRule, FrameDataset] = {}  # those with a mask for each frame
        self.has_absent_pixels = False
        self.columns: dict[str, Column] = {}

    def iter_stacks(self, missing: list[str]) -> Iterator["_BlockStack"]:
        """Yield a stack for each block that has frames, and append absent data to `missing`."""
        file, position = self.handles.open_file(self.path), 0
        for block in self.layout.blocks:
            arrays = self.template_arrays
            # A file with a group for each shot has thousands, all laid out like the first.
            if not self.shares_template:
                paths = [
                    _substitute_tag(path, block.tag)
                    for location in self.channel_locations.values()
                    for path in location.paths
                ]
                if absent := [name for name in paths if get_dataset(file, name) is None]:
                    missing += [describe_missing_dataset(file, name) for name in absent]
                    continue
                arrays = self._open_block(block)
                missing += [
                    text
                    for group in arrays.values()
                    for array in group
                    for text in array.missing_parts
                ]
            primary_arrays = arrays[self.primary_channel]
            position = position if block.first_index is None else block.first_index
            shape = self.get_frame_shape(primary_arrays)
            stack_arguments = (
                self.path,
                self.path.stem.removesuffix("_master"),
                shape,
                primary_arrays[0].dtype,
            )
            frame_count = max(array.frame_count for array in primary_arrays)
            if len({array.frame_count for array in primary_arrays}) > 1:
                missing.append(f"the panels' datasets in {self.path} differ in length")
            if not all(array.is_absent for array in primary_arrays):
                yield _BlockStack(
                    *stack_arguments,
                    frame_count,
                    self.get_metadata,
                    block.tag,
                    position,
                    self,
                    arrays,
                )
            position += frame_count

    @property
    def shares_template(self) -> bool:
        """Whether later blocks are read through the arrays of the first, without being opened."""
        if not self.template_arrays or len(self.layout.blocks) == 1:
            return False
        array = self.template_arrays[self.primary_channel][0]
        return not (array.frame_axes or array.is_linked or array.missing_parts)

    @cached_property
    def file_id(self) -> Hashable:
        return get_file_id(self.path)

    def get_frame_shape(self, arrays: Sequence[FrameDataset]) -> tuple[int, int]:
        """Return the 2D shape of a frame that is stacked from `arrays`."""
        rows, columns = arrays[0].shape
        if module_map := self.layout.module_map:
            return module_map[0] * len(module_map[1]), columns
        return len(arrays) * rows, columns

    def _get_dims(self, name: str) -> tuple[Dim, ...]:
        """Return the dims of the dataset `name`: from --axes, the geometry, or the file."""
        if axes := self.options.settings.axes:
            return axes_to_dims(axes, len(axes))
        file = self.handles.open_file(self.path)
        dims = self.geometry.panels[0].dims if self.geometry else ()
        if len(dims) == file[name].ndim:
            return tuple("module" if isinstance(dim, int) else dim for dim in dims)
        return infer_dims(file, name, self.options) if self.layout.infer_axes else ()

    def _add_planes(self, name: str, dims: tuple[Dim, ...]) -> None:
        """Make a channel of each further plane of the dataset `name`, so that it is stored.

        Raises InputError beyond MAX_CHANNELS.
        """
        shape = self.handles.open_file(self.path)[name].shape
        if 0 not in dims or len(dims) != len(shape):
            return
        if (plane_count := shape[dims.index(0)]) > MAX_CHANNELS:
            raise InputError(f"{name} in {self.path} has over {MAX_CHANNELS} planes; check --axes")
        for plane in range(1, plane_count):
            plane_dims = tuple(plane if dim == 0 else dim for dim in dims)
            self.channel_locations[f"plane_{plane}"] = replace(
                self.primary_location, dims=plane_dims
            )

    def _open_block(self, block: Block) -> dict[str, list[FrameDataset]]:
        """Return the datasets of `block` by channel.

        The first block opened becomes the template. Raises InputError if --axes does not fit, or
        the panels' datasets differ.
        """
        primary_name = _substitute_tag(self.primary_location.paths[0], block.tag)
        dims = self.primary_location.dims or self._get_dims(primary_name)
        if not self.template_arrays and not self.primary_location.dims:
            self._add_planes(primary_name, dims)
        arrays = {
            name: [
                open_frame_dataset(
                    self.handles,
                    self.path,
                    _substitute_tag(path, block.tag),
                    location.dims or dims,
                    DatasetRole.FRAMES if name == self.primary_channel else DatasetRole.OTHER,
                )
                for path in location.paths
            ]
            for name, location in self.channel_locations.items()
        }
        first, *others = arrays[self.primary_channel]
        if (axes := self.options.settings.axes) and len(axes) != len(first.dims):
            raise InputError(f"{first.name} in {self.path} has {len(first.dims)} axes; name each")
        if any((other.shape, other.dtype) != (first.shape, first.dtype) for other in others):
            raise InputError(f"the panels' datasets in {self.path} differ in shape or type")
        self.has_absent_pixels |= any(array.has_absent_pixels for array in (first, *others))
        if not self.template_arrays:
            self.template_arrays, self.template_tag = arrays, block.tag
            self._find_columns(first.scan_shape if len(first.scan_shape) > 1 else ())
            self._find_frame_masks(first)
        return arrays

    def _find_columns(self, scan_shape: tuple[int, ...]) -> None:
        """Fill `self.columns` with the file's standard, format, geometry and user fields.

        Raises InputError if a user's field has no value for each frame.
        """
        file = self.handles.open_file(self.path)
        candidates = [*find_standard_columns(file).items(), *self.layout.columns.items()]
        candidates += columns.get_geometry_columns(self.geometry).items() if self.geometry else []
        for name, column in candidates:
            if columns.is_column(
                get_dataset(file, _substitute_tag(column.path, self.template_tag)), scan_shape
            ):
                self.columns[name] = replace(column, scan_shape=scan_shape)
        for name, path in self.options.settings.fields.items():
            if not columns.is_column(
                get_dataset(file, _substitute_tag(path, self.template_tag)), scan_shape
            ):
                raise InputError(
                    f"{self.path} has no value for each frame at {path}; correct the field {name}"
                )
            self.columns[name] = Column(path, scan_shape=scan_shape)

    @cached_property
    def mask_rules(self) -> list[MaskRule]:
        """The geometry's masks that lie in this file."""
        file = self.handles.open_file(self.path)
        rules = self.geometry.mask_rules if self.geometry else []
        return [
            rule
            for rule in rules
            if rule.dataset and not rule.file
            if get_dataset(file, _substitute_tag(rule.dataset, self.template_tag)) is not None
        ]

    def _find_frame_masks(self, frames: FrameDataset) -> None:
        """Fill `self.frame_masks` with the mask datasets that have a mask for each of `frames`."""
        sibling_path = self.primary_location.paths[0].rpartition("/")[0] + "/mask"
        # European XFEL's module stacks lie at CXI paths too, but with mask bits of their own.
        is_cxi = (
            _substitute_tag(sibling_path, self.template_tag).startswith("/entry_")
            and not frames.module_shape
        )
        default_rule = MaskRule(sibling_path, None, 0, CXI_BAD_BITS if is_cxi else EUXFEL_BAD_BITS)
        for rule in self.mask_rules or (
            [default_rule] if sibling_path != self.primary_location.paths[0] else []
        ):
            name = _substitute_tag(rule.dataset or "", self.template_tag)
            dataset = get_dataset(self.handles.open_file(self.path), name)
            is_per_frame = "%" in frames.dims or "%" in (rule.dataset or "")
            if dataset is not None and dataset.shape == frames.dataset_shape and is_per_frame:
                masks = open_frame_dataset(
                    self.handles, self.path, name, frames.dims, DatasetRole.MASK
                )
                has_unknown_polarity = (
                    rule is default_rule and not is_cxi and not frames.module_shape
                )
                if has_unknown_polarity and self._is_one_good(masks):
                    rule = MaskRule(sibling_path, None, 1, 0)
                self.frame_masks[rule] = masks

    def _is_one_good(self, masks: FrameDataset) -> bool:
        """Return True if the per-frame `masks` hold 0 and 1, and 1 marks the good pixels."""
        values = _read_first_frame(masks)
        if values is None or not values.any() or not np.isin(values, (0, 1)).all():
            return False
        return np.array_equal(self._infer_bad_pixels(values, masks.name), values == 0)

    def _infer_bad_pixels(self, values: np.ndarray, name: str) -> np.ndarray:
        """Return the bad pixels of the mask `name`, whose polarity no format defines."""
        settings = self.options.detector
        # With --mask, --mask-good describes that file, and this one only as a last resort.
        if settings.mask_good is None or settings.mask:
            pixels = _read_first_frame(self.template_arrays[self.primary_channel][0])
            try:
                return infer_bad_pixels(values, f"{name} in {self.path}", pixels=pixels)[0]
            except AmbiguousMaskError:
                if settings.mask_good is None:
                    raise
        return values != settings.mask_good

    @cached_property
    def module_shape(self) -> tuple[int, ...]:
        """The sizes of a frame's module axes. Panels in separate datasets count as the first."""
        primary_arrays = self.template_arrays[self.primary_channel]
        return ((len(primary_arrays),) if len(primary_arrays) > 1 else ()) + primary_arrays[
            0
        ].module_shape

    @cached_property
    def slab(self) -> Slab | None:
        """The geometry's panel layout, or None if the geometry names no mask in this file."""
        shape = self.get_frame_shape(self.template_arrays[self.primary_channel])
        return (
            Slab(self.geometry, shape, self.module_shape)
            if self.geometry and self.mask_rules
            else None
        )

    def read_frame_mask(self, row: int, tag: str) -> Image:
        """Return the combined per-frame masks of frame `row` in the block `tag`; 1 = bad."""
        values = {
            rule: codec.decode(array.read_image(row, _substitute_tag(rule.dataset or "", tag)))
            for rule, array in self.frame_masks.items()
        }
        if self.slab:
            return Image.from_array(self.slab.apply_mask_rules(values.get).view(np.uint8))
        [(rule, bits)] = values.items()
        return Image.from_array(rule.find_bad_pixels(bits).view(np.uint8))

    def read_column(self, column: Column, tag: str) -> np.ndarray:
        """Return the values of `column` for the block `tag`; empty if the file lacks them."""
        return columns.read_column(self.handles.open_file(self.path), column, tag)

    def get_metadata(self) -> Metadata:
        """Return the metadata. It is cached for one file only, since it may hold a mask."""
        return self.handles.get_or_replace("metadata", self, self._read_metadata)

    def _read_metadata(self) -> Metadata:
        """Return the metadata from the header, the layout, the columns' medians and the mask."""
        file = self.handles.open_file(self.path)
        values = read_header(file) | {
            key: value for key, value in self.layout.metadata_values.items() if value is not None
        }
        medians = {
            name: columns.compute_finite_median(self.read_column(column, self.template_tag))
            for name, column in self.columns.items()
        }
        if energy := to_positive_float(medians.get("photon_energy_ev")):
            values["wavelength_a"] = EV_ANGSTROM / energy
        values["distance_m"] = to_positive_float(medians.get("distance_m")) or values["distance_m"]
        if "shift_x_m" in medians or "shift_y_m" in medians:
            values["shift_m"] = medians.get("shift_x_m") or 0.0, medians.get("shift_y_m") or 0.0
        has_masks = (
            bool(self.frame_masks)
            or self.has_absent_pixels
            or MASK_CHANNEL in self.channel_locations
        )
        metadata = Metadata(**values, modules=self.module_shape, frame_masks=has_masks)
        mask = self._read_fixed_mask() if metadata.mask is None else metadata.mask
        return replace(metadata, mask=mask, notes=(*metadata.notes, *self._iter_notes()))

    def _read_fixed_mask(self) -> np.ndarray | None:
        """Return the file's mask for all frames (True = bad), or None if it has none."""
        file, slab = self.handles.open_file(self.path), self.slab
        if slab is None:
            name = _substitute_tag(self.primary_location.paths[0], self.template_tag)
            return read_embedded_mask(file, name, self.primary_channel, self._infer_bad_pixels)

        def read_rule_values(rule: MaskRule) -> np.ndarray | None:
            if rule in self.frame_masks or rule not in self.mask_rules:
                return None
            return reshape_to_slab(
                file[_substitute_tag(rule.dataset or "", self.template_tag)][()],
                slab.shape,
                self.path,
            )

        return slab.apply_mask_rules(read_rule_values)

    def _iter_notes(self) -> Iterator[str]:
        """Yield a note for each dataset that the geometry names and the file lacks."""
        if self.geometry:
            rules = [rule for rule in self.geometry.mask_rules if rule.dataset and not rule.file]
            absent = [rule.dataset for rule in rules if rule not in self.mask_rules]
            geometry_columns = columns.get_geometry_columns(self.geometry).items()
            paths = {name: column.path for name, column in self.columns.items()}
            absent += [
                column.path for name, column in geometry_columns if paths.get(name) != column.path
            ]
            yield from (f"{self.path} lacks {path}, which the geometry names." for path in absent)


@dataclass(eq=False)
class _BlockStack(FrameStack):
    """The frames of one block of an HDF5 file."""

    source: _Hdf5Source
    arrays: dict[str, list[FrameDataset]]

    @property
    def dataset_description(self) -> str:
        array = self.arrays[self.source.primary_channel][0]
        axes = ", ".join("frame" if dim == "%" else str(dim) for dim in array.dims)
        return f"{self.source.primary_location.paths[0]} [{axes}]"

    @property
    def is_linked(self) -> bool:
        return any(array.is_linked for array in self.arrays[self.source.primary_channel])

    def get_origins(self) -> Iterator[Origin]:
        """Yield the origins of the primary channel; for an unopened block, only its tag."""
        source = self.source
        if self.arrays is source.template_arrays and self.tag != source.template_tag:
            yield Origin(source.file_id, self.tag, (), range(1), range(1))
            return
        for array in self.arrays[source.primary_channel]:
            yield from array.get_origins()

    def get_frame_ids(self, row: int) -> tuple[str, str]:
        """Return (series, event) of frame `row`, without reading its pixels."""
        layout = self.source.layout
        is_named_by_tag = self.tag and "%" not in self.arrays[self.source.primary_channel][0].dims
        event = self.tag if is_named_by_tag else str(self.first_index + row)
        return (
            str(self._get_value(layout.series_column, row))
            if layout.series_column
            else self.series,
            str(self._get_value(layout.event_column, row)) if layout.event_column else event,
        )

    def read_frame(self, row: int) -> Frame:
        """Return frame `row` with its masks and fields. Raises CorruptError if it is invalid."""
        source, layout = self.source, self.source.layout
        if layout.validity_column and self._get_value(layout.validity_column, row) == 0:
            raise CorruptError(f"the detector marked frame {row} of {self.path} as incomplete")
        channels = {
            name: self._read_channel(arrays, source.channel_locations[name].paths, row)
            for name, arrays in self.arrays.items()
        }
        if source.frame_masks:
            channels[MASK_CHANNEL] = source.read_frame_mask(row, self.tag)
        return Frame(
            *self.get_frame_ids(row),
            channels,
            {name: self._get_value(column, row) for name, column in source.columns.items()},
            defect=self._get_defect(row, channels[source.primary_channel]),
        )

    def _get_value(self, column: Column, row: int) -> columns.FieldValue:
        """Return the value of `column` for frame `row`."""
        values = self.source.handles.get_or_create(self, self._read_columns)[column]
        return columns.get_row_value(
            values, row + (0 if "%" in column.path else self._column_offset)
        )

    def _get_defect(self, row: int, image: Image) -> str:
        defects = (
            array.get_defect(row, image) for array in self.arrays[self.source.primary_channel]
        )
        return next(filter(None, defects), "")

    @property
    def _column_offset(self) -> int:
        """The row of this block's first frame in a column that spans all blocks."""
        return self.first_index if self.tag else 0

    def _read_columns(self) -> dict[Column, np.ndarray]:
        """Return this block's values of each field, id and validity column."""
        source, layout = self.source, self.source.layout
        used_columns = filter(
            None,
            (
                *source.columns.values(),
                layout.event_column,
                layout.series_column,
                layout.validity_column,
            ),
        )
        return {column: source.read_column(column, self.tag) for column in used_columns}

    def _read_channel(
        self, arrays: Sequence[FrameDataset], paths: Sequence[str], row: int
    ) -> Image:
        """Return frame `row` of the datasets `paths`, read by `arrays` and stacked along rows."""
        images = [
            array.read_image(row, _substitute_tag(path, self.tag))
            for array, path in zip(arrays, paths, strict=True)
        ]
        if module_map := self.source.layout.module_map:
            return _expand_modules(images[0], *module_map)
        if len(images) == 1:
            return images[0]
        return Image.from_array(np.concatenate([codec.decode(image) for image in images]))


def _expand_modules(image: Image, module_row_count: int, module_indices: tuple[int, ...]) -> Image:
    """Return `image` with absent modules inserted as fill values, so that the geometry applies.

    `module_indices` has each module's index in `image`, or -1. A module has `module_row_count`
    rows. Raises CorruptError if `image` has too few modules.
    """
    stored = codec.decode(image).reshape(-1, module_row_count, image.shape[1])
    if max(module_indices) >= len(stored):
        raise CorruptError("the module map names more modules than a frame has")
    modules = np.full(
        (len(module_indices), *stored.shape[1:]), get_fill_value(image.dtype), image.dtype
    )
    for module, stored_index in zip(modules, module_indices, strict=True):
        if stored_index >= 0:
            module[:] = stored[stored_index]
    return Image.from_array(modules.reshape(-1, image.shape[1]))
