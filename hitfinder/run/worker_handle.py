"""The supervisor's view of one worker process, and of the deaths of its predecessors."""

import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from hitfinder.run.messages import SupervisorMessage, WorkerCrashed, WorkerMessage
from hitfinder.transport.channel import MessageChannel
from hitfinder.transport.process import ChildProcess

__all__ = ["CrashHistory", "EventQueue", "WorkerExited", "WorkerHandle"]

_CRASH_WINDOW_S = 120
_SIGNAL_EXPIRY_S = 20  # shorter, since the cause of a kill is usually outside the worker


@dataclass(frozen=True)
class WorkerExited:
    """The event that follows a worker's last message."""

    exit_code: int  # negative for a signal
    exception: str = ""  # the type and message of the exception that ended it
    is_hung: bool = False  # the supervisor killed it

    def __str__(self) -> str:
        if self.exception or self.is_hung:
            return self.exception or "it hung"
        if self.exit_code < 0:
            return str(signal.strsignal(-self.exit_code))
        return f"exit code {self.exit_code}"


class WorkerHandle:
    """Puts the messages of `child` on `events`. `index` is reused by the worker's replacement."""

    def __init__(self, index: int, child: ChildProcess, events: "EventQueue") -> None:
        self.index = index
        self.serial = 0  # assigned with its job
        self.batch_size = 0  # reported once the model is loaded
        self.silent_s = 0.0  # since its last message
        self.busy_s = 0.0  # on its current batch
        self.is_hung = False
        self.has_crashed = False  # it is saving its queue before it exits
        self.process = child.process
        self._channel = MessageChannel(child.control_socket.detach(), WorkerMessage)
        self._sender = ThreadPoolExecutor(1)
        threading.Thread(target=self._read_messages, args=[events], daemon=True).start()

    @property
    def is_ready(self) -> bool:
        return self.batch_size > 0

    def send(self, message: SupervisorMessage | bytes) -> None:
        """Queue `message`. This never blocks, even if the worker has stopped reading."""
        with suppress(RuntimeError):  # the worker has exited, and `WorkerExited` is queued
            self._sender.submit(self._channel.send, message)

    def _read_messages(self, events: "EventQueue") -> None:
        """Put each message on `events`. At the end, reap the process and put `WorkerExited`."""
        exception = ""
        try:
            while message := self._channel.receive_message():
                self.silent_s = 0.0
                if isinstance(message, WorkerCrashed):
                    exception = exception or message.exception
                events.put((self, message))
        finally:
            self.process.kill()  # no effect unless it outlived its channel
            exit_code = self.process.wait()
            self._sender.shutdown(cancel_futures=True)
            self._channel.close()
            events.put((self, WorkerExited(exit_code, exception, self.is_hung)))


EventQueue = queue.SimpleQueue[tuple[WorkerHandle, WorkerMessage | WorkerExited]]


@dataclass
class CrashHistory:
    """The deaths of the successive workers with one index. Times are monotonic seconds."""

    recent_times: list[float] = field(default_factory=list)
    consecutive_count: int = 0  # since a frame was last stored
    exception: str = ""  # the latest among those

    @property
    def death_count(self) -> int:
        """The number to compare with `crash_limit`. A slow start must not hide a crash loop."""
        return max(len(self.recent_times), self.consecutive_count)

    def record_death(self, exited: WorkerExited, now: float) -> None:
        """Count the death `exited` at time `now`, and forget those outside the crash window."""
        self.recent_times = [t for t in self.recent_times if now - t <= _CRASH_WINDOW_S] + [now]
        self.consecutive_count += 1
        self.exception = exited.exception or self.exception

    def record_stored_frame(self) -> None:
        """End the run of consecutive deaths: the current worker has proved that it works."""
        self.consecutive_count, self.exception = 0, ""

    def is_failing(self, now: float) -> bool:
        """Return True if the replacement is likely to die too. One external kill is no evidence.

        The state expires, because a detector that waits for readiness sends no frame to clear it.
        """
        if not self.exception and self.consecutive_count < 2:
            return False
        expiry_s = _CRASH_WINDOW_S if self.exception else _SIGNAL_EXPIRY_S
        return now - self.recent_times[-1] <= expiry_s
