"""The user's mask and the learned bad pixels, in the form that CrystFEL reads: 0 is good."""

import io
from pathlib import Path

import h5py
import numpy as np

from hitfinder.detector.context import Context
from hitfinder.store import FORMAT
from hitfinder.store.file_io import translate_write_errors, write_atomic
from hitfinder.store.paths import MASKS_DIRECTORY

__all__ = ["build_mask_bits", "save_mask"]

_GIVEN_BIT, _LEARNED_BIT = 1, 4  # Cheetah's bits for invalid and hot pixels


def build_mask_bits(context: Context) -> np.ndarray:
    """Return the uint16 mask of `context`: 0 is good, 1 is masked by the setup, 4 is learned."""
    mask = np.multiply(Context(context.setup).build_mask(), _GIVEN_BIT, dtype="<u2")
    if context.calibration:
        mask.reshape(-1)[context.calibration.bad_pixels] |= _LEARNED_BIT
    return mask


def save_mask(output_directory: Path, list_name: str, context: Context) -> None:
    """Write the mask of `context` to masks/`list_name`.h5 in `output_directory`.

    That file is for other runs and programs. Each CXI file contains its own mask.
    """
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        file.attrs["hitfinder_format"] = FORMAT
        mask = file.create_dataset("/data/data", data=build_mask_bits(context), compression=1)
        mask.attrs["context"] = context.version
        mask.attrs["mask_good"] = 0
    with translate_write_errors(output_directory / MASKS_DIRECTORY):
        (output_directory / MASKS_DIRECTORY).mkdir(exist_ok=True)
    write_atomic(output_directory / MASKS_DIRECTORY / f"{list_name}.h5", content.getvalue())
