"""Where a batched function is served. This is all that a pickled `Predictor` holds."""

from typing import NamedTuple


class Directory(NamedTuple):
    """What a client needs to call one batched function."""

    # The function's, for messages.
    name: str
    # The secret of the handshake. It also tells this service from any other.
    key: bytes
    # By rank. The pool's process keeps these listeners open, so that a worker's replacement takes over who is waiting.
    addresses: tuple[bytes, ...]
    devices: tuple[str, ...]
    # Nobody accepts here. A connection waits until the pool's process closes the service or dies, and is then reset.
    owner: bytes
    retries: int
    # The most calls in one batch.
    max_size: int


def closed_error(name: str) -> RuntimeError:
    return RuntimeError(f"batched({name}) is closed: by close(), or because its pool or that pool's process ended")
