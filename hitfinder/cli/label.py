"""`hitfinder label`"""

import signal
import sys
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Annotated

from typer import Argument, Option, launch

from hitfinder.cli import _options as options
from hitfinder.errors import InputError

__all__ = ["command"]


def command(
    inputs: Annotated[list[Path], Argument(help="Files, directories, patterns or list files.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The CSV file to add labels to.")
    ] = Path("labels.csv"),
    labels: Annotated[
        list[Path] | None, Option(help="Labels or a CrystFEL stream to check against the model.")
    ] = None,
    frames: Annotated[
        int, Option(min=1, help="Frames to choose from, spread over the run.")
    ] = 2000,
    http: Annotated[
        str, Option(metavar="HOST:PORT", help="Where to serve. Default: a free port on loopback.")
    ] = "0",
    browser: Annotated[bool, Option(help="Open the page, if run from a terminal.")] = True,
    dataset: options.Dataset = None,
    config: options.ConfigFile = None,
    detector: options.Detector = None,
    geometry: options.Geometry = None,
    mask: options.Mask = None,
    mask_good: options.MaskGood = None,
    model: options.Model = None,
    device: options.Device = None,
) -> None:
    """Label frames by keyboard in a browser, the uncertain ones first. Each key is saved at once.

    Example: hitfinder label run.cxi -o labels.csv
    """
    import numpy as np

    from hitfinder.cli._progress import track_progress
    from hitfinder.config import load_config
    from hitfinder.learn.calibrated import CalibratedRun
    from hitfinder.learn.label_files import LabelLog
    from hitfinder.learn.labelling.label_store import LabelStore
    from hitfinder.learn.labelling.order import find_unindexed_frames, order_frames
    from hitfinder.learn.labelling.server import create_application
    from hitfinder.learn.labels import read_labels
    from hitfinder.monitor.logs import log_to_stderr
    from hitfinder.monitor.server import serve_application
    from hitfinder.pipeline.calibration import select_sample_indices

    log_to_stderr()
    overrides = options.build_overrides(
        dataset=dataset,
        detector=detector,
        geometry=geometry,
        mask=mask,
        mask_good=mask_good,
        model=model,
        device=device,
    )
    with CalibratedRun(inputs, load_config(config, overrides)) as run:
        reference_labels, unindexed = (
            read_labels(labels or (), run.files),
            find_unindexed_frames(labels or (), run.files),
        )
        label_log = LabelLog(output)
        is_review = any(output.samefile(source) for source in labels or ())
        # One -o file collects the labels of many runs, so a file name alone identifies no run.
        saved_labels = read_labels([output], run.files, allow_moved=is_review)
        candidate_sets = np.arange(len(run)), np.array(sorted({*reference_labels, *unindexed}), int)
        indices = sorted(
            {
                index
                for candidates in candidate_sets
                for index in select_sample_indices(candidates, frames)
            }
        )
        judgements = dict(
            zip(
                indices,
                track_progress(run.judge_frames(indices), "judging", len(indices)),
                strict=True,
            )
        )
        if not is_review:
            reference_labels = {
                index: label
                for index, label in reference_labels.items()
                if index not in saved_labels
            }
        threshold = run.classifier.get_threshold(run.get_context(0))
        if not (
            entries := order_frames(
                judgements, threshold, reference_labels, unindexed, saved_labels
            )
        ):
            raise InputError("every frame of the input is corrupt; give an intact copy")
        store = LabelStore(run, entries, label_log, saved_labels)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with serve_application(http, create_application(store)) as url, suppress(KeyboardInterrupt):
            print(f"label at {url} and stop with Ctrl-C", flush=True)
            if browser and sys.stdout.isatty():
                launch(url)
            Event().wait()
    print(f"{output} labels {len(store.labels):,} of these frames; train with --labels {output}")
