"""Simulating shots with their ground truth."""

from dataclasses import dataclass, field

import numpy as np

from hitfinder.detector.setup import Setup
from hitfinder.frame import Verdict
from hitfinder.learn.simulate.crystal import draw_reflections
from hitfinder.learn.simulate.draw import BLOB, add_blobs, draw_log_uniform, measure_blobs
from hitfinder.learn.simulate.experiment import Experiment
from hitfinder.learn.simulate.geometry import SimulatedGeometry
from hitfinder.learn.simulate.readout import Readout
from hitfinder.learn.simulate.scatter import BackgroundGenerator
from hitfinder.learn.simulate.spot_shapes import compute_long_sigmas, draw_satellites, sweep_spots

__all__ = ["HIT_SPOTS", "SPOT", "Shot", "Simulator", "compute_visibility", "get_true_verdict"]

VISIBLE_SIGMA, VISIBLE_PHOTONS = 5.0, 8.0
HIT_SPOTS, MAYBE_SPOTS = 10, 4
_MIN_VISIBILITY = 0.03  # fainter spots have a negligible effect and are not drawn
_MAX_SPOTS = 4000
_ABRUPT_BOOST = 40  # as bright as ice, so that brightness does not tell the two apart

# `photons` and `snr` are expected values over the pixels under the spot; `sigma` is its long axis.
SPOT = np.dtype([(name, "f4") for name in ("ss", "fs", "photons", "snr", "sigma")])


def compute_visibility(photons: np.ndarray, snr: np.ndarray) -> np.ndarray:
    """Return the lesser of `photons` and `snr`, each divided by its visibility threshold.

    A spot is visible if the result is at least 1.
    """
    return np.minimum(snr / VISIBLE_SIGMA, photons / VISIBLE_PHOTONS)


def get_true_verdict(visible_count: int) -> Verdict:
    """Return the correct verdict for a frame with `visible_count` visible spots."""
    if visible_count >= HIT_SPOTS:
        return Verdict.HIT
    return Verdict.MAYBE if visible_count >= MAYBE_SPOTS else Verdict.MISS


@dataclass(frozen=True, slots=True, eq=False)
class Shot:
    """A simulated frame with its ground truth."""

    pixels: np.ndarray
    lattice_count: int
    spots: np.ndarray  # SPOT: the sample's reflections
    stray_spots: np.ndarray  # SPOT: lone reflections of something else
    grains: np.ndarray  # BLOB: those of ice, salt and powder rings
    fault_pixels: np.ndarray  # flat indices of hot pixels, defects and zingers
    artefacts: tuple[str, ...]
    # BLOB: the shapes of `spots` and then of `stray_spots`, where known
    spot_shapes: np.ndarray = field(default_factory=lambda: np.empty(0, BLOB))

    @property
    def visible_count(self) -> int:
        """The number of the sample's spots that are visible."""
        return int((compute_visibility(self.spots["photons"], self.spots["snr"]) >= 1).sum())


