"""Where the caller's threads note what they spend time on, while `trace()` is in use."""

import threading
import time
from typing import NamedTuple


class Span(NamedTuple):
    """A bar in the timeline. Every process reads the same monotonic clock."""

    # A thread of the caller's, or one of a worker's kinds of work.
    track: int
    name: str
    start: float
    end: float


class TraceBuffer:
    """Any thread may add to it. `gpupool._features.stats.tracing` switches it on and empties it."""

    def __init__(self) -> None:
        self.is_on = False
        self.spans: list[Span] = []

    def add_own(self, name: str, began: float) -> None:
        """The calling thread has been at `name` from `began` until now."""
        self.spans.append(Span(threading.get_native_id(), name, began, time.perf_counter()))
