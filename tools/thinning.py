"""Compare hitfinder's defaults with tuned peakfinder8 on progressively weakened real hits.

Each photon of a hit is kept with probability `strength`, and each photon of a blank from the same
scan with probability 1 - `strength`, so the spots weaken over a constant background. peakfinder8
gets its best settings for each hit, and the lowest peak count that keeps none of the blanks. Two
blanks are too few to estimate that count, so more are made by mixing their photons equally.

    python tools/thinning.py HITS.h5 BLANKS.h5 --beam FS SS

Both files hold photon counts at /data. peakfinder8: `pip install --no-deps ondamonitor`.
"""

import argparse
from itertools import cycle

import h5py
import hdf5plugin  # noqa: F401  (registers the filters)
import numpy as np
from om.algorithms._crystallography import peakfinder_8

import hitfinder

STRENGTHS = 2.0 ** -np.arange(6, 13, 0.5)
# (minimum SNR, minimum pixel count)
PEAKFINDER8_SETTINGS = [
    (6, 2),
    (5, 2),
    (4.5, 2),
    (4.5, 3),
    (4, 3),
    (3.5, 3),
    (4, 4),
    (3.5, 4),
    (3.5, 5),
]


def count_peaks(frame, radius):
    """Return the peak count of `frame` for each of PEAKFINDER8_SETTINGS.

    `radius` is each pixel's distance from the beam.
    """
    rows, columns = frame.shape
    is_good, pixels = (frame >= 0).astype("i1"), frame.astype("f4")
    layout = (0, None, None, 0, columns, rows, 1, 1, 0.0)
    peak_lists = (
        peakfinder_8(2048, pixels, is_good, radius, *layout, float(snr), min_pixels, 200, 3)
        for snr, min_pixels in PEAKFINDER8_SETTINGS
    )
    return np.array([len(peaks[0]) for peaks in peak_lists])


def thin_photons(rng, hit, blank, strength):
    """Return a frame with the share `strength` of the photons of `hit`, and the rest of `blank`."""
    photons = rng.binomial(hit.clip(0), strength) + rng.binomial(blank.clip(0), 1 - strength)
    return np.where((hit < 0) | (blank < 0), -1, photons).astype("i4")


def find_min_strength(kept_shares):
    """Return the lowest strength down to which over half of the trials were kept, or NaN.

    `kept_shares` has a row for each of STRENGTHS tried. The result has a value for each column.
    """
    step_count = np.cumprod(np.asarray(kept_shares) > 0.5, axis=0).sum(0)
    return np.array([np.nan, *STRENGTHS])[step_count]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("hits")
    parser.add_argument("blanks")
    parser.add_argument("--beam", type=float, nargs=2, required=True, help="FS SS, for peakfinder8")
    parser.add_argument("--trials", type=int, default=6, help="trials at each strength")
    parser.add_argument("--mixtures", type=int, default=20, help="blanks to make")
    args = parser.parse_args()
    with h5py.File(args.hits) as hit_file, h5py.File(args.blanks) as blank_file:
        hits, blanks = hit_file["data"][:], blank_file["data"][:]
    ss, fs = np.indices(blanks.shape[1:])
    radius = np.hypot(fs - args.beam[0], ss - args.beam[1]).astype("f4")

    rng = np.random.default_rng(0)
    blanks = [*blanks, *(thin_photons(rng, *blanks[:2], 0.5) for _ in range(args.mixtures))]
    kept_count = sum(hitfinder.judge(blank).verdict != "miss" for blank in blanks)
    print(f"hitfinder keeps {kept_count} of {len(blanks)} blanks")
    max_blank_peaks = np.max([count_peaks(blank, radius) for blank in blanks], axis=0)
    for hit_index, hit in enumerate(hits):
        hitfinder_shares, peer_shares, backgrounds = [], [], cycle(blanks)
        for strength in STRENGTHS:
            frames = [
                thin_photons(rng, hit, next(backgrounds), strength) for _ in range(args.trials)
            ]
            hitfinder_shares.append(
                np.mean([hitfinder.judge(frame).verdict != "miss" for frame in frames])
            )
            peer_shares.append(
                np.mean([count_peaks(frame, radius) > max_blank_peaks for frame in frames], axis=0)
            )
            if hitfinder_shares[-1] <= 0.5 and peer_shares[-1].max() <= 0.5:
                break
        peer_strengths = find_min_strength(peer_shares)
        best_index = int(np.nanargmin(peer_strengths))
        snr, min_pixels = PEAKFINDER8_SETTINGS[best_index]
        print(
            f"hit {hit_index}: hitfinder keeps it down to "
            f"{find_min_strength(hitfinder_shares):.3%} of its photons, "
            f"and peakfinder8 down to {peer_strengths[best_index]:.3%} "
            f"(SNR {snr}, {min_pixels} pixels, {max_blank_peaks[best_index] + 1} peaks)"
        )


if __name__ == "__main__":
    main()
