"""The audit of the veto: which of hitfinder's misses did CrystFEL index?"""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase
from math import ceil, inf
from pathlib import Path, PurePath

import numpy as np

from hitfinder.errors import InputError
from hitfinder.frame import Verdict
from hitfinder.monitor.crystfel_stream import Chunk, StreamReader
from hitfinder.monitor.frame_lookup import FrameLookup, LoggedFrame

__all__ = ["AuditResult", "AuditState", "IndexedMiss", "VetoAudit"]

_MAX_LISTED_MISSES, _MAX_PRINTED_MISSES = 1000, 10
_MAX_REFERENCE_CELLS = 2000
_MIN_REFERENCE_CELLS = 3  # fewer cannot show which cell is the sample's
_MIN_CELL_FRACTION = 0.05  # of the reference cells must match a lattice that is the sample's
_CELL_TOLERANCES = np.array([0.03, 0.03, 0.03, 0.06])  # relative: reduced edges, and volume
_MIN_CONTROL_HITS = 10  # if none of this many hits is indexed, the indexer is not working
_CATEGORIES = ("hit", "maybe", "miss, stored", "miss, discarded", "unclassified", "corrupt")


class AuditState(StrEnum):
    FAILED = "failed"  # a miss holds a crystal
    INCONCLUSIVE = "inconclusive"  # no crystal was found, but the search could not have shown one
    PASSED = "passed"


@dataclass(frozen=True, slots=True)
class IndexedMiss:
    """A miss in which the indexer found a lattice."""

    row: dict[str, str]  # its cells in frames.csv, by column name
    location: str  # the file and event, as the stream names them
    cell: tuple[float, ...]  # lengths in ångström, then angles in degrees
    is_sample_cell: bool  # False if the cell is unlike the other frames', and so probably false


@dataclass(frozen=True, slots=True)
class AuditResult:
    state: AuditState
    message: str
    streams: list[str]
    counts: dict[str, tuple[int, int]]  # frames searched and indexed, by hitfinder's verdict
    indexed_misses: list[IndexedMiss]  # at most 1,000, those with the sample's cell first
    unlisted_count: int  # the indexed misses beyond those

    def format_lines(self) -> list[str]:
        """Return the message and the first misses with crystals, as lines for the terminal."""
        crystals = [miss for miss in self.indexed_misses if miss.is_sample_cell]
        lines = [
            f"  index {miss.row.get('index')}, series {miss.row.get('series')}, event "
            f"{miss.row.get('event')}: {miss.location}"
            for miss in crystals[:_MAX_PRINTED_MISSES]
        ]
        if len(crystals) > len(lines):
            lines.append("  The report lists more.")
        return [self.message, *lines]


@dataclass(slots=True)
class _FrameResult:
    """What all streams together say about one frame."""

    is_independent: bool = False  # it was searched with peaks that are not hitfinder's
    location: str = ""
    cells: list[tuple[tuple[float, ...], np.ndarray]] = field(default_factory=list)  # and reduced
    has_reference_cell: bool = False  # the indexer accepted only the sample's cell


