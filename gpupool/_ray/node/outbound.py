"""On a node: a worker's messages on their way to the caller, with its large buffers as arrays for Ray to store."""

import collections
import pickle
from collections.abc import Callable

from gpupool._protocol.channel import flatten
from gpupool._protocol.messages import Attach, BlockId, Done, Failed, Forget, Message
from gpupool._ray import wire
from gpupool._shm.lending import Borrower, Bytes


class Outbound:
    def __init__(self, wake: Callable[[object], object]) -> None:
        """The worker has a block back, and `wake` is called, once Ray has stored it and dropped the array."""
        self.results = Borrower(wake)
        # In order. A result that is still leaving the GPU holds up those behind it.
        self.waiting: collections.deque[Message] = collections.deque()
        # Results that the landing pipe has told of, and those that have gone on.
        self.landed = self._unloaded = 0

    def take(self, has_ended: bool, landed_by_board: int) -> tuple[bytes, list[Bytes]]:
        """The messages that can go, pickled unless there are none, and their buffers."""
        messages: list[Message] = []
        arrays: list[Bytes] = []

        def lift(place: BlockId, nbytes: int) -> BlockId:
            arrays.append(self.results.borrow(place, nbytes))
            return 0, len(arrays) - 1

        while self.waiting:
            match message := self.waiting.popleft():
                case Done(leaving=True) if self._unloaded >= max(self.landed, landed_by_board):
                    if not has_ended:
                        self.waiting.appendleft(message)
                        break
                case Done():
                    self._unloaded += message.leaving
                    outcomes = wire.with_blocks_moved(message.outcomes, lift)
                    messages.append(
                        Done(message.ticket, outcomes, message.seconds, message.usage, [], False, message.out_of_memory)
                    )
                case Failed(ticket, outcome):
                    messages.append(Failed(ticket, *wire.with_blocks_moved([outcome], lift)))
                case Attach():
                    self.results.attach(message)
                case Forget(id):
                    self.results.forget(id)
                case _:
                    messages.append(message)
        return pickle.dumps(list(map(flatten, messages)), pickle.HIGHEST_PROTOCOL) if messages else b"", arrays
