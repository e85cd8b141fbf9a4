"""The worker's way of writing to its channel, from any thread and from the middle of user code."""

import collections
import threading

from gpupool._os.memory import Segment
from gpupool._protocol.channel import Channel
from gpupool._protocol.wire_format import Message


class Outbox:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._waiting: collections.deque[Message | Segment] = collections.deque()
        # A segment is attached before the messages that follow it are read.
        self.put = self._waiting.append
        self._lock = threading.RLock()
        self._writing = False

    @property
    def has_unsent(self) -> bool:
        return bool(self._waiting) or self._channel.has_unsent

    def flush(self) -> None:
        with self._lock:
            if self._writing:  # a finalizer has printed, in the middle of the loop below
                return
            self._writing = True
            waiting, channel = self._waiting, self._channel
            try:
                while True:
                    while waiting:
                        if type(item := waiting.popleft()) is Segment:
                            channel.attach(item)
                        else:
                            channel.put(item)  # type: ignore[arg-type]
                    channel.flush(wait=True)
                    if not waiting:
                        return
            finally:
                self._writing = False
