"""Local addresses that any process can connect to, on POSIX systems. None is on the network."""

import contextlib
import os
import secrets
import select
import socket
import sys
import tempfile

from gpupool._os import forks, platform
from gpupool._os.ipc.posix import Connection

if sys.platform == "win32":
    raise ImportError("this module is for POSIX systems")

# The kernel lowers it to its own limit.
_BACKLOG = 1 << 16
# What is left for the folder of the 104 bytes that macOS allows a socket's path.
_LONGEST_FOLDER = 60


def _new_address() -> bytes:
    name = f"gpupool-{secrets.token_hex(12)}-{os.getpid()}"
    if not platform.PORTABLE:
        return b"\0" + name.encode()  # in the abstract namespace, which leaves no file
    folder = os.fsencode(tempfile.gettempdir())
    return os.path.join(folder if len(folder) <= _LONGEST_FOLDER else b"/tmp", name.encode())


def _socket() -> socket.socket:
    with forks.lock:
        sock = forks.close_in_forks(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
    sock.setblocking(False)
    return sock


class Listener:
    """An address that clients can connect to. Its owner keeps it open, and passes `fd` to an `Acceptor` elsewhere."""

    def __init__(self) -> None:
        self.address = _new_address()
        self._pid = forks.pid
        self._sock = _socket()
        self._sock.bind(self.address)
        self._sock.listen(_BACKLOG)

    @property
    def fd(self) -> int:
        return self._sock.fileno()

    def shut(self) -> None:
        """Refuse new connections, also where a busy worker still has it open."""
        with contextlib.suppress(OSError):
            if platform.PORTABLE:
                os.unlink(self.address)
            else:
                self._sock.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        # Not sooner: a channel may be waiting to send the descriptor.
        if hasattr(self, "_sock") and self._pid == forks.pid:
            self.shut()
            self._sock.close()


class Acceptor:
    """Accepts the connections to another process's `Listener`. A selector can wait for them. It owns `fd`."""

    def __init__(self, fd: int, address: bytes) -> None:
        self._sock = forks.close_in_forks(socket.socket(fileno=fd))
        self._sock.setblocking(False)
        self._address = address
        self.fileno = self._sock.fileno
        self.close = self._sock.close

    def accept(self) -> Connection:
        """`BlockingIOError` if nobody is waiting."""
        with forks.lock:
            sock, _ = self._sock.accept()
            return Connection(sock)

    def is_shut(self) -> bool:
        if platform.PORTABLE:
            return not os.path.exists(self._address)
        poller = select.poll()
        poller.register(self._sock, select.POLLHUP)
        return bool(poller.poll(0))


def _backlog_may_be_full(address: bytes) -> bool:
    """Whether a refusal may mean only that, as it does on macOS while the listener's owner lives."""
    _, _, owner_pid = address.rpartition(b"-")
    try:
        os.kill(int(owner_pid), 0)
    except OSError:
        return False
    return sys.platform != "linux"


def connect(address: bytes) -> Connection:
    """Never waits. Raises `ConnectionError` if the listener is shut, and `BlockingIOError` if a later try may work."""
    sock = _socket()
    try:
        sock.connect(address)
    except OSError as error:
        sock.close()
        if isinstance(error, FileNotFoundError):
            raise ConnectionRefusedError from None
        if isinstance(error, ConnectionRefusedError) and _backlog_may_be_full(address):
            raise BlockingIOError from None
        raise
    return Connection(sock)


def watch_owner(address: bytes) -> Connection:
    """A source that is ready once the listener's owner has dropped it, or died. Nobody may accept at that listener."""
    return connect(address)
