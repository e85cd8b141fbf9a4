"""What is known of a rank's workers, which the table's conditions read and its actions change."""

import dataclasses
import math
from collections.abc import Sequence

from gpupool._scheduler import events as ev
from gpupool._scheduler.events import Instruction
from gpupool._scheduler.model import WorkerSlot

# Seconds before a worker is killed: once it has been told to exit, and once its task is overdue.
EXIT_GRACE = 5.0
OVERDUE_GRACE = 0.5
# Seconds that a running task gets to finish by itself, when nobody will read its result.
EXPENDABLE_PATIENCE = 1.0
NEVER = math.inf

Instructions = list[Instruction]


@dataclasses.dataclass
class Stopping:
    """A task that has been told to stop, and has not yet been reported done."""

    # When its worker is killed, unless it has stopped by then.
    kill_at: float = NEVER
    # Whether that was for its time limit.
    is_overdue: bool = False
    # Whether it was for an interrupt, of which its receiver has yet to be told.
    owes_interrupt: bool = False


class Life:
    """The life of one rank's workers, one after another.

    Nothing else assigns its fields, or its slot's `state`, `is_absent`, `is_asleep`, `oom_streak` and `is_backing_off`.
    """

    def __init__(
        self, slot: WorkerSlot, all_slots: Sequence[WorkerSlot], task_timeout: float | None, idle_timeout: float | None
    ) -> None:
        self.slot = slot
        self._other_slots = [other for other in all_slots if other is not slot]
        # The pool's, which holds for batches and for tasks that have none of their own.
        self.timeout = task_timeout or NEVER
        self.idle_timeout = idle_timeout or NEVER
        # The time of the event that is being handled.
        self.now = 0.0
        # Deaths in a row: while starting, and without having begun any work.
        self.failed_starts = 0
        self.idle_deaths = 0
        # Whether any of its workers has been ready. How often since then its GPU has had no room, and the last reason.
        self.has_started = False
        self.refusals = 0
        self.obstacle = ""
        self.back_off_until = NEVER
        self.forget_worker()

    def forget_worker(self) -> None:
        """Reset all that belongs to one process."""
        # By ticket. There may be several, since a task can start behind another's kernels or its unread report.
        self.stopping: dict[int, Stopping] = {}
        self.is_terminated = False
        self.is_frozen = False
        # What the last look for a freeze found if it was held up, and the time of the first look that found the same.
        self.last_seen: tuple[int, ev.Activity] | None = None
        self.still_since = NEVER
        # Its slot's `last_assigned` if the last look found it idle, and the time of the first look that found the same.
        self.idle_after: int | None = None
        self.idle_since = NEVER
        self.idle_check_at = NEVER
        self.fatal_error: ev.StartFailed | ev.ContextLost | None = None
        # Once it has been told to exit.
        self.exit_by = NEVER
        self.time_check_at = NEVER
        self.freeze_check_at = NEVER
        self.shutdown_check_at = NEVER

    def shortest_timeout(self) -> float:
        """Of all that the worker may start without the caller's knowledge."""
        return min([self.timeout, *(task.timeout for task in self.slot.queue if task.timeout is not None)])

    def has_healthy_peer(self) -> bool:
        return any(slot.is_healthy() for slot in self._other_slots)

    def peers(self, on_same_device: bool) -> list[WorkerSlot]:
        return [slot for slot in self._other_slots if (slot.device == self.slot.device) == on_same_device]

    def exit_within(self, grace: float) -> None:
        """An earlier deadline stands."""
        self.exit_by = min(self.exit_by, self.now + grace)

    def kill_at(self) -> float:
        return min([self.exit_by, *(one.kill_at for one in self.stopping.values())])
