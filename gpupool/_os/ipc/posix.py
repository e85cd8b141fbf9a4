"""Streams, pipes and waiting on Linux and other POSIX systems."""

import array
import collections
import contextlib
import errno
import io
import os
import select
import socket
import sys
from typing import Any, Protocol

from gpupool._os import forks, platform
from gpupool._os.ipc.base import READ, WRITE, BaseWakeup

if sys.platform == "win32":
    raise ImportError("this module is for POSIX systems")

LOOPBACK: str | None = "lo" if sys.platform == "linux" else "lo0"

_BUFFER = 1 << 20
_LONGEST_WAIT = 86_400.0  # poll counts milliseconds in 32 bits
_FD_SPACE = socket.CMSG_SPACE(4)
# As plain integers: arithmetic on the enums costs more than the system calls.
_DONTWAIT, _TRUNCATED = int(socket.MSG_DONTWAIT), int(socket.MSG_CTRUNC)
_CLOEXEC, _NOSIGNAL = (
    0 if platform.PORTABLE else int(getattr(socket, name)) for name in ("MSG_CMSG_CLOEXEC", "MSG_NOSIGNAL")
)


class Source(Protocol):
    def fileno(self) -> int: ...


def _milliseconds(timeout: float | None) -> float | None:
    return None if timeout is None else max(0.0, min(timeout, _LONGEST_WAIT)) * 1000


class Connection:
    """A Unix socket. See `BaseConnection`."""

    def __init__(self, sock: socket.socket) -> None:
        # Waiting inside a call saves another, but macOS lets `send` wait even when told not to.
        sock.setblocking(not platform.PORTABLE)
        with contextlib.suppress(OSError):  # macOS refuses once the peer has gone
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self._sock, self.fileno = sock, sock.fileno
        self._fds: collections.deque[int] = collections.deque()
        forks.close_in_forks(self)

    @classmethod
    def adopt(cls, fd: int, peer: int) -> "Connection":
        return cls(socket.socket(fileno=fd))

    def send(self, data: bytes | memoryview, fd: int | None = None, wait: bool = False) -> int:
        flags = _NOSIGNAL if wait else _NOSIGNAL | _DONTWAIT
        while True:
            try:
                if fd is None:
                    return self._sock.send(data, flags)
                return self._sock.sendmsg(
                    [data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))], flags
                )
            except OSError as error:
                # The second is how macOS says that there is no room for a descriptor yet.
                if error.errno not in (errno.EAGAIN, errno.EMSGSIZE):
                    raise
                if not wait:
                    return 0
            self.wait(None, WRITE)

    def receive_into(self, buffer: memoryview, wait: bool) -> int | None:
        while True:
            try:
                count, rights, flags, _ = self._sock.recvmsg_into(
                    [buffer], _FD_SPACE, _CLOEXEC if wait else _CLOEXEC | _DONTWAIT
                )
                break
            except BlockingIOError:
                if not wait:
                    return None
            except ConnectionError:
                return 0
            self.wait(None)
        if rights or flags & _TRUNCATED:
            self._fds.append(fd := array.array("i", rights[0][2])[0] if rights and rights[0][2] else -1)
            if fd >= 0 and not _CLOEXEC:
                os.set_inheritable(fd, False)
        return count

    def export_fd(self, fd: int) -> int:
        return -1

    def import_fd(self, number: int) -> int:
        return self._fds.popleft()

    def wait(self, timeout: float | None, events: int = READ) -> bool:
        if (fd := self.fileno()) < 0:  # another thread has closed it
            return True
        poller = select.poll()
        poller.register(fd, events)
        return bool(poller.poll(_milliseconds(timeout)))

    def shutdown(self) -> None:
        """End every wait and read, on any thread."""
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._sock.close()
        while self._fds:
            if (fd := self._fds.pop()) >= 0:
                os.close(fd)


def pair() -> tuple[Connection, socket.socket]:
    """Our end, and the one for a new process to adopt."""
    with forks.lock:
        near, far = socket.socketpair()
        return Connection(near), forks.close_in_forks(far)


# One end of a pipe that never waits: reading gives None if it is empty. Several processes may read it.
Pipe = io.FileIO


def pipe() -> tuple[Pipe, Pipe]:
    with forks.lock:
        read, write = os.pipe()
        os.set_blocking(read, False)
        os.set_blocking(write, False)
        return forks.close_in_forks(Pipe(read, "r")), forks.close_in_forks(Pipe(write, "w"))


class Wakeup(BaseWakeup):
    def __init__(self) -> None:
        self._ear, self._rope = pipe()
        self.fileno = self._ear.fileno
        super().__init__(self._rope.write, b"\0")

    def clear(self) -> None:
        self._ear.read(1 << 16)

    def close(self) -> None:
        super().close()
        self._rope.close()
        self._ear.close()


class Selector:
    """Poll, not epoll, whose state a fork of the caller would share."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self._fds: dict[Source, int] = {}
        self._watched: dict[int, tuple[Any, int]] = {}

    def watch(self, source: Source, data: object, events: int = READ) -> None:
        fd = self._fds[source] = source.fileno()
        self._poller.register(fd, events)
        self._watched[fd] = data, events

    def ignore(self, source: Source) -> None:
        if (fd := self._fds.pop(source, None)) is not None:
            self._poller.unregister(fd)
            del self._watched[fd]

    def select(self, timeout: float | None) -> list[tuple[Any, int]]:
        """The data of each source that is ready, and for what. One that has broken is ready for all that was asked."""
        ready = []
        for fd, events in self._poller.poll(_milliseconds(timeout)):
            data, wanted = self._watched[fd]
            ready.append((data, wanted if events & ~wanted else events))
        return ready

    def close(self) -> None:
        self._fds.clear()
        self._watched.clear()
