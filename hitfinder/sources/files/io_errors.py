"""Distinguishes operating-system I/O errors, which a retry may clear, from damaged data."""

import errno
import os
import re
from pathlib import Path

from hitfinder.errors import InputError

__all__ = ["ReadError", "raise_if_io_error", "raise_if_transient"]

# A damaged file address makes the system call fail with one of these.
_INVALID_ADDRESS = (0, errno.EINVAL, errno.EOVERFLOW, errno.EFBIG)
# These describe the state of one file: absent, forbidden, or locked by its writer.
_UNAVAILABLE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)
_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EAGAIN)


class ReadError(InputError):
    """A file could not be opened or read. This says nothing about the frames in it."""


def raise_if_io_error(error: BaseException, path: Path) -> None:
    """Raise ReadError if a failed system call caused `error` while `path` was being read."""
    _raise_unless_ignored(error, path, _INVALID_ADDRESS)


def raise_if_transient(error: BaseException, path: Path) -> None:
    """Like `raise_if_io_error`, but return if `path` is merely absent, forbidden or locked."""
    _raise_unless_ignored(error, path, _INVALID_ADDRESS + _UNAVAILABLE + _FORBIDDEN)


def _raise_unless_ignored(error: BaseException, path: Path, ignored: tuple[int, ...]) -> None:
    """Raise ReadError for `path` if `error` or a cause has an errno that is not in `ignored`.

    An exception without an errno counts as 0.
    """
    cause: BaseException | None = error
    while cause is not None:
        # Where h5py raises KeyError or RuntimeError, the errno is only in the message.
        match = re.search(r"\berrno = (\d{1,4}),", str(cause))
        number = getattr(cause, "errno", None) or (int(match[1]) if match else 0)
        if number not in ignored:
            raise ReadError(
                f"{getattr(cause, 'filename', None) or path} cannot be read "
                f"({os.strerror(number)}); run the command again once it is readable"
            ) from error
        cause = cause.__cause__ or cause.__context__
