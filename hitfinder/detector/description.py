"""Merges settings, geometry, metadata and profile into a Setup, in that order of precedence."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, prod
from statistics import median

import numpy as np

from hitfinder import codec
from hitfinder.config.detector import DetectorSettings
from hitfinder.detector.calibration_files import open_dark
from hitfinder.detector.correction_setup import create_correction
from hitfinder.detector.geometry import Geometry, GeometryPanel, MaskRule
from hitfinder.detector.geometry_parser import MAX_PANELS, read_geometry
from hitfinder.detector.geometry_writer import DataLocations, format_geometry
from hitfinder.detector.masks import find_bad_pixels, read_mask, reshape_to_slab
from hitfinder.detector.profiles import Profile, RawFormat, create_stacked_panels, load_profile
from hitfinder.detector.raw import add_correction, is_raw, select_profile
from hitfinder.detector.setup import (
    CORRECTED_CHANNEL,
    EV_ANGSTROM,
    MASK_CHANNEL,
    Metadata,
    Panel,
    Setup,
    to_positive_float,
)
from hitfinder.detector.slab import Slab, compute_slab_shape, format_shape
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Image

__all__ = ["DetectorDescription", "describe_detector", "validate_detector_files"]

Shape = tuple[int, int]


@dataclass(frozen=True, slots=True, eq=False)
class DetectorDescription:
    """A Setup, notes for the user on how it was derived, and the geometry's slab, if any."""

    setup: Setup
    notes: list[str]
    slab: Slab | None = None

    def format_geometry(
        self,
        data_path: str,
        peaks_path: str,
        mask_path: str | None,
        field_paths: Mapping[str, str],
        channel_paths: Mapping[str, str] | None = None,
    ) -> str | None:
        """Return a CrystFEL geometry file for the stored frames, or None if none is known.

        The arguments are paths in a CXI file, or keys in a message: of the pixels (`data_path`),
        the peak list (`peaks_path`), the static mask (`mask_path`), and each per-frame field and
        channel by name (`field_paths`, `channel_paths`). A corrected channel replaces `data_path`.
        """
        setup, slab = self.setup, self.slab
        if slab is None:
            return None
        if not slab.geometry.path and not (
            setup.pixel_m and setup.distance_m and setup.wavelength_a
        ):
            return None
        paths_by_channel = channel_paths or {}
        data_path = paths_by_channel.get(CORRECTED_CHANNEL, data_path)
        locations = DataLocations(
            data_path, peaks_path, mask_path, field_paths, paths_by_channel.get(MASK_CHANNEL)
        )
        return format_geometry(slab.geometry, slab.panels, setup, locations)


def validate_detector_files(settings: DetectorSettings) -> None:
    """Raise InputError if a geometry, mask, profile or dark in `settings` is invalid or ambiguous.

    This needs no frame, so a run can fail at start-up.
    """
    geometry = read_geometry(settings.geometry) if settings.geometry else None
    if geometry:
        compute_slab_shape(geometry)
        for rule in geometry.mask_rules:
            _read_rule_values(rule, geometry, settings, [])
    if settings.mask:
        rules = geometry.mask_rules if geometry else []
        values = read_mask(settings.mask)
        values = values.reshape(-1, values.shape[-1])
        gaps = _find_gaps(values.shape, select_profile(values.shape, Metadata(), settings))
        find_bad_pixels(values, settings.mask, settings.mask_good, rules, gaps)
    profile = load_profile(settings.name) if settings.name else None
    if settings.dark:
        create_correction(
            open_dark(settings.dark), profile.raw if profile else RawFormat(), settings
        )
    elif settings.gain_map:
        raise InputError("a gain map needs pedestals too; make them with `hitfinder dark`")


