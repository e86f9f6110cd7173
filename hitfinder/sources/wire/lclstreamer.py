"""LCLS's LCLStreamer: a message is a whole HDF5 file of events, or one "Simplon" image."""

import io
import zlib
from collections.abc import Iterator
from math import nan, prod
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

from hitfinder import codec
from hitfinder.detector.hdf5 import HDF5_ERRORS, get_dataset
from hitfinder.detector.setup import Metadata
from hitfinder.errors import CorruptError, HitfinderError
from hitfinder.frame import Encoding, Frame
from hitfinder.sources.events import Event
from hitfinder.sources.files import generic
from hitfinder.sources.files.arrays import FrameDataset, axes_to_dims
from hitfinder.sources.files.columns import get_row_value, read_column
from hitfinder.sources.files.handle_cache import HandleCache
from hitfinder.sources.files.layout import Column
from hitfinder.sources.limits import MAX_FRAMES, MAX_ITEMS
from hitfinder.sources.wire import simplon
from hitfinder.sources.wire.assembler import MessageAssembler
from hitfinder.sources.wire.base import StreamProtocol
from hitfinder.sources.wire.values import to_field_value, to_numeric_id

__all__ = ["LclStreamer"]

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_DATA_PATH, _TIMESTAMP_PATH, _RUN_PATH = "/data", "/timestamp", "/run"
_MESSAGE_PATH = Path("the message")


class LclStreamer(StreamProtocol):
    """Decodes both of LCLStreamer's serialisers, and encodes the HDF5 one."""

    name = "lclstreamer"
    has_sequential_ids = False  # its ids are timestamps

    def create_assembler(self, sender_count: int) -> MessageAssembler | None:
        """Return a ShapeAssembler, or None if the settings give a shape or an HDF5 dataset.

        Only a Simplon start message has the frame shape, so one receiver must pass it to every
        worker.
        """
        return None if self.settings.shape or self.settings.dataset else simplon.ShapeAssembler()

    def _decode(self, parts: list[memoryview]) -> list[Event]:
        """Return the events in `parts`: an HDF5 file, or else a Simplon message."""
        if parts[0][: len(_HDF5_SIGNATURE)] != _HDF5_SIGNATURE:
            return simplon.decode_message(parts, self.settings, self._announce_series)
        try:
            with h5py.File(h5py.h5f.open_file_image(parts[0])) as file:
                return list(self._decode_batch(file))
        except CorruptError:
            raise
        except HitfinderError as error:
            raise CorruptError(str(error)) from None
        except (*HDF5_ERRORS, MemoryError) as error:
            raise CorruptError(f"a message is not a valid HDF5 file ({error})") from None

    def _decode_batch(self, file: h5py.File) -> Iterator[Event]:
        """Yield the frames in the in-memory HDF5 `file`, each after any implied SeriesStart.

        Raises CorruptError if it has no events, or exceeds a size limit.
        """
        _check_self_contained(file)
        name = self.settings.dataset or _DATA_PATH
        if self.settings.dataset is None and get_dataset(file, name) is None:
            name = generic.find_frame_dataset(file)
        data = get_dataset(file, name)
        if data is None or data.ndim < 3 or data.dtype.kind not in "uif":
            raise CorruptError(f"a message has no events at {name}; correct input.dataset")
        if len(data) > MAX_FRAMES or data.nbytes > self.max_message_bytes:
            raise CorruptError(f"a message has over {MAX_FRAMES} events, or too many pixels")
        if data.chunks is None and data.id.get_storage_size() < data.nbytes:
            raise CorruptError("a message lacks its pixels")
        handles = HandleCache()
        handles.get_or_create((_MESSAGE_PATH, name), lambda: data)
        array = FrameDataset(
            handles, _MESSAGE_PATH, name, axes_to_dims(self.settings.axes, data.ndim), data
        )
        field_paths = {"timestamp": _TIMESTAMP_PATH} | self.settings.fields
        columns = {key: _read_bounded_column(file, path) for key, path in field_paths.items()}
        run_names = _read_bounded_column(file, _RUN_PATH)
        for row in range(array.frame_count):
            image = array.read_image(row)
            fields = {
                key: to_field_value(get_row_value(values, row)) for key, values in columns.items()
            }
            series = (
                str(to_field_value(get_row_value(run_names, row))) if len(run_names) else self.name
            )
            timestamp = get_row_value(columns["timestamp"], row)
            event = f"crc{zlib.crc32(image.data):08x}" if timestamp is nan else str(timestamp)[:64]
            yield from self._announce_series(series, Metadata(modules=array.module_shape))
            yield Frame(series, event, {"data": image}, fields)

    def encode(self, event: Event) -> list[bytes]:
        """Return a frame `event` as an HDF5 file of one image, and [] for any other event."""
        if not isinstance(event, Frame):
            return []
        image, buffer = event.image, io.BytesIO()
        if image.encoding is not Encoding.BSLZ4:
            image = codec.encode(codec.decode(image))
        with h5py.File(buffer, "w") as file:
            sizes, name = (1, *image.shape), self.settings.dataset or _DATA_PATH
            compression = hdf5plugin.Bitshuffle(cname="lz4")
            data = file.create_dataset(name, sizes, image.dtype, chunks=sizes, **compression)
            data.id.write_direct_chunk((0, 0, 0), image.data)
            file[_TIMESTAMP_PATH] = np.array([to_numeric_id(event.event)], np.uint64)
            file[_RUN_PATH] = np.array([event.series.encode()])
            for key, value in event.fields.items():
                if (path := self.settings.fields.get(key, key)) not in file:
                    file[path] = np.array([value.encode() if isinstance(value, str) else value])
        return [buffer.getvalue()]


def _read_bounded_column(file: h5py.File, path: str) -> np.ndarray:
    """Return the per-frame values at `path` in `file`; empty if absent or over a size limit."""
    dataset = get_dataset(file, path)
    if dataset is None or dataset.size > MAX_FRAMES or dataset.dtype.itemsize > 4096:
        return np.empty(0)
    if dataset.dtype.kind == "O":  # HDF5 allocates whatever a variable-length value claims
        return np.empty(0)
    return read_column(file, Column(path), "")


def _check_self_contained(file: h5py.File) -> None:
    """Raise CorruptError if reading `file` could open a local file or exceed a size limit."""
    names: list[bytes] = []

    def visit_link(name: bytes, link: h5py.h5l.LinkInfo) -> bool | None:
        names.append(name)
        return link.type != h5py.h5l.TYPE_HARD or len(names) > MAX_ITEMS or None

    if file.id.links.visit(visit_link, info=True):
        raise CorruptError("a message has links, or too many datasets")
    for name in names:
        object_id = h5py.h5o.open(file.id, name)
        if isinstance(object_id, h5py.h5d.DatasetID):
            properties = object_id.get_create_plist()
            if properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL:
                raise CorruptError("a message refers to other files")
            if properties.get_layout() == h5py.h5d.CHUNKED and prod(properties.get_chunk()) > 2**29:
                raise CorruptError("a message has chunks over the limit")
