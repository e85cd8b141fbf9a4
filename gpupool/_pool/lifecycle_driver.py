"""The I/O side of a worker's life: it gathers facts, reports events, and carries out the instructions.

The decisions are all in `gpupool._scheduler.lifecycle`. All of this runs on the supervisor's thread.
"""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpupool._pool import error_messages
from gpupool._pool.dispatcher import Cause, Dispatcher, everything
from gpupool._pool.reporting.history import HistoryLog
from gpupool._pool.task import Task
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import Done, Stop
from gpupool._scheduler import events as ev
from gpupool._scheduler import waking
from gpupool._scheduler.events import Event, Fault, Instruction
from gpupool._scheduler.lifecycle import NEVER, Lifecycle
from gpupool._scheduler.model import DORMANT
from gpupool._warnings import warn_without_raising


def _timeout_of(task: Task, worker: WorkerHandle) -> float:
    return worker.lifecycle.timeout if task.timeout is None else task.timeout


def _given_name(task: Task | None) -> str:
    return task.label.name if task is not None and task.label is not None and task.label.is_named else ""


class _Death(NamedTuple):
    """What the errors for one worker's death are made of."""

    worker: WorkerHandle
    stack: str
    fatal_error: ev.StartFailed | ev.ContextLost | None

    def cause(self) -> Cause:
        """What to say if the rank goes out of service for this."""
        process = self.worker.process
        if self.fatal_error is not None:
            return Cause(self.fatal_error.summary, self.fatal_error.traceback)
        if process.startup_error is not None:
            return Cause(*process.startup_error)
        return Cause(f"its worker {process.exit_status.description}, time after time", self.stack)

    def error_for(self, task: Task, fault: Fault) -> BaseException:
        device = self.worker.device
        exit_status = self.worker.process.exit_status
        match fault:
            case Fault.TERMINATED:
                return error_messages.terminated(task, device)
            case Fault.INTERRUPTED:
                return error_messages.killed_after_interrupt(task, device, self.stack)
            case Fault.TIMED_OUT:
                return error_messages.timed_out(task, device, _timeout_of(task, self.worker), self.stack)
            case Fault.FROZEN:
                return error_messages.frozen(task, device, _timeout_of(task, self.worker))
            case Fault.CONTEXT_LOST:
                return error_messages.context_lost(task, device, *self.cause())
            case Fault.CRASHED:
                return error_messages.crashed(task, device, exit_status, self.stack, was_downloading=False)
            case Fault.DOWNLOAD_LOST:
                return error_messages.crashed(task, device, exit_status, self.stack, was_downloading=True)


