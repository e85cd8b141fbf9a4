"""On Linux, a worker is a fork of a server that has imported torch."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Mapping

from gpupool._launch.forkserver import ForkServer, server_for
from gpupool._launch.posix import PosixProcess, output
from gpupool._launch.process import ExitStatus, Notify, posix_exit_status
from gpupool._os import forks, platform
from gpupool._os.ipc import pipe
from gpupool._protocol.worker_fds import STATUS, ForkFds, WorkerFds

if sys.platform != "linux":
    raise ImportError("this module is for Linux")

_PIDFD_OPEN = 434  # on every architecture; conda's Python has no `os.pidfd_open`


class _Fork(PosixProcess):
    exit_status = ExitStatus(None, "died (its fork server had died first, so the signal or exit code is unknown)")

    def __init__(self, server: ForkServer, notify: Notify) -> None:
        self._server: ForkServer | None = server
        super().__init__(notify)

    def _start(self, ends: WorkerFds, theirs: contextlib.ExitStack) -> None:
        assert self._server is not None
        self._news, status = pipe()
        self.sentinel = self._own(self._news)
        theirs.enter_context(status)
        self._server.request(
            ends, ForkFds(self._new_lifeline(theirs), status.fileno(), output(1, theirs), output(2, theirs))
        )

    def has_ended(self) -> bool:
        if self._server is None:
            return True
        while (data := self._news.read(STATUS.size)) is not None:
            if not data:
                return self._outlive(self._server)
            if self.pid is not None:
                self.exit_status, self._is_reaped = posix_exit_status(*STATUS.unpack(data)), True
                return True
            (self.pid,) = STATUS.unpack(data)
        return False

    def _outlive(self, server: ForkServer) -> bool:
        """The fork server has died. The worker goes on, and we watch it ourselves."""
        server.lost, self._server = True, None
        if self.pid is None:
            self.startup_error = "the fork server died before it could start a worker", server.last_words()
            return True
        if (fd := platform.c_library().syscall(_PIDFD_OPEN, self.pid, 0)) < 0:
            self.kill()  # it has ended too, or this kernel cannot watch it
            return True
        self.sentinel = self._own(forks.close_in_forks(io.FileIO(fd)))
        return False

    def close(self) -> None:
        if self.pid is not None and not self._is_reaped:  # no server has swept up its children
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        super().close()
        self._server = None


class Starter:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment, self._server = environment, server_for(environment)

    def start(self, environment: Mapping[str, str], notify: Notify) -> PosixProcess:
        """The worker takes its own `environment` from its first message."""
        if not self._server.is_alive():
            self._server = server_for(self._environment)
        return _Fork(self._server, notify)
