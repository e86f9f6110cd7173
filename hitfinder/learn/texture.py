"""The baselines of Souza et al. 2019: texture features, with a random forest or an SVM.

A fitted scikit-learn model can only be pickled. So a baseline's file holds the features of its
training frames, and loading it fits the model again, with the same result, in a few seconds.
"""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import islice
from math import nan
from pathlib import Path
from typing import Any

import numpy as np

from hitfinder.classify.scanner import Scanner
from hitfinder.classify.weights_file import BLANK_SHARES, ModelMetadata, read_weights, write_weights
from hitfinder.classify.whole_frame import get_network_class
from hitfinder.classify.whole_frame.model import decode_frame
from hitfinder.classify.whole_frame.preprocessing import describe_preprocessing
from hitfinder.codec import decode
from hitfinder.config.model import ModelSettings
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Image, Judgement, Verdict
from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.learn.classes import get_verdict_indices
from hitfinder.learn.job import TrainingJob
from hitfinder.learn.labelled_frames import LabelledFrames
from hitfinder.learn.trainer import Predictions, StageCallback, compute_thresholds
from hitfinder.learn.training_loop import Schedule
from hitfinder.learn.whole_frame.trainer import build_dataset

__all__ = ["BASELINES", "TextureBaseline", "TextureTrainer", "compute_texture_features"]

BASELINES = ("forest", "svm")
_BASELINE_DIRECTORY = Path(__file__).with_name("baselines")
_PREPROCESSING_ARCHITECTURE = "deepfreak"  # the paper gives all its models the same preprocessing
_BATCH_SIZE = 64
_DISTANCES, _ANGLES = (1, 2, 5, 8), (np.pi / 2, 3 * np.pi / 4)
_PROPERTIES = ("contrast", "dissimilarity", "homogeneity", "energy", "correlation", "ASM")


def compute_texture_features(image: np.ndarray, repair_pixels: bool) -> np.ndarray:
    """Return six properties of the grey-level co-occurrence matrix of `image` at eight offsets.

    `repair_pixels` says which preprocessing produced `image`, and so sets its grey levels.
    """
    from skimage.feature import graycomatrix, graycoprops

    image = image.astype(np.float16).astype(np.float32)  # the precision of training shards
    levels, grey = (64, 8 * (image + 2)) if repair_pixels else (256, image - image.min() + 0.5)
    codes = np.clip(grey, 0, levels - 1).astype(np.uint8)
    matrix = graycomatrix(codes, _DISTANCES, _ANGLES, levels, symmetric=True, normed=True)
    return np.array([graycoprops(matrix, name) for name in _PROPERTIES], np.float32).reshape(-1)


def _require_extra() -> None:
    if not (find_spec("sklearn") and find_spec("skimage")):
        raise InputError("the texture baselines need an extra; pip install 'hitfinder[learn]'")


