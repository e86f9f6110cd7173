"""The two published networks, which classify a downsampled image of the whole frame."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hitfinder.classify.whole_frame.network import WholeFrameNet

__all__ = ["ARCHITECTURES", "get_network_class"]

ARCHITECTURES = ("alexnet", "deepfreak")  # modules here that define `Network`


def get_network_class(architecture: str) -> "type[WholeFrameNet]":
    """Return the network class of `architecture`, one of `ARCHITECTURES`.

    It is imported on demand, because supervisors need the names and must start without torch.
    """
    return import_module(f"{__name__}.{architecture}").Network
