"""Simulated training samples for the whole-frame networks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hitfinder.classify.pixels.cpu import CpuBackend
from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.classify.pixels.parameters import NOISE_WINDOW_COUNT
from hitfinder.classify.scan import estimate_noise
from hitfinder.classify.selfcal.gain import get_declared_response
from hitfinder.classify.whole_frame.preprocessing import DecodedFrame
from hitfinder.detector.context import Calibration, Context
from hitfinder.detector.setup import Setup
from hitfinder.frame import Image
from hitfinder.learn.classes import get_shot_label
from hitfinder.learn.simulate import Simulator, compute_visibility, draw_random_experiment

__all__ = ["TrainingSample", "simulate_experiment_samples"]

_SHOTS_PER_EXPERIMENT = 12
_MEGAPIXELS = {0.25: 0.2, 0.5: 0.2, 1: 0.5, 4: 0.09, 16: 0.01}  # size: fraction of experiments


@dataclass(frozen=True, slots=True, eq=False)
class TrainingSample:
    """One labelled frame, before a network's preprocessing."""

    decoded_frame: DecodedFrame
    label: str
    run_id: int
    spots: np.ndarray | None = None  # rows of (ss, fs) of the visible ones, where known
    is_grainy: bool = False  # it shows the spots of ice, salt or a powder


def simulate_experiment_samples(seed: int, experiment_index: int) -> Iterator[TrainingSample]:
    """Yield the frames of the random experiment that `seed` and `experiment_index` determine."""
    rng = np.random.default_rng([seed, experiment_index])
    megapixels = rng.choice(list(_MEGAPIXELS), p=list(_MEGAPIXELS.values()))
    experiment = draw_random_experiment(rng, megapixels)
    # Stronger crystals than the default model's: these networks cannot detect the weakest.
    sample = replace(experiment.sample, spots=(3, 200), crystal_share=0.55)
    artefacts = replace(experiment.artefacts, beam_off=0.05, powder="")
    experiment = replace(experiment, sample=sample, artefacts=artefacts)
    simulator = Simulator(experiment, int(rng.integers(2**62)))
    setup = simulator.get_setup()
    if rng.random() < 0.3:  # no geometry was given
        setup = Setup(setup.shape, setup.dtype)
    hot_pixels = simulator.readout.hot_pixels.astype(np.int32)
    calibration = Calibration(
        100, bad_pixels=hot_pixels[rng.random(len(hot_pixels)) < rng.choice([1, 1, 0.9, 0])]
    )
    backend, layout = CpuBackend(), TileLayout(Context(setup, calibration))
    for shot in map(simulator.simulate_shot, range(_SHOTS_PER_EXPERIMENT)):
        backend.load_frames([Image.from_array(shot.pixels)], layout)
        windows = backend.read_windows(layout.sample_tiles(NOISE_WINDOW_COUNT))[0]
        scale = estimate_noise(windows, setup, get_declared_response(setup)).scale
        spots = shot.spots[compute_visibility(shot.spots["photons"], shot.spots["snr"]) >= 1]
        positions = np.column_stack([spots["ss"], spots["fs"]])
        decoded_frame = DecodedFrame(backend.pixels, layout.valid_mask, *scale)
        yield TrainingSample(
            decoded_frame, get_shot_label(shot), experiment_index, positions, len(shot.grains) > 0
        )
