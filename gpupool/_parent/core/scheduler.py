"""Which task goes to which worker, and which worker is replaced: events in, instructions out.

    add -> backlog --Send--> a seat's queue --> finished
              ^                   |
              +-------------------+   recalled, died before it started, or retry

The driver carries out each list of instructions before it reports the next event.
"""

import heapq
import itertools
from collections.abc import Collection, Iterable, Sequence

from gpupool._parent.core.model import (
    CAPACITY,
    HEAVY,
    GiveUp,
    Instruction,
    Job,
    Launch,
    Recall,
    Retire,
    Seat,
    Send,
    State,
)

MOST_FAILED_STARTS = 3
IDLE_DEATHS_UNTIL_DORMANT = 3
MOST_IDLE_DEATHS = 20
EXHAUSTIONS_UNTIL_REST = 2
LONGEST_REST = 1024.0


def _is_healthy(seat: Seat) -> bool:
    return seat.state is not State.OUT and seat.exhaustions < EXHAUSTIONS_UNTIL_REST and not seat.is_absent


class Scheduler:
    def __init__(self, devices: Sequence[str], max_tasks_per_child: int | None = None) -> None:
        """Every seat begins as STARTING: the driver launches the first workers unasked."""
        self.seats = [Seat(rank, device) for rank, device in enumerate(devices)]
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
        return not (self._backlog or self._choosy or any(seat.queue for seat in self.seats))

    def is_broken(self) -> bool:
        return all(seat.state is State.OUT for seat in self.seats)

    def room(self) -> Seat | None:
        """Where a task added now would be sent at once."""
        return None if self._backlog else self._lightest(self.seats)

    # Events about tasks.

    def add(self, job: Job) -> list[Instruction]:
        if job.rank is None and (seat := self.room()):
            self.add_to(seat, job)
            return [Send(seat.rank, job)]
        job.order = self._serial()
        self._put_back([job])
        return [] if job.rank is None else self._deal()

    def add_to(self, seat: Seat, job: Job) -> None:
        """`add`, for a driver that has just asked for `room`, and sends the task itself."""
        job.order = self._serial()
        self._assign(seat, job)

    def withdraw(self, jobs: Collection[Job]) -> None:
        """Forget those of `jobs` that are waiting."""
        self._choosy = [job for job in self._choosy if job not in jobs]
        self._backlog = sorted(entry for entry in self._backlog if entry[1] not in jobs)

    def finished(self, rank: int, job: Job, seconds: float) -> list[Instruction]:
        seat = self.seats[rank]
        weight = seat.queue.pop(job)
        job.pace.record(seconds)
        self._finished_weight += weight
        seat.load -= weight
        seat.finished += 1
        if seat.claimed:
            seat.claimed -= 1
        seat.stalled, seat.progress = False, self._finished_weight
        seat.residents += job.resides
        return self._retire_if_spent(seat) if seat.finished >= self._lifetime else []

    def left(self, rank: int) -> list[Instruction]:
        self.seats[rank].residents -= 1
        return self._retire_if_spent(self.seats[rank])

    def _retire_if_spent(self, seat: Seat) -> list[Instruction]:
        if seat.finished >= self._lifetime and seat.state is State.READY and not (seat.residents or seat.queue):
            seat.become(State.ENDING)
            return [Retire(seat.rank)]
        return []

    def recalled(self, rank: int, jobs: Iterable[Job]) -> None:
        seat = self.seats[rank]
        for job in jobs:
            seat.load -= seat.queue.pop(job)
            self._put_back([job])
        seat.claimed = len(seat.queue)
        seat.stalled &= bool(seat.queue)

    def retry(self, rank: int, job: Job) -> bool:
        """`job` has failed in a way that may not recur. Returns whether it will run again."""
        if job.retries <= 0:
            return False
        job.retries -= 1
        job.avoid = self.seats[rank].device
        job.avoid_rank = rank if self.seats[rank].exhaustions else None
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
        seat = self.seats[rank]
        seat.become(State.READY)
        seat.failed_starts, seat.is_absent = 0, False

    def absent(self, rank: int) -> None:
        """Until it is ready, no retry waits for this seat."""
        self.seats[rank].is_absent = True

    def exhausted(self, rank: int, out_of_memory: bool) -> float | None:
        """Report each task's end. Returns the seconds for which the seat now rests, until `rested`.

        A GPU that somebody else has filled fails tasks faster than the others can finish them.
        """
        seat = self.seats[rank]
        if seat.resting:
            return None
        seat.exhaustions = seat.exhaustions + 1 if out_of_memory else 0
        if seat.exhaustions < EXHAUSTIONS_UNTIL_REST or not any(map(_is_healthy, self.seats)):
            return None
        seat.resting = True
        return min(LONGEST_REST, 2.0 ** min(20, seat.exhaustions - EXHAUSTIONS_UNTIL_REST))

    def rested(self, rank: int) -> None:
        self.seats[rank].resting = False

    def stalled(self, rank: int) -> None:
        """Send the worker nothing more until it finishes something."""
        self.seats[rank].stalled = bool(self.seats[rank].queue)

    def ending(self, rank: int) -> None:
        """The worker is about to die, so nothing more is sent to it."""
        if self.seats[rank].state is State.READY:
            self.seats[rank].become(State.ENDING)

    def died(self, rank: int, started: Collection[Job], final: bool = False, served: bool = False) -> list[Instruction]:
        """The driver fails or retries `started`; the rest wait again.

        `final` if starting again cannot help; `served` if it had begun to answer clients.
        """
        seat = self.seats[rank]
        self._put_back(job for job in seat.queue if job not in started)
        if seat.state is State.STARTING:
            seat.failed_starts += 1
        else:
            seat.idle_deaths = 0 if started or served or seat.finished else seat.idle_deaths + 1
        seat.queue, seat.stalled = {}, False
        seat.load = seat.claimed = seat.finished = seat.residents = 0
        if final or seat.failed_starts >= MOST_FAILED_STARTS or seat.idle_deaths >= MOST_IDLE_DEATHS:
            seat.become(State.OUT)
            return [GiveUp(rank)]
        if seat.state is not State.STARTING and seat.idle_deaths >= IDLE_DEATHS_UNTIL_DORMANT:
            seat.become(State.DORMANT)
            return []
        seat.become(State.STARTING)
        return [Launch(rank)]

    # Planning.

    def plan(self, more_to_come: bool) -> list[Instruction]:
        """What to do next. Ask again until the answer is empty. `more_to_come`: the driver holds other tasks."""
        for seat in self.seats:
            # What kept it past its time may have been taken back since.
            if seat.finished >= self._lifetime and (retire := self._retire_if_spent(seat)):
                return retire
        if more_to_come or self.has_clients or not self.is_idle():
            for seat in self.seats:
                if seat.state is State.DORMANT:
                    seat.become(State.STARTING)
                    return [Launch(seat.rank)]
        return self._recalls(more_to_come or bool(self._backlog)) or self._deal()

    def _recalls(self, other_work: bool) -> list[Instruction]:
        crowded = [seat for seat in self.seats if len(seat.queue) > max(1, seat.claimed)]
        if not crowded or len(self.seats) == 1:
            return []
        # Others have gone through their queues twice over while these finished nothing.
        behind = self._finished_weight - 2 * CAPACITY * len(self.seats)
        if stuck := [seat for seat in crowded if seat.progress < behind]:
            for seat in stuck:
                seat.stalled = True
            return [Recall(seat.rank) for seat in stuck]
        idle = [seat for seat in self.seats if not seat.queue and self._lightest([seat])]
        for seat in crowded if idle else ():
            for job, weight in itertools.islice(seat.queue.items(), max(1, seat.claimed), None):
                # A quick task's turn comes sooner than it could be moved, if there is other work to do.
                if (weight == HEAVY or not other_work) and self._suitable(job, idle):
                    # From everyone, so that the oldest tasks are the next to start.
                    return [Recall(seat.rank) for seat in crowded]
        return []

    def _deal(self) -> list[Instruction]:
        sends: list[Instruction] = []
        for job in sorted(self._choosy, key=lambda job: job.order):
            if seat := self._lightest(self._suitable(job, self.seats), pinned=job.rank is not None):
                self._choosy.remove(job)
                sends.append(self._send(seat, job))
        while self._backlog and (seat := self._lightest(self.seats)):
            sends.append(self._send(seat, heapq.heappop(self._backlog)[1]))
        return sends

    def _suitable(self, job: Job, seats: list[Seat]) -> list[Seat]:
        if job.rank is not None:
            return [seat for seat in seats if seat.rank == job.rank]
        if job.avoid is not None and any(s.device != job.avoid and _is_healthy(s) for s in self.seats):
            return [seat for seat in seats if seat.device != job.avoid]
        if job.avoid_rank is not None and any(s.rank != job.avoid_rank and _is_healthy(s) for s in self.seats):
            return [seat for seat in seats if seat.rank != job.avoid_rank]
        return seats

    def _lightest(self, seats: list[Seat], pinned: bool = False) -> Seat | None:
        best, least = None, CAPACITY - 1
        for seat in seats:
            if (
                seat.load <= least
                and (best is None or seat.load < least or seat.last_dealt < best.last_dealt)
                and seat.state is State.READY
                and not seat.stalled
                and (pinned or seat.exhaustions < EXHAUSTIONS_UNTIL_REST or self._may_try_again(seat))
                and (seat.finished + len(seat.queue) < self._lifetime or seat.residents)
            ):
                best, least = seat, seat.load
        return best

    def _may_try_again(self, seat: Seat) -> bool:
        """One task at a time, so that a rest that ended too soon costs one."""
        return not seat.queue and not (seat.resting and any(map(_is_healthy, self.seats)))

    def _send(self, seat: Seat, job: Job) -> Send:
        self._assign(seat, job)
        return Send(seat.rank, job)

    def _assign(self, seat: Seat, job: Job) -> None:
        if not seat.queue:
            seat.progress = self._finished_weight
        weight = seat.queue[job] = job.weight()
        seat.load += weight
        seat.last_dealt = self._serial()
