"""The classifier, which turns an engine's predictions into judgements."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import isfinite
from time import perf_counter
from typing import TYPE_CHECKING

from hitfinder.classify.candidates import list_candidates
from hitfinder.classify.features import ContextFeatures
from hitfinder.classify.frame_checks import get_no_veto_reason, get_unclassifiable_reason
from hitfinder.classify.peaks import build_peak_list
from hitfinder.classify.pixels.parameters import GAIN
from hitfinder.classify.scan import Scan
from hitfinder.classify.scanner import Scanner
from hitfinder.classify.selfcal.learner import Observation
from hitfinder.classify.selfcal.staleness import has_gain_changed, unmask_flagged_pixels
from hitfinder.classify.weights_file import compute_model_hash, read_weights
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Setup
from hitfinder.errors import CorruptError
from hitfinder.frame import Image, Judgement, Verdict

if TYPE_CHECKING:
    from hitfinder.classify.model import Prediction

__all__ = ["Classifier"]

logger = logging.getLogger(__name__)


class Classifier:
    """Classifies frames with the model and on the device in `settings`. Use one per thread.

    `worker_index` distributes a run's workers over the GPUs. `on_device_fault(message)` is called
    if the GPU is unusable or fails, after which the CPU is used; by default it logs a warning.
    `on_stage_time(stage, seconds, frame_count)` is called after each batch, for the stages
    "decode", "contrast" and "network". Raises InputError for an invalid model or device.
    """

    def __init__(
        self,
        settings: ModelSettings,
        worker_index: int = 0,
        *,
        on_device_fault: Callable[[str], None] = logger.warning,
        on_stage_time: Callable[[str, float, int], None] | None = None,
    ) -> None:
        # Imported here because supervisors use this package too, and must start without torch.
        from hitfinder.classify.fallback import select_engine

        self.model_hash = compute_model_hash(settings)
        self._threshold = read_weights(settings.name)[0].compute_threshold(settings.blank_share)
        self._scanner = Scanner(settings)
        self._engine = select_engine(settings, worker_index, self._scanner, on_device_fault)
        self._on_stage_time = on_stage_time
        # The scanner caches tables by context identity, so derived contexts must be reused.
        self._unmask_flagged_pixels = lru_cache(2)(unmask_flagged_pixels)
        self.batch_size = self._engine.batch_size

    @property
    def device(self) -> str:
        """The device in use: "cuda:N", or "cpu", which it also becomes after a GPU fault."""
        return self._engine.device

    def get_threshold(self, context: Context) -> float:
        """Return the lowest score that is kept, whether or not `context` has a calibration."""
        return self._threshold

    def observe_frame(self, image: Image, setup: Setup) -> Observation:
        """Return what a `Learner` of `setup` needs from `image`. Raises CorruptError."""
        return self._scanner.observe_frame(image, setup)

    def judge(self, images: Sequence[Image], context: Context) -> list[Judgement]:
        """Return a judgement for each of `images`.

        If `context` has no calibration, each image is calibrated from itself. Raises ValueError
        if an image's shape or dtype differs from that of `context.setup`.
        """
        setup, calibration = context.setup, context.calibration
        if any((image.shape, image.dtype) != (setup.shape, setup.dtype) for image in images):
            raise ValueError(f"the context is for {setup.shape} frames of {setup.dtype}")
        if reason := setup.unjudgeable or (calibration and calibration.unjudgeable):
            return [Judgement(Verdict.UNCLASSIFIED, reason=reason) for _ in images]
        if calibration is None or not calibration.frames:
            return [self._classify_uncalibrated(image, setup) for image in images]
        return self._classify_batch(images, context) if images else []

    def _classify_uncalibrated(self, image: Image, setup: Setup) -> Judgement:
        """Return the judgement of `image` under a calibration made from that image only."""
        try:
            context = self._scanner.calibrate_from_frame(image, setup)
        except CorruptError as error:
            return Judgement(Verdict.CORRUPT, reason=str(error))
        return self._classify_batch([image], context)[0]

    def _classify_batch(self, images: Sequence[Image], context: Context) -> list[Judgement]:
        """Return the judgements of one or more `images` under the calibrated `context`."""
        result = self._engine.predict_frames(images, context)
        batch, start_time = result.batch, perf_counter()
        judgements = [
            _attach_candidates(
                _decide_verdict(image, scan, prediction, batch.scene, self._threshold),
                scan,
                prediction,
                batch.scene,
            )
            for image, scan, prediction in zip(images, batch.scans, result.predictions, strict=True)
        ]
        if self._on_stage_time:
            network_seconds = result.network_seconds + perf_counter() - start_time
            self._on_stage_time("decode", batch.decode_seconds, len(images))
            self._on_stage_time("contrast", batch.contrast_seconds, len(images))
            self._on_stage_time("network", network_seconds, len(images))
        return self._handle_stale_calibration(images, batch.scans, judgements, context)

    def _handle_stale_calibration(
        self,
        images: Sequence[Image],
        scans: Sequence[Scan],
        judgements: list[Judgement],
        context: Context,
    ) -> list[Judgement]:
        """Return `judgements`, marked as stale for the `images` that contradict `context`.

        An image with data in pixels that `context` masks as flagged is classified again with those
        pixels unmasked.
        """
        if indices := [i for i, scan in enumerate(scans) if scan.has_recovered_pixels]:
            second_pass = self._classify_batch(
                [images[i] for i in indices], self._unmask_flagged_pixels(context)
            )
            for index, judgement in zip(indices, second_pass, strict=True):
                judgements[index] = judgement
        return [
            replace(judgement, is_calibration_stale=True)
            if scan.has_recovered_pixels
            or has_gain_changed(scan.noise.scale[GAIN], context.calibration)
            else judgement
            for scan, judgement in zip(scans, judgements, strict=True)
        ]


def _attach_candidates(
    judgement: Judgement, scan: Scan, prediction: "Prediction", scene: ContextFeatures
) -> Judgement:
    """Return `judgement` with the means to list its candidates, unless it has no peak list."""
    if judgement.verdict in (Verdict.UNCLASSIFIED, Verdict.CORRUPT):
        return judgement
    arguments = scan, prediction.spot_logits, judgement.peaks, scene.layout
    return replace(judgement, list_candidates=partial(list_candidates, *arguments))


def _decide_verdict(
    image: Image, scan: Scan, prediction: "Prediction", scene: ContextFeatures, threshold: float
) -> Judgement:
    """Return the judgement of `image`, from its `scan` and the model's `prediction`.

    A score below `threshold` is a miss, unless the guard keeps the frame as a maybe, or a check
    finds it unclassifiable.
    """
    if scan.decode_error:
        return Judgement(Verdict.CORRUPT, reason=scan.decode_error)
    verdict = Verdict.HIT if prediction.probabilities[2] > 0.5 else Verdict.MAYBE
    reason = get_unclassifiable_reason(scan, scene.layout)
    if not isfinite(prediction.score):
        reason = reason or "the network gave no score"
    is_vetoed = prediction.score < threshold
    if is_vetoed:
        reason = reason or get_no_veto_reason(image, scan, scene)
    if reason:
        return Judgement(Verdict.UNCLASSIFIED, reason=reason)
    if not is_vetoed:
        guard_result = scene.guard.describe_kept_frame(scan.regions, prediction.is_spot)
    elif objection := scene.guard.check_veto(scan.regions):
        guard_result, verdict, reason = objection, Verdict.MAYBE, objection.keep_reason
    else:
        guard_result, verdict = None, Verdict.MISS
    peaks, resolution = build_peak_list(scan, prediction.is_spot, scene, guard_result, is_vetoed)
    return Judgement(
        verdict, prediction.score, prediction.probabilities, peaks, resolution, reason=reason
    )
