"""Decorators for numba functions, and the location of their on-disk cache.

With its default locators, numba's cache misses changes in imported modules, lets concurrent
processes overwrite each other's entries, and fails if neither the installation nor the home
directory is writable. `jit_kernel` therefore installs its own locator, through numba's
`CACHE_LOCATOR_CLASSES` setting, which gives every compilation a directory of its own.
"""

import ast
import atexit
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

import llvmlite.binding
import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

__all__ = ["get_cache_directory", "hash_module_source", "jit_helper", "jit_inline", "jit_kernel"]

_SOURCE_ROOT = Path(__file__).parent.parent
_CODEGEN_SETTINGS = ("OPT", "BOUNDSCHECK", "CPU_NAME", "CPU_FEATURES", "ENABLE_AVX")

# Decorators for functions that only kernels call. These functions have no reference counting,
# which would cost more than their arithmetic, so they cannot allocate arrays. The first decorator
# forces inlining. The second compiles one copy, and may reorder floating-point operations.
_CALLEE_OPTIONS = {"error_model": "numpy", "_nrt": False}
jit_inline = register_jitable(forceinline=True, fastmath=False, **_CALLEE_OPTIONS)
jit_helper = register_jitable(fastmath={"reassoc", "contract", "arcp", "nsz"}, **_CALLEE_OPTIONS)


def jit_kernel(function: Any = None, *, allocates: bool = True, **options: Any) -> Any:
    """Return `function` as a cached numba function that Python calls and that releases the GIL.

    `options` are passed to `numba.njit`. `allocates=False` disables reference counting, which is
    faster, for a function that creates no arrays. Without `function`, return a decorator.
    """
    options |= {"nogil": True, "no_cfunc_wrapper": True}
    if not allocates:
        options["_nrt"] = False

    def compile_lazily(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(function, **options)
        _cache_each_signature(dispatcher)
        return dispatcher

    return compile_lazily(function) if function else compile_lazily


@cache
def get_cache_directory() -> Path:
    """Return the directory for compiled kernels, creating it if needed.

    It is `hitfinder` under NUMBA_CACHE_DIR or else under the user's cache directory. If neither is
    writable, it is a temporary directory that is removed when the process exits.
    """
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    for parent in filter(None, (os.environ.get("NUMBA_CACHE_DIR"), user_cache)):
        with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home directory
            directory = Path(parent).expanduser() / "hitfinder"
            directory.mkdir(0o700, parents=True, exist_ok=True)
            if os.access(directory, os.W_OK):
                return directory
    return _make_temporary_directory()


@cache
def hash_module_source(module_name: str) -> str:
    """Return a hash of the compiler versions and of the source of the module `module_name`.

    The hash covers every hitfinder module that the module imports at top level, transitively.
    """
    visited, pending = set(), [module_name]
    while pending:
        if (name := pending.pop()) not in visited:
            visited.add(name)
            pending += _read_module(name)[1]
    versions = sys.version, numba.__version__, llvmlite.__version__
    return _hash_values(versions, [_read_module(name)[0] for name in sorted(visited)])


@dataclass(frozen=True)
class _CacheLocator:
    """A numba cache locator for one directory, whose name already identifies the source."""

    directory: Path
    next_directory: ClassVar[Path]  # numba passes `from_function` no argument that could hold it

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_path: str) -> Self:
        return cls(cls.next_directory)

    def ensure_cache_path(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)

    def get_cache_path(self) -> str:
        return str(self.directory)

    def get_source_stamp(self) -> str:
        return self.directory.name

    def get_disambiguator(self) -> str:
        return "0"


def _cache_each_signature(dispatcher: Any) -> None:
    """Make `dispatcher` cache each signature in a separate directory.

    numba numbers the entries of a directory without locking. With one entry per directory,
    concurrent processes can only replace a file, atomically, with an equivalent one.
    """
    function, compile_signature = dispatcher.py_func, dispatcher.compile
    source_hash = hash_module_source(function.__module__)  # at import: the files may change later

    def compile_with_cache(signature: Any) -> Any:
        key = _hash_values(source_hash, function.__module__, signature, _describe_target())
        directory = get_cache_directory() / f"{function.__name__}-{key}"
        with global_compiler_lock:  # another thread must not redirect the cache meanwhile
            _set_cache_directory(dispatcher, directory)
            try:
                return compile_signature(signature)
            except numba.NumbaError:
                raise
            except Exception:  # noqa: BLE001
                # A truncated entry can raise anything. After a failed write, as on a full disk,
                # the function is already compiled and the second call returns it.
                shutil.rmtree(directory, ignore_errors=True)
                if os.path.lexists(directory):  # it belongs to another user
                    _set_cache_directory(dispatcher, _make_temporary_directory())
                return compile_signature(signature)

    dispatcher.compile = compile_with_cache


def _set_cache_directory(dispatcher: Any, directory: Path) -> None:
    """Make `dispatcher` load from and save to `directory`. Other numba functions are unaffected."""
    config: Any = numba.config
    user_locators = config.CACHE_LOCATOR_CLASSES
    config.CACHE_LOCATOR_CLASSES = f"{__name__}.{_CacheLocator.__name__}"
    _CacheLocator.next_directory = directory
    try:
        dispatcher.enable_caching()
    finally:
        config.CACHE_LOCATOR_CLASSES = user_locators


def _describe_target() -> list[object]:
    """Return the host CPU's properties and the numba settings that change the generated code."""
    llvm = llvmlite.binding
    description: list[object] = [llvm.get_process_triple(), llvm.get_host_cpu_name()]
    with suppress(RuntimeError):  # LLVM cannot list the features of every CPU
        description.append(llvm.get_host_cpu_features().flatten())
    return description + [getattr(numba.config, name) for name in _CODEGEN_SETTINGS]


def _make_temporary_directory() -> Path:
    """Return a new directory that is removed when the process exits."""
    directory = tempfile.mkdtemp(prefix="hitfinder-kernels-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


@cache
def _read_module(module_name: str) -> tuple[str, list[str]]:
    """Return the source of `module_name` and the hitfinder names that it imports at top level.

    Both are empty if `module_name` is not a module, such as the name of an imported function.
    """
    stem = _SOURCE_ROOT.joinpath(*module_name.split("."))
    for path in (stem.with_suffix(".py"), stem / "__init__.py"):
        if path.is_file():
            source, imports = path.read_text("utf-8"), []
            for node in ast.parse(source).body:
                if isinstance(node, ast.ImportFrom) and str(node.module).startswith("hitfinder"):
                    imports.append(str(node.module))
                    imports += [f"{node.module}.{alias.name}" for alias in node.names]
            return source, imports
    return "", []


def _hash_values(*values: object) -> str:
    """Return 24 hexadecimal digits of the SHA-256 of the `repr` of `values`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]
