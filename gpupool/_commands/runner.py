"""Running the lines on a pool: which starts next, which runs again, and stopping them all at a signal."""

from __future__ import annotations

import collections
import contextlib
import queue
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from gpupool import BrokenPoolError, TaskInterruptedError, TaskTimeoutError
from gpupool._commands.display import Display
from gpupool._commands.lines import Line
from gpupool._commands.logs import Attempt, Logs
from gpupool._commands.pool import CommandPool, Exit, run_command
from gpupool._errors import summarise
from gpupool._launch.process import posix_exit_status

if TYPE_CHECKING:
    from gpupool._pool.future import TaskFuture

# For the display's clocks. On Windows, a signal's handler also runs only then.
_SECONDS_BETWEEN_REDRAWS = 0.5


class _Started(NamedTuple):
    attempt: Attempt
    rank: int


class _Ended(NamedTuple):
    attempt: Attempt
    future: TaskFuture[Exit]


class Runner:
    """One loop that takes the starts and ends of commands, and signals, in the order in which they come.

    It gives the pool only as many lines as that has workers. So a retry, which the pool's own `retries` would not give
    to a command that merely fails, can wait behind the lines that have not yet had a turn.
    """

    def __init__(
        self, pool: CommandPool, logs: Logs, display: Display, environment: dict[str, str], retries: int
    ) -> None:
        self._pool = pool
        self._logs = logs
        self._display = display
        self._environment = environment
        self._retries = retries
        self._events: queue.SimpleQueue[_Started | _Ended | signal.Signals] = queue.SimpleQueue()
        self._waiting: collections.deque[Line] = collections.deque()
        self._in_pool: set[Attempt] = set()
        self._failures: collections.Counter[Line] = collections.Counter()
        self._stopped_by: signal.Signals | None = None

    def run(self, lines: list[Line]) -> signal.Signals | None:
        """Returns the signal that stopped it, if one did. No command is running by then."""
        self._waiting.extend(lines)
        with self._signals_as_events():
            while self._waiting or self._in_pool:
                if self._waiting and len(self._in_pool) < len(self._pool.devices):
                    self._submit(self._waiting.popleft())
                else:
                    self._take_event()
        return self._stopped_by

    @contextlib.contextmanager
    def _signals_as_events(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                # A script's background job is started with Ctrl-C ignored, so as to outlive it.
                if signal.getsignal(number) is not signal.SIG_IGN:
                    previous = signal.signal(number, lambda caught, _: self._events.put(signal.Signals(caught)))
                    stack.callback(signal.signal, number, previous)
            yield

    def _submit(self, line: Line) -> None:
        attempt = self._logs.new_attempt(line)
        # A fresh worker takes with it whatever the command has left running on its GPU.
        view = self._pool.options(name=f"line {line.number}", fresh=True)
        try:
            future = view.submit(run_command, attempt, self._environment)
        except BrokenPoolError as error:
            self._display.say(f"No more lines can start: {error}")
            self._waiting.clear()
            return
        self._in_pool.add(attempt)
        threading.Thread(target=self._follow, args=(attempt, future), name="command-reports", daemon=True).start()

    def _follow(self, attempt: Attempt, future: TaskFuture[Exit]) -> None:
        try:
            for report in future.reports():
                self._events.put(_Started(attempt, report["rank"]))
        finally:
            future.add_done_callback(lambda _: self._events.put(_Ended(attempt, future)))

    def _take_event(self) -> None:
        try:
            event = self._events.get(timeout=_SECONDS_BETWEEN_REDRAWS)
        except queue.Empty:
            self._display.redraw()
            return
        if isinstance(event, _Started):
            self._display.started(event.attempt, self._pool.devices[event.rank])
        elif isinstance(event, _Ended):
            self._on_end(event.attempt, event.future)
        elif self._stopped_by is None:
            self._stopped_by = event
            self._waiting.clear()
            self._pool.interrupt()

    def _on_end(self, attempt: Attempt, future: TaskFuture[Exit]) -> None:
        self._in_pool.remove(attempt)
        fault = _fault_of(future)
        # The record decides, as it will in the next run: a time-out or a signal may come just after it is written.
        if attempt.has_succeeded():
            has_exited = future.exception() is None
            self._display.succeeded(attempt, future.result().left_running if has_exited else [])
        elif fault is None:
            self._display.stopped(attempt)
        elif self._failures[attempt.line] < self._retries and self._stopped_by is None:
            self._failures[attempt.line] += 1
            self._waiting.append(attempt.line)
            self._display.will_retry(attempt, fault)
        else:
            self._display.failed(attempt, fault)


def _fault_of(future: TaskFuture[Exit]) -> str | None:
    """How a command ended, in words that follow "line 7". None if it was stopped."""
    if future.cancelled() or isinstance(error := future.exception(), TaskInterruptedError):
        return None
    if isinstance(error, TaskTimeoutError):
        return f"ran past its {error.timeout:g} s"
    if error is not None:
        return "met " + summarise(error).partition("\n")[0]
    return posix_exit_status(future.result().status).description
