"""The supervisor's handle on the relay process, and the messages between the two."""

import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from hitfinder.config import Config
from hitfinder.errors import HitfinderError, create_error
from hitfinder.transport.channel import MessageChannel
from hitfinder.transport.process import spawn_child

__all__ = [
    "CloseRelay",
    "RelayCommand",
    "RelayFailed",
    "RelayHandle",
    "RelayJob",
    "RelayStatus",
    "RemoveWorker",
    "SaveUndelivered",
    "StartReceiving",
    "StopReceiving",
]


class RelayJob(Struct, tag=True):
    urls: tuple[str, ...]
    config: Config
    directory: Path


class StartReceiving(Struct, tag=True):
    pass


class StopReceiving(Struct, tag=True):
    pass


class RemoveWorker(Struct, tag=True):
    serial: int


class SaveUndelivered(Struct, tag=True):
    """On closing, save the messages that no worker took in rejected/, from `first_index` on."""

    output_directory: Path
    first_index: int


class CloseRelay(Struct, tag=True):
    pass


RelayCommand = (
    RelayJob | StartReceiving | StopReceiving | RemoveWorker | SaveUndelivered | CloseRelay
)


class RelayStatus(Struct, tag=True):
    """The relay's state, which it sends several times a second."""

    hang_up_count: int = 0  # since the relay started
    not_forwarded_count: int = 0  # likewise
    forward_queue_count: int = 0  # messages that wait for the consumer of `live.forward`
    undelivered_count: int = 0  # messages that no worker has acknowledged
    is_drained: bool = False  # it has stopped receiving, and the workers have every message
    has_saved_undelivered: bool = False  # it has completed `SaveUndelivered`


class RelayFailed(Struct, tag=True):
    """The relay has stopped receiving because of an error. It still delivers its queues."""

    message: str
    exit_code: int

    def to_error(self) -> HitfinderError:
        return create_error(self.message, self.exit_code)


class RelayHandle:
    """Spawns the relay for `urls`. It receives nothing until it is sent `StartReceiving`.

    Raises InputError if the relay cannot bind the address of `config.live.forward`.
    """

    def __init__(self, urls: Sequence[str], config: Config) -> None:
        self.status = RelayStatus()
        self.error: HitfinderError | None = None  # the first failure of the process
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="hitfinder-")
        self.directory = Path(self._temporary_directory.name)  # for `SharedMemoryReceiver`
        self._child = spawn_child("hitfinder.transport.relay")
        self._channel = MessageChannel(
            self._child.control_socket.detach(), RelayStatus | RelayFailed
        )
        self._is_connected, self._is_closing = True, False
        self.send(RelayJob(tuple(urls), config, self.directory))
        self._receive_status()
        if self.error:
            self.close()
            raise self.error

    @property
    def is_drained(self) -> bool:
        """True once no further message can reach a worker."""
        return self.status.is_drained or not self._is_connected

    def send(self, command: RelayCommand) -> None:
        with suppress(OSError):  # the process has exited, which `update_status` reports
            self._channel.send(command)

    def update_status(self) -> None:
        """Refresh `status` and `error`, without blocking."""
        while self._is_connected and self._channel.has_message():
            self._receive_status()

    def close(self) -> None:
        """Let the relay finish forwarding, read its final `status`, and reap it."""
        self._is_closing = True
        self.send(CloseRelay())
        while self._is_connected:
            self._receive_status()
        self._channel.close()
        self._child.close()
        self._temporary_directory.cleanup()

    def _receive_status(self) -> None:
        match self._channel.receive_message():
            case RelayStatus() as status:
                self.status = status
            case RelayFailed() as failure:
                self.error = self.error or failure.to_error()
            case None:
                self._handle_exit(self._child.process.wait())

    def _handle_exit(self, exit_code: int) -> None:
        """Count the unforwarded messages, and set `error` unless the relay closed normally."""
        self._is_connected = False
        self.status.not_forwarded_count += self.status.forward_queue_count
        if (exit_code or not self._is_closing) and not self.error:
            cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
            advice = "see the log above"
            if exit_code == -signal.SIGKILL:
                advice = "check whether the machine is out of memory"
            self.error = HitfinderError(f"the relay process died ({cause}); {advice}")
