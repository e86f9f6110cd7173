"""Counts of the search for lattices, for each group."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sized

from hitfinder.frame import Verdict
from hitfinder.monitor.plot_update import MAX_GROUPS, format_group_label

__all__ = ["COUNTER_HELP", "IndexingCounters"]

COUNTER_HELP = {
    "searched_frames": "Hits and maybes that were searched for lattices.",
    "indexed_frames": "Frames with a lattice.",
    "multiple_lattice_frames": "Frames with two or more lattices.",
    "crystals": "Lattices found.",
    "skipped_frames": "Frames of any verdict that were not searched, because of the load.",
}


class IndexingCounters:
    """`counts` maps a group's label to the counts of COUNTER_HELP. It is empty without a cell."""

    def __init__(self) -> None:
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def count_frame(
        self, group: int | float | str, verdict: Verdict, lattices: Sized | None, is_skipped: bool
    ) -> None:
        """Count a frame whose group field is `group`. `lattices` is None if it was not searched."""
        if lattices is None and not is_skipped:
            return
        label = format_group_label(group)
        counts = self.counts[label if label in self.counts or len(self.counts) < MAX_GROUPS else ""]
        counts["skipped_frames"] += is_skipped
        if lattices is not None and verdict in (Verdict.HIT, Verdict.MAYBE):
            counts["searched_frames"] += 1
            counts["indexed_frames"] += len(lattices) > 0
            counts["multiple_lattice_frames"] += len(lattices) > 1
            counts["crystals"] += len(lattices)

    def get_totals(self) -> Mapping[str, int]:
        return {name: sum(counts[name] for counts in self.counts.values()) for name in COUNTER_HELP}
