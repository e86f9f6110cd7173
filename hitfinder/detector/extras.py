"""Imports of optional dependencies, which only some input formats need."""

import importlib
from types import ModuleType

from hitfinder.errors import InputError

__all__ = ["MissingExtraError", "import_extra"]


class MissingExtraError(InputError):
    """An optional dependency is not installed, so every file of that format will fail."""


def import_extra(module_name: str, extra_name: str, needed_for: object) -> ModuleType:
    """Return the imported module `module_name`, or raise MissingExtraError.

    The error says that the input `needed_for` requires the pip extra `extra_name`.
    """
    try:
        return importlib.import_module(module_name)
    except ImportError:
        raise MissingExtraError(
            f"reading {needed_for} needs {module_name}; run: pip install 'hitfinder[{extra_name}]'"
        ) from None
