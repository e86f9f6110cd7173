"""Infers which value of a mask marks good pixels, if no setting or format states it.

An inverted mask hides the spots and vetoes every hit. The majority value is not enough evidence,
because a low-resolution mask excludes most of the detector. Each `_check_*` function takes
`is_minority`, which is True where the mask differs from its commonest value. It returns True if the
minority is bad, False if it is good, and None if there is no evidence.
"""

import numpy as np

from hitfinder.errors import InputError

__all__ = ["AmbiguousMaskError", "find_flagged_pixels", "infer_bad_pixels"]

_MAX_MINORITY_FRACTION = 0.06  # a smaller minority is assumed to be the bad pixels
_MIN_EVIDENCE_PIXELS = 10
_MIN_ISOLATED_RATIO = 20  # isolated pixels of the bad value, for each one of the good value
_MIN_GOOD_WIDTH = 5  # pixels; a narrower region cannot hold a spot
_TILES_PER_AXIS = 8


class AmbiguousMaskError(InputError):
    """The polarity of a mask has no evidence, or conflicting evidence."""


def infer_bad_pixels(
    values: np.ndarray,
    origin: object,
    known_bad: np.ndarray | None = None,
    pixels: np.ndarray | None = None,
) -> tuple[np.ndarray, str]:
    """Return the bad pixels of the 2D mask `values`, and the reason for that polarity.

    `known_bad` is True at pixels that another source marks as bad, and `pixels` is any one frame.
    Raises AmbiguousMaskError, which names `origin`, unless all the evidence agrees.
    """
    values = np.nan_to_num(values, nan=-1)
    levels, counts = np.unique(values, return_counts=True)
    commonest = levels[counts.argmax()]
    is_minority = values != commonest
    if len(levels) == 1:
        return is_minority, "all its values are equal"
    minority_fraction = is_minority.mean()
    evidence = {
        "the other pixels are few": True if minority_fraction <= _MAX_MINORITY_FRACTION else None,
        "the isolated pixels have another value": _check_isolated_pixels(is_minority),
    }
    if set(evidence.values()) == {None}:
        evidence["the thin lines have another value"] = _check_thin_lines(is_minority)
    known_bad_reason = "the gaps and flagged pixels have another value"
    if known_bad is not None:
        evidence[known_bad_reason] = _check_known_bad_pixels(is_minority, known_bad)
    if pixels is not None and pixels.shape == values.shape:
        is_flagged = find_flagged_pixels(pixels)
        if not evidence.get(known_bad_reason):
            evidence[known_bad_reason] = _check_known_bad_pixels(is_minority, is_flagged)
        evidence["the other pixels hold no data"] = _check_dead_region(
            is_minority, ~is_flagged & (pixels != 0)
        )
    reasons = {is_good: reason for reason, is_good in evidence.items() if is_good is not None}
    if list(reasons) == [True]:
        return is_minority, f"{float(commonest):g} is good: {reasons[True]}"
    if list(reasons) == [False] and len(levels) == 2:
        return ~is_minority, f"{float(levels[levels != commonest][0]):g} is good: {reasons[False]}"
    raise AmbiguousMaskError(
        f"the polarity of {origin} is ambiguous: it would mask {minority_fraction:.0%} of the "
        f"pixels if {float(commonest):g} is good, and {1 - minority_fraction:.0%} if that is bad; "
        "give the value of good pixels with --mask-good"
    )


def find_flagged_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return True where the frame `pixels` holds a value with which detectors flag a bad pixel."""
    if pixels.dtype.kind == "u":
        return pixels >= np.iinfo(pixels.dtype).max - 1
    if pixels.dtype.kind == "i" and pixels[pixels < 0].min(initial=0) >= -2:
        return pixels < 0  # a counting detector; an integrating one has lower values too
    if pixels.dtype.kind == "i":
        return pixels == np.iinfo(pixels.dtype).min
    return ~np.isfinite(pixels)


def _check_isolated_pixels(is_minority: np.ndarray) -> bool | None:
    """Return whether the isolated pixels are in `is_minority`, or None without a clear excess.

    Hot and dead pixels are masked individually, but a single pixel is never marked good.
    """
    centre = is_minority[1:-1, 1:-1]
    is_isolated = (centre != is_minority[:-2, 1:-1]) & (centre != is_minority[2:, 1:-1])
    is_isolated &= (centre != is_minority[1:-1, :-2]) & (centre != is_minority[1:-1, 2:])
    minority_count = int(np.count_nonzero(is_isolated & centre))
    majority_count = int(np.count_nonzero(is_isolated)) - minority_count
    lower, higher = sorted((minority_count, majority_count))
    if higher < max(_MIN_EVIDENCE_PIXELS, _MIN_ISOLATED_RATIO * lower):
        return None
    return minority_count > majority_count


def _check_thin_lines(is_minority: np.ndarray) -> bool | None:
    """Return True if `is_minority` has thin lines across most of the detector, or else None.

    Panel edges are masked as such lines, which are too narrow to hold a spot.
    """
    from scipy.ndimage import grey_opening  # slow to import

    minority_lines, majority_lines = (
        region & ~grey_opening(region, _MIN_GOOD_WIDTH) for region in (is_minority, ~is_minority)
    )
    tile_fraction = np.mean([tile.any() for tile in _split_tiles(minority_lines)])
    is_dominant = minority_lines.sum() >= _MIN_ISOLATED_RATIO * majority_lines.sum()
    return True if is_dominant and tile_fraction > 0.5 else None


def _split_tiles(array: np.ndarray) -> list[np.ndarray]:
    bands = np.array_split(array, _TILES_PER_AXIS)
    return [tile for band in bands for tile in np.array_split(band, _TILES_PER_AXIS, axis=1)]


def _check_known_bad_pixels(is_minority: np.ndarray, known_bad: np.ndarray) -> bool | None:
    """Return whether `is_minority` is the region that outlines `known_bad`, or None if neither is.

    The region must cover 95% of `known_bad`, while the other pixels of the same tiles are mostly
    outside it. Coverage alone is not enough: a large region may contain all of `known_bad` by
    chance.
    """
    if np.count_nonzero(known_bad) < _MIN_EVIDENCE_PIXELS:
        return None
    covered_fraction = is_minority[known_bad].mean()
    if 0.05 < covered_fraction < 0.95:
        return None
    is_minority_bad = bool(covered_fraction > 0.5)
    good_fractions = [
        np.mean(tile[~known_bad_tile] != is_minority_bad)
        for tile, known_bad_tile in zip(
            _split_tiles(is_minority), _split_tiles(known_bad), strict=True
        )
        if known_bad_tile.any() and not known_bad_tile.all()
    ]
    return is_minority_bad if good_fractions and np.mean(good_fractions) > 2 / 3 else None


def _check_dead_region(is_minority: np.ndarray, has_data: np.ndarray) -> bool | None:
    """Return whether `is_minority` is the region without data, or None if neither region is.

    `has_data` is True where a frame is neither zero nor flagged. The other region must have enough
    such pixels that their absence is significant.
    """
    for is_minority_bad in (True, False):
        is_bad = is_minority == is_minority_bad
        data_fraction = has_data[~is_bad].mean()
        expected_count = data_fraction * np.count_nonzero(is_bad)
        if data_fraction > 0.02 and expected_count > 100 and not has_data[is_bad].any():
            return is_minority_bad
    return None
