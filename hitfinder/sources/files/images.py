"""Image files: CBF, SMV, MarCCD, EDF, TIFF. Numbered files form one series."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from math import nan
from pathlib import Path
from typing import Any

import numpy as np

from hitfinder.detector.extras import MissingExtraError, import_extra
from hitfinder.detector.image_file import IMAGE_SUFFIX_PATTERN, ImageFile, read_image
from hitfinder.detector.setup import EV_ANGSTROM, Metadata, to_positive_float
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame, Image
from hitfinder.sources.files import tiff
from hitfinder.sources.files.io_errors import raise_if_io_error, raise_if_transient
from hitfinder.sources.files.stack import FrameStack, InputContents, ReadOptions

__all__ = ["get_group_key", "open_group"]

_COUNTER_PATTERN = re.compile(r"(\d{1,18})(\D*)$")
_NUMBER_PATTERN = r"([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)"
_PILATUS_HEADER_KEYS = ("_array_data.header_contents", "imageDescription")  # in CBF and in TIFF
_PILATUS_PATTERNS = {
    "pixel_m": rf"Pixel_size\s+{_NUMBER_PATTERN}",
    "distance_m": rf"Detector_distance\s+{_NUMBER_PATTERN}",
    "wavelength_a": rf"Wavelength\s+{_NUMBER_PATTERN}",
    "saturation": rf"Count_cutoff\s+{_NUMBER_PATTERN}",
    "beam_x": rf"Beam_xy\s*\(\s*{_NUMBER_PATTERN}",
    "beam_y": rf"Beam_xy\s*\([^,]*,\s*{_NUMBER_PATTERN}",
}
# Header keys of SMV, MarCCD and EDF, with their scale. Beamlines disagree on the axes of SMV's
# beam centre, so that is learned from the frames.
_HEADER_KEY_SCALES: dict[str, dict[str, float]] = {
    "pixel_m": {"PIXEL_SIZE": 1e-3, "pixelsize_x": 1e-9, "PSize_1": 1},
    "distance_m": {"DISTANCE": 1e-3, "xtal_to_detector": 1e-6, "SampleDistance": 1},
    "wavelength_a": {"WAVELENGTH": 1, "source_wavelength": 1e-5, "WaveLength": 1e10},
    "saturation": {"CCD_IMAGE_SATURATION": 1, "saturated_value": 1},
    "beam_x": {"beam_x": 1e-3, "Center_1": 1},
    "beam_y": {"beam_y": 1e-3, "Center_2": 1},
}


def get_group_key(path: Path) -> Hashable | None:
    """Return a key shared by images named like `path` but for the last number; None if no image."""
    if not IMAGE_SUFFIX_PATTERN.search(path.name):
        return None
    return path.absolute().parent, _COUNTER_PATTERN.sub(r"#\2", path.name.removesuffix(".bz2"))


@dataclass(frozen=True, slots=True)
class _FrameLocation:
    """One frame of a series."""

    path: Path
    index: int = 0  # within the file
    tiff_image: tiff.TiffImage | None = None

    def read_image(self) -> ImageFile:
        self.path.stat()  # a vanished file is an I/O error, and not a damaged frame
        if tiff.is_tiff(self.path):
            image = self.tiff_image or tiff.list_images(self.path)[0][0]
            return tiff.read_tiff_image(self.path, image)
        return read_image(self.path, self.index)


def open_group(paths: Sequence[Path], options: ReadOptions) -> InputContents:
    """Return the image files `paths` as one series, with a stack for each run of equal shapes.

    A series may have a million files, so only formats that can hold several frames are all opened.
    Raises InputError if no file holds a frame, or the header lacks a user's field.
    """
    missing = [f"{path} is missing" for path in paths if not path.is_file()]
    paths = [path for path in paths if path.is_file()]
    if not paths:
        raise InputError(f"{missing[0]}; check the path")
    if tiff.is_tiff(paths[0]):
        locations = [location for path in paths for location in _list_tiff_frames(path, missing)]
        reference = _read_first_valid(locations)
    else:
        locations = [_FrameLocation(path) for path in paths]
        reference = _read_first_valid(locations)
        if reference.frame_count > 1 or reference.format == "EDF":
            locations = [
                _FrameLocation(path, index)
                for path in paths
                for index in range(_count_frames(path, missing))
            ]
    for name, key in options.settings.fields.items():
        if key not in reference.header:
            raise InputError(f"{paths[0]} has no header key {key}; correct the field {name}")
    stem = IMAGE_SUFFIX_PATTERN.sub("", paths[0].name)
    series = _COUNTER_PATTERN.sub(r"\2", stem).strip("_-.") or paths[0].absolute().parent.name
    header, has_multi_frame_files = reference.header, len(locations) > len(paths)
    metadata: Callable[[], Metadata] = cache(lambda: _parse_metadata(header))

    def get_layout(location: _FrameLocation) -> tuple[tuple[int, int], np.dtype]:
        image = location.tiff_image or reference.pixels
        return (image.shape[0], image.shape[1]), image.dtype

    stacks: list[FrameStack] = []
    first_index = 0
    for (shape, dtype), group in groupby(locations, get_layout):
        stack_locations = list(group)
        stack_arguments = (
            stack_locations[0].path,
            series,
            shape,
            dtype,
            len(stack_locations),
            metadata,
            "",
            first_index,
        )
        stacks.append(
            _ImageStack(
                *stack_arguments, stack_locations, has_multi_frame_files, options.settings.fields
            )
        )
        first_index += len(stack_locations)
    return InputContents(reference.format, stacks, missing)


def _read_first_valid(locations: Sequence[_FrameLocation]) -> ImageFile:
    """Return the first image of `locations` that can be read, or raise the first error."""
    errors = []
    for location in locations:
        try:
            return location.read_image()
        except MissingExtraError:
            raise
        except InputError as error:
            raise_if_transient(error, location.path)
            errors.append(error)
    raise errors[0]


def _list_tiff_frames(path: Path, missing: list[str]) -> list[_FrameLocation]:
    """Return the frames of `path`, and append to `missing` if it may have held more."""
    try:
        images, is_truncated = tiff.list_images(path)
    except MissingExtraError:
        raise
    except InputError as error:
        raise_if_transient(error, path)
        missing.append(str(error))
        return [_FrameLocation(path)]  # it is logged as corrupt when it is read
    if is_truncated:
        missing.append(f"{path} is truncated after {len(images)} frame(s)")
    return [_FrameLocation(path, index, image) for index, image in enumerate(images)]


def _count_frames(path: Path, missing: list[str]) -> int:
    """Return the number of frames in `path`, and append to `missing` if it may have held more.

    A file that cannot be parsed counts as one frame.
    """
    fabio = import_extra("fabio", "formats", path)
    try:
        with fabio.open(str(path)) as file:
            frame_count, is_truncated = file.nframes, file.incomplete_file
    except Exception as error:  # noqa: BLE001  # each of fabio's readers fails in its own way
        raise_if_transient(error, path)
        frame_count, is_truncated = 1, True
    if is_truncated:
        missing.append(f"{path} is truncated or damaged")
    return max(frame_count, 1)


@dataclass(eq=False)
class _ImageStack(FrameStack):
    locations: list[_FrameLocation]
    has_multi_frame_files: bool
    field_keys: dict[str, str]

    def get_file_position(self, row: int) -> tuple[Path, int]:
        return self.locations[row].path, self.locations[row].index

    def read_frame(self, row: int) -> Frame:
        """Return frame `row`, with fields from its header. Raises CorruptError if it is damaged.

        Its event id is the number in the file's name, or else its position in the series.
        """
        location = self.locations[row]
        path = location.path
        try:
            image = location.read_image()
        except MissingExtraError:
            raise
        except InputError as error:
            raise_if_io_error(error, path)
            raise CorruptError(str(error).partition(";")[0]) from None
        if image.frame_count > 1 and not self.has_multi_frame_files:
            raise CorruptError(
                f"{path} holds {image.frame_count} frames, unlike the rest of its series"
            )
        counter = _COUNTER_PATTERN.search(path.name.removesuffix(".bz2"))
        event = (
            str(int(counter[1]))
            if counter and not self.has_multi_frame_files
            else str(self.first_index + row)
        )
        values = _parse_header_values(image.header)
        fields: dict[str, int | float | str] = {"image_file": path.name}
        if self.load_metadata().wavelength_a:
            fields["photon_energy_ev"] = EV_ANGSTROM / (values["wavelength_a"] or nan)
        if self.load_metadata().distance_m:
            fields["distance_m"] = values["distance_m"] or nan
        for name, key in self.field_keys.items():
            text = str(image.header.get(key, "nan"))
            fields[name] = float(text) if re.fullmatch(f"{_NUMBER_PATTERN}|nan", text) else text
        return Frame(self.series, event, {"data": Image.from_array(image.pixels)}, fields)


def _get_pilatus_header(header: dict[str, Any]) -> str:
    return "\n".join(str(header[key]) for key in _PILATUS_HEADER_KEYS if key in header)


def _parse_header_values(header: dict[str, Any]) -> dict[str, float | None]:
    """Return the quantities of _HEADER_KEY_SCALES in `header`, converted; None where absent."""
    lines, values = _get_pilatus_header(header), {}
    for name, keys in _HEADER_KEY_SCALES.items():
        matches = [
            (re.match(_NUMBER_PATTERN, str(header[key])), keys[key])
            for key in keys
            if key in header
        ]
        matches.append((re.search(_PILATUS_PATTERNS[name], lines), 1))
        values[name] = next(
            (to_positive_float(float(match[1]) * scale) for match, scale in matches if match), None
        )
    return values


def _parse_metadata(header: dict[str, Any]) -> Metadata:
    values: dict[str, Any] = _parse_header_values(header)
    x, y = values.pop("beam_x"), values.pop("beam_y")
    name_match = re.search(r"Detector:\s*([^,\r\n]+)", _get_pilatus_header(header))
    return Metadata(name_match and name_match[1], beam_px=(x, y) if x and y else None, **values)
