"""A live worker's queue of frames that wait for a verdict, bounded in bytes."""

import threading
import time
from collections import Counter, deque
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hitfinder.detector.context import Context
from hitfinder.detector.setup import Setup
from hitfinder.frame import Frame
from hitfinder.pipeline.observation_schedule import ObservationSchedule
from hitfinder.pipeline.self_test import OnlineSelfTest
from hitfinder.run.frame_sink import ReceivedFrame
from hitfinder.run.messages import Layout
from hitfinder.store.writer import StorageTarget

__all__ = ["ActiveSetup", "Batch", "FrameQueue", "LayoutBinding", "get_layout"]

_FRAME_OVERHEAD_BYTES = 4096  # Python objects around each frame
_BATCH_TIMEOUT_S = 0.005  # from a frame's arrival until an incomplete batch is closed


@dataclass(eq=False)
class ActiveSetup:
    """A worker's state for one setup, which each `SetContext` message updates."""

    setup_id: int
    target: StorageTarget  # holds the latest context
    is_warming_up: bool
    schedule: ObservationSchedule
    self_test: OnlineSelfTest
    is_learning: bool = True
    strong_frame_count: int = 0  # sent for geometry refinement
    next_strong_frame_time: float = 0.0


@dataclass(frozen=True, eq=False)
class LayoutBinding:
    """The setup that the frames of one layout belong to."""

    setup: ActiveSetup
    has_start_message: bool


@dataclass(frozen=True)
class Batch:
    binding: LayoutBinding
    frames: list[ReceivedFrame]


def get_layout(frame: Frame) -> Layout:
    return Layout(frame.series, frame.image.shape, frame.image.dtype.str)


class FrameQueue:
    """Frames that wait for a verdict, up to `capacity_bytes`. It is thread-safe.

    A frame waits until its layout is bound to a setup, and counts until it is released. The worker
    calls `take_batch`, classifies, calls `claim_batch`, stores, and calls `release_frames`.
    """

    def __init__(self, capacity_bytes: float) -> None:
        self.capacity_bytes = capacity_bytes
        self.size_bytes = 0
        self._condition = threading.Condition()
        self._bindings: dict[Layout, LayoutBinding] = {}
        self._unbound: dict[Layout, list[ReceivedFrame]] = {}
        self._bound: deque[tuple[LayoutBinding, ReceivedFrame]] = deque()
        self._unclaimed: list[ReceivedFrame] = []  # the batch that is being classified
        self._counts_by_series: Counter[str] = Counter()

    def __len__(self) -> int:
        with self._condition:
            return self._counts_by_series.total()

    @property
    def is_half_full(self) -> bool:
        return self.size_bytes > self.capacity_bytes / 2

    def contains_series(self, series: str) -> bool:
        return series in self._counts_by_series

    def has_capacity(self, frames: list[ReceivedFrame], reserved_bytes: int) -> bool:
        """Return True if `frames`, from one message, fit beside ZeroMQ's `reserved_bytes`.

        Two such messages always fit, however small the capacity.
        """
        size = sum(received.size_bytes + _FRAME_OVERHEAD_BYTES for received in frames)
        return self.size_bytes + size <= max(self.capacity_bytes - reserved_bytes, 2 * size)

    def get_storage_target(self, frame: Frame) -> StorageTarget:
        """Return where `frame` is stored without a verdict, even if its layout is not bound."""
        layout = get_layout(frame)
        binding = self._bindings.get(layout)
        return binding.setup.target if binding else _get_unbound_target(layout.shape, layout.dtype)

    def add_frame(self, layout: Layout, received: ReceivedFrame) -> bool:
        """Queue `received`; return True if the caller must request a binding for `layout`."""
        with self._condition:
            self.size_bytes += received.size_bytes + _FRAME_OVERHEAD_BYTES
            self._counts_by_series[layout.series] += 1
            if binding := self._bindings.get(layout):
                self._bound.append((binding, received))
                self._condition.notify()
                return False
            waiting_frames = self._unbound.setdefault(layout, [])
            waiting_frames.append(received)
            return len(waiting_frames) == 1

    def bind_layout(self, layout: Layout, binding: LayoutBinding) -> None:
        """Make the waiting and future frames of `layout` available to `take_batch`."""
        with self._condition:
            self._bindings[layout] = binding
            self._bound.extend((binding, received) for received in self._unbound.pop(layout, ()))
            self._condition.notify()

    def unbind_layouts(self, series: str | None = None, setup_id: int | None = None) -> None:
        """Remove the bindings of `series` or of `setup_id`; with neither, remove all."""
        with self._condition:
            self._bindings = {
                layout: binding
                for layout, binding in self._bindings.items()
                if series not in (None, layout.series)
                or setup_id not in (None, binding.setup.setup_id)
            }

    def take_batch(self, max_count: int, timeout_s: float) -> Batch | None:
        """Dequeue up to `max_count` of the oldest frames of one binding; None after `timeout_s`."""
        with self._condition:
            bound = self._bound
            if not self._condition.wait_for(lambda: bound, timeout_s):
                return None
            age_s = max(time.time() - bound[0][1].receive_time, 0.0)
            self._condition.wait_for(lambda: len(bound) >= max_count, _BATCH_TIMEOUT_S - age_s)
            if not bound:  # `drain_frames` ran in the meantime
                return None
            batch = Batch(bound[0][0], [])
            while bound and bound[0][0] is batch.binding and len(batch.frames) < max_count:
                batch.frames.append(bound.popleft()[1])
            self._unclaimed = batch.frames
            return batch

    def claim_batch(self) -> bool:
        """Take ownership of the last batch; return False if `drain_frames` has taken it."""
        with self._condition:
            frames, self._unclaimed = self._unclaimed, []
            return bool(frames)

    def release_frames(self, frames: list[ReceivedFrame]) -> None:
        """Stop counting `frames`, which have been written, against the capacity."""
        with self._condition:
            for received in frames:
                self.size_bytes -= received.size_bytes + _FRAME_OVERHEAD_BYTES
                self._counts_by_series[received.frame.series] -= 1
                if not self._counts_by_series[received.frame.series]:
                    del self._counts_by_series[received.frame.series]

    def drain_frames(self) -> list[ReceivedFrame]:
        """Remove and return every frame without a verdict, the unclaimed batch included."""
        with self._condition:
            unbound = (received for frames in self._unbound.values() for received in frames)
            frames = [*self._unclaimed, *(received for _, received in self._bound), *unbound]
            self._unclaimed, self._unbound = [], {}
            self._bound.clear()
            return frames


@lru_cache(4)
def _get_unbound_target(shape: tuple[int, int], dtype: str) -> StorageTarget:
    return StorageTarget(Context(Setup(shape, np.dtype(dtype))), "unjudged", 0)
