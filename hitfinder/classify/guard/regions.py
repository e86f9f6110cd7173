"""Growing and measuring the region around a seed. The CPU and the GPU both run this code.

A region is the connected set of lattice points above a fraction of the seed's height. Nothing is
assumed of its shape: a spot's region is bounded, and that of a ring, a jet or an edge is not.
"""

import math
from typing import Any

import numpy as np

from hitfinder.classify.guard import columns as c
from hitfinder.classify.pixels import parameters as p
from hitfinder.classify.pixels.parameters import f32, i64
from hitfinder.classify.pixels.read import read_pixel
from hitfinder.classify.pixels.smoothing import compute_isolation_z, read_smoothed
from hitfinder.classify.pixels.window import compute_significance
from hitfinder.jit import jit_helper, jit_kernel

__all__ = ["PIXEL_SCRATCH_SIZE", "QUEUE_SCRATCH_SIZE", "measure_region", "measure_regions"]

_BASE, _HALF_HEIGHT, _TAIL = range(3)  # contours
_CONTOUR_FRACTION, _CONTOUR_SIGMAS = 0.2, 2.0
# The bright end of a jet is bounded at that contour, but its tail is not at this lower one.
_TAIL_FRACTION, _TAIL_SIGMAS, _MIN_TAIL_LENGTH = 0.02, 2.5, 20
# Limits of a bounded region, in lattice points: 46 pixels across if fine, and 72 if coarse
_MAX_FINE_SPAN, _MAX_COARSE_SPAN = 23, 12
_MAX_FINE_AREA, _MAX_COARSE_AREA = 192, 70
_LATTICE_SIDE = 64  # the seed is at its centre, so a bounded region never reaches its border
_VISITED_WORDS = 2 * _LATTICE_SIDE  # of 32 bits
QUEUE_SCRATCH_SIZE = _VISITED_WORDS + _MAX_FINE_AREA + 8

# The core is the 7 x 7 pixels around the brightest one. A set of them is a word with 8 bits a row.
PIXEL_SCRATCH_SIZE = 64
_CORE_CENTRE = 3 * 8 + 3
_CORE_BITS, _CORE_INTERIOR_BITS = 0x7F7F7F7F7F7F7F, 0x003E3E3E3E3E00
_MAX_SHARP_PIXELS = 9
_MIN_VALLEY, _MAX_VALLEY, _VALLEY_SIGMAS = 0.5, 0.68, 2.2  # of the peak; below the peak


@jit_helper
def _dilate_bits(bits: int, includes_diagonals: bool) -> int:
    across = (bits | bits << 1 | bits >> 1) & _CORE_BITS
    source = across if includes_diagonals else bits
    return (across | source << 8 | source >> 8) & _CORE_BITS


@jit_helper
def _select_connected(pixels: np.ndarray, threshold: float) -> int:
    """Return the core pixels above `threshold` that are connected to the centre."""
    above = i64(0)
    for index in range(7 * 8):
        above |= i64(pixels[index] > threshold) << index
    selected, previous = i64(1) << _CORE_CENTRE, i64(0)
    while selected != previous:
        previous = selected
        selected |= _dilate_bits(selected, True) & above
    return selected


@jit_helper
def _sum_flanks(pixels: np.ndarray, selected: int) -> tuple[float, float, int]:
    """Return the photons inside `selected`, those adjacent to it, and its pixel count."""
    flanks = _dilate_bits(selected, False) & ~selected
    inside, adjacent, pixel_count = f32(1e-6), f32(0), 0
    for index in range(7 * 8):
        inside += pixels[index] * f32(selected >> index & 1)
        adjacent += pixels[index] * f32(flanks >> index & 1)
        pixel_count += selected >> index & 1
    return inside, adjacent, pixel_count


