"""Detector profiles: the properties of each detector model, from the files in `detectors/`."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from hitfinder.detector.setup import CommonMode, Panel
from hitfinder.errors import InputError

__all__ = [
    "Profile",
    "RawFormat",
    "create_stacked_panels",
    "detect_profile",
    "fits_raw_detector",
    "list_profile_names",
    "load_profile",
]

Size = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
Shape = tuple[int, int]

# The directory is inside the package in a wheel, and next to it in a checkout.
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PROFILE_DIRECTORY = next(
    directory
    for directory in (_PACKAGE_DIRECTORY / "detectors", _PACKAGE_DIRECTORY.parent / "detectors")
    if directory.is_dir()
)
_MAX_MODULES = 4096


class RawFormat(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[raw]` table of a profile: the encoding and nominal gains of raw frames."""

    # "plain": one gain stage; the dtype does not show whether a frame is raw.
    # "facility": only the facility's calibration pipeline can correct the frames.
    scheme: Literal["plain", "jungfrau", "epix10k", "facility"] = "plain"
    stage_gains: tuple[float, ...] = ()
    common_mode: CommonMode | None = None


class Profile(Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of a profile file. Shapes and gaps are (rows, columns) in pixels."""

    title: str
    names: tuple[str, ...] = ()  # regular expressions for the detector name in the input
    shapes: tuple[tuple[Size, Size], ...] = ()
    by_shape: bool = True  # whether one of `shapes` is enough to identify the detector
    module: tuple[Size, Size] | None = None
    gap: tuple[Index, Index] | None = None  # None: modules are stacked, not in lab positions
    pixel_um: Annotated[float, Meta(gt=0)] | None = None
    counting: bool = False
    large_rows: tuple[Index, ...] = ()  # within a module
    large_columns: tuple[Index, ...] = ()
    raw: RawFormat = RawFormat()

    def matches_shape(self, shape: Shape) -> bool:
        """Return True if `shape` is a grid of whole modules, unlike a binned or assembled frame."""
        if not self.module:
            return False
        axes = list(zip(shape, self.module, self.gap or (0, 0), strict=True))
        is_within_limit = shape[0] * shape[1] <= _MAX_MODULES * self.module[0] * self.module[1]
        return is_within_limit and all(
            (size + gap) % (module + gap) == 0 for size, module, gap in axes
        )

    def find_unusable_pixels(self, shape: Shape) -> np.ndarray:
        """Return a mask of `shape` that is True in the gaps and at the large pixels.

        Large pixels collect more photons than their neighbours, and so form bright lines.
        """
        return self._mark_lines(shape, self.large_rows, self.large_columns)

    def find_gaps(self, shape: Shape) -> np.ndarray:
        """Return True between the modules of a frame of `shape`."""
        return self._mark_lines(shape, (), ())

    def _mark_lines(
        self, shape: Shape, rows: tuple[int, ...], columns: tuple[int, ...]
    ) -> np.ndarray:
        """Return True in the gaps, and at `rows` and `columns` of each module."""
        assert self.module
        lines = []
        for axis, marked_indices in enumerate((rows, columns)):
            module_offsets = np.arange(shape[axis]) % (
                self.module[axis] + (self.gap or (0, 0))[axis]
            )
            lines.append(
                (module_offsets >= self.module[axis]) | np.isin(module_offsets, marked_indices)
            )
        return lines[0][:, None] | lines[1]


def create_stacked_panels(shape: Shape, module_shape: Shape) -> tuple[Panel, ...]:
    """Return one panel for each module of `module_shape` in a frame of `shape`.

    This is for use without a geometry: each panel's lab position is its position on the slab.
    """
    rows, columns = module_shape
    corners = [
        (top, left) for left in range(0, shape[1], columns) for top in range(0, shape[0], rows)
    ]
    return tuple(
        Panel(f"m{index}", (top, top + rows), (left, left + columns), (left, top))
        for index, (top, left) in enumerate(corners)
    )


def list_profile_names() -> list[str]:
    return sorted(path.stem for path in _PROFILE_DIRECTORY.glob("*.toml"))


def load_profile(name: str) -> Profile:
    """Return the profile `name`: a built-in one, ignoring case and punctuation, or a `.toml` path.

    Raises InputError if it does not exist or is invalid.
    """
    path = Path(name).expanduser() if name.endswith(".toml") else _find_builtin_profile(name)
    table = _read_toml(path)
    if "like" in table:
        table = _read_toml(_find_builtin_profile(str(table.pop("like")))) | table
    try:
        profile = msgspec.convert(table, Profile)
        for pattern in profile.names:
            re.compile(pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise InputError(f"{path} is not a valid detector profile: {error}") from None
    return profile


def detect_profile(detector_name: str | None, shape: Shape) -> Profile | None:
    """Return the built-in profile that matches `detector_name`, or else the only one with `shape`.

    Among several name matches, the best match of `shape` is chosen. Return None if there is no
    match.
    """
    name_matches = [
        profile
        for profile in _load_builtin_profiles()
        if any(re.search(pattern, detector_name or "", re.IGNORECASE) for pattern in profile.names)
    ]
    if name_matches:
        return max(
            name_matches,
            key=lambda candidate: (
                shape in candidate.shapes,
                candidate.matches_shape(shape),
                not candidate.shapes,
            ),
        )
    shape_matches = [
        profile
        for profile in _load_builtin_profiles()
        if profile.by_shape and shape in profile.shapes
    ]
    return shape_matches[0] if len(shape_matches) == 1 else None


def fits_raw_detector(shape: Shape) -> bool:
    """Return True if `shape` is a stack of whole modules of a detector that sends raw frames."""
    return any(
        shape in profile.shapes or (shape[1] == profile.module[1] and profile.matches_shape(shape))
        for profile in _load_builtin_profiles()
        if profile.module and profile.raw != RawFormat()
    )


@cache
def _load_builtin_profiles() -> list[Profile]:
    return [load_profile(name) for name in list_profile_names()]


def _find_builtin_profile(name: str) -> Path:
    """Return the path of the built-in profile `name`, or raise InputError."""

    def normalise_name(text: str) -> str:
        return re.sub(r"[^a-z0-9]", "", text.lower())

    for profile_name in list_profile_names():
        if normalise_name(profile_name) == normalise_name(name):
            return _PROFILE_DIRECTORY / f"{profile_name}.toml"
    raise InputError(
        f"there is no detector profile {name!r}; choose from {', '.join(list_profile_names())}, "
        "or give a .toml file"
    )


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
