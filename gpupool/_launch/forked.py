"""On Linux, a worker is a fork of a server that has imported torch."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Mapping

from gpupool._launch import interpreter
from gpupool._launch.forkserver import ForkServer, server_for
from gpupool._launch.posix import PosixProcess, output_fd
from gpupool._launch.process import ExitStatus, Notify, posix_exit_status
from gpupool._os import forks, platform
from gpupool._os.ipc import pipe
from gpupool._protocol.worker_fds import STATUS, ForkFds, Preload, WorkerFds

if sys.platform != "linux":
    raise ImportError("this module is for Linux")

_PIDFD_OPEN = 434  # on every architecture; conda's Python has no `os.pidfd_open`


class _ForkedProcess(PosixProcess):
    """A worker that the fork server starts. It is the server's child, so the server reports its id and exit code."""

    exit_status = ExitStatus(None, "died (its fork server had died first, so the signal or exit code is unknown)")

    def __init__(self, server: ForkServer, notify: Notify) -> None:
        self._server: ForkServer | None = server
        super().__init__(notify)

    def _start(self, fds: WorkerFds, theirs: contextlib.ExitStack) -> None:
        assert self._server is not None
        self._status_reader, status_writer = pipe()
        self.sentinel = self._own(self._status_reader)
        theirs.enter_context(status_writer)
        fork_fds = ForkFds(
            lifeline=self._new_lifeline(theirs),
            status=status_writer.fileno(),
            stdout=output_fd(1, theirs),
            stderr=output_fd(2, theirs),
            server=self._server.control.fileno(),
        )
        self._server.request(fds, fork_fds)

    def has_ended(self) -> bool:
        if self._server is None:
            return True
        while (data := self._status_reader.read(STATUS.size)) is not None:
            if not data:
                return self._on_server_death(self._server)
            (number,) = STATUS.unpack(data)
            if self.pid is None:
                self.pid = number
            else:
                self.exit_status = posix_exit_status(number)
                self._is_reaped = True
                return True
        return False

    def _on_server_death(self, server: ForkServer) -> bool:
        """Watch the worker ourselves, since it can outlive the server. Returns whether it counts as ended."""
        server.lost = True
        self._server = None
        if self.pid is None:
            self.startup_error = "the fork server died before it could start a worker", server.read_stderr()
            return True
        fd = platform.c_library().syscall(_PIDFD_OPEN, self.pid, 0)
        if fd < 0:
            self.kill()  # it has ended too, or this kernel cannot watch it
            return True
        self.sentinel = self._own(forks.close_in_forks(io.FileIO(fd)))
        return False

    def close(self) -> None:
        if self.pid is not None and not self._is_reaped:  # so no server has killed its children
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        super().close()
        self._server = None


class Starter:
    """Starts workers through a fork server that suits `environment`, and replaces a server that has died."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._server = server_for(environment)
        self._preload: Preload | None = None

    def preload(self, modules: list[str], environment: Mapping[str, str]) -> None:
        self._preload = Preload(modules, dict(environment), interpreter.absolute_path())
        self._server = self._server.fork(self._preload)

    def start(self, environment: Mapping[str, str], notify: Notify) -> PosixProcess:
        """The worker takes its own `environment` from its first message."""
        if not self._server.is_alive():
            self._server = server_for(self._environment)
            if self._preload is not None:
                self._server = self._server.fork(self._preload)
        return _ForkedProcess(self._server, notify)
