"""Background scattering: solvent, air, the jet, ice, salt and powders."""

from dataclasses import dataclass

import numpy as np

from hitfinder.config.model import ICE_RINGS_A
from hitfinder.learn.simulate.draw import add_streak, draw_log_uniform
from hitfinder.learn.simulate.experiment import Experiment
from hitfinder.learn.simulate.geometry import SimulatedGeometry

__all__ = ["Background", "BackgroundGenerator"]


@dataclass(frozen=True, slots=True)
class Background:
    """The background scattering of one shot."""

    photons: np.ndarray  # expected, before shadows; without the grains
    grains: np.ndarray  # BLOB: the spots of ice, salt, powder and speckles
    kinds: tuple[str, ...]  # the names of the artefacts that it contains


class BackgroundGenerator:
    """Draws a background for each shot of `experiment`, from radial profiles fixed by `rng`."""

    def __init__(
        self, experiment: Experiment, geometry: SimulatedGeometry, rng: np.random.Generator
    ) -> None:
        self.sample, self.artefacts, self.geometry = (
            experiment.sample,
            experiment.artefacts,
            geometry,
        )
        q = geometry.q
        peak, width = rng.choice([0.31, 0.31, 0.22]), rng.uniform(0.03, 0.06)  # water, or grease
        self.water = 0.2 * np.exp(-((q / 0.5) ** 2)) + 0.8 * _evaluate_gaussian(q, peak, width)
        self.water += 0.4 * _evaluate_gaussian(q, 0.45, 0.08)
        self.air = 0.1 + 0.9 / (1 + (q / rng.uniform(0.08, 0.3)) ** 2)
        beamstop_distance = np.maximum(geometry.radii - geometry.beam.beamstop, 0)
        self.air += self.artefacts.halo * np.exp(-beamstop_distance / draw_log_uniform(rng, 2, 40))
        self.obliquity = np.cos(np.arctan(geometry.radii / geometry.beam.distance_px)) ** 3
        self.salt_q = _compute_fcc_rings(rng.uniform(4, 12))
        self.powder_q = _compute_fcc_rings(draw_log_uniform(rng, 1.7, 8) / q[-1] * 1.5)
        speckle_count = self.artefacts.speckles
        radii = (geometry.beam.beamstop + 3) * rng.uniform(0.9, 2.2, speckle_count)
        positions = radii * np.exp(2j * np.pi * rng.random(speckle_count))
        sigmas = rng.uniform(0.5, 2.5, speckle_count)
        self.speckles = geometry.project_blobs(
            positions.real, positions.imag, rng.lognormal(4, 1, speckle_count), sigmas, 0.8
        )
        self.sharp_rings = self._draw_sharp_rings(rng) if self.artefacts.sharp_rings else 0.0

    def draw_background(self, rng: np.random.Generator, flux: float) -> Background:
        """Return the background of one shot, whose intensity is `flux` times the mean."""
        artefacts, geometry = self.artefacts, self.geometry
        profile = (
            self.sample.water * rng.lognormal(0, 0.4) * self.water + self.sample.air * self.air
        )
        profile *= flux * self.obliquity
        # Artefacts scale with the noise, so that they are comparable to weak spots.
        noise = float(np.sqrt(np.median(profile) + 0.3))
        profile += flux * noise * self.sharp_rings
        kinds, grains = [], [self.speckles.copy()]
        grains[0]["photons"] *= flux * noise
        rings = {
            "ice": (artefacts.ice, 1 / np.array(ICE_RINGS_A)),
            "salt": (artefacts.salt, self.salt_q),
            "powder": (bool(artefacts.powder), self.powder_q),
        }
        for kind, (probability, q) in rings.items():
            if rng.random() < probability:
                kinds.append(kind)
                grains.append(self._add_rings(rng, q, profile, noise, kind == "powder"))
        if rng.random() < artefacts.small_angle:
            kinds.append("small-angle")
            profile += self._draw_small_angle_profile(rng, noise)
        photons = profile.astype(np.float32)[geometry.profile_index]
        if rng.random() < artefacts.jet:
            kinds.append("jet")
            for _ in range(1 + (rng.random() < 0.15)):
                add_streak(
                    photons, geometry.x, geometry.y, self._draw_streak_parameters(rng, noise)
                )
        return Background(photons, np.concatenate(grains), tuple(kinds))

    def _add_rings(
        self,
        rng: np.random.Generator,
        q: np.ndarray,
        profile: np.ndarray,
        noise: float,
        is_powder: bool,
    ) -> np.ndarray:
        """Add the smooth part of rings at `q` to the radial `profile`, and return their grains.

        Intensities scale with `noise`. With `is_powder`, all rings appear and are stronger.
        """
        geometry = self.geometry
        radii = np.interp(q[q < geometry.q[-1]], geometry.q, geometry.radii)
        if not is_powder:
            radii = radii[: rng.integers(3, 11)]
        width = draw_log_uniform(rng, 0.7, 3)
        brightness = noise * draw_log_uniform(rng, 3, 3000 if is_powder else 300)
        smooth_level = brightness * (
            draw_log_uniform(rng, 0.01, 1) if is_powder else draw_log_uniform(rng, 0.0005, 0.1)
        )
        grains_per_ring = (
            draw_log_uniform(rng, 20, 600) if is_powder else draw_log_uniform(rng, 1, 60)
        )
        if self.artefacts.powder == "smooth" if is_powder else rng.random() < 0.15:
            grains_per_ring = 0
        weights = rng.lognormal(0, 0.6, len(radii))
        for radius, weight in zip(radii, weights, strict=True):
            profile += smooth_level * weight * _evaluate_gaussian(geometry.radii, radius, width)
        ring = np.repeat(
            np.arange(len(radii)), rng.poisson(grains_per_ring * rng.gamma(3, 1 / 3, len(radii)))
        )
        ring = rng.permutation(ring)[:6000]
        radius = rng.normal(radii[ring], width * rng.uniform(0.2, 0.7))
        angle = rng.uniform(0, 2 * np.pi, len(ring))
        photons = (
            brightness * weights[ring] * rng.exponential(size=len(ring)) ** rng.uniform(1, 1.6)
        )
        sigma = rng.choice([self.sample.spot_sigma, draw_log_uniform(rng, 0.4, 1.6)])
        arc = sigma * rng.choice([1, 1, rng.uniform(1, 3)])
        x, y = radius * np.cos(angle), radius * np.sin(angle)
        return geometry.project_blobs(x, y, photons * max(sigma, 1), np.full(len(ring), sigma), arc)

    def _draw_sharp_rings(self, rng: np.random.Generator) -> np.ndarray:
        """Return the radial profile of the experiment's sharp rings, in units of the noise."""
        radii, count = self.geometry.radii, self.artefacts.sharp_rings
        centres = radii[-1] * rng.uniform(0.04, rng.uniform(0.4, 1), (count, 1))
        widths = draw_log_uniform(rng, 0.5, 3) * rng.lognormal(0, 0.2, (count, 1))
        heights = draw_log_uniform(rng, 1, 200) * rng.lognormal(0, rng.uniform(0, 1), count)
        return heights @ _evaluate_gaussian(radii, centres, widths)

    def _draw_small_angle_profile(self, rng: np.random.Generator, noise: float) -> np.ndarray:
        """Return a radial profile of small-angle scattering, in proportion to `noise`."""
        radii, period = self.geometry.radii, draw_log_uniform(rng, 12, 150)
        if rng.random() < 0.5:  # a particle's fringes
            phase = np.pi * (radii + 1e-3) / period
            shape = (3 * (np.sin(phase) - phase * np.cos(phase)) / phase**3) ** 2 * 100
        else:  # the orders of a layered sample
            width = draw_log_uniform(rng, 1, 8)
            orders = sum(_evaluate_gaussian(radii, n * period, width) / n**2 for n in range(1, 12))
            shape = orders + 1 / (0.05 + (radii / period * 4) ** 3)
        return noise * draw_log_uniform(rng, 3, 1000) * shape

    def _draw_streak_parameters(self, rng: np.random.Generator, noise: float) -> np.ndarray:
        """Return random `parameters` for `add_streak`, with a peak that scales with `noise`."""
        return np.array(
            [
                rng.normal(self.artefacts.jet_angle, self.artefacts.jet_wobble),
                noise * draw_log_uniform(rng, 2, 3000),
                draw_log_uniform(rng, 0.6, 5),
                rng.choice([0, rng.uniform(0, 0.02)]),
                self.geometry.radii[-1] * draw_log_uniform(rng, 0.03, 0.35),
                draw_log_uniform(rng, 5, 60),
                rng.uniform(0, 1),
                rng.choice([1, rng.uniform(0, 1)]),
            ]
        )


def _evaluate_gaussian(
    x: np.ndarray, centre: float | np.ndarray, sigma: float | np.ndarray
) -> np.ndarray:
    return np.exp(-0.5 * np.minimum(((x - centre) / sigma) ** 2, 100))


def _compute_fcc_rings(edge_a: float) -> np.ndarray:
    """Return the reciprocal spacings, in 1/Å, of a face-centred cubic cell of edge `edge_a`."""
    squares = {h * h + k * k + n * n for h, k, n in np.ndindex(9, 9, 9) if h % 2 == k % 2 == n % 2}
    return np.sqrt(sorted(squares - {0})) / edge_a
