"""The scheduler's other driver: pretend workers, with books of their own to check the scheduler's against.

    Send -> unclaimed --claim--> claimed --start--> running --finish--> unreported --report--> ended

As with real tickets, the scheduler hears of none of this before `report`, and can take back only the unclaimed.
"""

import collections
import math

from gpupool._scheduler.model import CAPACITY, HEAVY, GiveUp, Job, Launch, Retire, Send, TakeBack
from gpupool._scheduler.scheduler import Scheduler

QUICK, SLOW = 1e-5, 1.0
MOST_ROUNDS = 20


class Task(Job):
    def __init__(self, estimate, seconds, nbytes=0, retries=0, rank=None, resides=False):
        super().__init__(estimate, nbytes, retries)
        self.seconds, self.rank, self.resides = seconds, rank, resides
        self.number = self.starts = self.reruns = 0
        self.allowance = retries
        self.failed_on = self.outcome = None


class Worker:
    def __init__(self, rank, device):
        self.rank, self.device = rank, device
        self.unclaimed, self.unreported = [], []
        self.claimed = self.running = None
        self.ready = self.ending = self.stalled = False
        self.reported = self.streams = 0

    def held(self):
        """In the order sent."""
        return [*self.unreported, *filter(None, [self.running, self.claimed]), *self.unclaimed]


