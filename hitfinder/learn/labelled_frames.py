"""The labelled real frames of a training job."""

from collections.abc import Iterator, Sequence
from math import nan
from pathlib import Path

import numpy as np

from hitfinder.classify.scanner import Scanner
from hitfinder.codec import decode
from hitfinder.config import Config
from hitfinder.detector.context import Context
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Image
from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.learn.labels import get_frame_origin, get_run_ids, read_labels
from hitfinder.learn.trainer import StageCallback
from hitfinder.monitor.logs import log
from hitfinder.serialization import compute_digest

__all__ = ["LabelledFrames"]


class LabelledFrames:
    """The frames of `run` that `label_paths` or `test_label_paths` label.

    Those of `test_label_paths` are reserved for the test set, whatever else labels them.
    `cache_key` is a hash of the files, labels and settings, for naming cached data.
    """

    def __init__(
        self,
        run: CalibratedRun,
        config: Config,
        label_paths: Sequence[Path],
        test_label_paths: Sequence[Path],
    ) -> None:
        self._run, self.scanner = run, Scanner(config.model)
        test_labels = read_labels(test_label_paths, run.files) if test_label_paths else {}
        self._labels = read_labels(label_paths, run.files) | test_labels
        self._indices = sorted(self._labels)
        if len(self._labels) == len(test_labels):
            names = ", ".join(map(str, label_paths))
            raise InputError(f"{names} label no frame to train on; check the input and --labels")
        self._runs = np.where(
            [n in test_labels for n in self._indices], -1, get_run_ids(run.files, self._indices)
        )
        self.has_test_set = bool(test_labels)
        files = {get_frame_origin(run.files, index)[0] for index in self._indices}
        files |= {value for value in (config.detector.mask, config.detector.geometry) if value}
        modification_times = [(file.resolve(), file.stat().st_mtime_ns) for file in sorted(files)]
        self.cache_key = compute_digest(
            modification_times, list(self._labels.items()), self._runs, config
        )[:16]

    def __len__(self) -> int:
        return len(self._indices)

    def iter_frames(
        self, report: StageCallback, part: slice = slice(None), raw: bool = False
    ) -> Iterator[tuple[Image, Context, str, int]]:
        """Yield (image, context, label, run id) for the frames in `part`, skipping corrupt ones.

        Raises InputError for an unclassifiable frame. With `raw`, the caller uses the pixels
        without calibration, so a failed calibration is not an error.
        """
        for position in range(len(self))[part]:
            index = self._indices[position]
            context = self._run.get_context(index)
            calibration = None if raw else context.calibration
            if reason := context.setup.unjudgeable or (calibration and calibration.unjudgeable):
                raise InputError(f"frame {index} cannot be trained on: {reason}")
            try:
                image = Image.from_array(decode(self._run.read_image(index)))
            except CorruptError as error:
                log.warning("skipping corrupt frame %d: %s", index, error)
            else:
                yield image, context, self._labels[index], int(self._runs[position])
            report("reading", position + 1, len(self), nan)
