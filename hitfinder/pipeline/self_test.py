"""The veto's self-test: would the whole decision keep a weak crystal on this setup?

A trial adds six spots of 8 sigma to one of the setup's misses and classifies the result, with the
network and the guard. The veto is in force while 95% of the recent trials are kept.
"""

import logging
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil, inf
from statistics import median_high

import numpy as np

from hitfinder.detector.context import Context
from hitfinder.frame import Image, Judgement, Verdict
from hitfinder.pipeline.frame_processor import FrameProcessor, ProcessedFrame
from hitfinder.pipeline.spot_templates import SpotOverlay, cut_templates
from hitfinder.veto import VetoState, VetoStatus

__all__ = [
    "FrameSurvey",
    "OnlineSelfTest",
    "Trial",
    "TrialRound",
    "TrialWindow",
    "create_survey",
    "evaluate_sample",
    "run_trial_round",
    "survey_frames",
]

logger = logging.getLogger(__name__)

_SPOT_COUNT, _STRENGTH_SIGMA = 6, 8.0
_MIN_KEPT_PERCENT = 95
_MIN_TRIALS, _MAX_TRIALS = 40, 100  # to pass; and in the window, after which a result is certain
_MAX_LOST_TRIALS = _MAX_TRIALS * (100 - _MIN_KEPT_PERCENT) // 100
_LIMIT_STRENGTHS_SIGMA = (
    2.0,
    3.0,
    4.0,
    5.0,
    6.0,
    7.0,
    _STRENGTH_SIGMA,
    10.0,
    13.0,
    16.0,
    24.0,
    40.0,
)
_LIMIT_TRIAL_FRACTION = 0.2  # of the trials also measure the detection limit
_MAX_TEMPLATES = 48
_INITIAL_DONOR_FRAMES = 8  # online, templates are cut from these at once, and later at intervals
_MAX_EAGER_ATTEMPTS = 2 * _MAX_TRIALS  # so that frames that cannot be tested do not double the load


@dataclass(frozen=True, slots=True)
class Trial:
    is_kept: bool
    limit_sigma: float | None = None  # the lowest strength that kept the frame, if it was measured


@dataclass(frozen=True, slots=True)
class FrameSurvey:
    """What one frame of a sample offers the self-test."""

    is_miss: bool
    templates: list[np.ndarray]


@dataclass(frozen=True, slots=True)
class TrialRound:
    """The parameters of the trials on a sample's misses."""

    number: int  # seeds the random positions, with the frame's index
    trials_per_frame: int
    templates: list[np.ndarray]


class TrialWindow:
    """The most recent trials of one setup, and the status that follows from them."""

    def __init__(self) -> None:
        self._trials: deque[Trial] = deque(maxlen=_MAX_TRIALS)

    def add_trials(self, trials: Iterable[Trial]) -> None:
        self._trials.extend(trials)

    def get_status(self) -> VetoStatus:
        """Return `failed` once a full window could not reach 95%, or `passed` if 40 or more do."""
        trial_count = len(self._trials)
        kept_count = sum(trial.is_kept for trial in self._trials)
        limits = [trial.limit_sigma for trial in self._trials if trial.limit_sigma is not None]
        limit_sigma = median_high(limits) if limits else inf
        state, reason = VetoState.PENDING, ""
        if trial_count - kept_count > _MAX_LOST_TRIALS:
            state = VetoState.FAILED
            reason = (
                f"the self-test failed: {kept_count} of {trial_count} misses were kept after "
                f"adding {_SPOT_COUNT} spots of {_STRENGTH_SIGMA:.0f} sigma "
                f"(minimum {_MIN_KEPT_PERCENT}%)"
            )
        elif trial_count >= _MIN_TRIALS and 100 * kept_count >= _MIN_KEPT_PERCENT * trial_count:
            state = VetoState.PASSED
        return VetoStatus(
            state, reason, trial_count, kept_count, limit_sigma if limit_sigma < inf else None
        )


def survey_frames(
    processor: FrameProcessor, images: Sequence[Image], context: Context
) -> list[FrameSurvey]:
    """Classify `images` under `context`; return for each whether it is a miss, and its spots."""
    return [
        create_survey(image, judgement, context)
        for image, judgement in zip(images, processor.probe_images(images, context), strict=False)
    ]


def create_survey(image: Image, judgement: Judgement, context: Context) -> FrameSurvey:
    return FrameSurvey(
        judgement.verdict == Verdict.MISS, _try_cut_templates(image, judgement, context)
    )


def run_trial_round(
    processor: FrameProcessor, image: Image, index: int, context: Context, trial_round: TrialRound
) -> list[Trial]:
    """Return the trials of `trial_round` on the miss `image`. They depend only on the arguments."""
    rng = np.random.default_rng([trial_round.number, index])
    trials = (
        _run_trial(processor, image, context, trial_round.templates, rng)
        for _ in range(trial_round.trials_per_frame)
    )
    return list(filter(None, trials))


