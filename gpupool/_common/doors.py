"""The local sockets of `batched`, and how each side proves to the other that it holds the handle.

Until then only fixed-size raw bytes are read, and nothing is unpickled.

    client: nonce  ->  worker: nonce, proof  ->  client: proof  ->  messages
"""

import hmac
import secrets
import select
import socket

from gpupool._common import forks

SIZE = 32
# The kernel lowers it to its own limit.
_BACKLOG = 1 << 16


def new_address() -> bytes:
    """In the abstract namespace: it is not on the network, and leaves no file."""
    return b"\0gpupool-" + secrets.token_hex(16).encode()


def _socket() -> socket.socket:
    with forks.lock:
        sock = forks.private(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
    sock.setblocking(False)
    return sock


def listen(address: bytes) -> socket.socket:
    sock = _socket()
    sock.bind(address)
    sock.listen(_BACKLOG)
    return sock


def connect(address: bytes) -> socket.socket:
    """Never waits. `ConnectionError` if nobody listens there, `BlockingIOError` if too many are waiting."""
    sock = _socket()
    try:
        sock.connect(address)
    except OSError:
        sock.close()
        raise
    return sock


def is_shut(listener: socket.socket) -> bool:
    poller = select.poll()
    poller.register(listener, select.POLLHUP)
    return bool(poller.poll(0))


def accept(listener: socket.socket) -> socket.socket:
    with forks.lock:
        sock = forks.private(listener.accept()[0])
    sock.setblocking(False)
    return sock


class Handshake:
    def __init__(self, sock: socket.socket, key: bytes, address: bytes, is_client: bool) -> None:
        self.sock, self._key, self._address, self._is_client = sock, key, address, is_client
        self._nonce, self._heard = secrets.token_bytes(SIZE), b""
        if is_client:
            sock.send(self._nonce, socket.MSG_NOSIGNAL)

    def _proof(self, by_client: bool, nonce: bytes) -> bytes:
        return hmac.digest(self._key, bytes([by_client]) + self._address + nonce, "sha256")

    def advance(self) -> bool:
        """Read once. Returns whether the peer has proved itself, and raises `OSError` if it cannot."""
        before = len(self._heard)
        if not (data := self.sock.recv(2 * SIZE - before)):
            raise ConnectionResetError
        self._heard += data
        nonce, proof = self._heard[:SIZE], self._heard[SIZE:]
        if not self._is_client and before < SIZE <= len(self._heard):
            self.sock.send(self._nonce + self._proof(False, nonce), socket.MSG_NOSIGNAL)
        if len(proof) < SIZE:
            return False
        if not hmac.compare_digest(proof, self._proof(not self._is_client, self._nonce)):
            raise PermissionError("the peer does not hold the handle")
        if self._is_client:
            self.sock.send(self._proof(True, nonce), socket.MSG_NOSIGNAL)
        return True
