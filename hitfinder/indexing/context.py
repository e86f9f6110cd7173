"""Everything besides a frame that its lattices depend on."""

from dataclasses import dataclass, field

from hitfinder.indexing.detector_model import DetectorModel
from hitfinder.indexing.records import Refinement
from hitfinder.indexing.unit_cell import UnitCell

__all__ = ["IndexingContext"]


@dataclass(frozen=True, slots=True, eq=False)
class IndexingContext:
    """Immutable. An indexer is cached for each instance, so reuse it across frames."""

    cell: UnitCell
    detector: DetectorModel
    refinement: Refinement = field(default_factory=Refinement)
