from math import log

import numpy as np
import pytest
import torch
from torch import nn

from hitfinder.learn import training_loop
from hitfinder.learn.search import search_schedule
from hitfinder.learn.training_loop import DivergenceError, Schedule, run_training_loop


def train_small_module(schedule, checkpoint, stop_at=None):
    """Return the trained state and the steps that ran. Interrupts itself at step `stop_at`."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3))
    module.to(memory_format=torch.channels_last)
    steps = []

    def compute_loss(step):
        if step == stop_at:
            raise KeyboardInterrupt
        steps.append(step)
        x = torch.from_numpy(np.random.default_rng(step).random((4, 2, 5, 5), np.float32))
        return (module(x) - x[:, :1, :3, :3]).square().mean()

    run_training_loop(module, compute_loss, schedule, checkpoint, lambda *_: None)
    return module.state_dict(), steps


@pytest.mark.parametrize("rate_policy", ["cosine", "exponential", "tenths"])
def test_resumed_training_gives_identical_weights(rate_policy, tmp_path, monkeypatch):
    monkeypatch.setattr(training_loop, "CHECKPOINT_INTERVAL_S", -1)
    schedule, checkpoint = (
        Schedule(12, 4, 0.05, 0.01, rate_policy=rate_policy),
        tmp_path / "saved.safetensors",
    )
    with pytest.raises(KeyboardInterrupt):
        train_small_module(schedule, checkpoint, stop_at=7)
    (resumed, steps), (uninterrupted, _) = (
        train_small_module(schedule, checkpoint),
        train_small_module(schedule, None),
    )
    assert steps == [7, 8, 9, 10, 11]
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


def test_exponential_schedule_ends_at_a_thousandth():
    assert Schedule(100, 1, 0.1, 0, rate_policy="exponential").get_learning_rate(
        100
    ) == pytest.approx(1e-4)


def test_tenths_schedule_drops_after_each_fifth_of_the_steps():
    tenths = Schedule(50, 1, 1, 0, rate_policy="tenths")
    assert [tenths.get_learning_rate(step) for step in (9, 10, 20)] == pytest.approx([1, 0.1, 0.01])


def test_divergence_is_an_error():
    with pytest.raises(DivergenceError, match="--rate"):
        train_small_module(Schedule(50, 4, 1e20, 0, rate_policy="tenths"), None)


def run_search():
    """Return the best schedule for a loss with its minimum at rate 0.001, and each fit's steps."""
    pytest.importorskip("optuna")
    defaults, step_counts = Schedule(90, 8, 0.01, 0.01), []

    def compute_loss(schedule):
        step_counts.append(schedule.step_count)
        if schedule.learning_rate > 0.05:
            raise DivergenceError
        return abs(log(schedule.learning_rate / 0.001)) + 1 / schedule.step_count

    return search_schedule(defaults, compute_loss, 30, seed=1), step_counts


def test_search_finds_the_best_rate():
    best, _ = run_search()
    assert best.step_count == 90
    assert best.learning_rate == pytest.approx(0.001, rel=0.5)


def test_search_prunes_poor_trials():
    _, step_counts = run_search()
    assert step_counts.count(90) < step_counts.count(10) == 30


def test_search_is_repeatable():
    assert run_search() == run_search()
