"""Refines the beam centre, the distance and the mean cell on a sample of frames."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from hitfinder.indexing.detector_model import DetectorModel
from hitfinder.indexing.indexer import MAX_FIT_SPOTS, Indexer
from hitfinder.indexing.layout import DISTANCE, SHIFT, SPOT_WEIGHT, STRAIN
from hitfinder.indexing.records import FrameCandidates, Refinement
from hitfinder.indexing.solver import Fit, Priors
from hitfinder.indexing.unit_cell import UnitCell, build_cell_tables, compute_cell_parameters

__all__ = ["MIN_REFINEMENT_PEAKS", "count_peaks", "describe_geometry_error", "refine_geometry"]

MIN_REFINEMENT_PEAKS = 8  # frames with fewer are not used
_MIN_CERTAIN_PEAKS = 16  # fewer may all be hot pixels, before those are learned
_WARNING_SHIFT_PX, _WARNING_DISTANCE = 1.0, 0.005
_MAX_FRAMES, _PROBE_FRAMES = 60, 6

# Each start is tried with loose priors, and then drawn in with ever tighter ones. The priors and
# the steps between starts shrink where spots are closer than _SPARSE_SPACING_PX.
_LOOSE_SIGMAS, _MEDIUM_SIGMAS = (1.2, 0.008, 0.01), (0.6, 0.003, 0.007)  # as in `Priors`
_SPARSE_SPACING_PX = 9.0
_MAX_PROBE_ORIENTATIONS = 2e5
_FINAL_PRIORS = Priors(distance=5e-4)
_CENTRE_STEP_PX, _CENTRE_STEP_COUNT = 3.5, 3
_DISTANCE_STEP, _DISTANCE_STEP_COUNT = 0.025, 2
_MIN_PROBE_SIGNIFICANCE = 20.0
_MIN_EXPLAINED_SHARE, _GOOD_PREVIOUS_SHARE, _GOOD_EXPLAINED_SHARE = 0.25, 0.6, 0.8

# The cell's scale and the distance are nearly interchangeable. The file's scale is kept unless the
# curvature of the Ewald sphere contradicts it by this much, and by this many sigmas.
_MIN_SCALE_CHANGE, _MIN_SCALE_SIGMAS = 0.004, 3.0
_SHARED_SIGMAS = (10.0, 10.0, 0.05, 0.02, 0.01, 0.01, 0.01, 0.01, 0.01)  # priors from SHIFT on


def count_peaks(frame: FrameCandidates) -> int:
    return int((frame.candidates["probability"] > 0.5).sum())


def describe_geometry_error(refinement: Refinement, detector: DetectorModel) -> str | None:
    """Return a warning of how far the given geometry is off, or None where that is harmless."""
    beam_x, beam_y = (-shift / detector.pixel_m for shift in refinement.shift_m)
    distance_error = refinement.distance_offset_m / (detector.distance_m or math.inf)
    # The cells of a few crystals can differ from the file's by chance, which mimics a distance.
    limit = max(_WARNING_DISTANCE, 0.015 / math.sqrt(refinement.lattice_count or 1))
    if math.hypot(beam_x, beam_y) < _WARNING_SHIFT_PX and abs(distance_error) < limit:
        return None
    return (
        f"The given geometry is off: {refinement.lattice_count} lattices put the beam centre at "
        f"x = {beam_x:+.1f} and y = {beam_y:+.1f} pixels from the given one, and change the "
        f"distance by {1e3 * refinement.distance_offset_m:+.2f} mm ({distance_error:+.1%})."
    )


def refine_geometry(
    cell: UnitCell,
    detector: DetectorModel,
    frames: Sequence[FrameCandidates],
    beam_px: tuple[float, float] | None = None,
    previous: Refinement | None = None,
) -> Refinement | None:
    """Return the refinement that the strongest of `frames` give, or None if they do not index.

    The search starts from `previous`, from `beam_px` (the learned centre, in pixels in the panels'
    laboratory frame) and from the given geometry, then from a grid of centres and distances.
    """
    strong = [frame for frame in frames if count_peaks(frame) >= MIN_REFINEMENT_PEAKS]
    placements = [detector.get_placement(frame.fields, Refinement()) for frame in strong]
    if not any(placements):
        return None
    # Beyond a hundred peaks, more usually mean several lattices, which are harder to start from.
    strong.sort(key=lambda frame: abs(math.log(count_peaks(frame) / 100)))
    _, _, distance_m, pixel_m, wavelength_a = np.median(list(filter(None, placements)), 0).tolist()
    volume = build_cell_tables(cell).volume
    spacing_px = volume ** (-1 / 3) * wavelength_a * distance_m / pixel_m
    problem = _Problem(cell, detector, distance_m, volume, min(spacing_px / _SPARSE_SPACING_PX, 1))
    start = problem.find_start(strong[:_PROBE_FRAMES], beam_px, previous)
    if start is None:
        return None
    return problem.iterate(start, strong[:_MAX_FRAMES], (_FINAL_PRIORS, _FINAL_PRIORS))


@dataclass(frozen=True, slots=True)
class _Problem:
    cell: UnitCell
    detector: DetectorModel
    distance_m: float
    file_volume: float
    step_scale: float

    def find_start(
        self,
        frames: Sequence[FrameCandidates],
        beam_px: tuple[float, float] | None,
        previous: Refinement | None,
    ) -> Refinement | None:
        """Return the refinement, over all starts, whose lattices are the most significant.

        A centre that is off by about one spot spacing also indexes a part of most frames. So only a
        start that explains nearly every spot ends the search early.
        """
        best, best_significance = None, 0.0
        stages = [
            Priors(*(self.step_scale * sigma for sigma in sigmas))
            for sigmas in (_LOOSE_SIGMAS, _MEDIUM_SIGMAS)
        ]
        for start in self._list_starts(beam_px, previous):
            result = self.iterate(start, frames, stages)
            if result is None:
                continue
            indexer = Indexer(self.cell, self.detector, result, None, _MAX_PROBE_ORIENTATIONS)
            fits = [indexer.find_fits(frame) for frame in frames]
            significance = sum(frame_fits[0].significance for frame_fits in fits if frame_fits)
            share = _measure_explained_share(frames, fits)
            if share > _MIN_EXPLAINED_SHARE and significance > best_significance:
                best, best_significance = result, significance
                if share > (_GOOD_PREVIOUS_SHARE if start is previous else _GOOD_EXPLAINED_SHARE):
                    break
        return best

    def iterate(
        self, refinement: Refinement, frames: Sequence[FrameCandidates], stages: Sequence[Priors]
    ) -> Refinement | None:
        """Index `frames` and update `refinement`, once for each of `stages`."""
        for priors in stages:
            indexer = Indexer(self.cell, self.detector, refinement, priors, _MAX_PROBE_ORIENTATIONS)
            fits = []
            for frame_count, frame in enumerate(frames, 1):
                found = indexer.find_fits(frame, max_count=1)
                fits += [fit for fit in found if fit.significance > _MIN_PROBE_SIGNIFICANCE]
                if priors is not _FINAL_PRIORS and frame_count == 3 and not fits:
                    break
            if not fits:
                return None
            refinement = self._combine_fits(indexer, fits, is_final=priors is _FINAL_PRIORS)
        return refinement

    def _list_starts(
        self, beam_px: tuple[float, float] | None, previous: Refinement | None
    ) -> Iterator[Refinement]:
        """Yield initial refinements: `previous`, then a grid of centres and distances.

        The grid is around `beam_px` or the geometry's centre, and its nearest points come first.
        """
        if previous:
            yield previous
        centres = [(0.0, 0.0)]
        if beam_px and math.hypot(*beam_px) > 1:
            centres.insert(0, (-beam_px[0], -beam_px[1]))
        starts = [(0.0, x, y, 0) for x, y in centres]
        grid_centres = centres[: 2 if math.hypot(*centres[0]) > _CENTRE_STEP_PX else 1]
        centre_steps = range(-_CENTRE_STEP_COUNT, _CENTRE_STEP_COUNT + 1)
        distance_steps = range(-_DISTANCE_STEP_COUNT, _DISTANCE_STEP_COUNT + 1)
        step_px, step_m = _CENTRE_STEP_PX, _DISTANCE_STEP * self.distance_m
        step_px, step_m = self.step_scale * step_px, self.step_scale * step_m
        for i, j, k in product(centre_steps, centre_steps, distance_steps):
            if (i or j or k) and (remoteness := i * i + j * j + 2.5 * k * k) <= 11:
                rank = remoteness if i or j else 0.1 * abs(k)
                starts += [(rank, x + i * step_px, y + j * step_px, k) for x, y in grid_centres]
        pixel_m = self.detector.pixel_m
        for _, x, y, k in sorted(starts, key=lambda start: start[0]):
            yield Refinement((x * pixel_m, y * pixel_m), k * step_m)

    def _combine_fits(self, indexer: Indexer, fits: list[Fit], is_final: bool) -> Refinement:
        """Return the indexer's refinement, moved by what `fits` have in common."""
        current, tables = indexer.refinement, indexer.solver.tables
        change, covariance = _solve_shared_parameters(indexer.solver.prior_sigmas, fits)
        scale_index = STRAIN - SHIFT
        # The strain is in reciprocal space, so this one would restore the file's volume.
        excess = change[scale_index] - (1 - (self.file_volume / tables.volume) ** (1 / 3))
        sigma = math.sqrt(covariance[scale_index, scale_index])
        if abs(excess) < max(_MIN_SCALE_CHANGE, _MIN_SCALE_SIGMAS * sigma):
            change -= covariance[scale_index] / sigma**2 * excess
        strain = np.tensordot(change[scale_index:], tables.strains, 1)
        basis = tables.to_conventional @ tables.basis @ np.linalg.inv(np.eye(3) - strain)
        shift_x, shift_y = (current.shift_m + change[:2] * self.detector.pixel_m).tolist()
        distance_m = (self.distance_m + current.distance_offset_m) * (1 + change[DISTANCE - SHIFT])
        refined = replace(
            current,
            shift_m=(shift_x, shift_y),
            distance_offset_m=float(distance_m - self.distance_m),
            cell_parameters=compute_cell_parameters(basis),
            lattice_count=len(fits),
        )
        if not is_final:
            return refined
        position_error, excitation_width = np.median([fit.noise for fit in fits], 0).tolist()
        return replace(
            refined,
            position_error_px=min(max(position_error, 0.2), 3.0),
            excitation_width=min(max(excitation_width, 1e-4), 5e-3),
        )


