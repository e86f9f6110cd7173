"""Detector readout: converts expected photons to stored pixel values, with detector faults."""

import numpy as np
from scipy import ndimage

from hitfinder.learn.simulate.charge import bloom_charge, share_charge
from hitfinder.learn.simulate.defects import draw_defect
from hitfinder.learn.simulate.draw import draw_log_uniform, draw_poisson
from hitfinder.learn.simulate.experiment import Experiment
from hitfinder.learn.simulate.geometry import SimulatedGeometry

__all__ = ["Readout"]

_CLUSTER_OFFSETS = np.array([(0, 1), (1, 0), (1, 1), (0, 2)])  # (ss, fs) from the first pixel


class Readout:
    """The detector of `experiment`. Its pixel response and bad pixels are drawn from `rng`."""

    def __init__(
        self, experiment: Experiment, geometry: SimulatedGeometry, rng: np.random.Generator
    ) -> None:
        self.detector, self.artefacts, self.geometry = (
            experiment.detector,
            experiment.artefacts,
            geometry,
        )
        detector, size = self.detector, geometry.is_sensor.size
        self.dtype = np.dtype(detector.dtype)
        self.flag_value = {"f": np.nan, "i": -1}.get(self.dtype.kind) or np.iinfo(self.dtype).max
        self.gap_pixels = np.flatnonzero(~geometry.is_sensor)
        self.response = geometry.transmission.copy()
        if detector.flat_field:
            self.response *= 1 + detector.flat_field * rng.standard_normal(
                geometry.shape, np.float32
            )
        if detector.chip:
            area = rng.uniform(1.2, 2.5) if rng.random() < 0.5 else rng.uniform(0.8, 1.25)
            for module in self._list_modules(self.response):
                for edge in (detector.chip - 1, detector.chip):
                    module[edge :: detector.chip] *= area
                    module[:, edge :: detector.chip] *= area
        if detector.edge_gain != 1:
            for module in self._list_modules(self.response):
                for edges in (module, module.T):
                    edges[: detector.edge_width] *= detector.edge_gain
                    edges[-detector.edge_width :] *= detector.edge_gain
        self.dead_pixels = rng.integers(size, size=self.artefacts.dead_pixels)
        self.dead_value = self.flag_value if rng.random() < 0.6 else 0

        # A hot pixel is steady, flickers, or is merely noisy; a few come in clusters.
        cluster_starts = rng.integers(
            size - 2 * geometry.shape[1] - 3, size=self.artefacts.hot_pixels
        )
        cluster_sizes = np.where(
            rng.random(len(cluster_starts)) < 0.08, rng.integers(2, 6, len(cluster_starts)), 1
        )
        self.hot_group = np.repeat(np.arange(len(cluster_starts)), cluster_sizes)
        offsets = np.array([0, *(_CLUSTER_OFFSETS @ (geometry.shape[1], 1))])
        self.hot_pixels = cluster_starts[self.hot_group] + np.concatenate(
            [offsets[:n] for n in [0, *cluster_sizes]]
        )
        min_level = draw_log_uniform(rng, 3, 100)
        self.hot_level = (min_level * 10 ** rng.exponential(0.6, len(cluster_starts)))[
            self.hot_group
        ]
        self.hot_level *= rng.uniform(0.5, 1, len(self.hot_pixels))
        self.hot_duty = np.where(
            rng.random(len(cluster_starts)) < 0.5, 1, rng.uniform(0.05, 0.7, len(cluster_starts))
        )
        self.is_noisy = rng.random(len(self.hot_pixels)) < 0.2
        self.defects = [
            draw_defect(rng, geometry.panels, geometry.shape[1], detector.read_noise)
            for _ in range(self.artefacts.defects)
        ]
        self.module_noise = detector.read_noise * rng.lognormal(
            0, detector.module_scatter, len(geometry.panels)
        )

    def _list_modules(self, image: np.ndarray) -> list[np.ndarray]:
        """Return a view of `image` for each module."""
        return [image[slice(*panel.rows), slice(*panel.columns)] for panel in self.geometry.panels]

    def read_frame(
        self, rng: np.random.Generator, expected_photons: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return a noisy frame for the `expected_photons` of each pixel, and its faulty pixels.

        The second result holds the flat indices of the active hot pixels, defects and zingers.
        """
        detector = self.detector
        photons = draw_poisson(rng, np.clip(expected_photons * self.response, 0, 1e9))
        if detector.charge_cloud:
            photons = share_charge(rng, photons, detector.charge_cloud)
        flat = photons.reshape(-1)
        zinger_pixels = [
            self._add_zinger(rng, photons) for _ in range(rng.poisson(self.artefacts.zingers))
        ]
        if detector.point_spread:
            ndimage.gaussian_filter(photons, detector.point_spread, output=photons, radius=2)
        if detector.blooming:
            bloom_charge(photons, detector.saturation, detector.blooming == "round")
        is_active = (rng.random(len(self.hot_duty)) < self.hot_duty)[self.hot_group]
        fluctuation = np.where(
            self.is_noisy, rng.normal(0, 0.5, len(is_active)), rng.uniform(0.7, 1.3, len(is_active))
        )
        excess = (self.hot_level * fluctuation)[is_active]
        flat[self.hot_pixels[is_active]] += excess if detector.read_noise else np.rint(abs(excess))
        if detector.read_noise:
            self._add_electronic_noise(rng, photons)
        for defect in self.defects:
            values = defect.draw_values(rng, flat[defect.pixels])
            flat[defect.pixels] = values if detector.read_noise else np.rint(np.maximum(values, 0))
        if detector.threshold is not None:
            photons[photons < detector.threshold] = 0
        return self._digitize_frame(photons), np.concatenate(
            [self.hot_pixels[is_active], *zinger_pixels, *(d.pixels for d in self.defects)]
        )

    def _add_zinger(self, rng: np.random.Generator, photons: np.ndarray) -> np.ndarray:
        """Add a cosmic ray or a decay to `photons`, and return the flat indices of its pixels.

        It is either a small cluster or a straight track.
        """
        start = rng.uniform(0, photons.shape)
        if rng.random() < 0.2:
            angle = rng.uniform(0, 2 * np.pi)
            path = np.arange(draw_log_uniform(rng, 3, 60))[:, None] * (np.sin(angle), np.cos(angle))
        else:
            path = np.argwhere(rng.random(rng.choice([1, 1, 2, 2, 2, 3], 2)) < 0.9)
        ss, fs = np.clip(start + path, 0, np.array(photons.shape) - 1).astype(int).T
        scatter = rng.lognormal(0, rng.choice([0.02, 0.2, 0.5]), len(ss))
        photons[ss, fs] += np.rint(draw_log_uniform(rng, 8, 3000) * scatter)
        return ss * photons.shape[1] + fs

    def _add_electronic_noise(self, rng: np.random.Generator, photons: np.ndarray) -> None:
        """Add gain-switching errors, read noise, panel offsets and common mode to `photons`."""
        artefacts = self.artefacts
        if artefacts.gain_switch:
            switched = photons > artefacts.gain_switch
            step = np.sqrt(artefacts.gain_switch)
            photons[switched] += step * rng.normal(rng.normal(0, 0.7), 0.5, switched.sum())
        noise = self._list_modules(rng.standard_normal(photons.shape, np.float32))
        for module, unit_noise, sigma in zip(
            self._list_modules(photons), noise, self.module_noise, strict=True
        ):
            module += np.float32(sigma) * unit_noise
            rows, columns = module.shape
            if artefacts.panel_offsets or artefacts.common_mode:
                shift = rng.normal(0, artefacts.panel_offsets)
                module += rng.normal(shift, artefacts.common_mode, (rows, 1)).astype(np.float32)
            if artefacts.column_noise:
                module += rng.normal(0, artefacts.column_noise, (1, columns)).astype(np.float32)

    def _digitize_frame(self, photons: np.ndarray) -> np.ndarray:
        """Return `photons` in the detector's units and dtype, with flags. Overwrites `photons`."""
        detector = self.detector
        overloaded = np.flatnonzero(photons > detector.saturation)
        if detector.overload == "wrap":
            photons.reshape(-1)[overloaded] %= detector.saturation
        values = np.minimum(photons, detector.saturation, out=photons)
        values *= detector.gain
        values += detector.pedestal
        if self.dtype.kind != "f":
            limits = np.iinfo(self.dtype)
            np.clip(np.rint(values, out=values), limits.min, min(limits.max - 2, 2e9), out=values)
        frame = values.astype(self.dtype)
        flat = frame.reshape(-1)
        is_counter = self.dtype.kind == "u" and not detector.read_noise
        if detector.overload == "flag" or (detector.overload is None and is_counter):
            flat[overloaded] = self.flag_value
        elif detector.overload == "zero":
            flat[overloaded] = 0
        flat[self.dead_pixels] = self.dead_value
        flat[self.gap_pixels] = (
            self.flag_value if detector.gap_value is None else detector.gap_value
        )
        return frame
