"""The options of one `hitfinder train` command."""

from dataclasses import dataclass, replace
from pathlib import Path

from hitfinder.learn.training_loop import Schedule

__all__ = ["TrainingJob"]


@dataclass(frozen=True, slots=True)
class TrainingJob:
    """The options of `hitfinder train`. Most fields are named after their flags."""

    model: str  # a name, or the weights file to start from
    work_directory: Path  # holds examples and checkpoints
    experiments: int  # to simulate
    fresh: bool = True  # start from random weights
    published: bool = False  # the paper's preprocessing, optimiser and split
    seed: int = 0
    workers: int = 1
    device: str = "cpu"
    search: int = 0  # trials
    steps: int | None = None  # None here and below: the model's default
    patch_steps: int | None = None
    batch: int | None = None
    rate: float | None = None

    def override_schedule(self, defaults: Schedule) -> Schedule:
        """Return `defaults` with this job's step count, batch size and learning rate, where set."""
        return replace(
            defaults,
            step_count=self.steps or defaults.step_count,
            batch_size=self.batch or defaults.batch_size,
            learning_rate=self.rate or defaults.learning_rate,
        )

    def format_command(self) -> str:
        """Return a command line with the options that affect the weights, without any paths."""
        names = (
            "experiments",
            "seed",
            "workers",
            "search",
            "steps",
            "patch_steps",
            "batch",
            "rate",
        )
        values = {name: getattr(self, name) for name in names} | {"search": self.search or None}
        arguments = [f"--{k.replace('_', '-')} {v}" for k, v in values.items() if v is not None]
        arguments += ["--published"] * self.published + ["--fresh" if self.fresh else "--no-fresh"]
        return " ".join([f"hitfinder train --model {Path(self.model).name}", *arguments])