def _measure_explained_share(frames: Sequence[FrameCandidates], fits: list[list[Fit]]) -> float:
    """Return the share of the peaks of all `frames` that the `fits` of each explain."""
    explained_count = peak_count = 0
    for frame, frame_fits in zip(frames, fits, strict=True):
        is_doubtful = not frame_fits and count_peaks(frame) < _MIN_CERTAIN_PEAKS
        own_count = 0 if is_doubtful else min(count_peaks(frame), MAX_FIT_SPOTS)
        matches = (fit.spots[fit.matched_indices, SPOT_WEIGHT] > 0.5 for fit in frame_fits)
        explained_count += min(sum(int(is_peak.sum()) for is_peak in matches), own_count)
        peak_count += own_count
    return explained_count / max(peak_count, 1)


def _solve_shared_parameters(
    prior_sigmas: np.ndarray, fits: list[Fit]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of the parameters from SHIFT on over the crystals, and its covariance.

    Each fit had a prior of mean zero and width `prior_sigmas`. Its posterior therefore gives, in
    closed form, its likelihood for any other mean. Fits that disagree with the rest lose weight.
    """
    sigmas = prior_sigmas[SHIFT:]
    values = np.array([fit.parameters[SHIFT:] for fit in fits]) / sigmas
    covariances = np.array([fit.covariance[SHIFT:, SHIFT:] for fit in fits])
    information = np.eye(len(sigmas)) - covariances / np.outer(sigmas, sigmas)
    shared_prior = np.diag((sigmas / _SHARED_SIGMAS[: len(sigmas)]) ** 2)
    deviations = values - np.median(values, 0)
    for _ in range(4):
        weights = 1 / (1 + (deviations**2).sum(1) / 16) ** 2
        covariance = np.linalg.inv(np.tensordot(weights, information, 1) + shared_prior)
        mean = covariance @ (weights @ values)
        deviations = values - information @ mean
    return mean * sigmas, covariance * np.outer(sigmas, sigmas)
