"""The totals of a run. The output directory stores them, and the metrics show them."""

from msgspec import Struct, field

from hitfinder.frame import Verdict

__all__ = ["RunTotals"]


class RunTotals(Struct):
    """received = `row_count` + lost + `in_flight`. The field names are a stored format."""

    received: int = 0
    verdicts: dict[Verdict, int] = field(default_factory=lambda: dict.fromkeys(Verdict, 0))
    kept: int = 0
    lost: int = 0  # received, and still without a row when a worker or the daemon died
    missing: int = 0  # ids that never arrived
    files: int = 0
    bytes_in: int = 0
    bytes_stored: int = 0  # the size of the finished CXI files

    @property
    def row_count(self) -> int:
        return sum(self.verdicts.values())

    @property
    def in_flight(self) -> int:
        return self.received - self.row_count - self.lost

    def __sub__(self, earlier: "RunTotals") -> "RunTotals":
        """Return new totals that hold the increase since `earlier`."""
        counts = {
            name: getattr(self, name) - getattr(earlier, name)
            for name in self.__struct_fields__
            if name != "verdicts"
        }
        verdicts = {key: count - earlier.verdicts[key] for key, count in self.verdicts.items()}
        return RunTotals(verdicts=verdicts, **counts)
