"""Learning a calibration from observations of single frames, without torch or pixels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hitfinder.classify.guard.baseline import learn_baseline
from hitfinder.classify.selfcal import moments
from hitfinder.classify.selfcal.beam import estimate_beam_from_background, estimate_beam_from_rings
from hitfinder.classify.selfcal.gain import (
    describe_gain_conflict,
    estimate_noise_model,
)
from hitfinder.classify.selfcal.hot_pixels import find_hot_pixels
from hitfinder.classify.selfcal.ice import compute_ring_radii, fit_ice_geometry
from hitfinder.classify.selfcal.module_edges import find_module_edges
from hitfinder.classify.selfcal.noise_change import (
    CONFIRMATION_FRAMES,
    NoiseReference,
    measure_noise_variance,
)
from hitfinder.classify.selfcal.single_photons import PhotonSample
from hitfinder.classify.selfcal.staleness import BadPixelCause, remove_bad_pixels
from hitfinder.config.model import ICE_RINGS_A
from hitfinder.detector.context import Calibration, GuardBaseline, NoiseModel
from hitfinder.detector.setup import Setup

__all__ = [
    "EXPOSURE_BLOCK_SIZE",
    "Learner",
    "Observation",
    "learn_calibration",
]

EXPOSURE_BLOCK_SIZE = 8  # side of a block of `Observation.exposure`
_POOLED_WINDOW_COUNT = 8192  # windows that a noise model is fitted to
_DEAD_PIXEL_EXPECTED_PHOTONS = 25.0  # a pixel that counts none of this many photons is dead
# An unstable noise fit must not keep the learner restarting. Stable frames reset this limit.
_MAX_CONSECUTIVE_RESTARTS, _STABLE_FRAMES = 3, 20
# Fewer are not worth a new context: the classifier checks flagged pixels in every frame.
_MIN_RECOVERED_PIXELS = 16
_MIN_BASELINE_FRAMES = 20
_NO_PIXELS = np.empty(0, np.int32)
_MAX_BEAM_ERROR_PX = 40  # a flat or shadowed background can give any centre
_FIXED_PATTERN_REASON = (
    "the pixels' own pedestals outweigh the noise, so the frames look raw; "
    "make constants with `hitfinder dark`"
)


@dataclass(frozen=True, slots=True, eq=False)
class Observation:
    """One frame's statistics for the learner. All frames of a setup sample the same windows."""

    window_statistics: np.ndarray  # of each sampled window
    window_positions: np.ndarray  # the windows' lab positions
    pixel_differences: np.ndarray  # differences between some neighbouring pixels
    stamps: np.ndarray  # STAMP_DTYPE, for the stronger candidates
    spot_positions: np.ndarray  # their lab positions
    responsive_bits: np.ndarray  # a packed bit per pixel: masked already, or valid and not zero
    flagged_bits: np.ndarray  # likewise: not valid
    block_exposure: np.ndarray  # mean photons in each block of the frame
    photons: PhotonSample
    features: np.ndarray  # FEATURE_DTYPE
    edge_scores: np.ndarray  # for each boundary that may be a module edge


