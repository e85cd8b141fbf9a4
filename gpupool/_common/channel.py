"""Messages over one socket: many to a write, each segment's descriptor once."""

import array
import collections
import os
import pickle
import select
import socket
import struct
import sys
import typing
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from gpupool._common.memory import Segment
from gpupool._common.messages import Attach, Forget, Message

_TYPES = typing.get_args(Message)
_TAGS = {kind: tag for tag, kind in enumerate(_TYPES)}
_WITH_DESCRIPTOR = {kind for kind in _TYPES if "fd" in kind._fields}
_LENGTH = struct.Struct("Q")
_READ_SIZE = 1 << 20
_FD_SPACE = socket.CMSG_SPACE(4)
# As plain integers: arithmetic on the enums costs more than the system calls.
_CLOEXEC, _DONTWAIT = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_DONTWAIT)
_NOSIGNAL, _TRUNCATED = int(socket.MSG_NOSIGNAL), int(socket.MSG_CTRUNC)


class Shared(Protocol):
    id: int


class HasDescriptor(Protocol):
    @property
    def fd(self) -> int: ...


class Channel:
    """One end. It is not thread-safe, except that anything it has introduced may die on any thread."""

    def __init__(
        self,
        sock: socket.socket,
        notify: Callable[[], None] = lambda: None,
        read_size: int = _READ_SIZE,
        largest: int = sys.maxsize,
    ) -> None:
        """A frame past `largest` bytes is refused before it is read."""
        self._largest = largest
        sock.setblocking(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _READ_SIZE)
        self._sock = sock
        self._notify = notify
        self._batch: list[tuple[Any, ...]] = []
        self._unsent: collections.deque[tuple[memoryview, HasDescriptor | None]] = collections.deque()
        self._scratch = memoryview(bytearray(read_size))
        self._unread = bytearray()
        self._fds: collections.deque[int] = collections.deque()
        self._known: dict[int, weakref.ref[Any]] = {}
        self._gone: collections.deque[int] = collections.deque()

    def fileno(self) -> int:
        return self._sock.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._batch or self._unsent or self._gone)

    def put(self, message: Message) -> None:
        self._batch.append((_TAGS[type(message)], *message))

    def introduce(self, thing: Shared) -> bool:
        """Whether `thing` is new to the peer, which is told to forget it when it dies here."""
        if thing.id in self._known:
            return False
        id, gone, notify = thing.id, self._gone, self._notify

        def died(_: object) -> None:
            gone.append(id)
            notify()

        self._known[id] = weakref.ref(thing, died)
        return True

    def attach(self, segment: Segment) -> None:
        """See that the peer has `segment` mapped before it reads any later message."""
        if self.introduce(segment):
            self.put_with_descriptor(Attach(segment.id, segment.size, -1, segment.sharing), segment)

    def put_with_descriptor(self, message: Message, holder: HasDescriptor) -> None:
        """The peer finds its own copy of the descriptor in the message's `fd`."""
        self.put(message)
        self._seal(holder)

    def flush(self, wait: bool) -> None:
        """Write what has been put. Raises `OSError` if the peer is gone."""
        while self._gone:
            id = self._gone.popleft()
            del self._known[id]
            self.put(Forget(id))
        flags = _NOSIGNAL if wait else _NOSIGNAL | _DONTWAIT
        if self._batch and self._unsent:
            self._seal(None)
        elif self._batch:  # the usual case, in which nothing needs to be queued
            frame = self._frame()
            try:
                count = self._sock.send(frame, flags)
            except BlockingIOError:
                count = 0
            if count == len(frame):
                return
            self._unsent.append((memoryview(frame)[count:], None))
        while self._unsent:
            data, segment = self._unsent[0]
            try:
                if segment is None:
                    count = self._sock.send(data, flags)
                else:
                    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [segment.fd]))
                    count = self._sock.sendmsg([data], [rights], flags)
            except BlockingIOError:
                return
            if count == len(data):
                self._unsent.popleft()
            else:
                self._unsent[0] = (data[count:], None)

    def wait(self, timeout: float) -> bool:
        """Whether there is something to read within `timeout` seconds."""
        poller = select.poll()
        poller.register(self._sock, select.POLLIN)
        return bool(poller.poll(max(0.0, timeout) * 1000))

    def receive(self, wait: bool) -> list[Message]:
        """The messages that one read completes, which may be none. Raises `EOFError` at the end."""
        try:
            count, rights, flags, _ = self._sock.recvmsg_into(
                [self._scratch], _FD_SPACE, _CLOEXEC if wait else _CLOEXEC | _DONTWAIT
            )
        except BlockingIOError:
            return []
        except ConnectionError:
            count = 0
        if not count:
            raise EOFError
        if rights or flags & _TRUNCATED:
            self._fds.append(array.array("i", rights[0][2])[0] if rights and rights[0][2] else -1)
        if not self._unread and _LENGTH.size + _LENGTH.unpack_from(self._scratch)[0] == count <= self._largest:
            return self._open(self._scratch[_LENGTH.size : count], [])  # exactly one frame, as is usual
        self._unread += self._scratch[:count]
        return self._parse()

    def close(self) -> None:
        self._sock.close()
        self._batch.clear()
        self._unsent.clear()
        self._known.clear()
        while self._fds:
            if (fd := self._fds.pop()) >= 0:
                os.close(fd)

    def _frame(self) -> bytes:
        data = pickle.dumps(self._batch, pickle.HIGHEST_PROTOCOL)
        self._batch = []
        return _LENGTH.pack(len(data)) + data

    def _seal(self, holder: HasDescriptor | None) -> None:
        self._unsent.append((memoryview(self._frame()), holder))

    def _open(self, frame: memoryview, messages: list[Message]) -> list[Message]:
        for fields in pickle.loads(frame):
            kind = _TYPES[fields[0]]
            message = tuple.__new__(kind, fields[1:])
            messages.append(message._replace(fd=self._fds.popleft()) if kind in _WITH_DESCRIPTOR else message)
        return messages

    def _parse(self) -> list[Message]:
        messages: list[Message] = []
        position, size = 0, len(self._unread)
        with memoryview(self._unread) as view:
            while (start := position + _LENGTH.size) <= size:
                end = start + _LENGTH.unpack_from(view, position)[0]
                if end - start > self._largest:
                    raise EOFError(f"a frame of {end - start:,} bytes")
                if end > size:
                    break
                self._open(view[start:end], messages)
                position = end
        del self._unread[:position]
        return messages