class Simulator:
    """Simulates shots. Each depends only on `experiment`, `seed` and the shot's index."""

    def __init__(self, experiment: Experiment, seed: int = 0) -> None:
        self.experiment, self.seed = experiment, seed
        rng = np.random.default_rng([seed, 0])
        self.geometry = SimulatedGeometry(experiment, rng)
        self.background_generator = BackgroundGenerator(experiment, self.geometry, rng)
        self.readout = Readout(experiment, self.geometry, rng)

    def get_setup(self) -> Setup:
        """Return the `Setup` that a complete and exact geometry file would give."""
        detector, beam = self.experiment.detector, self.experiment.beam
        return Setup(
            self.geometry.shape,
            self.readout.dtype,
            self.geometry.panels,
            beam_known=True,
            gain=detector.gain,
            saturation=detector.saturation * detector.gain + detector.pedestal,
            pixel_m=detector.pixel_m,
            distance_m=beam.distance_px * detector.pixel_m,
            wavelength_a=beam.wavelength_a,
        )

    def simulate_shot(self, index: int) -> Shot:
        """Return the shot numbered `index`, with its ground truth."""
        rng = np.random.default_rng([self.seed, 1, index])
        sample, artefacts = self.experiment.sample, self.experiment.artefacts
        spots = strays = np.empty(0, SPOT)
        defects = ("defects",) if artefacts.defects else ()
        if rng.random() < artefacts.beam_off:
            pixels, faults = self.readout.read_frame(rng, np.zeros(self.geometry.shape, np.float32))
            return Shot(pixels, 0, spots, strays, np.empty(0, BLOB), faults, ("beam-off", *defects))
        flux_variance = self.experiment.beam.flux_scatter**2 + 1e-9
        background = self.background_generator.draw_background(
            rng, rng.gamma(1 / flux_variance, flux_variance)
        )
        expected_photons, lattice_count = background.photons, 0
        add_blobs(expected_photons, background.grains, 0.0)
        shapes = [np.empty(0, BLOB)]

        def add_spots(blobs: np.ndarray, visible_count: float, boost: float) -> np.ndarray:
            records, drawn = self._add_spots(rng, blobs, expected_photons, visible_count, boost)
            shapes.append(drawn)
            return records

        if rng.random() < sample.crystal_share:
            lattice_count = min(int(rng.geometric(1 - sample.second_lattice)), 4)
            blobs = np.concatenate([self.draw_lattice_spots(rng) for _ in range(lattice_count)])
            visible_count, boost = (
                draw_log_uniform(rng, *sample.spots),
                draw_log_uniform(rng, *sample.boost),
            )
            if sample.abrupt and rng.random() < sample.abrupt:
                blobs = blobs[np.argsort(-blobs["photons"])[: int(min(visible_count, 100) + 3)]]
                blobs["photons"] **= rng.random()
                visible_count, boost = len(blobs), draw_log_uniform(rng, 1, _ABRUPT_BOOST)
            spots = add_spots(blobs, visible_count, boost)
        if rng.random() < artefacts.stray_spots:
            blobs = rng.permutation(self.draw_lattice_spots(rng))[: rng.choice([1, 1, 1, 2, 2, 3])]
            blobs["photons"] = rng.lognormal(0, 0.7, len(blobs))
            strays = add_spots(blobs, 1, draw_log_uniform(rng, 1, 20))
        if artefacts.powder and (count := rng.poisson(artefacts.impurity * len(background.grains))):
            blobs = rng.permutation(self.draw_lattice_spots(rng))[: 2 * count]
            blobs["photons"] = rng.lognormal(0, 1, len(blobs))
            strays = np.concatenate([strays, add_spots(blobs, count, 1)])
        pixels, faults = self.readout.read_frame(rng, expected_photons)
        truth = lattice_count, spots, strays, background.grains, faults, background.kinds + defects
        return Shot(pixels, *truth, np.concatenate(shapes))

    def draw_lattice_spots(self, rng: np.random.Generator) -> np.ndarray:
        """Return the spots of one randomly oriented crystal, as BLOBs of relative intensity."""
        sample, beam = self.experiment.sample, self.experiment.beam
        x, y, intensity = draw_reflections(rng, sample, beam, float(self.geometry.q[-1])).T
        x, y = x * beam.distance_px, y * beam.distance_px
        sigma = sample.spot_sigma * rng.lognormal(0, 0.12)
        smear = np.minimum(np.hypot(x, y) * min(beam.bandwidth, sample.mosaicity * 3), 2.2)
        x, y = x + rng.normal(0, beam.jitter), y + rng.normal(0, beam.jitter)
        size = rng.lognormal(0, 0.5)
        photons = intensity**sample.contrast * size
        blobs = self.geometry.project_blobs(x, y, photons, np.hypot(sigma, smear), sigma)
        if sample.stretch > 1:
            blobs["along"], blobs["angle"] = sigma * sample.stretch, rng.uniform(0, np.pi)
        if sample.streak_length or sample.arc_length:
            sweep_spots(rng, blobs, sample, min(self.geometry.radii[-1] / 2**0.5, beam.distance_px))
        return blobs

    def _add_spots(
        self,
        rng: np.random.Generator,
        blobs: np.ndarray,
        expected_photons: np.ndarray,
        visible_count: float,
        boost: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add `blobs` and their twins and fringes to the image `expected_photons`, in place.

        They are scaled so that `visible_count` are visible, and then multiplied by `boost`. Return
        the blobs that were drawn, without twins and fringes, as SPOT and as BLOB.
        """
        detector, tails = self.experiment.detector, float(self.experiment.sample.spot_tails)
        brightest = np.argsort(-blobs["photons"])[
            : min(int(150 + 12 * visible_count * boost), _MAX_SPOTS)
        ]
        blobs = blobs[brightest]
        blurred = blobs.copy()
        blur = np.hypot(detector.point_spread, detector.charge_cloud)
        for axis in ("along", "across"):
            blurred[axis] = np.hypot(blobs[axis], blur)
        noise = np.array([detector.read_noise, detector.flat_field], float)
        photons, snr = measure_blobs(
            blurred, tails, expected_photons, self.geometry.transmission, noise
        ).T
        visibilities = compute_visibility(photons, snr)
        ranked = np.sort(visibilities[visibilities > 1e-4 * visibilities.max(initial=0)])[::-1]
        if not len(ranked):
            return np.empty(0, SPOT), blobs[:0]
        scale = (
            boost
            * min(visible_count, 1)
            / np.interp(visible_count - 0.5, np.arange(len(ranked)), ranked)
        )
        is_drawn = visibilities * scale > _MIN_VISIBILITY
        blobs["photons"] *= scale
        add_blobs(expected_photons, blobs[is_drawn], tails)
        satellites = draw_satellites(rng, blobs[is_drawn], self.experiment.sample)
        add_blobs(expected_photons, satellites, tails)
        sigmas = compute_long_sigmas(blurred)
        columns = blobs["ss"], blobs["fs"], photons * scale, snr * scale, sigmas
        return np.asarray(np.rec.fromarrays(columns, dtype=SPOT))[is_drawn], blurred[is_drawn]
