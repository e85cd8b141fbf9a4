"""Starting a `map_batches`, reading its items, and yielding its results in order. It runs on the reader's thread."""

import contextlib
import functools
import os
import queue
import sys
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from gpupool import _ipython as ipython
from gpupool._checkpoint.job import Job
from gpupool._checkpoint.store import Entry, Store
from gpupool._code.caller import importable
from gpupool._errors import GPUPoolError, summarise
from gpupool._features.map_batches.coordinator import Coordinator, Settled, shut_down_error
from gpupool._features.map_batches.items import Items
from gpupool._features.map_batches.lane import Lane
from gpupool._features.map_batches.pieces import Calls, Piece
from gpupool._features.map_batches.retries import BatchesFail
from gpupool._features.map_batches.stages import FN, POSTPROCESS, PREPROCESS, CPUStages
from gpupool._features.map_batches.window import Window
from gpupool._os import forks, interruptible
from gpupool._pool.pool import Pool
from gpupool._pool.reporting.progress import ProgressBar
from gpupool._pool.task import INTERRUPT_GRACE
from gpupool._warnings import warn

# A slow input is read for this long at a time, so that it holds back no result that is ready.
_SECONDS_READING = 0.05
# A piece that is to be sorted ends early rather than wait for longer than this.
_SECONDS_FOR_A_PIECE = 0.5
_STORED_AT_ONCE = 64
# Not for ever, since a finalizer may close it on a thread that holds a lock which the supervisor needs.
_SECONDS_TO_END = 1.0


class BatchOptions(NamedTuple):
    """The other arguments of `map_batches`, checked."""

    batch_size: int
    cpu_workers: int | None
    return_exceptions: bool
    max_errors: int | None
    progress: bool
    checkpoint: str | os.PathLike[str] | None


def _job(pool: Pool, function: Callable[[Any], Any], stages: CPUStages) -> Job:
    functions = {
        FN: function,
        PREPROCESS: stages.preprocess,
        POSTPROCESS: stages.postprocess,
        "collate_fn": stages.collate_fn,
    }
    watched = {"pad": stages.pad}
    if stages.dataset is not None:
        watched["the dataset"] = stages.dataset
    return Job(functions, stages.dataset is not None, pool.initializer, watched)


