"""Describes what a file, a geometry or a stream holds, and how it would be read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from statistics import fmean

import h5py
import numpy as np

from hitfinder import codec
from hitfinder.config import Config
from hitfinder.detector import describe_detector, find_adjacent_geometry
from hitfinder.detector.calibration_files import ANY_CELL, is_dark_file, open_dark
from hitfinder.detector.gain_schemes import GAIN_SCHEMES
from hitfinder.detector.geometry import Quantity
from hitfinder.detector.geometry_parser import read_geometry
from hitfinder.detector.hdf5 import open_hdf5
from hitfinder.detector.setup import Metadata
from hitfinder.detector.slab import Slab, compute_slab_shape, format_shape
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame, Image
from hitfinder.sources.events import Event, SeriesEnd, SeriesStart
from hitfinder.sources.files import open_run
from hitfinder.sources.files.header import read_header
from hitfinder.sources.files.inputs import is_data_file
from hitfinder.sources.files.run import FileRun

__all__ = ["InspectionRow", "inspect_events", "inspect_paths"]

InspectionRow = tuple[str, object]

_MAX_LISTED_ITEMS = 10
_MAX_CHECKED_BYTES = 2**30
_MAX_CHECKED_FRAMES = 10_000


def inspect_paths(paths: Sequence[Path], config: Config) -> Iterator[InspectionRow]:
    """Yield (label, value) rows that describe `paths`: geometry files, a dark file or a run."""
    path = paths[0]
    is_hdf5 = path.is_file() and h5py.is_hdf5(path)
    if path.is_file() and not is_hdf5 and not is_data_file(path):
        for geometry_path in paths:
            yield from _inspect_geometry(geometry_path)
        return
    if is_hdf5 and is_dark_file(path):
        yield from _inspect_dark(path)
        return
    if not config.detector.geometry and (adjacent_geometry := find_adjacent_geometry(path)):
        yield (
            "note",
            f"`replay` would use {adjacent_geometry}; add --geometry to see its effect here.",
        )
    try:
        run = open_run(paths, config.input, config.detector)
    except InputError:
        if is_hdf5:  # a master's header is readable without its data files
            with open_hdf5(path) as file:
                yield from ((key, value) for key, value in read_header(file).items() if value)
        raise
    with run:
        yield from _inspect_run(run, config)


def _inspect_geometry(path: Path) -> Iterator[InspectionRow]:
    """Yield (label, value) rows that describe the CrystFEL geometry at `path`."""
    geometry = read_geometry(path)
    shape, first_panel = compute_slab_shape(geometry), geometry.panels[0]
    yield "format", "CrystFEL geometry"
    yield "panels", len(geometry.panels)
    yield "frame", f"{format_shape(shape)} pixels"
    if geometry.dataset_paths:
        yield (
            "data",
            f"{_format_names(geometry.dataset_paths)} [{', '.join(map(str, first_panel.dims))}]",
        )
    sizes = [1e6 / panel.res for panel in geometry.panels if panel.res]
    yield "pixel", f"{fmean(sizes):.5g} um" if sizes else "not given"
    offset = f", plus {geometry.coffset_m * 1e3:.6g} mm" if geometry.coffset_m else ""
    yield "distance", _format_quantity(geometry.clen, 1e3, "mm") + offset
    if geometry.wavelength:
        yield "wavelength", _format_quantity(geometry.wavelength, 1, "A")
    else:
        yield "photon energy", _format_quantity(geometry.photon_energy, 1, "eV")
    bad_fraction = Slab(geometry, shape).build_region_mask().mean()
    yield (
        "bad regions",
        f"{len(geometry.bad_regions)}; {bad_fraction:.1%} of the pixels are marked bad",
    )
    for rule in geometry.mask_rules[:_MAX_LISTED_ITEMS]:
        mask_file = rule.file or "each data file"
        absent = " (absent)" if rule.file and not rule.file.exists() else ""
        bits = f"good bits {rule.good_bits:#x}, bad bits {rule.bad_bits:#x}"
        if rule.dataset or rule.file:
            yield "mask", f"{rule.dataset or 'the mask'} in {mask_file}{absent}, {bits}"
    yield from (("note", note) for note in geometry.notes)


def _inspect_dark(path: Path) -> Iterator[InspectionRow]:
    """Yield (label, value) rows that describe the pedestal file at `path`."""
    dark = open_dark(path)
    yield "format", f"pedestals, for {dark.scheme} frames of {format_shape(dark.shape)}"
    yield "memory cells", "any" if dark.cells == (ANY_CELL,) else ", ".join(map(str, dark.cells))
    planes = zip(GAIN_SCHEMES[dark.scheme].plane_names, dark.is_measured.T, strict=True)
    yield "stages", ", ".join(name for name, measured in planes if measured.any())
    yield "bad pixels", "no mask" if dark.bad_pixels is None else f"{dark.bad_pixels.mean():.2%}"


def _inspect_run(run: FileRun, config: Config) -> Iterator[InspectionRow]:
    """Yield rows for each layout of `run` under `config`, then for damaged and missing data."""
    layouts = Counter[tuple[object, ...]]()
    for part in run.parts:
        layouts[part.format, part.shape, part.dtype] += part.stop - part.start
    yield "frames", f"{len(run)}, in {len({part.series for part in run.parts})} series"
    for part in run.parts:
        if count := layouts.pop((part.format, part.shape, part.dtype), 0):
            yield "format", f"{part.format}: {count} frames, starting with {part.path}"
            if dataset := run.locate_frame(part.start)[0].dataset_description:
                yield "data set", dataset
            frame = None
            for index in range(part.start, min(part.stop, part.start + _MAX_LISTED_ITEMS)):
                with suppress(CorruptError):  # reported by _check_frames
                    frame = run.read_frame(index)
                    break
            if frame:
                yield from _inspect_frame(frame)
            sample = frame.image if frame else None
            yield from _inspect_setup(part.shape, part.dtype, part.metadata, config, sample)
    checked_count, errors = _check_frames(run)
    yield "checked", f"{checked_count} of {len(run)} frames"
    for name, texts in (("damaged", errors), ("missing", run.missing_parts)):
        yield from ((name, text) for text in texts[:_MAX_LISTED_ITEMS])
        if len(texts) > _MAX_LISTED_ITEMS:
            yield name, f"and {len(texts) - _MAX_LISTED_ITEMS} more"


def _check_frames(run: FileRun) -> tuple[int, list[str]]:
    """Decode evenly spaced frames of `run`; return their count and the error messages."""
    frame_bytes = max(prod(part.shape) * part.dtype.itemsize for part in run.parts)
    frame_count = min(len(run), _MAX_CHECKED_FRAMES, max(_MAX_CHECKED_BYTES // frame_bytes, 2))
    errors = []
    for index in np.linspace(0, len(run) - 1, frame_count).round().astype(int).tolist():
        try:
            codec.decode(run.read_frame(index).image)
        except CorruptError as error:
            errors.append(f"index {index}: {error}")
    return frame_count, errors


def inspect_events(
    events: Sequence[Event | CorruptError], config: Config
) -> Iterator[InspectionRow]:
    """Yield (label, value) rows that describe the `events` and errors from `probe_stream`."""
    starts = {event.series: event for event in events if isinstance(event, SeriesStart)}
    frames = [event for event in events if isinstance(event, Frame)]
    yield "protocol", config.input.protocol
    for start in starts.values():
        yield "series", start.series + (f", of {start.frames} frames" if start.frames else "")
        if start.metadata.damage:
            yield "damaged", start.metadata.damage
    yield "frames", f"{len(frames)} taken"
    if frames:
        image, first_start = frames[0].image, starts.get(frames[0].series)
        yield from _inspect_frame(frames[0])
        yield from _inspect_setup(
            image.shape, image.dtype, first_start.metadata if first_start else None, config, image
        )
    yield from (("ended", event.series) for event in events if isinstance(event, SeriesEnd))
    errors = dict.fromkeys(str(event) for event in events if isinstance(event, CorruptError))
    yield from (("damaged", error) for error in list(errors)[:_MAX_LISTED_ITEMS])


def _inspect_frame(frame: Frame) -> Iterator[InspectionRow]:
    """Yield rows for the ids, channels, pixel values and fields of `frame`."""
    yield "first frame", f"series {frame.series}, event {frame.event}"
    for index, (name, image) in enumerate(frame.channels.items()):
        usage = "stored" if index else "classified and stored"
        yield (
            "channel",
            f"{name}: {format_shape(image.shape)} {image.dtype}, {image.encoding}; {usage}",
        )
    try:
        pixels = codec.decode(frame.image)
    except CorruptError as error:
        yield "damaged", error
    else:
        if (finite := pixels[np.isfinite(pixels)]).size:
            median = np.median(finite[:: len(finite) // 10**5 + 1].astype(float))
            yield "values", f"{finite.min():g} to {finite.max():g}, median {median:g}"
            if len(levels := np.unique(finite[:: len(finite) // 10**6 + 1])) == 2:
                fractions = (f"{(pixels == level).mean():.1%} are {level:g}" for level in levels)
                yield "as a mask", ", ".join(fractions)
    if frame.fields:
        yield "fields", ", ".join(f"{name} = {value}" for name, value in frame.fields.items())


def _inspect_setup(
    shape: tuple[int, int],
    dtype: np.dtype,
    metadata: Metadata | None,
    config: Config,
    sample: Image | None,
) -> Iterator[InspectionRow]:
    """Yield rows for the detector setup that `config` gives to frames of `shape` and `dtype`."""
    description = describe_detector(shape, dtype, metadata, config.detector, sample)
    setup = description.setup
    yield "detector", setup.detector or "not named"
    yield "panels", len(setup.panels) or 1
    yield "beam centre", "given" if setup.beam_known else "learned from the frames"
    yield "gain", f"{setup.gain:.4g} a photon" if setup.gain else "learned from the frames"
    for name, value, scale, unit in (
        ("pixel", setup.pixel_m, 1e6, "um"),
        ("distance", setup.distance_m, 1e3, "mm"),
        ("wavelength", setup.wavelength_a, 1, "A"),
    ):
        yield name, f"{value * scale:.5g} {unit}" if value else "unknown"
    geometry_text = description.format_geometry("/data", "/peaks", None, {})
    yield "hits.geom", "written" if geometry_text else "not written; give --geometry"
    yield from (("note", note) for note in description.notes)


def _format_quantity(quantity: Quantity | None, scale: float, unit: str) -> str:
    """Return `quantity` times `scale`, in `unit`, or else the dataset that it is read from."""
    if quantity is None:
        return "not given"
    if quantity.value is None:
        return f"from {quantity.source} in the data"
    return f"{quantity.value * scale:.6g} {unit}"


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
