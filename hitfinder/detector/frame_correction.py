"""Conversion of raw frames to energy, with cached calibration constants."""

from functools import lru_cache

import numpy as np

from hitfinder import codec
from hitfinder.detector import correction_kernels
from hitfinder.detector.calibration_files import (
    ANY_CELL,
    DarkFile,
    hash_files,
    open_dark,
    read_gains,
)
from hitfinder.detector.correction_setup import compute_stage_minimums
from hitfinder.detector.gain_schemes import ADC_BITS, GAIN_SCHEMES, HG0_PLANE
from hitfinder.detector.setup import (
    CELL_FIELD,
    GAIN_CHANNEL,
    HIGH_GAIN_FIELD,
    Correction,
    get_fill_value,
)
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame

__all__ = ["correct_frame", "decode_raw_pixels", "get_readout_mode"]

_MAX_READOUT_MODES = 32  # 16 memory cells, in two modes


def get_readout_mode(frame: Frame) -> tuple[int | None, bool]:
    """Return the memory cell of `frame`, or None if it has none, and True in high-gain mode."""
    cell, mode = (_to_index(frame.fields.get(name)) for name in (CELL_FIELD, HIGH_GAIN_FIELD))
    return cell, bool((mode or 0) & 1)


def _to_index(value: object) -> int | None:
    """Return `value` as a non-negative int, or None. Stored columns with NaNs hold floats."""
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**53 else None


def decode_raw_pixels(frame: Frame, stage_count: int) -> np.ndarray:
    """Return the raw pixels of `frame` as a read-only array, for the correction kernels.

    If `stage_count` is 1, they are float32 with NaN for missing pixels. Otherwise they are uint16
    with the gain stage in the top bits, merged from the gain channel if the frame has one. Using
    only these two array types limits how many kernels are compiled. Raises CorruptError.
    """
    raw = codec.decode(frame.image)
    if stage_count == 1:
        is_missing = raw == get_fill_value(raw.dtype)
        raw = raw.astype(np.float32)
        raw[is_missing] = np.nan
    elif raw.dtype != np.uint16:
        raise CorruptError(f"a raw frame is of {raw.dtype}, not uint16")
    elif stage_count == GAIN_SCHEMES["jungfrau"].stage_count and GAIN_CHANNEL in frame.channels:
        raw = _merge_stage_codes(raw, codec.decode(frame.channels[GAIN_CHANNEL]))
    raw.flags.writeable = False
    return raw


def _merge_stage_codes(adc: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return `adc` with the gain stage `codes` in its top two bits, as a JUNGFRAU sends them.

    Raises CorruptError if the shape or dtype of `codes` does not fit.
    """
    if codes.shape != adc.shape or codes.dtype.kind not in "iu":
        raise CorruptError(f"the gain stages are {codes.shape} of {codes.dtype}, not {adc.shape}")
    raw = adc | codes.astype(np.uint16) << ADC_BITS
    raw[(codes < 0) | (codes > 3)] = get_fill_value(raw.dtype)
    return raw


def correct_frame(frame: Frame, correction: Correction) -> np.ndarray | str:
    """Return the pixels of the raw `frame` after `correction`: float32, with NaN for missing data.

    If there are no usable constants for the frame's readout mode, return the reason as a string.
    Raises CorruptError if the frame cannot be decoded.
    """
    tables = _load_correction_tables(correction, *get_readout_mode(frame))
    if isinstance(tables, str):
        return tables
    pedestal, factor, stage_minimums = tables
    raw = decode_raw_pixels(frame, len(pedestal))
    block_shape, offsets = frame.image.shape, np.zeros((1, 1), np.float32)
    if common_mode := correction.common_mode:
        block_shape = common_mode.block
        offsets = correction_kernels.estimate_common_mode(
            raw, pedestal, len(pedestal), block_shape, float(common_mode.limit_adu)
        )
    return correction_kernels.correct_pixels(
        raw, pedestal, factor, stage_minimums, offsets, block_shape
    )


@lru_cache(1)
def _open_cached_dark(correction: Correction) -> DarkFile:
    return open_dark(correction.dark)


@lru_cache(_MAX_READOUT_MODES)
def _load_correction_tables(
    correction: Correction, cell: int | None, is_high_gain: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | str:
    """Return the pedestal, factor and stage minimums that `correct_pixels` takes.

    They are those of `correction` for the memory cell `cell` and the mode `is_high_gain`. If they
    are unavailable, return the reason as a string, which is cached like any other result.
    """
    try:
        if hash_files(correction.dark, correction.gain_map) != correction.digest:
            return f"the constants in {correction.dark} changed during the run"
        dark, scheme = _open_cached_dark(correction), GAIN_SCHEMES[correction.scheme]
        if dark.cells == (ANY_CELL,) or (cell is None and len(dark.cells) == 1):
            cell_index = 0
        elif cell in dark.cells:
            cell_index = dark.cells.index(cell)
        else:
            cell_description = (
                "frames without a memory cell" if cell is None else f"memory cell {cell}"
            )
            return f"{dark.path} has no pedestal for {cell_description}; take a dark in this mode"
        first_plane = HG0_PLANE if is_high_gain and scheme.plane_count > HG0_PLANE else 0
        if not dark.is_measured[cell_index, first_plane]:
            mode = "high" if first_plane else "normal"
            return f"{dark.path} has no pedestal for {mode} gain; take a dark in this mode"
        planes = [first_plane, *range(1, scheme.stage_count)]
        if correction.gain_map:
            gains = read_gains(
                correction.gain_map, dark.cells[cell_index] if cell is None else cell
            )
        else:
            gains = np.multiply.outer(correction.gains, np.ones((1, dark.shape[1])))
        if first_plane >= len(gains):
            return "there is no gain for high-gain mode; give a gain map that has one"
        # PSI's newer maps have the later stages of high-gain mode too.
        gains = (
            gains[HG0_PLANE : HG0_PLANE + 3] if first_plane and len(gains) >= 6 else gains[planes]
        )
        factor = (1 / np.where(gains != 0, gains, np.nan)).astype(np.float32)
        return dark.read_pedestal(cell_index)[planes], factor, compute_stage_minimums(correction)
    except InputError as error:
        return str(error)
