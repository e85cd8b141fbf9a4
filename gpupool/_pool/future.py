"""The future that `submit` returns."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from gpupool import _ipython as ipython
from gpupool._internals import of_python
from gpupool._options import seconds_or_zero
from gpupool._os import forks, interruptible
from gpupool._pool import error_messages
from gpupool._pool.reporting.report_log import KeepsReports
from gpupool._pool.supervisor import Supervisor
from gpupool._pool.task import CANCELLED, INTERRUPT_GRACE, AnyThreadReceiver, Results, Task

_T = TypeVar("_T")


class _Waiters(interruptible.Waiters):
    """Notes the cell in which `wait` or `as_completed` is called."""

    def __init__(self, future: "TaskFuture[Any]") -> None:
        self._future = weakref.proxy(future)

    def append(self, waiter: Any) -> None:
        self._future.cell = ipython.cell
        super().append(waiter)


class TaskFuture(interruptible.Future[_T], AnyThreadReceiver, KeepsReports):
    """What `submit` returns: a `Future` that also has `interrupt` and `reports`, and can be awaited.

    It can be cancelled until its task really starts, however far ahead that was sent. It is that task's
    `ResultReceiver`.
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

    def interrupt(self, grace: float = INTERRUPT_GRACE) -> bool:
        """Cancel the task if it is waiting, or raise `KeyboardInterrupt` in it. Returns False if it had finished.

        This does not wait for a running task. Its future ends with `TaskInterruptedError` once it has stopped, whatever
        it returns or raises. If that takes more than `grace` seconds, its worker is killed. It is not retried.
        """
        grace = seconds_or_zero("grace", grace)
        self._refuse_fork()
        if self.cancel():
            return True
        answers: list[bool] = []
        self._supervisor.mailbox.ask(lambda: answers.append(self._interrupt(grace)))
        return answers[0] if answers else not self.done()  # in some finalizers, `ask` cannot wait

    def _interrupt(self, grace: float) -> bool:
        task = self.task
        return task is not None and self._supervisor.dispatcher.interrupt(task, grace)

    def reports(self) -> Iterator[dict[str, Any]]:
        """Yield what the task passes to `report`, from the first and as it comes, until the task has ended.

        It raises none of the task's errors. A retry's reports follow those of the run that failed.
        """
        log = self.report_log
        index = 0

        def has_news() -> bool:
            return self._has_ended() or index < len(log.pickles)

        while True:
            while not has_news():
                self._refuse_fork()
                self.cell = ipython.cell
                interruptible.sleep_among([log.readers, self._condition.sleepers], has_news)
            if index == len(log.pickles):
                return
            yield log.load(index)
            index += 1

    def __await__(self) -> Generator[Any, None, _T]:
        """Cancelling the coroutine that awaits it interrupts the task, unless `asyncio.shield` stands between."""
        return self._result_in_asyncio().__await__()

    async def _result_in_asyncio(self) -> _T:
        import asyncio  # it is slow to import, and whoever awaits has it

        self._refuse_fork()
        self.cell = ipython.cell
        if not self._has_ended():
            loop = asyncio.get_running_loop()
            ended = asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(ended.set)

            self.add_done_callback(wake)
            try:
                await ended.wait()
            except asyncio.CancelledError:
                self._supervisor.mailbox.post(functools.partial(self._interrupt, INTERRUPT_GRACE))
                raise
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

    def _refuse_fork(self) -> None:
        if self._supervisor.pid != forks.pid and not self._has_ended():
            self._supervisor.refuse_fork()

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
        self._when_free(self._complete, task, value, error)

    def _complete(self, task: Task, value: Any, error: BaseException | None) -> None:
        if self.done():  # the user has completed it
            return
        if error is None:
            self.set_result(value)
        else:
            self.fail(task.name, error)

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
