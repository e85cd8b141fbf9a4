"""Tasks, from the queue to their end: it tells the scheduler what happens, and does what that says.

All of it runs on the supervisor's thread.
"""

import collections
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import NamedTuple, Protocol, cast

from gpupool._common.errors import BrokenPoolError
from gpupool._common.messages import Done, Failed, Poisoned, StartFailed, Stop
from gpupool._parent import failures, notices
from gpupool._parent.core.model import GiveUp, Instruction, Launch, Recall, Retire, Send, State
from gpupool._parent.core.scheduler import Scheduler
from gpupool._parent.link import Link
from gpupool._parent.task import Feed, Resident, Sink, Stage, Task

# Seconds that a worker gets before it is killed: to stop a task that is overdue, and to exit.
OVERDUE_GRACE = 0.5
EXIT_GRACE = 5.0
# How long to go on making tasks before looking for results again.
_FEEDING_SECONDS = 0.002
_LONG_QUEUE = 16
_WORTH_A_WRITE = 1 << 20


class Workers(Protocol):
    links: dict[int, Link]

    def launch(self, rank: int) -> None: ...

    def give_up(self, rank: int) -> None: ...


class _Cause(NamedTuple):
    reason: str
    traceback: str


class Dispatcher:
    def __init__(self, scheduler: Scheduler, workers: Workers, task_timeout: float | None) -> None:
        self._scheduler, self._workers, self._timeout = scheduler, workers, task_timeout
        self._links = workers.links
        self._queue: collections.deque[Task | Feed] = collections.deque()
        self._at_once: collections.deque[Task] = collections.deque()
        self._causes: dict[int, _Cause] = {}
        # Bytes of the snapshots that have left the queue, for the warning about those still in it.
        self.dequeued_bytes = 0
        self.broken: _Cause | None = None
        self.closing = False
        self._terminated = False

    def is_idle(self) -> bool:
        busy = any(link.leaving or link.residents for link in self._links.values())
        return not (busy or self._queue or self._at_once) and self._scheduler.is_idle()

    def is_well_ahead(self) -> bool:
        """Whether every worker has a long queue, which only quick tasks make."""
        return all(len(link.tasks) >= _LONG_QUEUE for link in self._links.values())

    def broken_error(self) -> BrokenPoolError:
        assert self.broken is not None
        return failures.broken(*self.broken)

    # On the way out.

    def enqueue(self, work: Task | Feed) -> None:
        if self.broken:
            work.fail(self.broken_error())
        else:
            self._queue.append(work)

    def dispatch(self) -> bool:
        """Fill the workers' queues. Returns whether there is more to do right away."""
        scheduler, queue = self._scheduler, self._queue
        if self.closing:
            for resident in self._residents():
                resident.stop(RuntimeError("the pool was shut down before this stream had ended"))
        while self._at_once:
            if not (urgent := self._at_once.popleft()).is_over:
                self._schedule(urgent)
        self._plan()
        if not queue:
            return bool(self._at_once)
        until = time.monotonic() + _FEEDING_SECONDS
        while queue and (queue[0].is_over or scheduler.has_room()):
            if (task := self._next_task()) is not None:
                self._schedule(task)
            if time.monotonic() > until:
                return True
        if not queue:
            self._plan()
        return bool(self._at_once)

    def add_at_once(self, task: Task) -> None:
        """Ahead of the queue: its place in line was taken when its stream began."""
        self._at_once.append(task)

    def _schedule(self, task: Task) -> None:
        task.stage = Stage.SCHEDULED
        if task.rank is not None and self._scheduler.seats[task.rank].state is State.OUT:
            task.fail(self._out_of_service(task.rank))
        else:
            self._carry_out(self._scheduler.add(task))

    def _residents(self) -> list[Resident]:
        return [resident for link in self._links.values() for resident in link.residents]

    def move_out(self, rank: int, resident: Resident) -> None:
        if (link := self._links.get(rank)) and link.residents.pop(resident, None) is not None:
            self._carry_out(self._scheduler.left(rank))

    def _next_task(self) -> Task | None:
        head = self._queue[0]
        if isinstance(head, Task):
            self._queue.popleft()
            self.dequeued_bytes += head.queued_bytes
            return None if head.is_over else head
        task = None if head.is_over else head.take()
        if head.is_over:
            self._queue.popleft()
        return task

    def _plan(self) -> None:
        while instructions := self._scheduler.plan(more_to_come=bool(self._queue)):
            self._carry_out(instructions)

    def _carry_out(self, instructions: Iterable[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Send(rank, job):
                    link = self._links[rank]
                    link.send(cast(Task, job))
                    if job.nbytes > _WORTH_A_WRITE:
                        link.flush()
                    if self._timeout and link.check_at is None:
                        link.check_at = time.monotonic() + self._timeout
                case Recall(rank):
                    self._recall(self._links[rank])
                case Launch(rank) if not (self.closing and self.is_idle()) and not self._terminated:
                    self._workers.launch(rank)
                case Retire(rank):
                    self.dismiss(self._links[rank], EXIT_GRACE)
                case GiveUp(rank):
                    self._give_up(rank)

    def _recall(self, link: Link) -> None:
        self._scheduler.recalled(link.rank, link.recall())

    # On the way back.

    def on_ready(self, link: Link) -> None:
        self._scheduler.ready(link.rank)
        if link.kill_at is not None:
            self._scheduler.ending(link.rank)

    def on_done(self, link: Link, done: Done) -> None:
        task = link.finish(done)
        self._carry_out(self._scheduler.finished(link.rank, task, done.seconds))
        wanted = not task.is_over
        if task.resides:
            link.residents[cast(Resident, task.sink)] = task.call.origin.name
            cast(Resident, task.sink).moved_in(link.rank)
        if done.ticket == link.stopping:
            stack = failures.stack_from(link.process.board.take_dumps())
            if link.overdue:
                self._fail_or_retry(link, task, self._timed_out(link, task, stack))
            wanted, link.stopping, link.overdue = False, 0, False
            if self._scheduler.seats[link.rank].state is State.READY:
                link.kill_at = None
        elif done.out_of_memory and self._retry(link, task):
            wanted = False
        if done.leaving:
            link.leaving.append((task if wanted else None, done))
            self.on_landing(link)
        elif wanted:
            task.end(link.results(task, done.outcomes))
        else:
            link.discard(done)

    def on_failed(self, link: Link, failed: Failed) -> None:
        task = link.tasks[failed.ticket]
        results = link.results(task, [failed.outcome])
        if link.stopping != failed.ticket:
            task.end(results)

    def on_landing(self, link: Link) -> None:
        while landed := link.next_landed():
            task, done = landed
            if task is None:
                link.discard(done)
            else:
                task.end(link.results(task, done.outcomes))

    # Failures.

    def _retry(self, link: Link, task: Task) -> bool:
        if task.is_over or self._terminated or not self._scheduler.retry(link.rank, task):
            return False
        task.attempts, task.whereabouts = task.attempts + 1, None
        return True

    def _fail_or_retry(self, link: Link, task: Task, error: BaseException) -> None:
        if not self._retry(link, task):
            task.fail(error)

    def _timed_out(self, link: Link, task: Task, stack: str) -> BaseException:
        return failures.timed_out(task, link.device, self._timeout or 0.0, stack)

    def on_disconnect(self, link: Link) -> None:
        self._scheduler.ending(link.rank)
        link.process.kill()

    def on_death(self, link: Link) -> None:
        """Everything that the worker wrote has been read, and it is no longer among the links."""
        process, words = link.process, link.last_words
        stack = failures.stack_from(process.board.take_dumps())
        started = {ticket: task for ticket, task in link.tasks.items() if ticket <= process.board.started}
        for task in link.tasks.values():
            task.whereabouts = None
        if words is not None:
            cause = _Cause(words.summary, words.traceback)
        elif process.pid is None:
            cause = _Cause("the fork server died before it could start a worker", process.server_words)
        else:
            cause = _Cause(f"its worker {failures.ending_in_words(process.exitcode)}, time after time", stack)
        self._causes[link.rank] = cause
        instructions = self._scheduler.died(
            link.rank, started.values(), final=isinstance(words, StartFailed), served=process.board.batches > 0
        )
        lost = [(0, task) for task, _ in link.leaving if task is not None]
        for ticket, task in [*lost, *started.items()]:
            error: BaseException
            if self._terminated:
                error = failures.terminated(task, link.device)
            elif link.overdue and ticket == link.stopping:
                error = self._timed_out(link, task, stack)
            elif isinstance(words, Poisoned) and ticket:
                error = failures.poisoned(task, link.device, words)
            else:
                error = failures.crashed(task, link.device, process.exitcode, stack, leaving=not ticket)
            if task.sink in link.residents:  # it must not ask the next worker to close it
                task.sink.evict(error)
            self._fail_or_retry(link, task, error)
        for resident, name in link.residents.items():
            resident.evict(failures.lost_stream(name, link.device, process.exitcode))
        if self._terminated:
            self.cancel(lambda sink: True)
        self._carry_out(instructions)

    def on_launch_failure(self, rank: int, reason: str) -> None:
        self._causes[rank] = _Cause(reason, "")
        self._carry_out(self._scheduler.died(rank, (), final=True))

    def _give_up(self, rank: int) -> None:
        device, cause = self._scheduler.seats[rank].device, self._causes[rank]
        self._workers.give_up(rank)
        if self._scheduler.is_broken():
            self.abandon(f"on {device}, {cause.reason}", cause.traceback)
            return
        pinned = [task for task in cast(list[Task], self._scheduler.waiting()) if task.rank == rank]
        self._scheduler.withdraw(set(pinned))
        for task in pinned:
            task.fail(self._out_of_service(rank))
        if not self._terminated:
            notices.warn_aside(
                f"gpupool's worker {rank}, on {device}, is out of service, and the others go on: "
                f"{cause.reason}\n{cause.traceback}".rstrip()
            )

    def _out_of_service(self, rank: int) -> BaseException:
        return failures.out_of_service(rank, self._scheduler.seats[rank].device, *self._causes[rank])

    def abandon(self, reason: str, traceback: str) -> None:
        """Fail all that is unfinished, and all that comes later."""
        self.broken = _Cause(reason, traceback)
        waiting = cast(list[Task], self._scheduler.waiting())
        self._scheduler.withdraw(set(waiting))
        for link in self._links.values():
            waiting += [*link.tasks.values(), *(task for task, _ in link.leaving if task is not None)]
        for resident in self._residents():
            resident.evict(self.broken_error())
        for work in [*waiting, *self._queue, *self._at_once]:
            work.fail(self.broken_error())
        self._queue.clear()
        self._at_once.clear()

    # Stopping.

    def withdraw(self, task: Task) -> bool:
        """Cancel `task` unless it has started."""
        if task.stage is Stage.SCHEDULED and not task.is_running():
            for link in self._links.values():
                if task.whereabouts and task.whereabouts[0] is link.process.board:
                    self._recall(link)
            if task.whereabouts is None:
                self._scheduler.withdraw({task})
                task.cancel()
        elif task.stage is Stage.QUEUED:
            task.cancel()
        return task.stage is Stage.CANCELLED

    def cancel(self, chosen: Callable[[Sink], bool], grace: float | None = None) -> None:
        """Cancel the chosen tasks that have not started. With a `grace`, stop those that have."""
        for link in self._links.values():
            if any(chosen(task.sink) for task in link.tasks.values()):
                self._recall(link)
        stop = grace is not None or self._terminated
        waiting = cast(list[Task], self._scheduler.waiting())
        waiting = [task for task in waiting if chosen(task.sink) and (stop or not task.attempts)]
        self._scheduler.withdraw(set(waiting))
        for task in waiting:
            if task.attempts:
                task.fail(failures.interrupted(task, task.avoid or ""))
            task.cancel()
        for work in [*self._queue, *self._at_once]:
            if chosen(work.sink):
                work.cancel()
        for link in self._links.values() if grace is not None else ():
            # Only the last task claimed can still be running. The results of the others are on their way.
            for ticket, task in list(link.tasks.items())[-1:]:
                if chosen(task.sink):
                    self._stop(link, ticket, grace or 0.0)
                    task.fail(failures.interrupted(task, link.device))
        for resident in filter(chosen, self._residents()):
            resident.stop(CancelledError())

    def _stop(self, link: Link, ticket: int, grace: float) -> None:
        if link.stopping != ticket:
            link.stopping = link.process.board.stop = ticket
            link.overdue = False
            link.process.interrupt()
        self._scheduler.stalled(link.rank)
        self._doom(link, grace)

    def _doom(self, link: Link, grace: float) -> None:
        link.kill_at = min(link.kill_at or float("inf"), time.monotonic() + grace)

    def dismiss(self, link: Link, grace: float) -> None:
        self._scheduler.ending(link.rank)
        link.channel.put(Stop())
        self._doom(link, grace)

    def terminate(self, kill: bool) -> None:
        self.closing = self._terminated = True
        self.cancel(lambda sink: True)
        for link in self._links.values():
            self._scheduler.ending(link.rank)
            self._doom(link, EXIT_GRACE)
            if kill:
                link.process.kill()
            else:
                link.process.terminate()

    def watch_batches(self) -> None:
        """Batches start without our knowledge, so with a time limit their workers are looked at that often."""
        if self._timeout and self._scheduler.has_clients:
            for link in self._links.values():
                link.check_at = link.check_at or time.monotonic() + self._timeout

    def watch(self, link: Link, now: float) -> None:
        """One of the link's deadlines may have passed."""
        if link.kill_at is not None and link.kill_at <= now:
            link.kill_at = None
            self.on_disconnect(link)
        if link.check_at is None or link.check_at > now:
            return
        assert self._timeout is not None
        board = link.process.board
        ticket, since = board.started, board.since  # in this order, `since` is never older than the ticket
        if board.batches % 2 and now >= board.since + self._timeout:
            link.check_at = None
            self.on_disconnect(link)  # a batch has no one task to blame, so its worker goes
        elif ticket not in link.tasks or link.stopping:
            link.check_at = now + self._timeout if link.tasks else None
        elif now < since + self._timeout:
            link.check_at = min(now, since) + self._timeout
        else:
            self._recall(link)
            if next(reversed(link.tasks)) == ticket:
                self._stop(link, ticket, OVERDUE_GRACE)
                link.overdue = True
            link.check_at = now + self._timeout
