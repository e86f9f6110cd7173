from contextlib import ExitStack

import pytest

from tests.run.fault_injection import inject_faults
from tools.faults import harness


@pytest.fixture
def detector():
    with harness.FakeDetector() as detector:
        yield detector


@pytest.fixture
def set_fault(tmp_path):
    with inject_faults(tmp_path) as set_fault:
        yield set_fault


@pytest.fixture
def start_daemon(tmp_path, detector):
    """A function that starts a daemon on `detector`. Any that still runs is killed afterwards."""
    with ExitStack() as stack:

        def start_daemon(*arguments, workers=1, name="out", url=detector.url, **options):
            daemon = harness.DaemonProcess(
                url, tmp_path / name, "--workers", workers, *arguments, **options
            )
            return stack.enter_context(daemon)

        yield start_daemon


@pytest.fixture(scope="session")
def run_file(tmp_path_factory):
    return harness.write_run(tmp_path_factory.mktemp("input") / "run.h5", 600)


@pytest.fixture(scope="session")
def reference_directory(run_file, tmp_path_factory):
    """The output directory of an uninterrupted replay of `run_file` on one worker."""
    directory = tmp_path_factory.mktemp("reference")
    result = harness.run_hitfinder("replay", run_file, "-o", directory, "--workers", 1)
    assert result.returncode == 0, result.stderr
    return directory
