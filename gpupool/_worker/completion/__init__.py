"""From a function's return to its outcome: waiting for its kernels, and packing its result or its exception.

Whatever can be done before the kernels end is, since after that the GPU stands idle.
"""

import time
from collections.abc import Callable
from typing import Any

from gpupool._code.worker.task_context import TaskContext
from gpupool._device.device import WORTH_OVERLAPPING
from gpupool._device.transfers import Transfers
from gpupool._errors import TransferError, is_out_of_memory, summarise
from gpupool._protocol.messages import COMPUTE, DOWNLOAD, ContextLost, Notice, Outcome, Run
from gpupool._protocol.payloads import PLAIN, Payload, make
from gpupool._serialize.encode import ATOMS
from gpupool._worker import tracebacks
from gpupool._worker.completion.launch_ahead import LaunchAhead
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
        ahead: LaunchAhead,
    ) -> None:
        self._transfers = transfers
        self._device = transfers.device
        self._inbox = inbox
        self._outbox = outbox
        self._timer = timer
        self._interrupts = interrupts
        self._context = context
        self._ahead = ahead
        # Whether the task's `Done` is to go before its kernels have ended. The runner clears it.
        self.is_early = False
        # True if any item of this task ran out of memory. The runner clears it.
        self.out_of_memory = False
        # Told of each item's exception before it is packed.
        self.on_error: Callable[[BaseException], None] = lambda error: None

    def complete(self, run: Run, index: int, value: Any, error: BaseException | None, is_large: bool) -> Outcome:
        """The item at `index` has returned `value`, or raised `error`. `is_large`: see `is_one_large_tensor`."""
        timer = self._timer
        transfers = self._transfers
        count = len(run.items)
        is_last = index == count - 1
        if is_last and time.perf_counter() - timer.began > _TOO_SHORT_TO_SET_UP:
            self.take_back_process(run)
        outcome = None
        try:
            if is_large or count > 1 or run.may_launch_ahead or self._device.is_copying:
                outcome = self._overlap(run, index, value, error, is_large)
            else:
                self._device.synchronize()
                timer.lap(COMPUTE)
        except RuntimeError as fault:
            raise self._lost(fault, error) from None
        if is_last and self._ahead.fence is None:
            self._interrupts.stop_clock(timer.lap_ended)
        if outcome is not None:
            timer.lap(None if transfers.is_downloading else DOWNLOAD)
        elif error is None and type(value) in ATOMS:  # nothing to copy, and so nothing to time
            transfers.is_downloading = False
            outcome = make(Payload, (PLAIN, value, (), ())), None
        else:
            outcome = self._pack_result(value, is_last) if error is None else self._pack_error(error)
            timer.lap(None if transfers.is_downloading else DOWNLOAD)
        return outcome

    def end_chunk(self) -> None:
        """After its last item, or an interrupt."""
        if not self.is_early:
            self._ahead.wait()
            self._interrupts.stop_clock(time.perf_counter())
        self._transfers.end_chunk()
        self._timer.lap(None)

    def wait_for_early_task(self) -> None:
        """Between tasks: if the last was reported early, until its kernels have ended."""
        if self._ahead.fence is not None:
            self._ahead.wait(since=self._timer.lap_ended)
            self._timer.end_late()
            self._interrupts.stop_clock(self._timer.lap_ended)

    def take_back_process(self, run: Run) -> None:
        """After user code that may have taken SIGINT for itself, or set a variable for CUDA."""
        self._interrupts.listen()
        for name in self._device.variables_set_too_late():
            text = (
                f"{name} was set in a worker, where CUDA had already read it, so it has no effect there. Set it before "
                "the pool is made, or in the shell. To choose GPUs, pass devices=[...]."
            )
            self._outbox.put(Notice(run.ticket, name, text))

    def _overlap(self, run: Run, index: int, value: Any, error: BaseException | None, is_large: bool) -> Outcome | None:
        """Make what use it can of the time that the item's kernels still take.

        Returns its outcome, or None if that is to be packed now that they have ended.
        """
        ahead = self._ahead
        device = self._device
        is_last = index == len(run.items) - 1
        # A chunk's last result joins the others, if they are all to be downloaded at once.
        is_joined = not is_last or (self._transfers.has_unread and not is_large)
        goes_on = is_joined and error is None and device.can_launch_ahead()
        if run.action and ahead.fence and error is None and run.action[0] in ahead.actions_without_kernels:
            self._report_early()
            return self._pack_behind_fence(None, is_last)
        has_long_copies = device.is_copying or (is_large and value.nbytes >= WORTH_OVERLAPPING)
        if has_long_copies or (is_last and (is_large or run.may_launch_ahead) and ahead.is_worth_it(run)):
            return self._work_while_waiting(run, index, value, error, is_large, goes_on)
        if not (goes_on or (is_large and device.timeline is None)):
            ahead.synchronize()
            return None
        ahead.record_fence(is_timed=False)
        self._timer.lap(COMPUTE)
        if goes_on:
            return self._pack_behind_fence(value, is_last=False)
        with self._interrupts.off_the_clock(extra=0.0):
            outcome = self._pack_behind_fence(value, is_last)
        self._timer.lap(None)
        ahead.wait()
        return outcome

    def _work_while_waiting(
        self, run: Run, index: int, value: Any, error: BaseException | None, is_large: bool, goes_on: bool
    ) -> Outcome | None:
        """While the item's kernels run, queue the copies that follow them. Returns its outcome, if that is packed.

        It then waits for the kernels, unless the chunk `goes_on` or the task is reported early.
        """
        inbox = self._inbox
        transfers = self._transfers
        ahead = self._ahead
        is_last = index == len(run.items) - 1
        outcome = None
        ahead.record_fence(is_timed=True)
        fenced_at = time.perf_counter()
        # Moving values is no running time, and the wait below may include this one's download.
        with self._interrupts.off_the_clock(extra=value.nbytes / _SLOWEST_BUS if is_large else 0.0):
            inbox.read_ahead()
            if is_large:
                outcome = self._pack_behind_fence(value, is_last)
        is_early = is_last and error is None and not transfers.has_unread and ahead.may_report_early(run, is_large)
        if outcome is None and (goes_on or is_early):
            outcome = self._pack_behind_fence(value, is_last=not goes_on)
        if is_early and ahead.fence is not None:
            self._report_early()
        if not self._device.is_host:  # there the copies would hold up this result
            with self._interrupts.off_the_clock(extra=0.0):
                transfers.prefetch(inbox.upcoming(run, index, 2))
        if outcome is not None and is_last and inbox.runs and run.action is None:
            self._context.get_ready(inbox.runs[0].context)
            self._timer.sample_memory(time.perf_counter(), is_last=False)
        if self.is_early or goes_on:
            self._timer.lap_computing(until=fenced_at)
        else:
            ahead.wait(since=fenced_at)
        if outcome is None:
            self._timer.lap(None)
        return outcome

    def _report_early(self) -> None:
        self._ahead.count_early_report()
        self.is_early = True

    def wait_for_kernels(self, error: BaseException | None) -> None:
        """`error` is what the task raised, for the report if its kernels turn out to have faulted."""
        try:
            self._device.synchronize()
        except RuntimeError as fault:
            raise self._lost(fault, error) from None

    def _lost(self, fault: RuntimeError, error: BaseException | None) -> ContextLostError:
        is_earlier_tasks = self._interrupts.status_page.computed < self._ahead.early_reports
        return ContextLostError(fault, None if is_earlier_tasks else error)

    def _pack_behind_fence(self, value: object, is_last: bool) -> Outcome:
        try:
            return self._transfers.pack_behind_fence(value, is_last, self._ahead.wait), None
        except BaseException as error:
            self.wait_for_kernels(error)
            self._ahead.drop_fence()
            return self._pack_error(error)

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
