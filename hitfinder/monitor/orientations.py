"""Preferred orientation: where the beam points in the frames of the crystals."""

from typing import Any

import numpy as np

from hitfinder.indexing.unit_cell import CellTables

__all__ = ["OrientationMap"]

_BIN_COUNT = 12  # for the cosine of the polar angle and for the azimuth, so bins have equal areas


class OrientationMap:
    """A histogram over the hemisphere about the normal to a and b. Azimuths start at a."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BIN_COUNT**2)
        self._crystal_count = 0
        self._self_overlap = 0.0

    def add_crystal(self, basis: np.ndarray, tables: CellTables) -> None:
        """Spread one count over the equivalent beam directions of the reciprocal `basis`."""
        beam = np.linalg.solve(tables.to_conventional @ tables.basis, basis[:, 2])
        x, y, z = (tables.rotations @ beam).T / np.linalg.norm(beam)
        azimuths = (np.arctan2(y, x) + np.pi * (z < 0)) / (2 * np.pi) % 1
        rows, columns = np.minimum(
            np.array([abs(z), azimuths]) * _BIN_COUNT, _BIN_COUNT - 1
        ).astype(int)
        weights = np.bincount(rows * _BIN_COUNT + columns, minlength=_BIN_COUNT**2) / len(z)
        self._counts += weights
        self._crystal_count += 1
        self._self_overlap += float(weights @ weights)

    def build_plot_data(self) -> dict[str, Any]:
        """Return the map. `excess` is how often two crystals share a bin, relative to chance."""
        count, shape = self._crystal_count, (_BIN_COUNT, _BIN_COUNT)
        overlap = self._counts @ self._counts - self._self_overlap
        return {
            "counts": self._counts.reshape(shape).round(2).tolist(),
            "expected": np.full(shape, count / _BIN_COUNT**2).round(3).tolist(),
            "excess": float(overlap * _BIN_COUNT**2 / (count * (count - 1))) if count > 1 else None,
        }
