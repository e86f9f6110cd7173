import numpy as np
import pytest
from scipy import ndimage

from hitfinder import HitFinder


class FrameFactory:
    """Makes simple test frames, independently of the simulator that the model was trained on."""

    def __init__(self, seed=0, shape=(512, 512)):
        self.rng, self.shape = np.random.default_rng(seed), shape

    def pick_positions(self, count):
        """Return `count` integer (ss, fs) positions, well separated and away from the edges."""
        grid = np.mgrid[30 : self.shape[0] - 30 : 25, 30 : self.shape[1] - 30 : 25].reshape(2, -1).T
        return self.rng.permutation(grid)[:count] + self.rng.integers(-4, 5, (count, 2))

    def draw_spots(self, positions, photons, sigma=0.8):
        """Return the expected photons of Gaussian spots of width `sigma` at `positions`."""
        image = np.zeros(self.shape)
        np.add.at(image, tuple(np.asarray(positions, int).T), photons)
        return ndimage.gaussian_filter(image, sigma)

    def compute_radii(self):
        """Return each pixel's distance from the frame's centre."""
        return np.hypot(*(np.indices(self.shape) + 0.5 - np.array(self.shape)[:, None, None] / 2))

    def make_frame(self, signal=0.0, level=3.0, dtype="u2"):
        """Return Poisson counts of `signal` on a smooth background of about `level` photons."""
        background = level * (0.5 + np.exp(-((self.compute_radii() / (0.4 * self.shape[0])) ** 2)))
        return self.rng.poisson(background + signal).astype(dtype)

    def make_hit(self, count=25, photons=150, **options):
        """Return a frame with `count` spots of `photons` each; `options` go to `make_frame`."""
        return self.make_frame(self.draw_spots(self.pick_positions(count), photons), **options)


@pytest.fixture
def factory():
    return FrameFactory()


@pytest.fixture(scope="session")
def judge():
    return HitFinder(learn=False, device="cpu").judge
