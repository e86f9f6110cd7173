"""The gain stages of each raw frame format."""

from dataclasses import dataclass

__all__ = ["ADC_BITS", "ADC_MAX", "GAIN_SCHEMES", "HG0_PLANE", "GainScheme"]

HG0_PLANE = 3  # the plane of a JUNGFRAU's constants that replaces G0 in high-gain mode
ADC_BITS = 14
ADC_MAX = 2**ADC_BITS - 1


@dataclass(frozen=True, slots=True)
class GainScheme:
    """The gain stages of a raw format, and the planes of its calibration constants.

    A plane is one 2D array of constants: there is one per stage, and one more for JUNGFRAU's HG0.
    """

    stage_count: int  # 1: a raw value has no gain bits
    plane_names: tuple[str, ...]
    profile_name: str = ""  # the detector profile that has the nominal gains

    @property
    def plane_count(self) -> int:
        return len(self.plane_names)


GAIN_SCHEMES = {
    "plain": GainScheme(1, ("one stage",)),
    "epix10k": GainScheme(2, ("first stage", "low gain"), "epix10k2m"),
    "jungfrau": GainScheme(3, ("G0", "G1", "G2", "HG0"), "jungfrau"),
}
