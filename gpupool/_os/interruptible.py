"""The waits of the user's threads. Each ends: with what it waits for, with Ctrl-C, or with a `DeadlockError`.

Ctrl-C may strike between any two calls, and in `threading.Condition` that can leave a lock held for good. So these
wait on a `SimpleQueue`, which is all in C. On Windows Ctrl-C ends no such wait, so the main thread waits in slices.
"""

import _thread
import concurrent.futures
import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from gpupool._internals import of_python
from gpupool._os import deadlocks
from gpupool._os.deadlocks import DeadlockError
from gpupool._os.platform import LONGEST_SLEEP

_T = TypeVar("_T")

# Most waits that are made with a lock held do not depend on it, and are over by then.
_SECONDS_UNTIL_SUSPECT = 1.0


def _wait_in_slices(wait: Callable[[float | None], _T], timeout: float | None) -> _T:
    """Return `wait(timeout)`. `wait` must raise `queue.Empty` when its time is up."""
    if LONGEST_SLEEP is None or threading.current_thread() is not threading.main_thread():
        return wait(timeout)
    deadline = math.inf if timeout is None else time.perf_counter() + timeout
    while (left := deadline - time.perf_counter()) > LONGEST_SLEEP:
        try:
            return wait(LONGEST_SLEEP)
        except queue.Empty:
            continue
    return wait(max(0.0, left))


def _get(source: "queue.SimpleQueue[_T]", timeout: float | None) -> _T:
    if LONGEST_SLEEP is None:
        return source.get(True, timeout)
    return _wait_in_slices(lambda seconds: source.get(True, seconds), timeout)


def get(source: "queue.SimpleQueue[_T]", timeout: float | None = None) -> _T:
    """`source.get(timeout=timeout)`, for a queue that has one reader."""
    if not source.empty() or (timeout is not None and timeout <= 0):
        return source.get_nowait()
    deadlocks.check_thread()
    if timeout is not None and timeout <= _SECONDS_UNTIL_SUSPECT:
        return _get(source, timeout)
    try:
        return _get(source, _SECONDS_UNTIL_SUSPECT)
    except queue.Empty:
        pass
    deadlocks.check_locks()
    return _get(source, None if timeout is None else timeout - _SECONDS_UNTIL_SUSPECT)


def is_true(wait: Callable[[float | None], bool], timeout: float | None) -> bool:
    """`wait(timeout)`, for a `wait` that returns False when its time is up, and needs no other thread."""

    def attempt(seconds: float | None) -> None:
        if not wait(seconds):
            raise queue.Empty

    try:
        _wait_in_slices(attempt, timeout)
    except queue.Empty:
        return False
    return True


class Sleepers(list["queue.SimpleQueue[None]"]):
    """The threads that wait for something. Whoever makes it true calls `wake` afterwards. There is no lock."""

    __slots__ = ()

    def wake(self) -> None:
        for alarm in self.copy():
            alarm.put(None)

    def sleep(self, is_over: Callable[[], bool], timeout: float | None = None) -> None:
        """Until the next `wake`, unless `is_over()` already. It also returns when the time is up."""
        alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.append(alarm)
        try:
            if not is_over():
                get(alarm, timeout)
        except queue.Empty:
            return
        finally:
            self.remove(alarm)


def sleep_among(groups: Iterable[Sleepers], is_over: Callable[[], bool]) -> None:
    """As `Sleepers.sleep`, until any of these is woken."""
    alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        for sleepers in groups:
            sleepers.append(alarm)
            stack.callback(sleepers.remove, alarm)
        if not is_over():
            get(alarm)


class Event(threading.Event):
    """Takes the place of a `threading.Event`. Where a wait could deadlock, one that has a `timeout` just ends early."""

    def __init__(self) -> None:
        self._is_set = False
        self._sleepers = Sleepers()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._sleepers.wake()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        try:
            self._sleepers.sleep(self.is_set, timeout)
        except DeadlockError:
            if timeout is None:
                raise
        return self._is_set

    def wait_if_safe(self) -> bool:
        """For an ending, which goes on whether it is waited for or not."""
        with contextlib.suppress(DeadlockError):
            self.wait()
        return self._is_set


class _WaitersEvent(Event):
    """It never ends early, which `concurrent.futures.wait` would report as a time-out."""

    def wait(self, timeout: float | None = None) -> bool:
        self._sleepers.sleep(self.is_set, timeout)
        return self._is_set


class _Condition(_thread.RLock):  # type: ignore[misc]
    """All that a future needs of a `threading.Condition`. `with` takes and releases it in C."""

    __slots__ = ("sleepers",)

    sleepers: Sleepers

    def notify_all(self) -> None:
        if self.sleepers:
            self.sleepers.wake()


class Waiters(list[Any]):
    """A future's list of the calls of `wait` and `as_completed` that await it. It gives them our kind of event."""

    def append(self, waiter: Any) -> None:
        if type(waiter.event) is threading.Event:
            waiter.event = _WaitersEvent()
        super().append(waiter)


class Future(concurrent.futures.Future[_T]):
    """A future whose waits are of this module's kind."""

    _condition: Any
    # The thread that completes it, if that is one which may otherwise wait.
    completer: threading.Thread | None = None

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()
        self._condition.sleepers = Sleepers()
        self._waiters = Waiters()

    def _has_ended(self) -> bool:
        """`done`, without the lock."""
        return self._state not in of_python.UNFINISHED

    def _wait(self, timeout: float | None) -> None:
        if self.completer is not None and self.completer is threading.current_thread() and timeout != 0:
            raise DeadlockError("on the thread that would bring the answer")
        condition = self._condition
        if of_python.is_lock_held_here(condition):  # as Ctrl-C inside `concurrent.futures.wait` can leave it
            with of_python.released(condition):
                condition.sleepers.sleep(self._has_ended, timeout)
        else:
            condition.sleepers.sleep(self._has_ended, timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state in of_python.UNFINISHED:
            self._wait(timeout)
        state = self._state
        if state == of_python.FINISHED:
            return self._exception
        raise concurrent.futures.TimeoutError if state in of_python.UNFINISHED else concurrent.futures.CancelledError

    def result(self, timeout: float | None = None) -> _T:
        try:
            if (error := self.exception(timeout)) is not None:  # not its truth: an exception may be falsy
                raise error
            return self._result  # type: ignore[return-value]
        finally:
            error = None
            del self  # the traceback would otherwise hold this future, which holds the exception
