"""Child processes with a control socket. Imports nothing slow, so a run can spawn them first."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

__all__ = [
    "SINGLE_THREAD_ENVIRONMENT",
    "ChildProcess",
    "count_available_cores",
    "exit_with_parent",
    "spawn_child",
]

# The workers provide the parallelism. Thread pools inside them would compete for the same cores.
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"
)
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class ChildProcess:
    process: subprocess.Popen[bytes]
    control_socket: socket.socket  # the parent's end

    def close(self) -> None:
        """Kill the process if it still runs, and wait for it."""
        self.process.kill()
        self.process.wait()
        self.control_socket.close()


def count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def spawn_child(module_name: str) -> ChildProcess:
    """Run `python -m module_name DESCRIPTOR`, where DESCRIPTOR is the child's control socket."""
    parent_socket, child_socket = socket.socketpair()
    # The child inherits the signal mask, so only the parent acts on a signal to the process group.
    blocked_signals = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked_signals)
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module_name, str(child_socket.fileno())],
            pass_fds=[child_socket.fileno()],
            stdin=subprocess.DEVNULL,
            env=os.environ | SINGLE_THREAD_ENVIRONMENT,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        child_socket.close()
    return ChildProcess(process, parent_socket)


def exit_with_parent() -> None:
    """Have Linux kill this process when its parent exits, even if this process hangs."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
