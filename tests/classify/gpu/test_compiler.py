import re
import shutil
import subprocess

import pytest
import torch

from hitfinder.classify.gpu import kernels
from hitfinder.classify.gpu.compiler import get_compiled_directory
from tests.classify.gpu.emulator import EmulatedGpu


def test_the_ptx_needs_nothing_from_outside():
    ptx = (get_compiled_directory() / "kernels.ptx").read_text()
    assert set(re.findall(r"\.entry (\w+)", ptx)) == {kernel.__name__ for kernel in kernels.KERNELS}
    assert not re.search(r"\.extern|\bcall\b", ptx)
    decoder = ptx.split(".entry decode")[1].split(".entry")[0]
    assert "bar.warp.sync" in decoder
    assert "ld.global.nc" not in decoder  # such a load could miss what another lane has written


@pytest.mark.skipif(
    not shutil.which("ptxas"), reason="NVIDIA's assembler, ptxas, is not on the PATH"
)
@pytest.mark.slow
def test_nvidias_assembler_accepts_the_ptx_for_an_h100(tmp_path):
    command = [
        "ptxas",
        "-arch=sm_90",
        "-O1",
        get_compiled_directory() / "kernels.ptx",
        "-o",
        tmp_path / "cubin",
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.parametrize(
    "scales", [torch.zeros(4), torch.zeros(4, 2).T, torch.zeros(2, 4).double()]
)
def test_a_tensor_that_a_kernel_would_misread_is_refused(scales):
    counts = torch.zeros(2, dtype=torch.int64)
    with pytest.raises(TypeError, match="expected array"):
        EmulatedGpu().launch_kernel(
            kernels.select_tiles, 1, torch.zeros(2, 3, 1), scales, counts, counts
        )
