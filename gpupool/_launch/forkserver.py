"""The caller's end of the fork server. There is one at a time, and it stays until the caller ends."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping

from gpupool._internals import of_python
from gpupool._launch import interpreter
from gpupool._os import forks, platform
from gpupool._os.memory import system
from gpupool._protocol.worker_fds import ForkFds, WorkerFds

if sys.platform != "linux":
    raise ImportError("this module is for Linux")

# Variables that Python, torch or their libraries read when they load, so that a fork cannot change them.
_READ_AT_IMPORT = (
    "PYTHON", "LD_", "MALLOC_", "LC_", "LANG", "TORCH", "PYTORCH_", "ATEN_", "CUDA_LAUNCH_BLOCKING", "NPY_", "NUMPY_",
    "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_",
)  # fmt: skip
# Libraries set these in the caller as they load. No server is worth starting for them.
_SET_BY_LIBRARIES = ("TORCHINDUCTOR_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")


def _settings(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that a pool must share with a fork server in order to use it."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_READ_AT_IMPORT) and name not in _SET_BY_LIBRARIES
    }


class ForkServer:
    """Starts a fork server, and asks it for workers. Once this is dropped, the server ends with its last worker."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.settings = _settings(environment)
        # Set by a worker's process that has seen the server die.
        self.lost = False
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        forks.close_in_forks(self._control).setblocking(True)
        self._log = forks.close_in_forks(system.nameless_file("fork server log"))
        weakref.finalize(self, self._control.close)
        weakref.finalize(self, self._log.close)
        with theirs:
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    *of_python.interpreter_flags(),
                    "-c",
                    interpreter.program("forkserver", (theirs.fileno(),)),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        _processes.append(self._process)

    def is_alive(self) -> bool:
        return not self.lost and self._process.poll() is None

    def request(self, fds: WorkerFds, fork_fds: ForkFds) -> None:
        """Ask for a worker, without waiting. If the server is dead, the status pipe ends with nothing on it."""
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._control, [b"w"], fds + fork_fds)

    def read_stderr(self) -> str:
        return os.pread(self._log.fileno(), 1 << 16, 0).decode(errors="replace")


_current: ForkServer | None = None
_processes: list[subprocess.Popen[bytes]] = []


def server_for(environment: Mapping[str, str]) -> ForkServer:
    """The current server, or a new one if that has died or was started under other settings."""
    global _current
    with forks.lock:
        if _current is None or not _current.is_alive() or _current.settings != _settings(environment):
            _processes[:] = [process for process in _processes if process.poll() is None]
            _current = ForkServer(environment)
        return _current


def _forget_servers() -> None:
    """In a fork of the caller: the servers are its parent's."""
    global _current
    for process in _processes:
        process.returncode = 0  # not this process's child, so not its to warn about
    _current = None
    _processes.clear()


@atexit.register
def _end_servers() -> None:
    """Pools have been shut down by now."""
    for process in _processes:
        process.kill()
        process.wait()


platform.at_fork(after_in_child=_forget_servers)
