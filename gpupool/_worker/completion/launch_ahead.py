"""Going on while the last item's kernels still run, so that the GPU never waits for the host.

    host     | launch 1 | report 1 | launch 2 | wait for 1  | report 2 | launch 3 | wait for 2  |
    device   | kernels 1                        count 1 | kernels 2                   count 2 | kernels 3

A task whose kernels run on for long is *reported early*: its `Done` is sent before they end. The GPU counts it on the
status page when they have, and only then does the caller take it for finished. So after a fault, the first task that
has not been counted is its owner. The next task starts before that count only if both may be run again. Within a chunk
the next item always does, since a fault costs the whole chunk.

The host is never more than one item ahead, so that an interrupt has no long queue to wait for.
"""

import time

from gpupool._device.device import Device, Fence
from gpupool._protocol.messages import COMPUTE, Run
from gpupool._protocol.status_page import StatusPage
from gpupool._worker.inbox import Inbox
from gpupool._worker.timing import TaskTimer

# Seconds that kernels run on after their function. For less, an early report costs more than the wait that it saves.
_SECONDS_WORTH_SAVING = 0.00015


class LaunchAhead:
    """Decides whether a task is reported early, and holds the fence that has yet to be waited for."""

    def __init__(
        self, device: Device, inbox: Inbox, timer: TaskTimer, status_page: StatusPage, is_remote: bool
    ) -> None:
        self._device = device
        self._inbox = inbox
        self._timer = timer
        self._status_page = status_page
        self._is_remote = is_remote
        self.fence: Fence | None = None
        self.early_reports = 0
        # How long kernels have lately run on: quick to believe that it is long.
        self._run_on = 4 * _SECONDS_WORTH_SAVING
        # For features: their actions that launch nothing and return None, and so need not wait for the task before.
        self.actions_without_kernels: set[str] = set()

    def is_worth_it(self, run: Run) -> bool:
        """Whether this task is of a kind to be reported early, and its kernels are likely to run on."""
        if self._is_remote:  # the caller cannot read this machine's status page
            return False
        is_of_a_kind = run.may_launch_ahead or run.action is None
        return is_of_a_kind and self._run_on >= _SECONDS_WORTH_SAVING

    def _note_run_on(self, seconds: float) -> None:
        self._run_on = seconds if 2 * seconds > self._run_on else self._run_on / 2

    def may_overlap_next(self, run: Run) -> bool:
        """Whether the task that follows `run` may start before the kernels of `run` have ended."""
        runs = self._inbox.runs
        if not (run.may_launch_ahead and runs and runs[0].may_launch_ahead):
            return False
        # Or the claim would be of some other task, which could then neither start nor be cancelled.
        return runs[0].ticket > self._status_page.taken_back

    def may_report_early(self, run: Run, has_large_result: bool) -> bool:
        """With a large result it pays even if the next task has to wait, since that then starts sooner."""
        is_useful = self.may_overlap_next(run) or (has_large_result and bool(self._inbox.runs))
        return is_useful and self.is_worth_it(run) and self._device.can_launch_ahead()

    def count_early_report(self) -> None:
        """The running task's `Done` is to go before the fence has been waited for."""
        page = self._status_page
        self.early_reports += 1
        if not page.first_computing:
            page.first_computing_count = self.early_reports
            page.first_computing = page.started
        self._device.count_computed()

    def record_fence(self, is_timed: bool) -> None:
        """After an item's function has returned. It then waits for the item before."""
        fence = self._device.record_fence(is_timed)
        if self.fence is not None:
            self.wait()
        self.fence = fence

    def wait(self, since: float | None = None) -> None:
        """For the fence, if there is one. The kernels' seconds count from `since`, or else from now."""
        fence = self.fence
        if fence is not None:
            self.fence = None
            since = since or time.perf_counter()
            until = self._timer.lap_computing(until=since + fence.wait())
            self._status_page.first_computing = 0
            self._note_run_on(until - since)

    def synchronize(self) -> None:
        """After an item's function has returned: wait for all the device's work."""
        returned_at = time.perf_counter()
        self._device.synchronize()
        self.drop_fence()
        self._note_run_on(self._timer.lap(COMPUTE) - returned_at)

    def drop_fence(self) -> None:
        """All the device's work has ended."""
        self.fence = None
        self._status_page.first_computing = 0
