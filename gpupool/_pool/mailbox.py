"""How other threads reach the supervisor: they post calls, which it runs on its own thread, in order."""

import collections
import queue
import threading
from collections.abc import Callable

from gpupool._os import forks, interruptible
from gpupool._os.ipc import Wakeup


class Mailbox:
    """Safe from finalizers, and against Ctrl-C at any line: a sender only appends, and maybe writes a byte."""

    def __init__(self) -> None:
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
        # Orders each post before or after the closing.
        self._lock = threading.RLock()
        self._pid = forks.pid
        self._closed = False
        self.wakeup = Wakeup()
        # Set by the supervisor before its last look for work, and cleared when it wakes.
        self.asleep = False
        # The supervisor's thread.
        self.owner: threading.Thread | None = None

    def __bool__(self) -> bool:
        return bool(self._calls)

    def wake(self) -> None:
        if self.asleep:
            self.wakeup.wake()

    def post(self, call: Callable[[], object]) -> bool:
        """Returns False if the supervisor has ended."""
        if self._pid != forks.pid:
            return False
        with self._lock:
            if self._closed:
                return False
            self._calls.append(call)
        self.wake()
        return True

    def ask(self, question: Callable[[], object], timeout: float | None = None) -> None:
        """Post, and wait until it has run."""
        answered: queue.SimpleQueue[None] = queue.SimpleQueue()

        def call() -> None:
            try:
                question()
            finally:
                answered.put(None)

        # The supervisor itself gets here only through a finalizer, at a moment when it cannot act.
        if self.post(call) and threading.current_thread() is not self.owner:
            try:
                interruptible.get(answered, timeout)
            except queue.Empty:
                return

    def run_posted(self) -> None:
        """Run the posted calls. Only those that are there now, so that a fast sender cannot hold the supervisor."""
        for _ in range(len(self._calls)):
            self._calls.popleft()()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.wakeup.close()
