"""Score the veto on ten spot shapes that the simulator cannot make.

    python tools/score_unseen_shapes.py

Each case is rendered and replayed as in reference/score_shapes.py: 30 hits of 15 spots and 90
blanks, all with zingers. A profile returns the (radial, tangential) offsets of `count` photons.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).with_name("reference")))
from score_shapes import Case, sample_gaussian, score_case


def blur_points(rng, points, sigma=0.5):
    """Return the complex `points` as rows of offsets, blurred by `sigma` pixels."""
    return np.column_stack([points.real, points.imag]) + sample_gaussian(rng, len(points), sigma)


def sample_polyline(rng, count, corners):
    position = rng.uniform(0, len(corners) - 1, count)
    return blur_points(rng, np.interp(position, np.arange(len(corners)), corners))


def sample_chevron(rng, count):
    return sample_polyline(rng, count, np.array([-6 - 8j, 4, -6 + 8j]))


def sample_zigzag(rng, count):
    return sample_polyline(rng, count, 5 * np.arange(-2, 3) + 3j * (-1.0) ** np.arange(5))


def sample_hollow_triangle(rng, count):
    return sample_polyline(rng, count, 8 * np.exp(2j * np.pi * np.arange(4) / 3))


def sample_star(rng, count):
    arms = np.exp(2j * np.pi * rng.integers(6, size=count) / 6)
    return blur_points(rng, arms * rng.uniform(0, 9, count))


def sample_spiral(rng, count):
    angle = 4 * np.pi * np.sqrt(rng.random(count))
    return blur_points(rng, 0.7 * angle * np.exp(1j * angle))


def sample_crescent(rng, count):
    return blur_points(rng, 6 * np.exp(1j * rng.normal(0, 0.9, count)), 0.9)


def sample_flat_square(rng, count):
    return rng.uniform(-4.5, 4.5, (count, 2))


def sample_speckles(rng, count):
    grains = rng.normal(0, 3, 12) + 1j * rng.normal(0, 3, 12)
    return blur_points(rng, rng.choice(grains, count), 0.4)


def sample_grid(rng, count):
    return 2.0 * rng.integers(-2, 3, (count, 2)) + sample_gaussian(rng, count, 0.2)


def sample_thin_line(rng, count):
    return blur_points(rng, rng.uniform(-5, 5, count) * np.exp(2j * np.pi * rng.random()), 0.05)


PROFILES = {
    "chevron": sample_chevron,
    "zigzag": sample_zigzag,
    "hollow triangle": sample_hollow_triangle,
    "six-armed star": sample_star,
    "spiral": sample_spiral,
    "crescent": sample_crescent,
    "flat square": sample_flat_square,
    "speckles": sample_speckles,
    "5 x 5 grid of points": sample_grid,
    "line one pixel wide": sample_thin_line,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    print(f"{'kept':30}{'hits':>8}{'blanks':>8}")
    for name, profile in PROFILES.items():
        hit_fraction, blank_fraction = score_case(Case(profile, photons=1500), seed)
        print(f"{name:30}{hit_fraction:8.0%}{blank_fraction:8.0%}", flush=True)


if __name__ == "__main__":
    main()
