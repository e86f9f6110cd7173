"""From the regions that were measured in a frame to its features, each with a kind."""

from dataclasses import dataclass

import numpy as np

from hitfinder.classify.guard import columns as c
from hitfinder.classify.guard.arrangement import explain_arrangement
from hitfinder.classify.guard.grouping import group_regions
from hitfinder.classify.guard.kinds import Kind
from hitfinder.classify.pixels.layout import TileLayout

__all__ = ["FEATURE_DTYPE", "Features", "Regions", "explain_features", "find_features"]

# `centre` is (ss, fs), and `position` is (x, y) in the lab frame.
FEATURE_DTYPE = np.dtype(
    [
        ("centre", "f4", 2),
        ("position", "f4", 2),
        ("height", "f4"),
        ("kind", "u1"),
        ("is_on_radial_ridge", "?"),
    ]
)

# Noise then gives about one feature in ten frames, whatever their size.
_MIN_Z_AT_ONE_MEGAPIXEL, _MIN_Z_PER_DOUBLING = 5.3, 0.12
_MIN_STREAK_Z = 5.0
_MAX_COMPACT_PIXELS = 60  # a larger spot would raise the ridge along its own ray
_LISTED_RING_WIDTHS = 2.0
_MIN_ICE_FRACTION = 0.6


@dataclass(frozen=True, slots=True, eq=False)
class Regions:
    """The seeds of one frame, and a row of `table` for each. See `guard.columns`."""

    seeds: np.ndarray
    table: np.ndarray
    candidate_indices: np.ndarray  # of the fine seeds, which come first


@dataclass(frozen=True, slots=True, eq=False)
class Features:
    """One row for each of a frame's regions. See `group_regions`."""

    records: np.ndarray  # FEATURE_DTYPE
    parents: np.ndarray
    is_exclusive: np.ndarray


def find_features(regions: Regions, layout: TileLayout) -> Features:
    """Return the features of `regions`, with the kinds that their own pixels give them."""
    seeds, table = regions.seeds, regions.table
    doublings = np.log2(max(layout.valid_pixel_count / 1e6, 0.25))
    min_z = float(_MIN_Z_AT_ONE_MEGAPIXEL + _MIN_Z_PER_DOUBLING * doublings)
    order = np.argsort(seeds[:, c.SEED_ROW], kind="stable")
    kinds, parents, is_exclusive = group_regions(seeds, table, order, min_z)
    is_extended = is_exclusive & (table[:, c.PIXEL_COUNT] > _MAX_COMPACT_PIXELS)
    centres = np.where(is_extended[:, None], table[:, :2], seeds[:, :2])
    records = np.empty(len(seeds), FEATURE_DTYPE)
    records["centre"], records["height"], records["kind"] = centres, table[:, c.HEIGHT], kinds
    records["position"] = layout.to_lab_coordinates(
        centres[:, 0], centres[:, 1], seeds[:, c.SEED_PANEL].astype(int)
    )
    records["is_on_radial_ridge"] = (seeds[:, c.SEED_STREAK_Z] > _MIN_STREAK_Z) & ~is_extended
    return Features(records, parents, is_exclusive)


def explain_features(
    records: np.ndarray,
    beam: tuple[float, float],
    ring_radii: np.ndarray,
    ring_width: float,
    recurrent: np.ndarray,
    is_known_spot: np.ndarray | None = None,
) -> np.ndarray:
    """Return the kinds of `records` once recurrence, streaks and rings have explained some.

    `ring_radii` are those of known rings about `beam`, and `recurrent` has rows of (ss, fs,
    radius). Features that `is_known_spot` selects are not tested for alignment, to save time.
    """
    kinds = records["kind"].copy()
    kinds[is_recurrent(records, recurrent)] = Kind.RECURRENT
    positions = records["position"] - np.array(beam, np.float32)
    is_tested = np.ones(len(kinds), bool) if is_known_spot is None else ~is_known_spot
    heights, is_on_ridge = records["height"].copy(), records["is_on_radial_ridge"].copy()
    explain_arrangement(kinds, positions, heights, is_on_ridge, is_tested)
    if len(ring_radii):
        # A crystal's spots fall on these rings too, so they explain only a frame that favours them.
        offsets = abs(np.hypot(*positions.T)[:, None] - ring_radii).min(1)
        is_listed = offsets < _LISTED_RING_WIDTHS * ring_width
        is_scatter = (kinds == Kind.SPOT) | (kinds == Kind.WEAK) | (kinds == Kind.RING)
        if np.count_nonzero(is_listed & is_scatter) >= _MIN_ICE_FRACTION * is_scatter.sum():
            kinds[is_listed & (kinds <= Kind.POINT)] = Kind.RING
    return kinds


def is_recurrent(records: np.ndarray, recurrent: np.ndarray) -> np.ndarray:
    """Return which significant `records` lie within a row (ss, fs, radius) of `recurrent`."""
    result = np.zeros(len(records), bool)
    if len(recurrent):
        indices = np.flatnonzero(records["kind"] <= Kind.POINT)
        down, across = (
            records["centre"][indices, axis, None] - recurrent[:, axis] for axis in (0, 1)
        )
        result[indices] = (down * down + across * across <= recurrent[:, 2] ** 2).any(1)
    return result
