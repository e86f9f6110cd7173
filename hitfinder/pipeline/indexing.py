"""Indexing classified frames, and refining the geometry on them as they arrive."""

from collections import deque
from dataclasses import replace
from functools import lru_cache, partial
from math import hypot

import numpy as np

from hitfinder.codec import decode
from hitfinder.config.detector import DetectorSettings
from hitfinder.detector import DetectorDescription, describe_detector
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Metadata
from hitfinder.frame import Candidates, Frame, Image, Judgement, Verdict
from hitfinder.indexing import (
    MIN_REFINEMENT_PEAKS,
    FrameCandidates,
    FramePixels,
    Indexer,
    IndexingContext,
    UnitCell,
    build_detector_model,
    count_peaks,
    create_unit_cell,
    describe_geometry_error,
    refine_geometry,
)

__all__ = [
    "REFINEMENT_FRAMES",
    "OnlineRefiner",
    "add_lattices",
    "compile_indexing_kernels",
    "create_indexing_context",
    "describe_geometry",
    "get_indexer",
    "get_learned_centre",
    "refine_context",
    "select_for_refinement",
]

REFINEMENT_FRAMES = 60
_MAX_REFINEMENT_CANDIDATES = 500
_WARNING_BEAM_OFFSET_PX = 4.0  # shadows can put the learned centre off by two or three pixels


@lru_cache(8)
def get_indexer(indexing: IndexingContext) -> Indexer:
    return Indexer(indexing.cell, indexing.detector, indexing.refinement)


def compile_indexing_kernels() -> None:
    """Compile or load the kernels for uint16 pixels. Other types add two on first use."""
    metadata = Metadata(beam_px=(1, 1), pixel_m=1e-4)
    description = describe_detector((2, 2), np.dtype("u2"), metadata, DetectorSettings())
    cell = create_unit_cell((50, 50, 50, 90, 90, 90), "cubic")
    Indexer(cell, build_detector_model(description)).compile_kernels(description.setup.dtype)


def add_lattices(
    judgement: Judgement,
    candidates: Candidates,
    frame: Frame,
    image: Image,
    indexing: IndexingContext,
) -> Judgement:
    """Return `judgement` with the lattices in `candidates` and `image`. They overrule a miss."""
    lattices = get_indexer(indexing).index_frame(
        FrameCandidates(candidates.spots, frame.fields), partial(_load_pixels, image, candidates)
    )
    if lattices and judgement.verdict == Verdict.MISS:
        return replace(judgement, verdict=Verdict.MAYBE, reason="lattice", lattices=lattices)
    return replace(judgement, lattices=lattices)


def create_indexing_context(cell: UnitCell, description: DetectorDescription) -> IndexingContext:
    """Return the unrefined context. Raises InputError if `description` lacks the geometry."""
    return IndexingContext(cell, build_detector_model(description))


def select_for_refinement(candidates: Candidates | None, frame: Frame) -> FrameCandidates | None:
    """Return what geometry refinement needs of `frame`, or None if it has too few peaks."""
    if candidates is None or len(candidates.spots) < MIN_REFINEMENT_PEAKS:
        return None
    selected = FrameCandidates(candidates.spots[:_MAX_REFINEMENT_CANDIDATES], dict(frame.fields))
    return selected if count_peaks(selected) >= MIN_REFINEMENT_PEAKS else None


def get_learned_centre(context: Context) -> tuple[float, float] | None:
    """Return the learned beam centre in pixels from the given one; None if either is unknown.

    The background's centre is preferred: that of rings is sought only within a few pixels.
    """
    calibration = context.calibration
    if not (calibration and context.setup.beam_known):
        return None
    return calibration.background_beam_px or calibration.beam_px


def refine_context(
    indexing: IndexingContext, frames: list[FrameCandidates], context: Context
) -> IndexingContext | None:
    """Return `indexing` refined on `frames`, from the centre in `context`; None if none indexes."""
    beam_px = get_learned_centre(context)
    previous = indexing.refinement if indexing.refinement.lattice_count else None
    refinement = refine_geometry(indexing.cell, indexing.detector, frames, beam_px, previous)
    return replace(indexing, refinement=refinement) if refinement else None


def describe_geometry(context: Context, indexing: IndexingContext | None) -> str | None:
    """Return a warning if `indexing`, or else `context`, contradicts the given geometry."""
    if indexing and indexing.refinement.lattice_count:
        return describe_geometry_error(indexing.refinement, indexing.detector)
    beam_px = get_learned_centre(context)
    if not beam_px or hypot(*beam_px) < _WARNING_BEAM_OFFSET_PX:
        return None
    return (
        "The given geometry may be off: the scattering puts the beam centre at "
        f"x = {beam_px[0]:+.1f} and y = {beam_px[1]:+.1f} pixels from the given one."
    )


class OnlineRefiner:
    """Keeps the latest strong frames, and refines after `first_count`, then ever more rarely."""

    def __init__(self, first_count: int) -> None:
        self._frames: deque[FrameCandidates] = deque(maxlen=REFINEMENT_FRAMES)
        self._frame_count, self._due_count = 0, first_count

    @property
    def is_due(self) -> bool:
        return self._frame_count >= self._due_count

    def add_frame(self, frame: FrameCandidates) -> None:
        self._frames.append(frame)
        self._frame_count += 1

    def take_frames(self) -> list[FrameCandidates]:
        """Return the frames for `refine_context`, and schedule the next refinement."""
        self._due_count = self._frame_count + min(2 * self._frame_count, REFINEMENT_FRAMES)
        return list(self._frames)

    def record_failure(self) -> None:
        """Wait longer, since a search that fails, as with a wrong cell, takes seconds."""
        self._due_count = max(self._due_count, 3 * self._frame_count)


def _load_pixels(image: Image, candidates: Candidates) -> FramePixels:
    low, high, gain, offset = candidates.scale
    return FramePixels(decode(image), candidates.is_good, (low, high), gain, offset)
