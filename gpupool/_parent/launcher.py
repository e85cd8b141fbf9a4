"""Starting a worker process, signalling it, and learning how it ended."""

import contextlib
import ctypes
import io
import os
import signal
import socket
from collections.abc import Callable, Mapping

from gpupool._common import forks
from gpupool._common.board import DUMP_SIGNAL, Board
from gpupool._common.channel import Channel
from gpupool._common.launch import STATUS, Descriptors
from gpupool._parent.forkserver import ForkServer, server_for

_libc = ctypes.CDLL(None)
_PIDFD_OPEN = 434  # on every architecture; conda's Python has no `os.pidfd_open`
_tgkill = getattr(_libc, "tgkill", None)  # since glibc 2.30


def _pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[io.FileIO, io.FileIO]:
    """Each end closes with the stack given for it."""
    read, write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    ends = forks.private(io.FileIO(read, "r")), forks.private(io.FileIO(write, "w"))
    return reader.enter_context(ends[0]), writer.enter_context(ends[1])


def _output(fd: int, stack: contextlib.ExitStack) -> int:
    try:
        os.fstat(fd)
    except OSError:
        return stack.enter_context(io.FileIO(os.devnull, "w")).fileno()
    return fd


class Process:
    """A worker process, and the caller's end of everything that connects to it."""

    def __init__(self, server: ForkServer, notify: Callable[[], None]) -> None:
        self.pid: int | None = None
        # Negative for a signal. It stays None if the fork server died first.
        self.exitcode: int | None = None
        self._server: ForkServer | None = server
        self.server_words = ""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            with forks.lock:
                near, far = socket.socketpair()
                theirs.enter_context(forks.private(far))
                self.channel = forks.private(Channel(near, notify))
                ours.callback(self.channel.close)
                self.unclaimed, self.tickets = _pipe(ours, ours)
                self.landings, landings = _pipe(ours, theirs)
                lifeline, self._lifeline = _pipe(theirs, ours)
                # Readable when there is news of the process.
                self.sentinel, status = _pipe(ours, theirs)
            self.board = Board.open()
            ours.callback(self.board.segment.close_descriptor)
            server.request(
                Descriptors(
                    channel=far.fileno(),
                    tickets=self.unclaimed.fileno(),
                    landings=landings.fileno(),
                    board=self.board.segment.fd,
                    lifeline=lifeline.fileno(),
                    status=status.fileno(),
                    stdout=_output(1, theirs),
                    stderr=_output(2, theirs),
                )
            )
            self._open = ours.pop_all()

    def has_ended(self) -> bool:
        """Read the news on `sentinel`, which this may replace."""
        if self._server is None:
            return True
        while (data := self.sentinel.read(STATUS.size)) is not None:
            if not data:
                return self._outlive(self._server)
            if self.pid is not None:
                (self.exitcode,) = STATUS.unpack(data)
                return True
            (self.pid,) = STATUS.unpack(data)
        return False

    def _outlive(self, server: ForkServer) -> bool:
        """The fork server has died. The worker goes on, and we watch it ourselves."""
        server.lost, self._server = True, None
        if self.pid is None:
            self.server_words = server.last_words()
            return True
        if (fd := _libc.syscall(_PIDFD_OPEN, self.pid, 0)) < 0:  # it has ended too, or this kernel cannot watch it
            self.kill()
            return True
        self.sentinel = self._open.enter_context(forks.private(io.FileIO(fd)))
        return False

    def interrupt(self) -> None:
        """Have it dump its stack, then stop the task that the board names."""
        for number in (DUMP_SIGNAL, signal.SIGINT):
            # To the main thread: any other has no stack of the task's to dump, and no wait of its to end.
            if _tgkill is not None and self.pid is not None:
                _tgkill(self.pid, self.pid, int(number))
            else:
                self._signal(number)

    def terminate(self) -> None:
        if self.pid is None:
            self.kill()
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._lifeline.close()
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self.pid is not None and self.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def close(self) -> None:
        if self.pid is not None and self.exitcode is None:  # no server has swept up its children
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._open.close()
        self._server = None


class Launcher:
    """Starts all of one pool's workers, under the environment that the pool was made in."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = dict(environment)
        self._server: ForkServer | None = server_for(self.environment)

    def launch(self, notify: Callable[[], None] = lambda: None) -> Process:
        if self._server is None or not self._server.is_alive():
            self._server = server_for(self.environment)
        return Process(self._server, notify)

    def close(self) -> None:
        self._server = None
