"""Classification of frames, from pixels to verdicts. Only a `Classifier` imports torch."""

from hitfinder.classify.classifier import Classifier
from hitfinder.classify.selfcal.learner import Learner, Observation, learn_calibration
from hitfinder.classify.weights_file import compute_model_hash

__all__ = ["Classifier", "Learner", "Observation", "compute_model_hash", "learn_calibration"]
