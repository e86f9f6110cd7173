"""The measurements that the learner takes from one frame, under the user's mask only."""

import numpy as np

from hitfinder.classify.guard.features import FEATURE_DTYPE, find_features
from hitfinder.classify.guard.kinds import Kind
from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.cpu import CpuBackend
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.scan import NoiseEstimate, Scan, estimate_noise, scan_loaded_frames
from hitfinder.classify.selfcal.gain import estimate_noise_model, get_declared_response, is_counting
from hitfinder.classify.selfcal.hot_pixels import STAMP_DTYPE
from hitfinder.classify.selfcal.learner import EXPOSURE_BLOCK_SIZE, Observation
from hitfinder.classify.selfcal.module_edges import list_edge_pixels, score_module_edges
from hitfinder.classify.selfcal.single_photons import NO_PHOTONS, PhotonSample, sample_photons
from hitfinder.errors import CorruptError
from hitfinder.frame import Image
from hitfinder.jit import jit_kernel

__all__ = ["observe_frame"]

_WINDOW_COUNT, _DARK_WINDOW_COUNT = 1024, 6144
_MAX_FEATURES = 1024
_MAX_STAMPS, _MIN_STAMP_SIGMAS = 2048, 5.5


def observe_frame(
    backend: CpuBackend, image: Image, layout: TileLayout, include_pixel_status: bool
) -> Observation:
    """Return what the learner needs from `image`. Raises CorruptError.

    `include_pixel_status` adds what only many frames can use: the status of every pixel, the
    guard's features and the evidence for module edges.
    """
    backend.load_frames([image], layout)
    if decode_error := backend.collect_decode_errors()[0]:
        raise CorruptError(decode_error)
    tile_indices = layout.sample_tiles(_WINDOW_COUNT)
    windows = backend.read_windows(tile_indices)[0]
    noise = estimate_noise(windows, layout.setup, get_declared_response(layout.setup))
    photons = _sample_single_photons(backend, layout, noise)
    noise_model = estimate_noise_model(layout.setup, noise.statistics, [photons])
    origins = layout.to_panel_coordinates((0.0, 0.0))  # the beam is not known yet
    (scan,), patches = scan_loaded_frames(backend, layout, noise_model, origins)
    top, left, panel = layout.tiles[tile_indices].T
    middle = (p.WINDOW - 1) / 2

    sigmas = scan.measures[:, [p.NARROW_Z, p.BROAD_Z]].max(1)
    strong = np.flatnonzero(sigmas >= _MIN_STAMP_SIGMAS)[:_MAX_STAMPS]
    row, column, spot_panel = scan.candidates[strong].T
    stamps = np.empty(len(strong), STAMP_DTYPE)
    stamps["pixel"] = row * image.shape[1] + column
    stamps["variance"] = variance = scan.measures[strong, p.VARIANCE] + p.PATCH_FLOOR
    core = slice(p.PATCH // 2 - 2, p.PATCH // 2 + 3)
    stamps["photons"] = patches[strong, core, core, 0].reshape(-1, 25) * np.sqrt(variance)[:, None]
    ss, fs = scan.measures[strong][:, [p.SS, p.FS]].T

    pixels = backend.pixels if include_pixel_status else backend.pixels[:0]
    scale = np.array([*noise.scale[:2], noise_model.gain], np.float32)
    is_responsive, is_flagged, exposure = _compute_pixel_status(pixels, layout.valid_mask, scale)
    with np.errstate(invalid="ignore", over="ignore"):
        pixel_differences = np.nan_to_num(windows[:, 119] - windows[:, 136])
    return Observation(
        noise.statistics,
        layout.to_lab_coordinates(top + middle, left + middle, panel),
        pixel_differences,
        stamps,
        layout.to_lab_coordinates(ss, fs, spot_panel),
        np.packbits(is_responsive),
        np.packbits(is_flagged),
        exposure.astype(np.float16),
        photons,
        _list_features(scan, layout) if include_pixel_status else np.empty(0, FEATURE_DTYPE),
        _score_edges(backend, layout, noise) if include_pixel_status else np.empty(0, np.float32),
    )


def _sample_single_photons(
    backend: CpuBackend, layout: TileLayout, noise: NoiseEstimate
) -> PhotonSample:
    """Return the events in the windows of `noise`, or in more windows if those hold too few."""
    low, high, gain, offset = noise.scale
    if is_counting(noise.statistics, gain, offset):
        return NO_PHOTONS
    photons = sample_photons(noise.windows, layout.sample_tiles(_WINDOW_COUNT), low, high)
    if photons.is_inconclusive and (photons.is_dark or gain < photons.read_noise):
        tile_indices = layout.sample_tiles(_DARK_WINDOW_COUNT)
        return sample_photons(backend.read_windows(tile_indices)[0], tile_indices, low, high)
    return photons


def _list_features(frame_scan: Scan, layout: TileLayout) -> np.ndarray:
    """Return the features of `frame_scan` that the guard's baseline is learned from."""
    records = find_features(frame_scan.regions, layout).records
    records["is_on_radial_ridge"] = False  # it was measured without knowing the beam
    return records[records["kind"] <= Kind.RIDGE][:_MAX_FEATURES]


def _score_edges(backend: CpuBackend, layout: TileLayout, noise: NoiseEstimate) -> np.ndarray:
    """Return the evidence for module edges in the loaded frame; none if panels are given."""
    if layout.setup.panels:
        return np.empty(0, np.float32)
    indices = list_edge_pixels(layout.setup.shape)
    values, (low, high, _, _) = backend.gather_pixels(indices)[0], noise.scale
    return score_module_edges(
        values, (low <= values) & (values <= high) & (layout.valid_mask.take(indices) > 0)
    )


@jit_kernel(fastmath={"reassoc"}, error_model="numpy")
def _compute_pixel_status(
    pixels: np.ndarray, is_unmasked: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return which `pixels` respond, which are flagged, and each block's minimum photon rate."""
    rows, columns = pixels.shape
    low, high, inverse_gain = (
        scale[p.LOW],
        scale[p.HIGH],
        np.float32(1) / scale[p.GAIN],
    )
    is_responsive, is_flagged = (
        np.empty((rows, columns), np.uint8),
        np.empty((rows, columns), np.uint8),
    )
    exposure = np.zeros(
        (-(-rows // EXPOSURE_BLOCK_SIZE), -(-columns // EXPOSURE_BLOCK_SIZE)), np.float32
    )
    sums = np.zeros(exposure.shape[1] * EXPOSURE_BLOCK_SIZE, np.float32)
    for row in range(rows):
        values, row_mask, row_responsive, row_flags = (
            pixels[row],
            is_unmasked[row],
            is_responsive[row],
            is_flagged[row],
        )
        for column in range(columns):  # as three loops, each vectorises
            value = np.float32(values[column])
            row_flags[column] = (low <= value) & (value <= high) ^ True
        for column in range(columns):
            row_responsive[column] = (row_mask[column] == 0) | (
                (row_flags[column] == 0) & (values[column] != 0)
            )
        for column in range(columns):
            # One photon at most, so that a spot or a hot pixel does not dominate its block
            photons = abs(np.float32(values[column])) * inverse_gain
            photons = photons if photons < np.float32(1) else np.float32(1)
            sums[column] += np.float32(0) if row_flags[column] else photons
        if row % EXPOSURE_BLOCK_SIZE == EXPOSURE_BLOCK_SIZE - 1 or row == rows - 1:
            for block in range(exposure.shape[1]):
                total = np.float32(0)
                for column in range(EXPOSURE_BLOCK_SIZE):
                    total += sums[np.uint64(block * EXPOSURE_BLOCK_SIZE + column)]
                exposure[row // EXPOSURE_BLOCK_SIZE, block] = total / EXPOSURE_BLOCK_SIZE**2
            sums[:] = 0
    return is_responsive, is_flagged, exposure
