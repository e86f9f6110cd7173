"""Completeness of the measured reflections, and a forecast of the data that a target needs.

Friedel mates count as one reflection.
"""

from dataclasses import dataclass
from math import pi

import gemmi
import numpy as np
from scipy.special import betainc

from hitfinder.errors import InputError
from hitfinder.monitor.symmetry import get_rotation_matrices

__all__ = [
    "ReflectionCounter",
    "ResolutionShell",
    "estimate_completeness",
    "estimate_required_growth",
]

_SHELL_COUNT = 10
_KEY_WEIGHTS = np.array([2.0**34, 2.0**17, 1])  # pack h, k and l into one exact float64 key
_MAX_PENDING = 2_000_000
_MAX_SPHERE_REFLECTIONS = 300_000_000  # enough for a 500 Å cell at 1.2 Å
_MAX_UNIQUE_REFLECTIONS = 20_000_000
_MAX_GROWTH_FACTOR = 1000


@dataclass(frozen=True, slots=True, eq=False)
class ResolutionShell:
    resolution_a: float  # at the shell's outer edge
    multiplicity_histogram: np.ndarray  # element n counts the reflections measured n times

    @property
    def possible_count(self) -> int:
        return int(self.multiplicity_histogram.sum())

    @property
    def measured_count(self) -> int:
        return int(self.multiplicity_histogram[1:].sum())

    @property
    def measurement_count(self) -> int:
        return int(self.multiplicity_histogram @ np.arange(len(self.multiplicity_histogram)))


class ReflectionCounter:
    """Counts the measurements of each symmetry-unique reflection of the space group `group`."""

    def __init__(self, group: gemmi.SpaceGroup) -> None:
        self.group = group
        self._key_weights = (get_rotation_matrices(group) @ _KEY_WEIGHTS).T
        self._keys, self._counts = np.empty(0), np.empty(0, np.int64)
        self._pending: list[np.ndarray] = []
        self._pending_size = 0

    def add_reflections(self, indices: np.ndarray) -> None:
        """Count one measurement for each (h, k, l) row of `indices`."""
        self._pending.append(self._compute_unique_keys(indices))
        self._pending_size += len(indices)
        if self._pending_size > max(_MAX_PENDING, len(self._keys)):
            self._merge_pending()

    def compute_shells(self, cell: gemmi.UnitCell, resolution_a: float) -> list[ResolutionShell]:
        """Return the counts of `cell`'s reflections to `resolution_a`, in 10 equal-volume shells.

        Shells without a possible reflection are omitted. Raises InputError if there are too many
        reflections to enumerate.
        """
        sphere_reflection_count = 4 / 3 * pi * cell.volume / resolution_a**3
        if sphere_reflection_count > min(
            _MAX_SPHERE_REFLECTIONS, 2 * self._key_weights.shape[1] * _MAX_UNIQUE_REFLECTIONS
        ):
            raise InputError(
                f"the cell has too many reflections to {resolution_a:g} Å; give a lower resolution"
            )
        self._merge_pending()
        # A reflection exactly at the limit must not depend on rounding.
        possible_indices = gemmi.make_miller_array(cell, self.group, resolution_a * (1 - 1e-9))
        keys = np.concatenate(
            [*map(self._compute_unique_keys, np.array_split(possible_indices, 64))]
        )
        key_indices = np.searchsorted(self._keys, keys)
        is_measured = np.append(self._keys, -1)[key_indices] == keys
        counts = np.append(self._counts, 0)[key_indices] * is_measured
        volumes = (cell.calculate_1_d2_array(possible_indices) * resolution_a**2) ** 1.5
        shell_indices = np.clip(np.ceil(volumes * _SHELL_COUNT - 1e-6) - 1, 0, _SHELL_COUNT - 1)
        return [
            ResolutionShell(
                resolution_a * (_SHELL_COUNT / (shell_index + 1)) ** (1 / 3),
                np.bincount(counts[shell_indices == shell_index]),
            )
            for shell_index in np.unique(shell_indices).tolist()
        ]

    def _compute_unique_keys(self, indices: np.ndarray) -> np.ndarray:
        """Return a key for each row of `indices` that is equal only for equivalent reflections."""
        return np.abs(indices @ self._key_weights).max(1)

    def _merge_pending(self) -> None:
        """Merge the pending keys into the sorted arrays `_keys` and `_counts`."""
        if self._pending:
            keys, counts = np.unique(np.concatenate(self._pending), return_counts=True)
            self._keys, key_indices = np.unique(np.append(self._keys, keys), return_inverse=True)
            self._counts = np.bincount(key_indices, np.append(self._counts, counts)).astype(
                np.int64
            )
            self._pending, self._pending_size = [], 0


def estimate_completeness(
    shells: list[ResolutionShell], multiplicity: int, growth_factor: float = 1
) -> float:
    """Return the fraction of the reflections in `shells` measured at least `multiplicity` times.

    With `growth_factor` above 1, return the expected fraction once the crystal count has grown by
    that factor. Symmetry, panel gaps and preferred orientation give each reflection its own
    measurement rate. The rates in a shell are modelled as gamma-distributed, with a width fitted to
    the variance of the counts in excess of Poisson variance.
    """
    complete_count = 0.0
    for shell in shells:
        complete_count += shell.multiplicity_histogram[multiplicity:].sum()
        if growth_factor > 1 and shell.measurement_count:
            multiplicities = np.arange(len(shell.multiplicity_histogram))
            mean = shell.measurement_count / shell.possible_count
            excess_variance = (
                np.average((multiplicities - mean) ** 2, weights=shell.multiplicity_histogram)
                - mean
            )
            gamma_shape = mean**2 / max(excess_variance, mean**2 / 1e4)
            probability = (growth_factor - 1) / (gamma_shape / mean + growth_factor)
            low_multiplicities = multiplicities[:multiplicity]
            complete_count += shell.multiplicity_histogram[low_multiplicities] @ betainc(
                multiplicity - low_multiplicities, gamma_shape + low_multiplicities, probability
            )
    return float(complete_count) / max(sum(shell.possible_count for shell in shells), 1)


def estimate_required_growth(
    shells: list[ResolutionShell], completeness: float, multiplicity: int
) -> float | None:
    """Return the factor by which the crystal count must grow to reach `completeness`.

    A reflection of `shells` counts once it is measured `multiplicity` times. The result is 1 if the
    target is already reached, and None if it is unreachable.
    """
    if estimate_completeness(shells, multiplicity) >= completeness:
        return 1.0
    low, high = 1.0, float(_MAX_GROWTH_FACTOR * multiplicity)
    if estimate_completeness(shells, multiplicity, high) < completeness:
        return None
    while high / low > 1.002:
        middle = (low * high) ** 0.5
        is_reached = estimate_completeness(shells, multiplicity, middle) >= completeness
        low, high = (low, middle) if is_reached else (middle, high)
    return high
