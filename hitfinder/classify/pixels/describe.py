"""Extraction of a candidate's patch and measurements, shared by the CPU and the GPU."""

import math
from typing import Any

import numpy as np

from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.maxima import (
    apply_broad_filter,
    apply_narrow_filter,
    compute_broad_z,
    compute_narrow_z,
)
from hitfinder.classify.pixels.parameters import PATCH, WINDOW, f32
from hitfinder.classify.pixels.read import read_pixel
from hitfinder.classify.pixels.window import (
    OVERLOAD,
    STATE_OFFSET,
    VALID,
    WORK_OFFSET,
    load_background_subtracted,
)
from hitfinder.jit import jit_helper

__all__ = ["describe_candidate"]

_HALF_WINDOW = WINDOW // 2
_CENTRE = _HALF_WINDOW * WINDOW + _HALF_WINDOW
_APERTURE_COUNT = 7  # apertures have a radius of 0.5, 1.5 ... 6.5 pixels
_RIDGE_SAMPLES = 20  # samples on each side of a candidate, along its ring and along its radius
_MIN_RIDGE_SIGMA = 5.0  # fainter candidates are mostly noise, and not worth the cache misses


@jit_helper
def _integrate_aperture(scratch: np.ndarray, variance: float, out: np.ndarray) -> int:
    """Integrate the spot in `scratch` over the circle of highest SNR, and return its radius.

    Write PHOTONS, SNR and PIXELS to `out`. `variance` is that of one background pixel.
    """
    sums, counts = WORK_OFFSET, WORK_OFFSET + _APERTURE_COUNT
    for i in range(2 * _APERTURE_COUNT):
        scratch[WORK_OFFSET + i] = 0
    for y in range(1 - _APERTURE_COUNT, _APERTURE_COUNT):
        for x in range(1 - _APERTURE_COUNT, _APERTURE_COUNT):
            ring = int(math.sqrt(f32(y * y + x * x)) + f32(0.5))
            if ring < _APERTURE_COUNT:
                i = _CENTRE + y * WINDOW + x
                scratch[sums + ring] += scratch[i]
                scratch[counts + ring] += min(scratch[STATE_OFFSET + i], f32(VALID))
    best_radius, best_snr = 1, f32(-1e30)
    for ring in range(1, _APERTURE_COUNT):
        scratch[sums + ring] += scratch[sums + ring - 1]
        scratch[counts + ring] += scratch[counts + ring - 1]
        snr = scratch[sums + ring] / math.sqrt(variance * max(scratch[counts + ring], f32(1)))
        if snr <= best_snr:  # a larger circle could only gain from a neighbour
            break
        best_radius, best_snr = ring, snr
    outer_radius = min(
        best_radius + 1, _APERTURE_COUNT - 1
    )  # the best circle leaves out a spot's flanks
    out[p.PHOTONS] = scratch[sums + outer_radius]
    out[p.SNR] = best_snr
    out[p.PIXELS] = scratch[counts + best_radius]
    return best_radius


@jit_helper
def _find_centroid(scratch: np.ndarray, radius: int) -> tuple[float, float]:
    """Return the (ss, fs) offset from the window centre of the spot of `radius` in `scratch`.

    It is the centre of mass under a smooth weight, which is re-centred iteratively.
    """
    extent = min(radius + 2, _HALF_WINDOW - 1)
    falloff = f32(1) / (f32(radius) + f32(1.7)) ** 2
    centre_y = centre_x = f32(0)
    for _ in range(4):
        mass = moment_y = moment_x = f32(0)
        for y in range(-extent, extent + 1):
            for x in range(-extent, extent + 1):
                dy, dx = f32(y) - centre_y, f32(x) - centre_x
                weight = max(f32(1) - (dy * dy + dx * dx) * falloff, f32(0))
                value = weight * weight * scratch[np.uint64(_CENTRE + y * WINDOW + x)]
                mass += value
                moment_y += value * dy
                moment_x += value * dx
        if mass <= 0:
            break
        centre_y = min(max(centre_y + f32(1.2) * moment_y / mass, f32(-2)), f32(2))
        centre_x = min(max(centre_x + f32(1.2) * moment_x / mass, f32(-2)), f32(2))
    return centre_y, centre_x


@jit_helper
def _read_photons(frame: Any, panel: int, ss: float, fs: float) -> float:
    """Return the photons in the pixel nearest (`ss`, `fs`), or NaN if invalid or off `panel`."""
    raw, dtype_index, valid_mask, bounds, scale = frame
    row, column = math.floor(ss + f32(0.5)), math.floor(fs + f32(0.5))
    inside = bounds[panel, 0] <= row < bounds[panel, 1]
    if inside and bounds[panel, 2] <= column < bounds[panel, 3] and valid_mask[row, column]:
        value = read_pixel(raw, dtype_index, row * valid_mask.shape[1] + column)
        if scale[p.LOW] <= value <= scale[p.HIGH]:
            return (value - scale[p.OFFSET]) / scale[p.GAIN]
    return f32(math.nan)


