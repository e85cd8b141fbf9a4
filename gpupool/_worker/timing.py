"""Where a worker's time goes: totals for `stats`, and while a trace is on, a timeline."""

import time

from gpupool._device.device import Device
from gpupool._protocol.messages import COMPUTE, Run, Traced, Usage
from gpupool._worker.outbox import Outbox

# A longer wait for a task of another call is the user's own time, and no starvation.
_LONGEST_GAP_IN_A_JOB = 1.0
# Reading the allocator's figures costs as much as a small task.
_SECONDS_BETWEEN_SAMPLES = 0.25
_SECONDS_BETWEEN_IDLE_SAMPLES = 0.002
_TOO_SHORT_TO_RESERVE = 0.0001


class TaskTimer:
    """A stopwatch with a lap for each step of a task. It also samples the GPU's reserved memory."""

    def __init__(self, device: Device, outbox: Outbox) -> None:
        self._device = device
        self._outbox = outbox
        # When the running task began, when its last lap ended, and when the task before it ended.
        self.began = 0.0
        self.lap_ended = 0.0
        self._last_ended = float("-inf")
        self._last_function: int | None = None
        # The running task's seconds. A wait between tasks, for kernels that were reported early, counts for the next.
        self._computing = 0.0
        self._waited = 0.0
        self._starved = 0.0
        self._sampled_at = 0.0
        self._unreported_memory: int | None = None

    def begin(self, run: Run) -> float:
        """Returns the time."""
        now = self.lap_ended = self.began = time.perf_counter()
        gap = now - self._last_ended
        self._starved = gap if gap < _LONGEST_GAP_IN_A_JOB or self._goes_on_with_map(run) else 0.0
        self._last_function = run.function
        return now

    def _goes_on_with_map(self, run: Run) -> bool:
        return run.function is not None and run.function == self._last_function and self._last_ended > 0

    def lap(self, lane: int | None) -> float:
        """All since the last lap was spent in `lane`. None is copying that the device reports itself.

        Returns the time.
        """
        now = time.perf_counter()
        if lane == COMPUTE:
            self._computing += now - self.lap_ended
        if self._device.timeline is not None and lane is not None:
            self._device.timeline.append((lane, self.lap_ended, now))
        self.lap_ended = now
        return now

    def lap_computing(self, until: float) -> float:
        """The task's kernels ran until then, or until now, while this thread did other things. Returns which."""
        start = self.lap_ended
        now = time.perf_counter()
        self.lap_ended = now if until > now else until if until > start else start
        self._computing += self.lap_ended - start
        if self._device.timeline is not None:
            self._device.timeline.append((COMPUTE, start, self.lap_ended))
        return self.lap_ended

    def end(self, ticket: int, is_last: bool) -> tuple[float, Usage]:
        """The task's seconds in all, and its usage. `is_last`: no task is waiting."""
        now = self._last_ended = self.lap_ended
        if is_last or now - self._sampled_at > _SECONDS_BETWEEN_SAMPLES:
            self.sample_memory(now, is_last)
        usage = self._computing, self._starved, self._unreported_memory
        seconds = now - self.began + self._waited
        self._unreported_memory = None
        self._computing = self._waited = 0.0
        if self._device.timeline:
            self._report(ticket, is_last=False)
        return seconds, usage

    def end_late(self) -> None:
        """The task that was last reported has ended only now."""
        now = self.lap_ended = time.perf_counter()
        self._waited += now - max(self._last_ended, self.began)
        self._last_ended = now

    def sample_memory(self, now: float, is_last: bool) -> None:
        may_have_changed = is_last and now - self.began > _TOO_SHORT_TO_RESERVE
        interval = _SECONDS_BETWEEN_IDLE_SAMPLES if may_have_changed else _SECONDS_BETWEEN_SAMPLES
        if now - self._sampled_at > interval:
            self._unreported_memory = self._device.reserved_memory()
            self._sampled_at = now

    def other_work(self) -> None:
        """The time until the next task is not all spent waiting."""
        self._last_ended = float("-inf")

    def trace(self, is_on: bool) -> None:
        if not is_on:
            self._device.synchronize()
            self._report(0, is_last=True)
        self._device.timeline = [] if is_on else None

    def _report(self, ticket: int, is_last: bool) -> None:
        timeline = self._device.timeline or []
        self._outbox.put(Traced(ticket, timeline.copy(), is_last))
        timeline.clear()
