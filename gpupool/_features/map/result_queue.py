"""Where a map's tasks end. They have no futures: one queue carries their results, which costs a tenth as much."""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

from gpupool import _ipython as ipython
from gpupool._features.map.checkpoint import Checkpoint
from gpupool._pool import error_messages
from gpupool._pool.pool import Pool
from gpupool._pool.reporting.progress import ProgressBar
from gpupool._pool.task import AnyThreadReceiver, Result, Results, Task

# The fields of a `Result`, which is a plain tuple for speed.
VALUE = 0
ERROR = 1


class ResultQueue(AnyThreadReceiver):
    """Carries a map's results to the thread that iterates, by way of its checkpoint and progress bar.

    It is the `ResultReceiver` of all the map's tasks. Each entry of `reports` is a task's index, with its results or
    with an error that ends the map.
    """

    def __init__(self, pool: Pool, name: str) -> None:
        self.reports: queue.SimpleQueue[tuple[int, Results | BaseException]] = queue.SimpleQueue()
        # By task and position in it: the results of items that were not sent, being stored or unpicklable.
        self.known: dict[int, dict[int, Result]] = {}
        self.cell = ipython.cell
        self.bar: ProgressBar | None = None
        self.checkpoint: Checkpoint | None = None
        self.name = name
        self._errands = pool.supervisor.errands
        self._unread = pool.supervisor.unread
        # By task: its key in the pool's record of failures that nobody has read.
        self._unread_keys: dict[int, object] = {}
        self._closed = False
        # Counted only with a checkpoint, to tell it when the last result has been written.
        self._report_count = 0
        self._task_count: int | None = None
        self._lock = threading.RLock()

    def settle(self, task: Task, results: Results) -> None:
        assert task.index is not None
        if self.has_objects:
            self._errands.let_go(self)  # if it has no reader, its last task is the last to refer to it
        has_more_to_do = self.checkpoint or self.bar or self._closed or self.known
        if has_more_to_do or len(results) != 1 or results[0][ERROR] is not None:
            self.report(task.index, results)
        else:
            self.reports.put((task.index, results))  # the common case, in which `report` would do no more

    def report(self, index: int, results: Results) -> None:
        """Add the results that were known without a worker, store the new ones, and then queue them all."""
        if self.known:
            for position, result in self.known.pop(index, {}).items():
                results.insert(position, result)
        if self.checkpoint is None:
            self._publish(index, results)
        else:
            self.checkpoint.store(index, results, then=functools.partial(self._publish, index))

    def _count_on_bar(self, **counts: int) -> None:
        if self.bar is not None and self.bar.note(**counts):
            self._draw(self.bar.draw)

    def _draw(self, draw: Callable[[], None]) -> None:
        """As an errand of its own, so that a blocked stream holds up no result."""
        self._errands.run(id(self.bar), draw)

    def _publish(self, index: int, results: Results | BaseException) -> None:
        if self._closed:
            return
        if isinstance(results, BaseException):
            errors = [results]
        else:
            errors = [error for _, error in results if error is not None]
        if errors and not error_messages.was_asked_for(errors[0]):
            if self._errands.is_on_supervisor():  # an error's text may be the user's to make
                self.has_objects = True
                self._errands.run(id(self), functools.partial(self._publish, index, results))
                return
            key = self._unread_keys.setdefault(index, object())
            self._unread.add(key, self.name, errors[0])
        if not isinstance(results, BaseException):
            self._count_on_bar(finished=len(results), failed=len(errors))
        self.reports.put((index, results))
        self._count_report()

    def set_totals(self, tasks: int, items: int) -> None:
        """Call once all the tasks have been made."""
        self._task_count = tasks
        self._count_on_bar(total=items)
        self._count_report(0)

    def _count_report(self, count: int = 1) -> None:
        if self.checkpoint is not None:
            with self._lock:
                self._report_count += count
                is_last = self._report_count == self._task_count
            if is_last and self._errands.is_on_supervisor():
                self._errands.run(id(self), self.checkpoint.all_written)
            elif is_last:
                self.checkpoint.all_written()

    def retried(self) -> None:
        self._count_on_bar(retried=1)

    def withdrawn(self, task: Task) -> None:
        assert task.index is not None
        self.end_at(task.index, CancelledError())

    def end_at(self, index: int, error: BaseException) -> None:
        """Have the reader raise `error` when it gets to this task."""
        self.reports.put((index, error))
        self._count_report()
        if self.has_objects:
            self._errands.let_go(self)
        if self.bar is not None:
            self._draw(self.bar.close)

    def mark_read(self, index: int) -> None:
        if self._unread_keys:
            self._unread.read(self._unread_keys.pop(index, None))

    def close(self) -> None:
        """The reader has finished or left, by an error that it has seen or by choice."""
        self._closed = True
        for index in list(self._unread_keys):
            self.mark_read(index)
        if self.bar is not None:
            self.bar.close()
        if self.checkpoint is not None:
            self.checkpoint.close()
