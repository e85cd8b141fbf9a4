"""Planning for groups: tasks that need several workers at once, each started for its place in the group.

    in line --Form--> forming --Start--> running --disband--> over, or in line again for a retry
       ^                 |
       +-----Disband-----+   a slot has gone out of service, or has no room

A group takes all its slots in one step, or none, so two groups never wait for each other. While it waits for them to
be free together, nothing behind it in line is sent to them, so smaller tasks cannot starve it. It then *holds* them:
their workers are replaced, and once all the new ones are ready the driver makes a *member*, a task for each.
"""

import collections
from collections.abc import Collection, Iterable, Sequence

from gpupool._scheduler.model import (
    DORMANT,
    OUT,
    READY,
    Disband,
    Form,
    Instruction,
    Refuse,
    Schedulable,
    Start,
    WorkerSlot,
)
from gpupool._scheduler.ordering import OrderingScheduler


def _spread(slots: Iterable[WorkerSlot], count: int) -> list[WorkerSlot]:
    """At most `count` of them, with a second on any device only if every device has one."""
    turns: dict[WorkerSlot, int] = {}
    on_device: collections.Counter[str] = collections.Counter()
    for slot in slots:
        turns[slot] = on_device[slot.device]
        on_device[slot.device] += 1
    return sorted(turns, key=turns.__getitem__)[:count]


def _shape(slots: Iterable[WorkerSlot], count: int) -> list[int]:
    """How many ranks of a group each device would have. A task's code depends on that, so timing must not decide it."""
    return sorted(collections.Counter(slot.device for slot in _spread(slots, count)).values())


class GroupScheduler(OrderingScheduler):
    """An `OrderingScheduler` that also places the tasks that have `ranks`."""

    def __init__(self, devices: Sequence[str], max_tasks_per_child: int | None = None) -> None:
        super().__init__(devices, max_tasks_per_child)
        self._forming: list[Schedulable] = []
        self._running: list[Schedulable] = []
        # Those that have let go of their slots without having started, of which the driver has yet to be told.
        self._unformed: list[Schedulable] = []
        # Within a plan: whether a group further up the line waits for its slots.
        self._group_waits = False

    # Questions.

    def waiting(self) -> list[Schedulable]:
        return [*self._forming, *super().waiting()]

    def is_idle(self) -> bool:
        return not (self._forming or self._running) and super().is_idle()

    def is_plain(self) -> bool:
        return not (self._forming or self._running or self._unformed) and super().is_plain()

    def _held_by(self, group: Schedulable) -> list[WorkerSlot]:
        return [slot for slot in self.slots if slot.group is group]

    def _is_ready(self, group: Schedulable) -> bool:
        return all(slot.state is READY and slot.is_for_group for slot in self._held_by(group))

    def _waiting_members(self) -> dict[int | None, Schedulable]:
        """By rank."""
        return {task.rank: task for task in self._constrained if task.is_member}

    # Events.

    def withdraw(self, tasks: Collection[Schedulable]) -> None:
        super().withdraw(tasks)
        for group in [group for group in self._forming if group in tasks]:
            self._unform(group)

    def disband(self, group: Schedulable) -> None:
        """All its members have ended. Until now their workers have stayed, so that the next group finds them all."""
        self._running.remove(group)
        self._let_go(group)

    def _unform(self, group: Schedulable) -> None:
        self._forming.remove(group)
        self._unformed.append(group)
        self._let_go(group)

    def _let_go(self, group: Schedulable) -> None:
        """With `max_tasks` at 0, each worker is then retired."""
        for slot in self._held_by(group):
            slot.group = None
            slot.is_for_group = False

    def worker_died(self, rank: int, unstarted: Iterable[Schedulable]) -> None:
        super().worker_died(rank, unstarted)
        slot = self.slots[rank]
        if slot.group in self._forming or rank in self._waiting_members():
            slot.is_for_group = slot.is_reserved = True
            slot.had_clients = False
            slot.max_tasks = 0
        else:
            slot.group = None
            slot.is_for_group = False

    # Planning.

    def plan_in_order(self, next_priority: float) -> list[Instruction]:
        self._group_waits = False
        return self._move_groups_on() or super().plan_in_order(next_priority)

    def _move_groups_on(self) -> list[Instruction]:
        for group in list(self._forming):
            if any(slot.state is OUT or slot.is_absent for slot in self._held_by(group)):
                self._unform(group)
                self._put_back([group])
            elif self._is_ready(group):
                self._forming.remove(group)
                self._running.append(group)
                return [Start(group)]
        if self._unformed:
            return [Disband(self._unformed.pop())]
        return self._send_members() if self._running else []

    def _send_members(self) -> list[Instruction]:
        sends: list[Instruction] = []
        for rank, member in self._waiting_members().items():
            assert rank is not None
            slot = self.slots[rank]
            if slot.state is READY:
                self._constrained.remove(member)
                sends.append(self._send(slot, member))
        return sends

    def _place(self, task: Schedulable) -> tuple[WorkerSlot | None, list[Instruction]]:
        if task.is_member:
            return None, []
        slot, first = super()._place(task)
        if first or not self._group_waits:
            return slot, first
        if task.rank is not None and not task.opens_stream:
            # It may be of a `run_all` whose other ranks wait for it, in workers that the group needs.
            slot = self._least_loaded([self.slots[task.rank]], by_rank=True)
        # What was sent ahead would be taken back time and again, for a worker that only seems to be idle.
        return (None if slot is None or slot.queue else slot), []

    def _place_fresh(self, task: Schedulable) -> tuple[WorkerSlot | None, list[Instruction]]:
        return (None, self._place_group(task)) if task.ranks else super()._place_fresh(task)

    def _place_group(self, group: Schedulable) -> list[Instruction]:
        count = group.ranks
        in_service = [slot for slot in self.slots if slot.state is not OUT]
        if len(in_service) < count:
            self.withdraw({group})
            return [Refuse(group)]
        on_gpus = [slot for slot in in_service if slot.device != "cpu"]
        allowed = on_gpus if len(on_gpus) >= count else in_service
        shape = _shape(allowed, count)
        allowed = [slot for slot in allowed if not slot.open_streams]
        if _shape(allowed, count) != shape:
            self.shut_out.append(group)
        preferred = [slot for slot in self.suitable(group, allowed) if not self._is_resting(slot)]
        if _shape(preferred, count) == shape:
            allowed = preferred
        slots = [slot for slot in self._open_to(group) if slot in allowed]
        free = [slot for slot in slots if not slot.queue and (slot.state is READY or slot in self._starting)]
        if _shape(free, count) == shape:
            return [self._form(group, sorted(_spread(free, count), key=lambda slot: slot.rank))]
        self._group_waits = True
        self._starting.difference_update(slots)
        for slot in slots:
            del self._open[slot]
        return self._overtake(group.priority, slots)

    def _form(self, group: Schedulable, slots: list[WorkerSlot]) -> Form:
        self.withdraw({group})
        self._forming.append(group)
        for slot in slots:
            slot.group = group
            slot.max_tasks = 0
            if slot.state is DORMANT:  # it has no worker to replace
                self.worker_died(slot.rank, ())
        return Form(group, [slot.rank for slot in slots])
