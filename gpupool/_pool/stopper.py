"""Cancelling tasks that wait and stopping those that run, on request or for time."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import cast

from gpupool._pool import error_messages
from gpupool._pool.dispatcher import EXIT_GRACE, Dispatcher
from gpupool._pool.task import ResultReceiver, Stage, Task
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import ADVANCE

# Seconds that an overdue task gets to stop, before its worker is killed.
_OVERDUE_GRACE = 0.5
# How long closing a stream lets a step that is running finish by itself.
STEP_PATIENCE = 1.0


class Stopper:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def withdraw(self, task: Task) -> bool:
        """Cancel `task` unless it has started."""
        if task.stage is Stage.SCHEDULED and not task.is_running():
            for link in self._dispatcher.links.values():
                if task.whereabouts and task.whereabouts[0] is link.process.status_page:
                    self._dispatcher.recall(link)
            if task.whereabouts is None:
                self._dispatcher.scheduler.withdraw({task})
                task.cancel()
        elif task.stage is Stage.QUEUED:
            task.cancel()
        return task.stage is Stage.CANCELLED

    def cancel(self, chosen: Callable[[ResultReceiver], bool], grace: float | None = None) -> None:
        """Cancel the chosen tasks that have not started. With a `grace`, stop those that have."""
        for link in self._dispatcher.links.values():
            if any(chosen(task.receiver) for task in link.tasks.values()):
                self._dispatcher.recall(link)
        stop = grace is not None or self._dispatcher.terminated
        waiting = cast(list[Task], self._dispatcher.scheduler.waiting())
        waiting = [task for task in waiting if chosen(task.receiver) and (stop or not task.attempts)]
        self._dispatcher.scheduler.withdraw(set(waiting))
        for task in waiting:
            if task.attempts:
                task.fail(error_messages.interrupted(task, task.avoid or ""))
            task.cancel()
        for work in [*self._dispatcher.queue, *self._dispatcher.at_once]:
            if chosen(work.receiver):
                work.cancel()
        for link in self._dispatcher.links.values() if grace is not None else ():
            # Only the last task claimed can still be running. The results of the others are on their way.
            for ticket, task in list(link.tasks.items())[-1:]:
                if chosen(task.receiver):
                    self._stop(link, ticket, grace or 0.0)
                    task.fail(error_messages.interrupted(task, link.device))
        for resident in filter(chosen, self._dispatcher.residents()):
            resident.stop(CancelledError())

    def _stop(self, link: WorkerHandle, ticket: int, grace: float) -> None:
        if link.stopping != ticket:
            link.stopping = link.process.status_page.stop = ticket
            link.overdue = False
            link.process.interrupt()
        self._dispatcher.scheduler.stalled(link.rank)
        link.kill_after(grace)

    def terminate(self, kill: bool) -> None:
        self._dispatcher.closing = self._dispatcher.terminated = True
        self.cancel(lambda receiver: True)
        for link in self._dispatcher.links.values():
            self._dispatcher.scheduler.ending(link.rank)
            link.kill_after(EXIT_GRACE)
            if kill:
                link.process.kill()
            else:
                link.process.terminate()

    def watch_streams(self) -> None:
        """At shutdown nobody will read a stream's next item, so its making is not waited for long."""
        for link in self._dispatcher.links.values() if self._dispatcher.closing else ():
            if link.residents and link.step_due is None:
                link.step_due = time.perf_counter() + STEP_PATIENCE

    def watch_batches(self) -> None:
        """Batches start without our knowledge, so with a time limit their workers are looked at that often."""
        if self._dispatcher.timeout and self._dispatcher.scheduler.has_clients:
            for link in self._dispatcher.links.values():
                link.check_at = link.check_at or time.perf_counter() + self._dispatcher.timeout

    def watch(self, link: WorkerHandle, now: float) -> None:
        """One of the link's deadlines may have passed."""
        if link.kill_at is not None and link.kill_at <= now:
            link.kill_at = None
            self._dispatcher.on_disconnect(link)
        if link.step_due is not None and link.step_due <= now:
            link.step_due = None
            task = link.tasks.get(link.process.status_page.started)
            if task is not None and task.action is not None and task.action[0] == ADVANCE:
                self.cancel(lambda receiver: receiver is task.receiver, _OVERDUE_GRACE)
        if link.rest_until is not None and link.rest_until <= now:
            link.rest_until = None
            self._dispatcher.scheduler.rested(link.rank)
        if link.check_at is None or link.check_at > now:
            return
        assert self._dispatcher.timeout is not None
        status_page = link.process.status_page
        ticket, since = status_page.started, status_page.since  # in this order, `since` is never older than the ticket
        if status_page.batches % 2 and now >= status_page.since + self._dispatcher.timeout:
            link.check_at = None
            self._dispatcher.on_disconnect(link)  # a batch has no one task to blame, so its worker goes
        elif ticket not in link.tasks or link.stopping:
            link.check_at = now + self._dispatcher.timeout if link.tasks else None
        elif now < since + self._dispatcher.timeout:
            link.check_at = min(now, since) + self._dispatcher.timeout
        else:
            self._dispatcher.recall(link)
            if next(reversed(link.tasks)) == ticket and link.process.has_overrun(ticket, self._dispatcher.timeout):
                self._stop(link, ticket, _OVERDUE_GRACE)
                link.overdue = True
            link.check_at = now + self._dispatcher.timeout
