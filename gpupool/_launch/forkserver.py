"""The caller's end of the fork server. There is one at a time, and it stays until the caller ends.

A pool that preloads modules has a fork of that server to itself.
"""

import atexit
import contextlib
import os
import pickle
import select
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping
from typing import TypeVar

from gpupool._internals import of_python
from gpupool._launch import interpreter
from gpupool._os import forks, platform, processes
from gpupool._os.ipc import pipe
from gpupool._os.memory import system
from gpupool._protocol.worker_fds import NEW_SERVER, NEW_WORKER, ForkFds, Preload, WorkerFds

if sys.platform != "linux":
    raise ImportError("this module is for Linux")

_C = TypeVar("_C", bound=forks.Closable)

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


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    theirs.setblocking(True)
    return ours, theirs


class ForkServer:
    """Asks a fork server for workers. Once this is dropped, the server ends with its last worker."""

    def __init__(self, control: socket.socket, environment: Mapping[str, str]) -> None:
        self.settings = _settings(environment)
        # Set by a worker's process that has seen the server die.
        self.lost = False
        self.control = self._own(control)
        control.setblocking(True)
        self._log = self._own(system.nameless_file("fork server log"))

    def _own(self, resource: _C) -> _C:
        weakref.finalize(self, resource.close)
        return forks.close_in_forks(resource)

    @classmethod
    def start(cls, environment: Mapping[str, str]) -> "ForkServer":
        """As a new interpreter."""
        ours, theirs = _socket_pair()
        with theirs:
            server = cls(ours, environment)
            program = interpreter.program("forkserver", (theirs.fileno(),))
            process = subprocess.Popen(
                [sys.executable, *of_python.interpreter_flags(), "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=server._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        _processes.append(process)
        processes.launched[process.pid] = process
        return server

    def fork(self, preload: Preload) -> "ForkServer":
        """Another server, without waiting for it. It is killed when it is dropped."""
        with forks.lock, contextlib.ExitStack() as stack:
            ours, theirs = _socket_pair()
            stack.enter_context(theirs)
            server = ForkServer(ours, preload.environment)
            ours.sendall(pickle.dumps(preload))
            lifeline, our_lifeline = pipe()
            our_status, status = pipe()
            server._own(our_lifeline)
            server._own(our_status)
            log = server._log.fileno()
            fds = ForkFds(
                stack.enter_context(lifeline).fileno(),
                stack.enter_context(status).fileno(),
                log,
                log,
                self.control.fileno(),
            )
            self._send(NEW_SERVER, (theirs.fileno(), *fds))
        return server

    def is_alive(self) -> bool:
        """It never writes, so there is something to read only at its end."""
        poller = select.poll()
        poller.register(self.control, select.POLLIN)
        return not self.lost and not poller.poll(0)

    def request(self, fds: WorkerFds, fork_fds: ForkFds) -> None:
        """Ask for a worker, without waiting. If the server is dead, the status pipe ends with nothing on it."""
        self._send(NEW_WORKER, fds + fork_fds)

    def _send(self, request: bytes, fds: tuple[int, ...]) -> None:
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self.control, [request], fds)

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
            _current = ForkServer.start(environment)
        return _current


def inherit(fd: int) -> None:
    """In a new worker: its own server is the current one."""
    global _current
    _current = ForkServer(socket.socket(fileno=fd), os.environ)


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