@jit_helper
def _read_excess(frame: Any, row: int, column: int, panel: int, level: float) -> float:
    """Return a pixel's photons above `level`, or 0 if it is masked, flagged or off `panel`."""
    raw, dtype_index, valid_mask, bounds, scale = frame
    is_inside = bounds[panel, 0] <= row < bounds[panel, 1]
    if is_inside and bounds[panel, 2] <= column < bounds[panel, 3] and valid_mask[row, column]:
        value = read_pixel(raw, dtype_index, row * valid_mask.shape[1] + column)
        if scale[p.LOW] <= value <= scale[p.HIGH]:
            return (value - scale[p.OFFSET]) / scale[p.GAIN] - level
    return f32(0)


@jit_helper
def _inspect_core(frame: Any, seed: np.ndarray, pixels: np.ndarray, out: np.ndarray) -> None:
    """Set IS_RESOLVED, SHARP_PIXELS and IS_FAULTY from the unsmoothed pixels around `seed`."""
    row, column, panel = i64(seed[c.SEED_ROW]), i64(seed[c.SEED_COLUMN]), i64(seed[c.SEED_PANEL])
    level, variance = seed[c.SEED_LEVEL], seed[c.SEED_VARIANCE]
    peak, top, left = f32(-1e30), row - 3, column - 3
    for index in range(9):
        y, x = row + index // 3 - 1, column + index % 3 - 1
        value = _read_excess(frame, y, x, panel, level)
        if value > peak:
            peak, top, left = value, y - 3, x - 3
    lowest = f32(0)
    for index in range(7 * 8):
        y, x = top + (index >> 3), left + (index & 7)
        pixels[index] = _read_excess(frame, y, x, panel, level) if index & 7 < 7 else f32(0)
        lowest = min(lowest, pixels[index])

    valley = peak - f32(_VALLEY_SIGMAS) * math.sqrt(max(peak + level, variance))
    is_deep, valley = valley > f32(_MIN_VALLEY) * peak, min(valley, f32(_MAX_VALLEY) * peak)
    out[c.IS_RESOLVED] = is_deep and not _select_connected(pixels, valley) & ~_CORE_INTERIOR_BITS

    # The limits are half of what the narrowest resolved spot (sigma 0.6 pixel) leaves outside
    # 1, 2 and 4 pixels. The second contour is for uneven zingers, which end abruptly further out.
    inside, flanks, pixel_count = _sum_flanks(pixels, _select_connected(pixels, f32(0.45) * peak))
    limit = inside * (f32(0.4) if pixel_count == 1 else f32(0.3 if pixel_count == 2 else 0.1))
    flank_noise = math.sqrt(variance * f32(2 * pixel_count + 2))
    is_sharp = flanks < min(limit, max(f32(3.5) * flank_noise + f32(3), f32(0.06) * inside))
    if not is_sharp and f32(0.15) * peak > f32(3) * math.sqrt(variance) + f32(2):
        selected = _select_connected(pixels, f32(0.15) * peak)
        inside, flanks, pixel_count = _sum_flanks(pixels, selected)
        is_sharp = flanks < f32(0.025) * inside
    out[c.SHARP_PIXELS] = pixel_count * (is_sharp and pixel_count <= _MAX_SHARP_PIXELS)
    if seed[c.SEED_OVERLOADS]:  # the pixels that were read are the rim of a flagged peak
        out[c.IS_RESOLVED] = out[c.SHARP_PIXELS] = 0

    is_bipolar = lowest + level < -max(f32(4) * math.sqrt(variance) + f32(1), peak / f32(50))
    bounds = frame[3][panel]
    is_interior = bounds[0] < top + 3 < bounds[1] - 1 and bounds[2] < left + 3 < bounds[3] - 1
    out[c.IS_FAULTY] = is_bipolar or not is_interior


