"""Utilisation of the machine's NVIDIA GPUs, read through NVML so that torch is not loaded."""

from contextlib import suppress
from functools import cache
from typing import NamedTuple

import pynvml

__all__ = ["GpuUsage", "get_gpu_usage"]


class GpuUsage(NamedTuple):
    busy_ratio: float  # the fraction of the driver's last sample period in which a kernel ran
    memory_bytes: int


@cache
def _count_gpus() -> int:
    """Initialise NVML and return the number of GPUs, or 0 if there is no driver."""
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return 0


def get_gpu_usage() -> dict[int, GpuUsage]:
    """Return each GPU's usage by its nvidia-smi index. The result is empty without a driver."""
    usage_by_index = {}
    for index in range(_count_gpus()):
        with suppress(pynvml.NVMLError):  # a MIG-partitioned GPU reports no utilisation
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            busy_ratio = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
            usage_by_index[index] = GpuUsage(
                busy_ratio, pynvml.nvmlDeviceGetMemoryInfo(handle).used
            )
    return usage_by_index
