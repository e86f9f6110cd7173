"""Writing plain files so that a kill or a full disk leaves them usable."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hitfinder.errors import HitfinderError, OutputError

__all__ = [
    "append_text",
    "open_atomic",
    "sync_path",
    "translate_write_errors",
    "truncate_partial_line",
    "write_all",
    "write_atomic",
]


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the `with` block to an OutputError that names `path` and a remedy."""
    try:
        yield
    except OSError as error:
        if isinstance(error, HitfinderError):
            raise
        raise OutputError(
            f"cannot write {path}: {error.strerror or error}; free disk space or correct the path, "
            "then run `hitfinder recover` on the output directory to finish any open files"
        ) from None


def write_all(file: io.FileIO, data: bytes | memoryview) -> None:
    """Write all of `data` to `file`, retrying the short writes of a nearly full disk."""
    remaining = memoryview(data).cast("B")
    while remaining:
        remaining = remaining[os.write(file.fileno(), remaining) :]


def append_text(path: Path, text: str) -> None:
    """Append `text` to the file at `path`, creating it. A failed write is rolled back."""
    with translate_write_errors(path), io.FileIO(path, "a") as file:
        original_size = file.tell()
        try:
            write_all(file, os.fsencode(text))
        except OSError:
            file.truncate(original_size)
            raise


def truncate_partial_line(path: Path) -> None:
    """Remove the last line of the file at `path` if it does not end with a newline."""
    with path.open("r+b") as file:
        file_size = file.seek(0, os.SEEK_END)
        tail_offset = file.seek(max(file_size - 2**16, 0))
        complete_size = tail_offset + file.read().rfind(b"\n") + 1
        if complete_size < file_size:
            file.truncate(complete_size)


@contextmanager
def open_atomic(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` when the `with` block succeeds.

    If `durable`, the file and its directory are also flushed to stable storage.
    """
    temporary_path = path.with_name(f".{path.name}.new")
    with translate_write_errors(path):
        with temporary_path.open("wb") as file:
            yield file
        if durable:
            sync_path(temporary_path)
        temporary_path.replace(path)
        if durable:
            sync_path(path.parent)


def write_atomic(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Atomically replace the file at `path` with `data`; if `durable`, also sync it to disk."""
    with open_atomic(path, durable=durable) as file:
        file.write(data)


def sync_path(path: Path) -> None:
    """Flush the file or directory at `path` to stable storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems do not implement fsync for directories.
        if error.errno != errno.EINVAL or not path.is_dir():
            raise
    finally:
        os.close(descriptor)