class Simulator:
    def __init__(self, devices, lifetime=None):
        self.scheduler = Scheduler(devices, lifetime)
        self.devices, self.lifetime = devices, lifetime or math.inf
        self.workers = {rank: Worker(rank, device) for rank, device in enumerate(devices)}
        self.out = set()
        # Tasks that the scheduler has not been given, for want of room.
        self.queue = collections.deque()
        self.unfinished = set()
        self.submitted = 0

    # What the caller does.

    def submit(self, task, at_once=False):
        self.submitted += 1
        task.number = self.submitted
        self.unfinished.add(task)
        if at_once:
            self._add(task)
        else:
            self.queue.append(task)
        return task

    def cancel(self, task):
        if task in self.queue:
            self.queue.remove(task)
        else:
            for worker in self.workers.values():
                if task in worker.unclaimed:
                    self._recall(worker)
            if any(task in worker.held() for worker in self.workers.values()):
                return
            self.scheduler.withdraw({task})
        self._end(task, "cancelled")

    def interrupt(self, worker):
        self._recall(worker)
        self.scheduler.stalled(worker.rank)
        worker.stalled = bool(worker.held())

    def close_stream(self, worker):
        worker.streams -= 1
        self._carry_out(self.scheduler.left(worker.rank))

    # What a worker does.

    def become_ready(self, worker):
        worker.ready = True
        self.scheduler.ready(worker.rank)

    def claim(self, worker):
        worker.claimed = worker.unclaimed.pop(0)

    def start(self, worker):
        task = worker.running = worker.claimed
        worker.claimed = None
        task.starts += 1
        assert task.starts == 1 + task.reruns, "a task started twice"

    def finish(self, worker):
        worker.unreported.append(worker.running)
        worker.running = None

    def report(self, worker, failed=False):
        task = worker.unreported.pop(0)
        worker.reported, worker.stalled = worker.reported + 1, False
        worker.streams += task.resides
        self._carry_out(self.scheduler.finished(worker.rank, task, task.seconds))
        if failed:
            self._fail_or_retry(worker, task)
        else:
            self._end(task, "done")

    def disconnect(self, worker):
        worker.ending = worker.ready
        self.scheduler.ending(worker.rank)

    def die(self, worker, final=False):
        while worker.unreported:
            self.report(worker)
        del self.workers[worker.rank]
        started = [worker.running] if worker.running else []
        instructions = self.scheduler.died(worker.rank, started, final)
        for task in started:
            self._fail_or_retry(worker, task)
        self._carry_out(instructions)

    def next_step(self, worker):
        """What a healthy worker does next, if anything."""
        if worker.ending:
            return self.die
        if not worker.ready:
            return self.become_ready
        if worker.running or worker.claimed:
            return self.finish if worker.running else self.start
        return self.claim if worker.unclaimed else None

    def work(self, worker):
        """Go through all that the worker holds, with no planning meanwhile. Returns whether there was anything."""
        moved = bool(worker.unreported)
        while self.workers.get(worker.rank) is worker and (step := self.next_step(worker)):
            step(worker)
            moved = True
        while worker.unreported:
            self.report(worker)
        return moved

    def drain(self):
        """With no more faults, until nothing moves."""
        self.settle()
        for _ in range(10_000):
            if not [worker for worker in list(self.workers.values()) if self.work(worker)]:
                return
            self.settle()
        raise AssertionError("the workers never come to rest")

    # What the dispatcher does.

    def settle(self):
        self._plan()
        if self.queue:
            while self.queue and (self.scheduler.room() or self.scheduler.is_broken()):
                self._add(self.queue.popleft())
            if not self.queue:
                self._plan()
        self._check()

    def _plan(self):
        for _ in range(MOST_ROUNDS + len(self.devices)):
            if not (instructions := self.scheduler.plan(more_to_come=bool(self.queue))):
                return
            self._carry_out(instructions)
        raise AssertionError("planning goes on for ever")

    def _add(self, task):
        if self._is_hopeless(task):
            self._end(task, "no worker")
        else:
            self._carry_out(self.scheduler.add(task))

    def _carry_out(self, instructions):
        for instruction in instructions:
            rank, worker = instruction.rank, self.workers.get(instruction.rank)
            match instruction:
                case Send(_, task):
                    assert self._takes_work(worker), "sent to a worker that takes nothing more"
                    assert self._suits(worker, task), "sent to the wrong rank, or to the device that it failed on"
                    worker.unclaimed.append(task)
                case TakeBack():
                    self._recall(worker)
                case Retire():
                    assert self._is_spent(worker), "retired early"
                    worker.ending = True
                case Launch():
                    assert worker is None and rank not in self.out
                    self.workers[rank] = Worker(rank, self.devices[rank])
                case GiveUp():
                    assert worker is None and rank not in self.out
                    self.out.add(rank)
                    hopeless = set(filter(self._is_hopeless, self.scheduler.waiting()))
                    self.scheduler.withdraw(hopeless)
                    for task in hopeless:
                        self._end(task, "no worker")

    def _recall(self, worker):
        tasks, worker.unclaimed = worker.unclaimed, []
        worker.stalled &= bool(worker.held())
        self.scheduler.recalled(worker.rank, tasks)

    def _fail_or_retry(self, worker, task):
        again = self.scheduler.retry(worker.rank, task)
        assert again == (task.reruns < task.allowance)
        if again:
            task.reruns, task.failed_on = task.reruns + 1, worker.device
        else:
            self._end(task, "failed")

    def _end(self, task, outcome):
        assert task.outcome is None, "a task ended twice"
        task.outcome = outcome
        self.unfinished.remove(task)

    # The rules.

    def _is_hopeless(self, task):
        return task.rank in self.out or len(self.out) == len(self.devices)

    def _takes_work(self, worker):
        has_time = worker.streams or worker.reported + len(worker.held()) < self.lifetime
        return worker.ready and not (worker.ending or worker.stalled) and has_time

    def _is_spent(self, worker):
        return worker.reported >= self.lifetime and not (worker.ending or worker.streams or worker.held())

    def _suits(self, worker, task):
        if task.rank is not None:
            return task.rank == worker.rank
        return worker.device != task.failed_on or all(
            device == task.failed_on or rank in self.out for rank, device in enumerate(self.devices)
        )

    def _check(self):
        waiting = self.scheduler.waiting()
        places, behind, idle = [*self.queue, *waiting], [], []
        for slot in self.scheduler.slots:
            worker = self.workers.get(slot.rank)
            held = worker.held() if worker else []
            assert list(slot.queue) == held
            assert len(held) <= slot.load == sum(slot.queue.values()) < CAPACITY + HEAVY
            if worker is None:
                assert slot.rank in self.out or not self.unfinished, "a rank has no worker, and there is work"
                continue
            assert not self._is_spent(worker), "a worker has outlived its time"
            places += held
            behind += held[max(1, len(held) - len(worker.unclaimed)) :]
            if not held and self._takes_work(worker):
                idle.append(worker)
        assert len(places) == len(self.unfinished) and set(places) == self.unfinished, "a task is lost or doubled"
        assert self.scheduler.is_idle() == (len(places) == len(self.queue))
        assert not (idle and self.queue), "a worker is idle, and has no room"
        for worker in idle:
            assert not any(self._suits(worker, task) for task in waiting + behind), "a task waits for no reason"
