"""Errors that users can act on. Each message is one sentence: the cause, then the remedy."""

__all__ = [
    "CorruptError",
    "HitfinderError",
    "InputError",
    "OutputError",
    "create_error",
    "format_exception",
]


class HitfinderError(Exception):
    """A fault that the command line reports without a traceback."""

    exit_code = 1


class InputError(HitfinderError, ValueError):
    """A file, address, array or setting that cannot be used as given."""

    exit_code = 2


class OutputError(HitfinderError, OSError):
    """The output directory cannot be written."""

    exit_code = 3


class CorruptError(HitfinderError, ValueError):
    """One message or frame is damaged. The run counts it and goes on."""


def create_error(message: str, exit_code: int) -> HitfinderError:
    """Return the error that another process reported as `message` and `exit_code`."""
    error_types = {error_type.exit_code: error_type for error_type in (InputError, OutputError)}
    return error_types.get(exit_code, HitfinderError)(message)


def format_exception(error: BaseException) -> str:
    """Return the type and the message of `error`, for one that was not expected."""
    return f"{type(error).__name__}: {error}"
