"""One copy of a snapshot for all the hosts of a cluster's node.

Whoever binds the snapshot's address makes the copy. It hands the memory and the listening socket to all who ask,
and they do the same, so the address stands for as long as anyone has the memory.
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
    """Anyone on the machine can reach such an address."""
    _, user, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def _serve(listener: socket.socket, segment: "weakref.ref[Segment]", wakeup: Wakeup) -> None:
    selector = Selector()
    selector.watch(listener, True)
    selector.watch(wakeup, False)
    with listener, contextlib.closing(wakeup):
        while selector.select(None) and (alive := segment()) is not None:
            with contextlib.suppress(OSError), listener.accept()[0] as guest:
                if _is_ours(guest):
                    socket.send_fds(guest, [b"s"], [alive.fd, listener.fileno()])
            del alive


def _ask(address: str, size: int) -> tuple[Segment, socket.socket] | None:
    with socket.socket(socket.AF_UNIX) as sock, contextlib.suppress(ConnectionError):
        sock.connect(address)
        if not _is_ours(sock):
            raise PermissionError("another user has taken the address of this shared data")
        if fds := socket.recv_fds(sock, 1, 2)[1]:
            return Segment(size, fds[0]), socket.socket(fileno=fds[1])
    return None


def _make(address: str, size: int, fetch: Callable[[], Bytes]) -> tuple[Segment, socket.socket] | None:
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
    address = f"\0gpupool-{name}"
    while (found := _make(address, size, fetch) or _ask(address, size)) is None:
        time.sleep(_SECONDS_UNTIL_AGAIN)  # its holder has just died, or has yet to listen
    segment, listener = found
    segment.sharing = READ_ONLY
    listener.setblocking(False)
    wakeup = Wakeup()
    weakref.finalize(segment, wakeup.wake)
    threading.Thread(target=_serve, args=(listener, weakref.ref(segment), wakeup), daemon=True).start()
    return segment
