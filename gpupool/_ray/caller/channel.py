"""The caller's end of the channel to a worker on a node. To a link it looks like one on this machine."""

import collections
import pickle
import weakref
from collections.abc import Callable
from typing import Any

from gpupool._os.ipc import Wakeup
from gpupool._os.memory import Segment
from gpupool._protocol.channel import BaseChannel
from gpupool._protocol.messages import Done, Failed, Forget, Release, Setup, Stop, Traced
from gpupool._protocol.payloads import BlockId
from gpupool._protocol.wire_format import Message, restore
from gpupool._ray import wire
from gpupool._ray.caller.object_store import Store
from gpupool._shm import parallel_copy
from gpupool._shm.arena import Arena
from gpupool._shm.lending import Bytes, Lender


class RemoteChannel(BaseChannel):
    def __init__(self, store: Store, deliver: Callable[[wire.Delivery], None], notify: Callable[[], None]) -> None:
        super().__init__(notify)
        self._store, self._deliver = store, deliver
        self.wakeup = Wakeup()
        self.is_open = self.is_dismissed = False
        self.tickets: list[int] = []
        self._cargo: list[wire.RemoteBuffer] = []
        self._deliveries = 0
        self._inbox: collections.deque[Any] = collections.deque()
        # Ray's arrays are read-only and end with the session, so results are copied into memory of our own.
        self.arena = Arena(on_drop=lambda segment, post=self._inbox.append: post(Forget(segment.id)))  # type: ignore[misc]
        self._shown: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._lender = Lender()

    def put(self, message: Message) -> None:
        if type(message) is Release:
            self._lender.take_back(message)
            self._notify()  # so that the arena is tidied
        elif type(message) is not Setup:  # the host has had it
            self.is_dismissed |= type(message) is Stop
            super().put(message)

    def attach(self, segment: Segment) -> None:
        if self.introduce(segment):
            self._cargo.append(self._store.cargo(segment))

    @property
    def has_unsent(self) -> bool:
        """Ray takes all that it is given, once the worker has started."""
        return self.is_open and bool(self._batch or self._gone)

    def flush(self, wait: bool) -> None:
        self._put_forgotten()
        messages = pickle.dumps(self._batch, pickle.HIGHEST_PROTOCOL)
        delivery = wire.Delivery(self._deliveries, self._cargo, self.tickets, messages)
        self._deliveries, self._cargo, self.tickets, self._batch = self._deliveries + 1, [], [], []
        self._deliver(delivery)

    def arrive(self, data: bytes, arrays: list[Bytes], clock_offset: float) -> None:
        """On the thread that listens to the host."""

        def keep(place: BlockId, nbytes: int) -> BlockId:
            block = self.arena.allocate(nbytes)
            parallel_copy.copy(block.address, arrays[place[1]].ctypes.data, nbytes, (block, arrays))
            if block.segment not in self._shown:
                block.segment.close_descriptor()  # no other process maps it
                self._shown.add(block.segment)
                self._inbox.append(block.segment)
            self._lender.lend([block])
            return block.id

        for fields in pickle.loads(data) if data else ():
            match message := restore(fields):
                case Done() if arrays:
                    message = message._replace(outcomes=wire.with_blocks_moved(message.outcomes, keep))
                case Failed(ticket, outcome):
                    message = Failed(ticket, *wire.with_blocks_moved([outcome], keep))
                case Traced():
                    spans = [(lane, start + clock_offset, end + clock_offset) for lane, start, end in message.spans]
                    message = message._replace(spans=spans)
            self._inbox.append(message)
        self.wakeup.wake()

    def post(self, message: Message) -> None:
        self._inbox.append(message)
        self.wakeup.wake()

    def wait(self, timeout: float | None) -> bool:
        return bool(self._inbox)

    def receive(self, wait: bool) -> list[Message]:
        self.wakeup.clear()
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def close(self) -> None:
        self.wakeup.close()
        self._known.clear()
        self._batch, self._cargo, self._lender = [], [], Lender()
        self._inbox.clear()
        self.arena = Arena()
