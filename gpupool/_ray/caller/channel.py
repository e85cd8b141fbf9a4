"""The caller's end of the channel to a worker on a node. To a worker handle it looks like one on this machine."""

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
from gpupool._ray.caller.object_store import ObjectStore
from gpupool._shm import parallel_copy
from gpupool._shm.arena import Arena
from gpupool._shm.lending import Bytes, Lender


class RemoteChannel(BaseChannel):
    """What is put goes out as a `Delivery`. What arrives in a `Report` waits here for the supervisor to receive it.

    It copies results out of Ray's store into an arena of its own, since Ray's arrays are read-only and end with the
    session. So it is this, and not the worker, that lends the caller their blocks.
    """

    def __init__(
        self, store: ObjectStore, deliver: Callable[[wire.Delivery], None], notify: Callable[[], None]
    ) -> None:
        super().__init__(notify)
        self._store = store
        self._deliver = deliver
        # Ready when there is something to receive.
        self.wakeup = Wakeup()
        # Whether the worker has been started, so that deliveries may go; and whether it has been sent `Stop`.
        self.is_open = False
        self.has_sent_stop = False

        # The next delivery, but for its messages.
        self._delivery_number = 0
        self._buffers: list[wire.RemoteBuffer] = []
        self.tickets: list[int] = []

        # Messages, and each of the arena's segments ahead of the first message that refers to it.
        inbox: collections.deque[Any] = collections.deque()
        self._inbox = inbox
        # The callback must not refer to `self`, which a result that outlives the pool would then keep alive.
        self.arena = Arena(on_drop=lambda segment: inbox.append(Forget(segment.id)))
        self._announced: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._lender = Lender()

    def put(self, message: Message) -> None:
        if type(message) is Release:
            self._lender.take_back(message)
            self._notify()  # so that the arena is tidied
        elif type(message) is not Setup:  # the actor has had it
            if type(message) is Stop:
                self.has_sent_stop = True
            super().put(message)

    def attach(self, segment: Segment) -> None:
        if self.introduce(segment):
            self._buffers.append(self._store.remote_buffer(segment))

    @property
    def has_unsent(self) -> bool:
        """Ray takes all that it is given, once the worker has started."""
        return self.is_open and bool(self._batch or self._gone)

    def flush(self, wait: bool) -> None:
        self._put_forgotten()
        messages = pickle.dumps(self._batch, pickle.HIGHEST_PROTOCOL)
        delivery = wire.Delivery(self._delivery_number, self._buffers, self.tickets, messages)
        self._delivery_number += 1
        self._buffers = []
        self.tickets = []
        self._batch = []
        self._deliver(delivery)

    def arrive(self, data: bytes, arrays: list[Bytes], clock_offset: float) -> None:
        """Take in a report's messages and buffers, on its process's thread. `clock_offset` corrects its times."""

        def copy_out(remote: BlockId, nbytes: int) -> BlockId:
            _, index = remote
            block = self.arena.allocate(nbytes)
            parallel_copy.copy(block.address, arrays[index].ctypes.data, nbytes, (block, arrays))
            if block.segment not in self._announced:
                block.segment.close_descriptor()  # no other process maps it
                self._announced.add(block.segment)
                self._inbox.append(block.segment)
            self._lender.lend([block])
            return block.id

        batch = pickle.loads(data) if data else []
        for message in map(restore, batch):
            match message:
                case Done() if arrays:
                    message = message._replace(outcomes=wire.with_blocks_moved(message.outcomes, copy_out))
                case Failed(ticket, outcome):
                    message = Failed(ticket, *wire.with_blocks_moved([outcome], copy_out))
                case Traced():
                    spans = [(lane, start + clock_offset, end + clock_offset) for lane, start, end in message.spans]
                    message = message._replace(spans=spans)
            self._inbox.append(message)
        self.wakeup.wake()

    def post(self, message: Message) -> None:
        """Have the supervisor receive a message that the worker did not send."""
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
        self._batch = []
        self._buffers = []
        self._lender = Lender()
        self._inbox.clear()
        self.arena = Arena()
