"""The compression filters work in a new process under any HDF5_PLUGIN_PATH."""

import os
import subprocess
import sys

import hdf5plugin
import pytest

pytestmark = pytest.mark.slow

ROUND_TRIP = """
import h5py, hdf5plugin, numpy as np
pixels = np.arange(4096, dtype="u2").reshape(1, 64, 64)
for name in ("Bitshuffle", "LZ4", "Zstd", "Blosc", "Blosc2"):
    with h5py.File(f"{name}.h5", "w") as file:
        file.create_dataset("data", data=pixels, **getattr(hdf5plugin, name)())
    with h5py.File(f"{name}.h5") as file:
        assert np.array_equal(file["data"], pixels)
        assert file["data"].id.get_chunk_info(0).filter_mask == 0
"""


def run_script(script, plugin_path, directory):
    environment = os.environ | {"HDF5_PLUGIN_PATH": plugin_path}
    command = [sys.executable, "-c", script]
    return subprocess.run(
        command, env=environment, cwd=directory, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("plugin_path", ["{bundled}", "absent:{invalid}:{bundled}"])
def test_filters_write_and_read_under_a_plugin_path(tmp_path, plugin_path):
    (tmp_path / "libinvalid.so").write_text("not a library")
    plugin_path = plugin_path.format(bundled=hdf5plugin.PLUGIN_PATH, invalid=tmp_path)
    result = run_script("import hitfinder.store.cxi" + ROUND_TRIP, plugin_path, tmp_path)
    assert result.returncode == 0, result.stderr


def test_import_succeeds_while_the_caller_has_a_compressed_data_set_open(tmp_path):
    assert run_script(ROUND_TRIP, "absent", tmp_path).returncode == 0
    script = """
import h5py, hdf5plugin
frames = h5py.File("LZ4.h5")["data"]
import hitfinder.hdf5_filters
assert frames[0, 0, 5] == 5
"""
    result = run_script(script, hdf5plugin.PLUGIN_PATH, tmp_path)
    assert result.returncode == 0, result.stderr
