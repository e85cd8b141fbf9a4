"""Local addresses that any process can connect to, on Windows. None is on the network.

A door is a named event, which is set when it is shut. Whoever accepts there serves a pipe of the same name.
"""

import ctypes
import os
import secrets
import sys
from ctypes.wintypes import DWORD
from typing import Any

from gpupool._os import win32
from gpupool._os.ipc.base import READ
from gpupool._os.ipc.windows import Connection, Signals, open_pipe, serve_pipe
from gpupool._os.win32 import Handle, kernel

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

_MAY_WAIT = 0x00100000
# How many clients can connect between two looks. Any more try again.
_INSTANCES = 8


def _event_name(address: bytes) -> str:
    return f"Local\\{address.decode()}"


def _pipe_name(address: bytes) -> str:
    return rf"\\.\pipe\{address.decode()}"


def _meet(stream: Connection, ask: Any) -> Connection:
    if ask(stream.fileno(), ctypes.byref(pid := DWORD())):
        stream.meet(pid.value)
    return stream


class Listener:
    """Its owner keeps it open, and passes `fd` to whichever process is to accept."""

    def __init__(self) -> None:
        self.address = f"gpupool-{secrets.token_hex(12)}-{os.getpid()}".encode()
        self._event = Handle.event(_event_name(self.address))
        self.fd = self._event.value

    def shut(self) -> None:
        """Refuse new connections, also where a busy worker still has it open."""
        kernel.SetEvent(self.fd)

    def __del__(self) -> None:
        if hasattr(self, "fd") and not self._event.closed:
            self.shut()


class Acceptor:
    def __init__(self, fd: int, address: bytes) -> None:
        self._door, self._name = Handle(fd), _pipe_name(address)
        self._instances = [self._instance() for _ in range(_INSTANCES)]
        self.is_shut = self._door.is_set

    def _instance(self) -> Connection:
        stream = Connection(serve_pipe(self._name))
        stream.await_client()
        return stream

    def handles(self, events: int) -> list[tuple[int, int]]:
        return [instance.handles(READ)[0] for instance in self._instances]

    def accept(self) -> Connection:
        """`BlockingIOError` if nobody is waiting."""
        for index in win32.wait([handle for handle, _ in self.handles(READ)], 0):
            stream, self._instances[index] = self._instances[index], self._instance()
            return _meet(stream, kernel.GetNamedPipeClientProcessId)
        raise BlockingIOError

    def close(self) -> None:
        for instance in self._instances:
            instance.close()
        self._door.close()


def watch_owner(address: bytes) -> Signals:
    """A source that is ready once the owner of a door has shut it, or died. `ConnectionError` if that is so now."""
    try:
        event = Handle(kernel.OpenEventW(_MAY_WAIT, False, _event_name(address)))
        owner = Handle(kernel.OpenProcess(_MAY_WAIT, False, int(address.rpartition(b"-")[2])))
    except OSError:
        raise ConnectionRefusedError from None
    if event.is_set() or owner.is_set():
        raise ConnectionRefusedError
    return Signals(event, owner)


def connect(address: bytes) -> Connection:
    """Never waits. `ConnectionError` if the door is shut, and `BlockingIOError` if it may do later."""
    watch_owner(address).close()
    try:
        pipe = open_pipe(_pipe_name(address))
    except OSError:  # every instance is taken, or the worker has yet to start
        raise BlockingIOError from None
    return _meet(Connection(pipe), kernel.GetNamedPipeServerProcessId)
