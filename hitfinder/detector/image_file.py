"""Opens CBF, SMV, MarCCD, EDF and TIFF files through fabio, and PNG and JPEG through Pillow."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hitfinder.detector.extras import import_extra
from hitfinder.errors import InputError
from hitfinder.frame import MAX_PIXELS

__all__ = ["IMAGE_SUFFIX_PATTERN", "ImageFile", "read_image"]

IMAGE_SUFFIX_PATTERN = re.compile(
    r"\.(cbf|img|smv|mccd|marccd|edf|tiff?|png|jpe?g|\d{3,4})(\.gz|\.bz2)?$", re.IGNORECASE
)
_PILLOW_SUFFIXES = (".png", ".jpg", ".jpeg")


@dataclass(frozen=True, slots=True, eq=False)
class ImageFile:
    """One frame of an image file, with its header. `frame_count` is that of the whole file."""

    pixels: np.ndarray
    header: dict[str, Any]
    frame_count: int
    format: str


class _CorruptionLogHandler(logging.Handler):
    """Captures fabio's warnings of truncation or a bad checksum, for which it raises no error."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.error_message = ""

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if re.search(r"checksum|mismatch|incomplete|padded|truncat|short", text, re.IGNORECASE):
            self.error_message = text


def read_image(path: Path, frame_index: int = 0) -> ImageFile:
    """Return frame `frame_index` of the image file at `path`.

    Raises InputError if the file is missing or corrupt, or is not a 2D image of at most MAX_PIXELS.
    """
    uses_pillow = path.suffix.lower() in _PILLOW_SUFFIXES
    library = import_extra("PIL.Image" if uses_pillow else "fabio", "formats", path)
    if not path.is_file():
        raise InputError(f"{path} does not exist; check the path")
    try:
        image_file = (
            _read_with_pillow(library, path)
            if uses_pillow
            else _read_with_fabio(library, path, frame_index)
        )
    except Exception as error:  # noqa: BLE001  # each of fabio's readers fails in its own way
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        raise InputError(f"{path} is corrupt or not an image ({cause}); check the file") from None
    pixels = image_file.pixels
    if pixels.ndim != 2 or pixels.dtype.kind not in "buif" or not 0 < pixels.size <= MAX_PIXELS:
        raise InputError(f"{path} holds no greyscale image of up to {MAX_PIXELS} pixels; check it")
    return image_file


def _to_native_byte_order(pixels: object) -> np.ndarray:
    array = np.asarray(pixels)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read_with_pillow(library: Any, path: Path) -> ImageFile:
    """Return the image at `path`, opened with Pillow's `library`; colour becomes grey."""
    with library.open(path) as image:
        is_grey = image.mode in ("L", "I", "F") or image.mode.startswith("I;16")
        return ImageFile(
            _to_native_byte_order(image if is_grey else image.convert("L")), {}, 1, image.format
        )


def _read_with_fabio(fabio: Any, path: Path, frame_index: int) -> ImageFile:
    """Return frame `frame_index` of `path`. Raises ValueError if `fabio` logs corruption."""
    logger, log_handler = logging.getLogger("fabio"), _CorruptionLogHandler()
    logger.addHandler(log_handler)
    try:
        with fabio.open(str(path)) as file:
            image = file.get_frame(frame_index) if frame_index else file
            format_name = type(file).__name__.removesuffix("Image").upper()
            image_file = ImageFile(
                _to_native_byte_order(image.data), dict(image.header), file.nframes, format_name
            )
    finally:
        logger.removeHandler(log_handler)
    if log_handler.error_message:
        raise ValueError(log_handler.error_message)
    if format_name == "MARCCD" and path.suffix.lower() == ".mccd":  # fabio reads only the TIFF tags
        marccd = fabio.marccdimage
        with path.open("rb") as file:
            header_bytes = file.read(4096)[1024:]
        image_file.header.update(
            marccd.interpret_header(header_bytes, marccd.HEADER_FORMAT, marccd.HEADER_NAMES)
        )
    return image_file
