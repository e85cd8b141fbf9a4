"""How each side of a connection to `batched` proves to the other that it holds the handle.

Until then only fixed-size raw bytes are read, and nothing is unpickled.

    client: nonce  ->  worker: nonce, proof  ->  client: proof  ->  messages
"""

import hmac
import secrets

from gpupool._os.ipc import Connection

# The bytes of a key, a nonce and a proof alike.
SIZE = 32


class Handshake:
    """One side of the exchange. It never waits: call `advance` whenever the stream can be read."""

    def __init__(self, stream: Connection, key: bytes, address: bytes, is_client: bool) -> None:
        self.stream = stream
        self._key = key
        self._address = address
        self._is_client = is_client
        self._nonce = secrets.token_bytes(SIZE)
        # So far, of the peer's nonce and then its proof.
        self._received = b""
        if is_client:
            stream.send(self._nonce)

    def _proof(self, by_client: bool, nonce: bytes) -> bytes:
        return hmac.digest(self._key, bytes([by_client]) + self._address + nonce, "sha256")

    def advance(self) -> bool:
        """Read once. Returns whether the peer has proved itself, and raises `OSError` if it cannot."""
        before = len(self._received)
        buffer = memoryview(bytearray(2 * SIZE - before))
        count = self.stream.receive_into(buffer, wait=False)
        if count == 0:
            raise ConnectionResetError
        self._received += buffer[: count or 0]
        nonce = self._received[:SIZE]
        proof = self._received[SIZE:]
        if not self._is_client and before < SIZE <= len(self._received):
            self.stream.send(self._nonce + self._proof(False, nonce))
        if len(proof) < SIZE:
            return False
        if not hmac.compare_digest(proof, self._proof(not self._is_client, self._nonce)):
            raise PermissionError("the peer does not hold the handle")
        if self._is_client:
            self.stream.send(self._proof(True, nonce))
        return True
