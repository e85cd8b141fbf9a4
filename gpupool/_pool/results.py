"""Turning the outcomes that one worker sends into values and errors."""

import functools
import time
from collections.abc import Callable
from typing import NoReturn

from gpupool._errors import RemoteTraceback, TransferError, summarise_with_origin
from gpupool._os import machine
from gpupool._os.memory import system
from gpupool._pool.errands.data_pickles import is_only_data
from gpupool._pool.task import Result, Results, Task
from gpupool._pool.trace_buffer import TraceBuffer
from gpupool._protocol.messages import Outcome
from gpupool._protocol.payloads import PICKLE, PLAIN, InBlock, InFile, Inline, InShared, Payload
from gpupool._serialize import decode, small_tensor
from gpupool._serialize.layout import LARGE
from gpupool._shm import memmap, parallel_copy, shared_ranges
from gpupool._shm.lending import Borrower, Bytes
from gpupool._shm.shared_ranges import SharedMapping

# With this many of one worker's results still alive, and this large together, the reader is taken to keep them all.
_KEPT_RESULTS = 3
_KEPT_BYTES = 128 << 20
_WORTH_COPYING_OUT = 8 << 20
_WORTH_OWN_WRITE = 2 << 20
# A larger result is loaded by an errand, since it may have to be copied out.
_LONGEST_QUICK_COPY = 64 << 20

# Makes a task's results, on any thread, once.
Loader = Callable[[], Results]
# A buffer's bytes, or what will give them: a step that may be slow, and that any thread can take.
_Opened = decode.Memory | Callable[[], decode.Memory]


def is_quick(outcomes: list[Outcome]) -> bool:
    """Whether loading these takes little time, and runs none of the user's code."""
    for (encoding, data, _, buffers), traceback in outcomes:
        if encoding == PLAIN:
            continue
        if traceback is not None or (encoding == PICKLE and not is_only_data(data)):
            return False
        nbytes = 0
        for buffer in buffers:
            nbytes += buffer.nbytes
            if nbytes > _LONGEST_QUICK_COPY or type(buffer) is InFile:
                return False
    return True


