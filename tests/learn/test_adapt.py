import numpy as np
import pytest

from hitfinder.learn.adapt.verify import ComparisonRow, get_rejection_reason
from hitfinder.learn.simulate.files import write_run
from tools.adapt_benchmark import ArtefactSimulator, score_labelled_run


@pytest.mark.slow
def test_an_unseen_artefact_is_learned_and_hidden_weak_hits_are_not(hitfinder, tmp_path):
    simulator = ArtefactSimulator("comets", 0.12, seed=2, crystal_share=0.4)
    training_run = write_run(tmp_path / "own.cxi", simulator, range(220))[0]
    test_run = write_run(tmp_path / "fresh.cxi", simulator, range(300, 450))[0]
    weights = tmp_path / "adapted.safetensors"
    options = "--experiments", 3, "--steps", 200, "--workers", 1
    assert f"wrote {weights}" in hitfinder("adapt", training_run, "-o", weights, *options)
    (labels, _, before), (_, _, after) = (
        score_labelled_run(test_run, m) for m in ("default", weights)
    )
    assert after[labels == "miss"].mean() < before[labels == "miss"].mean() / 2
    assert after[np.isin(labels, ("maybe", "hit"))].mean() > 0.93


@pytest.mark.parametrize(
    ("blanks", "injected", "clear", "cause"),
    [
        ((0.8, 0.02), (0.99, 0.96), (1, 1), ""),
        ((0.8, 0.02), (0.99, 0.8), (1, 1), "fewer weak hits"),
        ((0.1, 0.02), (0.95, 0.9), (1, 1), "fewer weak hits"),
        ((0.8, 0.02), (0.99, 0.99), (1, 0.95), "clear hit"),
        ((0.01, 0.0), (0.95, 0.96), (1, 1), "about as well"),
        ((0.5, 0.45), (0.95, 0.96), (1, 1), "about as well"),
    ],
)
def test_weights_are_written_only_if_better(blanks, injected, clear, cause):
    reason = get_rejection_reason(
        *(ComparisonRow("", 200, *fractions) for fractions in (blanks, injected, blanks, clear))
    )
    assert cause in reason
    assert bool(reason) == bool(cause)


@pytest.mark.parametrize(
    ("model", "cause"), [("default", "at least 100"), ("alexnet", "only the default model")]
)
def test_invalid_input_is_refused(hitfinder, tmp_path, model, cause):
    short = write_run(tmp_path / "short.cxi", ArtefactSimulator("none", 0.05, 0), range(3))[0]
    command = "adapt", short, "-o", tmp_path / "out.safetensors"
    assert cause in hitfinder(*command, "--model", model, code=2)
