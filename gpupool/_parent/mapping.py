"""`map`: making its tasks, and yielding their results in order.

Its tasks have no futures. One queue carries their results to the reader, which costs a tenth as much.
"""

import queue
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, TimeoutError
from typing import Any

from gpupool._common.errors import BrokenPoolError
from gpupool._parent import failures, naming, notebook
from gpupool._parent.calls import MapEncoder
from gpupool._parent.items import Arguments, Items
from gpupool._parent.pool import INTERRUPT_GRACE, Pool
from gpupool._parent.task import Results, Sink, Task

# A finalizer may close a map on a thread that holds a lock which the supervisor needs.
_CANCEL_PATIENCE = 1.0


class _Outbox:
    """The sink of one map's tasks. A report is a task's index with its results, or with an error that ends the map."""

    def __init__(self, pool: Pool, name: str) -> None:
        self.reports: queue.SimpleQueue[tuple[int, Results | BaseException]] = queue.SimpleQueue()
        # By task and position in it: items that could not be pickled, and so are not in the task.
        self.refused: dict[int, dict[int, BaseException]] = {}
        self._unread, self._name = pool.supervisor.unread, name
        self._failed: dict[int, object] = {}
        self._closed = False
        self.cell = notebook.cell

    def settle(self, task: Task, results: Results) -> None:
        assert task.index is not None
        self.report(task.index, results)

    def report(self, index: int, results: Results) -> None:
        if self.refused:
            for position, error in self.refused.pop(index, {}).items():
                results.insert(position, (None, error))
        if self._closed:
            return
        for _, failure in results:
            if failure is not None and not failures.was_asked_for(failure):
                self._unread.add(self._failed.setdefault(index, object()), self._name, failure)
                break
        self.reports.put((index, results))

    def withdrawn(self, task: Task) -> None:
        assert task.index is not None
        self.reports.put((task.index, CancelledError()))

    def mark_read(self, index: int) -> None:
        if self._failed:
            self._unread.read(self._failed.pop(index, None))

    def close(self) -> None:
        """The reader has left, by an error that it has seen or by choice."""
        self._closed = True
        for index in list(self._failed):
            self.mark_read(index)


class _Tasks:
    """Makes a map's tasks in order. The supervisor uses it as a feed where the items can be read at leisure."""

    def __init__(self, pool: Pool, function: Callable[..., Any], items: Items, chunksize: int, outbox: _Outbox) -> None:
        self.sink = outbox
        self.made = 0
        self.total = None if items.count is None else -(-items.count // chunksize)
        self._retries = pool.retries
        self._chunks: Iterator[Iterator[Arguments]] = items.chunks(chunksize)
        self._encoder: MapEncoder | Exception | None
        try:
            self._encoder = MapEncoder(pool.encoder, function, items.constants)
        except Exception as error:
            self._encoder = error
        else:
            self._encoder.warn()
        self.is_over = self.total == 0

    def draw(self) -> Task | None:
        """Raises what the user's iterator raises."""
        chunk = next(self._chunks, None)
        if chunk is None:
            self._finish()
            return None
        encoder, index = self._encoder, self.made
        packed = []
        for position, args in enumerate(chunk):
            try:
                if isinstance(encoder, MapEncoder):
                    packed.append(encoder.item(args))
                    continue
                refusal: Any = encoder
            except Exception as error:
                refusal = error.with_traceback(None)
            self.sink.refused.setdefault(index, {})[position] = refusal
        self.made += 1
        if self.made == self.total:
            self._finish()
        if isinstance(encoder, MapEncoder) and packed:
            return Task(encoder.call, packed, self.sink, self._retries, index)
        self.sink.report(index, [])
        return None

    def take(self) -> Task | None:
        try:
            return self.draw()
        except BaseException as error:
            self.fail(error)
            return None

    def fail(self, error: BaseException) -> None:
        if not self.is_over:
            self.sink.reports.put((self.made, error))
            self.made += 1
            self._finish()

    def cancel(self) -> None:
        self.fail(CancelledError())

    def _finish(self) -> None:
        """Let go of the items, and of the function, which workers free once its last task has ended."""
        self.total, self.is_over = self.made, True
        self._chunks, self._encoder = iter(()), None


class Map:
    def __init__(
        self,
        pool: Pool,
        function: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        chunksize: int,
        buffersize: int | None,
    ) -> None:
        self._pool, self._buffersize = pool, buffersize
        self._outbox = _Outbox(pool, naming.describe(function))
        items = Items(iterables)
        self._tasks = _Tasks(pool, function, items, chunksize, self._outbox)
        self._early: dict[int, Results | BaseException] = {}
        try:
            if buffersize is None and items.count is not None:
                pool.post(self._tasks)
            else:
                while not self._tasks.is_over and (buffersize is None or self._tasks.made < buffersize):
                    if task := self._tasks.draw():
                        pool.post(task)
        except BaseException as error:
            self._abort(error)
            raise

    def results(self, executor: object, deadline: float | None, return_exceptions: bool) -> Generator[Any, None, None]:
        """Holding `executor` keeps its pool open."""
        index, tasks = 0, self._tasks
        try:
            while True:
                if self._buffersize is not None and not tasks.is_over:
                    self._draw_one()
                if index == tasks.total:
                    return
                results = self._wait_for(index, deadline)
                index += 1
                results.reverse()
                while results:
                    if (failure := results[-1][1]) is None:
                        yield results.pop()[0]  # no name here holds a result, so its memory is the reader's to free
                    elif return_exceptions and not isinstance(failure, BrokenPoolError):
                        yield results.pop()[1]
                    else:
                        raise failure
        except BaseException as error:
            if index != tasks.total:
                self._abort(error)
            raise
        finally:
            self._outbox.close()
            self._early.clear()
            failure = results = None  # type: ignore[assignment]
            del executor  # the traceback of an error raised here would keep it alive

    def _draw_one(self) -> None:
        if task := self._tasks.draw():
            try:
                self._pool.post(task)
            except RuntimeError as error:  # shut down: what was drawn before comes first, then this
                self._outbox.reports.put((self._tasks.made - 1, error))
                self._tasks.cancel()

    def _wait_for(self, index: int, deadline: float | None) -> Results:
        while (report := self._early.pop(index, None)) is None:
            self._pool.check_owner()
            self._outbox.cell = notebook.cell
            try:
                timeout = None if deadline is None else max(0.0, deadline - time.monotonic())
                arrived, report = self._outbox.reports.get(timeout=timeout)
            except queue.Empty:
                raise TimeoutError from None
            if arrived == index:
                break
            self._early[arrived] = report
        self._outbox.mark_read(index)
        if isinstance(report, BaseException):
            raise report
        return report

    def _abort(self, cause: BaseException) -> None:
        """Cancel the rest. Ctrl-C also stops what is running."""
        outbox = self._outbox
        outbox.close()

        def chosen(sink: Sink) -> bool:
            return sink is outbox

        grace = INTERRUPT_GRACE if isinstance(cause, KeyboardInterrupt) else None
        self._pool.cancel(chosen, grace, _CANCEL_PATIENCE)