class LifecycleDriver:
    """Joins every rank's `Lifecycle` to the clock, to the worker's process and to the dispatcher."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        task_timeout: float | None,
        idle_timeout: float | None,
        log: HistoryLog,
        launch: Callable[[int], None],
        release: Callable[[int], None],
        on_out_of_service: Callable[[int], None],
    ) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._log = log
        self._launch = launch
        self._release = release
        self._on_out_of_service = on_out_of_service
        slots = self._scheduler.slots
        self.lifecycles = [Lifecycle(slot, slots, task_timeout, idle_timeout) for slot in slots]

    def _handle(self, rank: int, event: Event, task: Task | None = None) -> list[Instruction]:
        """`task` is the one that it concerns, for the history."""
        lifecycle = self.lifecycles[rank]
        instructions = lifecycle.handle(event, time.perf_counter(), _given_name(task))
        if lifecycle.history and lifecycle.history[-1].event is event:
            self._log.add(lifecycle.slot, lifecycle.history[-1])
        return instructions

    # A living worker.

    def report(self, worker: WorkerHandle, event: Event) -> None:
        task = worker.tasks.get(getattr(event, "ticket", worker.process.status_page.started))
        for instruction in self._handle(worker.rank, event, task):
            self._carry_out(instruction, worker, worker.tasks)

    def on_task_end(self, worker: WorkerHandle, task: Task, done: Done) -> None:
        traceback = next((text for _, text in done.outcomes if text is not None), "")
        for event in worker.lifecycle.at_task_end(done.ticket, done.out_of_memory):
            for instruction in self._handle(worker.rank, event, task):
                self._carry_out(instruction, worker, {done.ticket: task}, traceback)

    def on_deadline(self, worker: WorkerHandle, now: float) -> None:
        activity = worker.activity()
        if now >= worker.lifecycle.freeze_check_at:
            activity = activity._replace(is_suspended=worker.process.is_suspended())
        for event in worker.lifecycle.due(now, activity):
            self.report(worker, event)

    def _carry_out(
        self, instruction: Instruction, worker: WorkerHandle, tasks: Mapping[int, Task], traceback: str = ""
    ) -> None:
        """`traceback` is of what the task raised, if it has just ended."""
        dispatcher = self._dispatcher
        process = worker.process
        match instruction:
            case ev.SignalStop(ticket):
                process.status_page.stop = ticket
                if process.status_page.started <= ticket:  # or only its kernels are left, and the signal is another's
                    process.interrupt()
            case ev.SendNoMore():
                self._scheduler.stalled(worker.rank)
            case ev.ConfirmOverrun(ticket):
                timeout = _timeout_of(tasks[ticket], worker)
                dispatcher.take_back(worker)
                if worker.last_ticket() == ticket and process.has_overrun(ticket, timeout):
                    self.report(worker, ev.Overran(ticket))
            case ev.InterruptCall(ticket, grace):
                call = tasks[ticket].receiver
                dispatcher.cancel(lambda receiver: receiver is call, grace)
            case ev.FailAsInterrupted(ticket):
                worker.collect_reports()
                tasks[ticket].fail(error_messages.interrupted(tasks[ticket], worker.device, traceback))
            case ev.FailAsTimedOut(ticket):
                stack = error_messages.stack_from(process.take_dumps())
                error = error_messages.timed_out(
                    tasks[ticket], worker.device, _timeout_of(tasks[ticket], worker), stack
                )
                tasks[ticket].lost_at = process.status_page.position
                dispatcher.fail_or_retry(worker.rank, tasks[ticket], error)
            case ev.DiscardStack():
                process.take_dumps()
            case ev.RetryIfAllowed(ticket):
                dispatcher.retry(worker.rank, tasks[ticket])
            case ev.BackOff(is_first=is_first):
                dispatcher.take_back(worker)
                if is_first:
                    warn_without_raising(error_messages.backing_off(worker.rank, worker.device))
            case ev.AskToExit():
                worker.channel.put(Stop())
            case ev.SendSigterm():
                process.terminate()
            case ev.Kill():
                process.kill()
            case _:
                raise AssertionError(instruction)

    # A dead one.

    def on_death(self, worker: WorkerHandle) -> None:
        """Everything that the worker wrote has been read, and it is no longer among the pool's workers."""
        process = worker.process
        death = _Death(worker, error_messages.stack_from(process.take_dumps()), worker.lifecycle.fatal_error)
        downloading = worker.downloading_tasks()
        overlapped = downloading | (worker.tasks if worker.computing.waiting else {})
        event = ev.Died(
            how=process.exit_status.description,
            unfinished=tuple(worker.tasks),
            last_started=process.last_started(worker.tasks),
            downloading=tuple(downloading),
            served_clients=process.status_page.batches > 0,
            may_rerun=tuple(ticket for ticket, task in overlapped.items() if worker.may_launch_ahead(task)),
        )
        for task in worker.tasks.values():
            task.sent_to = None
        tasks = downloading | worker.tasks
        for instruction in self._handle(worker.rank, event, tasks.get(event.last_started)):
            match instruction:
                case ev.Requeue(tickets):
                    self._scheduler.worker_died(worker.rank, [tasks[ticket] for ticket in tickets])
                case ev.Blame(ticket, fault):
                    worker.counters.record_loss(was_done=ticket in downloading)
                    self._blame(worker, tasks[ticket], death.error_for(tasks[ticket], fault))
                case ev.Rerun(ticket):
                    self._dispatcher.rerun(tasks[ticket])
                case ev.FailStreams():
                    for stream, function in worker.open_streams.items():
                        stream.lose_worker(error_messages.lost_stream(function, worker.device, process.exit_status))
                case ev.CancelWaiting():
                    self._dispatcher.cancel(everything)
                case _:
                    self._carry_out_for_rank(instruction, worker.rank, death.cause())

    def _blame(self, worker: WorkerHandle, task: Task, error: BaseException) -> None:
        task.lost_at = worker.process.status_page.position
        for stream in worker.open_streams:
            if stream is task.receiver:  # first, or it would ask the next worker to close it
                stream.lose_worker(error)
        self._dispatcher.fail_or_retry(worker.rank, task, error)

    # A rank that has no process.

    def wake(self, rank: int) -> None:
        for instruction in self._handle(rank, ev.Needed()):
            self._carry_out_for_rank(instruction, rank, None)

    def wake_for_work(self) -> float:
        """Start workers for the sleeping ranks that tasks need. Returns when to plan again, at the latest."""
        now = time.perf_counter()
        sleeping = [one for one in self.lifecycles if one.slot.is_asleep and one.slot.state is DORMANT]
        deadline = NEVER
        for lifecycle in sleeping:
            if lifecycle.back_off_until <= now:
                self._handle(lifecycle.slot.rank, ev.BackOffOver())
            deadline = min(deadline, lifecycle.back_off_until)
        while sleeping and (slot := waking.next_to_wake(self._scheduler, self._dispatcher.count_queued())):
            self.wake(slot.rank)
            deadline = now
        return deadline

    def on_launch_postponed(self, rank: int, obstacle: str) -> None:
        for instruction in self._handle(rank, ev.LaunchPostponed(obstacle)):
            self._carry_out_for_rank(instruction, rank, None)

    def on_launch_failure(self, rank: int, reason: str) -> None:
        for instruction in self._handle(rank, ev.LaunchFailed()):
            self._carry_out_for_rank(instruction, rank, Cause(reason, ""))

    def _carry_out_for_rank(self, instruction: Instruction, rank: int, cause: Cause | None) -> None:
        match instruction:
            case ev.Launch():
                if self._dispatcher.needs_workers():
                    self._launch(rank)
            case ev.ReleaseDevice():
                for slot in self._scheduler.slots:
                    if slot.device == self._scheduler.slots[rank].device:
                        self._release(slot.rank)
            case ev.AwaitRoom(is_first=is_first):
                lifecycle = self.lifecycles[rank]
                if is_first:
                    warn_without_raising(error_messages.no_room(rank, lifecycle.slot.device, lifecycle.obstacle))
            case ev.GiveUp() if cause is not None:
                self._on_out_of_service(rank)
                self._dispatcher.give_up(rank, cause)
            case _:
                raise AssertionError(instruction)
