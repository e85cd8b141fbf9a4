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

from gpupool._os import machine, platform
from gpupool._os.memory import round_up

# What to call with an offset and a length, and how many bytes that must cover. It must release the GIL, and hold
# its own memory alive, since after Ctrl-C the other threads finish without us.
Work = tuple[Callable[[int, int], object], int]

_SMALLEST_PIECE = 1 << 20
_MOST_THREADS = 14
_IDLE_SECONDS = 1.0


class _ThreadPool:
    def __init__(self) -> None:
        self.size = min(_MOST_THREADS, machine.cores())
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running: set[threading.Thread] = set()
        # Orders each call before or after a thread's leaving.
        self._lock = threading.RLock()

    def call(self, job: Callable[[], None], count: int) -> bool:
        """Have `job` run `count` times, side by side if possible. Returns False if there is no thread to do so."""
        with self._lock:
            with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
                while len(self._running) < self.size:
                    thread = threading.Thread(target=self._serve, name="gpupool-copy", daemon=True)
                    thread.start()
                    self._running.add(thread)
            for _ in range(count if self._running else 0):
                self._jobs.put(job)
            return bool(self._running)

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._running.discard(threading.current_thread())
                        return


_threads = _ThreadPool()
platform.at_fork(after_in_child=_threads.__init__)  # type: ignore[misc]


class CopyJob:
    """Some work, cut or gathered into a piece for each thread."""

    def __init__(self, works: list[Work], on_done: Callable[[], object]) -> None:
        total = sum(nbytes for _, nbytes in works)
        step = round_up(-(-total // max(1, min(_threads.size, total // _SMALLEST_PIECE))))
        # Only the pieces refer to the work, so a thread that comes too late keeps no memory alive.
        self._pieces: collections.deque[list[tuple[Callable[[int, int], object], int, int]]] = collections.deque()
        room = 0
        for work, nbytes in works:
            at = 0
            while at < nbytes:
                if room <= 0:
                    self._pieces.append([])
                    room = step
                self._pieces[-1].append((work, at, length := min(nbytes - at, round_up(room))))
                at, room = at + length, room - length
        self.count, self._on_done = len(self._pieces), on_done
        self._finished: list[None] = []

    def is_done(self) -> bool:
        return len(self._finished) == self.count

    def take_pieces(self) -> None:
        while True:
            try:
                piece = self._pieces.popleft()
            except IndexError:
                return
            for work, at, length in piece:
                work(at, length)
            del piece, work
            self._finished.append(None)
            if self.is_done():
                self._on_done()


def start(works: list[Work], on_done: Callable[[], object]) -> CopyJob:
    """Does not wait. `on_done` is called at least once, on any thread."""
    shift = CopyJob(works, on_done)
    if not _threads.call(shift.take_pieces, shift.count):
        shift.take_pieces()
    return shift


def finish(works: list[Work]) -> None:
    if sum(nbytes for _, nbytes in works) < 2 * _SMALLEST_PIECE:
        for work, nbytes in works:
            work(0, nbytes)
        return
    done: queue.SimpleQueue[None] = queue.SimpleQueue()
    shift = CopyJob(works, lambda: done.put(None))
    _threads.call(shift.take_pieces, shift.count - 1)
    shift.take_pieces()
    done.get()


def move(target: int, source: int, nbytes: int, owners: object) -> Work:
    """`owners` keeps both ranges alive."""
    return lambda at, length, _=owners: ctypes.memmove(target + at, source + at, length), nbytes


def copy(target: int, source: int, nbytes: int, owners: object) -> None:
    finish([move(target, source, nbytes, owners)])
