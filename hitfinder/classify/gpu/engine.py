"""Construction of the GPU engine."""

from dataclasses import replace

import torch

from hitfinder.classify.engine import Engine
from hitfinder.classify.gpu.backend import GpuBackend
from hitfinder.classify.gpu.compiler import MIN_COMPUTE_CAPABILITY
from hitfinder.classify.gpu.driver import Gpu
from hitfinder.classify.gpu.network import GpuNetwork
from hitfinder.classify.whole_frame.model import WholeFrameModel

__all__ = ["create_gpu_engine"]


def create_gpu_engine(cpu_engine: Engine, worker_index: int) -> Engine:
    """Return an engine with the models of `cpu_engine`, on GPU `worker_index` modulo the count.

    Raises RuntimeError if that GPU is too old, or if the kernels cannot be compiled or loaded.
    """
    device = torch.device("cuda", worker_index % torch.cuda.device_count())
    if (capability := torch.cuda.get_device_capability(device)) < MIN_COMPUTE_CAPABILITY:
        raise RuntimeError(
            f"{device} has compute capability {capability}; the minimum is {MIN_COMPUTE_CAPABILITY}"
        )
    network = GpuNetwork(cpu_engine.model.network.patches, device)
    whole_frame_model = cpu_engine.whole_frame_model
    return replace(
        cpu_engine,
        device=str(device),
        batch_size=GpuBackend.max_batch_size,
        backend=GpuBackend(Gpu(device)),
        run_patch_network=network,
        whole_frame_model=whole_frame_model
        and WholeFrameModel(whole_frame_model.name, str(device)),
    )
