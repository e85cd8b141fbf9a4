"""From a function's return to its outcome. What can be is done before its kernels end and the GPU stands idle."""

import time
from typing import Any

from gpupool._code.worker.task_context import TaskContext
from gpupool._device.transfers import Pipeline
from gpupool._errors import TransferError, is_out_of_memory, summarise
from gpupool._protocol.messages import COMPUTE, DOWNLOAD, ContextLost, Outcome, Run
from gpupool._worker import tracebacks
from gpupool._worker.inbox import Inbox
from gpupool._worker.interrupts import Interrupts
from gpupool._worker.timing import TaskTimer

# A task quicker than this has not set up a framework that takes SIGINT, and cannot spare the system call.
_TOO_SHORT_FOR_SIGNALS = 0.005
_SLOWEST_LINK = 2e9  # bytes a second


class DeviceLost(Exception):
    def __init__(self, report: ContextLost) -> None:
        self.report = report


def _lost(fault: RuntimeError, error: BaseException | None) -> DeviceLost:
    return DeviceLost(
        ContextLost(str(fault).partition("\n")[0], "" if error is None else tracebacks.format_traceback(error))
    )


class Finisher:
    def __init__(
        self, pipeline: Pipeline, inbox: Inbox, timer: TaskTimer, interrupts: Interrupts, context: TaskContext
    ) -> None:
        self._pipeline, self._device, self._inbox, self._timer = pipeline, pipeline.device, inbox, timer
        self._interrupts, self._context = interrupts, context
        # Whether an error so far was that. The runner clears it.
        self.out_of_memory = False

    def finish(self, run: Run, index: int, value: Any, error: BaseException | None) -> Outcome:
        pipeline, timer, is_last, outcome = self._pipeline, self._timer, index == len(run.items) - 1, None
        if is_last and time.perf_counter() - timer.began > _TOO_SHORT_FOR_SIGNALS:
            self._interrupts.listen()
        if self._device.is_copying or pipeline.is_worth_a_fence(value):
            outcome = self._work_while_waiting(run, index, value, error)
        else:
            self.wait_for_kernels(error)
            timer.lap(COMPUTE)
        if is_last:
            self._interrupts.stop_clock()
        if outcome is None:
            outcome = self._pack_result(value, is_last) if error is None else self._pack_error(error)
        timer.lap(None if pipeline.leaving else DOWNLOAD)
        return outcome

    def _work_while_waiting(self, run: Run, index: int, value: Any, error: BaseException | None) -> Outcome | None:
        """While the task's kernels run, queue the copies that follow them. Returns its outcome, if that is packed."""
        pipeline, device, inbox, outcome = self._pipeline, self._device, self._inbox, None
        returned, is_last = time.perf_counter(), index == len(run.items) - 1
        is_early = error is None and pipeline.can_pack_early(value)
        try:
            device.fence()
            # Moving values is no running time, and the wait below may include this one's download.
            with self._interrupts.off_the_clock(extra=value.nbytes / _SLOWEST_LINK if is_early else 0.0):
                inbox.read_ahead()
                if is_early:
                    outcome = self._pack_result(value, is_last)
                if not device.is_host:  # there the copies would hold up this result
                    pipeline.stage(inbox.upcoming(run, index, 2))
            if outcome is not None and is_last and inbox.runs and run.action is None:
                self._context.get_ready(inbox.runs[0].context)
                self._timer.sample_memory(time.perf_counter(), is_last=False)
            self._timer.lap_computing(returned + device.wait_for_task())
            device.wait_for_fence()
        except RuntimeError as fault:
            raise _lost(fault, error) from None
        if outcome is None:
            self._timer.lap(None)
        return outcome

    def wait_for_kernels(self, error: BaseException | None) -> None:
        try:
            self._device.wait_for_kernels()
        except RuntimeError as fault:
            raise _lost(fault, error) from None

    def _pack_result(self, value: object, may_leave: bool) -> Outcome:
        try:
            return self._pipeline.pack(value, "the result", may_leave), None
        except BaseException as error:
            self.wait_for_kernels(error)
            return self._pack_error(error)

    def _pack_error(self, error: BaseException) -> Outcome:
        self.out_of_memory |= is_out_of_memory(error)
        tracebacks.annotate(error)
        text = tracebacks.format_traceback(error)
        try:
            payload = self._pipeline.pack(error, "the exception", may_leave=False)
        except BaseException as failure:
            stand_in = TransferError(f"the task raised {summarise(error)}; {summarise(failure).partition(': ')[2]}")
            payload = self._pipeline.pack(stand_in, "the exception", may_leave=False)
        # Its frames hold the task's tensors, and one of them holds the exception.
        BaseException.with_traceback(error, None)
        return payload, text
