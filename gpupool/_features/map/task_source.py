"""Making a map's tasks, in order."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from gpupool._code.caller.encoder import MapEncoder
from gpupool._errors import CheckpointError
from gpupool._features.map.items import Arguments, Items
from gpupool._features.map.result_queue import Outbox
from gpupool._pool.pool import Pool
from gpupool._pool.task import Result, Task
from gpupool._serialize.encode import OutgoingPayload


class Tasks:
    """The supervisor uses it as a feed where the items can be read at leisure."""

    def __init__(self, pool: Pool, function: Callable[..., Any], items: Items, chunksize: int, outbox: Outbox) -> None:
        self.receiver = outbox
        self.made = self._drawn = 0
        self.total = None if items.count is None else -(-items.count // chunksize)
        self._retries, self._trace_buffer = pool.retries, pool.supervisor.trace_buffer
        self._wake = pool.supervisor.mailbox.wake
        self._chunks: Iterator[Iterable[Arguments]] = items.chunks(chunksize)
        self._encoder: MapEncoder | Exception | None
        try:
            self._encoder = MapEncoder(pool.encoder, function, items.constants)
        except Exception as error:
            self._encoder = error
        else:
            self._encoder.warn()
        self.is_over = False
        if self.total == 0:
            self._finish()

    def draw(self, on_copied: Callable[[], None] | None = None) -> Task | None:
        """Raises what the user's iterator raises."""
        began = self._trace_buffer.is_on and time.perf_counter()
        chunk = next(self._chunks, None)
        if chunk is None:
            self._finish()
            return None
        encoder, index = self._encoder, self.made
        packed = []
        for position, args in enumerate(chunk):
            self._drawn += 1
            if isinstance(item := self._prepare(index, position, args, on_copied), OutgoingPayload):
                packed.append(item)
            else:
                self.receiver.known.setdefault(index, {})[position] = item
        self.made += 1
        if self.made == self.total:
            self._finish()
        if began:
            self._trace_buffer.add_own("draw and copy arguments", began)
        if isinstance(encoder, MapEncoder) and packed:
            return Task(encoder.call, packed, self.receiver, self._retries, index)
        self.receiver.report(index, [])
        return None

    def _prepare(
        self, index: int, position: int, args: Arguments, on_copied: Callable[[], None] | None
    ) -> OutgoingPayload | Result:
        """The item to send, or its result if that is known without a worker."""
        encoder, checkpoint = self._encoder, self.receiver.checkpoint
        try:
            if checkpoint is not None and (stored := checkpoint.look_up(index, position, args)):
                return stored, None
            return encoder.item(args, on_copied) if isinstance(encoder, MapEncoder) else (None, encoder)
        except CheckpointError:
            raise
        except Exception as error:
            return None, error.with_traceback(None)

    def take(self) -> Task | None:
        try:
            return self.draw(self._wake)
        except BaseException as error:
            self.fail(error)
            return None

    def fail(self, error: BaseException) -> None:
        if not self.is_over:
            self.receiver.end_at(self.made, error)
            self.made += 1
            self._finish()

    def cancel(self) -> None:
        self.fail(CancelledError())

    def _finish(self) -> None:
        """Let go of the items, and of the function, which workers free once its last task has ended."""
        self.total, self.is_over = self.made, True
        self._chunks, self._encoder = iter(()), None
        self.receiver.expect(self.made, self._drawn)
