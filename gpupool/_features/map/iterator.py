"""Starting a map, and yielding its results."""

import os
import queue
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import TimeoutError
from typing import Any, NamedTuple

from gpupool import _ipython as ipython
from gpupool._code.caller import importable
from gpupool._errors import BrokenPoolError
from gpupool._features.map.checkpoint import Checkpoint
from gpupool._features.map.items import Items
from gpupool._features.map.result_queue import ERROR, VALUE, ResultQueue
from gpupool._features.map.task_source import MapTasks
from gpupool._os import forks, interruptible
from gpupool._pool.pool import INTERRUPT_GRACE, Pool
from gpupool._pool.reporting.progress import ProgressBar
from gpupool._pool.task import Results

# Seconds. Not for ever, since a finalizer may close a map on a thread that holds a lock which the supervisor needs.
_CANCEL_TIMEOUT = 1.0


class MapOptions(NamedTuple):
    """The arguments of `map`, checked. `deadline` is its `timeout`, as a time of `time.perf_counter`."""

    ordered: bool
    deadline: float | None
    chunksize: int
    buffersize: int | None
    return_exceptions: bool
    progress: bool
    checkpoint: str | os.PathLike[str] | None


class Map:
    """One call of `map` or `map_unordered`. Making it starts the work, and `results` is what the user iterates over."""

    def __init__(
        self, pool: Pool, function: Callable[..., Any], iterables: Sequence[Iterable[Any]], options: MapOptions
    ) -> None:
        self._pool = pool
        self._options = options
        self._pid = pool.supervisor.pid
        # By task: reports that came before their turn.
        self._out_of_order: dict[int, Results | BaseException] = {}
        name = importable.describe(function)
        items = Items(iterables)
        self._queue = ResultQueue(pool, name)
        try:
            if options.checkpoint is not None:
                self._queue.checkpoint = Checkpoint(options.checkpoint, pool, function, items.constants)
            if options.progress:
                self._queue.bar = ProgressBar(name, items.likely_count)
            self._tasks = tasks = MapTasks(pool, function, items, options.chunksize, self._queue)
            if options.buffersize is None and items.count is not None:
                pool.post(tasks)
            else:
                while not tasks.is_over and (options.buffersize is None or tasks.made < options.buffersize):
                    if task := tasks.make_task():
                        pool.post(task)
        except BaseException as error:
            self._abort(error)
            raise

    def results(self, executor: object) -> Generator[Any, None, None]:
        """Yield each item's result. It holds `executor` only to keep the pool open."""
        ordered = self._options.ordered
        chunksize = self._options.chunksize
        buffersize = self._options.buffersize
        return_exceptions = self._options.return_exceptions
        tasks = self._tasks
        checkpoint = self._queue.checkpoint
        tasks_read = 0
        try:
            if checkpoint is not None:
                checkpoint.begin_reading()
            while True:
                if buffersize is not None and not tasks.is_over:
                    self._post_next_task()
                if tasks_read == tasks.total:
                    return
                index, results = self._wait_for(tasks_read) if ordered else self._wait_for_any(tasks_read)
                tasks_read += 1
                if checkpoint is not None:
                    checkpoint.fill_in(results)
                if tasks_read == tasks.total:  # a reader that knows the count never comes back for the end
                    self._queue.close()
                results.reverse()
                for number in range(index * chunksize, index * chunksize + len(results)):
                    failure = results[-1][ERROR]
                    if failure is not None and (not return_exceptions or isinstance(failure, BrokenPoolError)):
                        raise failure
                    field = VALUE if failure is None else ERROR
                    # No name here holds a result, so its memory is the reader's to free.
                    if ordered:
                        yield results.pop()[field]
                    else:
                        yield number, results.pop()[field]
        except BaseException as error:
            if tasks_read != tasks.total:
                self._abort(error)
            raise
        finally:
            self._queue.close()
            self._out_of_order.clear()
            failure = results = None  # type: ignore[assignment]
            del executor  # the traceback of an error raised here would keep it alive

    def _post_next_task(self) -> None:
        if task := self._tasks.make_task():
            try:
                self._pool.post(task)
            except RuntimeError as error:  # the pool is shut down: earlier results come first, then this
                self._queue.end_at(self._tasks.made - 1, error)
                self._tasks.cancel()

    def _next_report(self) -> tuple[int, Results | BaseException]:
        if self._pid != forks.pid:
            self._pool.check_owner()
        self._queue.cell = ipython.cell
        deadline = self._options.deadline
        timeout = None if deadline is None else max(0.0, deadline - time.perf_counter())
        try:
            return interruptible.get(self._queue.reports, timeout)
        except queue.Empty:
            raise TimeoutError from None

    def _wait_for(self, wanted: int) -> tuple[int, Results]:
        while (report := self._out_of_order.pop(wanted, None)) is None:
            index, report = self._next_report()
            if index == wanted:
                break
            self._out_of_order[index] = report
        return self._accept(wanted, report)

    def _wait_for_any(self, tasks_read: int) -> tuple[int, Results]:
        """The next task to finish. An error that ends the map comes after the results of the tasks made before it."""
        while not self._out_of_order or tasks_read + len(self._out_of_order) < self._tasks.made:
            index, report = self._next_report()
            if not isinstance(report, BaseException):
                return self._accept(index, report)
            self._out_of_order[index] = report
        first = min(self._out_of_order)
        return self._accept(first, self._out_of_order[first])

    def _accept(self, index: int, report: Results | BaseException) -> tuple[int, Results]:
        self._queue.mark_read(index)
        if isinstance(report, BaseException):
            raise report
        return index, report

    def _abort(self, cause: BaseException) -> None:
        """Cancel the rest. Ctrl-C also stops what is running."""
        result_queue = self._queue
        grace = INTERRUPT_GRACE if isinstance(cause, KeyboardInterrupt) else None
        try:
            self._pool.cancel(lambda receiver: receiver is result_queue, grace, _CANCEL_TIMEOUT)
        finally:
            result_queue.close()
