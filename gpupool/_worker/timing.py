"""Where a worker's time goes: totals for `stats`, and while a trace is on, each span."""

import time

from gpupool._device.cpu import Device
from gpupool._protocol.messages import COMPUTE, Run, Traced, Usage
from gpupool._worker.outbox import Outbox

# A longer wait for a task of another call is the user's own time, and no starvation.
_LONGEST_GAP_IN_A_JOB = 1.0
# Reading the allocator's figures costs as much as a small task.
_SECONDS_BETWEEN_SAMPLES, _SECONDS_BETWEEN_IDLE_SAMPLES = 0.25, 0.002
_TOO_SHORT_TO_RESERVE = 0.0001


class TaskTimer:
    def __init__(self, device: Device, outbox: Outbox) -> None:
        self._device, self._outbox = device, outbox
        self._mark = self.began = self._sampled = 0.0
        self._computing = self._starved = 0.0
        self._ended = float("-inf")
        self._memory: int | None = None
        self._function: int | None = None

    def begin(self, run: Run) -> float:
        self._mark = self.began = time.perf_counter()
        gap = self.began - self._ended
        same_map = run.function is not None and run.function == self._function
        self._starved = gap if gap < _LONGEST_GAP_IN_A_JOB or (same_map and self._ended > 0) else 0.0
        self._computing, self._function = 0.0, run.function
        return self.began

    def lap(self, lane: int | None) -> None:
        """All since the last lap was spent in `lane`. None is copying that the device reports itself."""
        start, self._mark = self._mark, time.perf_counter()
        if lane == COMPUTE:
            self._computing += self._mark - start
        if self._device.spans is not None and lane is not None:
            self._device.spans.append((lane, start, self._mark))

    def lap_computing(self, until: float) -> None:
        """The task's kernels ran until then, or until now, while this thread did other things."""
        start, self._mark = self._mark, min(until, time.perf_counter())
        self._computing += self._mark - start
        if self._device.spans is not None:
            self._device.spans.append((COMPUTE, start, self._mark))

    def end(self, ticket: int, is_last: bool) -> tuple[float, Usage]:
        """`is_last`: no task is waiting."""
        now = self._ended = self._mark
        self.sample_memory(now, is_last)
        memory, self._memory = self._memory, None
        if self._device.spans:
            self._report(ticket, is_last=False)
        return now - self.began, (self._computing, self._starved, memory)

    def sample_memory(self, now: float, is_last: bool) -> None:
        may_have_changed = is_last and now - self.began > _TOO_SHORT_TO_RESERVE
        if now - self._sampled > (_SECONDS_BETWEEN_IDLE_SAMPLES if may_have_changed else _SECONDS_BETWEEN_SAMPLES):
            self._memory, self._sampled = self._device.memory_held(), now

    def other_work(self) -> None:
        """The time until the next task is not all spent waiting."""
        self._ended = float("-inf")

    def trace(self, is_on: bool) -> None:
        if not is_on:
            self._device.wait_for_kernels()
            self._report(0, is_last=True)
        self._device.spans = [] if is_on else None

    def _report(self, ticket: int, is_last: bool) -> None:
        spans = self._device.spans or []
        self._outbox.put(Traced(ticket, spans.copy(), is_last))
        spans.clear()
