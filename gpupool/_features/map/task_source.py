"""Making a map's tasks, in order: reading its items, serializing them, and grouping them in chunks."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
import torch

from gpupool._code.caller.encoder import MapEncoder
from gpupool._errors import CheckpointError
from gpupool._features.map.items import Arguments, Items
from gpupool._features.map.result_queue import ResultQueue
from gpupool._options import TaskOptions
from gpupool._pool.pool import Pool
from gpupool._pool.task import Result, Task, task_with
from gpupool._serialize.encode import ATOMS
from gpupool._serialize.layout import LARGE

# An errand pickles this far ahead of the workers' room: so many small tasks, or two large ones.
_WEIGHT_AHEAD = 256
_BYTES_FOR_A_WEIGHT = 32 << 10
# The copies of mere data begin this far ahead, in tasks and in bytes, so that they have ended when a worker has room.
_COPIES_AHEAD = 4
_BYTES_AHEAD = 96 << 20

# One task's items, serialized: the task, unless no item needs a worker, and by position the results of those that
# need none. It is a plain tuple for speed.
_Chunk = tuple[Task | None, dict[int, Result]]


def _weigh(chunk: _Chunk) -> int:
    task, _ = chunk
    return 1 if task is None else min(1 + task.nbytes // _BYTES_FOR_A_WEIGHT, _WEIGHT_AHEAD // 2)


def _nbytes(chunk: _Chunk | None) -> int:
    return 0 if chunk is None or chunk[0] is None else chunk[0].nbytes


def _is_only_data(sequence: Any) -> bool:
    """Whether reading and serializing its members runs none of the user's code, and waits for no GPU."""
    kind = type(sequence)
    if kind is np.ndarray:
        return not sequence.dtype.hasobject
    if kind is list or kind is tuple:
        return ATOMS.issuperset(map(type, sequence)) or all(map(_is_datum, sequence))
    return kind is range or _is_datum(sequence)