class VetoAudit:
    """Compares CrystFEL streams, which may be growing, with the verdicts in `directory`.

    It reads every misses*.stream there, and `main_stream`, which defaults to hits.stream. A frame
    that is in several streams counts once. It is not thread-safe.
    """

    def __init__(self, directory: Path, main_stream: Path | None, lookup: FrameLookup) -> None:
        self._directory = directory
        self._main_stream = main_stream
        self._lookup = lookup
        self._reset_state()

    def _reset_state(self) -> None:
        self._readers: dict[Path, StreamReader] = {}
        self._errors: dict[Path, str] = {}
        self._misses: dict[LoggedFrame, _FrameResult] = {}
        self._is_indexed: dict[LoggedFrame, bool] = {}  # of every searched frame
        self._kept_cells: deque[np.ndarray] = deque(maxlen=_MAX_REFERENCE_CELLS)
        self._unmatched_count = self._unmatched_indexed_count = 0
        self._first_unmatched_location = ""
        self._is_at_end = False

    def read_new_chunks(self, timeout_s: float = inf) -> bool:
        """Read to the end of every stream, or for about `timeout_s`.

        Return True if the result of `build_result` may have changed.
        """
        if has_changed := any(reader.is_replaced() for reader in self._readers.values()):
            self._reset_state()
        deadline, previous_state = time.monotonic() + timeout_s, (self._is_at_end, self._errors)
        self._is_at_end, self._errors = True, {}
        for path in self._find_streams():
            reader = self._readers.setdefault(path, StreamReader(path))
            try:
                while time.monotonic() < deadline:
                    if self._lookup.read_block():
                        continue
                    if (chunks := reader.read_chunks()) is None:
                        break
                    for chunk in chunks:
                        self._add_chunk(chunk)
                    has_changed = True
                else:
                    self._is_at_end = False
            except InputError as error:
                self._errors[path] = str(error)
        return has_changed or previous_state != (self._is_at_end, self._errors)

    def build_result(self, miss_count: int) -> AuditResult | None:
        """Return the result so far for a run with `miss_count` misses, or None without a stream."""
        if not self._readers:
            return None
        searched_counts = Counter(map(_get_category, self._is_indexed))
        indexed_counts = Counter(
            _get_category(frame) for frame, is_indexed in self._is_indexed.items() if is_indexed
        )
        counts = {
            category: (searched_counts[category], indexed_counts[category])
            for category in _CATEGORIES
            if searched_counts[category]
        }
        if self._unmatched_count:
            counts["not matched"] = self._unmatched_count, self._unmatched_indexed_count
        lattices = self._check_cells()
        crystal_frames = [frame for frame, _, is_sample_cell in lattices if is_sample_cell]
        if crystal_frames:
            state, message = AuditState.FAILED, self._describe_failure(crystal_frames, miss_count)
        elif limitation := self._find_limitation(counts, len(lattices)):
            state, message = AuditState.INCONCLUSIVE, f"The audit is inconclusive: {limitation}."
        else:
            state, message = AuditState.PASSED, self._describe_pass(miss_count)
        message = message.encode(errors="replace").decode()  # a path need not be valid Unicode
        listed_misses = [
            IndexedMiss(self._lookup.read_row(frame), self._misses[frame].location, cell, is_sample)
            for frame, cell, is_sample in lattices[:_MAX_LISTED_MISSES]
        ]
        streams = list(map(str, self._readers))
        unlisted_count = len(lattices) - len(listed_misses)
        return AuditResult(state, message, streams, counts, listed_misses, unlisted_count)

    def _find_streams(self) -> list[Path]:
        """Return the resolved paths of the streams to read, the short audit streams first."""
        main_streams = (
            [self._main_stream] if self._main_stream else self._directory.glob("hits.stream")
        )
        paths = (*sorted(self._directory.glob("misses*.stream")), *main_streams)
        return list(dict.fromkeys(path.resolve() for path in paths))

    def _add_chunk(self, chunk: Chunk) -> None:
        """Add `chunk` to the result of its frame."""
        location = f"{chunk.file} {chunk.event}".strip()
        if not (frame := self._lookup.find_frame(chunk)):
            self._unmatched_count += 1
            self._unmatched_indexed_count += chunk.is_indexed
            self._first_unmatched_location = self._first_unmatched_location or location
            return
        from hitfinder.monitor.symmetry import compute_reduced_cell  # gemmi is slow to import

        self._is_indexed[frame] = self._is_indexed.get(frame, False) or chunk.is_indexed
        if frame.verdict != Verdict.MISS:
            self._kept_cells.extend(map(compute_reduced_cell, chunk.crystals[:1]))
            return
        result, header = self._misses.setdefault(frame, _FrameResult()), chunk.header
        is_hitfinder_file = fnmatchcase(PurePath(chunk.file).name, "frames_*.cxi")
        has_own_peaks = header.uses_given_peaks and is_hitfinder_file
        result.is_independent |= header.has_indexer and not has_own_peaks
        if chunk.is_indexed:
            result.location = location
            result.has_reference_cell |= header.has_reference_cell
            result.cells += [
                (crystal.cell, compute_reduced_cell(crystal)) for crystal in chunk.crystals
            ]

    def _check_cells(self) -> list[tuple[LoggedFrame, tuple[float, ...], bool]]:
        """Return (frame, cell, is_sample_cell) for each indexed miss, the sample's cell first.

        Without a reference cell, an indexer fits a lattice to any few peaks, those of noise too.
        Such a lattice is recognised by a cell that recurs neither in the kept frames nor in the
        other misses. If there are too few of those to tell, it counts as the sample's.
        """
        results = {frame: result for frame, result in self._misses.items() if result.cells}
        first_cells = [result.cells[0][1] for result in results.values()]
        kept_cells = np.reshape(self._kept_cells, (-1, 4))
        miss_cells = np.reshape(first_cells[:_MAX_REFERENCE_CELLS], (-1, 4))
        can_compare = max(len(kept_cells), len(miss_cells)) >= _MIN_REFERENCE_CELLS
        lattices = []
        for frame, result in results.items():
            recurring_cells = [
                cell
                for cell, reduced_cell in result.cells
                if _is_recurring(reduced_cell, kept_cells, min_count=1)
                or _is_recurring(reduced_cell, miss_cells, min_count=2)  # its own is one of them
            ]
            is_sample_cell = result.has_reference_cell or bool(recurring_cells) or not can_compare
            lattices.append((frame, (*recurring_cells, result.cells[0][0])[0], is_sample_cell))
        return sorted(lattices, key=lambda lattice: (not lattice[2], lattice[0].offset))

    def _describe_failure(self, crystal_frames: list[LoggedFrame], miss_count: int) -> str:
        """Return the message for the misses `crystal_frames`, in a run with `miss_count` misses."""
        crystal_count, searched_count = len(crystal_frames), len(self._misses)
        message = (
            f"The veto is too strict: CrystFEL indexed {crystal_count:,} of the "
            f"{searched_count:,} misses that it searched"
        )
        if discarded_count := sum(not frame.is_stored for frame in crystal_frames):
            message += f" ({discarded_count:,} of them discarded)"
        if (estimate := round(miss_count * crystal_count / searched_count)) > crystal_count:
            message += f". At that rate the run's misses hold about {estimate:,} crystals"
        is_cell_checked = max(len(self._kept_cells), crystal_count) >= _MIN_REFERENCE_CELLS or any(
            self._misses[frame].has_reference_cell for frame in crystal_frames
        )
        if not is_cell_checked:
            message += ". It was given no cell, so check that the lattice is the sample's"
        return f"{message}. Raise --blank-share, or use --keep-all."

    def _find_limitation(self, counts: dict[str, tuple[int, int]], false_count: int) -> str:
        """Return why finding no crystal in the misses proves nothing, or "" if it is evidence.

        `counts` is as in `AuditResult`. `false_count` misses have a lattice of another cell.
        """
        hit_count, indexed_hit_count = counts.get("hit", (0, 0))
        if self._errors:
            return next(iter(self._errors.values()))
        if not self._is_at_end:
            return "only the start of the streams has been read"
        if false_count:
            return (
                f"{false_count:,} of {len(self._misses):,} misses were indexed, each with a cell "
                "unlike the others', as noise is. Run indexamajig again with -p SAMPLE.cell"
            )
        if self._unmatched_indexed_count or (self._unmatched_count and not self._misses):
            return (
                f"{self._unmatched_count:,} searched frames match no single row of frames.csv, "
                f"such as {self._first_unmatched_location}"
            )
        if not self._count_independent_misses():
            return "no miss was searched with CrystFEL's own peak finder and an indexer"
        if hit_count >= _MIN_CONTROL_HITS and not indexed_hit_count:
            return (
                f"CrystFEL indexed none of {hit_count:,} hits either. Check the geometry and cell"
            )
        return ""

    def _describe_pass(self, miss_count: int) -> str:
        """Return the message for a run with `miss_count` misses, none of which was indexed."""
        searched_count = self._count_independent_misses()
        if searched_count >= miss_count:
            return f"The audit passed: CrystFEL indexed none of all {searched_count:,} misses."
        max_fraction = 1 - 0.05 ** (1 / searched_count)  # the exact one-sided binomial limit
        return (
            f"The audit passed: CrystFEL indexed none of the {searched_count:,} misses that it "
            f"searched. With 95% confidence, it could index at most {max_fraction:.1%} of the "
            f"run's {miss_count:,}."
        )

    def _count_independent_misses(self) -> int:
        return sum(result.is_independent for result in self._misses.values())


def _get_category(frame: LoggedFrame) -> str:
    """Return the element of `_CATEGORIES` that `frame` is counted under."""
    if frame.verdict == Verdict.MISS:
        return "miss, stored" if frame.is_stored else "miss, discarded"
    return str(frame.verdict)


def _is_recurring(reduced_cell: np.ndarray, reference_cells: np.ndarray, min_count: int) -> bool:
    """Return True if `min_count` of `reference_cells`, and 5% of them, match `reduced_cell`."""
    is_match = np.abs(reference_cells - reduced_cell) <= _CELL_TOLERANCES * reduced_cell
    return is_match.all(1).sum() >= max(min_count, ceil(_MIN_CELL_FRACTION * len(reference_cells)))
