"""A training loop that can be interrupted at any time and resumes with identical results."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from hitfinder.errors import InputError

__all__ = ["DivergenceError", "Schedule", "StepCallback", "autocast_bfloat16", "run_training_loop"]

StepCallback = Callable[[int, int, float], None]  # completed steps, total steps, recent loss

CHECKPOINT_INTERVAL_S = 30.0
_WARM_UP_FRACTION = 0.1  # of the steps


class DivergenceError(InputError):
    """The loss has become NaN or infinite."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """Step count, batch size, learning rate, weight decay and momentum of one training stage.

    `rate_policy` selects how the learning rate decays. Checkpoint names hash this class's `repr`.
    """

    step_count: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    momentum: float = 0.9
    # "cosine" uses AdamW. The others are the published schedules, and use SGD.
    rate_policy: Literal["cosine", "exponential", "tenths"] = "cosine"

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate for the zero-based `step`."""
        progress = step / self.step_count
        if self.rate_policy == "exponential":
            return self.learning_rate * 1e-3**progress
        if self.rate_policy == "tenths":
            return self.learning_rate * 0.1 ** int(5 * progress)
        warm_up = min((step + 1) / (_WARM_UP_FRACTION * self.step_count), 1)
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * progress)) / 2

    def create_optimiser(self, module: nn.Module) -> torch.optim.Optimizer:
        """Return this schedule's optimiser for the parameters of `module`."""
        parameters = module.parameters()
        if self.rate_policy == "cosine":
            betas = self.momentum, 0.99
            return torch.optim.AdamW(
                parameters, betas=betas, weight_decay=self.weight_decay, fused=True
            )
        return torch.optim.SGD(parameters, momentum=self.momentum, weight_decay=self.weight_decay)


def autocast_bfloat16(device: torch.device) -> torch.autocast:
    """Return a bfloat16 autocast context, enabled only if `device` supports that type natively.

    It about halves the time of a convolution.
    """
    is_supported = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.autocast(device.type, torch.bfloat16, enabled=is_supported)


def run_training_loop(
    module: nn.Module,
    compute_loss: Callable[[int], Tensor],
    schedule: Schedule,
    checkpoint: Path | None,
    report: StepCallback,
) -> None:
    """Train `module` in place by `schedule`, resuming from `checkpoint` if that file exists.

    `compute_loss(step)` must choose its batch from the step number alone. Raises DivergenceError if
    the loss is not finite.
    """
    optimiser = schedule.create_optimiser(module.train())
    first_step = (
        _load_checkpoint(checkpoint, module, optimiser) if checkpoint and checkpoint.exists() else 0
    )
    recent_loss, last_save_time = 0.0, time.monotonic()
    for step in range(first_step, schedule.step_count):
        optimiser.param_groups[0]["lr"] = schedule.get_learning_rate(step)
        optimiser.zero_grad()
        loss = compute_loss(step)
        if not loss.isfinite():
            raise DivergenceError(f"training diverged at step {step}; lower --rate")
        loss.backward()
        if schedule.rate_policy == "cosine":
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimiser.step()
        is_last_step = step + 1 == schedule.step_count
        if checkpoint and (
            is_last_step or time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_S
        ):
            _save_checkpoint(checkpoint, module, optimiser, step + 1)
            last_save_time = time.monotonic()
        recent_loss += (loss.item() - recent_loss) / min(step + 1 - first_step, 100)
        report(step + 1, schedule.step_count, recent_loss)
    module.eval()


def _save_checkpoint(
    path: Path, module: nn.Module, optimiser: torch.optim.Optimizer, step_count: int
) -> None:
    """Atomically write the states of `module` and `optimiser`, and `step_count`, to `path`."""
    tensors = {f"module/{key}": value for key, value in module.state_dict().items()}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"{index}/{key}": value for key, value in state.items()}
    tensors["descent/done"] = torch.tensor(step_count)
    temporary_path = path.with_suffix(".part")
    save_file({key: value.cpu().contiguous() for key, value in tensors.items()}, temporary_path)
    temporary_path.replace(path)


def _load_checkpoint(path: Path, module: nn.Module, optimiser: torch.optim.Optimizer) -> int:
    """Restore `module` and `optimiser` from `path`, and return the number of completed steps."""
    groups: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, value in load_file(path).items():
        group, key = name.split("/")
        groups[group][key] = value
    module.load_state_dict(groups.pop("module"))
    step_count, parameters = groups.pop("descent")["done"], list(module.parameters())
    # The fused optimiser ignores strides, so each state needs its parameter's memory layout.
    state = {
        int(index): {
            key: torch.empty_like(parameters[int(index)]).copy_(value) if value.ndim else value
            for key, value in values.items()
        }
        for index, values in groups.items()
    }
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return int(step_count)
