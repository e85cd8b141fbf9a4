"""Which task goes to which worker, and which worker is replaced: events in, instructions out.

    add -> backlog --Send--> a seat's queue --> finished
              ^                   |
              +-------------------+   recalled, died before it started, or retry

The driver carries out each list of instructions before it reports the next event.
"""

import heapq
import itertools
from collections.abc import Collection, Iterable, Sequence

from gpupool._scheduler.model import (
    CAPACITY,
    HEAVY,
    GiveUp,
    Instruction,
    Job,
    Launch,
    Retire,
    Send,
    Slot,
    State,
    TakeBack,
)

MOST_FAILED_STARTS = 3
IDLE_DEATHS_UNTIL_DORMANT = 3
MOST_IDLE_DEATHS = 20
EXHAUSTIONS_UNTIL_REST = 2
LONGEST_REST = 1024.0


def _is_healthy(slot: Slot) -> bool:
    return slot.state is not State.OUT and slot.exhaustions < EXHAUSTIONS_UNTIL_REST and not slot.is_absent


class Scheduler:
    def __init__(self, devices: Sequence[str], max_tasks_per_child: int | None = None) -> None:
        """Every seat begins as STARTING: the driver launches the first workers unasked."""
        self.slots = [Slot(rank, device) for rank, device in enumerate(devices)]
        self._lifetime = max_tasks_per_child or float("inf")
        self._backlog: list[tuple[int, Job]] = []
        # Retries and pinned tasks, which not every worker may take.
        self._choosy: list[Job] = []
        self._serial = itertools.count(1).__next__
        self._finished_weight = 0
        # Whether workers also get work that does not pass through here.
        self.has_clients = False

    # Questions.

    def waiting(self) -> list[Job]:
        return [*self._choosy, *(job for _, job in sorted(self._backlog))]

    def is_idle(self) -> bool:
        return not (self._backlog or self._choosy or any(slot.queue for slot in self.slots))

    def is_broken(self) -> bool:
        return all(slot.state is State.OUT for slot in self.slots)

    def room(self) -> Slot | None:
        """Where a task added now would be sent at once."""
        return None if self._backlog else self._lightest(self.slots)

    # Events about tasks.

    def add(self, job: Job) -> list[Instruction]:
        if job.rank is None and (slot := self.room()):
            self.add_to(slot, job)
            return [Send(slot.rank, job)]
        job.order = self._serial()
        self._put_back([job])
        return [] if job.rank is None else self._deal()

    def add_to(self, slot: Slot, job: Job) -> None:
        """`add`, for a driver that has just asked for `room`, and sends the task itself."""
        job.order = self._serial()
        self._assign(slot, job)

    def withdraw(self, jobs: Collection[Job]) -> None:
        """Forget those of `jobs` that are waiting."""
        self._choosy = [job for job in self._choosy if job not in jobs]
        self._backlog = sorted(entry for entry in self._backlog if entry[1] not in jobs)

    def finished(self, rank: int, job: Job, seconds: float) -> list[Instruction]:
        slot = self.slots[rank]
        weight = slot.queue.pop(job)
        job.estimate.record(seconds)
        self._finished_weight += weight
        slot.load -= weight
        slot.finished += 1
        if slot.claimed:
            slot.claimed -= 1
        slot.stalled, slot.progress = False, self._finished_weight
        slot.residents += job.resides
        return self._retire_if_spent(slot) if slot.finished >= self._lifetime else []

    def left(self, rank: int) -> list[Instruction]:
        self.slots[rank].residents -= 1
        return self._retire_if_spent(self.slots[rank])

    def _retire_if_spent(self, slot: Slot) -> list[Instruction]:
        if slot.finished >= self._lifetime and slot.state is State.READY and not (slot.residents or slot.queue):
            slot.become(State.ENDING)
            return [Retire(slot.rank)]
        return []

    def recalled(self, rank: int, jobs: Iterable[Job]) -> None:
        slot = self.slots[rank]
        for job in jobs:
            slot.load -= slot.queue.pop(job)
            self._put_back([job])
        slot.claimed = len(slot.queue)
        slot.stalled &= bool(slot.queue)

    def retry(self, rank: int, job: Job) -> bool:
        """`job` has failed in a way that may not recur. Returns whether it will run again."""
        if job.retries <= 0:
            return False
        job.retries -= 1
        job.avoid = self.slots[rank].device
        job.avoid_rank = rank if self.slots[rank].exhaustions else None
        self._put_back([job])
        return True

    def _put_back(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.avoid is None and job.rank is None:
                heapq.heappush(self._backlog, (job.order, job))
            else:
                self._choosy.append(job)

    # Events about workers.

    def ready(self, rank: int) -> None:
        slot = self.slots[rank]
        slot.become(State.READY)
        slot.failed_starts, slot.is_absent = 0, False

    def absent(self, rank: int) -> None:
        """Until it is ready, no retry waits for this seat."""
        self.slots[rank].is_absent = True

    def exhausted(self, rank: int, out_of_memory: bool) -> float | None:
        """Report each task's end. Returns the seconds for which the seat now rests, until `rested`.

        A GPU that somebody else has filled fails tasks faster than the others can finish them.
        """
        slot = self.slots[rank]
        if slot.resting:
            return None
        slot.exhaustions = slot.exhaustions + 1 if out_of_memory else 0
        if slot.exhaustions < EXHAUSTIONS_UNTIL_REST or not any(map(_is_healthy, self.slots)):
            return None
        slot.resting = True
        return min(LONGEST_REST, 2.0 ** min(20, slot.exhaustions - EXHAUSTIONS_UNTIL_REST))

    def rested(self, rank: int) -> None:
        self.slots[rank].resting = False

    def stalled(self, rank: int) -> None:
        """Send the worker nothing more until it finishes something."""
        self.slots[rank].stalled = bool(self.slots[rank].queue)

    def ending(self, rank: int) -> None:
        """The worker is about to die, so nothing more is sent to it."""
        if self.slots[rank].state is State.READY:
            self.slots[rank].become(State.ENDING)

    def died(self, rank: int, started: Collection[Job], final: bool = False, served: bool = False) -> list[Instruction]:
        """The driver fails or retries `started`; the rest wait again.

        `final` if starting again cannot help; `served` if it had begun to answer clients.
        """
        slot = self.slots[rank]
        self._put_back(job for job in slot.queue if job not in started)
        if slot.state is State.STARTING:
            slot.failed_starts += 1
        else:
            slot.idle_deaths = 0 if started or served or slot.finished else slot.idle_deaths + 1
        slot.queue, slot.stalled = {}, False
        slot.load = slot.claimed = slot.finished = slot.residents = 0
        if final or slot.failed_starts >= MOST_FAILED_STARTS or slot.idle_deaths >= MOST_IDLE_DEATHS:
            slot.become(State.OUT)
            return [GiveUp(rank)]
        if slot.state is not State.STARTING and slot.idle_deaths >= IDLE_DEATHS_UNTIL_DORMANT:
            slot.become(State.DORMANT)
            return []
        slot.become(State.STARTING)
        return [Launch(rank)]

    # Planning.

    def plan(self, more_to_come: bool) -> list[Instruction]:
        """What to do next. Ask again until the answer is empty. `more_to_come`: the driver holds other tasks."""
        for slot in self.slots:
            # What kept it past its time may have been taken back since.
            if slot.finished >= self._lifetime and (retire := self._retire_if_spent(slot)):
                return retire
        if more_to_come or self.has_clients or not self.is_idle():
            for slot in self.slots:
                if slot.state is State.DORMANT:
                    slot.become(State.STARTING)
                    return [Launch(slot.rank)]
        return self._recalls(more_to_come or bool(self._backlog)) or self._deal()

    def _recalls(self, other_work: bool) -> list[Instruction]:
        crowded = [slot for slot in self.slots if len(slot.queue) > max(1, slot.claimed)]
        if not crowded or len(self.slots) == 1:
            return []
        # Others have gone through their queues twice over while these finished nothing.
        behind = self._finished_weight - 2 * CAPACITY * len(self.slots)
        if stuck := [slot for slot in crowded if slot.progress < behind]:
            for slot in stuck:
                slot.stalled = True
            return [TakeBack(slot.rank) for slot in stuck]
        idle = [slot for slot in self.slots if not slot.queue and self._lightest([slot])]
        for slot in crowded if idle else ():
            for job, weight in itertools.islice(slot.queue.items(), max(1, slot.claimed), None):
                # A quick task's turn comes sooner than it could be moved, if there is other work to do.
                if (weight == HEAVY or not other_work) and self._suitable(job, idle):
                    # From everyone, so that the oldest tasks are the next to start.
                    return [TakeBack(slot.rank) for slot in crowded]
        return []

    def _deal(self) -> list[Instruction]:
        by_reference: list[Instruction] = []
        for job in sorted(self._choosy, key=lambda job: job.order):
            if slot := self._lightest(self._suitable(job, self.slots), pinned=job.rank is not None):
                self._choosy.remove(job)
                by_reference.append(self._send(slot, job))
        while self._backlog and (slot := self._lightest(self.slots)):
            by_reference.append(self._send(slot, heapq.heappop(self._backlog)[1]))
        return by_reference

    def _suitable(self, job: Job, slots: list[Slot]) -> list[Slot]:
        if job.rank is not None:
            return [slot for slot in slots if slot.rank == job.rank]
        if job.avoid is not None and any(s.device != job.avoid and _is_healthy(s) for s in self.slots):
            return [slot for slot in slots if slot.device != job.avoid]
        if job.avoid_rank is not None and any(s.rank != job.avoid_rank and _is_healthy(s) for s in self.slots):
            return [slot for slot in slots if slot.rank != job.avoid_rank]
        return slots

    def _lightest(self, slots: list[Slot], pinned: bool = False) -> Slot | None:
        best, least = None, CAPACITY - 1
        for slot in slots:
            if (
                slot.load <= least
                and (best is None or slot.load < least or slot.last_dealt < best.last_dealt)
                and slot.state is State.READY
                and not slot.stalled
                and (pinned or slot.exhaustions < EXHAUSTIONS_UNTIL_REST or self._may_try_again(slot))
                and (slot.finished + len(slot.queue) < self._lifetime or slot.residents)
            ):
                best, least = slot, slot.load
        return best

    def _may_try_again(self, slot: Slot) -> bool:
        """One task at a time, so that a rest that ended too soon costs one."""
        return not slot.queue and not (slot.resting and any(map(_is_healthy, self.slots)))

    def _send(self, slot: Slot, job: Job) -> Send:
        self._assign(slot, job)
        return Send(slot.rank, job)

    def _assign(self, slot: Slot, job: Job) -> None:
        if not slot.queue:
            slot.progress = self._finished_weight
        weight = slot.queue[job] = job.weight()
        slot.load += weight
        slot.last_dealt = self._serial()
