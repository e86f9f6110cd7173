"""Still patterns with known orientations, computed without the code under test."""

import numpy as np
from scipy.spatial.transform import Rotation

from hitfinder.config.detector import DetectorSettings
from hitfinder.detector import describe_detector
from hitfinder.detector.setup import Metadata
from hitfinder.frame import CANDIDATE_DTYPE
from hitfinder.indexing import (
    FrameCandidates,
    FramePixels,
    Indexer,
    build_detector_model,
    create_unit_cell,
)

SIDE, PIXEL_M, DISTANCE_M, WAVELENGTH_A = 1024, 1.5e-4, 0.15, 1.3
MAX_LENGTH = 0.3  # 1/Å

BRAVAIS_CELLS = {
    "aP": create_unit_cell((48, 57, 66, 81, 97, 104), "triclinic"),
    "mP": create_unit_cell((51, 86, 72, 90, 104, 90), "monoclinic"),
    "mC": create_unit_cell((110, 62, 71, 90, 112, 90), "monoclinic", "C"),
    "oP": create_unit_cell((52, 68, 91, 90, 90, 90), "orthorhombic"),
    "oC": create_unit_cell((72, 118, 63, 90, 90, 90), "orthorhombic", "C"),
    "oI": create_unit_cell((94, 99, 103, 90, 90, 90), "orthorhombic", "I"),
    "oF": create_unit_cell((85, 112, 140, 90, 90, 90), "orthorhombic", "F"),
    "tP": create_unit_cell((79, 79, 38, 90, 90, 90), "tetragonal"),
    "tI": create_unit_cell((130, 88, 88, 90, 90, 90), "tetragonal", "I"),
    "rR": create_unit_cell((68, 68, 68, 77, 77, 77), "rhombohedral", "R"),
    "hH": create_unit_cell((105, 105, 120, 90, 90, 120), "hexagonal", "H"),
    "hP": create_unit_cell((93, 93, 130, 90, 90, 120), "hexagonal"),
    "cP": create_unit_cell((96, 96, 96, 90, 90, 90), "cubic"),
    "cI": create_unit_cell((103, 103, 103, 90, 90, 90), "cubic", "I"),
    "cF": create_unit_cell((182, 182, 182, 90, 90, 90), "cubic", "F"),
}
# A reflection is present where its indices give an integer with each of these vectors.
CENTERING_VECTORS = {
    "C": [(1 / 2, 1 / 2, 0)],
    "I": [(1 / 2, 1 / 2, 1 / 2)],
    "F": [(1 / 2, 1 / 2, 0), (0, 1 / 2, 1 / 2)],
    "H": [(2 / 3, 1 / 3, 1 / 3)],
}


def create_description(beam_px=(SIDE / 2, SIDE / 2), distance_m=DISTANCE_M, geometry=None):
    metadata = Metadata(
        beam_px=beam_px, pixel_m=PIXEL_M, distance_m=distance_m, wavelength_a=WAVELENGTH_A
    )
    return describe_detector(
        (SIDE, SIDE), np.dtype("u2"), metadata, DetectorSettings(geometry=geometry)
    )


DETECTOR = build_detector_model(create_description())


def index_frame(cell, frame, load_pixels=None):
    return Indexer(cell, DETECTOR).index_frame(frame, load_pixels)


def draw_basis(rng, cell, edge_spread=0.0):
    """Return a*, b* and c* in 1/nm. Equal edges stay equal."""
    scales = {edge: rng.normal(1, edge_spread) for edge in cell.parameters[:3]}
    edges = [edge * scales[edge] for edge in cell.parameters[:3]]
    alpha, beta, gamma = np.cos(np.radians(cell.parameters[3:]))
    metric = np.outer(edges, edges) * [[1, gamma, beta], [gamma, 1, alpha], [beta, alpha, 1]]
    return 10 * Rotation.random(rng=rng).apply(np.linalg.inv(np.linalg.cholesky(metric)).T)


