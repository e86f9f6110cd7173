"""The parameters and the result of one benchmark."""

from pathlib import Path

import numpy as np
from msgspec import Struct, field

__all__ = ["Result", "Trial", "compute_latency_percentiles"]


class Trial(Struct, frozen=True):
    """The parameters of one timing."""

    run_path: str  # a CXI file of distinct frames, which are reused cyclically
    frame_count: int  # to be timed
    worker_count: int
    device: str
    geometry_path: str | None = None

    @property
    def scratch_directory(self) -> Path:
        """The directory of `run_path`, where temporary files may be written."""
        return Path(self.run_path).parent


class Result(Struct, kw_only=True):
    """The measurements of one timing. The encoded field names are the keys of `bench --json`."""

    interface: str = field(name="through")
    frame_count: int = field(name="frames")
    duration_s: float = field(name="seconds")
    worker_count: int = field(name="workers")
    device: str
    latency_ms: dict[str, float]  # p50, p90, p99 and max
    stage_s: dict[str, float]  # summed over workers
    memory_bytes: int  # the highest peak of any worker process
    kept_count: int = field(name="kept")  # hit or maybe
    unclassified_count: int = field(name="unjudged")  # includes lost and corrupt frames
    first_verdict_s: float | None = None  # since the command was started

    @property
    def frames_per_s(self) -> float:
        return self.frame_count / self.duration_s


def compute_latency_percentiles(latencies_s: list[float]) -> dict[str, float]:
    """Return p50, p90, p99 and the maximum of `latencies_s`, in milliseconds."""
    values = 1e3 * np.percentile(latencies_s, [50, 90, 99, 100])
    return dict(zip(("p50", "p90", "p99", "max"), values.tolist(), strict=True))
