"""Reads every image of a TIFF file through tifffile: classic or BigTIFF, in strips or tiles."""

import bz2
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hitfinder.detector.extras import import_extra
from hitfinder.detector.image_file import ImageFile
from hitfinder.errors import InputError
from hitfinder.frame import MAX_PIXELS

__all__ = ["TiffImage", "is_tiff", "list_images", "read_tiff_image"]

_SUFFIX = re.compile(r"\.tiff?(\.gz|\.bz2)?$", re.IGNORECASE)
_DECOMPRESSORS = {".gz": gzip.decompress, ".bz2": bz2.decompress}
# Header keys as fabio spells them, so that `--field` is the same for all image formats
_FABIO_KEYS = {
    "ImageDescription": "imageDescription",
    "Software": "software",
    "DateTime": "date",
    "Model": "model",
    "ImageLength": "nRows",
    "ImageWidth": "nColumns",
    "BitsPerSample": "nBits",
}


@dataclass(frozen=True, slots=True)
class TiffImage:
    """The position of one image in a TIFF file."""

    page_index: int
    page_offset: int  # in bytes, so that reading does not walk through the earlier pages
    plane_index: int  # within the page
    shape: tuple[int, int]
    dtype: np.dtype


def is_tiff(path: Path) -> bool:
    """Return True if `path` has a TIFF suffix, which .gz or .bz2 may follow."""
    return bool(_SUFFIX.search(path.name))


def list_images(path: Path) -> tuple[list[TiffImage], bool]:
    """Return the images in `path`, without thumbnails, and whether the file is truncated."""
    tifffile = import_extra("tifffile", "formats", path)
    images: list[TiffImage] = []
    with _open_tiff(path) as file:
        try:
            for index, page in enumerate(file.pages):
                if index == 0 or not (page.is_reduced or page.is_mask):
                    images += _list_page_images(page, index)
        except tifffile.TiffFileError:
            if not images:
                raise
            return images, True
        if not images:
            raise ValueError("it has no page")
        # tifffile stops without an exception at a page that lies beyond the end of the file.
        file.filehandle.seek(file.pages.next_page_offset)
        if file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
            return images, True
        declared_count = (file.imagej_metadata or {}).get("images", 0)
        if len(images) == 1 and (file.is_imagej or file.is_shaped) and file.series[0].is_truncated:
            # Above 4 GB, ImageJ writes one page and appends the other images to its pixels.
            page = file.pages.first
            declared_count = file.series[0].size // page.size
            stored_count = (file.filehandle.size - page.dataoffsets[0]) // page.nbytes
            planes = range(1, min(declared_count, stored_count))
            images += [replace(images[0], plane_index=plane) for plane in planes]
        return images, declared_count > len(images)


def _list_page_images(page: Any, index: int) -> list[TiffImage]:
    """Return an image per plane of `page`, number `index`. Raises ValueError if unsupported."""
    sample_count, depth, rows, columns, colour_count = page.shaped
    if colour_count > 1 or page.dtype is None or page.dtype.kind not in "buif":
        raise ValueError(f"page {index} is not greyscale")
    if not 0 < page.size <= MAX_PIXELS:
        raise ValueError(f"page {index} is empty or has over {MAX_PIXELS} pixels")
    planes = range(sample_count * depth)
    return [TiffImage(index, page.offset, plane, (rows, columns), page.dtype) for plane in planes]


def read_tiff_image(path: Path, image: TiffImage) -> ImageFile:
    """Return the pixels and tags of `image` in `path`. Raise InputError if it is damaged."""
    tifffile = import_extra("tifffile", "formats", path)
    with _open_tiff(path) as file:
        file.filehandle.seek(image.page_offset)
        page = tifffile.TiffPage(file, image.page_index)
        for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=True):
            if not (offset and byte_count) or offset + byte_count > file.filehandle.size:
                raise ValueError(f"page {image.page_index} is truncated or was never written")
        if page.is_final:  # stored exactly as in memory
            pixel_count = image.shape[0] * image.shape[1]
            plane_offset = image.plane_index * pixel_count * image.dtype.itemsize
            file.filehandle.seek(page.dataoffsets[0] + plane_offset)
            pixels = file.filehandle.read_array(file.byteorder + image.dtype.char, pixel_count)
        elif page.compression in tifffile.TIFF.DECOMPRESSORS:
            pixels = page.asarray(maxworkers=1).reshape(-1, *image.shape)[image.plane_index]
        else:  # tifffile has no LZW or JPEG codec of its own
            with import_extra("PIL.Image", "formats", path).open(path) as decoder:
                decoder.seek(image.page_index)
                pixels = np.asarray(decoder).reshape(image.shape).astype(image.dtype)
        header = {tag.name: tag.value for tag in page.tags}
        header |= {alias: header[key] for key, alias in _FABIO_KEYS.items() if key in header}
        return ImageFile(pixels.reshape(image.shape), header, 1, "TIF")


@contextmanager
def _open_tiff(path: Path) -> Iterator[Any]:
    """Yield `path` as a TiffFile. Any exception in the `with` block is raised as InputError."""
    tifffile = import_extra("tifffile", "formats", path)
    try:
        decompress = _DECOMPRESSORS.get(path.suffix.lower())
        with tifffile.TiffFile(
            io.BytesIO(decompress(path.read_bytes())) if decompress else path
        ) as file:
            yield file
    except Exception as error:  # noqa: BLE001  # each codec has exception types of its own
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        raise InputError(f"{path} is damaged or not an image ({cause}); check the file") from None
