"""How processes on one machine talk and wait: sockets and poll on POSIX, named pipes and handles on Windows."""

import sys

from gpupool._os.ipc.base import READ, WRITE

if sys.platform == "win32":
    from gpupool._os.ipc.windows import LOOPBACK, Connection, Pipe, Selector, Source, Wakeup, pair, pipe
    from gpupool._os.ipc.windows_listener import Acceptor, Listener, connect, watch_owner
else:
    from gpupool._os.ipc.posix import LOOPBACK, Connection, Pipe, Selector, Source, Wakeup, pair, pipe
    from gpupool._os.ipc.posix_listener import Acceptor, Listener, connect, watch_owner

__all__ = [
    "LOOPBACK",
    "READ",
    "WRITE",
    "Acceptor",
    "Connection",
    "Listener",
    "Pipe",
    "Selector",
    "Source",
    "Wakeup",
    "connect",
    "pair",
    "pipe",
    "watch_owner",
]
