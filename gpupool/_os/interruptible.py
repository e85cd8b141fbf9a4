"""Waits that Ctrl-C can end, on any system.

On Windows it does not end a wait for a lock, so there the main thread waits in short slices.
"""

import concurrent.futures
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from gpupool._os.platform import LONGEST_SLEEP

_T = TypeVar("_T")


def _wait_in_slices(wait: Callable[[float | None], _T], timeout: float | None, timeout_error: type[Exception]) -> _T:
    """Return `wait(timeout)`. `wait` must raise `timeout_error` when its time is up."""
    if LONGEST_SLEEP is None or threading.current_thread() is not threading.main_thread():
        return wait(timeout)
    deadline = float("inf") if timeout is None else time.perf_counter() + timeout
    while (left := deadline - time.perf_counter()) > LONGEST_SLEEP:
        try:
            return wait(LONGEST_SLEEP)
        except timeout_error:
            continue
    return wait(max(0.0, left))


def get(source: "queue.SimpleQueue[_T]", timeout: float | None = None) -> _T:
    """`source.get(timeout=timeout)`."""
    if LONGEST_SLEEP is None:
        return source.get(True, timeout)
    return _wait_in_slices(lambda seconds: source.get(timeout=seconds), timeout, queue.Empty)


def is_true(wait: Callable[[float | None], bool], timeout: float | None) -> bool:
    """`wait(timeout)`, for a `wait` that returns False when its time is up."""

    def attempt(seconds: float | None) -> None:
        if not wait(seconds):
            raise queue.Empty

    try:
        _wait_in_slices(attempt, timeout, queue.Empty)
    except queue.Empty:
        return False
    return True


class Event(threading.Event):
    """A `threading.Event` whose `wait` Ctrl-C can end."""

    def wait(self, timeout: float | None = None) -> bool:
        return is_true(super().wait, timeout)


class Future(concurrent.futures.Future[_T]):
    """A future whose `result` and `exception` Ctrl-C can end."""

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return _wait_in_slices(super().exception, timeout, concurrent.futures.TimeoutError)

    def result(self, timeout: float | None = None) -> _T:
        try:
            if (error := self.exception(timeout)) is not None:  # not its truth: an exception may be falsy
                raise error
            return self._result  # type: ignore[return-value]
        finally:
            error = None
            del self  # the traceback would otherwise hold this future, which holds the exception
