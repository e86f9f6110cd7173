"""Injecting faults into hitfinder's child processes. sitecustomize.py defines their names."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def inject_faults(directory):
    """Yield a function that sets the current fault of the processes started in the `with` block."""
    fault_path = directory / "fault"

    def set_fault(name):
        (directory / "next-fault").write_text(name)
        (directory / "next-fault").replace(fault_path)

    set_fault("")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAULT_FILE", str(fault_path))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield set_fault
