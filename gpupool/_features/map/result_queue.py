"""Where a map's tasks end. They have no futures: one queue carries their results, which costs a tenth as much."""

import functools
import queue
import threading
from concurrent.futures import CancelledError

from gpupool import _ipython as ipython
from gpupool._features.map.checkpoint import Checkpoint
from gpupool._features.map.progress import Bar
from gpupool._pool import error_messages
from gpupool._pool.pool import Pool
from gpupool._pool.task import Result, Results, Task


class Outbox:
    """A report is a task's index with its results, or with an error that ends the map."""

    def __init__(self, pool: Pool, name: str, bar: Bar | None, checkpoint: Checkpoint | None) -> None:
        self.reports: queue.SimpleQueue[tuple[int, Results | BaseException]] = queue.SimpleQueue()
        # By task and position in it: items that are not in the task, because they are stored or would not pickle.
        self.known: dict[int, dict[int, Result]] = {}
        self.cell = ipython.cell
        self.bar, self.checkpoint = bar, checkpoint
        self._unread, self._name = pool.supervisor.unread, name
        self._failed: dict[int, object] = {}
        self._closed = False
        self._reported, self._total, self._lock = 0, -1, threading.RLock()

    @property
    def _is_simple(self) -> bool:
        return self.checkpoint is None and self.bar is None and not self._closed

    def settle(self, task: Task, results: Results) -> None:
        assert task.index is not None
        if self._is_simple and len(results) == 1 and results[0][1] is None and not self.known:
            self.reports.put((task.index, results))  # all that the rest would do
        else:
            self.report(task.index, results)

    def report(self, index: int, results: Results) -> None:
        if self.known:
            for position, result in self.known.pop(index, {}).items():
                results.insert(position, result)
        if self.checkpoint is None:
            self._publish(index, results)
        else:
            self.checkpoint.store(index, results, then=functools.partial(self._publish, index))

    def _publish(self, index: int, results: Results | BaseException) -> None:
        if self._closed:
            return
        errors = [results] if isinstance(results, BaseException) else [e for _, e in results if e is not None]
        if errors and not error_messages.was_asked_for(errors[0]):
            self._unread.add(self._failed.setdefault(index, object()), self._name, errors[0])
        if self.bar is not None and not isinstance(results, BaseException):
            self.bar.advance(len(results), len(errors))
        self.reports.put((index, results))
        self._count_report()

    def expect(self, tasks: int, items: int) -> None:
        """All the tasks have been made."""
        self._total = tasks
        if self.bar is not None:
            self.bar.set_total(items)
        self._count_report(0)

    def _count_report(self, count: int = 1) -> None:
        if self.checkpoint is not None:
            with self._lock:
                self._reported += count
                if self._reported == self._total:
                    self.checkpoint.all_written()

    def retried(self) -> None:
        if self.bar is not None:
            self.bar.count_retry()

    def withdrawn(self, task: Task) -> None:
        assert task.index is not None
        self.end_at(task.index, CancelledError())

    def end_at(self, index: int, error: BaseException) -> None:
        self.reports.put((index, error))
        self._count_report()
        if self.bar is not None:
            self.bar.close()

    def mark_read(self, index: int) -> None:
        if self._failed:
            self._unread.read(self._failed.pop(index, None))

    def close(self) -> None:
        """The reader has finished or left, by an error that it has seen or by choice."""
        self._closed = True
        for index in list(self._failed):
            self.mark_read(index)
        if self.bar is not None:
            self.bar.close()
        if self.checkpoint is not None:
            self.checkpoint.close()
