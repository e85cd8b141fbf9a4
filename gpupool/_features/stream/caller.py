"""`stream`: a generator in a worker, advanced by one small task for each item.

So an item travels like any result, a step has the time limit of any task, and a paused stream holds no worker.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from gpupool import _ipython as ipython
from gpupool._code.caller.encoder import Call
from gpupool._features.stream import ADVANCE, CLOSE, OPEN
from gpupool._features.stream.reports import Report, Reports
from gpupool._ids import new_id
from gpupool._os import interruptible
from gpupool._pool.pool import Pool
from gpupool._pool.task import INTERRUPT_GRACE, Results, Task
from gpupool._scheduler.lifecycle import EXPENDABLE_PATIENCE
from gpupool._serialize.encode import OutgoingPayload

_T = TypeVar("_T")


class _Producer:
    """Makes a stream's tasks and receives their results: one to OPEN it, one to ADVANCE for each item, one to CLOSE.

    It is the core's `OpenStream`. All but its reports and its event belong to the supervisor's thread.
    """

    can_give_way = False

    def __init__(self, pool: Pool, call: Call, item: OutgoingPayload, buffersize: int) -> None:
        self.cell = ipython.cell
        self.reports = Reports()
        self.closed = interruptible.Event()
        self.closing_error: BaseException | None = None
        self._dispatcher = pool.supervisor.dispatcher
        self._wanted = buffersize
        self._id = new_id()
        self._call: Call | None = call
        # Where the generator is, while there is one.
        self._rank: int | None = None
        # How many items have been asked for, and the tasks that have not ended.
        self._issued = 0
        self._steps: set[Task] = set()
        # Why no more items are made.
        self._ending: BaseException | None = None
        self.opening: Task | None = Task(call, [item], self, retries=0)
        self.opening.action = OPEN, self._id
        self.opening.opens_stream = True
        self._steps.add(self.opening)

    def request(self, count: int) -> None:
        """See that this many items have been asked for, from the first."""
        self._wanted = max(self._wanted, count)
        while self._issued < self._wanted and self.opening is None and self._ending is None:
            self._send(ADVANCE, self._issued)
            self._issued += 1

    def is_producing(self) -> bool:
        return any(task.is_running() for task in self._steps.copy() if task.action != (CLOSE, self._id))

    def _send(self, action: str, index: int | None) -> None:
        assert self._call is not None
        task = Task(self._call, [self._call.empty_item()], self, retries=0, index=index)
        task.action = action, self._id
        task.rank = self._rank
        task.is_expendable = action == ADVANCE
        self._dispatcher.add_urgent(task)
        self._steps.add(task)

    def settle(self, task: Task, results: Results) -> None:
        ((value, error),) = results
        self._steps.discard(task)
        if task is self.opening:
            self._opened(error)
        elif task.index is None:
            self.closing_error = error if self._rank is not None else None
            self._finish()
        else:
            self.reports.put(task.index, value, error)
            if error is not None:
                self.stop(error)

    def opened_on(self, rank: int) -> None:
        """The opening task has returned. It may have been given up for stopped before that."""
        self._rank = rank
        if self.opening is None:
            self._dispatcher.close_stream(rank, self)
            self._rank = None

    def _opened(self, error: BaseException | None) -> None:
        self.opening = None
        if self._rank is None:
            self.lose_worker(error or CancelledError())
        elif self._ending is not None:
            self._send(CLOSE, None)
        elif error is not None:
            self.stop(error)
        else:
            self.request(self._wanted)

    def withdrawn(self, task: Task) -> None:
        self._steps.discard(task)
        if task is self.opening:
            self.opening = None
            self.lose_worker(self._ending or CancelledError())
        elif task.index is not None:
            self.reports.put(task.index, None, self._ending or CancelledError())
            self.stop(CancelledError())
        elif self._dispatcher.closing or self._rank is None:
            self._finish()  # a worker that ends closes what is left
        else:
            self._send(CLOSE, None)

    def give_way(self) -> None:
        pass

    def retried(self) -> None:
        pass

    def stop(self, reason: BaseException) -> None:
        """Make no more items. The reader gets `reason` after those that have been made."""
        if self._ending is None:
            self._ending = reason
            self.reports.put(self._issued, None, reason)
            for step in list(self._steps):
                self._dispatcher.withdraw(step)
            if self._rank is not None and not self.closed.is_set():
                self._send(CLOSE, None)

    def lose_worker(self, reason: BaseException) -> None:
        """Its worker has died, or it never had one."""
        self._rank = None
        self.stop(reason)
        for step in list(self._steps):
            self._dispatcher.withdraw(step)
        self._finish()

    def _finish(self) -> None:
        if self._rank is not None:
            self._dispatcher.close_stream(self._rank, self)
        self._rank = self._call = None
        self.closed.set()


class Stream(Iterator[_T]):
    """Iterates over what a worker yields. It keeps its pool open, and closes when it is collected.

    Threads that read it at once each get some of its items.
    """

    def __init__(
        self, executor: object, pool: Pool, function: Callable[..., Any], args: tuple[Any, ...], buffersize: int
    ) -> None:
        pool.check_open()
        call, item, warn = pool.encoder.submission(pool.encoder.origin(function), function, args, {})
        warn()
        self._executor = executor
        self._pool = pool
        self._producer = producer = _Producer(pool, call, item, buffersize)
        self._buffersize = buffersize
        # At least this many items have been asked for.
        self._requested = buffersize
        # First, so that no Ctrl-C can leave a generator open that nobody holds.
        self._stop = weakref.finalize(self, pool.supervisor.mailbox.post, functools.partial(_close, producer))
        self._stop.atexit = False
        assert producer.opening is not None
        pool.post(producer.opening)

    def __next__(self) -> _T:
        if not self._stop.alive:
            raise StopIteration
        try:
            value, error = self._take()
        except KeyboardInterrupt:
            self._release(0)
            self._interrupt()
            raise
        if error is None:
            return value  # type: ignore[no-any-return]
        try:
            raise StopIteration if isinstance(error, StopIteration) else error
        finally:
            del error

    def _take(self) -> Report:
        self._pool.check_owner()
        self._producer.cell = ipython.cell
        reports = self._producer.reports
        index = reports.next_index()
        if index >= self._requested:  # more readers wait than the buffer holds
            self._request(index + 1)
        value, error = reports.take(index)
        if error is None:
            self._request(index + 1 + self._buffersize)
        else:
            self._release(index)
        return value, error

    def _request(self, count: int) -> None:
        self._pool.supervisor.mailbox.post(functools.partial(self._producer.request, count))
        self._requested = count

    def _release(self, index: int) -> None:
        """End it at this item. Other threads may still be waiting for earlier ones."""
        self._producer.reports.end_at(index)
        self._stop()
        self._executor = None

    def _interrupt(self) -> None:
        producer = self._producer
        self._pool.cancel(lambda receiver: receiver is producer, INTERRUPT_GRACE)

    def close(self) -> None:
        """End the stream, and wait for the generator's `finally` to have run."""
        if not self._stop.alive:
            return
        self._pool.check_owner()
        producer = self._producer
        try:
            self._release(0)
            if not producer.closed.wait(EXPENDABLE_PATIENCE):
                if producer.is_producing():
                    self._interrupt()
                producer.closed.wait_if_safe()
        except KeyboardInterrupt:
            self._interrupt()
            raise
        if producer.closing_error is not None:
            raise producer.closing_error

    def __enter__(self) -> "Stream[_T]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close(producer: _Producer) -> None:
    producer.stop(StopIteration())
