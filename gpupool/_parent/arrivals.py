"""Turning what one worker sends back into values and errors."""

import time

from gpupool._common import handles, lone, machine, rebuild
from gpupool._common.errors import RemoteTraceback, TransferError, culprit
from gpupool._common.loans import Borrower
from gpupool._common.memory import system
from gpupool._common.messages import Done, Outcome, Payload, Place, is_block
from gpupool._common.shared import Window
from gpupool._parent.recorder import Recorder
from gpupool._parent.task import Results, Task

# With this much of one worker's still alive, the reader is taken to keep its results.
_KEPT_RESULTS, _KEPT_BYTES = 3, 128 << 20
_WORTH_OWN_WRITE, _WORTH_COPYING_OUT = 2 << 20, 8 << 20


class Arrivals:
    def __init__(self, results: Borrower, rank: int, device: str, recorder: Recorder) -> None:
        self._results, self._rank, self._device, self._recorder = results, rank, device, recorder
        # Whether the worker should have its blocks back at once.
        self.are_large = False

    def results(self, task: Task, outcomes: list[Outcome]) -> Results:
        results: Results = []
        began = self._recorder.is_on and time.perf_counter()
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
                error = TransferError(f"cannot unpickle {what}, from {self._device}: {culprit(failure)}")
                error.__cause__ = failure.with_traceback(None)
            if traceback is not None:
                text = f"in worker {self._rank}, on {self._device}:\n{traceback.rstrip()}"
                object.__setattr__(error, "__cause__", RemoteTraceback(text))
            results.append((None, error))
        if began:
            self._recorder.add_own("receive result", began)
        return results

    def _load(self, payload: Payload) -> object:
        if payload[0] is lone.MARK:
            return lone.load(payload)
        memory: list[rebuild.Memory] = []
        windows: dict[int, Window] = {}
        try:
            for place, nbytes, _ in payload[2]:
                if isinstance(place, bytes):
                    memory.append(rebuild.own_copy(place))
                elif len(place) == 2:
                    memory.append(self._receive(place, nbytes))
                else:
                    memory.append(handles.open_handle(place, nbytes, self._results, windows))
        except BaseException:
            self._decline(payload, start=len(memory))
            raise
        return rebuild.load(payload, memory)

    def _receive(self, place: Place, nbytes: int) -> rebuild.Memory:
        """In place, unless results are being kept: new private memory costs a third of new shared memory."""
        self.are_large = nbytes >= _WORTH_OWN_WRITE
        is_kept = nbytes >= _WORTH_COPYING_OUT and self._results.has_on_loan(_KEPT_RESULTS, _KEPT_BYTES)
        if not is_kept or nbytes > machine.free_memory():
            return self._results.borrow(place, nbytes)
        storage = rebuild.own_memory(nbytes)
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
