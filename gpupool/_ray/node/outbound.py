"""On a node: a worker's messages on their way to the caller, with its large buffers as arrays for Ray to store."""

import collections
import pickle
from collections.abc import Callable

from gpupool._protocol.gpu_counts import AwaitingCount
from gpupool._protocol.messages import Attach, Done, Failed, Forget
from gpupool._protocol.payloads import BlockId
from gpupool._protocol.status_page import StatusPage
from gpupool._protocol.wire_format import Message, flatten
from gpupool._ray import wire
from gpupool._shm.lending import Borrower, Bytes


class Outbound:
    """Queues the messages, and borrows the blocks of their results from the worker without copying them."""

    def __init__(self, status_page: StatusPage, wake: Callable[[object], object]) -> None:
        """The worker has a block back, and `wake` is called, once Ray has stored it and dropped the array."""
        self.results = Borrower(wake)
        # In order. A result that is still downloading holds up those behind it.
        self.waiting: collections.deque[Message] = collections.deque()
        self.downloads: AwaitingCount[Done] = AwaitingCount.of_downloads(status_page)

    def take(self, has_ended: bool) -> tuple[bytes, list[Bytes]]:
        """The messages that can go, pickled unless there are none, and their buffers."""
        messages: list[Message] = []
        arrays: list[Bytes] = []

        def borrow(block: BlockId, nbytes: int) -> BlockId:
            arrays.append(self.results.borrow(block, nbytes))
            return 0, len(arrays) - 1

        while True:
            for done in self.downloads.take_finished():
                self.waiting.appendleft(done._replace(is_downloading=False))
            if not self.waiting or (self.downloads.waiting and not has_ended):
                break
            message = self.waiting.popleft()
            match message:
                case Done(is_downloading=True):
                    self.downloads.add(message)
                case Done():
                    outcomes = wire.with_blocks_moved(message.outcomes, borrow)
                    # What the worker has borrowed is `Inbound`'s, and no concern of the caller's.
                    messages.append(message._replace(outcomes=outcomes, borrowed=[]))
                case Failed(ticket, outcome):
                    messages.append(Failed(ticket, *wire.with_blocks_moved([outcome], borrow)))
                case Attach():
                    self.results.attach(message)
                case Forget(id):
                    self.results.forget(id)
                case _:
                    messages.append(message)
        if not messages:
            return b"", arrays
        return pickle.dumps(list(map(flatten, messages)), pickle.HIGHEST_PROTOCOL), arrays
