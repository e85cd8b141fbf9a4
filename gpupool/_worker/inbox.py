"""What the caller has sent and the worker has yet to act on."""

import collections
import contextlib
import itertools

from gpupool._device.transfers import Transfers, Upcoming
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import Attach, Release, Run
from gpupool._protocol.wire_format import Message


class Inbox:
    """Reads the channel, also in the middle of a task, so that the next tasks' uploads can begin."""

    def __init__(self, channel: Channel, transfers: Transfers) -> None:
        self._channel = channel
        self._transfers = transfers
        self.runs: collections.deque[Run] = collections.deque()
        # For the loop to handle between tasks, in order.
        self.others: collections.deque[Message] = collections.deque()
        # Whether the channel has been read during the running task.
        self.has_read_ahead = False

    def read(self, wait: bool) -> None:
        self.others += self._channel.receive(wait)
        self.sort()

    def read_ahead(self) -> None:
        """In the middle of a task. If the caller has gone, the next read will say so."""
        self.has_read_ahead = True
        with contextlib.suppress(EOFError):
            self.read(wait=False)

    def upcoming(self, run: Run, index: int, count: int) -> list[Upcoming]:
        """The `count` items that follow the one at `index` of `run`."""
        items = [(item, run.in_place) for item in run.items[index + 1 : index + 1 + count]]
        for later in itertools.islice(self.runs, count):
            items += [(item, later.in_place) for item in later.items[:count]]
        return items[:count]

    def sort(self) -> bool:
        """Take in tasks and blocks, up to the first message that could disturb a running task.

        Returns whether there is such a message.
        """
        others = self.others
        while others:
            message = others[0]
            if type(message) is Run:
                self.runs.append(message)
            elif type(message) is Release:
                self._transfers.lender.take_back(message)
            elif type(message) is Attach:
                self._transfers.inputs.borrower.attach(message)
            else:
                return True
            others.popleft()
        return False
