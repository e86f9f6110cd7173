"""The interface through which the pipeline reports faults and timings."""

from hitfinder.monitor.counters import Fault

__all__ = ["PipelineListener"]


class PipelineListener:
    """Ignores every event. A run overrides the methods to count them."""

    def record_fault(self, kind: Fault, description: str, count: int = 1) -> None:
        """Record `count` faults of `kind`; `description` is the text for the log."""

    def record_stage_time(self, stage: str, duration_s: float, frame_count: int = 1) -> None:
        """Record that `stage` took `duration_s` for `frame_count` frames together."""
