"""The kinds of feature. The guard counts the first three, which nothing explains."""

from enum import IntEnum

__all__ = ["ROW_SPACING", "Kind"]

ROW_SPACING = 7.5  # pixels; the spots of a close row are nearer, and the fringes of a jet further


class Kind(IntEnum):
    SPOT = 0  # unexplained, with flanks
    SHARP = 1  # unexplained, a few pixels without flanks: a zinger, or a very small spot
    POINT = 2  # unexplained, one pixel: a faulty pixel, a zinger, or a spot inside it
    WEAK = 3  # not significant
    RIDGE = 4  # on something continuous: a ring, a jet, an edge or a faulty line
    RING = 5  # at one radius with others around the beam
    STREAK = 6  # on one ray from the beam with others
    PART = 7  # of another feature
    FAULT = 8  # on a panel's outermost pixels, or next to a pixel far below zero photons
    RECURRENT = 9  # at the same position in many frames
