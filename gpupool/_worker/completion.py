"""From a function's return to its outcome: waiting for its kernels, and packing its result or its exception.

Whatever can be done before the kernels end is, since after that the GPU stands idle.
"""

import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gpupool._code.worker.task_context import TaskContext
from gpupool._device.transfers import WORTH_OVERLAPPING, Transfers
from gpupool._errors import TransferError, is_out_of_memory, summarise
from gpupool._protocol.messages import COMPUTE, DOWNLOAD, ContextLost, Notice, Outcome, Run
from gpupool._protocol.payloads import PLAIN, Payload, make
from gpupool._serialize.encode import ATOMS
from gpupool._worker import tracebacks
from gpupool._worker.inbox import Inbox
from gpupool._worker.interrupts import Interrupts
from gpupool._worker.outbox import Outbox
from gpupool._worker.timing import TaskTimer

# A task quicker than this has not set up a framework, and cannot spare the time for `take_back_process`.
_TOO_SHORT_TO_SET_UP = 0.005
_SLOWEST_BUS = 2e9  # bytes a second


class ContextLostError(Exception):
    """A CUDA fault has left the device beyond use, and the worker must end."""

    def __init__(self, fault: RuntimeError, task_error: BaseException | None) -> None:
        traceback = "" if task_error is None else tracebacks.format_traceback(task_error)
        self.report = ContextLost(str(fault).partition("\n")[0], traceback)


class Completion:
    """Completes each item of a task."""

    def __init__(
        self,
        transfers: Transfers,
        inbox: Inbox,
        outbox: Outbox,
        timer: TaskTimer,
        interrupts: Interrupts,
        context: TaskContext,
    ) -> None:
        self._transfers = transfers
        self._device = transfers.device
        self._inbox = inbox
        self._outbox = outbox
        self._timer = timer
        self._interrupts = interrupts
        self._context = context
        # True if any item of this task ran out of memory. The runner clears it.
        self.out_of_memory = False
        # Told of each item's exception before it is packed.
        self.on_error: Callable[[BaseException], None] = lambda error: None

    def complete(self, run: Run, index: int, value: Any, error: BaseException | None) -> Outcome:
        """The item at `index` has returned `value`, or raised `error`."""
        timer = self._timer
        is_last = index == len(run.items) - 1
        if is_last and time.perf_counter() - timer.began > _TOO_SHORT_TO_SET_UP:
            self.take_back_process(run)
        outcome = None
        is_large = type(value) is Tensor and self._transfers.can_pack_behind_fence(value, WORTH_OVERLAPPING)
        if is_large or self._device.is_copying:
            outcome = self._work_while_waiting(run, index, is_last, value, error)
            now = time.perf_counter()
        else:
            self.wait_for_kernels(error)
            now = timer.lap(COMPUTE)
        if is_last:
            self._interrupts.stop_clock(now)
        if outcome is None:
            if error is None and type(value) in ATOMS:  # nothing to copy, and so nothing to time
                self._transfers.download = None
                return make(Payload, (PLAIN, value, (), ())), None
            outcome = self._pack_result(value, is_last) if error is None else self._pack_error(error)
        timer.lap(DOWNLOAD if self._transfers.download is None else None)
        return outcome

    def take_back_process(self, run: Run) -> None:
        """After user code that may have taken SIGINT for itself, or set a variable for CUDA."""
        self._interrupts.listen()
        for name in self._device.variables_set_too_late():
            text = (
                f"{name} was set in a worker, where CUDA had already read it, so it has no effect there. Set it before "
                "the pool is made, or in the shell. To choose GPUs, pass devices=[...]."
            )
            self._outbox.put(Notice(run.ticket, name, text))

    def _work_while_waiting(
        self, run: Run, index: int, is_last: bool, value: Any, error: BaseException | None
    ) -> Outcome | None:
        """While the task's kernels run, queue the copies that follow them. Returns its outcome, if that is packed."""
        inbox = self._inbox
        outcome = None
        can_pack = error is None and self._transfers.can_pack_behind_fence(value)
        try:
            fence = self._device.record_fence()
            # Moving values is no running time, and the wait below may include this one's download.
            with self._interrupts.off_the_clock(extra=value.nbytes / _SLOWEST_BUS if can_pack else 0.0):
                inbox.read_ahead()
                if can_pack:
                    outcome = self._pack_result(value, is_last)
                if not self._device.is_host:  # there the copies would hold up this result
                    self._transfers.prefetch(inbox.upcoming(run, index, 2))
            if outcome is not None and is_last and inbox.runs and run.action is None:
                self._context.get_ready(inbox.runs[0].context)
                self._timer.sample_memory(time.perf_counter(), is_last=False)
            self._timer.lap_computing(until=fence.wait())
        except RuntimeError as fault:
            raise ContextLostError(fault, error) from None
        if outcome is None:
            self._timer.lap(None)
        return outcome

    def wait_for_kernels(self, error: BaseException | None) -> None:
        """`error` is what the task raised, for the report if its kernels turn out to have faulted."""
        try:
            self._device.synchronize()
        except RuntimeError as fault:
            raise ContextLostError(fault, error) from None

    def _pack_result(self, value: object, background: bool) -> Outcome:
        try:
            return self._transfers.pack(value, "the result", background), None
        except BaseException as error:
            self.wait_for_kernels(error)
            return self._pack_error(error)

    def _pack_error(self, error: BaseException) -> Outcome:
        if is_out_of_memory(error):
            self.out_of_memory = True
        tracebacks.annotate(error)
        self.on_error(error)
        text = tracebacks.format_traceback(error)
        try:
            payload = self._transfers.pack(error, "the exception", background=False)
        except BaseException as failure:
            reason = summarise(failure).partition(": ")[2]
            stand_in = TransferError(f"the task raised {summarise(error)}; {reason}")
            payload = self._transfers.pack(stand_in, "the exception", background=False)
        # Its frames hold the task's tensors, and one of them holds the exception.
        BaseException.with_traceback(error, None)
        return payload, text
