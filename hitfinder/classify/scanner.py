"""Scanning of frames under a context, with a cache of the tables that each context needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from time import perf_counter
from typing import Any

from hitfinder.classify.features import ContextFeatures
from hitfinder.classify.observe import observe_frame
from hitfinder.classify.pixels.cpu import CpuBackend
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.scan import Backend, Scan, scan_loaded_frames
from hitfinder.classify.selfcal.gain import get_declared_response
from hitfinder.classify.selfcal.learner import Observation, learn_calibration
from hitfinder.classify.selfcal.staleness import has_valid_data, select_probe_pixels
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Setup
from hitfinder.frame import Image

__all__ = ["BatchScan", "Scanner"]

_CACHED_CONTEXTS = 4  # a stream rarely interleaves more than two


@dataclass(frozen=True, slots=True, eq=False)
class BatchScan:
    """The scans of a batch of frames under one context, and the time that they took."""

    scene: ContextFeatures
    scans: list[Scan]
    patches: list[Any]  # arrays or GPU tensors; concatenated, they have a row per candidate
    decode_seconds: float
    contrast_seconds: float


class Scanner:
    """Finds candidate spots and calibration observations. It needs no model, and no torch.

    `settings` supplies the known rings. One thread uses a scanner at a time.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.cpu_backend = CpuBackend()
        self._get_layout = lru_cache(_CACHED_CONTEXTS)(lambda setup: TileLayout(Context(setup)))
        self._get_scene = lru_cache(_CACHED_CONTEXTS)(self._create_scene)
        self._get_probe_pixels = lru_cache(_CACHED_CONTEXTS)(select_probe_pixels)

    def observe_frame(self, image: Image, setup: Setup) -> Observation:
        """Return what a `Learner` of `setup` needs from `image`. Raises CorruptError."""
        return observe_frame(
            self.cpu_backend, image, self._get_layout(setup), include_pixel_status=True
        )

    def calibrate_from_frame(self, image: Image, setup: Setup) -> Context:
        """Return a context for `setup` calibrated from `image` only. Raises CorruptError."""
        observation = observe_frame(
            self.cpu_backend, image, self._get_layout(setup), include_pixel_status=False
        )
        return Context(setup, learn_calibration(setup, [observation]))

    def scan_images(
        self, images: Sequence[Image], context: Context
    ) -> tuple[ContextFeatures, list[Scan], list[Any]]:
        """Return the features of `context`, and the CPU's scan and patches of each of `images`."""
        batch = self.scan_batch(self.cpu_backend, images, context)
        return batch.scene, batch.scans, batch.patches

    def scan_batch(self, backend: Backend, images: Sequence[Image], context: Context) -> BatchScan:
        """Return the scans of `images` under `context`, in as many loads as `backend` needs."""
        scene = self._get_scene(context)
        group_size = backend.get_batch_size(scene.layout)
        learned_response = context.calibration and context.calibration.response
        response = learned_response or get_declared_response(context.setup)
        scans, patches, decode_seconds, start_time = [], [], 0.0, perf_counter()
        for start in range(0, len(images), group_size):
            load_start_time = perf_counter()
            backend.load_frames(images[start : start + group_size], scene.layout)
            decode_seconds += perf_counter() - load_start_time
            group_scans, group_patches = scan_loaded_frames(
                backend, scene.layout, response, scene.panel_beams
            )
            scans += self._mark_recovered_pixels(backend, group_scans, context)
            patches.append(group_patches)
        contrast_seconds = perf_counter() - start_time - decode_seconds
        return BatchScan(scene, scans, patches, decode_seconds, contrast_seconds)

    def _mark_recovered_pixels(
        self, backend: Backend, scans: list[Scan], context: Context
    ) -> list[Scan]:
        """Return `scans`, of the frames loaded in `backend`, with `has_recovered_pixels` set."""
        probe_pixels = self._get_probe_pixels(context.calibration)
        if not len(probe_pixels):
            return scans
        return [
            replace(scan, has_recovered_pixels=True)
            if not scan.decode_error and has_valid_data(values, *scan.noise.scale[:2])
            else scan
            for scan, values in zip(scans, backend.gather_pixels(probe_pixels), strict=True)
        ]

    def _create_scene(self, context: Context) -> ContextFeatures:
        """Return the features of `context`, reusing its setup's layout if that is unchanged."""
        calibration = context.calibration
        is_changed = calibration and (len(calibration.bad_pixels) or any(calibration.module_edges))
        layout = TileLayout(context) if is_changed else self._get_layout(context.setup)
        return ContextFeatures(context, layout, self._settings)
