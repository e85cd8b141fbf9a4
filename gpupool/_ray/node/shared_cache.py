"""One copy of read-only shared data for all the actors of a cluster's node.

The data's name gives a Unix socket's address, and whoever binds that makes the copy. It hands the memory and the
listening socket to all who ask, and they do the same, so the address stands for as long as anyone has the memory.
"""

import contextlib
import errno
import os
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable

from gpupool._os.ipc import Selector, Wakeup
from gpupool._os.machine import require_memory
from gpupool._os.memory import Segment
from gpupool._protocol.messages import READ_ONLY
from gpupool._shm import parallel_copy
from gpupool._shm.lending import Bytes

if sys.platform != "linux":
    raise ImportError("gpupool.ray needs Linux, on the caller and on every node")

_CREDENTIALS = struct.Struct("iII")
_SECONDS_UNTIL_AGAIN = 0.01


def _is_ours(sock: socket.socket) -> bool:
    """Whether the other end is this same user's. Anyone on the machine can reach such an address."""
    _, user, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def _serve(listener: socket.socket, segment: "weakref.ref[Segment]", wakeup: Wakeup) -> None:
    """A thread that hands out the memory, until this process drops it and `wakeup` says so."""
    selector = Selector()
    selector.watch(listener, True)
    selector.watch(wakeup, False)
    with listener, contextlib.closing(wakeup):
        while selector.select(None):
            alive = segment()
            if alive is None:
                return
            with contextlib.suppress(OSError):
                client, _ = listener.accept()
                with client:
                    if _is_ours(client):
                        socket.send_fds(client, [b"s"], [alive.fd, listener.fileno()])
            del alive  # or this thread would keep it for ever


def _ask(address: str, size: int) -> tuple[Segment, socket.socket] | None:
    """The memory and the listening socket, from whoever has them. None if nobody answers."""
    with socket.socket(socket.AF_UNIX) as sock, contextlib.suppress(ConnectionError):
        sock.connect(address)
        if not _is_ours(sock):
            raise PermissionError("another user has taken the address of this shared data")
        _, fds, _, _ = socket.recv_fds(sock, 1, 2)
        if fds:
            memory_fd, listener_fd = fds
            return Segment(size, memory_fd), socket.socket(fileno=listener_fd)
    return None


def _make(address: str, size: int, fetch: Callable[[], Bytes]) -> tuple[Segment, socket.socket] | None:
    """Bind the address and make the copy. None if another has the address."""
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return None
        listener.listen()
        data = fetch()
        require_memory(size)
        segment = Segment.create(size)
        parallel_copy.copy(segment.address, data.ctypes.data, size, (segment, data))
        on_failure.pop_all()
    return segment, listener


def hold(name: str, size: int, fetch: Callable[[], Bytes]) -> Segment:
    """This node's copy of the data with that name. `fetch` is called only if there is none yet."""
    address = f"\0gpupool-{name}"
    while True:
        found = _make(address, size, fetch) or _ask(address, size)
        if found is not None:
            break
        time.sleep(_SECONDS_UNTIL_AGAIN)  # its holder has just died, or has yet to listen
    segment, listener = found
    segment.sharing = READ_ONLY
    listener.setblocking(False)
    wakeup = Wakeup()
    weakref.finalize(segment, wakeup.wake)
    threading.Thread(target=_serve, args=(listener, weakref.ref(segment), wakeup), daemon=True).start()
    return segment