def describe_detector(
    shape: Shape,
    dtype: np.dtype,
    metadata: Metadata | None,
    settings: DetectorSettings,
    sample: Image | None = None,
) -> DetectorDescription:
    """Return the description of the detector that produces frames of `shape` and `dtype`.

    `metadata` comes from the input, and `settings` override it. `sample` is any one frame, used
    only to infer the polarity of `settings.mask`. Raises InputError if a file in `settings` is
    invalid or does not match the frames.
    """
    metadata = metadata or Metadata()
    notes = list(metadata.notes)
    geometry = read_geometry(settings.geometry) if settings.geometry else None
    profile = select_profile(shape, metadata, settings)
    module_shape = _get_stacked_module_shape(shape, metadata, profile)
    geometry = geometry or (
        None if module_shape else _create_single_panel_geometry(shape, metadata)
    )
    slab = Slab(geometry, shape, metadata.modules) if geometry else None
    setup = Setup(
        shape,
        np.dtype(dtype),
        gain=metadata.gain,
        offset=metadata.offset,
        saturation=metadata.saturation,
        pixel_m=to_positive_float(metadata.pixel_m),
        distance_m=to_positive_float(metadata.distance_m),
        wavelength_a=to_positive_float(metadata.wavelength_a),
        unjudgeable=metadata.unjudgeable,
        detector=metadata.detector or "",
    )
    bad_pixels = _combine_masks(shape, slab, metadata, settings, notes)
    if settings.mask:
        values = reshape_to_slab(read_mask(settings.mask), shape, settings.mask)
        rules = slab.geometry.mask_rules if slab else []
        known_bad = _find_gaps(shape, profile)
        if not known_bad.any() and metadata.mask is not None and metadata.mask.shape == shape:
            known_bad = metadata.mask
        user_mask, reason = find_bad_pixels(
            values, settings.mask, settings.mask_good, rules, known_bad, _decode_sample(sample)
        )
        notes.append(f"{settings.mask} masks {user_mask.mean():.1%} of the pixels ({reason}).")
        bad_pixels |= user_mask
    if profile:
        setup = _apply_profile(setup, profile, bad_pixels, notes)
    if slab:
        notes += slab.geometry.notes
        setup = _apply_geometry(setup, slab, metadata)
    elif module_shape:
        setup = replace(setup, panels=create_stacked_panels(shape, module_shape))
        notes.append("Without --geometry, rings and streaks cannot be followed across modules.")
    if is_raw(shape, setup.dtype, metadata, settings):
        setup = add_correction(setup, profile, settings, bad_pixels, notes)
    else:
        if False in (settings.raw, metadata.raw):
            setup = replace(setup, is_corrected=True)
        if settings.dark:
            notes.append(f"The frames are already corrected, so {settings.dark} is not used.")
    in_kev = setup.correction and setup.correction.in_kev
    if (kev_per_unit := 1.0 if in_kev else metadata.kev_per_unit) and setup.wavelength_a:
        setup = replace(
            setup, gain=setup.gain or EV_ANGSTROM / setup.wavelength_a / 1e3 / kev_per_unit
        )
    if setup.unjudgeable:
        notes.append(f"Frames are stored unclassified: {setup.unjudgeable}.")
    if bad_pixels.any():
        notes.append(f"{bad_pixels.mean():.1%} of the pixels are masked.")
    setup = replace(
        setup,
        mask=bad_pixels if bad_pixels.any() else None,
        gain=settings.gain or setup.gain,
        offset=setup.offset if settings.offset is None else settings.offset,
        saturation=setup.saturation if settings.saturation is None else settings.saturation,
    )
    return DetectorDescription(setup, notes, slab)


def _find_gaps(shape: Shape, profile: Profile | None) -> np.ndarray:
    """Return True between the modules of `profile`, in frames of `shape`."""
    if profile and profile.matches_shape(shape):
        return profile.find_gaps(shape)
    return np.zeros(shape, bool)


def _decode_sample(sample: Image | None) -> np.ndarray | None:
    """Return the pixels of `sample`, or None if it is absent or corrupt."""
    with suppress(CorruptError):  # it is reported when that frame is classified
        return codec.decode(sample) if sample else None
    return None


def _get_stacked_module_shape(
    shape: Shape, metadata: Metadata, profile: Profile | None
) -> Shape | None:
    """Return the shape of one module if frames of `shape` are a stack of several, or else None.

    The layout comes from `profile`, or else from `metadata.modules`. Modules that are adjacent in
    the stack need not be adjacent in the lab.
    """
    module_shape = None
    if profile and profile.matches_shape(shape) and not profile.gap:
        module_shape = profile.module
    elif 1 < prod(metadata.modules) <= MAX_PANELS and shape[0] % prod(metadata.modules) == 0:
        module_shape = shape[0] // prod(metadata.modules), shape[1]
    return None if module_shape == shape else module_shape


def _apply_profile(
    setup: Setup, profile: Profile, bad_pixels: np.ndarray, notes: list[str]
) -> Setup:
    """Return `setup` with the title and defaults of `profile`.

    Adds the profile's gaps and large pixels to `bad_pixels`, and appends to `notes`.
    """
    setup = replace(setup, detector=profile.title)
    if profile.counting and setup.dtype.kind in "iu":
        setup = replace(setup, gain=setup.gain or 1.0, offset=setup.offset or 0.0)
    if profile.module and not profile.matches_shape(setup.shape):
        notes.append(f"The detector is {profile.title}, but its frames are not whole modules.")
        return setup
    notes.append(f"The detector is {profile.title}.")
    if profile.module:
        bad_pixels |= profile.find_unusable_pixels(setup.shape)
    return replace(
        setup, pixel_m=setup.pixel_m or to_positive_float((profile.pixel_um or 0) * 1e-6)
    )


