"""Tasks that have been reported done, though their GPU may still be running their kernels or downloading results.

The GPU counts each of those ends on the status page, which wakes nobody. So whoever waits for one looks at the page
again and again, ever less often.
"""

import collections
import math
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from gpupool._protocol.status_page import StatusPage

_T = TypeVar("_T")
_LONGEST_PAUSE = 0.02
# A pause is this share of the wait so far, and so makes a result at most that much later.
_PAUSE_PER_SECOND_WAITED = 1 / 32


class AwaitingCount(Generic[_T]):
    """One worker's, oldest first. Each is whatever its receiver needs to go on once it has been counted."""

    def __init__(self, read_count: Callable[[], int], shortest_pause: float) -> None:
        self._read_count = read_count
        self._shortest_pause = shortest_pause
        self.waiting: collections.deque[_T] = collections.deque()
        self._taken = 0
        self._waiting_since = 0.0

    @classmethod
    def of_kernels(cls, status_page: StatusPage) -> "AwaitingCount[_T]":
        """There is less hurry, since the next task's report soon follows their end, and wakes the caller."""
        return cls(lambda: status_page.computed, shortest_pause=0.001)

    @classmethod
    def of_downloads(cls, status_page: StatusPage) -> "AwaitingCount[_T]":
        return cls(lambda: status_page.downloads, shortest_pause=0.00002)

    def add(self, result: _T) -> None:
        if not self.waiting:
            self._waiting_since = time.perf_counter()
        self.waiting.append(result)

    def take_finished(self) -> Iterator[_T]:
        while self.waiting and self._taken < self._read_count():
            self._taken += 1
            self._waiting_since = time.perf_counter()
            yield self.waiting.popleft()

    def pause(self) -> float:
        """The seconds to leave before looking again."""
        if not self.waiting:
            return math.inf
        waited = time.perf_counter() - self._waiting_since
        return min(_LONGEST_PAUSE, max(self._shortest_pause, waited * _PAUSE_PER_SECOND_WAITED))