def _fit_classifier(architecture: str, features: np.ndarray, targets: np.ndarray) -> Any:
    """Return a scikit-learn pipeline of `architecture`, fitted to `features` and `targets`."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    model = SVC(C=1000, class_weight="balanced")
    if architecture == "forest":
        model = RandomForestClassifier(
            100, max_depth=20, max_features=0.5, class_weight="balanced", random_state=0
        )
    return make_pipeline(StandardScaler(), model).fit(features, targets)


def _compute_scores(model: Any, features: np.ndarray) -> np.ndarray:
    """Return the score of the binary `model` for each row of `features`; higher is diffraction."""
    if hasattr(model, "decision_function"):
        return model.decision_function(features)
    return model.predict_proba(features)[:, 1]


class TextureBaseline:
    """A fitted baseline. `name` is one of BASELINES, or a file from `hitfinder train`."""

    def __init__(self, name: str) -> None:
        _require_extra()
        path = _BASELINE_DIRECTORY / f"{name}.safetensors" if name in BASELINES else name
        self.metadata, tensors = read_weights(str(path))
        if self.metadata.architecture not in BASELINES or set(tensors) != {"features", "diffracts"}:
            raise InputError(f"{name} is not a texture baseline; give {' or '.join(BASELINES)}")
        self._model = _fit_classifier(
            self.metadata.architecture, tensors["features"], tensors["diffracts"]
        )

    def judge_frames(
        self, run: CalibratedRun, indices: Iterable[int], settings: ModelSettings
    ) -> Iterator[Judgement]:
        """Yield a hit or a miss, with a score only, for each frame of `run` in `indices`."""
        scanner, threshold = (
            Scanner(settings),
            self.metadata.compute_threshold(settings.blank_share),
        )
        remaining = iter(indices)
        while batch := [
            self._extract_features(run, scanner, index) for index in islice(remaining, _BATCH_SIZE)
        ]:
            rows = [item for item in batch if isinstance(item, np.ndarray)]
            scores = iter(_compute_scores(self._model, np.array(rows)).tolist() if rows else ())
            for item in batch:
                if isinstance(item, Judgement):
                    yield item
                else:
                    score = next(scores)
                    yield Judgement(Verdict.MISS if score < threshold else Verdict.HIT, score)

    def _extract_features(
        self, run: CalibratedRun, scanner: Scanner, index: int
    ) -> np.ndarray | Judgement:
        """Return the texture features of frame `index`, or its judgement if it cannot be read."""
        try:
            image = Image.from_array(decode(run.read_image(index)))
        except CorruptError:
            return next(run.judge_frames([index]))  # its reason names the problem
        context_features, (scan,), _ = scanner.scan_images([image], run.get_context(index))
        decoded_frame = decode_frame(image, scan.noise.scale, context_features.layout)
        repair_pixels = bool(self.metadata.preprocessing["mends"])
        return compute_texture_features(
            get_network_class(_PREPROCESSING_ARCHITECTURE).preprocessor.preprocess_frame(
                decoded_frame, repair_pixels
            ),
            repair_pixels,
        )


class TextureTrainer:
    """The `Trainer` of a texture baseline. It uses no gradient descent, and ignores `schedule`."""

    schedule = Schedule(1, 1, 0.0, 0.0)

    def __init__(
        self,
        job: TrainingJob,
        architecture: str,
        labelled_frames: LabelledFrames | None,
        report: StageCallback,
    ):
        _require_extra()
        self._architecture, self._repair_pixels = architecture, not job.published
        dataset = build_dataset(
            job, _PREPROCESSING_ARCHITECTURE, self._repair_pixels, labelled_frames, report
        )
        self.labels, self.run_ids = dataset.labels, dataset.run_ids
        self.is_simulated, self.is_ambiguous = dataset.is_simulated, dataset.is_grainy
        rows = []
        for index in range(len(dataset)):
            rows.append(
                compute_texture_features(dataset.read_sample(index)[0], self._repair_pixels)
            )
            report("texture", index + 1, len(dataset), nan)
        self._features = np.array(rows)

    def fit_frames(self, indices: np.ndarray, schedule: Schedule, checkpoint: Path) -> None:
        """Fit a binary classifier and one of all grades to `indices`, without the faint frames."""
        indices = indices[self.labels[indices] != "faint"]  # either verdict is correct
        features, labels = self._features[indices], self.labels[indices]
        self._tensors = {"features": features, "diffracts": get_verdict_indices(labels) > 0}
        self._binary_classifier = _fit_classifier(self._architecture, *self._tensors.values())
        self._grade_classifier = _fit_classifier(self._architecture, features, labels)

    def predict_frames(self, indices: np.ndarray) -> Predictions:
        features = self._features[indices]
        scores, classes = (
            _compute_scores(self._binary_classifier, features),
            self._grade_classifier.predict(features),
        )
        return Predictions(scores, np.full(len(indices), nan), classes)

    def save_weights(self, path: Path, blank_scores: np.ndarray, command: str) -> ModelMetadata:
        """Write the training features and targets to `path`, and return the metadata."""
        description = (
            self._architecture,
            ("miss", "diffraction"),
            describe_preprocessing(self._repair_pixels),
        )
        metadata = ModelMetadata(
            *description, BLANK_SHARES, compute_thresholds(blank_scores), command
        )
        write_weights(path, metadata, self._tensors)
        return metadata
