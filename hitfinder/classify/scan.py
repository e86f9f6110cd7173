"""The model-free stages of classification: from encoded frames to candidate spots."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from hitfinder.classify.guard.features import Regions
from hitfinder.classify.guard.seeds import select_seeds
from hitfinder.classify.order_statistics import sort_indices
from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.selfcal import moments
from hitfinder.classify.selfcal.response import fit_response
from hitfinder.detector.context import NoiseModel
from hitfinder.detector.setup import Setup
from hitfinder.frame import Image
from hitfinder.jit import jit_inline, jit_kernel

__all__ = [
    "Backend",
    "NoiseEstimate",
    "Scan",
    "estimate_noise",
    "merge_maxima",
    "scan_images",
    "scan_loaded_frames",
]

_NARROW_MERGE_PX, _BROAD_MERGE_PX = 2.9, 6.0  # nearer maxima belong to one spot


class Backend(Protocol):
    """The pixel stages on one device.

    It holds the frames of one `load_frames` until the next, and each result has one row per frame.
    `scales` has a (LOW, HIGH, GAIN, OFFSET, READ_VARIANCE) row per frame.
    """

    max_batch_size: int  # the maximum number of frames in one `load_frames`

    def get_batch_size(self, layout: TileLayout) -> int:
        """Return how many frames of `layout` fit in one `load_frames`."""

    def load_frames(self, images: Sequence[Image], layout: TileLayout) -> None:
        """Decode `images`, which match `layout`, or queue their decoding."""

    def collect_decode_errors(self) -> list[str]:
        """Return each frame's decode error, or "", and zero the pixels of corrupt frames."""

    def read_windows(self, tile_indices: np.ndarray) -> np.ndarray:
        """Return the flat windows of the tiles `tile_indices`, with NaN where masked."""

    def gather_pixels(self, indices: np.ndarray) -> np.ndarray:
        """Return the pixels at the flat `indices`, masked or not, in the native type."""

    def compute_contrast(self, scales: np.ndarray) -> np.ndarray:
        """Return the tiles' contrast as [frame, MEAN | NARROW | BROAD, tile]."""

    def find_maxima(self, scales: np.ndarray) -> list[np.ndarray]:
        """Return each frame's local maxima as (row, column, panel, sigmas), in any order."""

    def describe_candidates(
        self, candidates: Sequence[np.ndarray], scales: np.ndarray, beams: np.ndarray
    ) -> tuple[Any, np.ndarray]:
        """Return the patches, on the device, and measurements of each frame's `candidates`.

        Both are concatenated over the frames. `beams` holds the beam's (ss, fs) for each panel.
        """

    def read_tile_means(self) -> np.ndarray:
        """Return the tiles' means as [frame, tile], as of the last search for maxima."""

    def measure_regions(self, seeds: Sequence[np.ndarray], scales: np.ndarray) -> list[np.ndarray]:
        """Return the table of regions that grow from each frame's `seeds`."""


@dataclass(frozen=True, slots=True, eq=False)
class NoiseEstimate:
    """A frame's valid range and noise model, and the sampled windows that they were fitted to."""

    scale: tuple[float, float, float, float]  # LOW, HIGH, GAIN, OFFSET
    statistics: np.ndarray
    windows: np.ndarray
    read_variance: float  # in photons squared


@dataclass(frozen=True, slots=True, eq=False)
class Scan:
    """The result of the pixel stages for one frame."""

    noise: NoiseEstimate
    candidates: np.ndarray  # ROW, COLUMN, PANEL; strongest first
    measures: np.ndarray
    regions: Regions
    is_truncated: bool  # the candidates were truncated to MAX_CANDIDATES
    decode_error: str = ""  # the decode error, if the frame is corrupt
    has_recovered_pixels: bool = False  # pixels that were masked for being flagged hold data


def estimate_noise(windows: np.ndarray, setup: Setup, prior: NoiseModel) -> NoiseEstimate:
    """Return the valid range and noise model fitted to a frame's sampled `windows`.

    `setup` gives the dtype and the declared range, and `prior` is the expected noise model.
    """
    low, high = setup.valid_range
    if setup.dtype.kind in "iu":
        limits = np.iinfo(setup.dtype)
        # The margin keeps the flags of wide types apart from data once both are float32.
        high = min(high, limits.max - 2, limits.max * (1 - 1e-6))
        low = max(low, limits.min and limits.min * (1 - 1e-6))
    low, high = moments.estimate_valid_range(
        windows, float(max(low, -1e30)), float(min(high, 1e30))
    )
    statistics = moments.compute_window_statistics(windows, low, high)
    gain, offset, read_noise = fit_response(statistics, prior.gain, prior.offset)
    read_variance = max((read_noise / gain) ** 2, p.MIN_VARIANCE)
    return NoiseEstimate((low, high, gain, offset), statistics, windows, read_variance)


