"""The parameters of a simulated experiment. Intensities are in photons and lengths in pixels."""

from dataclasses import dataclass
from typing import Literal

__all__ = ["Artefacts", "Beam", "Detector", "Experiment", "Sample"]

Range = tuple[float, float]  # drawn log-uniformly for each shot


@dataclass(frozen=True, slots=True)
class Detector:
    """The module layout and the readout of the simulated detector."""

    modules: tuple[int, int] = (2, 1)  # down, across
    module_shape: tuple[int, int] = (512, 1028)
    gaps: tuple[int, int] = (38, 12)
    stacked: bool = False  # modules follow one another in the array, without gap pixels
    slab: bool = False  # square modules tile the array, out of order and turned by right angles
    gap_value: float | None = None  # None: the dtype's bad-pixel value
    dtype: str = "u2"
    pixel_m: float = 75e-6
    gain: float = 1.0
    pedestal: float = 0.0  # in the frame's units
    read_noise: float = 0.0
    point_spread: float = 0.0  # sigma; it blurs the noise as well as the spots
    charge_cloud: float = 0.0  # sigma; each photon's charge is shared by the pixels under it
    threshold: float | None = None  # lower values are stored as zero
    saturation: float = 60000.0
    overload: Literal["clip", "flag", "zero", "wrap"] | None = None  # None: only counters flag
    blooming: Literal["", "column", "round"] = ""  # where charge above `saturation` spills
    flat_field: float = 0.0  # relative scatter of the pixels' sensitivity
    chip: int = 0  # side of a chip whose edge pixels are larger; 0 for none
    edge_gain: float = 1.0  # response of the pixels at a module's edge
    edge_width: int = 1
    module_scatter: float = 0.0  # relative scatter of the modules' read noise
    tilt: tuple[float, float] = (0.0, 0.0)  # radians


@dataclass(frozen=True, slots=True)
class Beam:
    """The X-ray beam, and the detector's position in it."""

    wavelength_a: float = 1.3
    bandwidth: float = 0.002  # relative sigma
    distance_px: float = 800.0
    centre: tuple[float, float] = (0.5, 0.5)  # as a fraction of the width and the height
    jitter: float = 0.0  # of the centre, from shot to shot
    flux_scatter: float = 0.3  # relative sigma
    beamstop: float = 20.0  # radius


@dataclass(frozen=True, slots=True)
class Sample:
    """The crystals, the shape of their spots, and the background scattering."""

    cell: tuple[float, float, float, float, float, float] = (79.0, 79.0, 38.0, 90.0, 90.0, 90.0)
    b_factor: float = 25.0  # Å²
    mosaicity: float = 0.001  # sigma, radians
    domain_a: float = 3000.0
    spot_sigma: float = 0.7
    spot_tails: float = 0.0  # fraction of a spot in a halo three times as wide
    split: float = 0.0  # a cracked crystal: how far from each spot its weaker twin lies
    stretch: float = 1.0  # a needle or a plate: how much longer its spots are in one direction
    # Lengths at the detector's edge. They are proportional to the radius, and vary by crystal.
    streak_length: float = 0.0  # radial, from the bandwidth
    arc_length: float = 0.0  # tangential, from the mosaicity
    fringe_spacing: float = 0.0  # a nanocrystal: the distance between its shape-transform fringes
    aligned: bool = False  # the flow turns the c axis across the beam, so spots form rows
    crystal_share: float = 0.3
    second_lattice: float = 0.15  # the probability of each further lattice
    # A crystal's size is set so that about this many spots are visible, then raised by `boost`.
    spots: Range = (2.0, 300.0)
    boost: Range = (1.0, 1.0)
    abrupt: float = 0.0  # probability that a crystal is bright and has no weaker spots than those
    contrast: float = 1.0  # exponent applied to the intensities; below 1 it evens them out
    water: float = 2.0  # per pixel, on the water ring
    air: float = 1.0  # per pixel, near the beam


@dataclass(frozen=True, slots=True)
class Artefacts:
    """The artefacts of an experiment; none by default.

    The fields `beam_off`, `jet`, `ice`, `salt`, `small_angle` and `stray_spots` are probabilities
    per shot.
    """

    beam_off: float = 0.0
    jet: float = 0.0
    jet_angle: float = 1.57  # radians
    jet_wobble: float = 0.1
    ice: float = 0.0
    salt: float = 0.0  # rings at spacings that no table lists
    small_angle: float = 0.0
    stray_spots: float = 0.0  # one to three reflections of something that is not the sample
    powder: Literal["", "smooth", "grainy"] = ""  # on every shot
    impurity: float = 0.0  # grains of other phases, off the rings, for each grain of a powder
    speckles: int = 0  # fixed spots around the beamstop, from slits and windows
    halo: float = 0.0  # around the beamstop, relative to the background
    sharp_rings: int = 0  # smooth, on every shot: from a window, a support or a lipid phase
    shadows: int = 0
    obstacles: int = 0  # sharp shadows of wires, discs and corners
    hot_pixels: int = 0  # steady, flickering and noisy ones, some in clusters
    dead_pixels: int = 0
    defects: int = 0  # stuck lines, noisy patches, and clusters of positive and negative pixels
    zingers: float = 0.0  # mean number per shot, tracks included
    panel_offsets: float = 0.0  # sigma
    common_mode: float = 0.0  # sigma, by row of a panel
    column_noise: float = 0.0  # sigma, by column of a panel
    gain_switch: float = 0.0  # level at which a coarser gain stage starts; 0 for none


@dataclass(frozen=True, slots=True)
class Experiment:
    """All the parameters that a `Simulator` needs, apart from its seed."""

    detector: Detector = Detector()
    beam: Beam = Beam()
    sample: Sample = Sample()
    artefacts: Artefacts = Artefacts()
