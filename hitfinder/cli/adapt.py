"""`hitfinder adapt`"""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfinder.cli import _options as options
from hitfinder.errors import InputError

__all__ = ["command"]


def command(
    inputs: Annotated[list[Path], Argument(help="A run with many blanks. It may hold hits too.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The weights file.")],
    frames: Annotated[int, Option(min=100, help="How many frames to use, at most.")] = 600,
    experiments: Annotated[
        int, Option(min=2, help="Experiments to simulate, against catastrophic forgetting.")
    ] = 75,
    steps: Annotated[int, Option(min=1, help="Batches in each stage of training.")] = 1200,
    seed: Annotated[int, Option(min=0, max=2**63 - 1)] = 1,
    workers: Annotated[int | None, Option(min=1, help="Cores to use. Default: up to 8.")] = None,
    dataset: options.Dataset = None,
    config: options.ConfigFile = None,
    detector: options.Detector = None,
    geometry: options.Geometry = None,
    mask: options.Mask = None,
    mask_good: options.MaskGood = None,
    model: options.Model = None,
    blank_share: options.BlankShare = None,
) -> None:
    """Fit the default model to your beamline, without labels. Writes weights only if better.

    Example: hitfinder adapt run.cxi -o beamline.safetensors
    """
    from hitfinder.cli._training import check_weights_path, track_stages
    from hitfinder.config import load_config
    from hitfinder.learn.adapt import AdaptationConfig, adapt_model
    from hitfinder.learn.calibrated import CalibratedRun
    from hitfinder.learn.train import get_model_kind

    overrides = options.build_overrides(
        dataset=dataset,
        detector=detector,
        geometry=geometry,
        mask=mask,
        mask_good=mask_good,
        model=model,
        blank_share=blank_share,
    )
    settings = load_config(config, overrides)
    if (kind := get_model_kind(settings.model.name)) != "default":
        raise InputError(
            f"only the default model adapts; give {kind} labels, with `hitfinder train`"
        )
    check_weights_path(output)
    adaptation_config = AdaptationConfig(
        frames, experiments, steps, seed, workers or min(os.cpu_count() or 1, 8)
    )
    with track_stages() as report_progress, CalibratedRun(inputs, settings) as run:
        comparison = adapt_model(run, settings.model, adaptation_config, output, report_progress)
    message = f"wrote {output}; use it with --model"
    if comparison.rejection_reason:
        message = f"wrote nothing: {comparison.rejection_reason}"
    print(*comparison.format_lines(), message, sep="\n")
