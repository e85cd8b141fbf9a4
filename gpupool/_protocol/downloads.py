"""Results that a worker has reported, and whose bytes may still be on their way from its GPU.

The GPU counts each finished download on the status page, which wakes nobody. So whoever waits for one looks at the
page again and again, ever less often. That lasts only as long as the copy does.
"""

import collections
import time
from collections.abc import Iterator
from typing import Generic, TypeVar

from gpupool._protocol.status_page import StatusPage

_T = TypeVar("_T")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.00002, 0.02
# A pause is this share of the wait so far, and so makes a result at most that much later.
_PAUSE_PER_SECOND_WAITED = 1 / 32


class PendingDownloads(Generic[_T]):
    """One worker's, oldest first. Each is whatever its receiver needs to go on once the bytes are there."""

    def __init__(self, status_page: StatusPage) -> None:
        self._status_page = status_page
        self.waiting: collections.deque[_T] = collections.deque()
        self._taken = 0
        self._waiting_since = 0.0

    def add(self, result: _T) -> None:
        if not self.waiting:
            self._waiting_since = time.perf_counter()
        self.waiting.append(result)

    def take_finished(self) -> Iterator[_T]:
        while self.waiting and self._taken < self._status_page.downloads:
            self._taken += 1
            self._waiting_since = time.perf_counter()
            yield self.waiting.popleft()

    def pause(self) -> float:
        """The seconds to leave before looking again."""
        waited = time.perf_counter() - self._waiting_since
        return min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, waited * _PAUSE_PER_SECOND_WAITED))
