"""Indexing rates, unit cells and completeness, of the crystals from any indexer."""

from array import array
from dataclasses import dataclass, field
from math import ceil, isqrt
from statistics import median
from typing import Any

import numpy as np

from hitfinder.config.run import MonitorSettings
from hitfinder.errors import InputError
from hitfinder.monitor.completeness import (
    ReflectionCounter,
    estimate_completeness,
    estimate_required_growth,
)
from hitfinder.monitor.crystfel_stream import Crystal
from hitfinder.monitor.plot_update import CLASSIFIED_VERDICTS
from hitfinder.monitor.symmetry import are_cells_similar, find_space_group, symmetrize_cell

__all__ = ["CrystalStatistics"]

_MAX_CRYSTAL_FORMS = 12
_CELL_ESTIMATE_CRYSTALS = 64  # a form's reference cell is the median of this many crystals
_MAX_BINS = 64
_UNKNOWN_VERDICT_ROW = len(CLASSIFIED_VERDICTS)  # for frames without a verdict in frames.csv
_VERDICT_ROWS: dict[str | None, int] = {name: row for row, name in enumerate(CLASSIFIED_VERDICTS)}


@dataclass(eq=False)
class _CrystalForm:
    """The crystals that share a lattice type and a similar cell, and so can be merged."""

    lattice_key: tuple[str, str]
    first_crystal: Crystal
    cell: np.ndarray
    reflection_counter: ReflectionCounter | InputError
    cells: array = field(default_factory=lambda: array("d"))
    resolution_limits: array = field(default_factory=lambda: array("d"))

    @property
    def crystal_count(self) -> int:
        return len(self.cells) // 6

    def compute_median_cell(self) -> np.ndarray:
        return np.median(np.reshape(self.cells, (-1, 6)), 0)


