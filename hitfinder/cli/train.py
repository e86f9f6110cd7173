"""`hitfinder train`"""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from hitfinder.cli import _options as options
from hitfinder.errors import InputError, OutputError

__all__ = ["command"]

_DEFAULT_EXPERIMENTS, _WHOLE_FRAME_EXPERIMENTS = {"default": 1600, "forest": 200, "svm": 200}, 500
_EXPERIMENTS_WITH_LABELS = 100  # simulated data prevents catastrophic forgetting
_EXIT_INTERRUPTED = 130


def command(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The weights file.")],
    inputs: Annotated[
        list[Path] | None, Argument(help="The labelled frames. Default: the files the labels name.")
    ] = None,
    model: Annotated[
        str, Option(help="default, alexnet, deepfreak, forest, svm, or weights to fine-tune.")
    ] = "default",
    labels: Annotated[
        list[Path] | None,
        Option(
            help="A CSV file, CXIDB 76 annotations, a DiffraNet directory or a CrystFEL stream."
        ),
    ] = None,
    test_labels: Annotated[
        list[Path] | None, Option(help="Labels of frames to test on. Default: the last block.")
    ] = None,
    experiments: Annotated[
        int | None,
        Option(
            min=0,
            max=100_000,
            help="Experiments to simulate. Default: the model's own; 100 with labels.",
        ),
    ] = None,
    fresh: Annotated[
        bool | None, Option(help="Start from random weights. Default: unless there are labels.")
    ] = None,
    published: Annotated[
        bool, Option("--published", help="Use the paper's preprocessing, optimiser and split.")
    ] = False,
    search: Annotated[int, Option(min=0, metavar="TRIALS", help="Tune the optimiser first.")] = 0,
    steps: Annotated[int | None, Option(min=1, help="Batches of frames.")] = None,
    patch_steps: Annotated[
        int | None, Option(min=0, help="Batches of patches, for the default model.")
    ] = None,
    batch: Annotated[int | None, Option(min=1, max=4096, help="Frames in a batch.")] = None,
    rate: Annotated[float | None, Option(min=1e-9, max=10, help="The learning rate.")] = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1)] = 0,
    work: Annotated[
        Path | None,
        Option(help="Keep examples and checkpoints here. Default: beside -o, until the end."),
    ] = None,
    workers: Annotated[int | None, Option(min=1, help="Cores to use. Default: up to 8.")] = None,
    device: options.Device = None,
    dataset: options.Dataset = None,
    config: options.ConfigFile = None,
    detector: options.Detector = None,
    geometry: options.Geometry = None,
    mask: options.Mask = None,
    mask_good: options.MaskGood = None,
) -> None:
    """Train a model on simulated frames, labelled ones or both. Run it again to resume.

    Example: hitfinder train --model alexnet --labels labels.csv -o ours.safetensors
    """
    import torch

    from hitfinder.cli._training import check_weights_path, track_stages
    from hitfinder.config import load_config
    from hitfinder.learn.calibrated import CalibratedRun
    from hitfinder.learn.job import TrainingJob
    from hitfinder.learn.labelled_frames import LabelledFrames
    from hitfinder.learn.labels import find_labelled_files
    from hitfinder.learn.train import check_job, get_model_kind, train_model
    from hitfinder.monitor.logs import log

    overrides = options.build_overrides(
        model="default",
        device=device,
        dataset=dataset,
        detector=detector,
        geometry=geometry,
        mask=mask,
        mask_good=mask_good,
    )
    settings, kind = load_config(config, overrides), get_model_kind(model)
    if (inputs or test_labels) and not labels:
        raise InputError("real frames need --labels; without labels, use `hitfinder adapt`")
    if experiments is None:
        default_count = _DEFAULT_EXPERIMENTS.get(kind, _WHOLE_FRAME_EXPERIMENTS)
        experiments = default_count if not labels else 0 if published else _EXPERIMENTS_WITH_LABELS
    if not (experiments or labels):
        raise InputError("there is nothing to train on; give --labels, or raise --experiments")
    if fresh is None:
        fresh = model == kind and (published or not labels)
    has_gpu = torch.cuda.is_available()
    if settings.model.device == "cuda" and not has_gpu:
        raise InputError("torch finds no CUDA GPU on this machine; use --device cpu")
    job = TrainingJob(
        model,
        work or output.with_name(f"{output.name}.work"),
        experiments,
        fresh,
        published,
        seed,
        workers or min(os.cpu_count() or 1, 8),
        "cuda" if has_gpu and settings.model.device != "cpu" else "cpu",
        search,
        steps,
        patch_steps,
        batch,
        rate,
    )
    check_job(job)
    check_weights_path(output)
    try:
        with ExitStack() as stack:
            report_progress, labelled_frames = stack.enter_context(track_stages()), None
            if labels:
                files = inputs or find_labelled_files([*labels, *(test_labels or ())])
                run = stack.enter_context(CalibratedRun(files, settings))
                labelled_frames = LabelledFrames(run, settings, labels, test_labels or ())
            job.work_directory.mkdir(parents=True, exist_ok=True)
            lines = train_model(job, labelled_frames, output, report_progress)
    except KeyboardInterrupt:
        log.warning("stopped before the end; run the same command again to resume")
        raise Exit(_EXIT_INTERRUPTED) from None
    except OSError as error:
        raise OutputError(f"cannot write: {error}; free space, or change -o or --work") from None
    if work is None:
        shutil.rmtree(job.work_directory)
    print(*lines, f"wrote {output}", sep="\n")
