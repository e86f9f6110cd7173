"""The layout of CXIDB entry 76, which despite the name is not CXI."""

import h5py
import numpy as np

from hitfinder.detector.hdf5 import get_dataset
from hitfinder.detector.setup import EV_ANGSTROM, to_positive_float
from hitfinder.frame import MAX_PIXELS
from hitfinder.sources.files.columns import compute_finite_median, read_column
from hitfinder.sources.files.layout import Block, ChannelLocation, Column, Layout

__all__ = ["detect_layout"]

_IMAGES_PATH = "/data/%/images"


def detect_layout(file: h5py.File, dataset_path: str | None) -> Layout | None:
    """Return the Layout of a CXIDB 76 `file`, or None for another format or `dataset_path`."""
    if (
        dataset_path not in (None, _IMAGES_PATH)
        or "/metadata/idh5_version" not in file
        or "/data" not in file
    ):
        return None

    def read_header_value(name: str) -> float | None:
        return to_positive_float(
            compute_finite_median(read_column(file, Column(f"/metadata/{name}"), ""))
        )

    # Lengths are in millimetres, the beam centre too.
    pixel_mm, beam_x_mm, beam_y_mm = (
        read_header_value("PIXEL_SIZE"),
        read_header_value("BEAM_CENTER_X"),
        read_header_value("BEAM_CENTER_Y"),
    )
    return Layout(
        "CXIDB 76",
        {"data": ChannelLocation((_IMAGES_PATH,))},
        [Block(name) for name in file["/data"]],  # the published labels count in h5py's order
        columns={
            "distance_m": Column("/data/%/distance", 1e-3),
            "photon_energy_ev": Column("/data/%/wavelength", EV_ANGSTROM, is_reciprocal=True),
            "timestamp": Column("/data/%/timestamp"),
        },
        metadata_values={
            "pixel_m": pixel_mm and pixel_mm * 1e-3,
            "beam_px": (beam_x_mm / pixel_mm, beam_y_mm / pixel_mm)
            if pixel_mm and beam_x_mm and beam_y_mm
            else None,
            "saturation": read_header_value("SATURATED_VALUE"),
            "mask": _read_inactive_mask(file),
        },
    )


def _read_inactive_mask(file: h5py.File) -> np.ndarray | None:
    """Return a mask that is True outside the CSPAD tiles of `file`, or None if they are not listed.

    An assembled frame is zero between its tiles. ACTIVE_AREAS has their corners as (row, column).
    """
    corners = read_column(file, Column("/metadata/ACTIVE_AREAS"), "")
    images = get_dataset(file, _IMAGES_PATH.replace("%", next(iter(file["/data"]), "")))
    if images is None or len(corners) < 8 or len(corners) % 4 or corners.dtype.kind not in "iu":
        return None
    if images.ndim != 3 or images.shape[1] * images.shape[2] > MAX_PIXELS:
        return None
    is_bad = np.ones(images.shape[1:], bool)
    for top, left, bottom, right in corners.reshape(-1, 4).tolist():
        is_bad[top + 1 : bottom - 1, left + 1 : right - 1] = False  # a tile's border reads high
    return is_bad
