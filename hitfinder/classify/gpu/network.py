"""The patch network on a GPU: half precision, replayed as CUDA graphs."""

from collections.abc import Callable
from copy import deepcopy

import torch

from hitfinder.classify.features import PATCH_FEATURE_COUNT
from hitfinder.classify.pixels.parameters import PATCH

__all__ = ["GpuNetwork"]

# Patches in each graph. Below the first, time hardly depends on the count.
_GRAPH_SIZES = (512, 4096)


class GpuNetwork:
    """A copy of the patch `network` on `device`."""

    def __init__(self, network: torch.nn.Module, device: torch.device) -> None:
        self._device = device
        self._network = deepcopy(network).to(device, torch.float16)
        # Patches stay float32: they can exceed float16's range until the network compresses them.
        self._patches = torch.zeros(_GRAPH_SIZES[-1], PATCH, PATCH, 2, device=device)
        self._features = torch.zeros(_GRAPH_SIZES[-1], PATCH_FEATURE_COUNT, device=device)
        self._graphs = {size: self._capture_graph(size) for size in _GRAPH_SIZES}

    def __call__(self, patches: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """Return the outputs, on the host, for `patches` on the GPU and `features` on the host."""
        results = []
        for start in range(0, max(len(patches), 1), _GRAPH_SIZES[-1]):
            count = min(len(patches) - start, _GRAPH_SIZES[-1])
            self._features[:count].copy_(features[start : start + count], non_blocking=True)
            self._patches[:count].copy_(patches[start : start + count])
            replay, out = self._graphs[min(size for size in _GRAPH_SIZES if size >= count)]
            replay()
            results.append(out[:count].to("cpu", copy=True))
        return torch.cat(results)

    def _run_network(self, size: int) -> torch.Tensor:
        """Return the network's outputs for the first `size` rows of the static input buffers."""
        return self._network(self._patches[:size], self._features[:size].half()).float()

    def _capture_graph(self, size: int) -> tuple[Callable[[], None], torch.Tensor]:
        """Return a function that runs the network on `size` inputs, and its output tensor."""
        with torch.cuda.device(self._device):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(2):  # warm-up: lazy initialisation must not be captured
                    self._run_network(size)
            stream.synchronize()
            # Another thread may be using the GPU, as when a live run reloads its model.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                out = self._run_network(size)
        return graph.replay, out
