"""The engine: the pixel stages and the networks, bound to one device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

from hitfinder.classify.model import PatchModel, PatchRunner, Prediction
from hitfinder.classify.scan import Backend
from hitfinder.classify.scanner import BatchScan, Scanner
from hitfinder.classify.weights_file import read_weights
from hitfinder.classify.whole_frame import ARCHITECTURES
from hitfinder.classify.whole_frame.model import WholeFrameModel
from hitfinder.detector.context import Context
from hitfinder.frame import Image

__all__ = ["Engine", "EngineResult", "create_cpu_engine"]

_CPU_BATCH_SIZE = 8  # amortises the fixed cost of calling torch


@dataclass(frozen=True, slots=True, eq=False)
class EngineResult:
    """The scans and predictions of a batch of frames, and the time spent in the networks."""

    batch: BatchScan
    predictions: list[Prediction]
    network_seconds: float


@dataclass(frozen=True, slots=True, eq=False)
class Engine:
    """Scans and scores frames on one device.

    Its parts never change. The backend reuses its buffers, so one thread uses an engine at a time.
    """

    device: str  # as torch names it: "cpu" or "cuda:N"
    batch_size: int  # the number of frames per call at which it is fastest
    scanner: Scanner
    backend: Backend
    model: PatchModel
    run_patch_network: PatchRunner  # accepts the backend's patches
    whole_frame_model: WholeFrameModel | None  # if set, it replaces the scores of `model`

    def predict_frames(self, images: Sequence[Image], context: Context) -> EngineResult:
        """Return the scan and the prediction of each of `images`, which match `context`."""
        batch = self.scanner.scan_batch(self.backend, images, context)
        start_time = perf_counter()
        scene, scans = batch.scene, batch.scans
        predictions = self.model.predict_frames(scans, batch.patches, scene, self.run_patch_network)
        if self.whole_frame_model:
            outputs = self.whole_frame_model.predict_frames(images, scans, scene.layout)
            predictions = [
                replace(prediction, score=score, probabilities=probabilities)
                for prediction, (score, probabilities) in zip(predictions, outputs, strict=True)
            ]
        return EngineResult(batch, predictions, perf_counter() - start_time)


def create_cpu_engine(model_name: str, scanner: Scanner) -> Engine:
    """Return a CPU engine for the shipped model or weights file `model_name`.

    A whole-frame network gives no peak list, so the default model runs beside it.
    """
    is_whole_frame = read_weights(model_name)[0].architecture in ARCHITECTURES
    model = PatchModel("default" if is_whole_frame else model_name)
    return Engine(
        device="cpu",
        batch_size=_CPU_BATCH_SIZE,
        scanner=scanner,
        backend=scanner.cpu_backend,
        model=model,
        run_patch_network=model.run_patch_network,
        whole_frame_model=WholeFrameModel(model_name) if is_whole_frame else None,
    )
