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
from gpupool._features.map.progress import Bar
from gpupool._features.map.result_queue import Outbox
from gpupool._features.map.task_source import Tasks
from gpupool._os import forks, interruptible
from gpupool._pool.pool import INTERRUPT_GRACE, Pool
from gpupool._pool.task import Results

# A finalizer may close a map on a thread that holds a lock which the supervisor needs.
_CANCEL_PATIENCE = 1.0


class MapOptions(NamedTuple):
    ordered: bool
    deadline: float | None
    chunksize: int
    buffersize: int | None
    return_exceptions: bool
    progress: bool
    checkpoint: str | os.PathLike[str] | None


class Map:
    def __init__(
        self, pool: Pool, function: Callable[..., Any], iterables: Sequence[Iterable[Any]], options: MapOptions
    ) -> None:
        self._pool, self._options, self._pid = pool, options, pool.supervisor.pid
        self._early: dict[int, Results | BaseException] = {}
        name, items = importable.describe(function), Items(iterables)
        self._outbox = outbox = Outbox(pool, name, None, None)
        try:
            if options.checkpoint is not None:
                callbacks = pool.supervisor.callbacks
                outbox.checkpoint = Checkpoint(options.checkpoint, function, items.constants, callbacks)
            if options.progress:
                outbox.bar = Bar(name, items.likely_count)
            self._tasks = tasks = Tasks(pool, function, items, options.chunksize, outbox)
            if options.buffersize is None and items.count is not None:
                pool.post(tasks)
            else:
                while not tasks.is_over and (options.buffersize is None or tasks.made < options.buffersize):
                    if task := tasks.draw():
                        pool.post(task)
        except BaseException as error:
            self._abort(error)
            raise

    def results(self, executor: object) -> Generator[Any, None, None]:
        """Holding `executor` keeps its pool open."""
        ordered, _, chunksize, buffersize, return_exceptions, _, _ = self._options
        read, tasks, checkpoint = 0, self._tasks, self._outbox.checkpoint
        try:
            if checkpoint is not None:
                checkpoint.begin_reading()
            while True:
                if buffersize is not None and not tasks.is_over:
                    self._draw_one()
                if read == tasks.total:
                    return
                index, results = self._wait_for(read) if ordered else self._wait_for_any(read)
                read += 1
                if checkpoint is not None:
                    checkpoint.fill_in(results)
                if read == tasks.total:  # a reader that knows the count never comes back for the end
                    self._outbox.close()
                results.reverse()
                for number in range(index * chunksize, index * chunksize + len(results)):
                    failure = results[-1][1]
                    if failure is not None and (not return_exceptions or isinstance(failure, BrokenPoolError)):
                        raise failure
                    # No name here holds a result, so its memory is the reader's to free.
                    field = failure is not None
                    yield results.pop()[field] if ordered else (number, results.pop()[field])
        except BaseException as error:
            if read != tasks.total:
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
                self._outbox.end_at(self._tasks.made - 1, error)
                self._tasks.cancel()

    def _next_report(self) -> tuple[int, Results | BaseException]:
        if self._pid != forks.pid:
            self._pool.check_owner()
        self._outbox.cell = ipython.cell
        deadline = self._options.deadline
        try:
            return interruptible.get(self._outbox.reports, deadline and max(0.0, deadline - time.perf_counter()))
        except queue.Empty:
            raise TimeoutError from None

    def _wait_for(self, wanted: int) -> tuple[int, Results]:
        while (report := self._early.pop(wanted, None)) is None:
            index, report = self._next_report()
            if index == wanted:
                break
            self._early[index] = report
        return self._accept(wanted, report)

    def _wait_for_any(self, read: int) -> tuple[int, Results]:
        """An error that ends the map comes after the results of the tasks that were made before it."""
        while not self._early or read + len(self._early) < self._tasks.made:
            index, report = self._next_report()
            if not isinstance(report, BaseException):
                return self._accept(index, report)
            self._early[index] = report
        return self._accept(first := min(self._early), self._early[first])

    def _accept(self, index: int, report: Results | BaseException) -> tuple[int, Results]:
        self._outbox.mark_read(index)
        if isinstance(report, BaseException):
            raise report
        return index, report

    def _abort(self, cause: BaseException) -> None:
        """Cancel the rest. Ctrl-C also stops what is running."""
        outbox = self._outbox
        grace = INTERRUPT_GRACE if isinstance(cause, KeyboardInterrupt) else None
        try:
            self._pool.cancel(lambda receiver: receiver is outbox, grace, _CANCEL_PATIENCE)
        finally:
            outbox.close()