class ResultReader:
    """Loads one worker's results, in the blocks that it has lent where that is quickest.

    It belongs to the supervisor's thread. What `loader` returns does not, and works even after the worker has died.
    """

    def __init__(self, results: Borrower, rank: int, device: str, trace_buffer: TraceBuffer) -> None:
        self._results = results
        self._rank = rank
        self._device = device
        self._trace_buffer = trace_buffer
        # Whether the worker should have its blocks back at once.
        self.are_large = False
        # Whether results that seem to be kept are moved out of shared memory.
        self.copies_out = True

    def quick_results(self, task: Task, outcomes: list[Outcome]) -> Results | None:
        """Here and now, or None if the outcomes are not quick."""
        if len(outcomes) == 1 and not self._trace_buffer.is_on:  # the commonest cases
            ((payload, _),) = outcomes
            if payload.encoding == PLAIN:
                return [(payload.data, None)]
            if inline := small_tensor.only_buffer(payload):
                return [(small_tensor.load(payload, inline), None)]
        if not is_quick(outcomes):
            return None
        results: Results = []
        began = self._trace_buffer.is_on and time.perf_counter()
        for payload, traceback in outcomes:
            if payload.encoding == PLAIN:
                results.append((payload.data, None))
            else:
                results.append(self._result(task, payload, traceback, None))
        if began:
            self._trace_buffer.add_own("receive result", began)
        return results

    def loader(self, task: Task, outcomes: list[Outcome]) -> Loader:
        """Take hold of the outcomes' memory, and leave the rest for later."""
        waiting = [(payload, traceback, self._open(payload)) for payload, traceback in reversed(outcomes)]

        def load() -> Results:
            began = self._trace_buffer.is_on and time.perf_counter()
            results = []
            while waiting:  # emptied, so that only the results hold their memory
                results.append(self._result(task, *waiting.pop()))
            if began:
                self._trace_buffer.add_own("receive result", began)
            return results

        return load

    def _result(self, task: Task, payload: Payload, traceback: str | None, opened: list[_Opened] | None) -> Result:
        error: BaseException
        try:
            if inline := small_tensor.only_buffer(payload):
                value = small_tensor.load(payload, inline)
            else:
                opened = self._open(payload) if opened is None else opened
                value = decode.load(payload, [one() if callable(one) else one for one in opened])
            if traceback is None:
                return value, None
            error = value if isinstance(value, BaseException) else TransferError(f"it raised {value!r}")
        except MemoryError as failure:
            error = failure.with_traceback(None)
        except BaseException as failure:
            what = f"the {'result' if traceback is None else 'exception'} of {task.name}"
            error = TransferError(f"cannot unpickle {what}, from {self._device}: {summarise_with_origin(failure)}")
            error.__cause__ = failure.with_traceback(None)
        if traceback is not None:
            text = f"in worker {self._rank}, on {self._device}:\n{traceback.rstrip()}"
            object.__setattr__(error, "__cause__", RemoteTraceback(text))
        return None, error

    def _open(self, payload: Payload) -> list[_Opened]:
        """An error is raised only when the buffers are used."""
        opened: list[_Opened] = []
        mappings: dict[int, SharedMapping] = {}
        try:
            for index, buffer in enumerate(payload.buffers):
                match buffer:
                    case Inline():
                        opened.append(functools.partial(decode.copy_of_inline, payload, index, buffer.data))
                    case InBlock() if buffer.nbytes < LARGE:
                        opened.append(self._receive_small(payload, index, buffer))
                    case InBlock():
                        opened.append(self._receive(buffer))
                    case InShared():
                        segment = self._results.segment(buffer.segment)
                        opened.append(shared_ranges.open_buffer(buffer, segment, mappings))
                    case InFile():
                        opened.append(functools.partial(memmap.open_buffer, buffer))
        except Exception as error:
            self._decline(payload, start=len(opened))
            return [functools.partial(_raise, error.with_traceback(None))]
        return opened

    def _receive_small(self, payload: Payload, index: int, buffer: InBlock) -> decode.Memory:
        """It came in a block because its task was reported early. It becomes what it would otherwise have been."""
        memory = decode.memory_for(payload, index, decode.CPU)
        self._results.copy_out(buffer.block, buffer.nbytes, memory.data_ptr(), memory)
        self._results.decline(buffer.block)
        return memory

    def _receive(self, buffer: InBlock) -> _Opened:
        """In place, unless results are being kept: new private memory costs a third of new shared memory."""
        nbytes, _, block = buffer
        self.are_large = nbytes >= _WORTH_OWN_WRITE
        is_kept = nbytes >= _WORTH_COPYING_OUT and self._results.has_on_loan(_KEPT_RESULTS, _KEPT_BYTES)
        borrowed = self._results.borrow(block, nbytes)
        return functools.partial(_copy_out, borrowed) if is_kept and self.copies_out else borrowed

    def discard(self, outcomes: list[Outcome]) -> None:
        """Give back the blocks of results that nobody wants."""
        for payload, _ in outcomes:
            self._decline(payload, start=0)

    def _decline(self, payload: Payload, start: int) -> None:
        for buffer in payload.buffers[start:]:
            if type(buffer) is InBlock:
                self._results.decline(buffer.block)


def _copy_out(borrowed: Bytes) -> decode.Memory:
    nbytes = borrowed.nbytes
    if nbytes > machine.free_memory():
        return borrowed
    storage = decode.own_memory(nbytes)
    system.prefer_huge_pages(storage.data_ptr(), nbytes)
    parallel_copy.copy(storage.data_ptr(), borrowed.ctypes.data, nbytes, (borrowed, storage))
    return storage


def _raise(error: Exception) -> NoReturn:
    raise error
