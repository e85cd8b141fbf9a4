"""Connections, pipes, wakeups and the selector, on Windows.

Named pipes, not sockets: when a process dies, Windows throws away what it had written to a socket and was still unread.
"""

import contextlib
import ctypes
import os
import secrets
import sys
import threading
from collections.abc import Callable
from ctypes.wintypes import DWORD, HANDLE
from typing import Any, Protocol

from gpupool._os import win32
from gpupool._os.ipc.base import READ, WRITE, BaseWakeup
from gpupool._os.win32 import Handle, kernel

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

# Torch's gloo for Windows takes no interface by name.
LOOPBACK: str | None = None

_BUFFER_BYTES = 1 << 20
_LARGEST_WRITE = 16 << 20

_PIPE_ACCESS_DUPLEX = 3
_PIPE_NOWAIT = 1
_PIPE_REJECT_REMOTE_CLIENTS = 8
_PIPE_UNLIMITED_INSTANCES = 255
_FILE_FLAG_OVERLAPPED = 0x40000000
_GENERIC_READ_WRITE = 0xC0000000
_OPEN_EXISTING = 3
# With no level beside it, the client is anonymous: the pipe's server cannot impersonate it.
_SECURITY_SQOS_PRESENT = 0x00100000
_PROCESS_DUP_HANDLE = 0x40
_ERROR_IO_PENDING = 997
_ERROR_NO_DATA = 232


class Source(Protocol):
    """Anything that a `Selector` can wait for."""

    def handles(self, events: int) -> list[tuple[int, int]]:
        """What to wait on, each with the event that it stands for."""


class _Overlapped(ctypes.Structure):
    """Windows' OVERLAPPED, where the system records how an asynchronous call has ended."""

    _fields_ = (("status", ctypes.c_size_t), ("count", ctypes.c_size_t), ("at", ctypes.c_uint64), ("event", HANDLE))


class _Operation:
    """A pipe's asynchronous reads, or its writes, one at a time. `done` is set whenever none is under way."""

    def __init__(self, pipe: Handle) -> None:
        self._pipe = pipe
        self.done = Handle.event()
        kernel.SetEvent(self.done.value)
        self._state = _Overlapped(event=self.done.value)
        self.is_begun = False
        self._has_failed = False
        # Keeps the call's arguments alive while the system uses them.
        self._buffer: object = None

    def begin(self, call: Any, *arguments: Any) -> None:
        ctypes.set_last_error(0)
        try:
            self._buffer = arguments
            self.is_begun = True
            self._has_failed = False
            if not call(self._pipe.value, *arguments, ctypes.byref(self._state)):
                self._fail_unless_pending()
        except BaseException:  # Ctrl-C, on either side of the call
            self._fail_unless_pending()
            raise

    def _fail_unless_pending(self) -> None:
        """A call that fails at once leaves its event unset, for ever."""
        if ctypes.get_last_error() != _ERROR_IO_PENDING:
            self._has_failed = True
            kernel.SetEvent(self.done.value)

    def finish(self) -> int | None:
        """Wait for it. Returns how many bytes it moved, or None if it failed."""
        win32.wait([self.done.value], None)
        self._buffer = None
        self.is_begun = False
        return None if self._has_failed or self._state.status else int(self._state.count)


class _ThreadExitGuard:
    """Keeps a thread from ending until its write is done, since Windows cancels the calls of a thread that ends.

    It lives in that thread's local storage, so its finalizer runs as the thread ends.
    """

    def __init__(self, done: Handle) -> None:
        self._done = done
        self._thread = threading.get_ident()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and self._thread == threading.get_ident():
            win32.wait([self._done.value], None)


def serve_pipe(name: str) -> Handle:
    """The server's end of a new instance of the named pipe."""
    return Handle(
        kernel.CreateNamedPipeW(
            name,
            _PIPE_ACCESS_DUPLEX | _FILE_FLAG_OVERLAPPED,
            _PIPE_REJECT_REMOTE_CLIENTS,
            _PIPE_UNLIMITED_INSTANCES,
            _BUFFER_BYTES,
            _BUFFER_BYTES,
            0,
            None,
        )
    )


def open_pipe(name: str) -> Handle:
    """A client's end of the named pipe."""
    return Handle(
        kernel.CreateFileW(
            name, _GENERIC_READ_WRITE, 0, None, _OPEN_EXISTING, _FILE_FLAG_OVERLAPPED | _SECURITY_SQOS_PRESENT, None
        )
    )


