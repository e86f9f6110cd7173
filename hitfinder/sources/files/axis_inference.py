"""Determines what each axis of a dataset means, from evidence in the file or a detector profile."""

import re
from math import prod

import h5py
import numpy as np

from hitfinder.detector.geometry import Dim
from hitfinder.detector.hdf5 import get_dataset
from hitfinder.detector.profiles import Profile, list_profile_names, load_profile
from hitfinder.detector.slab import compute_slab_shape, format_shape
from hitfinder.errors import InputError
from hitfinder.sources.files.stack import ReadOptions

__all__ = ["get_axis_labels", "infer_dims"]

Dims = tuple[Dim, ...]

_FRAMES_FIRST: Dims = ("%", "ss", "fs")
_FRAMES_LAST: Dims = ("ss", "fs", "%")
_NX_DETECTOR = "/entry/instrument/detector"
_MODULE_LABEL = re.compile(r"module|panel|tile|segment|asic|sensor", re.IGNORECASE)
_FRAME_LABEL = re.compile(
    r"frame|image_?(id|n)|event|shot|train|pulse|cell|experiment|time|scan|stage|sam|omega|phi",
    re.IGNORECASE,
)
_CHANNEL_LABEL = re.compile(r"channel|threshold|gain|plane|^\.?$", re.IGNORECASE)
_MIN_SIDE = 16  # no image is narrower
_TYPICAL_MIN_SIDE = 64
_SAMPLE_SIDE = 96
_MIN_CORRELATION = 0.05


def infer_dims(file: h5py.File, name: str, options: ReadOptions) -> Dims:
    """Return the dims of the dataset `name` in `file`, or () if it is not a stack of images.

    Raises InputError, with the possible values of --axes, if the axes are ambiguous.
    """
    dataset = get_dataset(file, name)
    if dataset is None or dataset.ndim < 3 or dataset.dtype.kind not in "buif":
        return ()
    if dataset.ndim == 3:
        dims, choices = _infer_stack(file, name, options), (_FRAMES_FIRST, _FRAMES_LAST)
    else:
        dims = _infer_middle_axes(file, name, options)
        choices = _make_dims(dataset, "%"), _make_dims(dataset, "module")
    if dims is None:
        axes_values = (",".join(map(str, choice)).replace("%", "frame") for choice in choices)
        raise InputError(
            f"{name} in {file.filename} is {format_shape(dataset.shape)}, and nothing says which "
            f"axes count frames; give --axes {' or --axes '.join(axes_values)}"
        )
    return dims


def get_axis_labels(file: h5py.File, name: str) -> list[str]:
    """Return the axis names that NeXus, CXI or HDF5 dimension labels give `name`, if any."""
    dataset, group = file[name], file[name.rpartition("/")[0] or "/"]
    for owner, attribute in ((dataset, "axes"), (group, "axes"), (dataset, "DIMENSION_LABELS")):
        values = np.ravel(owner.attrs.get(attribute, [])).tolist()
        texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values]
        labels = re.split("[:,]", texts[0]) if len(texts) == 1 else texts
        if len(labels) == dataset.ndim:
            return [label.strip() for label in labels]
    return []


def _make_dims(dataset: h5py.Dataset, middle: Dim) -> Dims:
    """Return dims for `dataset`: frames first, the image last, and `middle` in between."""
    return ("%", *[middle] * (dataset.ndim - 3), "ss", "fs")


def _get_profiles(options: ReadOptions) -> list[Profile]:
    """Return the detector profile that `options` names, or else all profiles."""
    names = [options.detector.name] if options.detector.name else list_profile_names()
    return options.handles.get_or_create("profiles", lambda: [load_profile(name) for name in names])


def _get_mask_shapes(file: h5py.File, name: str) -> list[tuple[int, ...]]:
    names = f"{_NX_DETECTOR}/pixel_mask", f"{_NX_DETECTOR}/detectorSpecific/pixel_mask"
    masks = (get_dataset(file, mask) for mask in (*names, f"{name.rpartition('/')[0]}/mask"))
    return [mask.shape for mask in masks if mask is not None]


def _get_frame_shapes(file: h5py.File, name: str, options: ReadOptions) -> list[tuple[int, ...]]:
    """Return shapes that a whole frame may have: by the geometry, a fixed mask or a profile."""
    shapes: list[tuple[int, ...]] = (
        [compute_slab_shape(options.geometry)] if options.geometry else []
    )
    shapes += _get_mask_shapes(file, name)
    for profile in _get_profiles(options):
        shapes += profile.shapes if profile.by_shape or options.detector.name else ()
    return shapes


