"""The warp primitives of the GPU kernels.

A kernel is a function of a warp index. All 32 lanes of the warp execute it in lockstep, and diverge
only inside a loop over `iterate_lanes` or `iterate_items`. A CPU that executes those loops serially
therefore gives the same results, which is how the tests run without a GPU.
"""

from typing import Any

from numba import types

from hitfinder.jit import jit_inline

__all__ = ["EXTERNAL_SYMBOLS", "LANES", "iterate_items", "iterate_lanes", "synchronise_warp"]

LANES = 32

# `gpu.compiler` links in the definitions. The last is a barrier that makes lanes' writes visible.
_get_first_lane: Any = types.ExternalFunction("hitfinder_first_lane", types.int64())
_get_last_lane: Any = types.ExternalFunction("hitfinder_last_lane", types.int64())
synchronise_warp = types.ExternalFunction("hitfinder_synchronise", types.void())
EXTERNAL_SYMBOLS = _get_first_lane.symbol, _get_last_lane.symbol, synchronise_warp.symbol


@jit_inline
def iterate_lanes() -> range:
    """Return the lane indices that this thread executes: one on a GPU, all 32 on a CPU."""
    return range(_get_first_lane(), _get_last_lane() + 1)


@jit_inline
def iterate_items(warp: int, item_count: int) -> range:
    """Return the indices below `item_count` that this thread of `warp` executes, one per lane."""
    first_item = warp * LANES
    return range(first_item + _get_first_lane(), min(first_item + _get_last_lane() + 1, item_count))