def _is_datum(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.is_cpu and not (value.__dict__ or value.requires_grad)
    return type(value) in ATOMS


class _ChunkMaker:
    """Reads a map's items and serializes them. That may run the user's code. One thread at a time may use it."""

    def __init__(
        self,
        pool: Pool,
        function: Callable[..., Any],
        items: Items,
        chunksize: int,
        options: TaskOptions | None,
        result_queue: ResultQueue,
    ) -> None:
        self._receiver = result_queue
        self._retries = pool.retries
        self._options = options
        self._chunksize = chunksize
        self._trace_buffer = pool.trace_buffer
        self._chunks: Iterator[Iterable[Arguments]] = items.chunks(chunksize)
        self._index = 0
        self.items_read = 0
        # If the function cannot be pickled, there is no encoder, and every item gets the error.
        self._encoder: MapEncoder | None = None
        self._error: Exception | None = None
        try:
            self._encoder = MapEncoder(pool.encoder, function, items.constants, result_queue.name)
        except Exception as error:
            self._error = error
        else:
            self._encoder.add_code_in(items.objects())
            self._encoder.warn()

    def make(self, on_copied: Callable[[], None] | None) -> _Chunk | None:
        """None if the items have run out. Raises what the user's iterator raises.

        With `on_copied`, large arguments may still be being copied.
        """
        began = time.perf_counter() if self._trace_buffer.is_on else None
        chunk = next(self._chunks, None)
        if chunk is None:
            return None
        encoder = self._encoder
        checkpoint = self._receiver.checkpoint
        payloads = []
        known: dict[int, Result] = {}
        for position, args in enumerate(chunk):
            self.items_read += 1
            try:
                if checkpoint is not None and (stored := checkpoint.look_up(self._index, position, args)):
                    known[position] = stored, None
                elif encoder is None:
                    known[position] = None, self._error
                else:
                    payloads.append(encoder.item(args, on_copied))
            except CheckpointError:
                raise
            except Exception as error:
                known[position] = None, error.with_traceback(None)
        if not payloads or encoder is None:
            task = None
        elif self._options is None:
            task = Task(encoder.call, payloads, self._receiver, self._retries, self._index)
        else:
            first = self._index * self._chunksize
            indices = [number for number in range(first, self.items_read) if number - first not in known]
            task = task_with(self._options, encoder.call, payloads, self._receiver, self._index, indices)
        self._index += 1
        if began is not None:
            self._trace_buffer.add_own("read and copy arguments", began)
        return task, known


class MapTasks:
    """Makes one map's tasks, one at a time.

    If all the items come from sequences, and there is no `buffersize`, it is a `TaskSource`: the supervisor calls
    `take` when a worker has room. It serializes mere data itself, and an errand keeps a few tasks ahead with any
    other items. Otherwise the user's own thread calls `make_task`.
    """

    def __init__(
        self,
        pool: Pool,
        function: Callable[..., Any],
        items: Items,
        chunksize: int,
        options: TaskOptions | None,
        result_queue: ResultQueue,
    ) -> None:
        self.receiver = result_queue
        self.is_plain = options is None
        self.priority = 0 if options is None else options.priority
        # How many tasks have been made, and how many there will be, if that is known yet.
        self.made = 0
        self.total = None if items.count is None else -(-items.count // chunksize)
        self._errands = pool.supervisor.errands
        self._wake = pool.supervisor.mailbox.wake
        # None once all are made.
        self._maker: _ChunkMaker | None = _ChunkMaker(pool, function, items, chunksize, options, result_queue)
        self._needs_errand = result_queue.checkpoint is not None or not all(map(_is_only_data, items.sequences))
        # What the errand has made, each with its weight. None is the end of the items, and an error ends the map.
        self._ahead: collections.deque[tuple[_Chunk | BaseException | None, int]] = collections.deque()
        # Without an errand: what has been made ahead.
        self._copying: collections.deque[_Chunk] = collections.deque()
        # The errand adds to one of these and the supervisor to the other, so neither needs a lock.
        self._weight_made = 0
        self._weight_taken = 0
        self._is_errand_out = False
        self.starved_since: float | None = None
        self.is_over = False
        if self.total == 0:
            self._finish()

    def make_task(self) -> Task | None:
        """The next task, or None if the items have run out or none of this chunk needs a worker.

        Raises what the user's iterator raises.
        """
        return self._accept(None if self._maker is None else self._maker.make(None))

    def _accept(self, chunk: _Chunk | None) -> Task | None:
        if chunk is None:
            self._finish()
            return None
        task, known = chunk
        if known:
            self.receiver.known[self.made] = known
        self.made += 1
        if self.made == self.total:
            self._finish()
        if task is None:
            self.receiver.report(self.made - 1, [])
        return task

    def take(self) -> Task | None:
        try:
            if self._needs_errand:
                return self._take_from_errand()
            return self._take_data()
        except BaseException as error:
            self.fail(error)
            return None

    def _take_data(self) -> Task | None:
        maker = self._maker
        assert maker is not None
        copying = self._copying
        chunk = copying.popleft() if copying else maker.make(self._wake)
        if copying or _nbytes(chunk) >= LARGE:
            held = _nbytes(chunk) + sum(map(_nbytes, copying))
            while len(copying) < _COPIES_AHEAD and 0 < held < _BYTES_AHEAD and (later := maker.make(self._wake)):
                copying.append(later)
                held += _nbytes(later)
        return self._accept(chunk)

    def _take_from_errand(self) -> Task | None:
        if not self._is_errand_out and self._weight_made - self._weight_taken <= _WEIGHT_AHEAD // 2:
            self._is_errand_out = True
            self._errands.run(id(self), self._make_ahead)
        if not self._ahead:
            self.starved_since = self.starved_since or time.perf_counter()
            if not self._ahead:  # the errand may have added one just before it could see that
                return None
        self.starved_since = None
        chunk, weight = self._ahead.popleft()
        self._weight_taken += weight
        if isinstance(chunk, BaseException):
            self.receiver.has_objects = True
            self.fail(chunk)
            return None
        return self._accept(chunk)

    def _make_ahead(self) -> None:
        """The errand. After the last chunk it stays out, so that no other is sent."""
        while (maker := self._maker) is not None and self._weight_made - self._weight_taken < _WEIGHT_AHEAD:
            chunk: _Chunk | BaseException | None
            try:
                chunk = maker.make(self._wake)
            except BaseException as error:
                chunk = error
            weight = _weigh(chunk) if isinstance(chunk, tuple) else 1
            self._weight_made += weight
            self._ahead.append((chunk, weight))
            if len(self._ahead) == 1 and self.starved_since is not None:
                self._errands.come_back(_nothing)
            if not isinstance(chunk, tuple):
                return
        if self.is_over:
            self._ahead.clear()
        else:
            self._errands.come_back(self._on_errand_back)

    def _on_errand_back(self) -> None:
        self._is_errand_out = False

    def fail(self, error: BaseException) -> None:
        """Make no more tasks. The reader gets `error` after the results of those that were made."""
        if not self.is_over:
            self.receiver.end_at(self.made, error)
            self.made += 1
            self._finish()

    def cancel(self) -> None:
        self.fail(CancelledError())

    def _finish(self) -> None:
        """Let go of the items, and of the function, which workers free once its last task has ended."""
        self.total = self.made
        self.is_over = True
        items_read = 0 if self._maker is None else self._maker.items_read
        self._errands.let_go((self._maker, self._ahead))
        self._maker = None
        self._ahead = collections.deque()
        self._copying.clear()
        self.receiver.set_totals(self.made, items_read)


def _nothing() -> None:
    """Posting this has the supervisor go round its loop once more."""