class Connection:
    """One end of a named pipe. `BaseConnection` explains its methods."""

    def __init__(self, pipe: Handle) -> None:
        self._pipe = pipe
        self.fileno = pipe.fileno
        self._reading = _Operation(pipe)
        self._writing = _Operation(pipe)
        self._peer: Handle | None = None
        self._is_shut = False
        # A waiting thread may begin a read while another closes.
        self._lock = threading.RLock()
        self._thread_storage = threading.local()

    @classmethod
    def adopt(cls, fd: int, peer: int) -> "Connection":
        """Take over the end that `pair` made for this process. `peer` is the id of the process at the other."""
        connection = cls(Handle(fd))
        connection.set_peer(peer)
        return connection

    def set_peer(self, pid: int) -> None:
        """Learn which process has the other end. Without that, no handle can be passed."""
        with contextlib.suppress(OSError):
            self._peer = Handle(kernel.OpenProcess(_PROCESS_DUP_HANDLE, False, pid))

    def await_client(self) -> None:
        """Start waiting for a client, without blocking. The connection is ready to read once one has come."""
        self._reading.begin(kernel.ConnectNamedPipe)

    def send(self, data: bytes | memoryview, fd: int | None = None, wait: bool = False) -> int:
        """Windows finishes a write by itself, so only the next write has to wait for it."""
        writing = self._writing
        if writing.is_begun and not (wait or writing.done.is_set()):
            return 0
        with self._lock:
            if self._is_shut or (writing.is_begun and writing.finish() is None):
                raise BrokenPipeError
            piece = bytes(data[:_LARGEST_WRITE])
            writing.begin(kernel.WriteFile, piece, len(piece), None)
        if not (wait or writing.done.is_set()):
            if not hasattr(self._thread_storage, "guard"):
                self._thread_storage.guard = _ThreadExitGuard(writing.done)
        elif writing.finish() is None:
            raise BrokenPipeError
        return len(piece)

    def receive_into(self, buffer: memoryview, wait: bool) -> int | None:
        reading = self._reading
        count = DWORD()
        while True:
            with self._lock:
                if self._is_shut:
                    return 0
                if not kernel.PeekNamedPipe(self._pipe.value, None, 0, None, ctypes.byref(count), None):
                    return 0
                if reading.is_begun and (count.value or reading.done.is_set()):
                    reading.finish()
                if count.value:
                    target = ctypes.byref(ctypes.c_char.from_buffer(buffer))
                    reading.begin(kernel.ReadFile, target, min(count.value, len(buffer)), None)
                    return reading.finish() or 0
            if not wait:
                return None
            self.wait(None)

    def export_fd(self, fd: int) -> int:
        try:
            return -1 if self._peer is None else win32.duplicate_into(fd, self._peer.value)
        except OSError:
            return -1

    def import_fd(self, number: int) -> int:
        return number

    def handles(self, events: int) -> list[tuple[int, int]]:
        with self._lock:
            if events & READ and not (self._reading.is_begun or self._is_shut):
                # A read of no bytes ends when there are some, and takes none.
                self._reading.begin(kernel.ReadFile, b"", 0, None)
        both = (self._reading.done.value, READ), (self._writing.done.value, WRITE)
        return [(handle, event) for handle, event in both if events & event]

    def wait(self, timeout: float | None) -> bool:
        [(readable, _)] = self.handles(READ)
        return bool(win32.wait([readable], timeout))

    def shutdown(self) -> None:
        """End every wait and read, on any thread."""
        with self._lock:
            if not self._is_shut:
                self._is_shut = True
                kernel.CancelIoEx(self._pipe.value, None)
                # The system writes to an operation's memory until it has ended.
                for operation in (self._reading, self._writing):
                    win32.wait([operation.done.value], None)

    def close(self) -> None:
        self.shutdown()
        self._pipe.close()
        self._peer = None

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()


def pair() -> tuple[Connection, Handle]:
    """Our end, and the one for a new process to adopt."""
    name = rf"\\.\pipe\gpupool-{os.getpid()}-{secrets.token_hex(16)}"
    ours = serve_pipe(name)
    theirs = open_pipe(name)
    return Connection(ours), theirs


class Pipe(Handle):
    """One end of a pipe that never waits: reading gives None if it is empty. Several processes may read it."""

    def read(self, size: int) -> bytes | None:
        buffer = ctypes.create_string_buffer(size)
        count = DWORD()
        if kernel.ReadFile(self.value, buffer, size, ctypes.byref(count), None):
            return buffer.raw[: count.value] or None
        return None if ctypes.get_last_error() == _ERROR_NO_DATA else b""

    def write(self, data: bytes) -> None:
        win32.check(kernel.WriteFile(self.value, data, len(data), ctypes.byref(DWORD()), None))


def pipe() -> tuple[Pipe, Pipe]:
    """The reading end and the writing end of a new pipe."""
    read = HANDLE()
    write = HANDLE()
    win32.check(kernel.CreatePipe(ctypes.byref(read), ctypes.byref(write), None, 1 << 16))
    ends = Pipe(read.value), Pipe(write.value)
    win32.check(kernel.SetNamedPipeHandleState(read, ctypes.byref(DWORD(_PIPE_NOWAIT)), None, None))
    return ends


class HandleSource:
    """A source that is ready when any of its handles is: an event that is set, or a process that has ended."""

    def __init__(self, *handles: Handle) -> None:
        self._handles = handles

    def handles(self, events: int) -> list[tuple[int, int]]:
        return [(handle.value, READ) for handle in self._handles]

    def close(self) -> None:
        for handle in self._handles:
            handle.close()


class Wakeup(BaseWakeup):
    """An event that a selector watches. It is ready from `wake` until `clear`."""

    def __init__(self) -> None:
        self._event = Handle.event()
        self.handles = HandleSource(self._event).handles
        super().__init__(kernel.SetEvent, self._event.value)

    def clear(self) -> None:
        kernel.ResetEvent(self._event.value)

    def close(self) -> None:
        super().close()
        self._event.close()


class Selector:
    """Waits for many sources at once."""

    def __init__(self) -> None:
        self._watched: dict[Source, tuple[Any, int]] = {}

    def watch(self, source: Source, data: object, events: int = READ) -> None:
        """Have `select` return `data` when `source` is ready. A second call replaces the first."""
        self._watched[source] = data, events

    def ignore(self, source: Source) -> None:
        self._watched.pop(source, None)

    def select(self, timeout: float | None) -> list[tuple[Any, int]]:
        """The data of each source that is ready, and for what."""
        waits = [
            (source, handle, event)
            for source, (_, events) in self._watched.items()
            for handle, event in source.handles(events)
        ]
        ready: dict[Source, int] = {}
        for index in win32.wait([handle for _, handle, _ in waits], timeout):
            source, _, event = waits[index]
            ready[source] = ready.get(source, 0) | event
        found = []
        for source, events in ready.items():
            data, _ = self._watched[source]
            found.append((data, events))
        return found

    def close(self) -> None:
        self._watched.clear()
