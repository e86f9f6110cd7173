"""Selection and validation of the constants that correct raw frames."""

from collections.abc import Iterator

import numpy as np

from hitfinder.config.detector import DetectorSettings
from hitfinder.detector.calibration_files import DarkFile, hash_files, read_gains
from hitfinder.detector.gain_schemes import ADC_MAX, GAIN_SCHEMES
from hitfinder.detector.profiles import RawFormat, load_profile
from hitfinder.detector.setup import Correction
from hitfinder.detector.slab import format_shape
from hitfinder.errors import InputError

__all__ = [
    "compute_saturation",
    "compute_stage_minimums",
    "create_correction",
    "describe_correction",
]


def create_correction(
    dark: DarkFile, raw_format: RawFormat, settings: DetectorSettings
) -> Correction:
    """Return the correction that uses `dark` and the gain map or stage gains in `settings`.

    `raw_format` gives the default gains and the common mode. If its scheme differs from that of
    `dark`, the built-in profile of the dark's scheme is used instead. Raises InputError if the
    gains do not match `dark`.
    """
    scheme = GAIN_SCHEMES[dark.scheme]
    if raw_format.scheme != dark.scheme:
        raw_format = load_profile(scheme.profile_name).raw if scheme.profile_name else RawFormat()
    gains = settings.stage_gains or raw_format.stage_gains or (1.0,) * (scheme.stage_count == 1)
    if not scheme.stage_count <= len(gains) <= scheme.plane_count or not all(
        0 < abs(gain) < 1e9 for gain in gains
    ):
        raise InputError(f"detector.stage_gains needs {scheme.stage_count} non-zero gains")
    if settings.gain_map:
        gain_planes = read_gains(settings.gain_map)
        if gain_planes.shape[1:] != dark.shape or len(gain_planes) < scheme.stage_count:
            raise InputError(
                f"{settings.gain_map} is {format_shape(gain_planes.shape)} but {dark.path} needs "
                f"{format_shape((scheme.stage_count, *dark.shape))}; give this detector's gain map"
            )
        if dark.scheme == "jungfrau" and np.median(gain_planes[1, ::16]) > 0:
            raise InputError(f"{settings.gain_map} holds pedestals, not gains; give it with --dark")
    in_kev = bool(
        scheme.stage_count > 1
        or settings.gain_map
        or settings.stage_gains
        or raw_format.stage_gains
    )
    files = dark.path, settings.gain_map
    return Correction(
        dark.scheme, *files, gains, raw_format.common_mode, hash_files(*files), in_kev
    )


def compute_stage_minimums(correction: Correction) -> np.ndarray:
    """Return the lowest energy in keV at which a pixel is in each gain stage of `correction`.

    That is the full ADC range of the previous stage, and 0 for the first stage.
    """
    previous_gains = correction.gains[: GAIN_SCHEMES[correction.scheme].stage_count - 1]
    return np.array([0, *(ADC_MAX / abs(gain) for gain in previous_gains)], np.float32)


def _find_unmeasured_stages(dark: DarkFile) -> list[int]:
    """Return the gain stages, except the first, for which some cell of `dark` has no pedestal."""
    return [
        stage
        for stage in range(1, GAIN_SCHEMES[dark.scheme].stage_count)
        if not dark.is_measured[:, stage].all()
    ]


def compute_saturation(correction: Correction, dark: DarkFile) -> float | None:
    """Return the energy in keV above which the results of `correction` are only lower bounds.

    It is just below the minimum of the first gain stage for which `dark` has no pedestal. Return
    None if every stage has one.
    """
    return min(
        (
            0.999 * float(compute_stage_minimums(correction)[stage])
            for stage in _find_unmeasured_stages(dark)
        ),
        default=None,
    )


def describe_correction(correction: Correction, dark: DarkFile) -> Iterator[str]:
    """Yield notes for the user on the constants of `correction`, and stages that `dark` lacks."""
    yield f"Raw frames are corrected with {dark.path}."
    if correction.in_kev and not correction.gain_map:
        gains = ", ".join(f"{gain:g}" for gain in correction.gains)
        yield f"Without --gain-map, every pixel is assumed to have gains of {gains} ADU per keV."
    if missing_stages := [
        GAIN_SCHEMES[dark.scheme].plane_names[stage] for stage in _find_unmeasured_stages(dark)
    ]:
        yield (
            f"{dark.path} has no pedestal for {' or '.join(missing_stages)}, so such pixels "
            "count as saturated; add darks forced into each stage."
        )
