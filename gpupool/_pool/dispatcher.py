"""Tasks, from the queue to their end: it tells the scheduler what happens, and does what that says.

All of it runs on the supervisor's thread.
"""

import collections
import time
from collections.abc import Iterable
from typing import NamedTuple, Protocol, cast

from gpupool._errors import BrokenPoolError
from gpupool._pool import error_messages
from gpupool._pool.task import OpenStream, Stage, Task, TaskSource
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import Done, Failed, Stop
from gpupool._scheduler.model import CAPACITY, GiveUp, Instruction, Launch, Retire, Send, State, TakeBack
from gpupool._scheduler.scheduler import EXHAUSTIONS_UNTIL_REST, Scheduler
from gpupool._warnings import warn_without_raising

# Seconds that a worker gets to exit, before it is killed.
EXIT_GRACE = 5.0
# How long to go on making tasks before looking for results again.
_FEEDING_SECONDS = 0.002
# How long a worker on another machine gets to say which tasks it has started, where that decides their fate.
_RECALL_PATIENCE = 2.0
_LONG_QUEUE = 16
_WORTH_A_WRITE = 1 << 20


class Workers(Protocol):
    links: dict[int, WorkerHandle]

    def launch(self, rank: int) -> None: ...

    def give_up(self, rank: int) -> None: ...


class Cause(NamedTuple):
    reason: str
    traceback: str


