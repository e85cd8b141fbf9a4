"""How other threads reach the supervisor: they post calls, which it runs on its own thread, in order."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable

from gpupool._os import forks, interruptible
from gpupool._os.deadlocks import DeadlockError
from gpupool._os.ipc import Wakeup


class Mailbox:
    """Safe from finalizers, and against Ctrl-C at any line: a sender only appends, and maybe writes a byte.

    It has no lock, since a finalizer may post while its thread holds any other.
    """

    def __init__(self) -> None:
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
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
        if self._pid != forks.pid or self._closed:
            return False
        try:
            self._calls.append(call)
        finally:
            self.wake()
        return not (self._closed and self._take_back(call))

    def _take_back(self, call: Callable[[], object]) -> bool:
        """For a call that crossed with the closing. Either this gets it, or the supervisor's last `run_posted` has."""
        try:
            self._calls.remove(call)
        except ValueError:
            return False
        return True

    def ask(self, question: Callable[[], object], timeout: float | None = None) -> None:
        """Post, and wait until it has run. Where that could deadlock, as in some finalizers, it only posts."""
        answered: queue.SimpleQueue[None] = queue.SimpleQueue()

        def call() -> None:
            try:
                question()
            finally:
                answered.put(None)

        if self.post(call):
            with contextlib.suppress(queue.Empty, DeadlockError):
                interruptible.get(answered, timeout)

    def run_posted(self) -> None:
        """Run the posted calls. Only those that are there now, so that a fast sender cannot hold the supervisor."""
        for _ in range(len(self._calls)):
            try:
                call = self._calls.popleft()
            except IndexError:  # it has been taken back
                return
            call()

    def close(self) -> None:
        """`run_posted` must follow."""
        self._closed = True
        self.wakeup.close()
