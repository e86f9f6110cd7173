"""A set of integers, stored as half-open intervals."""

from bisect import bisect_right
from collections.abc import Iterator

__all__ = ["IntervalSet"]


class IntervalSet:
    def __init__(self) -> None:
        self.element_count = 0
        self._edges: list[int] = []  # start, stop, start, stop, ...

    def __contains__(self, number: int) -> bool:
        return bisect_right(self._edges, number) % 2 == 1

    @property
    def interval_count(self) -> int:
        return len(self._edges) // 2

    @property
    def extent(self) -> range:
        """The smallest range that covers every element."""
        return range(self._edges[0], self._edges[-1]) if self._edges else range(0)

    def add_interval(self, start: int, stop: int) -> None:
        """Add `range(start, stop)`, of which no element may be in the set yet."""
        edges, new_edges = self._edges, [start, stop]
        first = last = bisect_right(edges, start)
        if first and edges[first - 1] == start:
            first, new_edges = first - 1, new_edges[1:]
        if last < len(edges) and edges[last] == stop:
            last, new_edges = last + 1, new_edges[:-1]
        edges[first:last] = new_edges
        self.element_count += stop - start

    def remove_interval(self, start: int, stop: int) -> None:
        """Remove `range(start, stop)`, of which every element must be in the set."""
        edges = self._edges
        first = bisect_right(edges, start) - 1
        low, high = edges[first : first + 2]
        edges[first : first + 2] = [low, start] * (low < start) + [stop, high] * (stop < high)
        self.element_count -= stop - start

    def iter_gaps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the (start, stop) of each interval in `range(start, stop)` that the set lacks."""
        bounds = [start, *self._edges, stop]
        for low, high in zip(bounds[::2], bounds[1::2], strict=True):
            if max(low, start) < min(high, stop):
                yield max(low, start), min(high, stop)
