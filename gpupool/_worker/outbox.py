"""The worker's way of writing to its channel, from any thread and from the middle of user code."""

import collections
import threading

from gpupool._os.memory import Segment
from gpupool._protocol.channel import Channel
from gpupool._protocol.wire_format import Message


class Outbox:
    """Messages wait here, so that one that is put in the middle of a write cannot tear it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._waiting: collections.deque[Message | Segment] = collections.deque()
        # Takes a message, or a segment for the caller to map before it reads the messages that follow.
        self.put = self._waiting.append
        self._lock = threading.RLock()
        self._is_writing = False

    @property
    def has_unsent(self) -> bool:
        return bool(self._waiting) or self._channel.has_unsent

    def flush_without_waiting(self) -> None:
        """What the channel has no room for is left to the next flush, and all of it to a thread that is writing."""
        if self.has_unsent and self._lock.acquire(blocking=False):
            try:
                self.flush(wait=False)
            finally:
                self._lock.release()

    def flush(self, wait: bool = True) -> None:
        waiting = self._waiting
        channel = self._channel
        with self._lock:
            if self._is_writing:  # a finalizer has printed, in the middle of the loop below
                return
            self._is_writing = True
            try:
                while True:
                    while waiting:
                        item = waiting.popleft()
                        if isinstance(item, tuple):
                            channel.put(item)
                        else:
                            channel.attach(item)
                    channel.flush(wait)
                    if not waiting:
                        return
            finally:
                self._is_writing = False
