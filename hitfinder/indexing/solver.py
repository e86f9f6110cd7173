"""Searches one frame's spots for the orientation of one lattice, within a budget."""

import math
from dataclasses import dataclass

import numpy as np

from hitfinder.indexing import layout
from hitfinder.indexing.fit import MATCH_GAIN, fit_lattice
from hitfinder.indexing.layout import SPOT_WEIGHT
from hitfinder.indexing.search import plan_anchor_pairs, search_anchor_pair
from hitfinder.indexing.unit_cell import CellTables

__all__ = [
    "CONCLUSIVE_SIGNIFICANCE",
    "MAX_ORIENTATIONS",
    "MIN_SIGNIFICANCE",
    "Fit",
    "Priors",
    "Solver",
    "count_confident_spots",
]

# By Markov's inequality, chance reaches a Bayes factor of N in at most one search in N.
MIN_SIGNIFICANCE = math.log(1e4)
CONCLUSIVE_SIGNIFICANCE = 25.0  # no further evidence is sought
_MIN_PLAUSIBLE_SIGNIFICANCE = -12.0  # the pixels rarely make up for less

MAX_ORIENTATIONS, _ORIENTATIONS_PER_SPOT = 3e6, 6000  # the budget of one search
_TYPICAL_VOLUME = 5e4  # of the cell for each symmetry rotation, in Å³; larger cells get more budget
_MAX_PAIRS = 60
_PROBE_COUNT, _SCREENING_SPOTS = 24, 32
_ROTATION_SIGMA = 0.03  # radians; wide enough to be flat about any result of the search


@dataclass(frozen=True, slots=True)
class Priors:
    """Sigmas of how far one crystal may differ from the refined experiment."""

    shift_px: float = 0.25
    distance: float = 1e-4  # relative, as are the next two
    cell_scale: float = 0.005
    cell_shape: float = 0.004


@dataclass(frozen=True, slots=True, eq=False)
class Fit:
    """A refined orientation. The parameters are those of `layout`."""

    significance: float
    basis: np.ndarray  # primitive, in the laboratory frame
    parameters: np.ndarray
    covariance: np.ndarray
    matches: np.ndarray
    noise: tuple[float, float]  # position error in pixels, and excitation width
    spots: np.ndarray  # the table that `order` indexes
    order: np.ndarray  # the spot of each of `matches`
    rotation: np.ndarray  # where the fit started

    @property
    def matched_indices(self) -> np.ndarray:
        return self.order[self.matches[:, MATCH_GAIN] > 0]

    def get_shift_m(self, pixel_m: float) -> tuple[float, float]:
        shift_x, shift_y = self.parameters[layout.SHIFT : layout.DISTANCE].tolist()
        return shift_x * pixel_m, shift_y * pixel_m


class Solver:
    """`noise` is the expected position error in pixels, and the excitation width."""

    def __init__(
        self,
        tables: CellTables,
        noise: tuple[float, float],
        priors: Priors,
        max_orientations: float,
    ) -> None:
        self.tables, self._noise, self._max_orientations = tables, noise, max_orientations
        self.prior_sigmas = np.array(
            [_ROTATION_SIGMA] * 3
            + [priors.shift_px, priors.shift_px, priors.distance, priors.cell_scale]
            + [priors.cell_shape] * (len(tables.strains) - 1)
        )
        # A fit's prior covers this share of all distinct orientations.
        covered = (2 * math.pi * _ROTATION_SIGMA**2) ** 1.5 / (8 * math.pi**2)
        self._log_orientation_prior = math.log(covered * len(tables.rotations))
        self._budget_scale = max(tables.volume / len(tables.rotations) / _TYPICAL_VOLUME, 1) ** 0.5

    def search_orientations(self, spots: np.ndarray, expected_count: float) -> list[Fit]:
        """Return the fits that are, or that pixels could make, significant; the best first."""
        tables = self.tables
        budget = _ORIENTATIONS_PER_SPOT * expected_count * self._budget_scale
        plan = plan_anchor_pairs(
            spots,
            tables.volume,
            len(tables.rotations),
            self.prior_sigmas,
            self._noise,
            min(int(expected_count + 2), _MAX_PAIRS),
        )
        total_count = count_confident_spots(spots)
        fits: list[Fit] = []
        best, best_spots, spent = None, set[int](), 0.0
        for first, second, cost in plan.tolist():
            anchors = int(first), int(second)
            if spent > budget:
                break
            if spent + cost > self._max_orientations:
                continue
            # A twin of the crystal explains a part of its spots. Two of those reveal the crystal.
            if best and not best_spots.issuperset(anchors):
                continue
            spent += cost
            pair_fits = self.fit_anchor_pair(spots, anchors, expected_count)
            fits += pair_fits
            if pair_fits and pair_fits[0].significance > (
                best.significance + 10 if best else CONCLUSIVE_SIGNIFICANCE
            ):
                best = pair_fits[0]
                best_spots = set(best.matched_indices.tolist())
                if count_confident_spots(spots[best.matched_indices]) > 0.65 * total_count:
                    break
            elif best:
                break
        return sorted(fits, key=lambda fit: -fit.significance)

    def fit_anchor_pair(
        self, spots: np.ndarray, anchors: tuple[int, int], expected_count: float
    ) -> list[Fit]:
        """Return the plausible fits through `anchors`. The first is the best, and fully refined."""
        rotations, scores, order = search_anchor_pair(
            spots,
            *anchors,
            self.tables.basis,
            self.tables.rotations,
            self.prior_sigmas,
            self._noise,
            _PROBE_COUNT,
            16 if expected_count < 12 else 6,
        )
        fits = []
        for rotation, score in zip(rotations, scores.tolist(), strict=True):
            if score < 0.5 * scores[0]:
                break
            fit = self.fit_rotation(spots, order[:_SCREENING_SPOTS], rotation, 1)
            if fit.significance > _MIN_PLAUSIBLE_SIGNIFICANCE:
                fits.append(fit)
        fits.sort(key=lambda fit: -fit.significance)
        if fits and fits[0].significance > 0:
            fits[0] = self.fit_rotation(spots, order, fits[0].rotation, 4)
        return fits

    def fit_rotation(
        self, spots: np.ndarray, order: np.ndarray, rotation: np.ndarray, pass_count: int
    ) -> Fit:
        """Return the lattice fitted to `spots` in `pass_count` passes, starting from `rotation`.

        Its significance includes the prior of the orientation.
        """
        tables = self.tables
        significance, *results = fit_lattice(
            spots,
            order,
            rotation,
            tables.basis,
            tables.strains,
            self.prior_sigmas,
            self._noise,
            pass_count,
        )
        significance += self._log_orientation_prior
        return Fit(significance, *results, spots, order, rotation)  # type: ignore[call-arg]


def count_confident_spots(spots: np.ndarray) -> float:
    """Return the sum of squared weights, to which a crowd of doubtful `spots` adds little."""
    return float(spots[:, SPOT_WEIGHT] @ spots[:, SPOT_WEIGHT])
