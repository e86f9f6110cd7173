import numpy as np
import pytest

from hitfinder.classify.gpu.backend import GpuBackend
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.codec import encode
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Setup
from tests.classify.gpu.emulator import ILLEGAL_ADDRESS, SUCCESS, EmulatedGpu


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("status", [SUCCESS, ILLEGAL_ADDRESS])
def test_pinned_memory_is_freed_with_its_last_view_even_after_a_fault(status):
    gpu = EmulatedGpu()
    view = gpu.allocate_pinned(64)[8:].numpy()
    assert [address + 8 for address in gpu.driver.pinned] == [view.ctypes.data]
    gpu.driver.status = status
    del view
    assert (gpu.driver.pinned, gpu.driver.context_depth) == ({}, 0)


def test_the_decoder_gets_no_more_warps_than_run_at_once(monkeypatch):
    gpu, launched = EmulatedGpu(), []
    monkeypatch.setattr(
        gpu, "launch_kernel", lambda kernel, warp_count, *_: launched.append(warp_count)
    )
    image = encode(np.zeros((1024, 1024), "u4"))
    GpuBackend(gpu).load_frames([image] * 9, TileLayout(Context(Setup(image.shape, image.dtype))))
    assert launched == [132 * 28]
