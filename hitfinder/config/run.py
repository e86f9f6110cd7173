"""Settings of a run: what is stored, how it is supervised and how it is watched."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

__all__ = [
    "MB",
    "IndexingSettings",
    "LiveSettings",
    "MonitorSettings",
    "OutputSettings",
    "WorkerSettings",
]

MB = 1_000_000

Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Megabytes = Annotated[float, Meta(gt=0, le=1e7)]


class OutputSettings(Struct, frozen=True, forbid_unknown_fields=True):
    keep_all: bool = False  # classify every frame and veto none
    miss_share: Annotated[float, Meta(ge=0, le=1)] = 0.01  # kept to audit the veto
    file_frames: Annotated[int, Meta(ge=1, le=10_000)] = 1000
    file_mb: Megabytes = 4000
    file_age_s: Seconds = 60
    rejected_mb: Annotated[float, Meta(ge=0, le=1e7)] | None = None  # of rejected/; None: no limit


class IndexingSettings(Struct, frozen=True, forbid_unknown_fields=True):
    cell: Path | None = None  # a CrystFEL cell file or a PDB file; None: no indexing


class WorkerSettings(Struct, frozen=True, forbid_unknown_fields=True):
    count: Annotated[int, Meta(ge=1, le=1024)] | None = None  # None: from the cores and the job
    hang_s: Annotated[float, Meta(ge=1, le=86_400)] = 20  # the silence that gets one replaced
    crash_limit: Annotated[int, Meta(ge=1)] = 8  # of one worker; see `CrashHistory`

    @property
    def batch_timeout_s(self) -> float:
        """How long one batch may take, not counting the time in which numba compiles."""
        return 6 * self.hang_s


class LiveSettings(Struct, frozen=True, forbid_unknown_fields=True):
    queue_mb: Megabytes = 512  # for each worker
    message_mb: Megabytes | None = None  # the largest message part; None: the protocol's limit
    start_wait_s: Seconds = 2  # how long images wait for their series' start message
    quiet_s: Seconds = 5  # the silence after which a series' gaps are logged
    warmup_frames: Annotated[int, Meta(ge=0, le=1_000_000)] = 200
    forward: str | None = None
    indexer: str | None = None  # where indexamajig can ask for kept frames
    link: str | None = None  # where this daemon tells the others what it receives
    peers: tuple[str, ...] = ()  # the others' links


class MonitorSettings(Struct, frozen=True, forbid_unknown_fields=True):
    http: str | None = None  # HOST:PORT, or PORT for loopback
    group_by: str = "group"  # the per-frame field whose values get hit rates of their own
    stream: Path | None = None  # a CrystFEL stream for the page to follow; None: DIR/hits.stream
    symmetry: str | None = None  # a space group or point group; None: the lattice's own
    resolution_a: Annotated[float, Meta(ge=0.3, le=100)] | None = None  # None: the median crystal's
    completeness: Annotated[float, Meta(gt=0, lt=1)] = 0.99  # the target share of reflections
    multiplicity: Annotated[int, Meta(ge=1, le=10_000)] = 1  # measurements that each of them needs
    log_format: Literal["text", "json"] = "text"
