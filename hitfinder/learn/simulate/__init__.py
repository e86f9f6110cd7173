"""A physical simulator of serial crystallography, with ground truth."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from hitfinder.detector.setup import Metadata
from hitfinder.learn.simulate.experiment import Artefacts, Beam, Detector, Experiment, Sample
from hitfinder.learn.simulate.scenarios import build_standard_experiment, draw_random_experiment
from hitfinder.learn.simulate.simulator import Shot, Simulator, compute_visibility, get_true_verdict

__all__ = [
    "Artefacts",
    "Beam",
    "Detector",
    "Experiment",
    "Sample",
    "Shot",
    "Simulator",
    "build_metadata",
    "build_standard_experiment",
    "compute_visibility",
    "draw_random_experiment",
    "get_true_verdict",
    "simulate_demo_run",
]


def build_metadata(simulator: Simulator) -> Metadata:
    """Return the metadata that the detector of `simulator` would send.

    Valid only for a detector whose modules are not stacked.
    """
    setup = simulator.get_setup()
    x, y = setup.panels[0].corner
    return Metadata(
        detector="simulated",
        gain=setup.gain,
        saturation=setup.saturation,
        beam_px=(-x, -y),
        pixel_m=setup.pixel_m,
        distance_m=setup.distance_m,
        wavelength_a=setup.wavelength_a,
    )


def simulate_demo_run(seed: int = 0) -> tuple[Metadata, Iterator[np.ndarray]]:
    """Return the metadata and an endless iterator of frames for the demo, determined by `seed`.

    The frames have one megapixel, and show a jet experiment with ice, streaks and hot pixels.
    """
    simulator = Simulator(build_standard_experiment(dirty=True), seed)
    return build_metadata(simulator), (simulator.simulate_shot(n).pixels for n in count())
