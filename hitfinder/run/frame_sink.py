"""The last step for a frame in a worker: storing it if it is kept, and reporting its row."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from hitfinder.codec.framing import read_block_offsets, read_block_size, validate_size
from hitfinder.config import Config
from hitfinder.detector.setup import MISSING_MODULES_FIELD, to_positive_float
from hitfinder.errors import CorruptError
from hitfinder.frame import Encoding, Frame, Image, Judgement, Verdict
from hitfinder.monitor.counters import Fault
from hitfinder.pipeline.frame_processor import ProcessedFrame
from hitfinder.pipeline.indexing import get_indexer
from hitfinder.pipeline.retention import get_keep_reason
from hitfinder.run.messages import Job
from hitfinder.run.report_buffer import ReportBuffer
from hitfinder.store.journal import Provenance
from hitfinder.store.paths import UNFINISHED_DIRECTORY
from hitfinder.store.rejected import RejectedMessageWriter
from hitfinder.store.rows import Row
from hitfinder.store.writer import FrameWriter, StorageTarget
from hitfinder.transport.indexer_feed import NOT_SERVED_WARNING, IndexerClient

__all__ = ["FrameSink", "ReceivedFrame"]


@dataclass(slots=True)
class ReceivedFrame:
    index: int  # as in frames.csv
    frame: Frame
    receive_time: float  # Unix time
    size_bytes: int
    is_logged: bool = False  # its row has been reported


class FrameSink:
    """Writes one sequence of CXI files, from one thread.

    `file_tag` goes into their names, and `subdirectory` holds them while they are open.
    """

    def __init__(
        self,
        job: Job,
        file_tag: str,
        model_hash: str,
        reports: ReportBuffer,
        subdirectory: str = UNFINISHED_DIRECTORY,
        indexer: IndexerClient | None = None,
    ) -> None:
        self._indexer = indexer
        self._reports = reports
        self._rejected = RejectedMessageWriter.from_config(job.output_directory, job.config.output)
        self._plot_collector = reports.plot_collector
        self._plot_collector.apply_settings(
            job.config.monitor, worker_count=job.worker_count, is_live=job.is_live
        )
        self._writer = FrameWriter(
            job.output_directory,
            file_tag,
            reports.record_finished_file,
            is_live=job.is_live,
            subdirectory=subdirectory,
        )
        self.apply_config(job.config, job.settings_version, model_hash)

    def apply_config(self, config: Config, settings_version: int, model_hash: str) -> None:
        """Use `config` for the frames that follow. Another thread may call this."""
        provenance = Provenance(settings_version, config.to_json(), model_hash)
        self._settings = config.output, provenance  # one attribute, so the update is atomic

    def write_frame(
        self,
        received: ReceivedFrame,
        processed: ProcessedFrame,
        target: StorageTarget,
        *,
        is_warming_up: bool = False,
        has_start_message: bool = True,
    ) -> None:
        """Report the row of `received`, and store `processed` in `target` if it is kept.

        `is_warming_up` and `has_start_message` are passed to `get_keep_reason`.
        """
        frame, judgement, image = processed.frame, processed.judgement, processed.image
        output_settings, provenance = self._settings
        if judgement.verdict == Verdict.CORRUPT:
            return self.reject_frame(received, judgement.reason)
        row = self._build_row(received, judgement)
        row.context = target.context.version
        row.lattices = judgement.lattices if processed.is_searched else None
        row.is_indexing_skipped = processed.is_indexing_skipped
        row.kept_as = get_keep_reason(
            frame,
            judgement,
            output_settings,
            target.context.veto,
            is_warming_up=is_warming_up,
            has_start_message=has_start_message,
        )
        if image:
            displayed = frame if image is frame.image else replace(frame, channels={"data": image})
            predict_spots = None
            if target.indexing and judgement.lattices:
                predict = get_indexer(target.indexing).predict_reflections
                predict_spots = partial(predict, fields=row.fields)
            self._plot_collector.record_frame(
                row.index, row.received, displayed, judgement, target.context, predict_spots
            )
        if module_count := to_positive_float(frame.fields.get(MISSING_MODULES_FIELD)):
            description = (
                f"frame {frame.event} lacks {module_count:.0f} module(s), or parts of them"
            )
            self._reports.record_fault(Fault.MISSING_MODULE, description)
        if not row.kept_as:
            return self._report_row(received, row)
        start_time = time.perf_counter()
        try:
            frame = self._remove_corrupt_channels(frame, row)
            size = self._writer.write_frame(
                row, frame, judgement, target, provenance, output_settings
            )
        except CorruptError as error:
            return self.reject_frame(received, str(error))
        self._report_row(received, row, size)
        self._writer.rotate_files(output_settings)
        indexer = self._indexer if row.is_listed else None
        if indexer and image and not indexer.submit_frame(row, image, judgement, target):
            self._reports.record_fault(Fault.NOT_SERVED, NOT_SERVED_WARNING)
        self._reports.record_stage_time("store", time.perf_counter() - start_time)

    def reject_frame(
        self,
        received: ReceivedFrame,
        reason: str,
        parts: Iterable[bytes | memoryview] | None = None,
    ) -> None:
        """Report `received` as corrupt for `reason`, and save `parts` in rejected/.

        `parts` defaults to the encoded channels of the frame.
        """
        if parts is None:
            parts = [image.data for image in received.frame.channels.values()]
        self._save_rejected(received.index, reason, parts)
        judgement = Judgement(Verdict.CORRUPT, reason=reason)
        self._report_row(received, self._build_row(received, judgement))

    def rotate_files(self, has_series_ended: Callable[[str], bool] = lambda _: False) -> None:
        """Finish the files that are full, too old, or of a series for which `has_series_ended`."""
        output_settings, _ = self._settings
        self._writer.rotate_files(output_settings, has_series_ended)

    def close(self) -> None:
        start_time = time.perf_counter()
        self._writer.close()
        self._reports.record_stage_time("close", time.perf_counter() - start_time)
        self._plot_collector.flush()

    def _report_row(self, received: ReceivedFrame, row: Row, pixel_bytes_stored: int = 0) -> None:
        received.is_logged = True
        self._reports.record_row(row, pixel_bytes_stored)

    def _build_row(self, received: ReceivedFrame, judgement: Judgement) -> Row:
        _, provenance = self._settings
        return Row(
            received.index,
            received.frame.series,
            received.frame.event,
            judgement.verdict,
            received.receive_time,
            score=judgement.score,
            spots=judgement.spots,
            saturated=int(judgement.peaks["saturated"].sum()) if judgement.spots else 0,
            resolution_a=judgement.resolution_a,
            settings=provenance.version,
            reason=judgement.reason,
            latency_s=max(time.time() - received.receive_time, 0.0),
            bytes_in=received.size_bytes,
            fields=dict(received.frame.fields),
        )

    def _save_rejected(self, index: int, reason: str, parts: Iterable[bytes | memoryview]) -> None:
        """Record a fault for frame `index` with `reason`, and save `parts` in rejected/."""
        self._reports.record_fault(Fault.CORRUPT, f"frame {index} is corrupt: {reason}")
        self._rejected.write_message(index, parts)

    def _remove_corrupt_channels(self, frame: Frame, row: Row) -> Frame:
        """Return `frame` without the channels that could crash a reader, and note them in `row`.

        Those are saved in rejected/. Raises CorruptError if the first channel is corrupt.
        """
        first_name, *other_names = frame.channels
        if row.verdict == Verdict.UNCLASSIFIED:  # otherwise the classifier has decoded it
            _validate_encoding(frame.channels[first_name])
        corrupt_channels = {}
        for name in other_names:
            try:
                _validate_encoding(frame.channels[name])
            except CorruptError as error:
                row.reason = f"channel {name} was set aside: {error}"
                corrupt_channels[name] = frame.channels[name].data
        if not corrupt_channels:
            return frame
        self._save_rejected(row.index, row.reason, corrupt_channels.values())
        names = (name for name in frame.channels if name not in corrupt_channels)
        return replace(frame, channels={name: frame.channels[name] for name in names})


def _validate_encoding(image: Image) -> None:
    """Raise CorruptError if the size or the block structure of `image` is invalid."""
    validate_size(image)
    if image.encoding in (Encoding.BSLZ4, Encoding.LZ4):
        read_block_offsets(image, read_block_size(image))
