"""A hit finder for serial crystallography.

import hitfinder
result = hitfinder.judge(frame)
print(result.verdict, result.score, result.peaks)
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hitfinder.api import HitFinder, judge
    from hitfinder.errors import HitfinderError
    from hitfinder.frame import Judgement, Verdict

__all__ = ["HitFinder", "HitfinderError", "Judgement", "Verdict", "__version__", "judge"]
__version__ = "0.2.0.dev0"

# Imported on first use, so that the command line starts without NumPy.
_EXPORT_MODULES = {
    "HitFinder": "api",
    "judge": "api",
    "HitfinderError": "errors",
    "Judgement": "frame",
    "Verdict": "frame",
}


def __getattr__(name: str) -> object:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'hitfinder' has no attribute {name!r}")
    return getattr(import_module(f"hitfinder.{_EXPORT_MODULES[name]}"), name)
