"""The totals and counters of an output directory, which persist between its runs."""

from typing import Any

from msgspec import Struct, field

from hitfinder.indexing import Refinement, UnitCell
from hitfinder.store import FORMAT
from hitfinder.totals import RunTotals

__all__ = ["ReplayIdentity", "RunState", "SolutionSet"]


class ReplayIdentity(Struct, frozen=True):
    """What a replay was started with. `model_name` and `version` appear only in messages."""

    input_hash: str
    model_hash: str
    model_name: str
    version: str  # of hitfinder
    settings: dict[str, Any]  # by `section.key`


class SolutionSet(Struct):
    """A solution file, with the geometry file and the cell file that all of its lines suit."""

    suffix: str  # of the stems of the three files
    list_name: str  # of the frames that it refers to
    cell: UnitCell
    refinement: Refinement
    pixel_m: float
    distance_m: float  # the given one
    is_frozen: bool = False  # its geometry file no longer changes


class RunState(Struct):
    """The contents of .hitfinder/ledger.json."""

    format: int = FORMAT
    totals: RunTotals = field(default_factory=RunTotals)
    log_bytes: int = 0  # how much of frames.csv the totals cover
    job: str = ""  # "live" or "replay"; in a replay by 0.1.0, a hash of its inputs and settings
    counters: dict[str, int] = field(default_factory=dict)
    listings: dict[str, str] = field(default_factory=dict)  # a layout's hash -> its stem
    replay: ReplayIdentity | None = None
    solution_sets: list[SolutionSet] = []  # the most recently registered of each list last
