"""Settings of the classifier."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

__all__ = ["ModelSettings"]

PositiveFloat = Annotated[float, Meta(gt=0)]

# The strong reflections of hexagonal ice, in ångström
ICE_RINGS_A = (3.897, 3.669, 3.441, 2.671, 2.249, 2.072, 1.948, 1.918, 1.883, 1.721)


class ModelSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[model]` table of the configuration: weights, device, threshold and known rings."""

    name: str = "default"  # a shipped model, or a weights file
    device: Literal["auto", "cpu", "cuda"] = "auto"
    # The fraction of blank frames that may be kept. A higher value lowers the threshold.
    blank_share: Annotated[float, Meta(ge=0.001, le=0.5)] = 0.02
    # Where the geometry is known, spots on rings at these d-spacings get a lower weight.
    rings_a: Annotated[tuple[PositiveFloat, ...], Meta(max_length=64)] = ICE_RINGS_A
    ring_width_px: Annotated[float, Meta(gt=0, le=100)] = 2.0  # half width
