"""The store at which a group's ranks meet. The caller keeps it, as `torchrun`'s agent does."""

import socket
from typing import Any

import torch

from gpupool._distributed.variables import LOCALHOST


def serve_on(listener: socket.socket, **options: bool) -> object:
    """A `TCPStore` that takes over this socket, and stops with its last reference. Its own would listen everywhere."""
    host, port = listener.getsockname()[:2]
    stores: Any = torch.distributed
    return stores.TCPStore(
        host, port, None, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), **options
    )


class Store:
    """Its port is ours from the start, so no other program can take it. Ranks that connect before `serve` wait."""

    def __init__(self) -> None:
        self._listener = socket.create_server((LOCALHOST, 0))
        self.port: int = self._listener.getsockname()[1]
        self._server: object = None

    def serve(self) -> None:
        # libuv, which is for thousands of ranks, would leave a pipe open in the caller.
        self._server = serve_on(self._listener, use_libuv=False)

    def close(self) -> None:
        self._listener.close()
        self._server = None
