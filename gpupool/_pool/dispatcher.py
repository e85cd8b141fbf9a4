"""Tasks, from the queue to their end: it tells the scheduler what happens, and does what that says.

All of it runs on the supervisor's thread.
"""

import bisect
import collections
import functools
import itertools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import NamedTuple, Protocol, cast

from gpupool._errors import BrokenPoolError
from gpupool._pool import error_messages
from gpupool._pool.errands.delivery import Delivery
from gpupool._pool.errands.threads import Errands
from gpupool._pool.groups.driver import GroupDriver
from gpupool._pool.groups.job import Member, call_behind
from gpupool._pool.shut_out import PATIENCE, ShutOut
from gpupool._pool.task import CANCELLED, QUEUED, SCHEDULED, OpenStream, ResultReceiver, Task, TaskSource
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import Done, Failed, Setup
from gpupool._scheduler import events as ev
from gpupool._scheduler.groups import GroupScheduler
from gpupool._scheduler.lifecycle import EXIT_GRACE, NEVER
from gpupool._scheduler.model import CAPACITY, HEAVY, OUT, Instruction, Refuse, Retire, Send, TakeBack, Wake
from gpupool._scheduler.ordering import NOTHING
from gpupool._warnings import warn_without_raising

# How long to go on making tasks before looking for results again.
_DISPATCH_SECONDS = 0.002
# How long a worker on another machine gets to say which tasks it has started, where that decides their fate.
_TAKE_BACK_PATIENCE = 2.0
# The least grace, if killing a worker could lose the result of an earlier task.
_SECONDS_TO_DOWNLOAD = 2.0
_LONG_QUEUE = 16
# How long a map keeps its place at the head of the queue while its next item is being pickled.
_STARVED_PATIENCE = 0.02
# A task of more bytes than this is written at once, and not with the others at the end of the turn.
_WORTH_A_WRITE = 1 << 20


class Lifecycles(Protocol):
    """Where the dispatcher reports what bears on a worker's life. `LifecycleDriver` is that."""

    def report(self, worker: WorkerHandle, event: ev.Event) -> None: ...

    def on_task_end(self, worker: WorkerHandle, task: Task, done: Done) -> None: ...

    def wake(self, rank: int) -> None: ...


class Cause(NamedTuple):
    """Why a rank is out of service, or the pool broken."""

    reason: str
    traceback: str


def everything(receiver: ResultReceiver) -> bool:
    """For `Dispatcher.cancel`, to choose every task."""
    return True


def _is_chosen(chosen: Callable[[ResultReceiver], bool], receiver: ResultReceiver) -> bool:
    return chosen(call_behind(receiver))


