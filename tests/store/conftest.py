import pytest

from hitfinder.store.output_directory import OutputDirectory
from tests.store.harness import WriterHarness


@pytest.fixture
def directory(tmp_path):
    with OutputDirectory(tmp_path / "out") as directory:
        yield directory


@pytest.fixture
def harness(directory):
    return WriterHarness(directory)
