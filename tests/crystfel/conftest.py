import shutil

import hdf5plugin
import pytest


@pytest.fixture(autouse=True)
def require_indexamajig(monkeypatch):
    """Skip without CrystFEL. Otherwise export the plugin path, as docs/indexing.md says."""
    if not shutil.which("indexamajig"):
        pytest.skip("CrystFEL's indexamajig is not on the path")
    monkeypatch.setenv("HDF5_PLUGIN_PATH", hdf5plugin.PLUGIN_PATH)
