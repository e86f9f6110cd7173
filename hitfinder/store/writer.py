"""A worker's CXI files: opened on demand, and rotated by layout, series, size and age."""

import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path

from hitfinder.codec import encode
from hitfinder.config.run import MB, OutputSettings
from hitfinder.detector.context import Context
from hitfinder.frame import Frame, Judgement
from hitfinder.indexing import IndexingContext
from hitfinder.store.cxi import CxiWriter, to_hdf5_chunk
from hitfinder.store.file_io import sync_path, translate_write_errors
from hitfinder.store.journal import (
    ChannelLayout,
    FrameRecord,
    JournalHeader,
    JournalWriter,
    MaskRecord,
    Provenance,
)
from hitfinder.store.masks import build_mask_bits
from hitfinder.store.output_directory import CompletedFile
from hitfinder.store.paths import FRAME_LOG, UNFINISHED_DIRECTORY
from hitfinder.store.rows import Row

__all__ = ["FrameWriter", "StorageTarget"]

_MAX_OPEN_FILES = 4  # series overlap at their ends, and a layout may alternate


@dataclass(frozen=True, eq=False)
class StorageTarget:
    """A context, with the frame list and the group of files that its frames are stored in."""

    context: Context
    list_name: str  # the stem of their .lst and .geom pair
    file_group: int  # a file holds one group, because it holds one mask
    indexing: IndexingContext | None = None

    @cached_property
    def mask_record(self) -> MaskRecord:
        context = self.context
        return MaskRecord(
            context.version, bytes(encode(build_mask_bits(context)).data), context.calibration
        )


@dataclass
class _OpenFile:
    name: str
    series: str
    cxi: CxiWriter
    journal: JournalWriter
    open_time: float
    size_bytes: int = 0


class FrameWriter:
    """Writes one worker's frames to CXI files in `output_directory`, with `tag` in their names.

    Use it from one thread. A background thread finalizes and syncs each file and then calls
    `on_completed`, so rotation delays no verdict. If `is_live`, each series has its own files.
    """

    def __init__(
        self,
        output_directory: Path,
        tag: str,
        on_completed: Callable[[CompletedFile], None],
        *,
        is_live: bool,
        subdirectory: str = UNFINISHED_DIRECTORY,
    ) -> None:
        self._log_path = output_directory / FRAME_LOG
        self._directory = output_directory / subdirectory
        self._tag = tag
        self._on_completed = on_completed
        self._is_live = is_live
        self._file_numbers = count(1)
        self._open_files: dict[object, _OpenFile] = {}
        self._finalize_executor = ThreadPoolExecutor(1)
        self._finalize_futures: list[Future[None]] = []

    def write_frame(
        self,
        row: Row,
        frame: Frame,
        judgement: Judgement,
        target: StorageTarget,
        provenance: Provenance,
        limits: OutputSettings,
    ) -> int:
        """Store `frame` and its `judgement`, set `row.file` and `row.slot`; return the bytes used.

        The frame survives a kill once this returns. `target` and `provenance` select the file, and
        `limits.file_frames` is the capacity of a new one.
        """
        images = {name: to_hdf5_chunk(image) for name, image in frame.channels.items()}
        channels = tuple(
            ChannelLayout(name, image.shape, image.dtype.str, image.encoding)
            for name, image in images.items()
        )
        series = frame.series if self._is_live else ""
        key = (series, channels, provenance.version, target.file_group)
        with translate_write_errors(self._directory):
            file = self._open_files.get(key)
            if file is None:
                if len(self._open_files) >= _MAX_OPEN_FILES:
                    self._schedule_finalize(next(iter(self._open_files)))
                setup = replace(target.context.setup, mask=None)
                log_offset = self._log_path.stat().st_size
                header = JournalHeader(channels, provenance, setup, target.list_name, log_offset)
                file = self._open_files[key] = self._open_file(series, header, limits.file_frames)
            contents = file.journal.contents
            if target.context.version not in contents.mask_records:
                file.journal.append_record(target.mask_record)
            extents = file.cxi.write_frame([image.data for image in images.values()])
            row.file, row.slot = f"{file.name}.cxi", len(contents.frame_records)
            file.journal.append_record(
                FrameRecord(row, judgement.peaks, judgement.probabilities, extents)
            )
        size = sum(length for _, length in extents)
        file.size_bytes += size
        return size

    def rotate_files(
        self, limits: OutputSettings, has_series_ended: Callable[[str], bool] = lambda _: False
    ) -> None:
        """Finalize the files that reach `limits`, or for whose series `has_series_ended` is True.

        Call this after each `write_frame`, once the row has been reported: rows must be logged
        before their file is published.
        """
        now = time.monotonic()
        for key, file in list(self._open_files.items()):
            if (
                len(file.journal.contents.frame_records) >= file.cxi.capacity
                or file.size_bytes >= limits.file_mb * MB
                or now - file.open_time >= limits.file_age_s
                or has_series_ended(file.series)
            ):
                self._schedule_finalize(key)
        self._collect_results(max_pending=2 * _MAX_OPEN_FILES)

    def close(self) -> None:
        for key in list(self._open_files):
            self._schedule_finalize(key)
        self._finalize_executor.shutdown()
        self._collect_results(max_pending=0)

    def _open_file(self, series: str, header: JournalHeader, capacity: int) -> _OpenFile:
        """Create a CXI file for `capacity` frames of `series`, and its journal with `header`."""
        label = re.sub(r"[^A-Za-z0-9]+", "-", series).strip("-")[:40]
        for number in self._file_numbers:
            name = "_".join(filter(None, ("frames", label, self._tag, f"{number:04}")))
            if not self._log_path.with_name(f"{name}.cxi").exists():  # copied in from another run
                break
        journal = JournalWriter(self._directory / f"{name}.journal", header)
        cxi = CxiWriter(self._directory / f"{name}.part", header.channels, capacity)
        return _OpenFile(name, series, cxi, journal, time.monotonic())

    def _schedule_finalize(self, key: object) -> None:
        """Stop writing to the open file with this `key`, and finalize it in the background."""
        self._finalize_futures.append(
            self._finalize_executor.submit(self._finalize_file, self._open_files.pop(key))
        )

    def _finalize_file(self, file: _OpenFile) -> None:
        """Write the metadata of `file`, close and sync it, and report it to `on_completed`."""
        part_path = self._directory / f"{file.name}.part"
        contents = file.journal.contents
        with translate_write_errors(part_path):
            file.journal.close()
            if not contents.frame_records:  # its first write failed; recovery deletes it
                file.cxi.close()
                return
            file.cxi.finalize_file(contents)
            sync_path(part_path)
        self._on_completed(CompletedFile.from_journal(file.name, contents))

    def _collect_results(self, max_pending: int) -> None:
        """Wait until at most `max_pending` files are being finalized; raise their errors."""
        while self._finalize_futures and (
            len(self._finalize_futures) > max_pending or self._finalize_futures[0].done()
        ):
            self._finalize_futures.pop(0).result()
