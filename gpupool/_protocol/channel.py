"""A channel carries messages over one connection: many to a write, and each segment's descriptor once.

Each write is a frame: its length, then a pickled list of messages in their `wire_format`.
"""

import abc
import collections
import pickle
import struct
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from gpupool._os.ipc.base import BaseConnection
from gpupool._os.memory import Segment
from gpupool._protocol.messages import Attach, Forget
from gpupool._protocol.wire_format import WITH_DESCRIPTOR, Flat, Message, flatteners, restorers

_LENGTH = struct.Struct("Q")
_READ_SIZE = 1 << 20


class HasId(Protocol):
    """Something that a peer is told of once, and keeps until it is told to forget: a segment or a definition."""

    id: int


class HasDescriptor(Protocol):
    @property
    def fd(self) -> int: ...


class BaseChannel(abc.ABC):
    """One end of any channel. It is not thread-safe, except that anything it has introduced may die on any thread."""

    def __init__(self, notify: Callable[[], None]) -> None:
        """`notify` is called, on any thread, when a death has left something to flush."""
        self._notify = notify
        self._batch: list[Flat] = []
        self._known: dict[int, weakref.ref[Any]] = {}
        self._gone: collections.deque[int] = collections.deque()

    def put(self, message: Message) -> None:
        self._batch.append(flatteners[type(message)](message))

    def introduce(self, thing: HasId) -> bool:
        """Whether `thing` is new to the peer, which is told to forget it when it dies here."""
        if thing.id in self._known:
            return False
        # Not `self`, which the callback would keep alive.
        id, gone, notify = thing.id, self._gone, self._notify

        def died(_: object) -> None:
            gone.append(id)
            notify()

        self._known[id] = weakref.ref(thing, died)
        return True

    def _put_forgotten(self) -> None:
        while self._gone:
            id = self._gone.popleft()
            del self._known[id]
            self.put(Forget(id))

    @property
    @abc.abstractmethod
    def has_unsent(self) -> bool: ...

    @abc.abstractmethod
    def attach(self, segment: Segment) -> None:
        """See that the peer has `segment` mapped before it reads any later message."""

    @abc.abstractmethod
    def flush(self, wait: bool) -> None:
        """Write what has been put. Raises `OSError` if the peer is gone."""

    @abc.abstractmethod
    def wait(self, timeout: float | None) -> bool:
        """Whether there is something to read within `timeout` seconds."""

    @abc.abstractmethod
    def receive(self, wait: bool) -> list[Message]:
        """The messages that one read completes, which may be none. Raises `EOFError` at the end."""


class Channel(BaseChannel):
    """A channel to a process on this machine."""

    def __init__(
        self,
        connection: BaseConnection,
        notify: Callable[[], None] = lambda: None,
        read_size: int = _READ_SIZE,
        largest: int = sys.maxsize,
    ) -> None:
        """A frame past `largest` bytes is refused before it is read."""
        self._largest = largest
        super().__init__(notify)
        self._connection = connection
        self._unsent: collections.deque[tuple[memoryview, HasDescriptor | None]] = collections.deque()
        self._scratch = memoryview(bytearray(read_size))
        self._unread = bytearray()

    @property
    def has_unsent(self) -> bool:
        return bool(self._batch or self._unsent or self._gone)

    def attach(self, segment: Segment) -> None:
        if self.introduce(segment):
            self.put_with_descriptor(Attach(segment.id, segment.size, -1, segment.sharing, segment.is_common), segment)

    def put_with_descriptor(self, message: Any, holder: HasDescriptor) -> None:
        """The peer finds its own copy of the descriptor in the message's `fd`."""
        self.put(message._replace(fd=self._connection.export_fd(holder.fd)))
        self._queue_frame(holder)

    def flush(self, wait: bool) -> None:
        if self._gone:
            self._put_forgotten()
        if self._batch and self._unsent:
            self._queue_frame(None)
        elif self._batch:  # the usual case, in which nothing needs to be queued
            frame = self._frame()
            count = self._connection.send(frame, None, wait)
            if count == len(frame):
                return
            self._unsent.append((memoryview(frame)[count:], None))
        while self._unsent:
            data, holder = self._unsent[0]
            if not (count := self._connection.send(data, None if holder is None else holder.fd, wait)):
                return
            if count == len(data):
                self._unsent.popleft()
            else:
                self._unsent[0] = (data[count:], None)

    def wait(self, timeout: float | None) -> bool:
        return self._connection.wait(timeout)

    def receive(self, wait: bool) -> list[Message]:
        if (count := self._connection.receive_into(self._scratch, wait)) is None:
            return []
        if not count:
            raise EOFError
        (length,) = _LENGTH.unpack_from(self._scratch)
        if not self._unread and _LENGTH.size + length == count and count <= self._largest:
            return self._read_frame(self._scratch[_LENGTH.size : count], [])  # exactly one frame, as is usual
        self._unread += self._scratch[:count]
        return self._parse()

    def close(self) -> None:
        self._connection.close()
        self._batch.clear()
        self._unsent.clear()
        self._known.clear()

    def _frame(self) -> bytes:
        data = pickle.dumps(self._batch, pickle.HIGHEST_PROTOCOL)
        self._batch = []
        return _LENGTH.pack(len(data)) + data

    def _queue_frame(self, holder: HasDescriptor | None) -> None:
        self._unsent.append((memoryview(self._frame()), holder))

    def _read_frame(self, frame: memoryview, messages: list[Message]) -> list[Message]:
        for flat in pickle.loads(frame):
            message: Any = restorers[flat[0]](flat)
            if type(message) in WITH_DESCRIPTOR:
                message = message._replace(fd=self._connection.import_fd(message.fd))
            messages.append(message)
        return messages

    def _parse(self) -> list[Message]:
        messages: list[Message] = []
        position = 0
        size = len(self._unread)
        with memoryview(self._unread) as view:
            while (start := position + _LENGTH.size) <= size:
                (length,) = _LENGTH.unpack_from(view, position)
                if length > self._largest:
                    raise EOFError(f"a frame of {length:,} bytes")
                end = start + length
                if end > size:
                    break
                self._read_frame(view[start:end], messages)
                position = end
        del self._unread[:position]
        return messages
