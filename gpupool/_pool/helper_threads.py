"""The thread that runs a pool's done-callbacks, and the one that waits for futures whose locks are stuck."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from gpupool._os import interruptible


class Callbacks:
    """Runs done-callbacks in order. A slow one, or one that waits for another task, holds up no worker."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        # Putting None ends the thread.
        self.put = self._queue.put
        # The thread that puts them.
        self.producer: threading.Thread | None = None
        self._ended = False
        self._waiters: set[threading.Event] = set()
        self.at_end: Callable[[], object] = lambda: None
        self.thread = threading.Thread(target=self._serve, name="gpupool-callbacks", daemon=True)

    def run(self, callback: Callable[[], Any]) -> None:
        """`put`, for an errand, which may outlast this thread."""
        self.put(callback)
        if self._ended:
            self._run_what_is_left()

    def wait_for_earlier(self, timeout: float) -> None:
        """Until all that has been put so far has run. Our own threads may not wait for that."""
        if threading.current_thread() in (self.thread, self.producer) or self._ended:
            return
        reached = interruptible.Event()
        self._waiters.add(reached)
        self.put(reached.set)
        if not self._ended:
            reached.wait(timeout)
        self._waiters.discard(reached)

    def _serve(self) -> None:
        while callback := self._queue.get():
            _call(callback)
            del callback  # or its future's result would live until the next one
        self._ended = True
        self._run_what_is_left()
        for waiter in self._waiters.copy():
            waiter.set()
        self.at_end()

    def _run_what_is_left(self) -> None:
        with contextlib.suppress(queue.Empty):
            while callback := self._queue.get_nowait():
                _call(callback)


def _call(callback: Callable[[], Any]) -> None:
    try:
        callback()
    except BaseException:
        logging.getLogger("concurrent.futures").exception("exception calling a callback")


class Stragglers:
    """Changes to futures whose locks somebody would not let go of. Each is made if its lock ever comes free."""

    def __init__(self) -> None:
        self._waiting: list[tuple[threading.Condition, Callable[[], None]]] = []
        self._lock = threading.Lock()

    def patience(self) -> float:
        """Seconds to wait for a future's lock. Where one is stuck, thousands may be."""
        return 0.001 if self._waiting else 0.5

    def add(self, lock: threading.Condition, change: Callable[[], None]) -> None:
        with self._lock:
            self._waiting.append((lock, change))
            if len(self._waiting) == 1:
                threading.Thread(target=self._keep_trying, name="gpupool-stragglers", daemon=True).start()

    def _keep_trying(self) -> None:
        while True:
            time.sleep(0.1)
            for lock, change in self._waiting.copy():
                if lock.acquire(blocking=False):
                    lock.release()
                    change()
                    with self._lock:
                        self._waiting.remove((lock, change))
                        if not self._waiting:
                            return
