"""Making a map's tasks, in order: reading its items, serializing them, and grouping them in chunks."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from gpupool._code.caller.encoder import MapEncoder
from gpupool._errors import CheckpointError
from gpupool._features.map.items import Arguments, Items
from gpupool._features.map.result_queue import ResultQueue
from gpupool._pool.pool import Pool
from gpupool._pool.task import Result, Task
from gpupool._serialize.encode import OutgoingPayload


class MapTasks:
    """Makes one map's tasks, one at a time.

    If all the items come from sequences, and there is no `buffersize`, it is a `TaskSource`: the supervisor calls
    `take` when a worker has room. Otherwise the user's own thread calls `make_task`.
    """

    def __init__(
        self, pool: Pool, function: Callable[..., Any], items: Items, chunksize: int, result_queue: ResultQueue
    ) -> None:
        self.receiver = result_queue
        self._items_read = 0
        # How many tasks have been made, and how many there will be, if that is known yet.
        self.made = 0
        self.total = None if items.count is None else -(-items.count // chunksize)
        self._retries = pool.retries
        self._trace_buffer = pool.trace_buffer
        self._wake = pool.supervisor.mailbox.wake
        self._chunks: Iterator[Iterable[Arguments]] = items.chunks(chunksize)
        # If the function cannot be pickled, this is the error, which every item then gets. None once all are made.
        self._encoder: MapEncoder | Exception | None
        try:
            self._encoder = MapEncoder(pool.encoder, function, items.constants)
        except Exception as error:
            self._encoder = error
        else:
            self._encoder.add_code_in(items.objects())
            self._encoder.warn()
        self.is_over = False
        if self.total == 0:
            self._finish()

    def make_task(self, on_copied: Callable[[], None] | None = None) -> Task | None:
        """The next task, or None if the items have run out or none of this chunk needs a worker.

        Raises what the user's iterator raises. With `on_copied`, large arguments may still be being copied.
        """
        began = time.perf_counter() if self._trace_buffer.is_on else None
        chunk = next(self._chunks, None)
        if chunk is None:
            self._finish()
            return None
        encoder = self._encoder  # `_finish` lets go of it
        index = self.made
        payloads = []
        for position, args in enumerate(chunk):
            self._items_read += 1
            item = self._prepare(index, position, args, on_copied)
            if isinstance(item, OutgoingPayload):
                payloads.append(item)
            else:
                self.receiver.known.setdefault(index, {})[position] = item
        self.made += 1
        if self.made == self.total:
            self._finish()
        if began is not None:
            self._trace_buffer.add_own("read and copy arguments", began)
        if isinstance(encoder, MapEncoder) and payloads:
            return Task(encoder.call, payloads, self.receiver, self._retries, index)
        self.receiver.report(index, [])
        return None

    def _prepare(
        self, index: int, position: int, args: Arguments, on_copied: Callable[[], None] | None
    ) -> OutgoingPayload | Result:
        """The item to send, or its result if that is known without a worker."""
        encoder = self._encoder
        checkpoint = self.receiver.checkpoint
        try:
            if checkpoint is not None and (stored := checkpoint.look_up(index, position, args)):
                return stored, None
            if isinstance(encoder, MapEncoder):
                return encoder.item(args, on_copied)
            return None, encoder
        except CheckpointError:
            raise
        except Exception as error:
            return None, error.with_traceback(None)

    def take(self) -> Task | None:
        try:
            return self.make_task(self._wake)
        except BaseException as error:
            self.fail(error)
            return None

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
        self._chunks = iter(())
        self._encoder = None
        self.receiver.set_totals(self.made, self._items_read)