@jit_helper
def _compute_cos_sin(angle: float) -> tuple[float, float]:
    """Return the cosine and sine of `angle`, up to 4 rad, by series: the GPU has no libm."""
    cos, sin, term, n = 0.0, 0.0, 1.0, 0
    while abs(term) > 1e-12:
        cos += term
        term *= angle / (n + 1)
        sin += term
        term *= -angle / (n + 2)
        n += 2
    return f32(cos), f32(sin)


@jit_helper
def _measure_ridge(
    frame: Any, panel: int, beam: np.ndarray, out: np.ndarray, along_ring: bool
) -> float:
    """Return the significance, in sigmas, of a ridge through the candidate at `out[SS], out[FS]`.

    The ridge is the ring around `beam` if `along_ring`, and otherwise the radial line. It is
    compared with pixels on both sides of it, excluding the spot itself.
    """
    offset_ss, offset_fs = out[p.SS] - beam[0], out[p.FS] - beam[1]
    radius = max(math.sqrt(offset_ss * offset_ss + offset_fs * offset_fs), f32(1))
    cos, sin = _compute_cos_sin(f32(4) / radius if along_ring else f32(0))
    excess, sample_count = f32(0), 0
    for direction in (f32(-1), f32(1)):
        y, x = offset_ss / radius, offset_fs / radius
        for step in range(1, _RIDGE_SAMPLES + 2):
            y, x = y * cos - x * sin * direction, x * cos + y * sin * direction
            if step == 1:  # still on the spot
                continue
            distance = radius if along_ring else radius + direction * f32(3 * step + 2)
            ss, fs = beam[0] + distance * y, beam[1] + distance * x
            dy, dx = (f32(5) * y, f32(5) * x) if along_ring else (f32(8) * x, f32(-8) * y)
            flanks = _read_photons(frame, panel, ss + dy, fs + dx)
            flanks += _read_photons(frame, panel, ss - dy, fs - dx)
            ridge = _read_photons(frame, panel, ss, fs) - flanks / f32(2)
            if not math.isnan(ridge):  # clipped, so that a row of spots is no ridge
                noise = math.sqrt(f32(1.5) * max(flanks / f32(2), f32(0.5)))
                excess += min(max(ridge / noise, f32(-3)), f32(3))
                sample_count += 1
    return excess / math.sqrt(f32(sample_count + 1))


@jit_helper
def describe_candidate(
    frame: Any,
    candidate: np.ndarray,
    beams: np.ndarray,
    scratch: np.ndarray,
    patch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the measurements of `candidate` in `frame` to `out`, and its pixels to `patch`.

    `patch[y, x]` is (sigmas above the background, state); the state is 0 for a valid pixel, -1 for
    a masked one and 1 for an overload. `beams` holds the beam's (ss, fs) for each panel.
    """
    row, column, panel = candidate[p.ROW], candidate[p.COLUMN], candidate[p.PANEL]
    background, variance, measured_variance = load_background_subtracted(
        frame, row - _HALF_WINDOW, column - _HALF_WINDOW, panel, scratch
    )
    inverse_sigma = f32(1) / math.sqrt(variance + f32(p.PATCH_FLOOR))
    for y in range(PATCH):
        for x in range(PATCH):
            index = np.uint64((y + 1) * WINDOW + x + 1)
            patch[y, x, 0] = scratch[index] * inverse_sigma
            patch[y, x, 1] = scratch[np.uint64(STATE_OFFSET) + index] - f32(VALID)
    out[p.VARIANCE], out[p.BACKGROUND] = variance, background
    out[p.ROUGHNESS] = (measured_variance + f32(0.1)) / (max(background, f32(0)) + f32(0.1))
    out[p.NARROW_Z] = compute_narrow_z(apply_narrow_filter(scratch, _CENTRE), variance)
    out[p.BROAD_Z] = compute_broad_z(apply_broad_filter(scratch, _CENTRE), variance)

    radius = _integrate_aperture(scratch, variance, out)
    offset_ss, offset_fs = _find_centroid(scratch, radius)
    out[p.SS], out[p.FS] = f32(row) + offset_ss, f32(column) + offset_fs
    max_photons, overload_count = f32(0), 0
    for y in range(-radius, radius + 1):
        for i in range(_CENTRE + y * WINDOW - radius, _CENTRE + y * WINDOW + radius + 1):
            max_photons = max(max_photons, scratch[i])
            overload_count += scratch[STATE_OFFSET + i] == OVERLOAD
    out[p.MAXIMUM], out[p.OVERLOADS] = max_photons + background, overload_count

    is_significant = max(out[p.NARROW_Z], out[p.BROAD_Z]) >= _MIN_RIDGE_SIGMA
    out[p.RING_Z] = _measure_ridge(frame, panel, beams[panel], out, True) if is_significant else 0
    out[p.STREAK_Z] = (
        _measure_ridge(frame, panel, beams[panel], out, False) if is_significant else 0
    )
