#!/usr/bin/env python3
"""Render a labelled serial run from noise-free nanoBragg patterns.

Writes OUT.cxi (frames), OUT.geom (CrystFEL geometry) and OUT.truth.csv. With --cell-index, all
crystals share one unit cell, and it also writes OUT.cell and OUT.spots.csv for score_indexing.py.
A spot is visible when its 3x3 signal is at least 5 sigma of the 3x3 background noise.
For scoring only: never train or tune on these frames. Needs numpy, scipy, h5py, hdf5plugin.
"""

import argparse
import csv
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
from scipy import ndimage

PATTERN = 1024  # side of a stored pattern, pixels
PIXEL_MM, DISTANCE_MM, WAVELENGTH_A = 0.177, 140.0, 1.33
BEAMSTOP_PX = 20
ICE_RINGS_A = (3.90, 3.67, 3.44, 2.67, 2.25)
FLAG = 65535
TRUE_SPOT_COUNT = 50  # strongest noise-free spots of a crystal that are written to OUT.spots.csv
DETECTORS = {"counting": (1.0, 0.0), "integrating": (12.0, 0.3)}  # ADU per photon, read noise

GEOMETRY = """\
photon_energy = {energy:.1f} eV
clen = {distance} mm
res = {res:.2f}
adu_per_photon = {gain}
data = /entry_1/data_1/data
dim0 = %
dim1 = ss
dim2 = fs
flag_morethan = 65533

p0/min_fs = 0
p0/max_fs = {last}
p0/min_ss = 0
p0/max_ss = {last}
p0/fs = x
p0/ss = y
p0/corner_x = {corner}
p0/corner_y = {corner}
"""

CELL = """\
CrystFEL unit cell file version 1.0

lattice_type = {lattice}
{unique_axis}centering = P
a = {0:.2f} A
b = {1:.2f} A
c = {2:.2f} A
al = {3:.2f} deg
be = {4:.2f} deg
ga = {5:.2f} deg
"""


def format_cell(cell):
    if cell[5] != 90:
        lattice, axis = "hexagonal", "c"
    elif cell[4] != 90:
        lattice, axis = "monoclinic", "b"
    elif cell[0] == cell[1]:
        lattice, axis = "tetragonal", "c"
    else:
        lattice, axis = "orthorhombic", None
    return CELL.format(*cell, lattice=lattice, unique_axis=f"unique_axis = {axis}\n" if axis else "")


def find_true_spots(signal, maxima):
    """Centroids (ss, fs) of the strongest noise-free spots. The first pixel's centre is 0."""
    rows, columns = np.nonzero(maxima)
    strongest = np.argsort(-signal[rows, columns])[:TRUE_SPOT_COUNT]
    padded, spots = np.pad(signal, 1), []
    for row, column in zip(rows[strongest], columns[strongest]):
        ss, fs = ndimage.center_of_mass(padded[row : row + 3, column : column + 3])
        spots.append((row + ss - 1, column + fs - 1))
    return spots


def box3(image):
    return ndimage.uniform_filter(image, 3, mode="constant") * 9


