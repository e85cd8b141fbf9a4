"""Connections, pipes, wakeups and the selector, on Linux and other POSIX systems."""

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

# The name of the loopback network interface.
LOOPBACK: str | None = "lo" if sys.platform == "linux" else "lo0"

_BUFFER_BYTES = 1 << 20
_LONGEST_WAIT = 86_400.0  # poll counts milliseconds in 32 bits
_FD_SPACE = socket.CMSG_SPACE(4)
# As plain integers: arithmetic on the enums costs more than the system calls.
_DONTWAIT = int(socket.MSG_DONTWAIT)
_TRUNCATED = int(socket.MSG_CTRUNC)
if sys.platform == "linux" and not platform.PORTABLE:
    _CLOEXEC = int(socket.MSG_CMSG_CLOEXEC)
    _NOSIGNAL = int(socket.MSG_NOSIGNAL)
else:
    _CLOEXEC = _NOSIGNAL = 0


class Source(Protocol):
    """Anything that a `Selector` can wait for."""

    def fileno(self) -> int: ...


def _milliseconds(timeout: float | None) -> float | None:
    return None if timeout is None else max(0.0, min(timeout, _LONGEST_WAIT)) * 1000


def _descriptor_in(rights: list[tuple[int, int, bytes]]) -> int:
    """The descriptor in a message's ancillary data, or -1 if the kernel dropped it."""
    if not rights:
        return -1
    _, _, data = rights[0]
    if not data:
        return -1
    fd = array.array("i", data)[0]
    if not _CLOEXEC:
        os.set_inheritable(fd, False)
    return fd


class Connection:
    """One end of a Unix socket. `BaseConnection` explains its methods."""

    def __init__(self, sock: socket.socket) -> None:
        # Waiting inside a call saves another, but macOS lets `send` wait even when told not to.
        sock.setblocking(not platform.PORTABLE)
        with contextlib.suppress(OSError):  # macOS refuses once the peer has gone
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._sock = sock
        self.fileno = sock.fileno
        # Descriptors that have arrived, in order. They are ours to close until `import_fd` hands them out.
        self._received_fds: collections.deque[int] = collections.deque()
        forks.close_in_forks(self)

    @classmethod
    def adopt(cls, fd: int, peer: int) -> "Connection":
        """Take over the end that `pair` made for this process. Only Windows needs `peer`, the other's process id."""
        return cls(socket.socket(fileno=fd))

    def send(self, data: bytes | memoryview, fd: int | None = None, wait: bool = False) -> int:
        flags = _NOSIGNAL if wait else _NOSIGNAL | _DONTWAIT
        while True:
            try:
                if fd is None:
                    return self._sock.send(data, flags)
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd])
                return self._sock.sendmsg([data], [rights], flags)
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
            self._received_fds.append(_descriptor_in(rights))
        return count

    def export_fd(self, fd: int) -> int:
        return -1  # no number is needed: descriptors arrive in the order in which they were sent

    def import_fd(self, number: int) -> int:
        return self._received_fds.popleft()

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
        while self._received_fds:
            if (fd := self._received_fds.pop()) >= 0:
                os.close(fd)


def pair() -> tuple[Connection, socket.socket]:
    """Our end, and the one for a new process to adopt."""
    with forks.lock:
        ours, theirs = socket.socketpair()
        return Connection(ours), forks.close_in_forks(theirs)


# One end of a pipe that never waits: reading gives None if it is empty. Several processes may read it.
Pipe = io.FileIO


def pipe() -> tuple[Pipe, Pipe]:
    """The reading end and the writing end of a new pipe."""
    with forks.lock:
        read, write = os.pipe()
        os.set_blocking(read, False)
        os.set_blocking(write, False)
        return forks.close_in_forks(Pipe(read, "r")), forks.close_in_forks(Pipe(write, "w"))


class Wakeup(BaseWakeup):
    """A pipe that a selector watches. It is ready from `wake` until `clear`."""

    def __init__(self) -> None:
        self._reader, self._writer = pipe()
        self.fileno = self._reader.fileno
        super().__init__(self._writer.write, b"\0")

    def clear(self) -> None:
        self._reader.read(1 << 16)

    def close(self) -> None:
        super().close()
        self._writer.close()
        self._reader.close()


class Selector:
    """Waits for many sources at once. It uses poll, not epoll, whose state a fork of the caller would share."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self._fds: dict[Source, int] = {}
        # By descriptor: its data, and the events that it is watched for.
        self._watched: dict[int, tuple[Any, int]] = {}

    def watch(self, source: Source, data: object, events: int = READ) -> None:
        """Have `select` return `data` when `source` is ready. A second call replaces the first."""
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
