"""Writing one CXI file: pixels frame by frame, and all other data sets when it is finalized."""

import io
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hitfinder import __version__
from hitfinder.codec import decode, encode
from hitfinder.detector.setup import CORRECTED_CHANNEL
from hitfinder.frame import PEAK_DTYPE, Encoding, Image
from hitfinder.hdf5_filters import BITSHUFFLE_LZ4, LZ4
from hitfinder.indexing import MAX_LATTICES
from hitfinder.store import FORMAT
from hitfinder.store.fields import escape_text, to_text_array, write_fields
from hitfinder.store.file_io import write_all
from hitfinder.store.journal import ChannelLayout, FrameRecord, JournalContents, MaskRecord
from hitfinder.store.nxmx import write_nxmx
from hitfinder.store.paths import (
    CONSTANTS_DIRECTORY,
    MASK_PATH,
    PEAKS_PATH,
    PROCESS_PATH,
    get_channel_path,
)

__all__ = ["CxiWriter", "to_hdf5_chunk"]

_FILTER_OPTIONS = {Encoding.BSLZ4: BITSHUFFLE_LZ4, Encoding.LZ4: LZ4}
_PEAK_COLUMNS = {
    "peakXPosRaw": "fs",
    "peakYPosRaw": "ss",
    "peakTotalIntensity": "intensity",
    "peakSNR": "snr",
    "peakMaximumValue": "maximum",
    "peakNPixels": "pixels",
    "peakSaturated": "saturated",
}
_NUMERIC_COLUMN_DTYPES = {
    "index": "i8",
    "score": "f4",
    "resolution_a": "f4",
    "context": "i8",
    "received": "f8",
}
_LATTICE_COLUMNS = {
    "latticeBasis": ("basis", (3, 3), "1/nm"),
    "latticeDetectorShift": ("shift_m", (2,), "m"),
    "latticeDistanceOffset": ("distance_offset_m", (), "m"),
    "latticeSignificance": ("significance", (), ""),
    "latticeSpots": ("spot_count", (), ""),
    "latticeResolution": ("resolution_a", (), "angstrom"),
}
_TEXT_COLUMNS = ("series", "event", "verdict", "kept_as", "reason")


def to_hdf5_chunk(image: Image) -> Image:
    """Return `image` as an HDF5 bitshuffle-LZ4 or LZ4 chunk, recompressing only if needed."""
    if image.encoding in _FILTER_OPTIONS:
        return image
    decoded_bytes = image.decoded_bytes
    # The LZ4 filter treats a block whose length equals the decoded size as uncompressed.
    if image.encoding == Encoding.LZ4_BLOCK and len(image.data) != decoded_bytes:
        chunk = struct.pack(">QII", decoded_bytes, decoded_bytes, len(image.data)) + image.data
        return Image(image.shape, image.dtype, Encoding.LZ4, chunk)
    return encode(decode(image))


class _DeferredErrorFile(io.FileIO):
    """A file that stores its first write error instead of raising it, which can crash HDF5."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        """Write `data` unless a write has failed. Always return its length, and never raise."""
        if not self.error:
            try:
                write_all(self, data)
            except OSError as error:
                self.error = error.with_traceback(None)  # the traceback would pin HDF5's buffer
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        if not self.error:
            try:
                return super().truncate(size)
            except OSError as error:
                self.error = error
        return 0

    def raise_deferred_error(self) -> None:
        """Raise the first OSError of any earlier `write` or `truncate`, if there was one."""
        if self.error:
            raise self.error


class CxiWriter:
    """Creates a CXI file at `path` for at most `capacity` frames, with a data set per channel."""

    def __init__(self, path: Path, channels: Sequence[ChannelLayout], capacity: int) -> None:
        self._raw_file = _DeferredErrorFile(path, "x+")
        self._file = h5py.File(self._raw_file, "w")
        self.capacity = capacity
        self._frame_count = 0
        self._datasets = []
        for channel_index, channel in enumerate(channels):
            # Allocate the full length at once: resizing for each frame is slow.
            dataset = self._file.create_dataset(
                get_channel_path(channel_index),
                shape=(capacity, *channel.shape),
                dtype=channel.dtype,
                chunks=(1, *channel.shape),
                **_FILTER_OPTIONS[channel.encoding],
            )
            dataset.attrs["axes"] = "experiment_identifier:y:x"
            dataset.attrs["channel"] = escape_text(channel.name)
            self._datasets.append(dataset)

    def write_frame(self, chunks: Sequence[bytes | memoryview]) -> list[tuple[int, int]]:
        """Append a frame's compressed `chunks`, one per channel; return their (offset, size)."""
        chunk_coordinates = (self._frame_count, 0, 0)
        extents = []
        for dataset, chunk in zip(self._datasets, chunks, strict=True):
            dataset.id.write_direct_chunk(chunk_coordinates, chunk)
            self._raw_file.raise_deferred_error()
            extents.append(
                (dataset.id.get_chunk_info_by_coord(chunk_coordinates).byte_offset, len(chunk))
            )
        self._frame_count += 1
        return extents

    def finalize_file(self, contents: JournalContents) -> None:
        """Write the peaks, fields, mask and provenance from `contents`, and close the file."""
        file, records = self._file, contents.frame_records
        try:
            for dataset in self._datasets:
                dataset.resize(len(records), axis=0)
            file["cxi_version"] = 150
            file.attrs["hitfinder_format"] = FORMAT
            _write_results(file.require_group(PEAKS_PATH), records)
            write_fields(file, [record.row.fields for record in records])
            mask_record = contents.mask_records[records[-1].row.context]
            _write_mask(file, contents.header.channels[0].shape, mask_record)
            _write_process(file.require_group(PROCESS_PATH), contents)
            self._write_detector(contents)
            identifiers = [f"{record.row.series}/{record.row.event}" for record in records]
            file["/entry_1/experiment_identifier"] = to_text_array(identifiers)
            for dataset in self._datasets:
                dataset.parent["experiment_identifier"] = file["/entry_1/experiment_identifier"]
        finally:
            self.close()
        self._raw_file.raise_deferred_error()

    def close(self) -> None:
        self._file.close()
        self._raw_file.close()

    def _write_detector(self, contents: JournalContents) -> None:
        """Write the detector name, constants and NXmx entry of the setup in `contents`."""
        setup, channel_names = (
            contents.header.setup,
            [channel.name for channel in contents.header.channels],
        )
        if setup.detector:
            self._file["/entry_1/instrument_1/detector_1/description"] = escape_text(setup.detector)
        pixels = self._datasets[0]
        if setup.correction:
            if CORRECTED_CHANNEL not in channel_names:  # raw frames that were stored unclassified
                return
            pixels = self._datasets[channel_names.index(CORRECTED_CHANNEL)]
            pixels.attrs["units"] = "keV"
            pixels.attrs["constants"] = f"{CONSTANTS_DIRECTORY}/{setup.correction.digest[:16]}"
            pixels.attrs["constants_sha256"] = setup.correction.digest
        fields = [record.row.fields for record in contents.frame_records]
        write_nxmx(pixels, self._file[MASK_PATH], setup, fields)


