"""Reading of mask files, and selection of their polarity: which value marks a good pixel."""

import re
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from hitfinder.detector.geometry import MaskRule
from hitfinder.detector.hdf5 import (
    HDF5_ERRORS,
    check_filters,
    get_dataset,
    iter_numeric_datasets,
    open_hdf5,
)
from hitfinder.detector.image_file import IMAGE_SUFFIX_PATTERN, read_image
from hitfinder.detector.mask_polarity import AmbiguousMaskError, infer_bad_pixels
from hitfinder.detector.slab import format_shape
from hitfinder.errors import InputError
from hitfinder.frame import MAX_PIXELS

__all__ = ["find_bad_pixels", "read_mask", "reshape_to_slab"]

_DEFAULT_DATASET_PATHS = ("/data/data", "/mask", "/pixel_mask", "/entry_1/data_1/mask")
# The good bits and the bad bits, by dataset path
_FORMAT_BITS = {
    r"/entry/instrument/detector(/\w+)?/pixel_mask": (0, 0xFFFF),  # NXmx
    r"/data/JF\d+T\d+V\d+[^/]*(/meta)?/pixel_mask": (1, 0),  # jungfrau_utils
}


def read_mask(path: Path, dataset: str | None = None) -> np.ndarray:
    """Return the uninterpreted values of the mask in the HDF5, NumPy or image file at `path`.

    `dataset` is the path within an HDF5 file; if it is None, the mask is searched for. Raises
    InputError if the file has no valid mask.
    """
    if IMAGE_SUFFIX_PATTERN.search(path.name):
        return read_image(path).pixels
    if path.suffix.lower() == ".npy":
        try:
            values = np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError):
            raise InputError(f"{path} is absent or not a NumPy array; check the path") from None
        return _load_mask_values(values, path)
    with open_hdf5(path) as file:
        mask_dataset = get_dataset(file, dataset) if dataset else _find_mask_dataset(file, path)
        if mask_dataset is None:
            raise InputError(f"{path} has no dataset {dataset}; correct the geometry's mask path")
        check_filters(mask_dataset)
        return _load_mask_values(mask_dataset, path)


def _find_mask_dataset(file: h5py.File, path: Path) -> h5py.Dataset:
    """Return the mask dataset of `file`, which was opened from `path`, or raise InputError.

    It is the first at a default path, or else the only array named like a mask, or the only array.
    """
    for dataset_path in _DEFAULT_DATASET_PATHS:
        if (dataset := get_dataset(file, dataset_path)) is not None:
            return dataset
    arrays = [dataset for dataset in iter_numeric_datasets(file) if dataset.ndim >= 2]
    named_masks = [
        dataset for dataset in arrays if "mask" in dataset.name.rpartition("/")[2].lower()
    ]
    if len(named_masks or arrays) != 1:
        dataset_names = ", ".join(dataset.name for dataset in arrays[:8]) or "no 2D array"
        raise InputError(f"{path} holds {dataset_names}; put the mask at /data/data")
    return (named_masks or arrays)[0]


def _load_mask_values(values: np.ndarray | h5py.Dataset, path: Path) -> np.ndarray:
    """Return `values` as an in-memory array. Raises InputError, naming `path`, if it is no mask."""
    if values.ndim < 2 or values.dtype.kind not in "buif" or not 0 < values.size <= MAX_PIXELS:
        raise InputError(
            f"{path} holds {format_shape(values.shape) or 'one'} {values.dtype}, which is not a "
            "mask; give one number for each pixel"
        )
    try:
        return np.array(values[()])
    except HDF5_ERRORS:
        raise InputError(f"the mask in {path} is corrupt; use an intact copy") from None


def reshape_to_slab(values: np.ndarray, shape: tuple[int, int], origin: object) -> np.ndarray:
    """Return the mask `values` with its modules stacked along rows, like the frames.

    Raises InputError, naming the file `origin`, if the result does not have the frames' `shape`.
    """
    slab = values.reshape(-1, values.shape[-1])
    if slab.shape != shape:
        advice = "transpose it" if slab.shape == shape[::-1] else "give the mask of this detector"
        raise InputError(
            f"the mask in {origin} is {format_shape(values.shape)} but the frames are "
            f"{format_shape(shape)}; {advice}"
        )
    return slab


def find_bad_pixels(
    values: np.ndarray,
    path: Path,
    good_value: int | None = None,
    rules: Sequence[MaskRule] = (),
    known_bad: np.ndarray | None = None,
    pixels: np.ndarray | None = None,
) -> tuple[np.ndarray, str]:
    """Return the bad pixels of the 2D mask `values`, read from `path`, and the polarity's source.

    The polarity comes from the first that applies of: `good_value`, the geometry's `rules` for this
    file, the file format, and `infer_bad_pixels`, which takes `known_bad` and `pixels`. Raises
    InputError if no pixel has `good_value`.
    """
    if good_value is not None:
        bad_pixels = values != good_value
        if bad_pixels.all():
            raise InputError(f"no pixel of {path} has the value {good_value}; correct --mask-good")
        return bad_pixels, f"{good_value} is good, as given"
    if rule := next((rule for rule in rules if _is_rule_for(rule, path)), None):
        bad_pixels = rule.find_bad_pixels(values)
        if not (rule.file and rule.file.exists()):  # its bits may be those of another mask
            _check_implied_polarity(bad_pixels, path, known_bad, pixels)
        return bad_pixels, "polarity from the geometry"
    if rule := _read_format_rule(path):
        return rule.find_bad_pixels(values), "polarity from the file format"
    return infer_bad_pixels(values, path, known_bad, pixels)


def _check_implied_polarity(
    bad_pixels: np.ndarray, path: Path, known_bad: np.ndarray | None, pixels: np.ndarray | None
) -> None:
    """Raise AmbiguousMaskError if the evidence shows that `bad_pixels` is inverted."""
    try:
        inferred, _ = infer_bad_pixels(bad_pixels, path, known_bad, pixels)
    except AmbiguousMaskError:
        return
    if not np.array_equal(inferred, bad_pixels):
        raise AmbiguousMaskError(
            f"{path} would mask {bad_pixels.mean():.0%} of the pixels with the geometry's mask "
            "bits, but it looks inverted; give the value of good pixels with --mask-good"
        )


def _is_rule_for(rule: MaskRule, path: Path) -> bool:
    """Return True if `rule` has mask bits, and describes the file `path` and no other mask."""
    if not (rule.good_bits or rule.bad_bits):
        return False
    if rule.file:
        return not rule.file.exists() or rule.file.samefile(path)
    if not rule.dataset or not h5py.is_hdf5(path):
        return not rule.dataset
    with open_hdf5(path) as file:
        return get_dataset(file, rule.dataset) is not None


def _read_format_rule(path: Path) -> MaskRule | None:
    """Return the mask bits that the format of `path` defines, or None if it defines none."""
    if not h5py.is_hdf5(path):
        return None
    with open_hdf5(path) as file:
        name = _find_mask_dataset(file, path).name
        is_dark = name == "/pixel_mask" and "/gains" in file
        if is_dark or "hitfinder_dark" in file.attrs or "hitfinder_format" in file.attrs:
            return MaskRule(name, path, 0, 0xFFFFFFFF)
    for pattern, (good_bits, bad_bits) in _FORMAT_BITS.items():
        if re.fullmatch(pattern, name):
            return MaskRule(name, path, good_bits, bad_bits)
    return None
