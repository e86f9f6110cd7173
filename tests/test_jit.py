"""The kernel cache, tested in subprocesses on a minimal copy of the package."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest

from hitfinder import jit

pytestmark = pytest.mark.slow

KERNEL_SOURCE = """
import sys

import numpy as np

from hitfinder import constant
from hitfinder.jit import jit_kernel

@jit_kernel
def add_constant(value):
    return value + constant.VALUE

for dtype in sys.argv[1:] or ["i8"]:
    print(add_constant(np.zeros((), dtype)[()]), end=" ")
print("compiled" if add_constant.stats.cache_misses else "cached")
"""


@pytest.fixture
def checkout(tmp_path):
    package = tmp_path / "checkout/hitfinder"
    package.mkdir(parents=True)
    shutil.copy(jit.__file__, package)
    (package / "__init__.py").touch()
    (package / "user.py").write_text(KERNEL_SOURCE)
    (package / "constant.py").write_text("from hitfinder.indirect import VALUE")
    (package / "indirect.py").write_text("VALUE = 1")
    return package.parent


def run_kernel(checkout, *dtypes, **variables):
    """Call the kernel of `checkout` once for each of `dtypes`, and return what it prints."""
    cache_variables = {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(checkout.parent / "cache")}
    command = [sys.executable, "-B", "-c", "import hitfinder.user", *dtypes]
    environment = os.environ | cache_variables | variables
    return subprocess.check_output(command, cwd=checkout, env=environment, text=True).strip()


def test_checkouts_with_equal_source_share_the_cache(checkout):
    copy = shutil.copytree(checkout, checkout.with_name("copy"), copy_function=shutil.copy)
    assert [run_kernel(checkout), run_kernel(copy)] == ["1 compiled", "1 cached"]


def test_compilation_writes_nothing_in_the_checkout(checkout):
    paths = set(checkout.rglob("*"))
    run_kernel(checkout)
    assert set(checkout.rglob("*")) == paths


def test_a_change_in_an_indirectly_imported_module_recompiles(checkout):
    run_kernel(checkout)
    (checkout / "hitfinder/indirect.py").write_text("VALUE = 2")
    assert run_kernel(checkout) == "2 compiled"


def test_a_truncated_entry_is_replaced(checkout):
    run_kernel(checkout)
    for path in (checkout.parent / "cache").rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:20])
    assert [run_kernel(checkout), run_kernel(checkout)] == ["1 compiled", "1 cached"]


def test_concurrent_processes_write_different_signatures_to_different_directories(checkout):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda dtype: run_kernel(checkout, dtype), ["i8", "f8"]))
    assert run_kernel(checkout, "i8", "f8") == "1 1.0 cached"
    assert len({path.parent for path in (checkout.parent / "cache").rglob("*.nbi")}) == 2


def test_kernels_run_if_no_cache_directory_is_writable(checkout, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "scratch").mkdir()
    unwritable = str(tmp_path / "file/cache")
    variables = {"NUMBA_CACHE_DIR": unwritable, "XDG_CACHE_HOME": unwritable}
    assert run_kernel(checkout, TMPDIR=str(tmp_path / "scratch"), **variables) == "1 compiled"
    assert not list((tmp_path / "scratch").iterdir())


def test_the_cache_settings_of_other_numba_functions_are_unchanged():
    locators = numba.config.CACHE_LOCATOR_CLASSES
    assert jit.jit_kernel(lambda value: value + 1)(1) == 2
    assert locators == numba.config.CACHE_LOCATOR_CLASSES
