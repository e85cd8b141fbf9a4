"""Stopping a task without stopping its worker, and keeping the clock by which the caller times it.

The caller writes a ticket on the status page and sends SIGINT. The signal raises only inside the user's code,
and only in a task that the page names, so one that comes late or from elsewhere does nothing.
"""

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from gpupool._os import platform
from gpupool._os.processes.stack_dumps import StackDumps
from gpupool._protocol.status_page import StatusPage

# Importing a task's modules and moving its values is not running time, but it may not take for ever.
_SECONDS_OFF_THE_CLOCK = 300.0
_SECONDS_UNTIL_AGAIN = 0.02


class Interrupt(KeyboardInterrupt):
    """Raised inside a task that the caller wants stopped."""


class Interrupts:
    """The worker's side of the status page, and its handler of SIGINT.

    The caller counts a task's running time from `StatusPage.since`. To stop that clock is to put it in the future.
    """

    def __init__(self, status_page: StatusPage, dumps: int) -> None:
        """`dumps` is the file for this process's stack."""
        self.status_page = status_page
        self.ticket = 0
        # True only while user code runs on the main thread.
        self.allowed = False
        # Called just before `Interrupt` is raised.
        self.on_interrupt: Callable[[], None] = lambda: None
        self._stack_dumps = StackDumps(dumps)
        self.listen()

    def listen(self) -> None:
        """Call again after user code that may have taken the signal for itself, or reset the handlers."""
        self._stack_dumps.mend()
        signal.signal(signal.SIGINT, self._on_signal)

    @property
    def wanted(self) -> bool:
        """Whether the caller has asked for the running task to stop."""
        return self.status_page.stop >= self.ticket > 0

    def begin(self, ticket: int, now: float) -> None:
        self.status_page.since = now + _SECONDS_OFF_THE_CLOCK
        self.status_page.started = self.ticket = ticket

    def start_clock(self, now: float) -> None:
        self.status_page.since = now

    def stop_clock(self, now: float) -> None:
        """For good, if `now` is infinite."""
        self.status_page.since = now + _SECONDS_OFF_THE_CLOCK

    @contextlib.contextmanager
    def off_the_clock(self, extra: float) -> Iterator[None]:
        """The task also gets `extra` seconds."""
        since = self.status_page.since
        began = time.perf_counter()
        self.stop_clock(began)
        try:
            yield
        finally:
            self.status_page.since = since + time.perf_counter() - began + extra

    def allow(self) -> None:
        """The user's code is about to run. If it is already to stop, this raises."""
        self.allowed = True
        if self.status_page.stop >= self.ticket:
            self._on_signal()

    @contextlib.contextmanager
    def held_off(self) -> Iterator[None]:
        """For our own code in the middle of the user's. An interrupt is raised after it."""
        if not self.allowed or threading.current_thread() is not threading.main_thread():
            yield
            return
        self.allowed = False
        try:
            yield
        finally:
            self.allowed = True
            if self.wanted and not self._has_own_handler():
                self._on_signal()

    def _has_own_handler(self) -> bool:
        """Whether the task has taken SIGINT, and so will stop in its own way."""
        handler = signal.getsignal(signal.SIGINT)
        return callable(handler) and handler != self._on_signal

    def _on_signal(self, *_: object) -> None:
        if not (self.allowed and self.wanted):
            return
        if _is_importing():
            # Half an import would break that package for every later task. Better late, or killed.
            again = threading.Timer(_SECONDS_UNTIL_AGAIN, platform.interrupt_main_thread)
            again.daemon = True
            again.start()
            return
        self.allowed = False  # once, so that the task's own clean-up can finish
        self.on_interrupt()
        raise Interrupt


def _is_importing() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename == "<frozen importlib._bootstrap>" for frame, _ in frames)
