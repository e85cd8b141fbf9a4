"""Turning the outcomes that one worker sends into values and errors."""

import time

from gpupool._errors import RemoteTraceback, TransferError, summarise_with_origin
from gpupool._os import machine
from gpupool._os.memory import system
from gpupool._pool.task import Result, Results, Task
from gpupool._pool.trace_buffer import TraceBuffer
from gpupool._protocol.messages import Done, Outcome
from gpupool._protocol.payloads import PLAIN, InBlock, InFile, Inline, InShared, Payload
from gpupool._serialize import decode, small_tensor
from gpupool._shm import memmap, shared_ranges
from gpupool._shm.lending import Borrower
from gpupool._shm.shared_ranges import SharedMapping

# With this many of one worker's results still alive, and this large together, the reader is taken to keep them all.
_KEPT_RESULTS = 3
_KEPT_BYTES = 128 << 20
_WORTH_COPYING_OUT = 8 << 20
_WORTH_OWN_WRITE = 2 << 20


class ResultReader:
    """Loads one worker's results, in the blocks that it has lent where that is quickest."""

    def __init__(self, results: Borrower, rank: int, device: str, trace_buffer: TraceBuffer) -> None:
        self._results = results
        self._rank = rank
        self._device = device
        self._trace_buffer = trace_buffer
        # Whether the worker should have its blocks back at once.
        self.are_large = False
        # Whether results that seem to be kept are moved out of shared memory.
        self.copies_out = True

    def results(self, task: Task, outcomes: list[Outcome]) -> Results:
        results: Results = []
        began = self._trace_buffer.is_on and time.perf_counter()
        for payload, traceback in outcomes:
            if payload.encoding == PLAIN:
                results.append((payload.data, None))
            else:
                results.append(self._result(task, payload, traceback))
        if began:
            self._trace_buffer.add_own("receive result", began)
        return results

    def _result(self, task: Task, payload: Payload, traceback: str | None) -> Result:
        error: BaseException
        try:
            value = self._load(payload)
            if traceback is None:
                return value, None
            error = value if isinstance(value, BaseException) else TransferError(f"it raised {value!r}")
        except MemoryError as failure:
            error = failure.with_traceback(None)
        except BaseException as failure:
            what = f"the {'result' if traceback is None else 'exception'} of {task.call.origin.name}"
            error = TransferError(f"cannot unpickle {what}, from {self._device}: {summarise_with_origin(failure)}")
            error.__cause__ = failure.with_traceback(None)
        if traceback is not None:
            text = f"in worker {self._rank}, on {self._device}:\n{traceback.rstrip()}"
            object.__setattr__(error, "__cause__", RemoteTraceback(text))
        return None, error

    def _load(self, payload: Payload) -> object:
        if inline := small_tensor.only_buffer(payload):
            return small_tensor.load(payload, inline)
        memory: list[decode.Memory] = []
        mappings: dict[int, SharedMapping] = {}
        try:
            for buffer in payload.buffers:
                match buffer:
                    case Inline():
                        memory.append(decode.own_copy(buffer.data))
                    case InBlock():
                        memory.append(self._receive(buffer))
                    case InShared():
                        segment = self._results.segment(buffer.segment)
                        memory.append(shared_ranges.open_buffer(buffer, segment, mappings))
                    case InFile():
                        memory.append(memmap.open_buffer(buffer))
        except BaseException:
            self._decline(payload, start=len(memory))
            raise
        return decode.load(payload, memory)

    def _receive(self, buffer: InBlock) -> decode.Memory:
        """In place, unless results are being kept: new private memory costs a third of new shared memory."""
        nbytes, _, block = buffer
        self.are_large = nbytes >= _WORTH_OWN_WRITE
        is_kept = nbytes >= _WORTH_COPYING_OUT and self._results.has_on_loan(_KEPT_RESULTS, _KEPT_BYTES)
        if not (is_kept and self.copies_out) or nbytes > machine.free_memory():
            return self._results.borrow(block, nbytes)
        storage = decode.own_memory(nbytes)
        system.prefer_huge_pages(storage.data_ptr(), nbytes)
        self._results.copy_out(block, nbytes, storage.data_ptr(), storage)
        self._results.decline(block)
        return storage

    def discard(self, done: Done) -> None:
        """Give back the blocks of results that nobody wants."""
        for payload, _ in done.outcomes:
            self._decline(payload, start=0)

    def _decline(self, payload: Payload, start: int) -> None:
        for buffer in payload.buffers[start:]:
            if type(buffer) is InBlock:
                self._results.decline(buffer.block)
