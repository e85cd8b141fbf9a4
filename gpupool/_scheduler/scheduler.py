"""Which task goes to which worker: events in, instructions out.

    add -> backlog --Send--> a slot's queue --> finished
              ^                   |
              +-------------------+   taken back, its worker died before it started, or retry

The driver carries out each list of instructions before it reports the next event. Whether a worker may be given
anything is its lifecycle's decision, which the scheduler reads from the worker's slot.
"""

import heapq
import itertools
from collections.abc import Collection, Iterable, Sequence

from gpupool._scheduler.model import (
    CAPACITY,
    DORMANT,
    HEAVY,
    OOMS_UNTIL_BACK_OFF,
    OUT,
    READY,
    Instruction,
    Retire,
    Schedulable,
    Send,
    TakeBack,
    Wake,
    WorkerSlot,
)


class Scheduler:
    """Keeps the tasks that wait, and a queue for each worker that is just long enough to keep it busy."""

    def __init__(self, devices: Sequence[str], max_tasks_per_child: int | None = None) -> None:
        """Every slot begins as STARTING: the driver launches the first workers unasked."""
        self._max_tasks = max_tasks_per_child or float("inf")
        self.slots = [WorkerSlot(rank, device, self._max_tasks) for rank, device in enumerate(devices)]
        # A heap, by order of arrival, of the tasks that any worker may take.
        self._backlog: list[tuple[int, Schedulable]] = []
        # Retries and tasks for one rank, which not every worker may take.
        self._constrained: list[Schedulable] = []
        self._serial = itertools.count(1).__next__
        self._finished_weight = 0
        # Whether workers also get work that does not pass through here.
        self.has_clients = False

    # Questions.

    def waiting(self) -> list[Schedulable]:
        return [*self._constrained, *(task for _, task in sorted(self._backlog))]

    def is_idle(self) -> bool:
        return not (self._backlog or self._constrained or any(slot.queue for slot in self.slots))

    def is_broken(self) -> bool:
        return all(slot.state is OUT for slot in self.slots)

    def room(self) -> WorkerSlot | None:
        """Where a task added now would be sent at once."""
        return None if self._backlog else self._least_loaded(self.slots)

    # Events about tasks.

    def add(self, task: Schedulable) -> list[Instruction]:
        if task.rank is None and (slot := self.room()):
            self.add_to(slot, task)
            return [Send(slot.rank, task)]
        task.order = self._serial()
        self._put_back([task])
        return [] if task.rank is None else self._assign_waiting()

    def add_to(self, slot: WorkerSlot, task: Schedulable) -> None:
        """`add`, for a driver that has just asked for `room`, and sends the task itself."""
        task.order = self._serial()
        self._assign(slot, task)

    def withdraw(self, tasks: Collection[Schedulable]) -> None:
        """Forget those of `tasks` that are waiting."""
        self._constrained = [task for task in self._constrained if task not in tasks]
        self._backlog = sorted((order, task) for order, task in self._backlog if task not in tasks)

    def finished(self, rank: int, task: Schedulable, seconds: float) -> list[Instruction]:
        slot = self.slots[rank]
        weight = slot.queue.pop(task)
        task.estimate.record(seconds)
        self._finished_weight += weight
        slot.load -= weight
        slot.finished += 1
        if slot.claimed:
            slot.claimed -= 1
        slot.stalled = False
        slot.progress = self._finished_weight
        if task.opens_stream:
            slot.open_streams += 1
        return self._retire_if_spent(slot) if slot.finished >= slot.max_tasks else []

    def stream_closed(self, rank: int) -> list[Instruction]:
        self.slots[rank].open_streams -= 1
        return self._retire_if_spent(self.slots[rank])

    def _retire_if_spent(self, slot: WorkerSlot) -> list[Instruction]:
        is_in_use = slot.open_streams or slot.queue or slot.is_for_group
        if slot.finished >= slot.max_tasks and slot.state is READY and not is_in_use:
            return [self._retire(slot)]
        return []

    def _retire(self, slot: WorkerSlot) -> Retire:
        slot.is_retired = True
        return Retire(slot.rank)

    def taken_back(self, rank: int, tasks: Collection[Schedulable], is_late: bool = False) -> None:
        """An answer `is_late` if it has been given out as empty before, and the worker maybe sent more since."""
        slot = self.slots[rank]
        for task in tasks:
            slot.load -= slot.queue.pop(task)
            self._put_back([task])
        slot.claimed = max(0, slot.claimed - len(tasks)) if is_late else len(slot.queue)
        if not slot.queue:
            slot.stalled = False

    def retry(self, rank: int, task: Schedulable) -> bool:
        """`task` has failed in a way that may not recur. Returns whether it will run again."""
        if task.retries <= 0:
            return False
        task.retries -= 1
        task.avoid_device = self.slots[rank].device
        task.avoid_rank = rank if self.slots[rank].oom_streak else None
        self._put_back([task])
        return True

    def put_back(self, task: Schedulable) -> None:
        """`task` was lost with its worker, and waits again at no cost."""
        self._put_back([task])

    def _put_back(self, tasks: Iterable[Schedulable]) -> None:
        for task in tasks:
            if task.avoid_device is None and task.rank is None:
                heapq.heappush(self._backlog, (task.order, task))
            else:
                self._constrained.append(task)

    # Events about workers.

    def set_has_clients(self, has_clients: bool) -> None:
        self.has_clients = has_clients
        for slot in self.slots:
            if slot.has_clients != has_clients:
                slot.has_clients = has_clients
                slot.last_assigned = self._serial()
            slot.had_clients |= has_clients and not slot.is_reserved

    def stalled(self, rank: int) -> None:
        """Send the worker nothing more until it finishes something."""
        self.slots[rank].stalled = bool(self.slots[rank].queue)

    def worker_died(self, rank: int, unstarted: Iterable[Schedulable]) -> None:
        """`unstarted` wait again. The driver fails or retries the rest of the worker's queue."""
        self._put_back(unstarted)
        slot = self.slots[rank]
        slot.queue = {}
        slot.stalled = False
        slot.load = slot.claimed = slot.finished = slot.open_streams = 0
        slot.is_retired = False
        slot.is_reserved = slot.is_kept and self.has_clients
        slot.had_clients = self.has_clients and not slot.is_reserved
        slot.max_tasks = 1 if slot.is_reserved else self._max_tasks

    # Planning.

    def plan(self, more_to_come: bool) -> list[Instruction]:
        """What to do next. Ask again until the answer is empty. `more_to_come`: the driver holds other tasks."""
        return (
            self._retire_or_wake(more_to_come)
            or self._take_backs(more_to_come or bool(self._backlog))
            or self._assign_waiting()
        )

    def _retire_or_wake(self, more_to_come: bool) -> list[Instruction]:
        for slot in self.slots:
            # What kept it past its time may have been taken back since.
            if slot.finished >= slot.max_tasks and (retire := self._retire_if_spent(slot)):
                return retire
        if more_to_come or self.has_clients or not self.is_idle():
            for slot in self.slots:
                if slot.state is DORMANT and not slot.is_asleep:
                    return [Wake(slot.rank)]
        return []

    def _take_backs(self, other_work: bool) -> list[Instruction]:
        """Free the tasks that wait behind a slow one, if they would start sooner elsewhere."""
        if len(self.slots) == 1:
            return []
        crowded = [slot for slot in self.slots if len(slot.queue) > 1 and len(slot.queue) > slot.claimed]
        if not crowded:
            return []
        # Others have gone through their queues twice over while these finished nothing.
        behind = self._finished_weight - 2 * CAPACITY * len(self.slots)
        if stuck := [slot for slot in crowded if slot.progress < behind]:
            for slot in stuck:
                slot.stalled = True
            return [TakeBack(slot.rank) for slot in stuck]
        idle = [slot for slot in self.slots if not slot.queue and self._least_loaded([slot])]
        if not idle:
            return []
        for slot in crowded:
            for task, weight in itertools.islice(slot.queue.items(), max(1, slot.claimed), None):
                # A quick task's turn comes sooner than it could be moved, if there is other work to do.
                if (weight == HEAVY or not other_work) and self.suitable(task, idle):
                    # From everyone, so that the oldest tasks are the next to start.
                    return [TakeBack(slot.rank) for slot in crowded]
        return []

    def _assign_waiting(self) -> list[Instruction]:
        sends: list[Instruction] = []
        for task in sorted(self._constrained, key=lambda task: task.order) if self._constrained else ():
            if slot := self._least_loaded(self.suitable(task, self.slots), by_rank=task.rank is not None):
                self._constrained.remove(task)
                sends.append(self._send(slot, task))
        while self._backlog and (slot := self._least_loaded(self.slots)):
            _, task = heapq.heappop(self._backlog)
            sends.append(self._send(slot, task))
        return sends

    def suitable(self, task: Schedulable, slots: list[WorkerSlot]) -> list[WorkerSlot]:
        """Those that may run it, now or once they have room."""
        if task.rank is not None:
            return [slot for slot in slots if slot.rank == task.rank]
        if task.avoid_device is not None and any(s.device != task.avoid_device and s.is_healthy() for s in self.slots):
            return [slot for slot in slots if slot.device != task.avoid_device]
        if task.avoid_rank is not None and any(s.rank != task.avoid_rank and s.is_healthy() for s in self.slots):
            return [slot for slot in slots if slot.rank != task.avoid_rank]
        return slots

    def _least_loaded(self, slots: list[WorkerSlot], by_rank: bool = False) -> WorkerSlot | None:
        """Of those that may take a task now. One that only this rank can run, `by_rank`, ignores OOM back-off."""
        best = None
        least = CAPACITY - 1
        for slot in slots:
            if (
                slot.load <= least
                and (best is None or slot.load < least or slot.last_assigned < best.last_assigned)
                and slot.state is READY
                and not slot.stalled
                and (by_rank or slot.oom_streak < OOMS_UNTIL_BACK_OFF or self._may_try_again(slot))
                and (slot.finished + len(slot.queue) < slot.max_tasks or slot.open_streams)
            ):
                best = slot
                least = slot.load
        return best

    def _may_try_again(self, slot: WorkerSlot) -> bool:
        """One task at a time, so that a back-off that ended too soon costs one."""
        return not slot.queue and not self._is_resting(slot)

    def _is_resting(self, slot: WorkerSlot) -> bool:
        return slot.is_backing_off and any(map(WorkerSlot.is_healthy, self.slots))

    def _send(self, slot: WorkerSlot, task: Schedulable) -> Send:
        self._assign(slot, task)
        return Send(slot.rank, task)

    def _assign(self, slot: WorkerSlot, task: Schedulable) -> None:
        if not slot.queue:
            slot.progress = self._finished_weight
        weight = slot.queue[task] = task.weight()
        slot.load += weight
        slot.last_assigned = self._serial()
