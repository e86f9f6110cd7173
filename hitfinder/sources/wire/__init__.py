"""Stream protocols, which convert between message parts and events."""

from hitfinder.config.detector import InputSettings
from hitfinder.errors import InputError
from hitfinder.sources.wire.base import StreamProtocol
from hitfinder.sources.wire.dectris_v1 import DectrisV1
from hitfinder.sources.wire.dectris_v2 import DectrisV2
from hitfinder.sources.wire.karabo import Karabo
from hitfinder.sources.wire.lclstreamer import LclStreamer
from hitfinder.sources.wire.sls import Sls

__all__ = ["PROTOCOLS", "StreamProtocol", "create_protocol"]

_PROTOCOL_CLASSES: tuple[type[StreamProtocol], ...] = (
    DectrisV2,
    DectrisV1,
    Karabo,
    Sls,
    LclStreamer,
)
PROTOCOLS = {protocol_class.name: protocol_class for protocol_class in _PROTOCOL_CLASSES}


def create_protocol(name: str, settings: InputSettings | None = None) -> StreamProtocol:
    """Return a new instance of the protocol `name`. Raise InputError if `name` is unknown."""
    if name not in PROTOCOLS:
        raise InputError(f"there is no protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name](settings or InputSettings())
