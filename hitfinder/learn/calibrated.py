"""Reads a run in one process, with the contexts that `replay` would classify its frames under."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np

from hitfinder.config import Config
from hitfinder.detector.context import Context
from hitfinder.errors import CorruptError
from hitfinder.frame import Frame, Image, Judgement, Verdict
from hitfinder.pipeline.calibration import calibrate_from_sample, select_sample_indices
from hitfinder.pipeline.frame_processor import FrameProcessor
from hitfinder.run.replay.plan import Segment, build_plan
from hitfinder.sources import open_run

__all__ = ["CalibratedRun"]


class CalibratedRun:
    """The frames of `inputs`, calibrated and classified on demand according to `config`.

    It runs no self-test, since `evaluate` and `adapt` need the misses even of a poor model.
    """

    def __init__(self, inputs: Sequence[Path], config: Config) -> None:
        paths = [Path(path).absolute() for path in inputs]
        self._processor = FrameProcessor(config.model)
        self.classifier = self._processor.get_classifier()
        plan = build_plan(paths, config)
        self.files = open_run(paths, plan.config.input, plan.config.detector)
        self._segments = plan.segments
        self._segment_indices = np.empty(plan.frame_count, np.int32)
        for segment_index, segment in enumerate(plan.segments):
            self._segment_indices[segment.indices] = segment_index
        self._contexts: dict[Segment, Context] = {}

    def __len__(self) -> int:
        return len(self._segment_indices)

    def read_image(self, index: int) -> Image:
        """Return frame `index`, corrected. Raises CorruptError if corrupt or unclassifiable."""
        setup = self._segments[self._segment_indices[index]].setup
        prepared = self._processor.prepare_frame(self.files.read_frame(index), setup)
        if prepared.image is None:
            raise CorruptError(prepared.judgement.reason)
        return prepared.image

    def get_context(self, index: int) -> Context:
        """Return the context of frame `index`. Its calibration is learned on first use."""
        segment = self._segments[self._segment_indices[index]]
        if segment not in self._contexts:
            setup = segment.setup
            sample_indices = [] if setup.unjudgeable else select_sample_indices(segment.indices)
            observations = (
                self._processor.observe_frame(item, setup)
                for item in map(self._read_frame_or_judgement, sample_indices)
                if isinstance(item, Frame)
            )
            calibration = calibrate_from_sample(setup, observations).calibration
            self._contexts[segment] = Context(setup, calibration, segment.number)
        return self._contexts[segment]

    def judge_frames(self, indices: Iterable[int]) -> Iterator[Judgement]:
        """Yield the judgement of each frame of `indices`, in order."""
        batch_size = self._processor.batch_size
        for (context, _), batch in groupby(
            enumerate(indices), lambda pair: (self.get_context(pair[1]), pair[0] // batch_size)
        ):
            items = [self._read_frame_or_judgement(index) for _, index in batch]
            frames = [item for item in items if isinstance(item, Frame)]
            results = iter(self._processor.process_frames(frames, context))
            for item in items:
                yield next(results).judgement if isinstance(item, Frame) else item

    def _read_frame_or_judgement(self, index: int) -> Frame | Judgement:
        """Return frame `index`, or the judgement `corrupt` if it cannot be read."""
        try:
            return self.files.read_frame(index)
        except CorruptError as error:
            return Judgement(Verdict.CORRUPT, reason=str(error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.files.close()
