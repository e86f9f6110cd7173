"""The state of a labelling session: the queue of frames, their labels and the undo history."""

from collections.abc import Mapping, Sequence

import msgspec

from hitfinder.learn.calibrated import CalibratedRun
from hitfinder.learn.label_files import UNKNOWN, LabelLog
from hitfinder.learn.labelling.order import QueueEntry
from hitfinder.learn.labels import compute_fingerprint, get_frame_origin
from hitfinder.monitor.display_geometry import DisplayGeometry, Grid, Window
from hitfinder.monitor.display_image import DisplayImage
from hitfinder.monitor.pooling import pool_image

__all__ = ["LabelStore"]


class LabelStore:
    """Serves the frames of `entries` and appends their labels to `log`. Not thread-safe.

    A `position` is an index into `entries`. `saved_labels` are those already in `log`, by frame
    index.
    """

    def __init__(
        self,
        run: CalibratedRun,
        entries: Sequence[QueueEntry],
        log: LabelLog,
        saved_labels: Mapping[int, str],
    ) -> None:
        self._run, self.entries, self._log = run, entries, log
        self.labels = dict(saved_labels)
        self._history: list[tuple[int, str]] = []  # position and previous label

    def encode_state(self) -> bytes:
        """Return JSON with the label of each entry, and the number of steps that can be undone."""
        labels = [self.labels.get(entry.index) for entry in self.entries]
        return msgspec.json.encode({"labels": labels, "undoable": len(self._history)})

    def encode_frame(self, position: int, window: Window | None) -> bytes:
        """Return JSON with the image and judgement of the entry at `position`. Raises CorruptError.

        `window` is the region to show; None is the whole frame.
        """
        entry = self.entries[position]
        context, judgement = self._run.get_context(entry.index), entry.judgement
        plane = DisplayGeometry.from_context(context, 0)
        grid = Grid(plane, window)
        pooled = pool_image(self._run.read_image(entry.index), context.build_mask(), grid)
        ss, fs, saturated = (judgement.peaks[name] for name in ("ss", "fs", "saturated"))
        x, y = plane.compute_positions(ss, fs, plane.find_panels(ss, fs)).T.tolist()
        file, file_position = get_frame_origin(self._run.files, entry.index)
        return msgspec.json.encode(
            {
                "index": entry.index,
                "name": f"{file.name}, frame {file_position}".encode(errors="replace").decode(),
                "reason": entry.reason,
                "verdict": judgement.verdict,
                "score": judgement.score,
                "resolution_a": judgement.resolution_a,
                "marks": list(zip(x, y, saturated.tolist(), strict=True)),
                "image": DisplayImage.from_frame(
                    pooled.maxima, grid, pooled.masked, plane.response.gain
                ),
            }
        )

    def set_label(self, position: int, label: str) -> None:
        """Write `label` to disk for the entry at `position`. Raises OutputError."""
        previous_label = self.labels.get(self.entries[position].index, UNKNOWN)
        self._write_label(position, label)
        self._history.append((position, previous_label))

    def undo_label(self) -> int | None:
        """Revert the latest label and return its position, or None if the history is empty."""
        if not self._history:
            return None
        self._write_label(*self._history[-1])
        return self._history.pop()[0]

    def _write_label(self, position: int, label: str) -> None:
        """Log `label` for the entry at `position`, and update `labels`; UNKNOWN removes it."""
        index = self.entries[position].index
        file, file_position = get_frame_origin(self._run.files, index)
        self._log.append_label(
            file, file_position, label, compute_fingerprint(self._run.files, index)
        )
        self.labels[index] = label
        if label == UNKNOWN:
            del self.labels[index]
