"""Finds the lattices of a known cell in one frame."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hitfinder.indexing import layout
from hitfinder.indexing.detector_model import DetectorModel
from hitfinder.indexing.fit import mark_explained_spots
from hitfinder.indexing.layout import SPOT_LENGTH
from hitfinder.indexing.pixel_analysis import PixelAnalysis
from hitfinder.indexing.projection import (
    find_length_limit,
    map_to_reciprocal_space,
    predict_positions,
)
from hitfinder.indexing.records import (
    MAX_LATTICES,
    REFLECTION_DTYPE,
    FrameCandidates,
    FramePixels,
    Lattice,
    PixelLoader,
    Refinement,
)
from hitfinder.indexing.solver import (
    CONCLUSIVE_SIGNIFICANCE,
    MAX_ORIENTATIONS,
    MIN_SIGNIFICANCE,
    Fit,
    Priors,
    Solver,
    count_confident_spots,
)
from hitfinder.indexing.unit_cell import UnitCell, build_cell_tables

__all__ = ["MAX_FIT_SPOTS", "Indexer"]

_MIN_PROBABILITY, _MIN_WEIGHT = 0.005, 0.03  # of a candidate that is used at all
_MIN_CONFIDENCE = 0.25  # the sum of squared probabilities below which a frame is not searched
_FEW_SPOTS = 7  # expected; with fewer, the pixels are searched for fainter candidates
_MIN_SPOT_COUNT, MAX_FIT_SPOTS = 3, 200
_MAX_SEARCHED_LATTICES = 8  # they are not found in order of strength
_MAX_UNEXPLAINED_MARGIN = 35.0  # each peak that no lattice explains raises the threshold by 1
_EXPLAINED_SIGMAS = 8.0
_MAX_STRAIN = 0.05
_MAX_PREDICTIONS = 100_000


class Indexer:
    """Immutable, and safe to share between threads. Its results depend only on its arguments."""

    def __init__(
        self,
        cell: UnitCell,
        detector: DetectorModel,
        refinement: Refinement | None = None,
        priors: Priors | None = None,
        max_orientations: float = MAX_ORIENTATIONS,
    ) -> None:
        self.cell, self.detector = cell, detector
        self.refinement = refinement = refinement or Refinement()
        mean_cell = cell.replace_parameters(refinement.cell_parameters or cell.parameters)
        noise = refinement.position_error_px, refinement.excitation_width
        self.solver = Solver(
            build_cell_tables(mean_cell), noise, priors or Priors(), max_orientations
        )

    def index_frame(
        self, frame: FrameCandidates, load_pixels: PixelLoader | None = None
    ) -> tuple[Lattice, ...]:
        """Return the significant lattices of `frame`: up to five, those with the most spots first.

        `load_pixels` is called at most once, and only if the candidates alone leave doubt.
        """
        lattices = map(self._create_lattice, self.find_fits(frame, load_pixels))
        return tuple(sorted(lattices, key=lambda lattice: -lattice.spot_count)[:MAX_LATTICES])

    def compile_kernels(self, dtype: np.dtype) -> None:
        """Compile or load every kernel, for pixels of `dtype`, so that no frame waits for that."""
        placement = (0.0, 0.0, 0.1, 1e-4, 1.0)
        candidates = np.array([[0, 0, 0, 9, 1], [40, 0, 0, 9, 1], [0, 40, 0, 9, 1]], float)
        spots = map_to_reciprocal_space(candidates, self.detector.panels, placement)
        spots[:, :3], spots[:, SPOT_LENGTH] = 0.02 * np.eye(3), 0.02
        self.solver.search_orientations(spots, 3.0)
        self.solver.fit_anchor_pair(spots, (0, 1), 3.0)
        fit = self.solver.fit_rotation(spots, np.arange(3), np.eye(3), 1)
        mark_explained_spots(spots, fit.basis, fit.noise, _EXPLAINED_SIGMAS)
        blank = FramePixels(np.zeros((1, 1), dtype), np.ones((1, 1), bool), (0, 1), 1, 0)
        detector = replace(self.detector, shape=(1, 1), panels=self.detector.panels[:0])
        analysis = PixelAnalysis(detector, placement, 1e5, fit.noise[1], lambda: blank)
        analysis.add_evidence([fit], analysis.add_faint_candidates(candidates))

    def find_fits(
        self,
        frame: FrameCandidates,
        load_pixels: PixelLoader | None = None,
        max_count: int = _MAX_SEARCHED_LATTICES,
    ) -> list[Fit]:
        """Return up to `max_count` of the fits behind `index_frame`, for geometry refinement."""
        probabilities = frame.candidates["probability"]
        if probabilities @ probabilities < _MIN_CONFIDENCE:
            return []
        placement = self.detector.get_placement(frame.fields, self.refinement)
        if placement is None:
            return []
        candidates = _tabulate_candidates(frame.candidates, len(self.detector.panels))
        analysis = load_pixels and PixelAnalysis(
            self.detector,
            placement,
            self.solver.tables.volume,
            self.refinement.excitation_width,
            load_pixels,
        )
        expected_count = float(candidates[:, 4] @ candidates[:, 4])
        if analysis and expected_count < _FEW_SPOTS:
            candidates = analysis.add_faint_candidates(candidates)
        spots = map_to_reciprocal_space(candidates, self.detector.panels, placement)
        fits: list[Fit] = []
        while len(fits) < max_count and len(spots) >= _MIN_SPOT_COUNT:
            # What a lattice leaves over is mostly noise, unless there is much of it.
            if fits and (expected_count := count_confident_spots(spots)) < _MIN_SPOT_COUNT:
                break
            hypotheses = self.solver.search_orientations(spots[:MAX_FIT_SPOTS], expected_count)
            best = hypotheses[0] if hypotheses else None
            if best and best.significance < CONCLUSIVE_SIGNIFICANCE and analysis:
                best = analysis.add_evidence(hypotheses, candidates)
            if not best or best.significance < MIN_SIGNIFICANCE:
                break
            if abs(best.parameters[layout.STRAIN :]).max() > _MAX_STRAIN:
                break
            fits.append(best)
            is_explained = mark_explained_spots(spots, best.basis, best.noise, _EXPLAINED_SIGMAS)
            is_explained[best.matched_indices] = True
            spots = spots[~is_explained]
        # Spots of a crystal with another cell are not random, and match more often than chance.
        unexplained_count = count_confident_spots(spots) - _MIN_SPOT_COUNT if fits else 0
        margin = min(max(unexplained_count, 0), _MAX_UNEXPLAINED_MARGIN)
        fits = [fit for fit in fits if fit.significance >= MIN_SIGNIFICANCE + margin]
        return [fit for fit in fits if not any(_is_redundant(fit, other) for other in fits)]

    def predict_reflections(
        self,
        lattice: Lattice,
        fields: Mapping[str, int | float | str],
        resolution_a: float | None = None,
    ) -> np.ndarray:
        """Return the reflections that `lattice` puts on the panels of a frame with `fields`.

        They are within two sigmas of the Ewald sphere, and reach `resolution_a`, by default the
        lattice's own. Indices are those of the conventional cell. Masks are not applied.
        """
        own_geometry = Refinement(lattice.shift_m, lattice.distance_offset_m)
        placement = self.detector.get_placement(fields, own_geometry)
        if placement is None:
            return np.empty(0, REFLECTION_DTYPE)
        to_conventional = self.solver.tables.to_conventional
        basis = np.linalg.solve(to_conventional, np.array(lattice.basis) / 10)
        max_length = min(
            1 / (resolution_a or lattice.resolution_a),
            2 / placement[4],
            find_length_limit(
                _MAX_PREDICTIONS, 2 * lattice.excitation_width, self.solver.tables.volume
            ),
        )
        predictions = predict_positions(
            basis,
            self.detector.panels,
            placement,
            max_length,
            lattice.excitation_width,
            2.0,
        )
        indices = predictions[:, layout.PREDICTED_INDICES :] @ np.linalg.inv(to_conventional)
        reflections = np.empty(len(predictions), REFLECTION_DTYPE)
        reflections["h"], reflections["k"], reflections["l"] = np.rint(indices).T
        reflections["fs"] = predictions[:, layout.PREDICTED_FS]
        reflections["ss"] = predictions[:, layout.PREDICTED_SS]
        reflections["resolution_a"] = 1 / predictions[:, layout.PREDICTED_LENGTH]
        return reflections

    def _create_lattice(self, fit: Fit) -> Lattice:
        """Return `fit` as a Lattice in the conventional cell, with the refined offsets."""
        a, b, c = map(tuple, (10 * self.solver.tables.to_conventional @ fit.basis).tolist())
        lengths = sorted(fit.spots[fit.matched_indices, SPOT_LENGTH].tolist())
        shift_x, shift_y = fit.get_shift_m(self.detector.pixel_m)
        return Lattice(
            (a, b, c),
            (self.refinement.shift_m[0] + shift_x, self.refinement.shift_m[1] + shift_y),
            self.refinement.distance_offset_m,
            fit.significance,
            len(lengths),
            1 / lengths[int(0.95 * (len(lengths) - 1) + 0.5)],
            fit.noise[1],
        )


def _is_redundant(fit: Fit, other: Fit) -> bool:
    """Return True if `other` is stronger, and explains most of the spots of `fit`."""
    if other.significance <= fit.significance:
        return False
    spots = fit.spots[fit.matched_indices]
    return bool(
        mark_explained_spots(spots, other.basis, other.noise, _EXPLAINED_SIGMAS).mean() > 0.6
    )


def _tabulate_candidates(candidates: np.ndarray, panel_count: int) -> np.ndarray:
    """Return rows of fs, ss, panel, SNR and weight for the usable `candidates`, the best first."""
    table = np.empty((len(candidates), 5))
    for column, name in enumerate(("fs", "ss", "panel", "snr", "probability")):
        table[:, column] = candidates[name]
    if not 0 <= table[:, 2].min() <= table[:, 2].max() < panel_count:  # kernels check no bounds
        raise ValueError(f"a candidate's panel is not in the range 0 to {panel_count - 1}")
    table = table[(table[:, 4] >= _MIN_PROBABILITY) & np.isfinite(table.sum(1))]
    table[:, 4] = np.minimum(table[:, 4] + _MIN_WEIGHT, 1)
    return table[np.argsort(table[:, 4] < 0.5, kind="stable")]
