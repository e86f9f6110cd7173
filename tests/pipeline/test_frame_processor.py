"""`FrameProcessor` gives each frame a verdict, whatever fails."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from hitfinder.classify import Classifier
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Calibration, Context, NoiseModel
from hitfinder.detector.setup import Setup
from hitfinder.errors import InputError
from hitfinder.frame import Frame
from hitfinder.pipeline.frame_processor import FrameProcessor
from hitfinder.pipeline.listener import PipelineListener
from tools.faults import harness

pytestmark = pytest.mark.slow

SETUP = Setup(harness.FRAME_SHAPE, np.dtype("u2"))
HIT, BLANK = harness.make_frame("s", 0), harness.make_frame("s", 1)


class FaultCounter(PipelineListener):
    def __init__(self):
        self.counts = Counter()

    def record_fault(self, kind, description, count=1):
        self.counts[kind] += count


@pytest.fixture
def faults():
    return FaultCounter()


@pytest.fixture
def processor(faults):
    return FrameProcessor(ModelSettings(device="cpu"), listener=faults)


def get_verdicts(processor, frames):
    return [item.judgement.verdict for item in processor.process_frames(frames, Context(SETUP))]


def test_a_corrupt_frame_does_not_affect_its_batch(processor):
    corrupt = Frame("s", "2", {"data": replace(HIT.image, data=HIT.image.data[:-100])})
    assert get_verdicts(processor, [HIT, corrupt, BLANK]) == ["hit", "corrupt", "miss"]


def test_a_frame_with_a_defect_is_never_a_miss(processor):
    frames = [replace(frame, defect="a module is absent") for frame in (HIT, BLANK)]
    assert get_verdicts(processor, frames) == ["hit", "unclassified"]


def test_a_frame_with_a_defect_is_not_observed(processor):
    assert processor.observe_frame(BLANK, SETUP) is not None
    assert processor.observe_frame(replace(BLANK, defect="a module is absent"), SETUP) is None


def test_a_classifier_exception_makes_its_batch_unclassified(processor, faults, monkeypatch):
    monkeypatch.setattr(Classifier, "judge", lambda *_, **__: 1 / 0)
    assert get_verdicts(processor, [HIT, BLANK]) == ["unclassified"] * 2
    assert faults.counts == {"model": 2}


def test_an_absent_model_is_an_input_error():
    with pytest.raises(InputError, match="no model"):
        FrameProcessor(ModelSettings(name="absent"))


def test_an_absent_optional_model_makes_frames_unclassified():
    processor = FrameProcessor(ModelSettings(name="absent"), requires_model=False)
    assert get_verdicts(processor, [HIT, BLANK]) == ["unclassified"] * 2


def test_a_frame_that_contradicts_the_calibration_marks_it_as_stale(processor):
    dark_context = Context(SETUP, Calibration(100, NoiseModel(gain=0.001)))
    (processed,) = processor.process_frames([BLANK], dark_context)
    assert processed.judgement.verdict == "unclassified"
    assert processed.judgement.is_calibration_stale
