"""Measuring the detection limit on a user's frames, by injecting spots into misses."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hitfinder.classify.scanner import Scanner
from hitfinder.errors import InputError
from hitfinder.frame import Image, Verdict
from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.learn.inject import SpotInjector
from hitfinder.learn.simulate.simulator import VISIBLE_SIGMA

__all__ = ["DetectionLimit", "find_misses", "measure_detection_limit"]

SPOT_COUNTS = (4, 6, 10, 30)
STRENGTHS = (0.6, 0.8, 1.0, 1.4, 2.0)  # 1 is just visible
_MAX_FRAMES_PER_MISS = 30  # limits the search for misses


@dataclass(frozen=True, slots=True)
class DetectionLimit:
    """The fraction of misses that are kept after injection. The fields are the `--json` keys."""

    misses: int
    spot_sigma: float
    spots: tuple[int, ...]
    sigmas: list[float]  # of each spot, above the background under it
    photons: list[float]  # the median in a spot of each strength
    kept: list[list[float]]  # by the number of spots, then by their strength


def find_misses(run: CalibratedRun, max_count: int, rng: np.random.Generator) -> list[int]:
    """Return the sorted indices of up to `max_count` random misses of `run`.

    Raises InputError if it finds none.
    """
    misses: list[int] = []
    remaining = rng.permutation(len(run))[: max_count * _MAX_FRAMES_PER_MISS]
    while len(misses) < max_count and len(remaining):
        batch, remaining = (
            sorted(remaining[: max_count - len(misses)].tolist()),
            remaining[max_count - len(misses) :],
        )
        judgements = zip(batch, run.judge_frames(batch), strict=True)
        misses += [index for index, judgement in judgements if judgement.verdict is Verdict.MISS]
    if not misses:
        raise InputError("no frame of the input is a miss; give a run that holds blank frames")
    return sorted(misses)


def measure_detection_limit(
    run: CalibratedRun,
    scanner: Scanner,
    misses: Iterable[int],
    spot_sigma: float,
    rng: np.random.Generator,
) -> DetectionLimit:
    """Inject spots of each count and strength into the frames `misses`, and classify them.

    `spot_sigma` is the spots' width in pixels.
    """
    kept_counts, miss_count = np.zeros((len(SPOT_COUNTS), len(STRENGTHS))), 0
    photons: list[list[float]] = [[] for _ in STRENGTHS]
    for index in misses:
        context, miss_count = run.get_context(index), miss_count + 1
        injector = SpotInjector(scanner, run.read_image(index), context)
        for row, column in np.ndindex(kept_counts.shape):
            shot = injector.inject_spots(
                rng, np.full(SPOT_COUNTS[row], STRENGTHS[column]), spot_sigma
            )
            (judgement,) = run.classifier.judge([Image.from_array(shot.pixels)], context)
            kept_counts[row, column] += judgement.verdict is not Verdict.MISS
            photons[column] += shot.spots["photons"].tolist()
    sigmas = [strength * VISIBLE_SIGMA for strength in STRENGTHS]
    medians = [float(np.median(values)) for values in photons]
    return DetectionLimit(
        miss_count, spot_sigma, SPOT_COUNTS, sigmas, medians, (kept_counts / miss_count).tolist()
    )
