"""The events that a stream decoder returns."""

from dataclasses import dataclass

from hitfinder.detector.setup import Metadata
from hitfinder.frame import Frame

__all__ = ["Event", "SeriesEnd", "SeriesStart", "Train"]


@dataclass(frozen=True, slots=True)
class SeriesStart:
    """Announces `series` and the metadata of its frames."""

    series: str
    metadata: Metadata
    frames: int | None = None  # the announced frame count
    # True if the protocol has no start message, and each decoder generates this event itself
    implied: bool = False


@dataclass(frozen=True, slots=True)
class SeriesEnd:
    """Announces that the sender has finished `series`."""

    series: str


@dataclass(frozen=True, slots=True)
class Train:
    """A numbered message of any number of frames.

    Losses are counted by `number`, not by frame id.
    """

    series: str
    number: int


Event = SeriesStart | Frame | SeriesEnd | Train
