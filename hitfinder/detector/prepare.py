"""Converts a received frame to the image that is classified."""

from dataclasses import dataclass, replace

import numpy as np

from hitfinder import codec
from hitfinder.detector.frame_correction import correct_frame
from hitfinder.detector.setup import CORRECTED_CHANNEL, MASK_CHANNEL, Setup, get_fill_value
from hitfinder.errors import CorruptError
from hitfinder.frame import Frame, Image

__all__ = ["PreparedFrame", "prepare_frame"]


@dataclass(frozen=True, slots=True)
class PreparedFrame:
    """The result of `prepare_frame`."""

    image: Image  # the classifier's input
    frame: Frame  # the frame to store: the received channels, and any corrected pixels
    unclassifiable_reason: str = ""  # if not empty, `image` must not be classified


def prepare_frame(frame: Frame, setup: Setup) -> PreparedFrame:
    """Return the image to classify for `frame`, and the frame to store.

    A raw frame is corrected with `setup.correction`, and pixels marked in the frame's mask channel
    are set to the fill value. `frame` is not modified. Raises CorruptError if it cannot be decoded
    or does not have `setup.shape`.
    """
    image, mask = frame.image, frame.channels.get(MASK_CHANNEL)
    mask = None if mask is image else mask
    if setup.unjudgeable or not (setup.correction or mask):
        return PreparedFrame(image, frame, setup.unjudgeable)
    if image.shape != setup.shape:
        raise CorruptError(f"the frame has shape {image.shape}, but its series has {setup.shape}")
    pixels = (
        correct_frame(frame, setup.correction) if setup.correction else codec.decode(image).copy()
    )
    if isinstance(pixels, str):
        return PreparedFrame(image, frame, pixels)
    if mask and mask.shape == image.shape:
        np.copyto(
            pixels, pixels.dtype.type(get_fill_value(pixels.dtype)), where=codec.decode(mask) != 0
        )
    prepared_image = Image.from_array(pixels)
    if setup.correction:
        frame = replace(frame, channels={**frame.channels, CORRECTED_CHANNEL: prepared_image})
    return PreparedFrame(prepared_image, frame)
