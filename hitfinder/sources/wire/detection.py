"""Identifying the protocol of a message that the configured one cannot decode."""

from collections.abc import Sequence
from contextlib import suppress

from hitfinder.sources.wire import PROTOCOLS, create_protocol
from hitfinder.sources.wire.base import BytesLike

__all__ = ["detect_protocol"]


def detect_protocol(parts: Sequence[BytesLike]) -> str | None:
    """Return the name of the first protocol that decodes the message `parts` into any event."""
    for name in PROTOCOLS:
        with suppress(Exception):  # a guess must not fail, even on a decoder's own bug
            if create_protocol(name).decode(parts):
                return name
    return None
