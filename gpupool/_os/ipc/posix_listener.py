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
    """Its owner keeps it open, and passes `fd` to whichever process is to accept."""

    def __init__(self) -> None:
        self.address, self._pid = _new_address(), forks.pid
        self._sock = _socket()
        self._sock.bind(self.address)
        self._sock.listen(_BACKLOG)

    @property
    def fd(self) -> int:
        return self._sock.fileno()

    def shut(self) -> None:
        """Refuse new connections, also where a busy worker still has it open."""
        with contextlib.suppress(OSError):
            os.unlink(self.address) if platform.PORTABLE else self._sock.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        # Not sooner: a channel may be waiting to send the descriptor.
        if hasattr(self, "_sock") and self._pid == forks.pid:
            self.shut()
            self._sock.close()


class Acceptor:
    def __init__(self, fd: int, address: bytes) -> None:
        self._sock, self._address = forks.close_in_forks(socket.socket(fileno=fd)), address
        self._sock.setblocking(False)
        self.fileno, self.close = self._sock.fileno, self._sock.close

    def accept(self) -> Connection:
        """`BlockingIOError` if nobody is waiting."""
        with forks.lock:
            return Connection(self._sock.accept()[0])

    def is_shut(self) -> bool:
        if platform.PORTABLE:
            return not os.path.exists(self._address)
        poller = select.poll()
        poller.register(self._sock, select.POLLHUP)
        return bool(poller.poll(0))


def _is_only_full(address: bytes) -> bool:
    """macOS says "refused" for that too."""
    try:
        os.kill(int(address.rpartition(b"-")[2]), 0)
    except OSError:
        return False
    return sys.platform != "linux"


def connect(address: bytes) -> Connection:
    """Never waits. `ConnectionError` if the door is shut, and `BlockingIOError` if it may do later."""
    sock = _socket()
    try:
        sock.connect(address)
    except OSError as error:
        sock.close()
        if isinstance(error, FileNotFoundError):
            raise ConnectionRefusedError from None
        if isinstance(error, ConnectionRefusedError) and _is_only_full(address):
            raise BlockingIOError from None
        raise
    return Connection(sock)


def watch_owner(address: bytes) -> Connection:
    """A source that is ready once the owner of a door at which nobody accepts has dropped it, or died."""
    return connect(address)