def _create_single_panel_geometry(shape: Shape, metadata: Metadata) -> Geometry | None:
    """Return a geometry of one panel of `shape`, or None if `metadata` has no beam centre."""
    if not metadata.beam_px or not any(metadata.beam_px):
        return None
    corner = -metadata.beam_px[0], -metadata.beam_px[1]
    panel = GeometryPanel("p0", (0, shape[0]), (0, shape[1]), corner, (1, 0, 0), (0, 1, 0))
    return Geometry(None, (panel,))


def _apply_geometry(setup: Setup, slab: Slab, metadata: Metadata) -> Setup:
    """Return `setup` with the panels, flags, gain and beam parameters of the geometry of `slab`.

    `metadata` gives the detector shift if the geometry refers to the data for it.
    """
    geometry = slab.geometry
    pixel_sizes_m = [1 / panel.res for panel in slab.panels if panel.res]
    pixel_m = median(pixel_sizes_m) if pixel_sizes_m else setup.pixel_m
    wavelength = to_positive_float(geometry.wavelength_a) or setup.wavelength_a
    shift_x, shift_y = (
        (metadata_shift if geometry_shift.value is None else geometry_shift.value) / pixel_m
        if geometry_shift and pixel_m
        else 0
        for geometry_shift, metadata_shift in zip(
            geometry.shift, metadata.shift_m or (0, 0), strict=True
        )
    )

    def convert_panel(panel: GeometryPanel) -> Panel:
        scale = 1 / (panel.res * pixel_m) if panel.res and pixel_m else 1.0
        fs, ss = ((scale * step[0], scale * step[1]) for step in (panel.fs, panel.ss))
        corner = scale * panel.corner[0] + shift_x, scale * panel.corner[1] + shift_y
        return Panel(panel.name, panel.rows, panel.columns, corner, fs, ss)

    energy_ev = EV_ANGSTROM / wavelength if wavelength else 0
    gains = [
        gain
        for panel in slab.panels
        if (gain := panel.adu_per_photon or (panel.adu_per_ev or 0) * energy_ev)
    ]
    saturation_limits = [panel.max_adu for panel in slab.panels if panel.max_adu]
    # Only flags that every panel shares can be applied to the whole frame.
    flags = set.intersection(*(set(panel.flags) for panel in slab.panels))
    return replace(
        setup,
        panels=tuple(map(convert_panel, slab.panels)),
        beam_known=True,
        valid_range=(
            max((value for key, value in flags if key == "flag_lessthan"), default=-inf),
            min((value for key, value in flags if key == "flag_morethan"), default=inf),
        ),
        flag_values=tuple(sorted(value for key, value in flags if key == "flag_equal")),
        gain=median(gains) if gains else setup.gain,
        saturation=min(saturation_limits, default=setup.saturation),
        pixel_m=pixel_m,
        distance_m=to_positive_float(geometry.distance_m) or setup.distance_m,
        wavelength_a=wavelength,
    )


def _read_rule_values(
    rule: MaskRule, geometry: Geometry, settings: DetectorSettings, notes: list[str]
) -> np.ndarray | None:
    """Return the values of the mask file that `rule` of `geometry` names, or None if it has none.

    If the file is missing, raise InputError, unless `settings.mask` replaces it; then append to
    `notes` and return None.
    """
    if rule.file is None:
        return None
    if rule.file.exists():
        return read_mask(rule.file, rule.dataset)
    if settings.mask is None:
        raise InputError(
            f"{geometry.path} names the mask file {rule.file}, which does not exist; "
            "correct that line or give the mask with --mask"
        )
    notes.append(f"{settings.mask} replaces the missing {rule.file}.")
    return None


def _combine_masks(
    shape: Shape,
    slab: Slab | None,
    metadata: Metadata,
    settings: DetectorSettings,
    notes: list[str],
) -> np.ndarray:
    """Return the union of `metadata.mask` and the bad regions and mask files of `slab`.

    The result has `shape`, and is True for bad pixels. It does not include `settings.mask`.
    """
    bad_pixels = np.zeros(shape, bool)
    if metadata.mask is not None and metadata.mask.shape == shape:
        bad_pixels |= metadata.mask
    elif metadata.mask is not None:
        # The user cannot correct the detector's metadata, so this is a note and not an error.
        notes.append(
            f"The input's own mask is {format_shape(metadata.mask.shape)} but its frames are "
            f"{format_shape(shape)}, so that mask is not used."
        )
    if slab:

        def read_slab_values(rule: MaskRule) -> np.ndarray | None:
            values = _read_rule_values(rule, slab.geometry, settings, notes)
            return None if values is None else reshape_to_slab(values, shape, rule.file)

        bad_pixels |= slab.build_region_mask() | slab.apply_mask_rules(read_slab_values)
    return bad_pixels
