"""The classifier on a GPU: it gives the CPU's verdicts, and falls back to the CPU on a fault."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from hitfinder.classify import Classifier, learn_calibration
from hitfinder.classify.engine import create_cpu_engine
from hitfinder.classify.fallback import FallbackEngine
from hitfinder.classify.gpu import engine, kernels, network
from hitfinder.classify.gpu.backend import GpuBackend
from hitfinder.classify.scanner import Scanner
from hitfinder.codec import encode
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Setup
from hitfinder.errors import InputError
from hitfinder.frame import Verdict
from tests.classify.gpu.emulator import (
    GPUS,
    ILLEGAL_ADDRESS,
    EmulatedGpu,
    EmulatedNetwork,
    needs_gpu,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run():
    """Blanks, weak and strong hits and a damaged frame, with the CPU's judgements."""
    rng, images = np.random.default_rng(0), []
    rows, columns = np.indices((200, 260))
    for spots, height in [(0, 0), (7, 9), (60, 40), (0, 0), (25, 15)] * 8:
        mean = 1 + 3 * np.exp(-((np.hypot(rows - 100, columns - 130) - 70) ** 2) / 900)
        for y, x in rng.uniform(0, 1, (spots, 2)) * rows.shape:
            mean = mean + height * np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / 1.5)
        images.append(encode(np.where(rows // 5 == 23, 65535, rng.poisson(mean)).astype("u2")))
    cpu, setup = Classifier(ModelSettings(device="cpu")), Setup(rows.shape, np.dtype("u2"))
    context = Context(
        setup, learn_calibration(setup, [cpu.observe_frame(image, setup) for image in images])
    )
    images[3] = replace(images[3], data=images[3].data[:16] + bytes(9) + images[3].data[25:])
    return images, context, cpu.judge(images, context)


@pytest.fixture
def gpu(monkeypatch):
    """Make `Classifier` select an engine on an emulated GPU, and return that GPU."""
    emulated = EmulatedGpu()

    def create_gpu_engine(cpu_engine, worker_index):
        return replace(
            cpu_engine,
            device=f"cuda:{worker_index}",
            backend=GpuBackend(emulated),
            run_patch_network=EmulatedNetwork(cpu_engine.model.network.patches, emulated.device),
        )

    monkeypatch.setattr(network, "_GRAPH_SIZES", (64, 256))  # half precision is slow on a CPU
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(engine, "create_gpu_engine", create_gpu_engine)
    return emulated


def corrupt_output(gpu, monkeypatch, kernel, argument_index):
    """Add 1 to the argument `argument_index` of `kernel` after each of its launches on `gpu`."""
    launch_kernel = gpu.launch_kernel

    def launch_and_corrupt(launched_kernel, warp_count, *arguments):
        launch_kernel(launched_kernel, warp_count, *arguments)
        if launched_kernel is kernel:
            arguments[argument_index].add_(1)

    monkeypatch.setattr(gpu, "launch_kernel", launch_and_corrupt)


def assert_judgements_match(actual, expected):
    assert [judgement.verdict for judgement in actual] == [
        judgement.verdict for judgement in expected
    ]
    for judgement, reference in zip(actual, expected, strict=True):
        assert judgement.score == pytest.approx(reference.score, abs=0.2, rel=0.02, nan_ok=True)
        assert abs(judgement.spots - reference.spots) <= 1
        for axis in ("fs", "ss"):
            np.testing.assert_allclose(
                judgement.peaks[axis][:3], reference.peaks[axis][:3], atol=0.01
            )


@pytest.mark.parametrize("device", GPUS)
def test_verdicts_match_the_cpus(device, run, request):
    images, context, expected = run
    if device == "emulated":
        request.getfixturevalue("gpu")
    classifier = Classifier(ModelSettings())
    assert_judgements_match(classifier.judge(images, context), expected)
    for n in (0, 3, 2):  # alone: a blank, the damaged frame, which has no candidates, and a hit
        assert_judgements_match(classifier.judge([images[n]], context), [expected[n]])
    assert classifier.device == "cuda:0"
    assert [expected[n].verdict for n in (2, 3)] == [Verdict.HIT, Verdict.CORRUPT]


@pytest.mark.parametrize(
    ("kernel", "argument_index", "cause"),
    [
        (kernels.decode_frames, -2, "decoded pixels"),
        (kernels.decode_frames, -1, "decode error"),
        (kernels.describe_candidates, -1, "candidates match"),
        (kernels.describe_candidates, -2, "patch network"),
    ],
)
def test_a_gpu_that_fails_its_self_test_is_not_used(
    gpu, monkeypatch, kernel, argument_index, cause
):
    corrupt_output(gpu, monkeypatch, kernel, argument_index)
    faults = []
    assert Classifier(ModelSettings(), on_device_fault=faults.append).device == "cpu"
    (fault,) = faults
    assert cause in fault


def test_a_failed_self_test_is_an_error_if_cuda_is_required(gpu, monkeypatch):
    corrupt_output(gpu, monkeypatch, kernels.decode_frames, -2)
    with pytest.raises(InputError, match=r"decoded pixels.*use --device cpu"):
        Classifier(ModelSettings(device="cuda"))


def test_a_driver_error_is_reported_once_and_costs_no_verdict(gpu, run):
    images, context, expected = run
    faults = []
    classifier = Classifier(ModelSettings(device="cuda"), on_device_fault=faults.append)
    assert_judgements_match(classifier.judge(images[:2], context), expected[:2])
    gpu.driver.status = ILLEGAL_ADDRESS
    for _ in range(2):
        assert_judgements_match(classifier.judge(images[:5], context), expected[:5])
    (fault,) = faults
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in fault
    assert classifier.device == "cpu"


def test_the_audit_detects_pixels_that_become_wrong(gpu, run, monkeypatch):
    images, context, expected = run
    cpu_engine, faults = create_cpu_engine("default", Scanner(ModelSettings())), []
    gpu_engine = engine.create_gpu_engine(cpu_engine, 0)
    fallback = FallbackEngine(gpu_engine, cpu_engine, faults.append, audit_interval=3)
    fallback.predict_frames(images[:2], context)
    assert (fallback.device, faults) == ("cuda:0", [])
    corrupt_output(gpu, monkeypatch, kernels.decode_frames, -2)
    scores = [p.score for p in fallback.predict_frames(images[:3], context).predictions]
    assert scores == pytest.approx([judgement.score for judgement in expected[:3]], abs=1e-3)
    assert (fallback.device, len(faults)) == ("cpu", 1)


def test_input_that_the_cpu_rejects_too_is_not_a_gpu_fault(gpu, run):
    cpu_engine, faults = create_cpu_engine("default", Scanner(ModelSettings())), []
    fallback = FallbackEngine(engine.create_gpu_engine(cpu_engine, 0), cpu_engine, faults.append)
    with pytest.raises(ValueError, match="layout"):
        fallback.predict_frames([encode(np.zeros((8, 8), "u2"))], run[1])
    assert (fallback.device, faults) == ("cuda:0", [])


POISON_CONTEXT = """
import numpy as np, torch
from hitfinder.classify import Classifier
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Setup
from hitfinder.frame import Image

faults, pixels = [], np.random.default_rng(0).poisson(3, (256, 256)).astype("u2")
classifier = Classifier(ModelSettings(device="cuda"), on_device_fault=faults.append)
arguments = [Image.of(pixels)], Context(Setup(pixels.shape, pixels.dtype))
print(classifier.judge(*arguments)[0].verdict, classifier.device)
torch._assert_async(torch.zeros(1, device="cuda"))  # every later CUDA call of this process fails
print(classifier.judge(*arguments)[0].verdict, classifier.device, len(faults))
"""


@needs_gpu
def test_a_device_side_assertion_on_a_real_gpu_costs_no_verdict():
    output = subprocess.check_output([sys.executable, "-c", POISON_CONTEXT], text=True)
    assert output.splitlines() == ["miss cuda:0", "miss cpu 1"]


@needs_gpu
def test_a_whole_frame_network_gives_the_cpus_scores(run):
    images, context, _ = run
    actual, expected = (
        [j.score for j in Classifier(ModelSettings("alexnet", device)).judge(images[:3], context)]
        for device in ("cuda", "cpu")
    )
    assert actual == pytest.approx(expected, abs=0.2, rel=0.02)


def test_without_a_gpu_auto_selects_the_cpu_and_reports_no_fault(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    faults = []
    assert Classifier(ModelSettings(), on_device_fault=faults.append).device == "cpu"
    assert faults == []


def test_without_a_gpu_cuda_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no CUDA GPU"):
        Classifier(ModelSettings(device="cuda"))


def test_each_stage_time_is_reported_once_per_batch(run):
    images, context, _ = run
    calls = []
    classifier = Classifier(ModelSettings(device="cpu"), on_stage_time=lambda *c: calls.append(c))
    classifier.judge(images[:3], context)
    stages = [(stage, frame_count) for stage, _, frame_count in calls]
    assert stages == [("decode", 3), ("contrast", 3), ("network", 3)]