def scan_images(
    backend: Backend,
    images: Sequence[Image],
    layout: TileLayout,
    prior: NoiseModel,
    beams: np.ndarray,
) -> tuple[list[Scan], Any]:
    """Load `images`, which must fit in `backend` together, and return `scan_loaded_frames`."""
    backend.load_frames(images, layout)
    return scan_loaded_frames(backend, layout, prior, beams)


def scan_loaded_frames(
    backend: Backend, layout: TileLayout, prior: NoiseModel, beams: np.ndarray
) -> tuple[list[Scan], Any]:
    """Return the scan of each frame loaded in `backend`, and their concatenated patches.

    `prior` is the expected noise model, and `beams` holds the beam's (ss, fs) for each panel.
    """
    # In this order, a GPU that is shared between workers runs both in one time slice.
    windows, errors = (
        backend.read_windows(layout.sample_tiles(p.NOISE_WINDOW_COUNT)),
        backend.collect_decode_errors(),
    )
    windows[np.flatnonzero(list(map(bool, errors)))] = 0
    noise_estimates = [
        estimate_noise(frame_windows, layout.setup, prior) for frame_windows in windows
    ]
    scales = np.array(
        [(*estimate.scale, estimate.read_variance) for estimate in noise_estimates], np.float32
    )
    all_candidates = [
        merge_maxima(maxima[:0] if error else maxima)
        for maxima, error in zip(backend.find_maxima(scales), errors, strict=True)
    ]
    strongest = [candidates[: p.MAX_CANDIDATES] for candidates in all_candidates]
    patches, measures = backend.describe_candidates(strongest, scales, beams)
    ends = list(accumulate(map(len, strongest)))
    frame_measures = [measures[start:end] for start, end in pairwise([0, *ends])]
    regions = _grow_regions(backend, layout, strongest, frame_measures, scales)
    is_truncated = [len(candidates) > p.MAX_CANDIDATES for candidates in all_candidates]
    parts = noise_estimates, strongest, frame_measures, regions, is_truncated, errors
    return [Scan(*fields) for fields in zip(*parts, strict=True)], patches


def _grow_regions(
    backend: Backend,
    layout: TileLayout,
    candidates: Sequence[np.ndarray],
    measures: Sequence[np.ndarray],
    scales: np.ndarray,
) -> list[Regions]:
    """Return the regions of each frame in `backend`, from its `candidates` and `measures`."""
    frames = zip(candidates, measures, backend.read_tile_means(), scales, strict=True)
    selections = [select_seeds(*frame, layout.grid) for frame in frames]
    tables = backend.measure_regions([seeds for seeds, _ in selections], scales)
    return [
        Regions(seeds, table, candidate_indices)
        for (seeds, candidate_indices), table in zip(selections, tables, strict=True)
    ]


@jit_kernel
def merge_maxima(maxima: np.ndarray) -> np.ndarray:
    """Return `maxima` merged to one (row, column, panel) per spot, strongest first.

    The result does not depend on the order of `maxima`.
    """
    count = len(maxima)  # loops throughout, since array expressions take seconds to compile
    keys, order, ranking = np.empty(count), np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(count):
        keys[i] = float(maxima[i, p.ROW]) * 2**27 + maxima[i, p.COLUMN]
        order[i] = ranking[i] = i
    sort_indices(order, keys)
    for i in range(count):
        keys[i] = -abs(maxima[order[i], 3])
    _suppress_neighbours(maxima, order, keys)
    candidates, kept_count = np.empty((count, 3), np.int32), 0
    sort_indices(ranking, keys)
    for ranked_index in ranking:
        for k in range(3):
            candidates[kept_count, k] = maxima[order[ranked_index], k]
        kept_count += keys[ranked_index] < np.inf
    return candidates[:kept_count]


@jit_inline
def _suppress_neighbours(maxima: np.ndarray, order: np.ndarray, keys: np.ndarray) -> None:
    """Set `keys` to infinity for each of `maxima` that has a better maximum nearby.

    `order` sorts `maxima` by position, and `keys` is in that order.
    """
    for i in range(len(order)):
        current = maxima[order[i]]
        for j in range(i + 1, len(order)):
            other = maxima[order[j]]
            dy, dx = other[p.ROW] - current[p.ROW], other[p.COLUMN] - current[p.COLUMN]
            if dy > _BROAD_MERGE_PX:
                break
            if abs(dx) <= _BROAD_MERGE_PX and current[p.PANEL] == other[p.PANEL]:
                # A narrow maximum marks the centre better than a broad one on the spot's flank.
                is_narrow = current[3] > 0
                current_wins = (
                    abs(current[3]) >= abs(other[3]) if is_narrow == (other[3] > 0) else is_narrow
                )
                merge_distance = _NARROW_MERGE_PX if is_narrow and other[3] > 0 else _BROAD_MERGE_PX
                if dy * dy + dx * dx <= merge_distance * merge_distance:
                    keys[j if current_wins else i] = np.inf