class CrystalStatistics:
    """Accumulates indexed frames. `settings` give the symmetry and the completeness target."""

    def __init__(self, settings: MonitorSettings) -> None:
        self._settings = settings
        # One row per verdict: frames tried, frames indexed, crystals
        self._counts = np.zeros((_UNKNOWN_VERDICT_ROW + 1, 3), np.int64)
        self._cells = array("d")
        self._forms: list[_CrystalForm] = []

    def build_plot_data(
        self, verdict_counts: list[int], frames_per_s: float | None
    ) -> dict[str, Any]:
        """Return the statistics in the form that page/indexing.js draws.

        `verdict_counts` holds the run's hit, maybe and miss counts. `frames_per_s`, if known,
        converts the forecast from frames to time.
        """
        cells = np.reshape(self._cells, (-1, 6))
        plot_data: dict[str, Any] = {
            "rates": dict(
                zip((*map(str, CLASSIFIED_VERDICTS), "other"), self._counts.tolist(), strict=True)
            ),
            "crystals": len(cells),
            "cells": [_build_histogram(values) for values in cells.T if len(values)],
            "completeness": None,
            "outlook": "No frame has been indexed yet.",
        }
        if self._forms:
            try:
                plot_data |= self._build_completeness_data(
                    max(self._forms, key=_get_crystal_count), verdict_counts, frames_per_s
                )
            except InputError as error:
                plot_data |= {"outlook": f"No completeness: {error}.", "error": str(error)}
        return plot_data

    def add_frame(self, verdict: str | None, crystals: list[tuple[Crystal, np.ndarray]]) -> None:
        """Count a frame with `verdict`, and add its `crystals`, each with its Miller indices."""
        self._counts[_VERDICT_ROWS.get(verdict, _UNKNOWN_VERDICT_ROW)] += (
            1,
            bool(crystals),
            len(crystals),
        )
        for crystal, indices in crystals:
            form = self._get_crystal_form(crystal)
            self._cells.extend(crystal.cell)
            form.cells.extend(crystal.cell)
            if crystal.resolution_a > 0:
                form.resolution_limits.append(crystal.resolution_a)
            if form.crystal_count <= _CELL_ESTIMATE_CRYSTALS:
                form.cell = form.compute_median_cell()
            if isinstance(form.reflection_counter, ReflectionCounter):
                form.reflection_counter.add_reflections(indices)

    def _get_crystal_form(self, crystal: Crystal) -> _CrystalForm:
        """Return the most common form that matches `crystal`, or else add and return a new one.

        Adding a form may evict the rarest.
        """
        lattice_key, cell = (crystal.lattice, crystal.centering), np.array(crystal.cell)
        self._forms.sort(key=_get_crystal_count, reverse=True)
        for form in self._forms:
            if form.lattice_key == lattice_key and are_cells_similar(cell, form.cell):
                return form
        reflection_counter: ReflectionCounter | InputError
        try:
            reflection_counter = ReflectionCounter(
                find_space_group(self._settings.symmetry, crystal)
            )
        except InputError as error:  # raised only if this form becomes the most common
            reflection_counter = error
        if len(self._forms) >= _MAX_CRYSTAL_FORMS:  # evict the rarest, probably misindexed
            self._forms.remove(min(self._forms, key=_get_crystal_count))
        self._forms.append(_CrystalForm(lattice_key, crystal, cell, reflection_counter))
        return self._forms[-1]

    def _build_completeness_data(
        self, form: _CrystalForm, verdict_counts: list[int], frames_per_s: float | None
    ) -> dict[str, Any]:
        """Return the "completeness" and "outlook" entries of the plot data, for `form`.

        Raises InputError if the symmetry or resolution setting does not fit its crystals.
        """
        settings = self._settings
        if isinstance(form.reflection_counter, InputError):
            raise form.reflection_counter.with_traceback(None)
        if not (settings.resolution_a or form.resolution_limits):
            raise InputError("the stream states no resolution limits; give a resolution")
        resolution_a = settings.resolution_a or median(form.resolution_limits)
        cell = symmetrize_cell(form.compute_median_cell(), form.reflection_counter.group)
        shells = form.reflection_counter.compute_shells(cell, resolution_a)
        if not shells:
            raise InputError(f"the cell has no reflection to {resolution_a:g} Å; give a higher one")
        growth_factor = estimate_required_growth(
            shells, settings.completeness, settings.multiplicity
        )
        completeness = estimate_completeness(shells, settings.multiplicity)
        multiplicity_text = (
            f" at least {settings.multiplicity} times" if settings.multiplicity > 1 else ""
        )
        progress_text = f"{completeness:.1%} of the reflections to {resolution_a:.2f} Å"
        forecast = self._format_forecast(form, growth_factor, verdict_counts, frames_per_s)
        return {
            "completeness": {
                "symmetry": form.reflection_counter.group.hm,
                "laue_class": form.reflection_counter.group.laue_str(),
                "assumed": not settings.symmetry,
                "cell": cell.parameters,
                "crystals": form.crystal_count,
                "share": completeness,
                "missing_crystals": growth_factor
                and ceil(form.crystal_count * (growth_factor - 1)),
                "shells": [
                    (
                        shell.resolution_a,
                        shell.possible_count,
                        shell.measured_count,
                        shell.measurement_count,
                    )
                    for shell in shells
                ],
            },
            "outlook": f"{progress_text} are measured{multiplicity_text}. {forecast}",
        }

    def _format_forecast(
        self,
        form: _CrystalForm,
        growth_factor: float | None,
        verdict_counts: list[int],
        frames_per_s: float | None,
    ) -> str:
        """Return a sentence on the crystals, frames and time that the completeness target needs.

        `growth_factor` is the result of `estimate_required_growth` for `form`.
        """
        target = f"{100 * self._settings.completeness:g}%"
        if growth_factor is None:
            return f"{target} is out of reach: some are never measured. Try a lower resolution."
        if growth_factor == 1:
            return f"The target of {target} is reached."
        required_count = ceil(form.crystal_count * growth_factor)
        missing_count = required_count - form.crystal_count
        text = f"{target} takes about {_format_rounded(missing_count)} more crystals"
        # The expected crystal count once the indexer has processed every hit and maybe
        tried_counts, _, crystal_counts = self._counts[:2].T
        expected_count = float(
            np.maximum(verdict_counts[:2], tried_counts)
            @ (crystal_counts / np.maximum(tried_counts, 1))
        )
        expected_count *= form.crystal_count / (len(self._cells) // 6)
        if not expected_count or not sum(verdict_counts):
            return f"{text}."
        if expected_count >= required_count:
            return f"{text}, which the frames that wait for the indexer should hold."
        frame_count = (required_count / expected_count - 1) * sum(verdict_counts)
        duration_text = (
            f", or {_format_duration(frame_count / frames_per_s)} at {frames_per_s:,.4g} frames/s"
            if frames_per_s
            else ""
        )
        return f"{text}: {_format_rounded(frame_count)} more frames{duration_text}."


def _get_crystal_count(form: _CrystalForm) -> int:
    return form.crystal_count


def _build_histogram(values: np.ndarray) -> dict[str, Any]:
    """Return a histogram of `values` from their 1st to 99th percentile, which omits outliers."""
    low, median_value, high = np.quantile(values, (0.01, 0.5, 0.99), method="nearest")
    margin = max(0.1 * (high - low), 0.002 * median_value)
    counts, edges = np.histogram(
        values, min(8 + isqrt(len(values)), _MAX_BINS), (low - margin, high + margin)
    )
    return {"edges": edges.tolist(), "counts": counts.tolist(), "median": float(median_value)}


def _format_rounded(number: float) -> str:
    """Return `number` with two significant digits and thousands separators."""
    return f"{float(f'{ceil(number):.2g}'):,.0f}"


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
