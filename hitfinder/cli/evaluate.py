"""`hitfinder evaluate`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfinder.cli import _options as options
from hitfinder.errors import InputError

__all__ = ["command"]


def command(
    inputs: Annotated[list[Path], Argument(help="Files, directories, patterns or list files.")],
    labels: Annotated[
        list[Path] | None,
        Option(help="A labels file or directory. Default: NAME.labels.csv beside the input."),
    ] = None,
    inject: Annotated[
        bool, Option("--inject", help="Use no labels: add spots to misses, and see what is kept.")
    ] = False,
    misses: Annotated[int, Option(min=1, help="With --inject: how many misses to use.")] = 50,
    spot_sigma: Annotated[
        float, Option(min=0.3, max=3, help="With --inject: a spot's width in pixels.")
    ] = 0.7,
    seed: Annotated[int, Option(min=0, help="With --inject: seed of the spot positions.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    dataset: options.Dataset = None,
    config: options.ConfigFile = None,
    detector: options.Detector = None,
    geometry: options.Geometry = None,
    mask: options.Mask = None,
    mask_good: options.MaskGood = None,
    model: Annotated[
        str | None,
        Option(help="A shipped model, a weights file, or a texture baseline: forest or svm."),
    ] = None,
    device: options.Device = None,
    blank_share: options.BlankShare = None,
) -> None:
    """Score a model against labels, or find its detection limit on your own frames.

    Example: hitfinder evaluate run.cxi --inject
    """
    if inject and labels:
        raise InputError("--inject uses no labels; give one of --inject and --labels")
    labels = labels or [inputs[0].parent / f"{inputs[0].stem}.labels.csv"]
    if not inject and not labels[0].exists():
        raise InputError(f"there is no {labels[0]}; give --labels, or --inject, which needs none")

    import msgspec
    import numpy as np
    from rich.console import Console

    from hitfinder.classify.scanner import Scanner
    from hitfinder.cli._progress import track_progress
    from hitfinder.config import load_config
    from hitfinder.learn.calibrated import CalibratedRun
    from hitfinder.learn.evaluate import injected, labelled, tables
    from hitfinder.learn.labels import read_labels
    from hitfinder.learn.texture import BASELINES, TextureBaseline
    from hitfinder.learn.train import get_model_kind
    from hitfinder.monitor.logs import log_to_stderr

    overrides = options.build_overrides(
        dataset=dataset,
        detector=detector,
        geometry=geometry,
        mask=mask,
        mask_good=mask_good,
        model=model,
        device=device,
        blank_share=blank_share,
    )
    settings = load_config(config, overrides)
    log_to_stderr(settings.monitor.log_format)
    baseline = None
    if get_model_kind(settings.model.name) in BASELINES:
        if inject:
            raise InputError("a texture baseline is scored on labels alone; leave out --inject")
        baseline = TextureBaseline(settings.model.name)
        settings = load_config(config, overrides | {"model.name": "default"})  # for calibration
    result: object
    with CalibratedRun(inputs, settings) as run:
        if inject:
            rng = np.random.default_rng(seed)
            miss_indices = track_progress(injected.find_misses(run, misses, rng), "adding spots")
            scanner = Scanner(settings.model)
            result = limit = injected.measure_detection_limit(
                run, scanner, miss_indices, spot_sigma, rng
            )
            result_tables = [tables.build_limit_table(limit)]
        elif true_labels := read_labels(labels, run.files):
            results = (
                baseline.judge_frames(run, true_labels, settings.model)
                if baseline
                else run.judge_frames(true_labels)
            )
            judgements = track_progress(results, "judging", len(true_labels))
            result = scores = labelled.score_judgements(list(true_labels.values()), judgements)
            result_tables = list(tables.build_score_tables(scores))
        else:
            raise InputError(f"{labels[0]} labels no frame of the input; check that they match")
    if as_json:
        print(msgspec.json.encode(result).decode())
    else:
        Console().print(*result_tables)