def _write_results(group: h5py.Group, records: Sequence[FrameRecord]) -> None:
    """Write the peak lists and verdict columns of `records` to the CXI result `group`."""
    peak_counts = np.array([len(record.peaks) for record in records], np.int32)
    peaks = np.zeros((len(records), max(peak_counts.max(), 1)), PEAK_DTYPE)
    for padded_peaks, record in zip(peaks, records, strict=True):
        padded_peaks[: len(record.peaks)] = record.peaks
    group["nPeaks"] = peak_counts
    for name, column in _PEAK_COLUMNS.items():
        group[name] = peaks[column].astype("u1" if column == "saturated" else "f4")
    for name, dtype in _NUMERIC_COLUMN_DTYPES.items():
        group[name] = np.array([getattr(record.row, name) for record in records], dtype)
    for name in _TEXT_COLUMNS:
        group[name] = to_text_array([getattr(record.row, name) for record in records])
    group["probabilities"] = np.array([record.probabilities for record in records], "f4")
    group["probabilities"].attrs["classes"] = "miss,maybe,hit"
    if any(record.row.lattices is not None for record in records):
        _write_lattices(group, records)


def _write_lattices(group: h5py.Group, records: Sequence[FrameRecord]) -> None:
    """Write the lattices of `records` to `group`: their counts, and tables padded with NaN."""
    frames = [record.row.lattices for record in records]
    group["lattices"] = np.array([-1 if own is None else len(own) for own in frames], np.int8)
    for name, (attribute, shape, units) in _LATTICE_COLUMNS.items():
        table = np.full((len(records), MAX_LATTICES, *shape), np.nan)
        for slot, lattices in enumerate(frames):
            for index, lattice in enumerate(lattices or ()):
                table[slot, index] = getattr(lattice, attribute)
        group[name] = table
        group[name].attrs["units"] = units


def _write_mask(file: h5py.File, shape: tuple[int, int], mask_record: MaskRecord) -> None:
    mask = file.create_dataset(
        MASK_PATH, shape, "<u2", chunks=shape, **_FILTER_OPTIONS[Encoding.BSLZ4]
    )
    mask.id.write_direct_chunk((0, 0), mask_record.mask)
    mask.attrs["context"] = mask_record.version


def _write_process(group: h5py.Group, contents: JournalContents) -> None:
    """Write the settings, model hash and calibrations of `contents` to the CXI process `group`."""
    provenance = contents.header.provenance
    group["program"] = "hitfinder"
    group["version"] = __version__
    group["settings"] = provenance.settings
    group["settings_version"] = provenance.version
    group["model_hash"] = provenance.model_hash
    for version, mask_record in contents.mask_records.items():
        context_group = group.require_group(f"contexts/{version}")
        if calibration := mask_record.calibration:
            context_group["frames"] = calibration.frames
            context_group["bad_pixels"] = calibration.bad_pixels
            if calibration.response:
                context_group["gain"] = calibration.response.gain
                context_group["offset"] = calibration.response.offset
            if calibration.beam_px:
                context_group["beam_px"] = calibration.beam_px