class Dispatcher:
    def __init__(self, scheduler: Scheduler, workers: Workers, task_timeout: float | None) -> None:
        self.scheduler, self._workers, self.timeout = scheduler, workers, task_timeout
        self.links = workers.links
        self.queue: collections.deque[Task | TaskSource] = collections.deque()
        self.at_once: collections.deque[Task] = collections.deque()
        self.causes: dict[int, Cause] = {}
        # Bytes of the snapshots that have left the queue, for the warning about those still in it.
        self.dequeued_bytes = 0
        self.broken: Cause | None = None
        self.closing = False
        self.terminated = False

    def is_idle(self) -> bool:
        busy = any(link.downloads.waiting or link.residents for link in self.links.values())
        return not (busy or self.queue or self.at_once) and self.scheduler.is_idle()

    def is_well_ahead(self) -> bool:
        """Whether every worker has a long queue, which only quick tasks make."""
        return all(len(slot.queue) >= _LONG_QUEUE and slot.load >= CAPACITY // 2 for slot in self.scheduler.slots)

    def awaits_one_within(self, seconds: float) -> bool:
        """Whether just one task is out, of a kind that takes less than that."""
        busy = [slot.queue for slot in self.scheduler.slots if slot.queue]
        return len(busy) == 1 and len(busy[0]) == 1 and (next(iter(busy[0])).estimate.seconds or seconds) < seconds

    def broken_error(self) -> BrokenPoolError:
        assert self.broken is not None
        return error_messages.broken(*self.broken)

    # On the way out.

    def enqueue(self, work: Task | TaskSource) -> None:
        if self.broken:
            work.fail(self.broken_error())
        else:
            self.queue.append(work)

    def dispatch(self) -> bool:
        """Fill the workers' queues. Returns whether there is more to do right away."""
        scheduler, queue = self.scheduler, self.queue
        if self.closing:
            for resident in self.residents():
                resident.stop(RuntimeError("the pool was shut down before this stream had ended"))
        while self.at_once:
            if not (urgent := self.at_once.popleft()).is_over:
                self._schedule(urgent)
        self._plan()
        if not queue:
            return bool(self.at_once)
        until = time.perf_counter() + _FEEDING_SECONDS
        while queue and ((slot := scheduler.room()) or queue[0].is_over):
            if (task := self._next_task()) is None:
                pass
            elif slot and task.rank is None:
                task.stage = Stage.SCHEDULED
                scheduler.add_to(slot, task)
                self._send(self.links[slot.rank], task)
            else:
                self._schedule(task)
            if time.perf_counter() > until:
                return True
        if not queue:
            self._plan()
        return bool(self.at_once)

    def add_at_once(self, task: Task) -> None:
        """Ahead of the queue: its place in line was taken when its stream began."""
        self.at_once.append(task)

    def _schedule(self, task: Task) -> None:
        task.stage = Stage.SCHEDULED
        if task.rank is not None and self.scheduler.slots[task.rank].state is State.OUT:
            task.fail(self._out_of_service(task.rank))
        else:
            self.carry_out(self.scheduler.add(task))

    def residents(self) -> list[OpenStream]:
        return [resident for link in self.links.values() for resident in link.residents]

    def move_out(self, rank: int, resident: OpenStream) -> None:
        if (link := self.links.get(rank)) and link.residents.pop(resident, None) is not None:
            self.carry_out(self.scheduler.left(rank))

    def _next_task(self) -> Task | None:
        head = self.queue[0]
        if isinstance(head, Task):
            self.queue.popleft()
            self.dequeued_bytes += head.queued_bytes
            return None if head.is_over else head
        task = None if head.is_over else head.take()
        if head.is_over:
            self.queue.popleft()
        return task

    def _plan(self) -> None:
        while instructions := self.scheduler.plan(more_to_come=bool(self.queue)):
            self.carry_out(instructions)

    def carry_out(self, instructions: Iterable[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Send(rank, job):
                    self._send(self.links[rank], cast(Task, job))
                case TakeBack(rank):
                    self.recall(self.links[rank], patience=0)
                case Launch(rank) if not (self.closing and self.is_idle()) and not self.terminated:
                    self._workers.launch(rank)
                case Retire(rank):
                    self.dismiss(self.links[rank], EXIT_GRACE)
                case GiveUp(rank):
                    self._give_up(rank)

    def _send(self, link: WorkerHandle, task: Task) -> None:
        link.send(task)
        if task.nbytes > _WORTH_A_WRITE:
            link.flush()
        if self.timeout and link.check_at is None:
            link.check_at = time.perf_counter() + self.timeout

    def recall(self, link: WorkerHandle, patience: float = _RECALL_PATIENCE) -> None:
        self.scheduler.recalled(link.rank, link.recall(patience))

    # On the way back.

    def on_ready(self, link: WorkerHandle) -> None:
        self.scheduler.ready(link.rank)
        if link.kill_at is not None:
            self.scheduler.ending(link.rank)

    def on_done(self, link: WorkerHandle, done: Done) -> None:
        task = link.finish(done)
        if instructions := self.scheduler.finished(link.rank, task, done.seconds):
            self.carry_out(instructions)
        link.counters.record(done)
        if done.out_of_memory or self.scheduler.slots[link.rank].exhaustions:
            self._weigh_memory(link, done.out_of_memory)
        wanted = not task.is_over
        if task.resides:
            link.residents[cast(OpenStream, task.receiver)] = task.call.origin.name
            cast(OpenStream, task.receiver).moved_in(link.rank)
        if done.ticket == link.stopping:
            stack = error_messages.stack_from(link.process.take_dumps())
            if link.overdue:
                self.fail_or_retry(link, task, self.timed_out(link, task, stack))
            wanted, link.stopping, link.overdue = False, 0, False
            if self.scheduler.slots[link.rank].state is State.READY:
                link.kill_at = None
        elif done.out_of_memory and self._retry(link, task):
            wanted = False
        if done.is_downloading:
            link.downloads.add((task if wanted else None, done))
            self.check_downloads(link)
        elif wanted:
            task.end(link.arrivals.results(task, done.outcomes))
        else:
            link.arrivals.discard(done)

    def _weigh_memory(self, link: WorkerHandle, out_of_memory: bool) -> None:
        if (seconds := self.scheduler.exhausted(link.rank, out_of_memory)) is None:
            return
        self.recall(link)
        link.rest_until = time.perf_counter() + seconds
        if self.scheduler.slots[link.rank].exhaustions == EXHAUSTIONS_UNTIL_REST:
            warn_without_raising(
                f"tasks keep running out of memory on {link.device} (worker {link.rank}), which another program may "
                "have filled. It is rested, and given one task now and then, so that it does not fail the whole "
                "queue. Pass retries= to have such tasks run elsewhere."
            )

    def on_failed(self, link: WorkerHandle, failed: Failed) -> None:
        task = link.tasks[failed.ticket]
        results = link.arrivals.results(task, [failed.outcome])
        if link.stopping != failed.ticket:
            task.end(results)

    def check_downloads(self, link: WorkerHandle) -> None:
        for task, done in link.downloads.take_finished():
            if task is None:
                link.arrivals.discard(done)
            else:
                task.end(link.arrivals.results(task, done.outcomes))

    # Failures.

    def _retry(self, link: WorkerHandle, task: Task) -> bool:
        if task.is_over or self.terminated or not self.scheduler.retry(link.rank, task):
            return False
        task.attempts, task.whereabouts = task.attempts + 1, None
        if retried := getattr(task.receiver, "retried", None):
            retried()
        return True

    def fail_or_retry(self, link: WorkerHandle, task: Task, error: BaseException) -> None:
        if not self._retry(link, task):
            task.fail(error)

    def timed_out(self, link: WorkerHandle, task: Task, stack: str) -> BaseException:
        return error_messages.timed_out(task, link.device, self.timeout or 0.0, stack)

    def on_disconnect(self, link: WorkerHandle) -> None:
        self.scheduler.ending(link.rank)
        link.process.kill()

    def dismiss(self, link: WorkerHandle, grace: float) -> None:
        self.scheduler.ending(link.rank)
        link.channel.put(Stop())
        link.kill_after(grace)

    def on_launch_failure(self, rank: int, reason: str) -> None:
        self.causes[rank] = Cause(reason, "")
        self.carry_out(self.scheduler.died(rank, (), final=True))

    def _give_up(self, rank: int) -> None:
        device, cause = self.scheduler.slots[rank].device, self.causes[rank]
        self._workers.give_up(rank)
        if self.scheduler.is_broken():
            self.abandon(f"on {device}, {cause.reason}", cause.traceback)
            return
        pinned = [task for task in cast(list[Task], self.scheduler.waiting()) if task.rank == rank]
        self.scheduler.withdraw(set(pinned))
        for task in pinned:
            task.fail(self._out_of_service(rank))
        if not self.terminated:
            warn_without_raising(
                f"gpupool's worker {rank}, on {device}, is out of service, and the others go on: "
                f"{cause.reason}\n{cause.traceback}".rstrip()
            )

    def _out_of_service(self, rank: int) -> BaseException:
        return error_messages.out_of_service(rank, self.scheduler.slots[rank].device, *self.causes[rank])

    def abandon(self, reason: str, traceback: str) -> None:
        """Fail all that is unfinished, and all that comes later."""
        self.broken = Cause(reason, traceback)
        waiting = cast(list[Task], self.scheduler.waiting())
        self.scheduler.withdraw(set(waiting))
        for link in self.links.values():
            waiting += [*link.tasks.values(), *(task for task, _ in link.downloads.waiting if task is not None)]
        for resident in self.residents():
            resident.evict(self.broken_error())
        for work in [*waiting, *self.queue, *self.at_once]:
            work.fail(self.broken_error())
        self.queue.clear()
        self.at_once.clear()
