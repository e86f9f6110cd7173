"""Indexing with a known unit cell, and refinement of the geometry on the lattices."""

from hitfinder.indexing.cell_file import format_cell_file, read_cell_file
from hitfinder.indexing.context import IndexingContext
from hitfinder.indexing.crystfel import (
    format_refined_geometry,
    format_solution_line,
    list_indexamajig_options,
)
from hitfinder.indexing.detector_model import DetectorModel, build_detector_model
from hitfinder.indexing.geometry_refinement import (
    MIN_REFINEMENT_PEAKS,
    count_peaks,
    describe_geometry_error,
    refine_geometry,
)
from hitfinder.indexing.indexer import Indexer
from hitfinder.indexing.records import (
    MAX_LATTICES,
    REFLECTION_DTYPE,
    FrameCandidates,
    FramePixels,
    Lattice,
    Refinement,
)
from hitfinder.indexing.unit_cell import UnitCell, create_unit_cell

__all__ = [
    "MAX_LATTICES",
    "MIN_REFINEMENT_PEAKS",
    "REFLECTION_DTYPE",
    "DetectorModel",
    "FrameCandidates",
    "FramePixels",
    "Indexer",
    "IndexingContext",
    "Lattice",
    "Refinement",
    "UnitCell",
    "build_detector_model",
    "count_peaks",
    "create_unit_cell",
    "describe_geometry_error",
    "format_cell_file",
    "format_refined_geometry",
    "format_solution_line",
    "list_indexamajig_options",
    "read_cell_file",
    "refine_geometry",
]
