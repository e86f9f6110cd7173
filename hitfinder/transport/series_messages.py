"""Messages about a series. They pass between workers, the supervisor and other daemons.

Tags and field names are part of `.hitfinder/start` and of the protocol between daemons.
"""

from msgspec import Struct

from hitfinder.sources.events import SeriesEnd, SeriesStart

__all__ = ["EventsReceived", "SeriesEnded", "SeriesStarted"]


class SeriesStarted(Struct, tag="Started"):
    start: SeriesStart
    token: str  # equal in a duplicate of this message; different if the series starts again


class SeriesEnded(Struct, tag="Ended"):
    end: SeriesEnd


class EventsReceived(Struct, tag="Ids"):
    series: str
    events: list[str]
