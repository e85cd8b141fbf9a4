"""Turning what one worker sends back into values and errors."""

import time

from gpupool._errors import RemoteTraceback, TransferError, summarise_with_origin
from gpupool._os import machine
from gpupool._os.memory import system
from gpupool._pool.task import Results, Task
from gpupool._pool.trace_buffer import TraceBuffer
from gpupool._protocol.messages import BlockId, Done, Outcome, Payload, is_block
from gpupool._serialize import decode, single_tensor
from gpupool._shm import handles
from gpupool._shm.lending import Borrower
from gpupool._shm.shared_ranges import SharedMapping

# With this much of one worker's still alive, the reader is taken to keep its results.
_KEPT_RESULTS, _KEPT_BYTES = 3, 128 << 20
_WORTH_OWN_WRITE, _WORTH_COPYING_OUT = 2 << 20, 8 << 20


class ResultReader:
    def __init__(self, results: Borrower, rank: int, device: str, trace_buffer: TraceBuffer) -> None:
        self._results, self._rank, self._device, self._trace_buffer = results, rank, device, trace_buffer
        # Whether the worker should have its blocks back at once.
        self.are_large = False

    def results(self, task: Task, outcomes: list[Outcome]) -> Results:
        results: Results = []
        began = self._trace_buffer.is_on and time.perf_counter()
        for payload, traceback in outcomes:
            if payload[1] is None:
                results.append((payload[0], None))
                continue
            error: BaseException
            try:
                value = self._load(payload)
                if traceback is None:
                    results.append((value, None))
                    continue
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
            results.append((None, error))
        if began:
            self._trace_buffer.add_own("receive result", began)
        return results

    def _load(self, payload: Payload) -> object:
        if payload[0] is single_tensor.MARK:
            return single_tensor.load(payload)
        memory: list[decode.Memory] = []
        windows: dict[int, SharedMapping] = {}
        try:
            for place, nbytes, _ in payload[2]:
                if isinstance(place, bytes):
                    memory.append(decode.own_copy(place))
                elif len(place) == 2:
                    memory.append(self._receive(place, nbytes))
                else:
                    memory.append(handles.open_handle(place, nbytes, self._results, windows))
        except BaseException:
            self._decline(payload, start=len(memory))
            raise
        return decode.load(payload, memory)

    def _receive(self, place: BlockId, nbytes: int) -> decode.Memory:
        """In place, unless results are being kept: new private memory costs a third of new shared memory."""
        self.are_large = nbytes >= _WORTH_OWN_WRITE
        is_kept = nbytes >= _WORTH_COPYING_OUT and self._results.has_on_loan(_KEPT_RESULTS, _KEPT_BYTES)
        if not is_kept or nbytes > machine.free_memory():
            return self._results.borrow(place, nbytes)
        storage = decode.own_memory(nbytes)
        system.prefer_huge_pages(storage.data_ptr(), nbytes)
        self._results.copy_out(place, nbytes, storage.data_ptr(), storage)
        self._results.decline(place)
        return storage

    def discard(self, done: Done) -> None:
        for payload, _ in done.outcomes:
            self._decline(payload, start=0)

    def _decline(self, payload: Payload, start: int) -> None:
        for place, _, _ in payload[2][start:]:
            if is_block(place):
                self._results.decline(place)
