"""The detector in three dimensions, placed for each frame as CrystFEL places it."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import asin, isfinite, tan

import numpy as np

from hitfinder.detector.description import DetectorDescription
from hitfinder.detector.setup import EV_ANGSTROM, to_positive_float
from hitfinder.errors import InputError
from hitfinder.indexing.layout import (
    PANEL_BOUNDS,
    PANEL_COLUMNS,
    PANEL_FS,
    PANEL_FS_DUAL,
    PANEL_NORMAL,
    PANEL_ORIGIN,
    PANEL_SS,
    PANEL_SS_DUAL,
)
from hitfinder.indexing.records import Refinement

__all__ = ["DetectorModel", "Placement", "build_detector_model", "shift_placement"]

# The detector's x, y and z in metres, its pixel size in metres, and the wavelength in ångström
Placement = tuple[float, float, float, float, float]


@dataclass(frozen=True, slots=True, eq=False)
class DetectorModel:
    """Panels relative to the point where the beam meets their mean plane, in metres."""

    shape: tuple[int, int]  # of a frame
    panels: np.ndarray  # a row for each, with the PANEL_ columns of `layout`
    pixel_m: float
    distance_m: float | None
    wavelength_a: float | None
    shift_m: tuple[float, float]
    frame_fields: tuple[str, ...]  # the fields of a frame that override the three values above

    def __post_init__(self) -> None:
        self.panels.flags.writeable = False  # as after deserializing, so kernels compile once

    def get_placement(
        self, fields: Mapping[str, int | float | str], refinement: Refinement
    ) -> Placement | None:
        """Return the placement for a frame with `fields`; None without a distance or an energy."""
        own = {
            name: float(value)
            for name in self.frame_fields
            if not isinstance(value := fields.get(name, ""), str) and isfinite(value)
        }
        energy_ev = to_positive_float(own.get("photon_energy_ev"))
        wavelength_a = EV_ANGSTROM / energy_ev if energy_ev else self.wavelength_a
        distance_m = to_positive_float(own.get("distance_m")) or self.distance_m
        if not wavelength_a or not distance_m:
            return None
        return (
            own.get("shift_x_m", self.shift_m[0]) + refinement.shift_m[0],
            own.get("shift_y_m", self.shift_m[1]) + refinement.shift_m[1],
            distance_m + refinement.distance_offset_m,
            self.pixel_m,
            wavelength_a,
        )

    def find_boxes(self, placement: Placement, max_length: float) -> np.ndarray:
        """Return each panel's start and stop in fs, then in ss, that hold vectors to `max_length`.

        A box is empty for a panel that lies further out. Tilts of the panels are ignored.
        """
        angle = min(2 * asin(min(max_length * placement[4] / 2, 1)), 1.4)
        duals = self.panels[:, PANEL_FS_DUAL:PANEL_BOUNDS].reshape(-1, 2, 3)[..., :2]
        origins = self.panels[:, None, PANEL_ORIGIN : PANEL_ORIGIN + 2] + placement[:2]
        radii = placement[2] * tan(angle) * np.hypot(duals[..., 0], duals[..., 1])
        edges = radii[..., None] * (-1, 1) - (duals * origins).sum(2, keepdims=True)
        bounds = self.panels[:, PANEL_BOUNDS:].reshape(-1, 2, 2) + 0.5
        return (
            np.minimum(np.maximum(edges, bounds[..., :1]), bounds[..., 1:])
            .astype(int)
            .reshape(-1, 4)
        )


def shift_placement(placement: Placement, shift_x_m: float, shift_y_m: float) -> Placement:
    return placement[0] + shift_x_m, placement[1] + shift_y_m, *placement[2:]


def build_detector_model(description: DetectorDescription) -> DetectorModel:
    """Return the model of the geometry that `hits.geom` states. Raises InputError without one."""
    setup, slab = description.setup, description.slab
    if slab is None or not setup.pixel_m:
        raise InputError(
            "indexing needs the beam centre and the pixel size, which the input does not state; "
            "give --geometry"
        )
    geometry = slab.geometry
    panels = np.empty((len(slab.panels), PANEL_COLUMNS))
    for row, panel in zip(panels, slab.panels, strict=True):
        pixel_m = 1 / panel.res if panel.res else setup.pixel_m
        fs, ss = pixel_m * np.array(panel.fs), pixel_m * np.array(panel.ss)
        corner = *(pixel_m * np.array(panel.corner)), panel.coffset_m - geometry.coffset_m
        origin = corner + (0.5 - panel.columns[0]) * fs + (0.5 - panel.rows[0]) * ss
        normal = np.cross(fs, ss) / np.linalg.norm(np.cross(fs, ss))
        fs_dual, ss_dual, _ = np.linalg.inv([fs, ss, normal]).T
        for start, values in (
            (PANEL_ORIGIN, origin),
            (PANEL_FS, fs),
            (PANEL_SS, ss),
            (PANEL_NORMAL, normal),
            (PANEL_FS_DUAL, fs_dual),
            (PANEL_SS_DUAL, ss_dual),
            (PANEL_BOUNDS, np.array([*panel.columns, *panel.rows]) - 0.5),
        ):
            row[start : start + len(values)] = values
    # A number in the geometry file wins over a frame's field, as it does in `hits.geom`.
    is_per_frame = {
        "photon_energy_ev": geometry.wavelength_a is None,
        "distance_m": geometry.distance_m is None,
    }
    for axis, shift in zip("xy", geometry.shift, strict=True):
        is_per_frame[f"shift_{axis}_m"] = shift is not None and shift.value is None
    shift_x, shift_y = ((shift.value if shift else None) or 0.0 for shift in geometry.shift)
    return DetectorModel(
        setup.shape,
        panels,
        setup.pixel_m,
        setup.distance_m,
        setup.wavelength_a,
        (shift_x, shift_y),
        tuple(name for name, per_frame in is_per_frame.items() if per_frame),
    )
