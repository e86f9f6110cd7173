import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    """The folder of public frames, streams and geometry files, which the project does not ship."""
    folder = os.environ.get("HITFINDER_TEST_DATA")
    if not folder:
        pytest.skip("HITFINDER_TEST_DATA does not name the folder of public test data")
    return Path(folder)
