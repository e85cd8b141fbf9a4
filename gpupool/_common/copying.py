"""Large copies on several threads.

These are plain threads, not torch's: one parallel torch operation in the caller would hang the next
one in any fork of it, and torch's threads spin after their work, on cores that the workers need.
"""

import collections
import contextlib
import ctypes
import queue
import threading
from collections.abc import Callable

from gpupool._common import launch, machine
from gpupool._common.memory import round_up

_SMALLEST_PIECE = 2 << 20
_MOST_THREADS = 8
_IDLE_SECONDS = 1.0


class _Crew:
    def __init__(self) -> None:
        self.size = min(_MOST_THREADS, machine.cores())
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def call(self, job: Callable[[], None], count: int) -> None:
        """Ask `count` threads to run `job`. It must not matter if none of them does."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
            while len(self._threads) < count:
                thread = threading.Thread(target=self._serve, name="gpupool-copy", daemon=True)
                thread.start()
                self._threads.append(thread)
        for _ in self._threads[:count]:
            self._jobs.put(job)

    def _serve(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._jobs.get(timeout=_IDLE_SECONDS)()


_crew = _Crew()
launch.at_fork(after_in_child=_crew.__init__)  # type: ignore[misc]


def in_pieces(work: Callable[[int, int], object], nbytes: int) -> None:
    """Call `work(offset, length)` over `nbytes`. It must release the GIL, and hold its own memory alive."""
    count = min(_crew.size, nbytes // _SMALLEST_PIECE)
    if count < 2:
        work(0, nbytes)
        return
    step = round_up(-(-nbytes // count))
    # Only the pieces refer to `work`, so a thread that comes too late keeps no memory alive.
    pieces = collections.deque((work, at, min(step, nbytes - at)) for at in range(0, nbytes, step))
    count = len(pieces)
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def take_pieces() -> None:
        with contextlib.suppress(IndexError):
            while True:
                do, offset, length = pieces.popleft()
                do(offset, length)
                del do
                finished.put(None)

    _crew.call(take_pieces, count - 1)
    take_pieces()
    for _ in range(count):
        finished.get()


def copy(target: int, source: int, nbytes: int, owners: object) -> None:
    """`owners` keeps both ranges alive, since after Ctrl-C the other threads finish without us."""
    in_pieces(lambda at, length, _=owners: ctypes.memmove(target + at, source + at, length), nbytes)  # type: ignore[misc]
