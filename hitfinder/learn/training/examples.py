"""Training examples: simulated frames after the product's calibration and kernels, with labels."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from hitfinder.classify.features import compute_patch_features
from hitfinder.classify.frame_checks import get_unclassifiable_reason
from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.scan import Scan
from hitfinder.classify.scanner import Scanner
from hitfinder.classify.selfcal.learner import learn_calibration
from hitfinder.config.model import ICE_RINGS_A, ModelSettings
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Setup
from hitfinder.frame import Image, Verdict
from hitfinder.learn.simulate import (
    Shot,
    Simulator,
    compute_visibility,
    draw_random_experiment,
    get_true_verdict,
)

__all__ = [
    "FAINT",
    "STRUCTURE",
    "VISIBLE",
    "Examples",
    "build_frame_example",
    "simulate_experiment_examples",
]

NOISE, FAULT, STRUCTURE, FAINT, VISIBLE = range(5)  # as in PATCH_CLASSES
# Megapixels, the fraction of experiments of that size, and the shots taken from each
_SIZES = ((0.25, 0.6, 24), (0.5, 0.2, 24), (1, 0.15, 20), (4, 0.04, 10), (17, 0.01, 3))
# Frames with more candidates than this are expensive, so they are subsampled.
_SUBSAMPLE_ABOVE_CANDIDATES = 400
_MIN_SPOT_CANDIDATES = 2
_GRAINY_ARTEFACTS = {"ice", "salt", "powder"}


@dataclass(frozen=True, slots=True, eq=False)
class Examples:
    """The network inputs and labels of some frames. The field names are the keys of shard files."""

    # One row for each candidate
    patches: np.ndarray
    measures: np.ndarray
    features: np.ndarray
    positions: np.ndarray  # relative to the beam
    patch_classes: np.ndarray
    # One row for each frame
    counts: np.ndarray  # of candidates
    frame_features: np.ndarray
    rings: np.ndarray
    frame_classes: np.ndarray
    visible: np.ndarray  # the number of visible spots
    experiment: np.ndarray  # the run id, which groups frames for splitting
    is_ambiguous: np.ndarray  # shows sensor defects, or grains whose ring radii are not known

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return all the arrays by field name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def count_candidates(self, patch_class: int) -> np.ndarray:
        """Return the number of candidates of `patch_class` in each frame."""
        frame_indices = np.repeat(np.arange(len(self.counts)), self.counts)
        return np.bincount(
            frame_indices[self.patch_classes == patch_class], minlength=len(self.counts)
        )

    def select_frames(self, frame_mask: np.ndarray) -> Self:
        """Return the examples of the frames for which the boolean `frame_mask` is True."""
        candidate_mask = np.repeat(frame_mask, self.counts)
        arrays = list(self.to_arrays().values())
        return type(self)(
            *(a[candidate_mask] for a in arrays[:5]), *(a[frame_mask] for a in arrays[5:])
        )

    @classmethod
    def concatenate_parts(cls, parts: list[Self]) -> Self:
        """Return the frames of all `parts`, in order, as one `Examples`."""
        ring_count = max(part.rings.shape[1] for part in parts)  # users may list more rings
        parts = [replace(part, rings=_pad_rings(part.rings, ring_count)) for part in parts]
        names = (field.name for field in fields(cls))
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


def _pad_rings(rings: np.ndarray, count: int) -> np.ndarray:
    """Pad `rings` to `count` columns, with a radius that no candidate is near."""
    return np.pad(rings, ((0, 0), (0, count - rings.shape[1])), constant_values=-1e3)


def simulate_experiment_examples(seed: int, experiment_index: int) -> list[Examples]:
    """Return one `Examples` for each usable frame of random experiment `experiment_index`.

    Whether the geometry and a run-wide calibration are available is random too.
    """
    rng = np.random.default_rng([seed, experiment_index])
    megapixels, _, shot_count = _SIZES[rng.choice(len(_SIZES), p=[size[1] for size in _SIZES])]
    simulator = Simulator(draw_random_experiment(rng, megapixels), int(rng.integers(2**62)))
    setup, scanner = _draw_declared_setup(rng, simulator), Scanner(ModelSettings())
    shots = [simulator.simulate_shot(n) for n in range(shot_count)]
    images = [Image.from_array(shot.pixels) for shot in shots]
    shared_context = None
    if rng.random() < 0.7:
        shared_context = Context(
            setup,
            learn_calibration(setup, (scanner.observe_frame(image, setup) for image in images)),
        )
    examples = []
    for shot, image in zip(shots, images, strict=True):
        example = build_frame_example(
            scanner,
            shot,
            shared_context or scanner.calibrate_from_frame(image, setup),
            experiment_index,
        )
        if example and rng.random() * example.counts[0] <= _SUBSAMPLE_ABOVE_CANDIDATES:
            examples.append(example)
    return examples


def build_frame_example(
    scanner: Scanner, shot: Shot, context: Context, run_id: int
) -> Examples | None:
    """Return the labelled example for `shot` under `context`, or None if it is unclassifiable.

    `run_id` groups frames for splitting.
    """
    context_features, (scan,), (patches,) = scanner.scan_images(
        [Image.from_array(shot.pixels)], context
    )
    if get_unclassifiable_reason(scan, context_features.layout):
        return None
    rings = _pad_rings(
        context_features.ring_radii[None], max(len(ICE_RINGS_A), len(context_features.ring_radii))
    )
    # Many stray spots are indistinguishable from a crystal, so their frame is labelled faint.
    stray_count = int(
        (compute_visibility(shot.stray_spots["photons"], shot.stray_spots["snr"]) >= 1).sum()
    )
    faint = int(shot.lattice_count > 0 or get_true_verdict(stray_count) is not Verdict.MISS)
    # Extended spots can be visible in sum and yet give no candidates; their frame is faint too.
    patch_classes = _label_candidates(scan, shot)
    visible_count = shot.visible_count * int((patch_classes >= FAINT).sum() >= _MIN_SPOT_CANDIDATES)
    label = {Verdict.HIT: 3, Verdict.MAYBE: 2}.get(get_true_verdict(visible_count), faint)
    has_unlisted_grains = _GRAINY_ARTEFACTS & set(shot.artefacts) and not len(
        context_features.ring_radii
    )
    return Examples(
        np.clip(patches, -6e4, 6e4).astype(np.float16),
        scan.measures,
        compute_patch_features(scan.measures),
        context_features.compute_lab_positions(scan.measures, scan.candidates[:, p.PANEL]),
        patch_classes,
        np.array([len(patches)]),
        context_features.frame_features[None],
        rings,
        np.array([label]),
        np.array([visible_count]),
        np.array([run_id]),
        np.array([bool(has_unlisted_grains) or "defects" in shot.artefacts]),
    )


def _draw_declared_setup(rng: np.random.Generator, simulator: Simulator) -> Setup:
    """Return the setup that a user might declare: a slightly wrong geometry, or none."""
    setup, detector = simulator.get_setup(), simulator.experiment.detector
    if rng.random() < (0.35 if detector.stacked else 0.5):
        error = rng.normal(1, rng.choice([0.0005, 0.003]))
        return replace(setup, distance_m=(setup.distance_m or 0) * error)
    panels = setup.panels if detector.stacked and rng.random() < 0.3 else ()
    return Setup(setup.shape, setup.dtype, panels)


def _label_candidates(scan: Scan, shot: Shot) -> np.ndarray:
    """Return the true patch class of each candidate of `scan`, from the ground truth of `shot`."""
    centres = scan.candidates[:, :2]
    sigmas = scan.measures[:, [p.NARROW_Z, p.BROAD_Z]].max(1)
    classes = np.where(sigmas > 6.5, STRUCTURE, NOISE).astype(np.int8)
    if not len(centres):
        return classes
    tree = KDTree(centres)

    def label_nearest(
        ss: np.ndarray, fs: np.ndarray, max_distance: np.ndarray | float, labels: object
    ) -> None:
        """Label the candidate nearest to each point, within `max_distance`. Later points win."""
        distance, nearest = tree.query(np.column_stack([ss, fs]))
        is_near = distance <= max_distance
        classes[nearest[is_near]] = np.broadcast_to(np.asarray(labels), len(ss))[is_near]

    grains = shot.grains[shot.grains["photons"] > 5]
    label_nearest(grains["ss"], grains["fs"], 2.0, STRUCTURE)
    spots = np.concatenate([shot.spots, shot.stray_spots])
    visibilities = compute_visibility(spots["photons"], spots["snr"])

    def label_spots(min_visibility: float, label: int) -> None:
        is_selected = visibilities >= min_visibility
        part = spots[is_selected]
        label_nearest(part["ss"], part["fs"], 1.2 + np.minimum(part["sigma"], 4), label)
        if len(shot.spot_shapes):
            classes[_list_covered_candidates(tree, shot.spot_shapes[is_selected])] = label

    label_spots(0.2, FAINT)
    # A fault overrides a faint spot under it.
    label_nearest(*np.divmod(shot.fault_pixels, shot.pixels.shape[1]), 1.0, FAULT)
    label_spots(1, VISIBLE)
    return classes


def _list_covered_candidates(tree: KDTree, shapes: np.ndarray) -> np.ndarray:
    """Return the indices of the points of `tree` that lie on the BLOBs `shapes`.

    A streak, an arc or a broad spot has several maxima, and each belongs to the spot.
    """
    half_lengths = shapes["length"] / 2 + 1.5 * shapes["along"]
    half_widths = shapes["arc"] / 2 + 1.5 * shapes["across"]
    centres = np.column_stack([shapes["ss"], shapes["fs"]])
    nearby = tree.query_ball_point(centres, np.hypot(half_lengths, half_widths))
    owners = np.repeat(np.arange(len(shapes)), list(map(len, nearby)))
    indices = np.concatenate([[], *nearby]).astype(int)
    offsets = (tree.data[indices] - centres[owners]) @ (1j, 1)
    offsets *= np.exp(-1j * shapes["angle"][owners])
    along = offsets.real + shapes["curvature"][owners] * offsets.imag**2 / 2
    return indices[
        (abs(along) <= half_lengths[owners]) & (abs(offsets.imag) <= half_widths[owners])
    ]
