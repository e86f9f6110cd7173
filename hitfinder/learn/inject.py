"""Adding simulated spots of known strength to frames from a real detector."""

import numpy as np

from hitfinder.classify.scanner import Scanner
from hitfinder.codec import decode
from hitfinder.detector.context import Context
from hitfinder.frame import Image
from hitfinder.learn.simulate import Shot, compute_visibility
from hitfinder.learn.simulate.draw import BLOB, add_blobs, draw_log_uniform, measure_blobs
from hitfinder.learn.simulate.simulator import SPOT

__all__ = ["SpotInjector", "draw_spot_strengths"]

_BACKGROUND_RADIUS = 10  # pixels on each side of a spot
_PROPOSALS_PER_SPOT = 64  # random positions, from which one is chosen


def draw_spot_strengths(rng: np.random.Generator, visible_count: int) -> np.ndarray:
    """Return descending spot strengths by Wilson's law, of which `visible_count` are at least 1."""
    count = min(60 + 8 * visible_count, 2000)
    falloff = np.exp(-draw_log_uniform(rng, 1, 6) * rng.random(count))  # resolution and partiality
    strengths = np.sort(rng.exponential(size=count) * falloff)[::-1]
    return (
        strengths
        / strengths[max(visible_count - 1, 0) : visible_count + 1].mean()
        / (1 if visible_count else 1.5)
    )


class SpotInjector:
    """Makes copies of `image` with simulated spots. Raises CorruptError if it cannot be decoded."""

    def __init__(self, scanner: Scanner, image: Image, context: Context) -> None:
        self._pixels = decode(image)
        self._context_features, (scan,), _ = scanner.scan_images([image], context)
        low, high, self._gain, self._offset = scan.noise.scale
        self._max_value = min(high, context.setup.saturation or high)
        self._is_usable = (
            (low <= self._pixels)
            & (self._pixels <= high)
            & (self._context_features.layout.valid_mask > 0)
        )
        self._is_usable &= ~np.isin(self._pixels, context.setup.flag_values)

    def inject_spots(
        self,
        rng: np.random.Generator,
        strengths: np.ndarray,
        width: float,
        smear: float = 0.0,
        tails: float = 0.0,
    ) -> Shot:
        """Return a copy of the frame with a spot at a random position for each of `strengths`.

        A strength of 1 is just visible: 5 sigma of the background under it, and 8 photons. `width`
        is a spot's sigma in pixels. `smear` adds radial width that grows with the distance from the
        beam. `tails` is the fraction of a spot in its halo.
        """
        blobs = self._draw_blobs(rng, len(strengths), width, smear)
        image = np.zeros(self._pixels.shape, np.float32)
        for blob in blobs:
            window = tuple(
                slice(
                    max(int(centre) - _BACKGROUND_RADIUS, 0), int(centre) + _BACKGROUND_RADIUS + 1
                )
                for centre in (blob["ss"], blob["fs"])
            )
            image[window] = self._estimate_background(window)
        transmission = self._is_usable.astype(np.float32)
        photons, snr = measure_blobs(blobs, tails, image, transmission, np.zeros(2)).T
        blobs["photons"] = scale = strengths[: len(blobs)] / compute_visibility(photons, snr)
        image[:] = 0
        add_blobs(image, blobs, tails)
        has_signal = (image > 0) & self._is_usable
        values = self._pixels[has_signal] + self._gain * rng.poisson(image[has_signal])
        pixels = self._pixels.copy()
        pixels[has_signal] = np.minimum(
            values if pixels.dtype.kind == "f" else np.rint(values), self._max_value
        )
        # Rounding must not take a spot of strength 1 below the visibility threshold.
        scale = scale * (1 + 1e-5)
        columns = blobs["ss"], blobs["fs"], photons * scale, snr * scale, blobs["along"]
        spots = np.asarray(np.rec.fromarrays(columns, dtype=SPOT))
        return Shot(pixels, 1, spots, spots[:0], blobs[:0], np.empty(0, int), ())

    def _estimate_background(self, window: tuple[slice, ...]) -> float:
        """Return the mean photons per usable pixel in `window`, with outliers clipped."""
        photons = (self._pixels[window][self._is_usable[window]] - self._offset) / self._gain
        median = max(float(np.median(photons)), 0.0)
        return max(float(np.minimum(photons, median + 5 * median**0.5 + 3).mean()), 0.0)

    def _draw_blobs(
        self, rng: np.random.Generator, count: int, width: float, smear: float
    ) -> np.ndarray:
        """Return up to `count` one-photon BLOBs on usable pixels, more densely near the beam."""
        layout = self._context_features.layout
        panel = rng.integers(len(layout.bounds), size=max(count * _PROPOSALS_PER_SPOT, 4096))
        top, bottom, left, right = layout.bounds[panel].T
        ss, fs = rng.uniform(top, bottom - 1), rng.uniform(left, right - 1)
        radius = np.hypot(
            *(layout.to_lab_coordinates(ss, fs, panel) - self._context_features.beam).T
        )
        falloff_radius = radius.max() * rng.uniform(0.25, 0.6)
        weights = (bottom - top) * (right - left) * np.exp(-((radius / falloff_radius) ** 2))
        weights *= self._is_usable[np.rint(ss).astype(int), np.rint(fs).astype(int)]
        count = min(count, int(np.count_nonzero(weights)))
        blobs = np.zeros(count, BLOB)
        if count:
            chosen = rng.choice(len(weights), count, replace=False, p=weights / weights.sum())
            blobs["ss"], blobs["fs"] = ss[chosen], fs[chosen]
            beam_ss, beam_fs = self._context_features.panel_beams[panel[chosen]].T
            blobs["angle"] = np.arctan2(ss[chosen] - beam_ss, fs[chosen] - beam_fs)
            blobs["along"] = np.hypot(width, smear * radius[chosen] / falloff_radius)
        blobs["photons"], blobs["across"] = 1.0, width
        return blobs