class Learner:
    """Turns the observations of one setup into calibrations, each from the latest epoch alone.

    A changed noise level restarts the epoch, and bad pixels that hold data again are unmasked
    without waiting for its end.
    """

    EPOCH_FRAMES = 100
    _EARLY_CALIBRATION_FRAMES = (4, 25)  # while `is_learning`, these also give a calibration

    def __init__(self, setup: Setup) -> None:
        self.is_learning = True  # no epoch has completed since the start or the last restart
        self.restart_count = 0
        self._setup = setup
        self._epoch = _Epoch(setup)
        self._calibration: Calibration | None = None
        self._noise_reference = NoiseReference()
        self._outliers: list[Observation] = []  # the latest consecutive ones
        self._inlier_count = 0  # likewise
        self._remaining_restarts = _MAX_CONSECUTIVE_RESTARTS

    def add_observation(self, observation: Observation) -> Calibration | None:
        """Add `observation` to the epoch; return a new calibration if one is due, or else None."""
        self._track_noise_level(observation)
        if len(self._outliers) >= CONFIRMATION_FRAMES:
            return self._restart_epoch()
        epoch = self._epoch
        epoch.add_observation(observation)
        if epoch.observation_count == self.EPOCH_FRAMES:
            self.is_learning, self._epoch = False, _Epoch(self._setup)
        elif not (self.is_learning and epoch.observation_count in self._EARLY_CALIBRATION_FRAMES):
            return self._unmask_recovered_pixels()
        return self._update_calibration(epoch)

    def _track_noise_level(self, observation: Observation) -> None:
        """Count `observation` as an outlier or an inlier of the known noise levels."""
        if self._calibration is None:
            return
        if self._noise_reference.is_outlier(observation.window_statistics):
            self._inlier_count = 0
            if self._remaining_restarts:
                self._outliers.append(observation)
            return
        self._outliers.clear()
        self._inlier_count += 1
        if self._inlier_count >= _STABLE_FRAMES:
            self._remaining_restarts = _MAX_CONSECUTIVE_RESTARTS

    def _restart_epoch(self) -> Calibration:
        """Start a new epoch from the outliers, and return its calibration.

        The known hot pixels are kept, because the outliers are too few to find them again.
        """
        self.is_learning = True
        self.restart_count += 1
        self._remaining_restarts -= 1
        self._epoch, outliers, self._outliers = _Epoch(self._setup), self._outliers, []
        for observation in outliers:
            self._epoch.add_observation(observation)
        if previous := self._calibration:
            is_hot = previous.bad_pixel_causes == BadPixelCause.HOT
            return self._update_calibration(self._epoch, previous.bad_pixels[is_hot])
        return self._update_calibration(self._epoch)

    def _update_calibration(
        self, epoch: "_Epoch", known_hot_pixels: np.ndarray = _NO_PIXELS
    ) -> Calibration:
        """Adopt and return the calibration of `epoch`, with `known_hot_pixels` also masked."""
        self._calibration = calibration = epoch.compute_calibration(known_hot_pixels)
        variances = (
            measure_noise_variance(seen.window_statistics) for seen in epoch.distinct_observations
        )
        self._noise_reference.record_calibration(
            [v for v in variances if v is not None], calibration.response
        )
        return calibration

    def _unmask_recovered_pixels(self) -> Calibration | None:
        """Unmask the dead and flagged pixels that held data in this epoch.

        Return the new calibration, or None if too few pixels have recovered.
        """
        calibration, epoch = self._calibration, self._epoch
        if calibration is None or not len(epoch.responsive_bits):
            return None
        pixels, causes = calibration.bad_pixels, calibration.bad_pixel_causes
        is_recovered = (causes != BadPixelCause.HOT) & _get_bits(epoch.responsive_bits, pixels)
        is_recovered |= (causes == BadPixelCause.FLAGGED) & ~_get_bits(epoch.flagged_bits, pixels)
        if is_recovered.sum() < _MIN_RECOVERED_PIXELS:
            return None
        self._calibration = remove_bad_pixels(calibration, is_recovered)
        return self._calibration


