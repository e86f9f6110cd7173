"""Classifying NumPy frames from Python."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from threading import Lock

import numpy as np
from numpy.typing import ArrayLike

from hitfinder.classify import Learner
from hitfinder.config import load_config
from hitfinder.detector import DetectorDescription, describe_detector, validate_detector_files
from hitfinder.detector.context import Context
from hitfinder.detector.masks import reshape_to_slab
from hitfinder.detector.setup import Metadata
from hitfinder.errors import InputError
from hitfinder.frame import MAX_PIXELS, Frame, Image, Judgement
from hitfinder.indexing import IndexingContext, read_cell_file
from hitfinder.pipeline.calibration import (
    CalibrationUpdate,
    OnlineCalibrator,
    calibrate_from_sample,
)
from hitfinder.pipeline.frame_processor import FrameProcessor, ProcessedFrame
from hitfinder.pipeline.indexing import OnlineRefiner, create_indexing_context, refine_context
from hitfinder.pipeline.observation_schedule import ObservationSchedule
from hitfinder.pipeline.self_test import (
    OnlineSelfTest,
    Trial,
    TrialRound,
    TrialWindow,
    evaluate_sample,
    run_trial_round,
    survey_frames,
)
from hitfinder.veto import VetoStatus

__all__ = ["HitFinder", "judge"]

File = str | PathLike[str]
_Layout = tuple[tuple[int, ...], np.dtype]

_OBSERVATION_INTERVAL_FRAMES = 50  # after the first calibration; this follows drift cheaply
_TRIAL_INTERVAL_FRAMES = 50  # once the self-test has a result
_MAX_SELF_TEST_BYTES = 2**29  # of the frames that `calibrate` holds for the self-test
_MAX_LAYOUTS = 8


@dataclass(slots=True)
class _SetupState:
    """What a `HitFinder` holds for the frames of one shape and dtype."""

    context: Context
    calibrator: OnlineCalibrator | None  # None if the calibration is fixed
    frame_count: int = 0
    schedule: ObservationSchedule = field(
        default_factory=lambda: ObservationSchedule(_OBSERVATION_INTERVAL_FRAMES)
    )
    self_test: OnlineSelfTest = field(
        default_factory=lambda: OnlineSelfTest(_TRIAL_INTERVAL_FRAMES)
    )
    trials: TrialWindow = field(default_factory=TrialWindow)
    last_update: CalibrationUpdate | None = None
    indexing: IndexingContext | None = None
    refiner: OnlineRefiner = field(default_factory=lambda: OnlineRefiner(first_count=1))


class HitFinder:
    """Classifies the frames of one experiment, and calibrates from them as `live` does.

    `mask` is a file, or a boolean array that is True at bad pixels. The other arguments are the
    flags of `hitfinder replay`. With `learn=False`, a verdict depends on no other frame.
    """

    def __init__(
        self,
        *,
        geometry: File | None = None,
        mask: File | np.ndarray | None = None,
        mask_good: int | None = None,
        detector: str | None = None,
        model: File | None = None,
        device: str | None = None,
        blank_share: float | None = None,
        config: File | None = None,
        cell: File | None = None,
        learn: bool = True,
    ) -> None:
        self._mask = mask if isinstance(mask, np.ndarray) else None
        if self._mask is not None and self._mask.dtype != bool:
            raise InputError("a mask array must be boolean and True at bad pixels, as `mask == 0`")
        overrides = {
            "detector.geometry": geometry and Path(geometry),
            "detector.mask": None if mask is None or isinstance(mask, np.ndarray) else Path(mask),
            "detector.mask_good": mask_good,
            "detector.name": detector,
            "model.name": model and str(model),
            "model.device": device,
            "model.blank_share": blank_share,
            "indexing.cell": cell and Path(cell),
        }
        self._config = load_config(Path(config) if config else None, overrides)
        validate_detector_files(self._config.detector)
        cell_path = self._config.indexing.cell
        self._cell = read_cell_file(cell_path) if cell_path else None
        self._processor = FrameProcessor(self._config.model)
        self._batch_size = self._processor.get_classifier().batch_size
        self._is_learning = learn
        self._states: dict[_Layout, _SetupState] = {}
        self._lock = Lock()

    def judge(self, frame: ArrayLike) -> Judgement:
        """Return the judgement of `frame`: a 2D array, or its modules as a 3D array."""
        return next(self.judge_all([frame]))

    def judge_all(self, frames: Iterable[ArrayLike]) -> Iterator[Judgement]:
        """Yield the judgement of each of `frames`. Batches make this faster than `judge`."""
        # A reader may yield the same buffer again with new content, so its frames are copied.
        must_copy = not isinstance(frames, list | tuple | np.ndarray)
        arrays = (_to_array(frame).copy() if must_copy else _to_array(frame) for frame in frames)
        for layout, group in groupby(arrays, _get_layout):
            while batch := list(islice(group, self._batch_size)):
                with self._lock:
                    judgements = self._classify_batch(batch, self._get_state(layout))
                yield from judgements

    def calibrate(self, frames: Iterable[ArrayLike]) -> None:
        """Calibrate from `frames`, about 100 hits or blanks, test the veto, and stop learning."""
        with self._lock:
            for layout, group in groupby(map(_to_array, frames), _get_layout):
                state = self._get_state(layout)
                self._calibrate_from_arrays(group, state)
                state.calibrator = None

    def mask(self, frame: ArrayLike) -> np.ndarray:
        """Return True at the given and the learned bad pixels of frames shaped like `frame`."""
        pixels = _to_array(frame)
        with self._lock:
            return self._get_state(_get_layout(pixels)).context.build_mask().reshape(pixels.shape)

    def _get_state(self, layout: _Layout) -> _SetupState:
        """Return the state for `layout`, creating it if new; that may evict the oldest."""
        if layout not in self._states:
            (*modules, row_count, column_count), dtype = layout
            shape = int(np.prod(modules)) * row_count, column_count
            mask = None if self._mask is None else reshape_to_slab(self._mask, shape, "the mask")
            metadata = Metadata(mask=mask, modules=tuple(modules))
            description = describe_detector(shape, dtype, metadata, self._config.detector)
            setup, indexing = description.setup, self._create_indexing(description)
            if len(self._states) >= _MAX_LAYOUTS:
                del self._states[next(iter(self._states))]
            state = self._states[layout] = _SetupState(Context(setup), None, indexing=indexing)
            if self._is_learning:
                state.context = Context(setup, veto=VetoStatus())
                state.calibrator = OnlineCalibrator(setup)
        return self._states[layout]

    def _create_indexing(self, description: DetectorDescription) -> IndexingContext | None:
        """Return the unrefined context, or None without a cell. Raises InputError."""
        if self._cell is None:
            return None
        if not (description.setup.distance_m and description.setup.wavelength_a):
            raise InputError("`cell` needs a `geometry` that states clen and the photon energy")
        return create_indexing_context(self._cell, description)

    def _refine_geometry(self, results: list[ProcessedFrame], state: _SetupState) -> bool:
        """Refine on `results` and earlier frames, if due; return True for a first refinement."""
        for frame in filter(None, (processed.refinement_input for processed in results)):
            state.refiner.add_frame(frame)
        if not (state.indexing and state.refiner.is_due):
            return False
        refined = refine_context(state.indexing, state.refiner.take_frames(), state.context)
        if refined is None:
            state.refiner.record_failure()
            return False
        is_first, state.indexing = not state.indexing.refinement.lattice_count, refined
        return is_first

    def _classify_batch(self, batch: list[np.ndarray], state: _SetupState) -> list[Judgement]:
        """Return the judgements of `batch`, and update the calibration and self-test in `state`."""
        frames = [_to_frame(pixels) for pixels in batch]
        for frame in frames:
            self._learn_from_frame(frame, state)
        results = self._processor.process_frames(frames, state.context, state.indexing)
        if state.calibrator and self._refine_geometry(results, state):
            results = self._processor.process_frames(frames, state.context, state.indexing)
        for processed in results:
            state.schedule.record_judgement(processed.judgement.is_calibration_stale)
            if state.calibrator:
                self._run_trial(processed, state)
        return [processed.judgement for processed in results]

    def _run_trial(self, processed: ProcessedFrame, state: _SetupState) -> None:
        """Run a self-test trial on `processed` if one is due, and adopt a new state of the veto."""
        is_learning = not state.last_update or state.last_update.is_learning
        trial = state.self_test.process_result(
            self._processor, processed, state.context, state.frame_count, is_learning=is_learning
        )
        if trial and state.context.veto:
            state.trials.add_trials([trial])
            if (status := state.trials.get_status()).state != state.context.veto.state:
                state.context = replace(state.context, veto=status)

    def _calibrate_from_arrays(self, arrays: Iterable[np.ndarray], state: _SetupState) -> None:
        """Calibrate `state` on `arrays`, run the self-test, and refine the geometry."""
        processor, setup, observations = self._processor, state.context.setup, []
        images: list[Image] = []
        for pixels in arrays:
            observations.append(processor.observe_frame(_to_frame(pixels), setup))
            has_capacity = len(images) * pixels.nbytes < _MAX_SELF_TEST_BYTES
            if has_capacity and len(images) < Learner.EPOCH_FRAMES:
                image = processor.prepare_sample(_to_frame(pixels.copy()), setup)
                images += [image] if image else []
        context = Context(setup, calibrate_from_sample(setup, observations).calibration)

        def run_round(indices: list[int], trial_round: TrialRound) -> Iterator[Trial]:
            for index in indices:
                yield from run_trial_round(processor, images[index], index, context, trial_round)

        surveys = dict(enumerate(survey_frames(processor, images, context)))
        state.context = replace(context, veto=evaluate_sample(surveys, run_round))
        if state.indexing:
            frames = [Frame("", "", {"data": image}) for image in images]
            results = processor.process_frames(frames, state.context, state.indexing)
            strong_frames = [item.refinement_input for item in results if item.refinement_input]
            state.indexing = (
                refine_context(state.indexing, strong_frames, context) or state.indexing
            )

    def _learn_from_frame(self, frame: Frame, state: _SetupState) -> None:
        """Observe `frame` if the schedule selects it, and adopt any new calibration in `state`."""
        state.frame_count += 1
        if not (state.calibrator and state.schedule.should_observe(state.frame_count)):
            return
        observation = self._processor.observe_frame(frame, state.context.setup)
        if observation and (update := state.calibrator.add_observation(observation)):
            if state.last_update and update.restart_count != state.last_update.restart_count:
                state.trials = TrialWindow()
            veto, state.last_update = state.trials.get_status(), update
            state.context = replace(state.context, calibration=update.calibration, veto=veto)
            state.schedule.follow_learner(update.is_learning, update.restart_count)


def judge(frame: ArrayLike) -> Judgement:
    """Return the verdict, score and peaks of `frame` alone. For many frames, use a `HitFinder`."""
    return _get_stateless_finder().judge(frame)


@cache
def _get_stateless_finder() -> HitFinder:
    return HitFinder(learn=False)


def _to_array(frame: ArrayLike) -> np.ndarray:
    """Return `frame` as a native-endian array, with NaN at masked values. Raises InputError."""
    if isinstance(frame, np.ma.MaskedArray):
        frame = np.ma.filled(frame.astype(np.float32), np.nan)
    pixels = np.asarray(frame)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "iuf":
        raise InputError(
            f"a frame is a 2D array of numbers, or a 3D one of modules, not {pixels.ndim}D "
            f"{pixels.dtype}; for a stack of frames use `HitFinder().judge_all`"
        )
    if not 0 < pixels.size <= MAX_PIXELS:
        raise InputError(f"a frame has 1 to {MAX_PIXELS:,} pixels, not {pixels.size:,}")
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _get_layout(pixels: np.ndarray) -> _Layout:
    return pixels.shape, pixels.dtype


def _to_frame(pixels: np.ndarray) -> Frame:
    """Return `pixels` as a frame without ids, with any modules stacked along rows."""
    return Frame("", "", {"data": Image.from_array(pixels.reshape(-1, pixels.shape[-1]))})
