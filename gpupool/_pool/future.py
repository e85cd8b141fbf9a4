"""The future that `submit` returns."""

import functools
import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpupool import _ipython as ipython
from gpupool._internals import of_python
from gpupool._os import forks, interruptible
from gpupool._pool import error_messages
from gpupool._pool.supervisor import Supervisor
from gpupool._pool.task import CANCELLED, AnyThreadReceiver, Results, Task

_T = TypeVar("_T")


class _Waiters(interruptible.Waiters):
    """Notes the cell in which `wait` or `as_completed` is called."""

    def __init__(self, future: "TaskFuture[Any]") -> None:
        self._future = weakref.proxy(future)

    def append(self, waiter: Any) -> None:
        self._future.cell = ipython.cell
        super().append(waiter)


class TaskFuture(interruptible.Future[_T], AnyThreadReceiver):
    """A future that can be cancelled until its task really starts, however far ahead that was sent.

    It is its task's `ResultReceiver`.
    """

    _done_callbacks: list[Callable[["Future[_T]"], object]]

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self._supervisor = supervisor
        # Dropped at the end, and with it the arguments' memory.
        self.task: Task | None = None
        self._unread_key: object = None
        self._cancelled_by_caller = False
        self.cell = ipython.cell
        if ipython.is_hooked():
            self._waiters = _Waiters(self)

    def running(self) -> bool:
        task = self.task
        with self._condition:
            if self._state == of_python.PENDING and task is not None and task.is_running():
                self._state = of_python.RUNNING
            return self._state == of_python.RUNNING

    def cancel(self) -> bool:
        if (task := self.task) is not None and not self.running():
            self._cancelled_by_caller = True
            try:
                self._supervisor.mailbox.ask(self._withdraw)
            finally:
                if task.stage is CANCELLED:
                    self._mark_cancelled()  # the supervisor may have found the lock taken
                self._cancelled_by_caller = False
                if self.cancelled():
                    self._invoke_callbacks()  # here and now, as the standard library does
        return self.cancelled()

    def _withdraw(self) -> None:
        if (task := self.task) is not None and not self._supervisor.dispatcher.withdraw(task):
            self._when_free(self._mark_running)

    def _mark_running(self) -> None:
        with self._condition:
            if self._state == of_python.PENDING:
                self._state = of_python.RUNNING

    def _when_free(self, change: Callable[..., None], *args: Any) -> None:
        """Ctrl-C inside `concurrent.futures.wait` can leave a future's lock held, and that may not stop the pool."""
        errands = self._supervisor.errands
        stragglers = self._supervisor.stragglers
        if self._condition.acquire(False) or (
            not errands.is_on_supervisor() and self._condition.acquire(timeout=stragglers.patience())
        ):
            try:
                change(*args)
            finally:
                self._condition.release()
        elif errands.is_on_supervisor():
            errands.run("futures' locks", functools.partial(self._when_free, change, *args))
        else:
            stragglers.add(self._condition, functools.partial(change, *args))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._supervisor.pid != forks.pid and not self.done():
            self._supervisor.refuse_fork()
        self.cell = ipython.cell
        error = super().exception(timeout)
        if error is not None:
            self._supervisor.unread.read(self._unread_key)
        return error

    def settle(self, task: Task, results: Results) -> None:
        self.task = None
        ((value, error),) = results
        self._when_free(self._complete, task.call.origin.name, value, error)

    def _complete(self, function: str, value: Any, error: BaseException | None) -> None:
        if self.done():  # the user has completed it
            return
        if error is None:
            self.set_result(value)
        else:
            self.fail(function, error)

    def fail(self, function: str, error: BaseException) -> None:
        if not error_messages.was_asked_for(error):
            self._unread_key = object()
            self._supervisor.unread.add(self._unread_key, function, error)
        self.set_exception(error)

    def withdrawn(self, task: Task) -> None:
        self.task = None
        self._when_free(self._mark_cancelled)

    def retried(self) -> None:
        pass

    def _mark_cancelled(self) -> None:
        with self._condition:
            if self.cancelled():
                return
            self._state = of_python.CANCELLED
            self.set_running_or_notify_cancel()
            self._condition.notify_all()
        if not self._cancelled_by_caller:
            self._invoke_callbacks()

    def _invoke_callbacks(self) -> None:
        if not self._done_callbacks:
            return
        if self._supervisor.errands.is_on_own_thread():
            self._supervisor.callbacks.run(self._call_callbacks)
        else:
            self._call_callbacks()

    def _call_callbacks(self) -> None:
        while True:  # with no lock, which may be held for good
            try:
                callback = self._done_callbacks.pop(0)
            except IndexError:
                return
            try:
                callback(self)
            except Exception:
                logging.getLogger("concurrent.futures").exception("exception calling callback for %r", self)
