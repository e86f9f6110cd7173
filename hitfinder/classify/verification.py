"""Comparison of a GPU's results with the CPU's: the start-up self-test and the periodic audit."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from hitfinder.classify.engine import Engine
from hitfinder.classify.features import compute_patch_features
from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.scan import Backend, Scan, scan_images
from hitfinder.codec import encode
from hitfinder.detector.context import Context, NoiseModel
from hitfinder.detector.setup import Panel, Setup
from hitfinder.frame import Image

__all__ = ["assert_scans_match", "run_self_test"]

_SHAPE = 121, 203  # ends in a short block, and in pixels that fill no group of eight
_PANELS = (
    Panel("a", (0, 60), (0, 203), (-90.0, -70.0)),
    Panel("b", (60, 121), (0, 203), (-90.0, 9.0)),
)
_PROBABILITY_TOLERANCE = 0.03  # at the 90th percentile of the patches


def assert_scans_match(gpu_scan: Scan, cpu_scan: Scan) -> None:
    """Raise RuntimeError unless `gpu_scan` and `cpu_scan`, of the same frame, agree.

    Pixels must be identical. A few candidates may differ, because of rounding at the threshold.
    """
    if gpu_scan.decode_error != cpu_scan.decode_error:
        raise RuntimeError(
            f"the decode error is {gpu_scan.decode_error!r} on the GPU "
            f"and {cpu_scan.decode_error!r} on the CPU"
        )
    if not np.array_equal(gpu_scan.noise.windows, cpu_scan.noise.windows, equal_nan=True):
        raise RuntimeError("the decoded pixels differ from the CPU's")
    gpu_rows, cpu_rows = _match_candidates(gpu_scan, cpu_scan)
    gpu_measures, cpu_measures = gpu_scan.measures[gpu_rows], cpu_scan.measures[cpu_rows]
    is_close = np.isclose(gpu_measures, cpu_measures, rtol=0.02, atol=0.05)
    match_count = is_close[:, : p.RING_Z].all(1).sum()
    candidate_count = max(len(gpu_scan.candidates), len(cpu_scan.candidates))
    if match_count < (minimum_count := 0.8 * candidate_count - 4):
        raise RuntimeError(
            f"{match_count} of {candidate_count} candidates match the CPU's "
            f"(minimum {np.ceil(minimum_count):.0f})"
        )


def run_self_test(gpu_engine: Engine, cpu_engine: Engine) -> None:
    """Raise RuntimeError unless `gpu_engine` reproduces the scans and scores of `cpu_engine`.

    For each of four dtypes it scans a synthetic frame: compressed, corrupted and uncompressed.
    """
    for dtype in map(np.dtype, ("u1", "u2", "i4", "f4")):
        pixels, mask = _make_test_frame(dtype)
        layout = TileLayout(Context(Setup(_SHAPE, dtype, _PANELS, mask=mask)))
        compressed = encode(pixels)
        data = bytes(compressed.data)
        corrupted = replace(compressed, data=data[:16] + bytes(8) + data[24:])
        images = [compressed, corrupted, Image.from_array(pixels)]
        gpu_scans, gpu_patches = _scan_images(gpu_engine.backend, images, layout)
        for image, gpu_scan in zip(images, gpu_scans, strict=True):
            (cpu_scan,), cpu_patches = _scan_images(cpu_engine.backend, [image], layout)
            assert_scans_match(gpu_scan, cpu_scan)

        # The networks are compared on the last image.
        gpu_rows, cpu_rows = _match_candidates(gpu_scan, cpu_scan)
        if not len(gpu_rows):
            raise RuntimeError("no candidate matches the CPU's")
        gpu_patches = gpu_patches[-len(gpu_scan.candidates) :][torch.from_numpy(gpu_rows)]
        features = torch.from_numpy(compute_patch_features(cpu_scan.measures[cpu_rows]))
        actual = gpu_engine.run_patch_network(gpu_patches, features).softmax(1)
        expected = cpu_engine.run_patch_network(cpu_patches[cpu_rows], features).softmax(1)
        difference = float((actual - expected).abs().amax(1).quantile(0.9))
        if not difference < _PROBABILITY_TOLERANCE:  # NaN fails too
            raise RuntimeError(
                f"the patch network's outputs differ from the CPU's by {difference:.3f} "
                f"(maximum {_PROBABILITY_TOLERANCE})"
            )


def _scan_images(
    backend: Backend, images: Sequence[Image], layout: TileLayout
) -> tuple[list[Scan], torch.Tensor]:
    """Return the scans of `images` on `backend`, and their concatenated patches."""
    scans, patches = scan_images(
        backend, images, layout, NoiseModel(), layout.to_panel_coordinates((0.0, 0.0))
    )
    return scans, torch.as_tensor(patches)


def _match_candidates(first: Scan, second: Scan) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices, in `first` and in `second`, of the candidates that both contain."""
    first_keys, second_keys = (
        candidates[:, [p.ROW, p.COLUMN]] @ np.array([2**32, 1])
        for candidates in (first.candidates, second.candidates)
    )
    return np.intersect1d(first_keys, second_keys, return_indices=True)[1:]


def _make_test_frame(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return a frame of `dtype` with faint to bright spots and a flagged gap, and a mask for it."""
    rng = np.random.default_rng(0)
    rows, columns = np.indices(_SHAPE)
    spots = np.exp(-(((rows - 3) % 17 - 8) ** 2 + (columns % 19 - 9) ** 2) / (1 + rows / 40))
    pixels = rng.poisson(1 + rows / 50 + spots * (8 + columns * 0.7)).astype(dtype)
    pixels[:, 100:104] = np.nan if dtype.kind == "f" else np.array(-1).astype(dtype)
    return pixels, rng.random(_SHAPE) < 0.002