def list_reflections(cell, basis, wavelength_a=WAVELENGTH_A):
    """Return the indices, the rays and the partialities of the excited reflections."""
    limits = np.ceil(MAX_LENGTH * np.array(cell.parameters[:2])).astype(int)
    rows = np.indices(2 * limits + 1).reshape(2, -1).T - limits
    starts, step = rows @ basis[:2] / 10 + (0, 0, 1 / wavelength_a), basis[2] / 10
    middle = -starts @ step / (step @ step)
    square = middle**2 - ((starts**2).sum(1) - wavelength_a**-2) / (step @ step)
    roots = np.rint(middle + np.sqrt(np.maximum(square, 0)) * [[-1], [1]])
    indices = np.unique(np.column_stack([np.tile(rows, (2, 1)), roots.ravel()]), axis=0)
    phases = indices @ np.transpose(CENTERING_VECTORS.get(cell.centering, [(0, 0, 0)]))
    vectors = indices @ basis / 10
    rays = vectors + np.array([0, 0, 1 / wavelength_a])
    sigmas = (np.linalg.norm(rays, axis=1) - 1 / wavelength_a) / 3e-4
    lengths = np.linalg.norm(vectors, axis=1)
    keep = (abs(sigmas) < 2.5) & (lengths > 0.02) & (lengths < MAX_LENGTH)
    keep &= (abs(phases - phases.round()) < 1e-6).all(1)
    return indices[keep].astype(int), rays[keep], np.exp(-(sigmas[keep] ** 2) / 2)


def project_rays(rays, distance_m=DISTANCE_M):
    """Return rows of fs and ss."""
    return rays[:, :2] / rays[:, 2:] * distance_m / PIXEL_M + SIDE / 2 - 0.5


def create_candidates(positions, panel=0):
    candidates = np.zeros(len(positions), CANDIDATE_DTYPE)
    candidates["fs"], candidates["ss"] = np.transpose(positions)
    candidates["panel"], candidates["snr"], candidates["probability"] = panel, 10, 0.95
    return candidates


def draw_spots(rng, cell, basis, wavelength_a=WAVELENGTH_A):
    """Return rays and relative intensities, the brightest first."""
    _, rays, partialities = list_reflections(cell, basis, wavelength_a)
    falloff = np.exp(-20 * (rays[:, :2] ** 2).sum(1))
    intensities = rng.exponential(size=len(rays)) * partialities * falloff
    order = np.argsort(-intensities)
    return rays[order], intensities[order]


def create_frame(rng, cell, bases, spot_count, wavelength_a=WAVELENGTH_A, distance_m=DISTANCE_M):
    """Return the `spot_count` brightest spots of each of `bases`, and two false ones."""
    rays = [draw_spots(rng, cell, basis, wavelength_a)[0][:spot_count] for basis in bases]
    positions = project_rays(np.concatenate(rays), distance_m)
    positions = np.concatenate([positions, rng.uniform(100, SIDE - 100, (2, 2))])
    positions += rng.normal(0, 0.25, positions.shape)
    return FrameCandidates(create_candidates(rng.permutation(positions)))


def render_pixels(rng, positions, photons, background=2.0):
    expected = np.full((SIDE, SIDE), background)
    y, x = np.mgrid[-3:4, -3:4]
    for (fs, ss), count in zip(positions, photons, strict=True):
        rows, columns = round(ss) + y, round(fs) + x
        expected[rows, columns] += count / np.pi * np.exp(-((rows - ss) ** 2 + (columns - fs) ** 2))
    values = rng.poisson(expected).astype("u2")
    return FramePixels(values, np.ones(values.shape, bool), (0, 65000), 1.0, 0.0)


def is_same_lattice(actual, expected, tolerance=0.012):
    """Return True if the bases differ by a unimodular matrix that preserves the metric."""
    transform = np.array(actual) @ np.linalg.inv(expected)
    equivalent = transform.round() @ expected
    return bool(
        round(np.linalg.det(transform.round())) == 1
        and abs(np.linalg.solve(equivalent, actual) - np.eye(3)).max() < tolerance
    )