def _get_bits(packed_bits: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the booleans at `indices` of the `np.packbits` array `packed_bits`."""
    return np.unpackbits(packed_bits).view(bool)[indices]


def learn_calibration(setup: Setup, observations: Iterable[Observation]) -> Calibration:
    """Return the calibration of `setup` from all `observations`, as one epoch."""
    epoch = _Epoch(setup)
    for observation in observations:
        epoch.add_observation(observation)
    return epoch.compute_calibration()


class _Epoch:
    """The observations of `setup` from which one calibration is computed."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.observation_count = 0
        self.distinct_observations: list[Observation] = []
        self.responsive_bits = self.flagged_bits = np.empty(0, np.uint8)

    def add_observation(self, observation: Observation) -> None:
        """Count `observation`, and keep it unless its frame is empty or a duplicate."""
        self.observation_count += 1
        if not observation.window_statistics[:, moments.VALID_FRACTION].any():
            return  # an empty frame says nothing of the detector
        if self._is_duplicate(observation):
            return  # as from a file played in a loop; its noise would pass for faulty pixels
        is_first = not self.distinct_observations
        self.responsive_bits = (
            observation.responsive_bits
            if is_first
            else self.responsive_bits | observation.responsive_bits
        )
        self.flagged_bits = (
            observation.flagged_bits if is_first else self.flagged_bits & observation.flagged_bits
        )
        no_bits = np.empty(0, np.uint8)
        self.distinct_observations.append(
            replace(observation, responsive_bits=no_bits, flagged_bits=no_bits)
        )

    def _is_duplicate(self, observation: Observation) -> bool:
        """Return True if an earlier frame had the noise of `observation`, even with other spots."""
        if not self.distinct_observations:
            return False
        differences, earlier = (
            observation.pixel_differences,
            np.array([seen.pixel_differences for seen in self.distinct_observations]),
        )
        is_nonzero = (earlier != 0) | (differences != 0)
        is_similar = ((earlier == differences) & is_nonzero).sum(1) > np.maximum(
            0.8 * is_nonzero.sum(1), 20
        )
        equal_statistics = (
            np.array_equal(seen.window_statistics, observation.window_statistics)
            for seen in self.distinct_observations
        )
        return bool(
            is_similar.any() or (np.count_nonzero(differences) <= 20 and any(equal_statistics))
        )

    def compute_calibration(self, known_hot_pixels: np.ndarray = _NO_PIXELS) -> Calibration:
        """Return the calibration of the kept observations, with `known_hot_pixels` masked too."""
        if not self.distinct_observations:
            return Calibration(0)
        statistics = np.concatenate([seen.window_statistics for seen in self.distinct_observations])
        pooled = np.ascontiguousarray(statistics[:: len(statistics) // _POOLED_WINDOW_COUNT | 1])
        response = estimate_noise_model(
            self.setup, pooled, [seen.photons for seen in self.distinct_observations]
        )
        hot = find_hot_pixels(
            [seen.stamps for seen in self.distinct_observations], self.setup.shape
        )
        hot = np.concatenate([hot, known_hot_pixels])
        bad = np.sort(np.concatenate([hot, self._find_dead_pixels()]).astype(np.int32))
        bad = bad[np.diff(bad, prepend=-1) > 0]  # np.unique hashes, which is far slower
        causes = np.full(len(bad), BadPixelCause.DEAD, np.uint8)
        causes[np.searchsorted(bad, hot)] = BadPixelCause.HOT
        if len(self.flagged_bits):
            causes[_get_bits(self.flagged_bits, bad)] = BadPixelCause.FLAGGED
        background_beam = self._estimate_background_centre(response)
        beam = self._estimate_beam_centre(background_beam, hot)
        is_near = self.setup.beam_known and np.hypot(*background_beam) < _MAX_BEAM_ERROR_PX
        guard_baseline, ice_geometry = self._learn_blank_features(beam)
        edge_scores = [seen.edge_scores for seen in self.distinct_observations]
        return Calibration(
            len(self.distinct_observations),
            response,
            beam,
            bad,
            _FIXED_PATTERN_REASON if self._has_fixed_pattern() else "",
            bad_pixel_causes=causes,
            guard_baseline=guard_baseline,
            ice_geometry=ice_geometry,
            module_edges=find_module_edges(edge_scores, self.setup.shape),
            warning=describe_gain_conflict(self.setup, response),
            background_beam_px=background_beam if is_near else None,
        )

    def _learn_blank_features(
        self, beam: tuple[float, float]
    ) -> tuple[GuardBaseline | None, tuple[float, float] | None]:
        """Return the guard's baseline, and the ice rings' geometry if the setup lacks one."""
        if len(self.distinct_observations) < _MIN_BASELINE_FRAMES:
            return None, None
        setup, frames = self.setup, [seen.features for seen in self.distinct_observations]
        distance_px = (setup.distance_m or np.nan) / (setup.pixel_m or np.nan)
        geometry = distance_px, setup.wavelength_a or np.nan
        ice_geometry = fit_ice_geometry(frames, beam) if np.isnan(geometry).any() else None
        ring_radii = compute_ring_radii(ICE_RINGS_A, *(ice_geometry or geometry))
        pixel_count = setup.shape[0] * setup.shape[1]
        baseline = learn_baseline(
            frames, beam, ring_radii, self.distinct_observations[0].window_positions, pixel_count
        )
        return baseline, ice_geometry

    def _estimate_background_centre(self, response: NoiseModel) -> tuple[float, float]:
        statistics = np.array([seen.window_statistics for seen in self.distinct_observations])
        valid = statistics[..., moments.VALID_FRACTION]
        mean = (statistics[..., moments.MEAN] * valid).sum(0) / (valid.sum(0) + 1e-9)
        if not (usable := valid.any(0)).any():
            return 0.0, 0.0
        photons = (mean[usable] - response.offset) / response.gain
        positions = self.distinct_observations[0].window_positions
        return estimate_beam_from_background(positions[usable], photons)

    def _estimate_beam_centre(
        self, background_beam: tuple[float, float], hot_pixels: np.ndarray
    ) -> tuple[float, float]:
        """Return the beam's lab (x, y): from rings of spots, or else the geometry or background.

        `response` converts the background to photons. Spots at `hot_pixels` are ignored.
        """
        positions = self.distinct_observations[0].window_positions
        # A geometry's centre is often a few pixels out.
        initial_centre, search_radius = (0.0, 0.0), 6.0
        if not self.setup.beam_known:
            initial_centre = background_beam
            search_radius = max(0.03 * np.ptp(positions, axis=0).max(), search_radius)
        pixels = np.concatenate([seen.stamps["pixel"] for seen in self.distinct_observations])
        distinct, first = np.unique(pixels, return_index=True)
        spots = np.concatenate([seen.spot_positions for seen in self.distinct_observations])
        return (
            estimate_beam_from_rings(
                spots[first[~np.isin(distinct, hot_pixels)]], initial_centre, search_radius
            )
            or initial_centre
        )

    def _find_dead_pixels(self) -> np.ndarray:
        """Return the flat indices of pixels that were always flagged, or zero although exposed."""
        if len(self.distinct_observations) < 4 or not len(self.responsive_bits):
            return np.empty(0, np.int32)
        rows, columns = self.setup.shape
        dark = np.flatnonzero(np.unpackbits(~self.responsive_bits, count=rows * columns))
        exposure = np.sum([seen.block_exposure for seen in self.distinct_observations], axis=0)
        expected = exposure[
            dark // columns // EXPOSURE_BLOCK_SIZE, dark % columns // EXPOSURE_BLOCK_SIZE
        ]
        return dark[_get_bits(self.flagged_bits, dark) | (expected > _DEAD_PIXEL_EXPECTED_PHOTONS)]

    def _has_fixed_pattern(self) -> bool:
        """Return True if successive frames share their pixel-to-pixel pattern, as raw ones do."""
        agreements = []
        for first, second in zip(
            self.distinct_observations, self.distinct_observations[1:], strict=False
        ):
            both = (first.pixel_differences != 0) & (second.pixel_differences != 0)
            if both.sum() > 100:
                agreements.append(
                    np.mean(
                        (first.pixel_differences[both] > 0) == (second.pixel_differences[both] > 0)
                    )
                )
        return bool(agreements) and np.median(agreements) > 0.85
