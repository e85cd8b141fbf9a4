"""Starting a map, and yielding its results."""

import os
import queue
import sys
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import TimeoutError
from typing import Any, NamedTuple

from gpupool import _ipython as ipython
from gpupool._code.caller import importable
from gpupool._errors import BrokenPoolError, summarise
from gpupool._features.map.checkpoint import Checkpoint
from gpupool._features.map.items import Items
from gpupool._features.map.result_queue import ERROR, VALUE, ResultQueue
from gpupool._features.map.task_source import MapTasks
from gpupool._options import TaskOptions
from gpupool._os import forks, interruptible, machine
from gpupool._pool.pool import ITEM_BYTES, TASK_BYTES, Pool, interrupt_listeners
from gpupool._pool.reporting.progress import ProgressBar
from gpupool._pool.task import INTERRUPT_GRACE, ResultReceiver, Results
from gpupool._warnings import warn_without_raising

# Seconds. Not for ever, since a finalizer may close a map on a thread that holds a lock which the supervisor needs.
_CANCEL_TIMEOUT = 1.0
# An input of no known length that has given this many items may be endless.
_MANY_ITEMS = 1_000_000

# By their ids: the maps that may yet be read.
_open: "weakref.WeakValueDictionary[int, Map]" = weakref.WeakValueDictionary()

# Results depend on `ranks`, so a checkpoint takes that for a constant argument, at a position that no other has.
_RANKS = -1


class MapOptions(NamedTuple):
    """The arguments of `map`, checked. `deadline` is its `timeout`, as a time of `time.perf_counter`."""

    ordered: bool
    deadline: float | None
    chunksize: int
    buffersize: int | None
    return_exceptions: bool
    progress: bool
    checkpoint: str | os.PathLike[str] | None
    task_options: TaskOptions | None


class Map:
    """One call of `map` or `map_unordered`. Making it starts the work, and `results` is what the user iterates over."""

    # By then its pool has finished, no thread runs, and modules may have lost their globals.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(
        self, pool: Pool, function: Callable[..., Any], iterables: Sequence[Iterable[Any]], options: MapOptions
    ) -> None:
        self._pool = pool
        self._options = options
        self._pid = pool.supervisor.pid
        # By task: reports that came before their turn.
        self._out_of_order: dict[int, Results | BaseException] = {}
        name = (options.task_options and options.task_options.name) or importable.describe(function)
        items = Items(iterables)
        # What a lazy map's input raised, if anything. It comes after the results of the items before it.
        self._input_errors: list[Exception] = []
        if options.buffersize is not None:
            items.end_at_error(self._input_errors.append)
        self._is_interrupted = False
        self._queue = ResultQueue(pool, name)
        try:
            if options.checkpoint is not None:
                constants = items.constants
                if options.task_options is not None and options.task_options.ranks is not None:
                    constants = constants | {_RANKS: options.task_options.ranks}
                self._queue.checkpoint = Checkpoint(options.checkpoint, pool, function, constants)
            if options.progress:
                self._queue.bar = ProgressBar(name, items.likely_count)
            self._tasks = tasks = MapTasks(pool, function, items, options.chunksize, options.task_options, self._queue)
            if options.buffersize is not None:
                self._post_up_to(options.buffersize)
                if self._input_errors and not tasks.made:
                    raise self._input_errors.pop()
            elif items.count is not None:
                pool.post(tasks)
            else:
                if items.likely_count is None:
                    self._post_and_warn_if_endless()
                self._post_up_to(sys.maxsize)
        except BaseException as error:
            self._abort(error)
            raise
        self._tasks_read = 0
        _open[id(self)] = self

    def _post_up_to(self, count: int) -> None:
        tasks = self._tasks
        while not tasks.is_over and tasks.made < count:
            if task := tasks.make_task():
                self._pool.post(task)

    def _post_and_warn_if_endless(self) -> None:
        """The pool's count of queued bytes would not see it where workers keep up, and results pile up instead."""
        chunksize = self._options.chunksize
        fitting = machine.total_memory() // 4 // (TASK_BYTES + chunksize * ITEM_BYTES)
        self._post_up_to(min(fitting, _MANY_ITEMS // chunksize) + 1)
        if not self._tasks.is_over:
            self._pool.warn_of_memory(
                f"map has read {self._tasks.made * chunksize:,} items, and holds them or their results in memory. "
                "It returns only at the end of its input. For one that is long or endless, give map a buffersize."
            )

    def count_unfinished(self, pool: Pool) -> int:
        """How many of its tasks the shutdown of `pool` would wait for."""
        if pool is not self._pool or self._pid != forks.pid:
            return 0
        tasks = self._tasks
        is_lazy = self._options.buffersize is not None
        count = tasks.made if is_lazy or tasks.total is None else tasks.total
        return max(0, count - self._tasks_read - len(self._out_of_order) - self._queue.reports.qsize())

    def on_interrupt(self, pool: Pool, chosen: Callable[[ResultReceiver], bool]) -> None:
        """A map with a `buffersize` may have no task out just then. Any thread may call it."""
        if pool is self._pool and chosen(self._queue):
            self._is_interrupted = True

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
                    if self._input_errors:
                        raise self._input_errors.pop()
                    return
                index, results = self._wait_for(tasks_read) if ordered else self._wait_for_any(tasks_read)
                tasks_read = self._tasks_read = tasks_read + 1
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
            if tasks_read != tasks.total and not self._is_finalizing():
                self._abort(error)
            raise
        finally:
            self._close()
            self._input_errors.clear()
            self._out_of_order.clear()
            failure = results = None  # type: ignore[assignment]
            del executor  # the traceback of an error raised here would keep it alive

    def _close(self) -> None:
        try:
            _open.pop(id(self), None)
            self._queue.close()
        except Exception:
            if not self._is_finalizing():
                raise

    def _post_next_task(self) -> None:
        if self._is_interrupted:
            self._tasks.cancel()
        elif task := self._tasks.make_task():
            try:
                self._pool.post(task)
            except RuntimeError as error:  # the pool is shut down: earlier results come first, then this
                self._queue.end_at(self._tasks.made - 1, error)
                self._tasks.cancel()

    def _next_report(self) -> tuple[int, Results | BaseException]:
        if self._pid != forks.pid:
            self._pool.check_owner()
        self._queue.cell = ipython.cell
        if self._queue.checkpoint is not None:
            self._queue.checkpoint.before_waiting()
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


def _open_maps() -> list[Map]:
    return [one for reference in _open.valuerefs() if (one := reference()) is not None]


def _on_interrupt(pool: Pool, chosen: Callable[[ResultReceiver], bool]) -> None:
    for one in _open_maps():
        one.on_interrupt(pool, chosen)


def warn_of_unfinished(pool: Pool, error: BaseException) -> None:
    """`error` is leaving the pool's `with` block, and will not be seen until the maps that are still held have run."""
    if count := sum(one.count_unfinished(pool) for one in _open_maps()):
        tasks = "task" if count == 1 else "tasks"
        warn_without_raising(
            f"the with block raised {summarise(error)}\nBefore that is raised, the pool waits for {count:,} unfinished "
            f"{tasks} of its maps. Press Ctrl-C to stop them. To cancel them on any error, call the map's close() or "
            "ex.interrupt() in a finally clause, or loop over ex.map(...) without keeping it in a variable."
        )


interrupt_listeners.append(_on_interrupt)