class Experiment:
    def __init__(self, args):
        self.args = args
        self.rng = np.random.default_rng(args.seed)
        self.bank = dict(np.load(args.patterns))
        self.gain, self.read_noise = DETECTORS[args.detector]
        self.y, self.x = np.indices((args.size, args.size), dtype="f4") + 0.5 - args.size / 2
        self.radius = np.hypot(self.x, self.y)
        self.water, self.air = (self.radial(self.bank[name]) for name in ("water", "air"))
        self.live = self.radius > BEAMSTOP_PX
        for start in range(250, args.size - 20, 256):
            self.live[start : start + 9] = False
        self.live[:, args.size // 2 + 60 : args.size // 2 + 66] = False
        self.hot = self.rng.integers(args.size, size=(2, 200))
        self.pattern_indices, self.true_spots = np.arange(len(self.bank["cell"])), []
        if args.cell_index is not None:
            self.cell = np.unique(self.bank["cell"], axis=0)[args.cell_index]
            self.pattern_indices = np.flatnonzero((self.bank["cell"] == self.cell).all(1))

    def radial(self, profile):
        return np.interp(self.radius, np.arange(len(profile)), profile).astype("f4")

    def bragg(self):
        """One pattern, scaled so that its 20th brightest spot holds one photon."""
        n = self.pattern_indices[self.rng.integers(len(self.pattern_indices))]
        part = slice(*self.bank["offset"][n : n + 2])
        flat = np.zeros(PATTERN**2, "f4")
        flat[self.bank["index"][part]] = self.bank["value"][part]
        pattern = np.rot90(flat.reshape(PATTERN, PATTERN), self.rng.integers(4))
        if self.args.cell_spread:
            scale, centre = self.rng.normal(1, self.args.cell_spread), (PATTERN - 1) / 2
            pattern = ndimage.affine_transform(pattern, [scale] * 2, centre * (1 - scale), order=1)
        padded = np.pad(pattern, (self.args.size - PATTERN) // 2)
        return ndimage.gaussian_filter(padded, self.rng.uniform(0.4, 0.8))

    def jet_streak(self):
        angle = np.pi / 2 + self.rng.normal(0, 0.08)
        across = self.x * np.sin(angle) - self.y * np.cos(angle)
        profile = np.exp(-0.5 * (across / self.rng.uniform(1, 3)) ** 2)
        fringes = 1 + 0.6 * np.cos(self.radius / self.rng.uniform(1.5, 5))
        decay = np.exp(-self.radius / self.rng.uniform(40, 130))
        return 10 ** self.rng.uniform(1.5, 3) * profile * fringes * decay

    def ice(self):
        grains = np.zeros_like(self.radius)
        rings = np.zeros_like(self.radius)
        strength = 10 ** self.rng.uniform(1, 2.3)
        for d in ICE_RINGS_A:
            r = DISTANCE_MM / PIXEL_MM * np.tan(2 * np.arcsin(WAVELENGTH_A / (2 * d)))
            phi = self.rng.uniform(0, 2 * np.pi, self.rng.integers(2, 25))
            where = np.array([np.sin(phi), np.cos(phi)]) * self.rng.normal(r, 0.7, len(phi))
            rows, columns = np.clip(where + self.args.size / 2, 0, self.args.size - 1).astype(int)
            grains[rows, columns] += self.rng.exponential(strength, len(phi))
            rings += strength / 100 * np.exp(-0.5 * ((self.radius - r) / 1.5) ** 2)
        return rings + ndimage.gaussian_filter(grains, 0.9)

    def shot(self):
        rng, dirty = self.rng, self.args.conditions == "dirty"
        flux = rng.gamma(8, 1 / 8)
        background = flux * (3 * rng.lognormal(0, 0.6) * self.water + 1.5 * self.air)
        jet, ice = dirty and rng.random() < 0.4, dirty and rng.random() < 0.15
        if jet:
            background = background + self.jet_streak()
        if ice:
            background = background + self.ice()
        crystal, signal, visible = rng.random() < self.args.crystal_share, 0.0, 0
        if crystal:
            signal = self.bragg() * self.live * flux * 10 ** rng.uniform(*self.args.log_strength)
            tops = (signal == ndimage.maximum_filter(signal, 3)) & (signal > 0)
            noise = np.sqrt(box3(background + self.read_noise**2)[tops])
            visible = int((box3(signal)[tops] >= 5 * noise).sum())
        self.true_spots.append(find_true_spots(signal, tops) if crystal else [])
        photons = rng.poisson(np.maximum(background + signal, 0)).astype("f4")
        if dirty:  # unmasked hot pixels, half of them flickering, and zingers
            lit = (np.arange(200) < 100) | (rng.random(200) < 0.3)
            photons[tuple(self.hot[:, lit])] += rng.uniform(30, 300, lit.sum())
            for row, column in rng.integers(self.args.size - 3, size=(rng.poisson(3), 2)):
                height, width = rng.integers(1, 3, 2)
                photons[row : row + height, column : column + width] += rng.uniform(30, 500)
        if self.read_noise:
            photons += 1 + self.read_noise * rng.standard_normal(photons.shape, "f4")
        frame = np.clip(np.rint(self.gain * photons), 0, FLAG - 2).astype("u2")
        frame[~self.live] = FLAG
        return frame, (int(crystal), visible, int(jet), int(ice))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="path without a suffix")
    parser.add_argument("--frames", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=PATTERN, help="even, at least 1024")
    parser.add_argument("--detector", choices=DETECTORS, default="counting")
    parser.add_argument("--conditions", choices=("clean", "dirty"), default="clean")
    parser.add_argument("--crystal-share", type=float, default=0.5)
    parser.add_argument(
        "--log-strength", type=float, nargs=2, default=(0.6, 1.7),
        help="log10 range of photons in the 20th brightest spot; the default is weak",
    )
    parser.add_argument("--cell-index", type=int, help="use only this cell of the bank, from 0")
    parser.add_argument(
        "--cell-spread", type=float, default=0.0,
        help="relative standard deviation of each pattern's scale, as from varying cells; try 0.003",
    )
    default_bank = Path(__file__).with_name("nanobragg_patterns.npz")
    parser.add_argument("--patterns", type=Path, default=default_bank)
    args = parser.parse_args()

    experiment, side = Experiment(args), args.size
    with h5py.File(f"{args.out}.cxi", "w") as file, open(f"{args.out}.truth.csv", "w") as table:
        frames = file.create_dataset(
            "entry_1/data_1/data", (args.frames, side, side), "u2",
            chunks=(1, side, side), **hdf5plugin.Bitshuffle(cname="lz4"),
        )
        truth = csv.writer(table)
        truth.writerow(["index", "crystal", "visible_spots", "jet", "ice"])
        for index in range(args.frames):
            frames[index], row = experiment.shot()
            truth.writerow([index, *row])
    Path(f"{args.out}.geom").write_text(
        GEOMETRY.format(
            energy=12398.42 / WAVELENGTH_A, distance=DISTANCE_MM, res=1000 / PIXEL_MM,
            gain=experiment.gain, last=side - 1, corner=-side // 2,
        )
    )
    if args.cell_index is not None:
        Path(f"{args.out}.cell").write_text(format_cell(experiment.cell))
        rows = [(n, *spot) for n, spots in enumerate(experiment.true_spots) for spot in spots]
        np.savetxt(f"{args.out}.spots.csv", rows, "%d,%.2f,%.2f", header="index,ss,fs", comments="")


if __name__ == "__main__":
    main()
