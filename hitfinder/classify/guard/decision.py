"""The guard's decision: whether a frame holds too many unexplained features to be vetoed."""

from dataclasses import dataclass

import numpy as np

from hitfinder.classify.guard.baseline import get_fixed_limits
from hitfinder.classify.guard.features import Features, Regions, explain_features, find_features
from hitfinder.classify.guard.kinds import Kind
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.detector.context import GuardBaseline

__all__ = ["REASON_PREFIX", "Guard", "GuardResult"]

REASON_PREFIX = "kept by the guard"
# For each limit, the first and last kind that it counts, and their name
_COUNTS = (
    (Kind.SPOT, Kind.SPOT, "spots"),
    (Kind.SPOT, Kind.SHARP, "spots and sharp features"),
    (Kind.SPOT, Kind.POINT, "spots, sharp features and single pixels"),
    (Kind.POINT, Kind.POINT, "single pixels"),
)


@dataclass(frozen=True, slots=True, eq=False)
class GuardResult:
    """The features of one frame, and which of them are more than its run's blanks hold."""

    features: Features
    kinds: np.ndarray
    keep_reason: str  # empty if the guard allows a veto
    last_deciding_kind: int  # the kinds up to this one reached their limit; -1 if none did
    last_peak_kind: int  # the kinds up to this one are too many to be zingers or faults


class Guard:
    """Counts unexplained features in the frames of one context.

    `ring_radii` are those of known rings about `beam`, with the half width `ring_width`, all in
    pixels. Without a `baseline`, fixed limits apply.
    """

    def __init__(
        self,
        layout: TileLayout,
        beam: tuple[float, float],
        ring_radii: np.ndarray,
        ring_width: float,
        baseline: GuardBaseline | None,
    ) -> None:
        self._layout, self._has_baseline = layout, baseline is not None
        self.limits = baseline.limits if baseline else get_fixed_limits(layout.panel_pixel_count)
        recurrent = baseline.recurrent if baseline else np.empty((0, 3))
        self._explanations = beam, ring_radii, ring_width, recurrent

    def check_veto(self, regions: Regions) -> GuardResult | None:
        """Return the result for `regions` if it forbids a veto, and otherwise None."""
        if len(regions.seeds) < min(self.limits):
            return None
        features = find_features(regions, self._layout)
        if not self._find_excess(features.records["kind"]):  # explaining only lowers the counts
            return None
        result = self._count_features(features, None)
        return result if result.keep_reason else None

    def describe_kept_frame(self, regions: Regions, is_spot: np.ndarray) -> GuardResult:
        """Return the result for `regions`, given which candidates `is_spot` lists as peaks."""
        is_known_spot = np.zeros(len(regions.seeds), bool)
        is_known_spot[: len(regions.candidate_indices)] = is_spot[regions.candidate_indices]
        return self._count_features(find_features(regions, self._layout), is_known_spot)

    def _find_excess(self, kinds: np.ndarray) -> tuple[int, str] | None:
        """Return the last kind and the reason of the first limit that `kinds` reach, if any."""
        counts = np.bincount(kinds, minlength=len(Kind)).tolist()
        for (first, last, name), limit in zip(_COUNTS, self.limits, strict=True):
            if (count := sum(counts[first : last + 1])) >= limit:
                return last, f"{REASON_PREFIX}: {count} unexplained {name} (limit {limit})"
        return None

    def _count_features(self, features: Features, is_known_spot: np.ndarray | None) -> GuardResult:
        """Explain `features`, and return the result of comparing the others with the limits."""
        kinds = explain_features(features.records, *self._explanations, is_known_spot)
        deciding_kind, reason = self._find_excess(kinds) or (-1, "")
        sharp_count, point_count = np.sum(kinds == Kind.SHARP), np.sum(kinds == Kind.POINT)
        _, sharp_limit, total_limit, point_limit = self.limits
        peak_kind = Kind.SHARP if sharp_count >= sharp_limit else Kind.SPOT
        # Without a baseline, single pixels beside a crystal's spots are mostly faulty ones.
        has_excess = sharp_count + point_count >= total_limit or point_count >= point_limit
        if self._has_baseline and has_excess:
            peak_kind = Kind.POINT
        return GuardResult(features, kinds, reason, deciding_kind, peak_kind)
