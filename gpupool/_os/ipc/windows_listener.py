"""Local addresses that any process can connect to, on Windows. None is on the network.

A listener is a named event, which is set when it is shut. Whoever accepts there serves a pipe of the same name.
"""

import ctypes
import os
import secrets
import sys
from ctypes.wintypes import DWORD
from typing import Any

from gpupool._os import win32
from gpupool._os.ipc.base import READ
from gpupool._os.ipc.windows import Connection, HandleSource, open_pipe, serve_pipe
from gpupool._os.win32 import Handle, kernel

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

_SYNCHRONIZE = 0x00100000
# How many clients can connect between two calls of `accept`. Any more try again.
_INSTANCES = 8


def _event_name(address: bytes) -> str:
    return f"Local\\{address.decode()}"


def _pipe_name(address: bytes) -> str:
    return rf"\\.\pipe\{address.decode()}"


def _identify_peer(connection: Connection, get_process_id: Any) -> Connection:
    pid = DWORD()
    if get_process_id(connection.fileno(), ctypes.byref(pid)):
        connection.set_peer(pid.value)
    return connection


class Listener:
    """An address that clients can connect to. Its owner keeps it open, and passes `fd` to an `Acceptor` elsewhere."""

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
    """Accepts the connections to another process's `Listener`. A selector can wait for them. It owns `fd`."""

    def __init__(self, fd: int, address: bytes) -> None:
        self._shut_event = Handle(fd)
        self._name = _pipe_name(address)
        self._instances = [self._new_instance() for _ in range(_INSTANCES)]
        self.is_shut = self._shut_event.is_set

    def _new_instance(self) -> Connection:
        connection = Connection(serve_pipe(self._name))
        connection.await_client()
        return connection

    def handles(self, events: int) -> list[tuple[int, int]]:
        return [handle for instance in self._instances for handle in instance.handles(READ)]

    def accept(self) -> Connection:
        """`BlockingIOError` if nobody is waiting."""
        for index in win32.wait([handle for handle, _ in self.handles(READ)], 0):
            connection = self._instances[index]
            self._instances[index] = self._new_instance()
            return _identify_peer(connection, kernel.GetNamedPipeClientProcessId)
        raise BlockingIOError

    def close(self) -> None:
        for instance in self._instances:
            instance.close()
        self._shut_event.close()


def watch_owner(address: bytes) -> HandleSource:
    """A source that is ready once the listener's owner has shut it, or died. `ConnectionError` if that is so now."""
    _, _, owner_pid = address.rpartition(b"-")
    try:
        event = Handle(kernel.OpenEventW(_SYNCHRONIZE, False, _event_name(address)))
        owner = Handle(kernel.OpenProcess(_SYNCHRONIZE, False, int(owner_pid)))
    except OSError:
        raise ConnectionRefusedError from None
    if event.is_set() or owner.is_set():
        raise ConnectionRefusedError
    return HandleSource(event, owner)


def connect(address: bytes) -> Connection:
    """Never waits. Raises `ConnectionError` if the listener is shut, and `BlockingIOError` if a later try may work."""
    watch_owner(address).close()
    try:
        pipe = open_pipe(_pipe_name(address))
    except OSError:  # every instance is taken, or the worker has yet to start
        raise BlockingIOError from None
    return _identify_peer(Connection(pipe), kernel.GetNamedPipeServerProcessId)
