"""A standard experiment, and the random experiments that the models are trained on."""

from dataclasses import replace

import numpy as np

from hitfinder.learn.simulate.draw import draw_log_uniform
from hitfinder.learn.simulate.experiment import Artefacts, Beam, Detector, Experiment, Sample

__all__ = ["DIRTY_ARTEFACTS", "build_standard_experiment", "draw_random_experiment"]

DIRTY_ARTEFACTS = Artefacts(
    beam_off=0.02,
    jet=0.3,
    ice=0.15,
    stray_spots=0.03,
    halo=5.0,
    shadows=1,
    hot_pixels=100,
    dead_pixels=100,
    zingers=2.0,
)

# The fraction of random experiments with each shape of spot
_SPOT_SHAPES = {
    "compact": 0.56,
    "stretched": 0.06,
    "streak": 0.14,
    "arc": 0.06,
    "streak and arc": 0.04,
    "broad": 0.04,
    "fringed": 0.04,
    "rows": 0.03,
    "one pixel": 0.03,
}
_SPARSE_FRACTION = 0.17  # of random experiments: single photons over read noise


def build_standard_experiment(
    megapixels: float = 1.0, dtype: str = "u2", crystal_share: float = 0.3, dirty: bool = False
) -> Experiment:
    """Return an experiment with lysozyme in a water jet, on a detector of `megapixels`.

    An integer `dtype` counts photons and a float integrates charge. `crystal_share` is the fraction
    of shots with a crystal. `dirty` adds ice, streaks, shadows, bad pixels and zingers.
    """
    side = round(1024 * megapixels**0.5)
    module_rows, module_columns = max(round(side / 512), 1), max(round(side / 1024), 1)
    detector = Detector(
        (module_rows, module_columns), (side // module_rows, side // module_columns), dtype=dtype
    )
    if np.dtype(dtype).kind == "f":
        detector = replace(detector, gain=9.5, read_noise=0.12, saturation=1e4)
    elif np.dtype(dtype).itemsize == 1:
        detector = replace(detector, saturation=253)
    return Experiment(
        detector,
        Beam(distance_px=0.7 * side, centre=(0.505, 0.47)),
        Sample(crystal_share=crystal_share),
        DIRTY_ARTEFACTS if dirty else Artefacts(),
    )


def draw_random_experiment(rng: np.random.Generator, megapixels: float) -> Experiment:
    """Return an experiment with a random detector of about `megapixels`, beam and sample."""
    side = 1024 * megapixels**0.5
    is_sparse = rng.random() < _SPARSE_FRACTION
    level_range = (
        (1e-4, 0.3) if is_sparse else ((0.1, 30), (0.1, 30), (0.001, 3000))[rng.integers(3)]
    )
    background_level = draw_log_uniform(rng, *level_range)
    detector = _draw_sensor(rng, _draw_detector(rng, side, background_level, is_sparse), side)
    wavelength = rng.uniform(0.7, 1.8)
    edge_a = max(draw_log_uniform(rng, 1.4, 4.5), 1.15 * wavelength)
    distance = side / 2 / np.tan(2 * np.arcsin(wavelength / (2 * edge_a)))
    beam = Beam(
        wavelength,
        draw_log_uniform(rng, 1e-4, 5e-3),
        float(distance),
        _to_float_pair(rng.normal(0.5, rng.choice([0.02, 0.02, 0.08, 0.25]), 2)),
        rng.uniform(0, 0.5),
        rng.uniform(0.02, 0.6),
        draw_log_uniform(rng, 0.005, 0.05) * side,
    )
    artefacts = (
        _draw_artefacts(rng, detector, background_level) if rng.random() < 0.75 else Artefacts()
    )
    sample = _draw_sample(rng, beam, background_level, edge_a)
    if artefacts.powder:
        sample = replace(sample, crystal_share=0.15, spots=(20, 500))
    experiment = Experiment(detector, beam, _draw_spot_shape(rng, sample, beam), artefacts)
    if rng.random() < 0.07:
        experiment = _draw_overloads(rng, experiment, background_level)
    if rng.random() < 0.04 and not is_sparse:
        experiment = _bin_pixels(experiment, int(rng.choice([2, 2, 3, 4])))
    return experiment


def _draw_spot_shape(rng: np.random.Generator, sample: Sample, beam: Beam) -> Sample:
    """Return `sample` with one of _SPOT_SHAPES, and in some cases with split spots too."""
    shape = rng.choice(list(_SPOT_SHAPES), p=list(_SPOT_SHAPES.values()))
    if rng.random() < (0.1 if shape == "compact" else 0.2):
        sample = replace(sample, split=rng.uniform(1.5, 9))
    if shape == "compact":
        return sample
    # An extended spot must be well above the visibility limit for any of its pixels to stand out.
    sample = replace(sample, boost=(1, max(sample.boost[1], rng.choice([2, 10]))))
    match shape:
        case "stretched":
            return replace(sample, stretch=min(rng.uniform(1.5, 5), 4 / sample.spot_sigma))
        case "streak":
            return replace(sample, streak_length=draw_log_uniform(rng, 5, 50))
        case "arc":
            return replace(sample, arc_length=draw_log_uniform(rng, 5, 50))
        case "streak and arc":
            streak_length, arc_length = (draw_log_uniform(rng, 3, 30) for _ in range(2))
            sample = replace(sample, spot_sigma=max(sample.spot_sigma, 0.8), spots=(2, 60))
            return replace(sample, streak_length=streak_length, arc_length=arc_length)
        case "broad":
            return replace(sample, spot_sigma=rng.uniform(2, 6), spot_tails=0, spots=(2, 60))
        case "fringed":
            return replace(sample, fringe_spacing=sample.spot_sigma * 2.5 + rng.uniform(1, 5))
        case "rows":
            c = beam.wavelength_a * beam.distance_px / (2.5 * sample.spot_sigma + rng.uniform(1, 6))
            a, b = np.minimum(sample.cell[:2], draw_log_uniform(rng, 8, 40))
            sample = replace(sample, domain_a=draw_log_uniform(rng, 200, 1000), spots=(4, 100))
            return replace(sample, cell=(a, b, c, 90, 90, 90), aligned=True, contrast=rng.random())
        case _:  # only their number tells spots inside one pixel from zingers
            sigma = draw_log_uniform(rng, 0.05, 0.25)
            return replace(sample, spot_sigma=sigma, spot_tails=0, spots=(6, 200))


def _bin_pixels(experiment: Experiment, factor: int) -> Experiment:
    """Return `experiment` as if each pixel were the sum of `factor` x `factor` smaller ones.

    Spots and blur shrink, and the smaller pixels' read noise adds in quadrature.
    """
    detector, sample = experiment.detector, experiment.sample
    detector = replace(
        detector,
        pixel_m=detector.pixel_m * factor,
        pedestal=detector.pedestal * factor,
        read_noise=detector.read_noise * factor,
        point_spread=detector.point_spread / factor,
        charge_cloud=detector.charge_cloud / factor,
    )
    names = "spot_sigma", "split", "streak_length", "arc_length", "fringe_spacing"
    sample = replace(sample, **{name: getattr(sample, name) / factor for name in names})
    return replace(experiment, detector=detector, sample=sample)


def _draw_overloads(
    rng: np.random.Generator, experiment: Experiment, background_level: float
) -> Experiment:
    """Return `experiment` with bright crystals, and a range little above `background_level`."""
    detector = experiment.detector
    saturation = round(max(draw_log_uniform(rng, 50, 2000), 30 * background_level))
    detector = replace(
        detector,
        saturation=min(saturation, detector.saturation),
        overload=rng.choice(["clip", "flag", "zero", "wrap"], p=[0.35, 0.4, 0.15, 0.1]),
        blooming=rng.choice(["", "column", "round"]) if detector.read_noise else "",
    )
    sample = replace(experiment.sample, boost=(3, 500), spots=(2, 30), abrupt=0.5)
    return replace(experiment, detector=detector, sample=sample)


def _draw_sensor(rng: np.random.Generator, detector: Detector, side: float) -> Detector:
    """Return `detector` with bright module edges, or as a slab of `side` pixels, in some cases."""
    if rng.random() < (0.35 if detector.read_noise else 0.1):
        edge_gain = rng.choice([rng.uniform(1.1, 3), rng.uniform(0.3, 1)], p=[0.8, 0.2])
        detector = replace(detector, edge_gain=edge_gain, edge_width=int(rng.integers(1, 4)))
    if detector.read_noise and rng.random() < 0.2:
        count = int(np.clip(side / rng.uniform(100, 300), 2, 8))
        shape = (int(side / count),) * 2
        return replace(
            detector, modules=(count, count), module_shape=shape, stacked=True, slab=True
        )
    return detector


def _to_float_pair(values: np.ndarray) -> tuple[float, float]:
    return float(values[0]), float(values[1])


def _draw_detector(
    rng: np.random.Generator, side: float, background_level: float, is_sparse: bool
) -> Detector:
    """Return a counting, integrating or CCD detector of about `side` x `side` pixels.

    Its range is large enough for `background_level`, in photons per pixel. With `is_sparse`, it is
    an integrating detector that resolves single photons.
    """
    module_rows, module_columns = (max(int(side / rng.uniform(low, 1100)), 1) for low in (100, 200))
    aspect = rng.uniform(0.9, 1.1)
    base = Detector(
        (module_rows, module_columns),
        (int(side * aspect / module_rows), int(side / aspect / module_columns)),
        (int(rng.integers(2, 38)), int(rng.integers(2, 14))),
        stacked=rng.random() < 0.2,
        gap_value=0 if rng.random() < 0.1 else None,
        flat_field=rng.choice([0, draw_log_uniform(rng, 0.002, 0.025)]),
        chip=int(rng.choice([0, 0, 64, 97, 256])),
        tilt=_to_float_pair(rng.normal(0, rng.choice([0, 0.002, 0.015]), 2)),
        saturation=max(draw_log_uniform(rng, 1e3, 1e6), 30 * background_level),
    )
    kind = rng.random()
    if kind < 0.5 and not is_sparse:
        dtype = rng.choice(["u2", "u2", "u4", "i4", "u1" if background_level < 10 else "i4"])
        return replace(base, dtype=dtype, saturation=min(base.saturation, np.iinfo(dtype).max - 2))
    gain, dtype = draw_log_uniform(rng, 2, 60), rng.choice(["f4", "f4", "i4", "u2", "i2"])
    if background_level * gain > 3000:
        dtype = "f4"
    spread = cloud = 0.0
    if kind < 0.87 or is_sparse:
        noise = draw_log_uniform(rng, 0.04, 0.3 if is_sparse else 0.8)
        if rng.random() < 0.65:
            cloud = draw_log_uniform(rng, 0.05, 0.4)
    else:  # a phosphor and a CCD
        noise, spread = draw_log_uniform(rng, 0.3, 4), rng.uniform(0.3, 0.9)
    threshold = (0.0, 0.5)[rng.integers(2)] if noise < 0.2 and rng.random() < 0.4 else None
    has_pedestal = threshold is None and (dtype == "u2" or rng.random() < 0.3)
    return replace(
        base,
        dtype=dtype,
        gain=gain,
        pedestal=gain * noise * draw_log_uniform(rng, 2, 30) * has_pedestal,
        read_noise=noise,
        point_spread=spread,
        charge_cloud=cloud,
        module_scatter=rng.choice([0, rng.uniform(0, 0.25)]),
        threshold=threshold,
        gap_value=0 if np.dtype(dtype).kind == "i" else base.gap_value,
    )


def _draw_sample(
    rng: np.random.Generator, beam: Beam, background_level: float, edge_a: float
) -> Sample:
    """Return a protein or small-molecule sample whose spots the detector can separate.

    `background_level` is in photons per pixel; `edge_a` is the resolution at the detector's edge.
    """
    sigma = draw_log_uniform(rng, *((0.35, 1.1), (0.35, 1.1), (0.25, 2.3))[rng.integers(3)])
    max_cell_edge = beam.wavelength_a * beam.distance_px / (4 + 4 * sigma)  # spots stay apart
    is_small_molecule = rng.random() < 0.22  # few spots, however strong
    is_uniform = is_small_molecule and rng.random() < 0.5  # so that no bright spot is required
    cell_edge = (
        draw_log_uniform(rng, 3, 9) * edge_a
        if is_small_molecule
        else draw_log_uniform(rng, 30, 200)
    )
    a, b, c = np.minimum(cell_edge * rng.uniform(0.6, 1.3, 3), max_cell_edge)
    beta, gamma = ((90, 90), (90, 120), (rng.uniform(90, 120), 90))[rng.integers(3)]
    water_fraction = rng.uniform(0.1, 0.9)
    return Sample(
        (a, b, c, 90.0, beta, gamma),
        b_factor=edge_a**2 * draw_log_uniform(rng, 0.3, 25),
        mosaicity=draw_log_uniform(rng, 2e-4, 6e-3),
        domain_a=draw_log_uniform(rng, 400, 1e4),
        spot_sigma=sigma,
        spot_tails=rng.choice([0, 0, rng.uniform(0, 0.25)]),
        crystal_share=0.5,
        spots=(2, 30) if is_small_molecule else ((0.7, 30), (0.7, 30), (2, 600))[rng.integers(3)],
        boost=(
            1,
            1.5 if is_uniform else 100 if is_small_molecule else 1 if rng.random() < 0.8 else 300,
        ),
        abrupt=0.15,
        contrast=rng.uniform(0, 0.3) if is_uniform else 1,
        water=background_level * water_fraction,
        air=background_level * (1 - water_fraction),
    )


def _draw_artefacts(
    rng: np.random.Generator, detector: Detector, background_level: float
) -> Artefacts:
    """Return random artefacts, with electronic offsets scaled to `background_level`."""

    def draw_or_zero(probability: float, low: float, high: float) -> float:
        return draw_log_uniform(rng, low, high) if rng.random() < probability else 0.0

    noise = (detector.read_noise**2 + background_level / 4) ** 0.5
    return Artefacts(
        beam_off=0.02,
        jet=draw_or_zero(0.6, 0.2, 1),
        jet_angle=rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)]),
        jet_wobble=draw_log_uniform(rng, 0.01, 0.5),
        ice=draw_or_zero(0.6, 0.1, 0.7),
        salt=draw_or_zero(0.15, 0.1, 0.5),
        small_angle=draw_or_zero(0.12, 0.3, 1),
        stray_spots=draw_or_zero(0.5, 0.03, 0.3),
        powder=rng.choice(["", "smooth", "grainy"], p=[0.9, 0.02, 0.08]),
        impurity=draw_or_zero(0.7, 0.002, 0.04),
        speckles=int(draw_or_zero(0.4, 1, 8)),
        halo=draw_or_zero(0.6, 1, 100),
        sharp_rings=int(draw_or_zero(0.1, 2, 30)),
        shadows=int(rng.integers(4)),
        obstacles=int(draw_or_zero(0.3, 1, 6)),
        hot_pixels=int(draw_or_zero(0.7, 3, 400)),
        dead_pixels=int(draw_or_zero(0.6, 10, 3000)),
        defects=int(draw_or_zero(0.55 if detector.read_noise else 0.15, 1, 12)),
        zingers=draw_or_zero(0.7, 0.3, 10),
        panel_offsets=draw_or_zero(0.4, 0.05, 1) * noise,
        common_mode=draw_or_zero(0.3, 0.03, 0.3) * noise,
        column_noise=draw_or_zero(0.3, 0.03, 0.4) * noise,
        gain_switch=draw_or_zero(0.3, 20, 300),
    )
