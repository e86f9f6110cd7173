"""Deciding whether a stream's decoding failures are isolated, or show a wrong configuration."""

from collections import Counter
from collections.abc import Iterable
from math import inf

from hitfinder.errors import InputError
from hitfinder.frame import Verdict
from hitfinder.store.rows import Row

__all__ = ["StreamHealth"]

_MAX_FAILURES = 100
_MAX_OTHER_PROTOCOL_MESSAGES = 3
_MIN_FAILURES, _GRACE_PERIOD_S = 10, 5.0
_FAILURE_EXPIRY_S = 10.0


class StreamHealth:
    """Counts the failures since the last decoded frame. Times are monotonic seconds.

    Only a stream that has never decoded ends the run. One that fails later was configured
    correctly, and stopping would make its source drop the frames that follow the damage.
    """

    def __init__(self, protocol_name: str, socket_type: str) -> None:
        self._protocol_name = protocol_name
        self._socket_type = socket_type
        self._has_decoded = False
        self._failure_count = 0
        self._corrupt_image_count = 0  # failures that were parsed, and so had been queued
        self._first_failure_time = inf
        self._last_failure_time = -inf
        self._last_reason = ""
        self._other_protocols: Counter[str] = Counter()

    def record_rows(self, rows: Iterable[Row], now: float) -> None:
        """Count the corrupt `rows` as failures at time `now`. Any other row resets the count."""
        for row in rows:
            if row.verdict == Verdict.CORRUPT:
                self._record_failures(1, now)
                self._corrupt_image_count += bool(row.event)
                self._last_reason = row.reason
            else:
                self._has_decoded, self._failure_count = True, 0

    def record_hang_ups(self, count: int, now: float) -> None:
        """Record `count` connections that ZeroMQ closed, as it does for a wrong socket type."""
        if count:
            self._record_failures(count, now)

    def record_other_protocol(self, name: str) -> None:
        """Record a message that failed to decode, but that the protocol `name` decodes."""
        self._other_protocols[name] += 1

    def is_failing(self, now: float) -> bool:
        """Return True while nothing but failures is arriving."""
        is_recent = now - self._last_failure_time < _FAILURE_EXPIRY_S
        return is_recent and self._failure_count >= _MIN_FAILURES

    def get_fatal_error(self, now: float, queued_count: int) -> InputError | None:
        """Return the error that ends the run, if any. `queued_count` frames may yet decode."""
        if self._has_decoded or (queued_count and self._corrupt_image_count < _MAX_FAILURES):
            return None
        is_overdue = now - self._first_failure_time > _GRACE_PERIOD_S
        if (
            self._other_protocols.total() >= _MAX_OTHER_PROTOCOL_MESSAGES
            or (self._last_reason and self._failure_count >= _MAX_FAILURES)
            or (is_overdue and (self._other_protocols or self._failure_count >= _MIN_FAILURES))
        ):
            return InputError(self._format_error())
        return None

    def _record_failures(self, count: int, now: float) -> None:
        self._failure_count += count
        self._first_failure_time = min(self._first_failure_time, now)
        self._last_failure_time = now

    def _format_error(self) -> str:
        """Return the message for a stream that never decoded, with the likeliest remedy."""
        if not self._last_reason:
            return (
                f"the source closed {self._failure_count} connections of the "
                f"{self._socket_type.upper()} socket of --protocol {self._protocol_name} and "
                "delivered no frame; check --protocol, --socket and live.message_mb (DECTRIS "
                "and lclstreamer senders usually need pull, sls needs sub, and karabo req)"
            )
        advice = "check --protocol, and the detector's compression and stream format"
        if self._other_protocols:
            ((likely_name, _),) = self._other_protocols.most_common(1)
            advice = f"the stream looks like {likely_name}, so use --protocol {likely_name}"
        return (
            f"no frame could be decoded as {self._protocol_name} (last: {self._last_reason}); "
            f"{advice}; the messages are saved in rejected/"
        )
