"""How other threads reach the supervisor, and how it hands the user's callbacks to a thread of their own."""

import collections
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from gpupool._os import forks, interruptible
from gpupool._os.ipc import Wakeup


class Mailbox:
    """Safe from finalizers, and against Ctrl-C at any line: a sender only appends, and maybe writes a byte."""

    def __init__(self) -> None:
        self._letters: collections.deque[Callable[[], object]] = collections.deque()
        # Orders each letter before or after the closing.
        self._lock = threading.RLock()
        self._pid, self._closed = forks.pid, False
        self.wakeup = Wakeup()
        # Set by the supervisor before its last look for work, and cleared when it wakes.
        self.asleep = False
        self.owner: threading.Thread | None = None

    def __bool__(self) -> bool:
        return bool(self._letters)

    def wake(self) -> None:
        if self.asleep:
            self.wakeup.wake()

    def post(self, letter: Callable[[], object]) -> bool:
        """Returns False if the supervisor has ended."""
        if self._pid != forks.pid:
            return False
        with self._lock:
            if self._closed:
                return False
            self._letters.append(letter)
        self.wake()
        return True

    def ask(self, question: Callable[[], object], timeout: float | None = None) -> None:
        """Post, and wait until it has run."""
        answered: queue.SimpleQueue[None] = queue.SimpleQueue()

        def letter() -> None:
            try:
                question()
            finally:
                answered.put(None)

        # The supervisor itself gets here only through a finalizer, at a moment when it cannot act.
        if self.post(letter) and threading.current_thread() is not self.owner:
            try:
                interruptible.get(answered, timeout)
            except queue.Empty:
                return

    def deliver(self) -> None:
        """Only the letters that are there now, so that a fast sender cannot hold the supervisor."""
        for _ in range(len(self._letters)):
            self._letters.popleft()()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.wakeup.close()


class Callbacks:
    """Runs done-callbacks in order. A slow one, or one that waits for another task, holds up no worker."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self.put = self._queue.put
        # The thread that puts them.
        self.feeder: threading.Thread | None = None
        self._ended = False
        self._waiters: set[threading.Event] = set()
        self.at_end: Callable[[], object] = lambda: None
        self.thread = threading.Thread(target=self._serve, name="gpupool-callbacks", daemon=True)

    def wait_for_earlier(self, timeout: float) -> None:
        """Until all that has been put so far has run. Our own threads may not wait for that."""
        if threading.current_thread() in (self.thread, self.feeder) or self._ended:
            return
        reached = interruptible.Event()
        self._waiters.add(reached)
        self.put(reached.set)
        if not self._ended:
            reached.wait(timeout)
        self._waiters.discard(reached)

    def _serve(self) -> None:
        while callback := self._queue.get():
            try:
                callback()
            except BaseException:
                logging.getLogger("concurrent.futures").exception("exception calling a callback")
            del callback  # or its future's result would live until the next one
        self._ended = True
        for waiter in self._waiters.copy():
            waiter.set()
        self.at_end()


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
            for entry in self._waiting.copy():
                if entry[0].acquire(blocking=False):
                    entry[0].release()
                    entry[1]()
                    with self._lock:
                        self._waiting.remove(entry)
                        if not self._waiting:
                            return