class BatchMap:
    """One call of `map_batches`."""

    # By then its pool has finished, no thread runs, and modules may have lost their globals.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(
        self, pool: Pool, function: Callable[[Any], Any], items: Items, stages: CPUStages, options: BatchOptions
    ) -> None:
        self._pool = pool
        self._items = items
        self._options = options
        self._calls = Calls(pool.encoder, function, stages)
        ranks = len(pool.backend.setups)
        self._window = Window(options.batch_size, stages.sorts, items.likely_count, ranks)
        self._coordinator = Coordinator(pool, self._calls, stages, self._window, options.cpu_workers)
        # The index of the next item to read, and of the next to yield.
        self._read = 0
        self._yielded = 0
        # By index, what is known of the items between those.
        self._values: dict[int, Any] = {}
        self._errors: dict[int, BaseException] = {}
        self._stored: dict[int, Entry] = {}
        self._unstored: dict[int, Entry] = {}
        # What to raise at the first item that will never end.
        self._ending: BaseException | None = None
        self._retries_shown = 0
        self._resources = contextlib.ExitStack()
        self._store: Store | None = None
        self._bar: ProgressBar | None = None
        with contextlib.ExitStack() as stack:
            if options.checkpoint is not None:
                self._store = stack.enter_context(
                    contextlib.closing(Store(options.checkpoint, _job(pool, function, stages)))
                )
            if options.progress:
                bar = ProgressBar(importable.describe(function), items.likely_count, unit="item")
                self._bar = stack.enter_context(contextlib.closing(bar))
            self._resources = stack.pop_all()

    def start(self, executor: object) -> Generator[Any, None, None]:
        """The results. Closing or dropping them stops the work, even before the first."""
        results = self._results(executor)
        next(results)
        return results

    def _results(self, executor: object) -> Generator[Any, None, None]:
        """It holds `executor` only to keep the pool open. Its first value is none of the results."""
        values = self._values
        failures = 0
        grace = None
        try:
            self._read_piece()
            yield None
            while self._wait_for_next():
                index = self._yielded
                if index in self._errors:
                    failures += 1
                    self._yielded += 1
                    yield self._let_through(self._errors.pop(index), failures)
                    continue
                end = min(index + self._window.batch_size, self._read)
                while index < end and index in values:
                    if index + 1 == self._read and self._items.is_over:  # a reader that knows the count stops here
                        self._close(None)
                    yield values.pop(index)
                    index += 1
                self._yielded = index
            if self._items.error is not None:
                raise self._items.error
        except KeyboardInterrupt:
            grace = INTERRUPT_GRACE
            raise
        finally:
            if self._is_finalizing():
                self._store_the_rest()
            else:
                self._close(grace)
            values.clear()
            del executor  # the traceback of an error raised here would keep it alive

    def _let_through(self, error: BaseException, failures: int) -> BaseException:
        if not self._options.return_exceptions:
            raise error
        limit = self._options.max_errors
        if limit is not None and failures > limit:
            raise GPUPoolError(
                f"more than max_errors={limit} items have failed, the last with {summarise(error)}"
            ) from error
        return error

    def _wait_for_next(self) -> bool:
        """Until the next item has a value or an error. Returns False at the end."""
        self._pool.check_owner()
        self._coordinator.cell = ipython.cell
        reports = self._coordinator.reports
        while True:
            self._receive_all()
            index = self._yielded
            if index in self._stored:
                self._load_stored(index)
            is_ready = index in self._values or index in self._errors
            until = time.perf_counter() + _SECONDS_READING
            while self._has_room() and time.perf_counter() < until:
                self._read_piece()
            if is_ready:
                return True
            if index == self._read and self._items.is_over:
                return False
            if index not in self._stored:
                if self._ending is not None and reports.empty():
                    raise self._ending
                if not self._has_room():
                    self._receive(interruptible.get(reports))

    # Items.

    def _has_room(self) -> bool:
        is_open = not self._items.is_over and self._ending is None
        return is_open and self._read - self._yielded + self._window.batch_size <= self._window.size

    def _read_piece(self) -> None:
        """Read until there is a piece's worth that is not stored, and send it."""
        window = self._window
        indices: list[int] = []
        items: list[Any] = []
        first = self._read
        until = time.perf_counter() + _SECONDS_FOR_A_PIECE
        size = window.size_of_piece_at(first)
        while len(items) < size and not self._items.is_over:
            # Whole batches, unless stored results are so many that waiting for one would pass every bound.
            wanted = window.batch_size - len(items) % window.batch_size
            self._take(wanted, indices, items)
            if items and not window.item_bytes.is_known:
                with contextlib.suppress(Exception):  # it will fail in its turn
                    window.item_bytes.add(self._calls.seal(items[:1]).nbytes, 1)
                size = window.size_of_piece_at(first)
            if time.perf_counter() > until or self._read - first >= max(16 * size, 1024):
                break
        if self._items.is_over:
            self._count_on_bar(total=self._read)
        if items:
            self._send(Piece(indices, items))

    def _take(self, count: int, indices: list[int], items: list[Any]) -> None:
        """Read `count` items, and add those that need work to the lists."""
        taken = self._items.take(count)
        numbers = range(self._read, self._read + len(taken))
        self._read += len(taken)
        if self._store is None:
            indices += numbers
            items += taken
            return
        before = len(items)
        for index, item, entry in zip(numbers, taken, self._store.find(taken), strict=True):
            if entry.row is None:
                self._unstored[index] = entry
                indices.append(index)
                items.append(item)
            else:
                self._stored[index] = entry
        self._count_on_bar(finished=len(taken) - (len(items) - before))

    def _send(self, piece: Piece) -> None:
        with contextlib.suppress(Exception):  # the coordinator tries again, and finds the item at fault
            piece.payload = self._calls.pack(piece.items)
            self._window.item_bytes.add(piece.payload.nbytes, len(piece))
        try:
            self._pool.check_open()
        except (RuntimeError, GPUPoolError) as error:
            self._stop_at(piece, error if isinstance(error, GPUPoolError) else shut_down_error())
        else:
            if not self._pool.supervisor.mailbox.post(functools.partial(self._coordinator.add, piece)):
                self._stop_at(piece, shut_down_error())

    def _stop_at(self, piece: Piece, error: Exception) -> None:
        """Earlier results come first."""
        self._items.stop(error)
        self._read = piece.indices[0]

    # Results.

    def _receive_all(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._receive(self._coordinator.reports.get_nowait())

    def _receive(self, report: Settled | BatchesFail | BaseException | None) -> None:
        if isinstance(report, BaseException):
            self._ending = report
        elif isinstance(report, BatchesFail):
            warn(report.text())
        elif report is not None:
            indices, values, errors = report
            if self._store is not None:
                self._store.write([self._unstored.pop(index) for index in indices], values)
                for index in errors:
                    del self._unstored[index]
            self._values.update(zip(indices, values, strict=True))
            self._errors.update(errors)
            retried = self._coordinator.retried - self._retries_shown
            self._retries_shown += retried
            self._count_on_bar(finished=len(indices) + len(errors), failed=len(errors), retried=retried)

    def _count_on_bar(self, **counts: int) -> None:
        if self._bar is not None:
            self._bar.note(**counts)
            self._bar.draw()

    def _load_stored(self, first: int) -> None:
        """A few at a time, so that resuming does not load them all."""
        assert self._store is not None
        indices = [index for index in range(first, first + _STORED_AT_ONCE) if index in self._stored]
        self._values.update(zip(indices, self._store.read([self._stored.pop(index) for index in indices]), strict=True))

    def _store_the_rest(self) -> None:
        """As the interpreter ends, so far as that is still possible."""
        self._bar = None  # drawing may start a thread, which would never run
        try:
            if self._store is not None and self._pool.supervisor.pid == forks.pid:
                self._receive_all()
                self._store.close()
        except Exception:
            return

    def _close(self, grace: float | None) -> None:
        """With a `grace`, what is running is stopped too."""
        pool = self._pool
        coordinator = self._coordinator
        if pool.supervisor.pid != forks.pid:
            return
        with self._resources:
            if grace is not None:
                pool.cancel(lambda receiver: isinstance(receiver, Lane) and receiver.owner is coordinator, grace)
            pool.supervisor.mailbox.ask(coordinator.end, _SECONDS_TO_END)
            if self._store is not None:  # what has been computed is kept, read or not
                self._receive_all()