def _infer_stack(file: h5py.File, name: str, options: ReadOptions) -> Dims | None:
    """Return the dims of the 3D dataset `name` (frames first or last), or None if ambiguous."""
    dataset = file[name]
    first, middle, last = shape = dataset.shape
    if first < _MIN_SIDE:
        return _FRAMES_FIRST
    if labels := get_axis_labels(file, name):
        is_first, is_last = (bool(_FRAME_LABEL.search(labels[axis])) for axis in (0, 2))
        if is_first != is_last:
            return _FRAMES_FIRST if is_first else _FRAMES_LAST
    shapes = _get_frame_shapes(file, name, options)
    shapes += [profile.module for profile in _get_profiles(options) if profile.module]
    if shape[1:] in shapes or (shape[:2] in shapes and last < _TYPICAL_MIN_SIDE):
        return _FRAMES_FIRST if shape[1:] in shapes else _FRAMES_LAST
    chunks = dataset.chunks
    if middle >= _MIN_SIDE and (last == 1 or chunks == (first, middle, 1)):
        return _FRAMES_LAST
    if chunks and chunks[0] == 1 and last >= _TYPICAL_MIN_SIDE and shape[:2] not in shapes:
        return _FRAMES_FIRST
    # How elongated an image would be, if the frames were along the first or the last axis.
    aspect_if_first, aspect_if_last = (max(s) / min(s) for s in (shape[1:], shape[:2]))
    if last < _MIN_SIDE <= middle or shape[:2] in shapes:
        return None
    if min(first, middle) < _TYPICAL_MIN_SIDE or aspect_if_last > max(aspect_if_first, 4):
        return _FRAMES_FIRST
    if (frame_axis := _find_uncorrelated_axis(dataset)) is not None:
        return _FRAMES_FIRST if frame_axis == 0 else None
    is_suspect = aspect_if_last < aspect_if_first and (first == middle or aspect_if_first >= 1.5)
    return None if is_suspect else _FRAMES_FIRST


def _find_uncorrelated_axis(dataset: h5py.Dataset) -> int | None:
    """Return the one axis along which adjacent values are no more alike than distant ones.

    Spots and backgrounds span adjacent pixels, but not adjacent shots.
    """
    if min(dataset.shape) < _MIN_SIDE:
        return None
    starts = (max(size - _SAMPLE_SIDE, 0) // 2 for size in dataset.shape)
    sample = dataset[tuple(slice(start, start + _SAMPLE_SIDE) for start in starts)].astype(float)
    sample = np.arcsinh(np.nan_to_num(sample, posinf=0, neginf=0) / 100)  # limits flag values
    correlations = []
    for axis in range(3):
        values = np.moveaxis(sample, axis, 0)
        near, far = (np.mean((values[lag:] - values[:-lag]) ** 2) for lag in (1, 3))
        correlations.append(1 - near / far if far else 0.0)
    lowest, second, _ = sorted(correlations)
    is_clear = second > _MIN_CORRELATION and lowest < second / 4
    return correlations.index(lowest) if is_clear else None


def _infer_middle_axes(file: h5py.File, name: str, options: ReadOptions) -> Dims | None:
    """Return the dims of `name`, whose middle axes count modules or frames; None if ambiguous."""
    dataset = file[name]
    middle, image = dataset.shape[1:-2], dataset.shape[-2:]
    as_modules, as_frames = _make_dims(dataset, "module"), _make_dims(dataset, "%")
    if min(image) < _MIN_SIDE <= min(dataset.shape[1:3]):
        return None  # the image is not along the last two axes
    if prod(middle) == 1:
        return as_modules
    if labels := get_axis_labels(file, name)[1:-2]:
        dims = [_interpret_label(file, name, label) for label in labels]
        if None not in dims:
            return ("%", *filter(None, dims), "ss", "fs")
    if np.array_equal(dataset.attrs.get("NDArrayNumDims"), 2):  # areaDetector
        return as_frames
    shapes = _get_frame_shapes(file, name, options)
    stacked = prod(middle) * image[0], image[1]
    if stacked in shapes or dataset.shape[1:] in shapes or _has_module_axis(file):
        return as_modules
    if image in shapes:
        return as_frames if prod(middle) > 2 else None  # two may be the thresholds of one frame
    profiles = _get_profiles(options)
    is_module = any(profile.module == image and profile.gap is None for profile in profiles)
    return as_modules if is_module else None


def _interpret_label(file: h5py.File, name: str, label: str) -> Dim | None:
    """Return "module", "%" (frame) or None for the axis `label` of the dataset `name`."""
    if _MODULE_LABEL.search(label):
        return "module"
    if _CHANNEL_LABEL.search(label):
        return None
    # In NeXus, a scan axis has a dataset of positions beside the frames.
    positions = get_dataset(file, f"{name.rpartition('/')[0]}/{label}")
    return "%" if _FRAME_LABEL.search(label) or positions is not None else None


def _has_module_axis(file: h5py.File) -> bool:
    """Return True if an NXdetector_module in `file` has a `data_origin` of three indices."""
    detector = file.get(_NX_DETECTOR)
    names = detector if isinstance(detector, h5py.Group) else ()
    origins = (get_dataset(file, f"{_NX_DETECTOR}/{name}/data_origin") for name in names)
    return any(origin is not None and origin.size == 3 for origin in origins)
