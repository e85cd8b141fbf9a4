"""Running one batch of a batched function, so that one bad request fails alone."""

from collections.abc import Callable
from typing import Any, Protocol

from gpupool._errors import TransferError, WrongRows, is_out_of_memory, summarise
from gpupool._features.batched import worker_rows
from gpupool._features.batched.function import BatchedFunction
from gpupool._features.batched.messages import Answer, Request, Serve
from gpupool._features.batched.rows import OutgoingRow
from gpupool._protocol.payloads import make
from gpupool._serialize import collate
from gpupool._shm.arena import Arena, Block
from gpupool._shm.lending import Borrower
from gpupool._worker import tracebacks
from gpupool._worker.loop import Worker


class Requester(Protocol):
    """Whoever waits for an answer: a client, or a task of this worker."""

    # Where the large leaves of its requests are, and where those of its answers go.
    borrower: Borrower
    arena: Arena

    def reply(self, answer: Answer, blocks: list[Block]) -> None:
        """`blocks` are those that the answer lies in."""


Batch = list[tuple[Requester, Request]]


class BatchRunner:
    """Runs the batches of one function, and replies to every request in them."""

    def __init__(self, serve: Serve, worker: Worker) -> None:
        self._name = serve.name
        self._function = BatchedFunction(serve.run, worker)
        self._transfers = worker.transfers
        self._device = worker.transfers.device
        # Where batches are uploaded to, if anywhere.
        self._gpu = self._device if serve.to_device and not self._device.is_host else None

    def answer(self, batch: Batch) -> None:
        """All of `batch` have one form. If it fails, each half is run again, down to single requests."""
        error = self._attempt(batch)
        if error is None:
            return
        out_of_memory = is_out_of_memory(error)
        is_final = len(batch) == 1 or isinstance(error, WrongRows)
        if is_final:
            self._reply_with_error(batch, error)
        error.__traceback__ = None  # its frames hold the batch's memory
        del error
        if out_of_memory:
            self._transfers.make_room()
        if not is_final:
            middle = len(batch) // 2
            self.answer(batch[:middle])
            self.answer(batch[middle:])

    def _attempt(self, batch: Batch) -> BaseException | None:
        """Reply to all of `batch`, or to none and return why."""
        _, first = batch[0]

        def call(function: Callable[..., Any]) -> Any:
            leaves = [request.leaves for _, request in batch]
            borrowers = [requester.borrower for requester, _ in batch]
            stacked = worker_rows.stack(first.form, leaves, borrowers, self._gpu)
            if not first.has_keywords:
                return function(*stacked)
            args, kwargs = stacked
            return function(*args, **kwargs)

        output, error = self._function.call(call)
        if error is not None:
            return error
        rows = [OutgoingRow(requester.arena) for requester, _ in batch]
        try:
            form = worker_rows.split(output, rows, self._device, self._name)
        except Exception as failure:
            return failure
        for (requester, request), row in zip(batch, rows, strict=True):
            block_ids = [block.id for block in row.blocks] if row.blocks else []
            requester.reply(make(Answer, (request.id, form, row.leaves, block_ids, None)), row.blocks)
        return None

    def _reply_with_error(self, batch: Batch, error: BaseException) -> None:
        tracebacks.annotate(error)
        traceback = tracebacks.format_traceback(error)
        for requester, request in batch:
            row = OutgoingRow(requester.arena)
            try:
                row.add_other(error, "the exception")
            except Exception as failure:
                row.add_other(TransferError(f"{self._name} raised {summarise(error)}; {failure}"), "the exception")
            block_ids = [block.id for block in row.blocks]
            requester.reply(Answer(request.id, collate.OTHER_FORM, row.leaves, block_ids, traceback), row.blocks)