def evaluate_sample(
    surveys: dict[int, FrameSurvey],
    run_round: Callable[[list[int], TrialRound], Iterable[Trial]],
) -> VetoStatus:
    """Return the status of a setup from the `surveys` of a sample of its frames, by index.

    `run_round` applies `run_trial_round` to the frames with the given indices, in their order.
    A sample without a miss leaves the status pending.
    """
    indices = sorted(surveys)
    miss_indices = [index for index in indices if surveys[index].is_miss]
    templates = [template for index in indices for template in surveys[index].templates]
    templates = templates[:: len(templates) // _MAX_TEMPLATES + 1]
    window = TrialWindow()
    for number, trial_count in enumerate((_MIN_TRIALS, _MAX_TRIALS - _MIN_TRIALS)):
        if miss_indices and window.get_status().state == VetoState.PENDING:
            positions = np.linspace(0, len(miss_indices) - 1, min(trial_count, len(miss_indices)))
            round_indices = [miss_indices[round(position)] for position in positions]
            trial_round = TrialRound(number, ceil(trial_count / len(round_indices)), templates)
            window.add_trials(run_round(round_indices, trial_round))
    return window.get_status()


class OnlineSelfTest:
    """Runs trials on one setup's frames as they pass: on every miss while the result is pending,
    and afterwards once per `interval`, which is in the unit of `position`.
    """

    def __init__(self, interval: float, seed: int = 0) -> None:
        self._interval = interval
        self._rng = np.random.default_rng(seed)
        self._templates: deque[np.ndarray] = deque(maxlen=_MAX_TEMPLATES)
        self._donor_count = self._eager_count = 0
        self._last_trial_position = self._last_donor_position = -inf

    def process_result(
        self,
        processor: FrameProcessor,
        processed: ProcessedFrame,
        context: Context,
        position: float,
        *,
        is_learning: bool,
        is_overloaded: bool = False,
    ) -> Trial | None:
        """Take spots from `processed` if it is a hit; if it is a miss, return a trial when due.

        No trial runs while the calibration `is_learning`, and only the periodic ones while the
        caller `is_overloaded`.
        """
        if not (processed.image and context.veto):
            return None
        if not processed.is_miss:
            self._collect_templates(processed, processed.image, context, position)
            return None
        is_pending = context.veto.state == VetoState.PENDING
        if is_learning or not is_pending:
            self._eager_count = 0
        is_eager = is_pending and not is_overloaded and self._eager_count < _MAX_EAGER_ATTEMPTS
        if is_learning or not (is_eager or position - self._last_trial_position >= self._interval):
            return None
        self._last_trial_position, self._eager_count = position, self._eager_count + 1
        return _run_trial(processor, processed.image, context, list(self._templates), self._rng)

    def _collect_templates(
        self, processed: ProcessedFrame, image: Image, context: Context, position: float
    ) -> None:
        """Cut spot templates from `image` if `processed` has spots and `position` is due."""
        is_due = position - self._last_donor_position >= self._interval
        if processed.judgement.spots and (is_due or self._donor_count < _INITIAL_DONOR_FRAMES):
            self._last_donor_position, self._donor_count = position, self._donor_count + 1
            self._templates.extend(_try_cut_templates(image, processed.judgement, context))


def _try_cut_templates(image: Image, judgement: Judgement, context: Context) -> list[np.ndarray]:
    """Return `cut_templates`, or none if it fails: the self-test must not cost a frame."""
    try:
        return cut_templates(image, judgement, context)
    except Exception:
        logger.debug("no templates were cut from a hit", exc_info=True)
        return []


def _run_trial(
    processor: FrameProcessor,
    image: Image,
    context: Context,
    templates: Sequence[np.ndarray],
    rng: np.random.Generator,
) -> Trial | None:
    """Return the result of adding spots to the miss `image`, or None if that cannot be tested."""
    try:
        overlay = SpotOverlay(image, context, templates, _SPOT_COUNT, rng)
        return _classify_overlay(processor, overlay, context, rng) if overlay.is_complete else None
    except Exception:  # such as values too large for a Poisson draw; the result stays pending
        logger.debug("a self-test trial was skipped", exc_info=True)
        return None


def _classify_overlay(
    processor: FrameProcessor, overlay: SpotOverlay, context: Context, rng: np.random.Generator
) -> Trial | None:
    """Return the trial of `overlay`, or None if `processor` cannot classify it."""
    verdicts: dict[float, Verdict | None] = {}

    def is_kept_at(strength_sigma: float) -> bool:
        if strength_sigma not in verdicts:
            judgements = processor.probe_images([overlay.render_image(strength_sigma)], context)
            verdicts[strength_sigma] = judgements[0].verdict if judgements else None
        return verdicts[strength_sigma] != Verdict.MISS

    is_kept, limit_sigma = is_kept_at(_STRENGTH_SIGMA), None
    if rng.random() < _LIMIT_TRIAL_FRACTION:
        index = bisect_left(_LIMIT_STRENGTHS_SIGMA, True, key=is_kept_at)
        limit_sigma = (*_LIMIT_STRENGTHS_SIGMA, inf)[index]
    return None if None in verdicts.values() else Trial(is_kept, limit_sigma)
