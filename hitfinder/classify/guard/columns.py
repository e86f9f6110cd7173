"""Column indices of the float32 tables that the guard's kernels exchange."""

# A seed is a position from which a region is grown.
SEED_COLUMN_COUNT = 9
(
    SEED_ROW,
    SEED_COLUMN,
    SEED_PANEL,
    SEED_STEP,  # of the lattice, in pixels
    SEED_LEVEL,  # the background, in photons a pixel
    SEED_VARIANCE,
    SEED_Z,  # the remaining columns are those of a candidate, and 0 for a coarse seed
    SEED_STREAK_Z,
    SEED_OVERLOADS,
) = range(SEED_COLUMN_COUNT)
FINE_STEP, COARSE_STEP = 2, 6

REGION_COLUMN_COUNT = 17
(
    SS,  # centroid
    FS,
    PHOTONS,  # above the background
    PIXEL_COUNT,
    Z,  # significance, in sigmas
    HEIGHT,  # of the smoothed frame above the background, at the seed
    SUMMIT_ROW,  # the highest lattice point: seeds of one region share it
    SUMMIT_COLUMN,
    MIN_ROW,  # bounding box
    MAX_ROW,
    MIN_COLUMN,
    MAX_COLUMN,
    IS_BOUNDED,  # the region ends in every direction
    IS_RESOLVED,  # a deep valley surrounds the seed, whatever its region is connected to
    IS_ISOLATED,  # the seed is far above everything 3 pixels away
    SHARP_PIXELS,  # the number of bright pixels if they have no flanks, and otherwise 0
    IS_FAULTY,  # cut by the edge of its panel, or next to one far below zero photons
) = range(REGION_COLUMN_COUNT)