class Dispatcher:
    """Holds the pool's queue of work, and sends, completes, retries and cancels its tasks."""

    # Assigned by the supervisor, since each of the two calls the other.
    lifecycles: Lifecycles

    def __init__(
        self,
        scheduler: GroupScheduler,
        workers: dict[int, WorkerHandle],
        errands: Errands,
        delivery: Delivery,
        setups: list[Setup],
    ) -> None:
        """`workers` is the supervisor's, by rank, and is only read here."""
        self.scheduler = scheduler
        self._workers = workers
        self._errands = errands
        self._delivery = delivery
        self.groups = GroupDriver(scheduler, self, errands, setups)
        # Work that the scheduler has not been given, for want of room, by priority; and tasks that skip that wait.
        self._queue: collections.deque[Task | TaskSource] = collections.deque()
        self._urgent: collections.deque[Task] = collections.deque()
        # How many starved maps at the head of the queue were passed over last time, and when the next will be.
        self._passed = 0
        self.deadline = NEVER
        # Whether there is work with options, in the queue or past it, and how much is in the queue.
        self._is_ordering = False
        self._queued_with_options = 0
        self._shut_out = ShutOut()
        self._out_of_service: dict[int, Cause] = {}
        # Bytes of the arguments that have left the queue, for the warning about those still in it.
        self.dequeued_bytes = 0
        self.broken: Cause | None = None
        self.closing = False
        self.terminated = False

    # Questions.

    def is_idle(self) -> bool:
        busy = any(worker.downloads.waiting or worker.open_streams for worker in self._workers.values())
        return not (busy or self._queue or self._urgent) and self.scheduler.is_idle()

    def needs_workers(self) -> bool:
        return not self.terminated and not (self.closing and self.is_idle())

    def count_queued(self) -> int:
        """How many tasks the scheduler has yet to be given, up to one for each rank. A map counts as that many."""
        most = len(self.scheduler.slots)
        live = itertools.islice((work for work in self._queue if not work.is_over), most)
        return min(most, sum(1 if isinstance(work, Task) else most for work in live))

    def is_well_ahead(self) -> bool:
        """Whether every worker has a long queue, which only quick tasks make."""
        return all(len(slot.queue) >= _LONG_QUEUE and slot.load >= CAPACITY // 2 for slot in self.scheduler.slots)

    def awaits_one_within(self, seconds: float) -> bool:
        """Whether just one task is out, of a kind that takes less than that."""
        busy = [slot.queue for slot in self.scheduler.slots if slot.queue]
        if len(busy) != 1 or len(busy[0]) != 1:
            return False
        (task,) = busy[0]
        return cast(Task, task).is_worth_busy_waiting and (task.estimate.seconds or seconds) < seconds

    def broken_error(self) -> BrokenPoolError:
        assert self.broken is not None
        return error_messages.broken(*self.broken)

    # On the way out.

    def enqueue(self, work: Task | TaskSource) -> None:
        if self.broken:
            work.fail(self.broken_error())
        elif work.is_plain and not self._is_ordering:
            self._queue.append(work)
        else:
            self._is_ordering = True
            self._queued_with_options += not work.is_plain
            bisect.insort(self._queue, work, key=lambda work: -work.priority)

    def dispatch(self) -> bool:
        """Fill the workers' queues. Returns whether there is more to do right away."""
        scheduler = self.scheduler
        queue = self._queue
        if self.closing:
            for stream in self._open_streams():
                stream.stop(RuntimeError("the pool was shut down before this stream had ended"))
        while self._urgent:
            urgent = self._urgent.popleft()
            if not urgent.is_over:
                self._schedule(urgent)
        self._passed = 0
        self.deadline = NEVER
        if self._is_ordering:
            return self._dispatch_in_order()
        self._plan()
        if not queue:
            return bool(self._urgent)
        until = time.perf_counter() + _DISPATCH_SECONDS
        while len(queue) > self._passed and ((slot := scheduler.room()) or queue[self._passed].is_over):
            if (task := self._next_task()) is None:
                if self.deadline < NEVER:
                    break
            elif slot and task.rank is None:
                task.stage = SCHEDULED
                scheduler.add_to(slot, task)
                self._send(self._workers[slot.rank], task)
            else:
                self._schedule_with_peers(task)
            if time.perf_counter() > until:
                return True
        if len(queue) == self._passed:
            self._plan()
        return bool(self._urgent)

    def _dispatch_in_order(self) -> bool:
        """The scheduler has to see each task before it can say where that goes, so it is given a few at a time."""
        scheduler = self.scheduler
        until = time.perf_counter() + _DISPATCH_SECONDS
        self.groups.advance()
        while True:
            head = self._head()
            while instructions := scheduler.plan_in_order(NOTHING if head is None else head.priority):
                self._carry_out(instructions)
            is_starved = self.deadline < NEVER
            if head is None or is_starved or not (scheduler.has_room or head.is_over):
                break
            if time.perf_counter() > until:
                return True
            self._hand_over_some()
        shut_out = cast(list[Task], scheduler.shut_out)
        if hopeless := self._shut_out.hopeless(shut_out, self._workers.values()):
            scheduler.withdraw(set(hopeless))
            for task in hopeless:
                task.fail(error_messages.shut_out(task, PATIENCE))
        self.deadline = min(self.deadline, self._shut_out.deadline, self.groups.deadline())
        self._is_ordering = bool(self._queued_with_options) or not scheduler.is_plain()
        return bool(self._urgent or hopeless)

    def _head(self) -> Task | TaskSource | None:
        return self._queue[self._passed] if len(self._queue) > self._passed else None

    def _hand_over_some(self) -> None:
        weight = 0
        while weight < HEAVY and self.deadline == NEVER and (head := self._head()) is not None:
            length = len(self._queue)
            task = self._next_task()
            if len(self._queue) < length and not head.is_plain:
                self._queued_with_options -= 1
            if task is not None:
                self._schedule_with_peers(task)
            weight += 1 if task is None else task.weight()

    def add_urgent(self, task: Task) -> None:
        """Ahead of the queue: its place in line was taken when its stream began."""
        self._urgent.append(task)

    def _schedule_with_peers(self, task: Task) -> None:
        """The ranks of a `run_all` may wait for each other, so nothing may come between them and leave some here."""
        self._schedule(task)
        while task.rank is not None and isinstance(head := self._head(), Task) and head.receiver is task.receiver:
            if peer := self._next_task():
                self._schedule(peer)

    def _schedule(self, task: Task) -> None:
        task.stage = SCHEDULED
        if task.rank is not None and self.scheduler.slots[task.rank].state is OUT:
            task.fail(self._out_of_service_error(task.rank))
        elif self._is_ordering:
            self.scheduler.hold(task)
        else:
            self._carry_out(self.scheduler.add(task))

    def _open_streams(self) -> list[OpenStream]:
        return [stream for worker in self._workers.values() for stream in worker.open_streams]

    def close_stream(self, rank: int, stream: OpenStream) -> None:
        if (worker := self._workers.get(rank)) and worker.open_streams.pop(stream, None) is not None:
            self._errands.let_go(stream)
            self._carry_out(self.scheduler.stream_closed(rank))

    def _next_task(self) -> Task | None:
        head = self._queue[self._passed]
        if isinstance(head, Task):
            del self._queue[self._passed]
            self.dequeued_bytes += head.queued_bytes
            return None if head.is_over else head
        task = None if head.is_over else head.take()
        if head.is_over:
            del self._queue[self._passed]
        elif task is None and (since := head.starved_since) is not None:
            if time.perf_counter() < since + _STARVED_PATIENCE:
                self.deadline = since + _STARVED_PATIENCE
            else:
                self._passed += 1
        return task

    def _plan(self) -> None:
        while instructions := self.scheduler.plan(more_to_come=len(self._queue) > self._passed):
            self._carry_out(instructions)

    def _carry_out(self, instructions: Iterable[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Send(rank, task):
                    self._send(self._workers[rank], cast(Task, task))
                    if task.timeout is not None:
                        self.lifecycles.report(self._workers[rank], ev.MayBeWorking(task.timeout))
                case TakeBack(rank):
                    self.take_back(self._workers[rank], patience=0)
                case Wake(rank):
                    self.lifecycles.wake(rank)
                case Retire(rank):
                    self.lifecycles.report(self._workers[rank], ev.Dismiss(EXIT_GRACE))
                case Refuse(group):
                    cast(Task, group).fail(self._too_few_workers_error(cast(Task, group)))
                case _:
                    self.groups.carry_out(instruction)

    def _send(self, worker: WorkerHandle, task: Task) -> None:
        worker.send(task)
        if task.nbytes > _WORTH_A_WRITE:
            worker.flush()
        if worker.lifecycle.needs_time_check:
            self.lifecycles.report(worker, ev.MayBeWorking())

    def take_back(self, worker: WorkerHandle, patience: float = _TAKE_BACK_PATIENCE) -> None:
        self.scheduler.taken_back(worker.rank, worker.take_back(patience))

    # On the way back.

    def on_done(self, worker: WorkerHandle, done: Done) -> None:
        if done.borrowed:
            worker.lend(done)
        if done.is_computing:
            worker.computing.add(done)
        if worker.computing.waiting:
            self.check_counts(worker)
        if not done.is_computing:
            self._finish(worker, done)

    def _finish(self, worker: WorkerHandle, done: Done) -> None:
        task = worker.tasks.pop(done.ticket)
        if instructions := self.scheduler.finished(worker.rank, task, done.seconds):
            self._carry_out(instructions)
        worker.counters.record(done)
        if task.opens_stream:
            stream = cast(OpenStream, task.receiver)
            worker.open_streams[stream] = task.call.origin.name
            stream.opened_on(worker.rank)
        attempts = task.attempts
        if done.out_of_memory or worker.lifecycle.follows_tasks:
            self.lifecycles.on_task_end(worker, task, done)
        # A task that has been failed, or is to run again, has no use for this result.
        wanted = not task.is_over and task.attempts == attempts
        if done.is_downloading:
            worker.downloads.add((task if wanted else None, done))
            self._check_downloads(worker)
        elif wanted:
            self._delivery.deliver(worker, task, done.outcomes)
        else:
            worker.reader.discard(done.outcomes)

    def on_failed(self, worker: WorkerHandle, failed: Failed) -> None:
        if failed.ticket in worker.lifecycle.stopping:
            worker.reader.discard([failed.outcome])
        else:
            self._delivery.deliver(worker, worker.tasks[failed.ticket], [failed.outcome])

    def check_counts(self, worker: WorkerHandle) -> None:
        """Go on with the tasks whose kernels or downloads the worker's GPU has counted."""
        for done in worker.computing.take_finished():
            self._finish(worker, done)
        self._check_downloads(worker)

    def _check_downloads(self, worker: WorkerHandle) -> None:
        for task, done in worker.downloads.take_finished():
            if task is None:
                worker.reader.discard(done.outcomes)
            else:
                self._delivery.deliver(worker, task, done.outcomes)

    # Cancelling.

    def withdraw(self, task: Task) -> bool:
        """Cancel `task` unless it has started. Returns whether it is cancelled."""
        if task.stage is SCHEDULED and not task.is_running():
            for worker in self._workers.values():
                if task.was_sent_to(worker.process.status_page):
                    self.take_back(worker)
            if task.sent_to is None:
                self.scheduler.withdraw({task})
                task.cancel()
        elif task.stage is QUEUED:
            task.cancel()
        return task.stage is CANCELLED

    def interrupt(self, task: Task, grace: float) -> bool:
        """Cancel this one task, or have it stop. Returns False if it is too late for either."""
        if task.is_over:
            return False
        task.retries = 0
        if (was_running := self.groups.interrupt(task, grace)) is not None:
            return was_running
        worker = next((one for one in self._workers.values() if task in one.tasks.values()), None)
        if worker is not None:
            self.take_back(worker)
        if task.sent_to is None:
            self._end_waiting([task])
            return True
        ticket = worker and next((one for one in worker.running_tickets() if worker.tasks[one] is task), 0)
        if worker is None or not ticket:
            return False
        if len(worker.tasks) > 1 or worker.downloads.waiting:
            grace = max(grace, _SECONDS_TO_DOWNLOAD)
        self.lifecycles.report(worker, ev.Interrupt(ticket, grace, is_awaited=True))
        return True

    def cancel(self, chosen: Callable[[ResultReceiver], bool], grace: float | None = None) -> None:
        """Cancel the chosen tasks that have not started. With a `grace`, stop those that have."""
        chosen = functools.partial(_is_chosen, chosen)
        for worker in self._workers.values():
            if any(chosen(task.receiver) for task in worker.tasks.values()):
                self.take_back(worker)
        self._cancel_waiting(chosen, retries_too=grace is not None or self.terminated)
        if grace is not None:
            self._delivery.hurry(chosen)
            self._forbid_retries(chosen)
            for worker in self._workers.values():
                for ticket in worker.running_tickets():
                    if chosen(worker.tasks[ticket].receiver):
                        self.lifecycles.report(worker, ev.Interrupt(ticket, grace))
        for stream in filter(chosen, self._open_streams()):
            stream.stop(CancelledError())

    def _forbid_retries(self, chosen: Callable[[ResultReceiver], bool]) -> None:
        """A task that has stopped running may yet turn out to have failed, or lose its download."""
        self.groups.forbid_retries(chosen)
        for worker in self._workers.values():
            for task in (worker.tasks | worker.downloading_tasks()).values():
                if chosen(task.receiver):
                    task.retries = 0

    def _cancel_waiting(self, chosen: Callable[[ResultReceiver], bool], retries_too: bool) -> None:
        self._end_waiting(
            [one for one in self._waiting() if chosen(one.receiver) and (retries_too or not one.has_begun)]
        )
        for work in [*self._queue, *self._urgent]:
            if chosen(work.receiver):
                work.cancel()

    def _end_waiting(self, waiting: list[Task]) -> None:
        """To its user, a task that waits for a retry is running, as is a rank of a group that has started."""
        self.scheduler.withdraw(set(waiting))
        for task in waiting:
            if task.has_begun:
                device = task.avoid_device if task.rank is None else self.scheduler.slots[task.rank].device
                task.fail(error_messages.interrupted(task, device or ""))
            else:
                task.cancel()

    def _waiting(self) -> list[Task]:
        return cast(list[Task], self.scheduler.waiting())

    def terminate(self, kill: bool) -> None:
        self.closing = self.terminated = True
        self.cancel(everything)
        for worker in self._workers.values():
            self.lifecycles.report(worker, ev.Terminate(kill))

    # Failures.

    def retry(self, rank: int, task: Task) -> bool:
        """`task` has failed on `rank`. Returns whether it will run again."""
        if isinstance(task, Member):  # only its whole group can
            task.is_worth_retrying = True
        if task.is_over or self.terminated or not self.scheduler.retry(rank, task):
            return False
        task.attempts += 1
        task.sent_to = None
        task.receiver.retried()
        return True

    def rerun(self, task: Task) -> None:
        """It was lost through what may have been another task's fault, so this costs it no retry."""
        task.must_run_alone = True
        task.sent_to = None
        if not task.is_over and task.action is None:  # a feature does its own work again
            self.scheduler.put_back(task)
            task.attempts += 1
            task.receiver.retried()
        else:
            task.cancel()

    def fail_or_retry(self, rank: int, task: Task, error: BaseException) -> None:
        if self.retry(rank, task):
            task.end_log_with(error)
        else:
            task.fail(error)

    def give_up(self, rank: int, cause: Cause) -> None:
        """The rank is out of service. Fail what only it could run, or everything if it was the last."""
        self._out_of_service[rank] = cause
        device = self.scheduler.slots[rank].device
        if self.scheduler.is_broken():
            self.abandon(f"on {device}, {cause.reason}", cause.traceback)
            return
        stranded = [task for task in self._waiting() if task.rank == rank]
        self.scheduler.withdraw(set(stranded))
        for task in stranded:
            task.fail(self._too_few_workers_error(task) if task.is_member else self._out_of_service_error(rank))
        if not self.terminated:
            warn_without_raising(
                f"gpupool's worker {rank}, on {device}, is out of service, and the others go on: "
                f"{cause.reason}\n{cause.traceback}".rstrip()
            )

    def _out_of_service_error(self, rank: int) -> BaseException:
        return error_messages.out_of_service(rank, self.scheduler.slots[rank].device, *self._out_of_service[rank])

    def _too_few_workers_error(self, task: Task) -> BaseException:
        rank, cause = next(reversed(self._out_of_service.items()))
        slots = self.scheduler.slots
        left = len(slots) - len(self._out_of_service)
        return error_messages.too_few_workers(task, left, rank, slots[rank].device, *cause)

    def abandon(self, reason: str, traceback: str) -> None:
        """Fail all that is unfinished, and all that comes later."""
        self.broken = Cause(reason, traceback)
        waiting = self._waiting()
        self.scheduler.withdraw(set(waiting))
        for worker in self._workers.values():
            waiting += [*worker.tasks.values(), *worker.downloading_tasks().values()]
        for stream in self._open_streams():
            stream.lose_worker(self.broken_error())
        for work in [*waiting, *self.groups.running(), *self._queue, *self._urgent]:
            work.fail(self.broken_error())
        self._queue.clear()
        self._urgent.clear()
