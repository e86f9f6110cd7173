"""Preparing and classifying frames. Every interface gets its verdicts from `FrameProcessor`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from hitfinder.classify import Classifier, Observation
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Context
from hitfinder.detector.prepare import prepare_frame
from hitfinder.detector.setup import Setup
from hitfinder.errors import CorruptError, HitfinderError, InputError, format_exception
from hitfinder.frame import Frame, Image, Judgement, Verdict
from hitfinder.indexing import FrameCandidates, IndexingContext
from hitfinder.monitor.counters import Fault
from hitfinder.pipeline.indexing import add_lattices, select_for_refinement
from hitfinder.pipeline.listener import PipelineListener
from hitfinder.veto import VetoState

__all__ = ["FrameProcessor", "ProcessedFrame"]


@dataclass(frozen=True, slots=True)
class ProcessedFrame:
    frame: Frame  # what is stored: the channels that arrived, and any corrected pixels
    judgement: Judgement
    image: Image | None = None  # the corrected and masked pixels, if they reached the classifier
    is_miss: bool = False  # the network and the guard would veto it, whatever the self-test says
    is_searched: bool = False  # for lattices
    is_indexing_skipped: bool = False
    refinement_input: FrameCandidates | None = None  # of a searched frame with enough peaks

    @classmethod
    def from_unclassified(cls, frame: Frame, reason: str) -> Self:
        """Return `frame` with the verdict `unclassified`, for `reason`."""
        return cls(frame, Judgement(Verdict.UNCLASSIFIED, reason=reason))


class FrameProcessor:
    """Turns any failure into the verdict `unclassified` or `corrupt`, so that no frame is lost.

    Use it from one thread. `worker_index` selects the GPU. An unusable model raises InputError,
    unless `requires_model` is False: then every frame is unclassified. Torch, numba and GPU
    drivers can raise any exception, which is why the handlers here are broad.
    """

    def __init__(
        self,
        settings: ModelSettings,
        worker_index: int = 0,
        listener: PipelineListener | None = None,
        *,
        requires_model: bool = True,
    ) -> None:
        self.settings = settings
        self.worker_index = worker_index
        self.last_error = ""  # why the model last failed to load or to run
        self._classifier: Classifier | None = None
        self._listener = listener = listener or PipelineListener()
        try:
            self._classifier = Classifier(
                settings,
                worker_index,
                on_device_fault=partial(listener.record_fault, Fault.DEVICE),
                on_stage_time=listener.record_stage_time,
            )
        except Exception as error:
            if requires_model and isinstance(error, InputError):
                raise
            self.last_error = f"the model did not load ({format_exception(error)})"
        self.device = self._classifier.device if self._classifier else "none"
        self.batch_size = self._classifier.batch_size if self._classifier else 1
        self.model_hash = self._classifier.model_hash if self._classifier else ""

    def get_classifier(self) -> Classifier:
        """Return the classifier. Raises HitfinderError if the model did not load."""
        if self._classifier is None:
            raise HitfinderError(self.last_error)
        return self._classifier

    def process_frames(
        self,
        frames: Sequence[Frame],
        context: Context,
        indexing: IndexingContext | None = None,
        *,
        skip_indexing: bool = False,
    ) -> list[ProcessedFrame]:
        """Return each of `frames`, in order, with its judgement under `context` and `indexing`.

        With `skip_indexing`, they are only marked, and classified as they would be without a cell.
        """
        results = [self.prepare_frame(frame, context.setup) for frame in frames]
        images = [item.image for item in results if item.image]
        judgements = iter(self._classify_images(images, context) if images else ())
        for position, processed in enumerate(results):
            if processed.image:
                processed = replace(processed, judgement=next(judgements))
                if indexing and processed.judgement.list_candidates:
                    processed = (
                        self._skip_indexing(processed)
                        if skip_indexing
                        else self._index_frame(processed, indexing)
                    )
                results[position] = self._review_miss(processed, context)
        return results

    def prepare_frame(self, frame: Frame, setup: Setup) -> ProcessedFrame:
        """Correct and mask `frame`. If the result has no `image`, its judgement says why."""
        start_time = time.perf_counter()
        try:
            prepared = prepare_frame(frame, setup)
        except CorruptError as error:
            return ProcessedFrame(frame, Judgement(Verdict.CORRUPT, reason=str(error)))
        except Exception as error:  # noqa: BLE001
            reason = f"correction failed ({format_exception(error)})"
            return ProcessedFrame(frame, self._report_unclassified(Fault.CALIBRATION, reason))
        if reason := prepared.unclassifiable_reason:
            return ProcessedFrame(frame, self._report_unclassified(Fault.UNFIT, reason))
        if prepared.image is not frame.image:
            self._listener.record_stage_time("correct", time.perf_counter() - start_time)
        return ProcessedFrame(prepared.frame, Judgement(Verdict.UNCLASSIFIED), prepared.image)

    def prepare_sample(self, frame: Frame, setup: Setup) -> Image | None:
        """Return the classifier's input for `frame`, or None if it is unfit to learn from.

        A frame with a defect is unfit, as its gaps would look dead. No fault is counted here.
        """
        try:
            prepared = prepare_frame(frame, setup)
        except Exception:  # noqa: BLE001  # counted when the frame is classified
            return None
        return None if frame.defect or prepared.unclassifiable_reason else prepared.image

    def observe_frame(self, frame: Frame | ProcessedFrame, setup: Setup) -> Observation | None:
        """Return the statistics of `frame` that calibration needs, or None if it is unusable.

        A frame that is already processed is not corrected a second time.
        """
        start_time = time.perf_counter()
        try:
            if isinstance(frame, ProcessedFrame):
                image = None if frame.frame.defect else frame.image
            else:
                image = self.prepare_sample(frame, setup)
            return (
                self._classifier.observe_frame(image, setup) if image and self._classifier else None
            )
        except CorruptError:
            return None  # counted when the frame is classified
        except Exception as error:  # noqa: BLE001
            description = f"cannot calibrate from a frame ({format_exception(error)})"
            self._listener.record_fault(Fault.CALIBRATION, description)
            return None
        finally:
            self._listener.record_stage_time("observe", time.perf_counter() - start_time)

    def probe_images(self, images: Sequence[Image], context: Context) -> list[Judgement]:
        """Return what the network and the guard say of `images`, or an empty list if they fail.

        This is for the self-test, so it ignores `context.veto` and counts no fault.
        """
        try:
            return self.get_classifier().judge(images, context)
        except Exception:  # noqa: BLE001  # the same failure is counted for the real frames
            return []

    def _classify_images(self, images: Sequence[Image], context: Context) -> list[Judgement]:
        """Return a judgement for each of `images`, and record a fault for each unclassified one.

        If the model fails under `context`, all are unclassified and `last_error` says why.
        """
        if self._classifier:
            try:
                judgements = self._classifier.judge(images, context)
            except Exception as error:  # noqa: BLE001
                self.last_error = f"the model failed ({format_exception(error)})"
            else:
                for judgement in judgements:
                    if judgement.verdict == Verdict.UNCLASSIFIED:
                        self._report_unclassified(Fault.UNFIT, judgement.reason)
                return judgements
        return [self._report_unclassified(Fault.MODEL, self.last_error) for _ in images]

    def _index_frame(self, processed: ProcessedFrame, indexing: IndexingContext) -> ProcessedFrame:
        """Return `processed` with its lattices. If the search fails, its verdict stands."""
        start_time, frame, judgement = time.perf_counter(), processed.frame, processed.judgement
        assert judgement.list_candidates and processed.image
        try:
            if candidates := judgement.list_candidates():
                judgement = add_lattices(judgement, candidates, frame, processed.image, indexing)
            selected = select_for_refinement(candidates, frame)
        except Exception as error:  # noqa: BLE001
            description = f"frame {frame.event} is not indexed ({format_exception(error)})"
            self._listener.record_fault(Fault.INDEXING, description)
            return processed
        self._listener.record_stage_time("index", time.perf_counter() - start_time)
        return replace(processed, judgement=judgement, is_searched=True, refinement_input=selected)

    def _skip_indexing(self, processed: ProcessedFrame) -> ProcessedFrame:
        self._listener.record_fault(Fault.INDEXING_SKIPPED, "indexing is skipped under load")
        reason = "; ".join(filter(None, (processed.judgement.reason, "indexing skipped")))
        judgement = replace(processed.judgement, reason=reason)
        return replace(processed, judgement=judgement, is_indexing_skipped=True)

    def _review_miss(self, prepared: ProcessedFrame, context: Context) -> ProcessedFrame:
        """Return `prepared`, but as unclassified if it is a miss that is unsafe to veto."""
        judgement = replace(prepared.judgement, list_candidates=None)
        is_miss, defect = judgement.verdict == Verdict.MISS, prepared.frame.defect
        veto = context.veto
        failure_reason = veto.reason if veto and veto.state == VetoState.FAILED else ""
        if is_miss and (reason := defect or failure_reason):
            kind = Fault.UNFIT if defect else Fault.SELF_TEST
            judgement = replace(
                self._report_unclassified(kind, reason),
                is_calibration_stale=judgement.is_calibration_stale,
            )
        return replace(prepared, judgement=judgement, is_miss=is_miss and not defect)

    def _report_unclassified(self, kind: Fault, reason: str) -> Judgement:
        """Record a fault of `kind`, and return an unclassified judgement with `reason`."""
        self._listener.record_fault(kind, f"a frame is stored unclassified: {reason}")
        return Judgement(Verdict.UNCLASSIFIED, reason=reason)
