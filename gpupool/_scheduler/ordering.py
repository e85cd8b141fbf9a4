"""Planning for tasks that have options: higher priority first, and a new worker for each fresh task.

Each plan goes down the line of waiting tasks, from the first. Two rules make the order hold across workers' queues:

- Nothing is sent while a task of higher priority has yet to start, and could use that worker. What was sent ahead is
  taken back. So the first worker to come free is idle, and gets that task.
- A fresh task takes a new worker, or waits for one that is starting, or has an idle one replaced. If all are busy,
  nothing behind it is sent to them. A worker with an open stream is never replaced, and goes on as usual.

That costs more than `Scheduler.plan`, so the driver asks for it only until `is_plain` again.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from gpupool._scheduler.model import (
    OOMS_UNTIL_BACK_OFF,
    OUT,
    READY,
    Instruction,
    Schedulable,
    TakeBack,
    WorkerSlot,
)
from gpupool._scheduler.scheduler import Scheduler

# The `next_priority` of a driver that holds no other task.
NOTHING = -math.inf


def _sent_ahead(slot: WorkerSlot) -> Iterator[Schedulable]:
    return itertools.islice(slot.queue, max(1, slot.claimed), None)


def _place_in_line(task: Schedulable) -> tuple[int, bool, int]:
    """As in a plain plan, those that few workers may take come first. One that would tie a worker down does not."""
    is_choosy = task.rank is not None or task.avoid_device is not None
    return -task.priority, task.opens_stream or not is_choosy, task.order


def _is_short_of_memory(slot: WorkerSlot) -> bool:
    """Such a worker takes few tasks but its own, and those must not wait for any that it would refuse."""
    return slot.oom_streak >= OOMS_UNTIL_BACK_OFF


class OrderingScheduler(Scheduler):
    """A scheduler that also has `hold` and `plan_in_order`, which take the place of `add` and `plan`."""

    def __init__(self, devices: Sequence[str], max_tasks_per_child: int | None = None) -> None:
        super().__init__(devices, max_tasks_per_child)
        # What the last plan found. Whether the driver's next task could get anywhere.
        self.has_room = False
        # The fresh tasks that have to wait, because every worker has an open stream.
        self.shut_out: list[Schedulable] = []

        # Within a plan. The slots that the rest of the line may use, each with the least priority that it takes.
        self._open: dict[WorkerSlot, float] = {}
        # The lowest priority that has been sent ahead to each slot.
        self._lowest: dict[WorkerSlot, int] = {}
        # The slots that will have a new worker soon, which no task is waiting for yet.
        self._starting: set[WorkerSlot] = set()

    def is_plain(self) -> bool:
        """Whether nothing is left that `plan` would get wrong."""
        tasks = itertools.chain(*(slot.queue for slot in self.slots), self._unsorted())
        return all(task.is_plain for task in tasks) and not any(s.is_kept or s.is_reserved for s in self.slots)

    def hold(self, task: Schedulable) -> None:
        """Put it in line, for the next plan."""
        task.order = self._serial()
        self._put_back([task])

    def _unsorted(self) -> list[Schedulable]:
        return self._constrained + [task for _, task in self._backlog]

    def plan_in_order(self, next_priority: float) -> list[Instruction]:
        """Ask again until the answer is empty. `next_priority` is the highest among the tasks that the driver holds."""
        self._open = {slot: next_priority for slot in self.slots if slot.state is not OUT and slot.group is None}
        self._lowest = {}
        for slot in self.slots:
            kinds = {(task.priority, task.rank, task.avoid_device, task.avoid_rank): task for task in _sent_ahead(slot)}
            for task in kinds.values():
                self._note_sent_ahead(slot, task)
        can_fill_idle = next_priority > NOTHING and next_priority >= max(self._open.values(), default=NOTHING)
        return (
            self._retire_or_wake(more_to_come=next_priority > NOTHING)
            or self._overtake(next_priority, self.slots)
            or self._take_backs(other_work=can_fill_idle)
            or self._go_down_the_line(next_priority)
        )

    def _note_sent_ahead(self, slot: WorkerSlot, task: Schedulable) -> None:
        self._lowest[slot] = min(task.priority, self._lowest.get(slot, task.priority))
        for other in self.suitable(task, list(self._open)):
            self._open[other] = max(self._open[other], task.priority)

    def _overtake(self, priority: float, slots: list[WorkerSlot]) -> list[Instruction]:
        overtaken = [slot for slot in slots if self._lowest.get(slot, priority) < priority]
        return [TakeBack(slot.rank) for slot in overtaken if not _is_short_of_memory(slot)]

    def _go_down_the_line(self, next_priority: float) -> list[Instruction]:
        """It stops at anything but a `Send`, since the rest of the line depends on the outcome."""
        self.shut_out = []
        for slot in self.slots:
            slot.is_kept = False
        self._starting = {slot for slot in self._open if slot.state is not READY and not slot.is_absent}
        sent: list[Schedulable] = []
        instructions: list[Instruction] = []
        # A task that could run anywhere has found no room.
        is_full = False
        for task in sorted(self._unsorted(), key=_place_in_line):
            if task.rank is None and (is_full or task.priority < next_priority):
                continue
            chosen, first = self._place_fresh(task) if task.is_fresh else self._place(task)
            if first:
                self.withdraw(set(sent))
                return instructions + first
            if chosen is not None:
                sent.append(task)
                instructions.append(self._send(chosen, task))
                self._note_sent(chosen, task)
            elif not task.is_fresh and task.rank is None and task.avoid_device is None:
                is_full = True
        if sent:
            self.withdraw(set(sent))
        usable = [slot for slot, least in self._open.items() if least <= next_priority]
        self.has_room = not is_full and bool(self._least_loaded(usable) or self._starting.intersection(usable))
        # A reserved worker answers no clients, so it may not stand idle.
        return instructions + [self._retire(slot) for slot in self._idle(self.slots) if slot.is_reserved]

    def _note_sent(self, slot: WorkerSlot, task: Schedulable) -> None:
        if task.is_fresh:
            slot.is_reserved = True
            slot.max_tasks = 0
        elif len(slot.queue) > 1:
            self._note_sent_ahead(slot, task)

    def _open_to(self, task: Schedulable) -> list[WorkerSlot]:
        return [slot for slot, least in self._open.items() if least <= task.priority or _is_short_of_memory(slot)]

    def _place(self, task: Schedulable) -> tuple[WorkerSlot | None, list[Instruction]]:
        """The slot to send it to, if any, or else what has to be done first."""
        slots = self.suitable(task, self._open_to(task))
        if take_backs := self._overtake(task.priority, slots):
            return None, take_backs
        by_rank = task.rank is not None
        if not task.opens_stream:
            return self._least_loaded(slots, by_rank), []
        # A stream would keep a reserved worker from its clients for good.
        slot = self._least_loaded([slot for slot in slots if not slot.is_reserved], by_rank)
        if slot is None:
            self._starting.difference_update(slots)
        return slot, []

    def _place_fresh(self, task: Schedulable) -> tuple[WorkerSlot | None, list[Instruction]]:
        replaceable = [slot for slot in self.slots if slot.state is not OUT and not slot.open_streams]
        if not replaceable:
            self.shut_out.append(task)
        allowed = self.suitable(task, replaceable) or replaceable
        slots = [slot for slot in self._open_to(task) if slot in allowed and not self._is_resting(slot)]
        idle = sorted(self._idle(slots), key=lambda slot: slot.last_assigned)
        if new := [slot for slot in idle if slot.is_new()]:
            return new[0], []
        if starting := [slot for slot in slots if slot in self._starting]:
            starting[0].is_kept = True
            self._starting.remove(starting[0])
            return None, []
        if idle:
            return None, [self._retire(idle[0])]
        for slot in slots:
            del self._open[slot]
        return None, self._overtake(task.priority, slots)

    def _idle(self, slots: list[WorkerSlot]) -> list[WorkerSlot]:
        return [slot for slot in slots if slot.state is READY and not slot.queue and slot.group is None]