@jit_helper
def _find_start_point(frame: Any, seed: np.ndarray, step: int) -> tuple[int, int, float]:
    """Return the row, column and height of the highest lattice point next to `seed`."""
    row, column, panel = i64(seed[c.SEED_ROW]), i64(seed[c.SEED_COLUMN]), i64(seed[c.SEED_PANEL])
    reach = i64(step > c.FINE_STEP)  # a coarse seed is only as exact as its tile
    best_row, best_column, height = row, column, f32(-1e30)
    for y in range(row // step - reach, (row + step - 1) // step + reach + 1):
        for x in range(column // step - reach, (column + step - 1) // step + reach + 1):
            value = read_smoothed(frame, y * step, x * step, panel, step, seed[c.SEED_LEVEL])
            if value > height:
                best_row, best_column, height = y * step, x * step, value
    return best_row, best_column, height


@jit_helper
def _grow_region(
    frame: Any, seed: np.ndarray, contour: int, queue: np.ndarray, out: np.ndarray
) -> None:
    """Flood-fill from `seed`. The sums include the lattice points that border the region.

    At the `contour` _TAIL, only IS_BOUNDED is set.
    """
    panel, step, level = i64(seed[c.SEED_PANEL]), i64(seed[c.SEED_STEP]), seed[c.SEED_LEVEL]
    is_fine = step == c.FINE_STEP
    max_span = _MAX_FINE_SPAN if is_fine else _MAX_COARSE_SPAN
    max_area = _MAX_FINE_AREA if is_fine else _MAX_COARSE_AREA
    row, column, height = _find_start_point(frame, seed, step)
    filter_area = f32(3 * step**3) ** 2 / f32(2 * step * step + 1) ** 2  # pixels, for the noise
    sigma = math.sqrt(seed[c.SEED_VARIANCE] / filter_area)
    threshold = max(f32(_CONTOUR_FRACTION) * height, f32(_CONTOUR_SIGMAS) * sigma)
    if contour == _HALF_HEIGHT:
        threshold = max(height / f32(2), threshold)
    elif contour == _TAIL:
        threshold = max(f32(_TAIL_FRACTION) * height, f32(_TAIL_SIGMAS) * sigma, f32(0.4) * level)

    middle = _LATTICE_SIDE // 2
    for index in range(_VISITED_WORDS):
        queue[index] = 0
    point = middle * _LATTICE_SIDE + middle
    queue[point >> 5], queue[_VISITED_WORDS] = 1 << (point & 31), point
    head, tail, point_count, is_bounded = 0, 1, 1, True
    mass, moment_y, moment_x, summit = height, f32(0), f32(0), height
    summit_y = summit_x = min_y = max_y = min_x = max_x = 0
    while head < tail and is_bounded:
        current = i64(queue[_VISITED_WORDS + head])
        head += 1
        for index in range(9):
            point = current + (index // 3 - 1) * _LATTICE_SIDE + index % 3 - 1
            if queue[point >> 5] >> (point & 31) & 1:
                continue
            queue[point >> 5] |= 1 << (point & 31)
            y, x = point // _LATTICE_SIDE - middle, point % _LATTICE_SIDE - middle
            value = read_smoothed(frame, row + y * step, column + x * step, panel, step, level)
            mass, point_count = mass + value, point_count + 1
            moment_y, moment_x = moment_y + value * f32(y), moment_x + value * f32(x)
            if value > threshold:
                queue[_VISITED_WORDS + tail] = point
                tail += 1
                min_y, max_y = min(min_y, y), max(max_y, y)
                min_x, max_x = min(min_x, x), max(max_x, x)
                if value > summit or (value == summit and (y, x) < (summit_y, summit_x)):
                    summit, summit_y, summit_x = value, y, x
        span_squared = (max_y - min_y) ** 2 + (max_x - min_x) ** 2
        is_bounded = tail <= max_area and max(max_y - min_y, max_x - min_x) <= max_span
        is_bounded = is_bounded and (span_squared <= max_span**2 or 2 * tail > max_span**2 // 4)

    out[c.IS_BOUNDED] = is_bounded
    if contour == _TAIL:
        return
    inverse_mass = f32(1) / max(mass, f32(1e-6))
    out[c.SS] = f32(row) + f32(step) * min(
        max(moment_y * inverse_mass, f32(min_y - 1)), f32(max_y + 1)
    )
    out[c.FS] = f32(column) + f32(step) * min(
        max(moment_x * inverse_mass, f32(min_x - 1)), f32(max_x + 1)
    )
    out[c.PHOTONS], out[c.PIXEL_COUNT] = mass * f32(step * step), tail * step * step
    out[c.HEIGHT] = height
    out[c.SUMMIT_ROW], out[c.SUMMIT_COLUMN] = row + summit_y * step, column + summit_x * step
    out[c.MIN_ROW], out[c.MAX_ROW] = row + (min_y - 1) * step, row + (max_y + 1) * step
    out[c.MIN_COLUMN] = column + (min_x - 1) * step
    out[c.MAX_COLUMN] = column + (max_x + 1) * step
    expected = seed[c.SEED_VARIANCE] * f32(point_count * step * step)
    filter_z = compute_significance(height * filter_area, seed[c.SEED_VARIANCE] * filter_area)
    # The region is chosen for its high values, so its sum is biased by about 2 sigma.
    sum_z = compute_significance(out[c.PHOTONS], expected) - f32(2)
    out[c.Z] = max(seed[c.SEED_Z], filter_z if sum_z > 0 else f32(0), sum_z)


@jit_helper
def _needs_contour(seed: np.ndarray, contour: int, region: np.ndarray) -> bool:
    """Return whether `region`, as grown at the earlier contours, must be grown at `contour`."""
    if contour == _BASE:
        return True
    if contour == _HALF_HEIGHT:  # a faint, broad spot's base merges with a curved background
        is_high = region[c.HEIGHT] > f32(0.4) * seed[c.SEED_LEVEL]
        return is_high and seed[c.SEED_STEP] == c.COARSE_STEP and not region[c.IS_BOUNDED]
    rows = region[c.MAX_ROW] - region[c.MIN_ROW]
    columns = region[c.MAX_COLUMN] - region[c.MIN_COLUMN]
    min_length_squared = max(f32(_MIN_TAIL_LENGTH**2), f32(5) * region[c.PIXEL_COUNT])
    return region[c.IS_BOUNDED] > 0 and rows * rows + columns * columns > min_length_squared


@jit_helper
def measure_region(
    frame: Any, seed: np.ndarray, queue: np.ndarray, pixels: np.ndarray, out: np.ndarray
) -> None:
    """Fill the row `out` for `seed`. `queue` (int32) and `pixels` (float32) are scratch space."""
    for contour in range(3):
        if _needs_contour(seed, contour, out):
            _grow_region(frame, seed, contour, queue, out)
    out[c.IS_RESOLVED] = out[c.IS_ISOLATED] = out[c.SHARP_PIXELS] = out[c.IS_FAULTY] = 0
    if seed[c.SEED_STEP] != c.FINE_STEP:
        # The corner of a panel cuts a bounded piece from a broad ring.
        bounds = frame[3][i64(seed[c.SEED_PANEL])]
        is_row_cut = out[c.MIN_ROW] < bounds[0] or out[c.MAX_ROW] >= bounds[1]
        is_column_cut = out[c.MIN_COLUMN] < bounds[2] or out[c.MAX_COLUMN] >= bounds[3]
        out[c.IS_FAULTY] = is_row_cut and is_column_cut
        return
    _inspect_core(frame, seed, pixels, out)
    if not out[c.IS_BOUNDED] or seed[c.SEED_VARIANCE] > f32(2) * seed[c.SEED_LEVEL] + f32(1):
        row, column, panel = seed[c.SEED_ROW], seed[c.SEED_COLUMN], seed[c.SEED_PANEL]
        z = compute_isolation_z(frame, i64(row), i64(column), i64(panel), seed[c.SEED_LEVEL])
        if z > 0:
            out[c.IS_RESOLVED], out[c.IS_ISOLATED], out[c.Z] = 1, 1, max(z, out[c.Z])


@jit_kernel(error_model="numpy", allocates=False)
def measure_regions(
    frame: Any, seeds: np.ndarray, queue: np.ndarray, pixels: np.ndarray, out: np.ndarray
) -> None:
    """Call `measure_region` for each row of `seeds`, on the CPU."""
    for index in range(len(seeds)):
        measure_region(frame, seeds[index], queue, pixels, out[index])
