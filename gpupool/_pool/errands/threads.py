"""The threads that run a pool's errands: whatever may run the user's code, or wait, on the supervisor's behalf."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from gpupool._pool.mailbox import Mailbox

Errand = Callable[[], object]
_MOST_FREE_THREADS = 32
_SECONDS_TO_JOIN = 0.5


class _ErrandThread(threading.Thread):
    """Runs what is put in its queue, until that is None."""

    def __init__(self, on_free: Callable[[], None]) -> None:
        super().__init__(name="gpupool-errands", daemon=True)
        self.queue: queue.SimpleQueue[Errand | None] = queue.SimpleQueue()
        self._on_free = on_free
        # The supervisor counts one and this thread the other, so neither needs a lock.
        self.given = 0
        self.done = 0

    @property
    def is_free(self) -> bool:
        return self.done == self.given

    def run(self) -> None:
        while errand := self.queue.get():
            try:
                errand()
            except BaseException:
                logging.getLogger("concurrent.futures").exception("exception in one of gpupool's threads")
            del errand
            self.done += 1
            if self.done == self.given:
                self._on_free()


class Errands:
    """Errands that have one key run in order. One that is slow or stuck holds up none with another key.

    Each key has a thread for as long as it has errands. Only the supervisor assigns them, so it takes no lock that
    a thread could be holding when a finalizer stops it.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        # What this turn of the supervisor's loop has left to do, and to let go of.
        self._new: list[tuple[Hashable, Errand]] = []
        self._unwanted: list[object] = []
        self._by_key: dict[Hashable, _ErrandThread] = {}
        self._threads: list[_ErrandThread] = []
        self._is_awaited = False
        # One from the start, since Python may refuse new threads while it exits.
        self._start_thread()

    def is_on_supervisor(self) -> bool:
        return threading.current_thread() is self._mailbox.owner

    def is_on_own_thread(self) -> bool:
        """Whether this is the supervisor or one of its errands."""
        thread = threading.current_thread()
        return thread is self._mailbox.owner or thread in self._threads

    def run(self, key: Hashable, errand: Errand) -> None:
        """Any thread may ask. Once the pool has ended, it runs here and now.

        The key may be kept for long, so it should be a number or a string, or a tuple of those.
        """
        if self.is_on_supervisor():
            self._new.append((key, errand))
        elif not self._mailbox.post(functools.partial(self.run, key, errand)):
            errand()

    def come_back(self, then: Callable[..., object], *values: Any) -> None:
        """From an errand: have the supervisor call `then(*values)`. Once the pool has ended, it is called here."""
        if not self._mailbox.post(functools.partial(self._call_back, then, values)):
            then(*values)

    def _call_back(self, then: Callable[..., object], values: tuple[Any, ...]) -> None:
        if values:
            self.let_go((then, values))
        then(*values)

    def let_go(self, value: object) -> None:
        """See that the supervisor does not drop the last reference to `value`, which may run a `__del__`."""
        if self.is_on_supervisor():
            self._unwanted.append(value)

    # For the supervisor's loop.

    def hand_over(self) -> None:
        """Start this turn's errands. By now no frame of the supervisor's refers to what they hold."""
        if self._unwanted:
            # Shared memory that comes free is given back only if the supervisor looks.
            self._new += ("let go", self._unwanted.clear), ("let go", self._mailbox.wake)
            self._unwanted = []
        new = self._new
        new.reverse()
        while new:
            key = new[-1][0]
            thread = self._by_key.get(key) or self._assign(key)
            thread.given += 1
            thread.queue.put(new.pop()[1])

    def _assign(self, key: Hashable) -> _ErrandThread:
        self._by_key = {other: thread for other, thread in self._by_key.items() if not thread.is_free}
        busy = set(self._by_key.values())
        free = [thread for thread in self._threads if thread not in busy]
        for thread in free[_MOST_FREE_THREADS:]:
            self._threads.remove(thread)
            thread.queue.put(None)
        try:
            thread = free[0] if free else self._start_thread()
        except RuntimeError:  # no more can be started
            thread = min(self._threads, key=lambda thread: thread.given - thread.done)
        self._by_key[key] = thread
        return thread

    def _start_thread(self) -> _ErrandThread:
        thread = _ErrandThread(self._on_free)
        thread.start()
        self._threads.append(thread)
        return thread

    def _on_free(self) -> None:
        if self._is_awaited:
            self._mailbox.post(lambda: None)

    def are_done(self) -> bool:
        """If not, the supervisor is woken whenever that may have changed."""
        self._is_awaited = True
        are_free = all(thread.is_free for thread in self._threads)
        return are_free and not (self._new or self._unwanted or self._mailbox)

    def close(self) -> None:
        """Each thread ends after the errands that it has."""
        self.hand_over()
        for thread in self._threads:
            thread.queue.put(None)

    def join(self) -> None:
        """After `close`. A thread that is stuck is left behind."""
        deadline = time.perf_counter() + _SECONDS_TO_JOIN
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.perf_counter()))
