"""One worker process of the `memory` and `api` benchmarks.

    python -m hitfinder.bench.probe INTERFACE TRIAL_JSON WORKER_INDEX

It prints an empty line after its warm-up, waits for a line or the end of standard input, and then
prints a Result as JSON.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import msgspec

from hitfinder.api import HitFinder
from hitfinder.bench import workload
from hitfinder.bench.result import Result, Trial, compute_latency_percentiles
from hitfinder.classify import Classifier, learn_calibration
from hitfinder.codec import decode
from hitfinder.config import load_config
from hitfinder.config.detector import DetectorSettings
from hitfinder.detector import describe_detector
from hitfinder.detector.context import Context
from hitfinder.errors import HitfinderError
from hitfinder.frame import Image, Judgement, Verdict
from hitfinder.pipeline.frame_processor import FrameProcessor
from hitfinder.pipeline.listener import PipelineListener
from hitfinder.run.report_buffer import get_peak_memory_bytes

__all__ = ["build_calibrated_context"]


class _StageTimer(PipelineListener):
    def __init__(self) -> None:
        self.stage_seconds: defaultdict[str, float] = defaultdict(float)

    def record_stage_time(self, stage: str, duration_s: float, frame_count: int = 1) -> None:
        self.stage_seconds[stage] += duration_s


def build_calibrated_context(
    classifier: Classifier, images: list[Image], geometry_path: str | None
) -> Context:
    """Return a context that `classifier` calibrated on the first `images`, with any geometry."""
    settings = DetectorSettings(geometry=Path(geometry_path) if geometry_path else None)
    setup = describe_detector(images[0].shape, images[0].dtype, None, settings).setup
    sample = images[: workload.DISTINCT_FRAME_COUNT]
    return Context(
        setup,
        learn_calibration(setup, (classifier.observe_frame(image, setup) for image in sample)),
    )


def _prepare_interface(
    interface: str,
    trial: Trial,
    worker_index: int,
    images: list[Image],
    listener: PipelineListener,
) -> tuple[Classifier, int, Callable[[Image], Any], Callable[[list[Any]], Iterable[Judgement]]]:
    """Set up `interface` ("memory", "api" or "api in batches"), calibrated on `images`.

    Return the classifier, the batch size, the untimed function that converts an image to the
    interface's input, and the timed function that classifies a batch of those inputs.
    """
    settings = load_config(None, {"model.device": trial.device}).model
    processor = FrameProcessor(settings, worker_index, listener)
    classifier = processor.get_classifier()
    if interface == "memory":
        judge_batch = partial(
            classifier.judge,
            context=build_calibrated_context(classifier, images, trial.geometry_path),
        )
        return classifier, classifier.batch_size, lambda image: image, judge_batch
    finder = HitFinder(device="cpu", geometry=trial.geometry_path)
    # This processor is on `trial.device`, and reports its stage times.
    finder._processor, finder._batch_size = processor, processor.batch_size
    finder.calibrate(map(decode, images[: workload.DISTINCT_FRAME_COUNT]))
    batch_size = 1 if interface == "api" else classifier.batch_size
    return classifier, batch_size, decode, finder.judge_all


def _run_probe(interface: str, trial: Trial, worker_index: int) -> Result:
    """Time `trial` through `interface`, starting when the parent process signals on stdin."""
    images = workload.read_images(trial.run_path)
    timer = _StageTimer()
    stage_seconds = timer.stage_seconds
    classifier, batch_size, to_input, judge_batch = _prepare_interface(
        interface, trial, worker_index, images, timer
    )
    list(judge_batch([to_input(image) for image in images[:batch_size]]))
    print(flush=True)
    sys.stdin.readline()

    stage_seconds.clear()  # discard the warm-up
    order = workload.iter_shuffled_indices(len(images), trial.frame_count)
    verdicts: Counter[Verdict] = Counter()
    latencies_s = []
    while batch := [to_input(images[index]) for index in islice(order, batch_size)]:
        start_time = perf_counter()
        verdicts.update(judgement.verdict for judgement in judge_batch(batch))
        latencies_s.append(perf_counter() - start_time)
    return Result(
        interface=interface,
        frame_count=trial.frame_count,
        duration_s=sum(latencies_s),
        worker_count=1,
        device=classifier.device,
        latency_ms=compute_latency_percentiles(latencies_s),
        stage_s=dict(stage_seconds),
        memory_bytes=get_peak_memory_bytes() - sum(len(image.data) for image in images),
        kept_count=verdicts[Verdict.HIT] + verdicts[Verdict.MAYBE],
        unclassified_count=verdicts[Verdict.UNCLASSIFIED] + verdicts[Verdict.CORRUPT],
    )


if __name__ == "__main__":
    try:
        result = _run_probe(
            sys.argv[1], msgspec.json.decode(sys.argv[2], type=Trial), int(sys.argv[3])
        )
    except HitfinderError as error:
        sys.exit(str(error))
    print(msgspec.json.encode(result).decode())
