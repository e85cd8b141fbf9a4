"""Running one batch of a batched function, so that one bad request fails alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gpupool._errors import TransferError, WrongRows, is_out_of_memory, summarise
from gpupool._features.batched import collate
from gpupool._features.batched.function import BatchedFunction
from gpupool._features.batched.messages import Answer, Request, Serve
from gpupool._serialize import decode
from gpupool._serialize.layout import Span
from gpupool._shm.arena import Arena
from gpupool._shm.lending import Borrower
from gpupool._worker import tracebacks
from gpupool._worker.loop import Worker


class Asked(NamedTuple):
    request: Request
    # Where its large leaves are, and where those of its answer go.
    source: Borrower
    arena: Arena
    reply: Callable[[Answer, collate.Row], None]


class Batches:
    def __init__(self, serve: Serve, worker: Worker) -> None:
        self._name = serve.name
        self._function = BatchedFunction(serve.run, worker)
        self._transfers = worker.transfers
        self._device = worker.transfers.device
        self._to_device = serve.to_device and not self._device.is_host

    def answer(self, batch: list[Asked]) -> None:
        """All of `batch` have one form."""
        error = self._attempt(batch)
        if error is None:
            return
        out_of_memory = is_out_of_memory(error)
        if len(batch) == 1 or isinstance(error, WrongRows):
            self._refuse(batch, error)
            batch = []
        error.__traceback__ = None
        del error
        if out_of_memory:
            self._transfers.make_room()
        if batch:
            self.answer(batch[: len(batch) // 2])
            self.answer(batch[len(batch) // 2 :])

    def _attempt(self, batch: list[Asked]) -> BaseException | None:
        first = batch[0].request

        def call(function: Callable[..., Any]) -> Any:
            leaves, sources = [one.request.leaves for one in batch], [one.source for one in batch]
            stacked = collate.stack(first.form, leaves, sources, self._upload if self._to_device else None)
            return function(*stacked[0], **stacked[1]) if first.has_keywords else function(*stacked)

        value, error = self._function.call(call)
        if error is not None:
            return error
        rows = [collate.Row(one.arena) for one in batch]
        try:
            form = collate.split(value, rows, self._read, self._name)
        except Exception as failure:
            return failure
        for one, row in zip(batch, rows, strict=True):
            places = [block.id for block in row.blocks] if row.blocks else []
            one.reply(Answer(one.request.id, form, row.leaves, places, None), row)
        return None

    def _upload(self, data: bytes | torch.UntypedStorage) -> torch.UntypedStorage:
        source, nbytes = (data, len(data)) if isinstance(data, bytes) else (data.data_ptr(), data.nbytes())
        storage = decode.own_memory(nbytes, self._device.torch_device)
        self._device.upload(storage, source, nbytes, data)
        return storage

    def _read(self, span: Span) -> bytes:
        return self._device.read([span])[0]

    def _refuse(self, batch: list[Asked], error: BaseException) -> None:
        tracebacks.annotate(error)
        text = tracebacks.format_traceback(error)
        try:
            payload = collate.dump(error, "the exception")
        except Exception as failure:
            payload = collate.dump(TransferError(f"{self._name} raised {summarise(error)}; {failure}"), "")
        for one in batch:
            one.reply(Answer(one.request.id, (collate.OTHER,), [payload], [], text), collate.Row(one.arena))
