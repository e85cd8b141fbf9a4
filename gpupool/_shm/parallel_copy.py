"""Large copies on several threads.

These are plain threads, not torch's: one parallel torch operation in the caller would hang the next
one in any fork of it, and torch's threads spin after their work, on cores that the workers need.
"""

import collections
import ctypes
import math
import queue
import threading
from collections.abc import Callable

from gpupool._os import machine, platform
from gpupool._os.memory import round_up

# Copies the part of some memory at an offset and of a length. It must release the GIL, and keep that memory alive,
# since after Ctrl-C the other threads finish without the one that asked.
CopyRange = Callable[[int, int], object]
# Such a function, and how many bytes its calls must cover.
Work = tuple[CopyRange, int]

_SMALLEST_PIECE = 1 << 20
# Where nobody waits, other copies keep the other threads busy, and each piece less is a wait less for the GIL.
_SMALLEST_PIECE_AHEAD = 8 << 20
_MAX_THREADS = 14
_IDLE_SECONDS = 1.0


class _ThreadPool:
    """The process's copy threads. They start when there is work, and end after a second without any."""

    def __init__(self) -> None:
        self.size = min(_MAX_THREADS, machine.cores())
        self._queue: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # The identity of the thread that has each number. There is no lock, which a signal handler might find taken.
        self._running: dict[int, int] = {}

    def submit(self, function: Callable[[], None], count: int) -> bool:
        """Have `function` run `count` times, side by side if possible. Returns False if there is no thread to do so."""
        for _ in range(count):
            self._queue.put(function)
        if len(self._running) == self.size:
            return True
        try:
            for number in range(self.size):
                if number not in self._running:
                    threading.Thread(target=self._serve, args=(number,), name="gpupool-copy", daemon=True).start()
        except RuntimeError:  # no new threads while the interpreter exits
            return bool(self._running)
        return True

    def _serve(self, number: int) -> None:
        """Each thread enters itself in `_running`, so that no Ctrl-C can leave a number there without its thread."""
        me = threading.get_ident()
        while self._running.setdefault(number, me) == me:
            try:
                self._queue.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                # In this order: a `submit` that still saw us running had queued its work by then.
                del self._running[number]
                if self._queue.empty():
                    return


_threads = _ThreadPool()
platform.at_fork(after_in_child=_threads.__init__)  # type: ignore[misc]


class CopyJob:
    """Copies that have been cut or gathered into pieces of about equal size, one for each thread."""

    def __init__(self, works: list[Work], on_done: Callable[[], object], smallest_piece: int) -> None:
        total = sum(nbytes for _, nbytes in works)
        threads = max(1, min(_threads.size, total // smallest_piece))
        piece_bytes = round_up(math.ceil(total / threads))
        # Only the pieces refer to the work, so a thread that comes too late keeps no memory alive.
        self._pieces: collections.deque[list[tuple[CopyRange, int, int]]] = collections.deque()
        room = 0
        for work, nbytes in works:
            offset = 0
            while offset < nbytes:
                if room <= 0:
                    self._pieces.append([])
                    room = piece_bytes
                length = min(nbytes - offset, round_up(room))
                self._pieces[-1].append((work, offset, length))
                offset += length
                room -= length
        self.count = len(self._pieces)
        self._on_done = on_done
        # An entry for each finished piece. Appending, unlike adding to a number, needs no lock.
        self._finished: list[None] = []
        self._is_awaited = False

    def is_done(self) -> bool:
        """If it is not, `on_done` will be called when it is."""
        self._is_awaited = True
        return len(self._finished) == self.count

    def take_pieces(self) -> None:
        """Copy pieces until none is left to start. Several threads run this at once."""
        while True:
            try:
                piece = self._pieces.popleft()
            except IndexError:
                return
            for work, offset, length in piece:
                work(offset, length)
            del piece, work
            self._finished.append(None)
            if self._is_awaited and len(self._finished) == self.count:
                self._on_done()


def start(works: list[Work], on_done: Callable[[], object]) -> CopyJob:
    """Start the copies on other threads, and do not wait. Any thread may call `on_done`, and more than once."""
    job = CopyJob(works, on_done, _SMALLEST_PIECE_AHEAD)
    if not _threads.submit(job.take_pieces, job.count):
        job.take_pieces()
    return job


def finish(works: list[Work]) -> None:
    """Do the copies, on this thread and others, and wait for them."""
    if sum(nbytes for _, nbytes in works) < 2 * _SMALLEST_PIECE:
        for work, nbytes in works:
            work(0, nbytes)
        return
    done: queue.SimpleQueue[None] = queue.SimpleQueue()
    job = CopyJob(works, lambda: done.put(None), _SMALLEST_PIECE)
    _threads.submit(job.take_pieces, job.count - 1)
    job.take_pieces()
    if not job.is_done():
        done.get()


def move(target: int, source: int, nbytes: int, owners: object) -> Work:
    """The work of copying `nbytes` from one address to another. `owners` keeps both ranges alive."""
    return lambda offset, length, _=owners: ctypes.memmove(target + offset, source + offset, length), nbytes


def copy(target: int, source: int, nbytes: int, owners: object) -> None:
    """Copy `nbytes` from one address to another, and wait for that."""
    finish([move(target, source, nbytes, owners)])
