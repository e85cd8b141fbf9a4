"""The pool's one I/O loop. It waits for results, deaths, deadlines and other threads together.

caller's threads --mailbox--> supervisor --> dispatcher <--------> scheduler
       ^                        |    ^  +--> lifecycle driver <--> each rank's lifecycle
       +--futures and maps------+    +--one channel each--> workers

It runs none of the user's code, and waits for nothing but its loop: all such work goes to `errands`.
A feature that has to follow the workers, or the end of the pool, gives the supervisor its `Hooks`.
"""

import collections
import functools
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from gpupool._code.caller.encoder import Call, Encoder
from gpupool._errors import summarise
from gpupool._launch.backend import Backend
from gpupool._os import forks, interruptible
from gpupool._os.ipc import READ, WRITE, Selector
from gpupool._os.ipc.busy_wait import busy_wait, select_precisely
from gpupool._pool import error_messages
from gpupool._pool.counters import Counters, StageCounters
from gpupool._pool.dispatcher import Dispatcher
from gpupool._pool.errands.delivery import Delivery
from gpupool._pool.errands.threads import Errands
from gpupool._pool.helper_threads import Callbacks, Stragglers
from gpupool._pool.lifecycle_driver import LifecycleDriver
from gpupool._pool.mailbox import Mailbox
from gpupool._pool.reporting import displays, worker_output
from gpupool._pool.reporting.history import HistoryLog
from gpupool._pool.reporting.output_queue import OutputQueue
from gpupool._pool.reporting.task_logs import TaskLog
from gpupool._pool.task import Task
from gpupool._pool.trace_buffer import TraceBuffer
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import (
    Clear,
    ContextLost,
    Displayed,
    Done,
    Failed,
    Logged,
    LogOpened,
    ModelOnCPU,
    NewReports,
    NoRoom,
    Notice,
    Printed,
    Ready,
    Redrawn,
    Reported,
    StartFailed,
    TakenBack,
    Warned,
)
from gpupool._protocol.wire_format import Message
from gpupool._scheduler import events as ev
from gpupool._scheduler.groups import GroupScheduler
from gpupool._scheduler.lifecycle import EXIT_GRACE, NEVER
from gpupool._scheduler.model import OUT
from gpupool._serialize.encode import OutgoingPayload
from gpupool._warnings import UnreadFailures, leave_warnings_to, warn_without_raising

# Waking us costs a worker more than a small task does, so a stream of small results is read in batches.
_NAP_SECONDS = 0.001
# A result that is due this soon is worth staying awake for.
_IMMINENT = 0.0003
# Seconds that a pool which has been aborted or terminated still waits for its errands.
_LAST_PATIENCE = 0.5


class WorkerSettings(NamedTuple):
    """What a pool gives each of its workers, or holds it to."""

    initializer: tuple[Call, OutgoingPayload] | None
    max_tasks_per_child: int | None
    task_timeout: float | None
    idle_timeout: float | None
    # Where the reading of its results is timed.
    trace_buffer: TraceBuffer


class Hooks:
    """How a feature follows a pool: it overrides some of these, and calls `Supervisor.add_hooks`.

    They run on the supervisor's thread, so none may block, raise, or run the user's code.
    """

    # Whether it brings workers work that does not pass through the scheduler. They are then kept alive and timed.
    has_clients = False

    def on_worker_start(self, worker: WorkerHandle) -> None:
        """A worker has been launched, or was there when the hooks were added. It may not be ready yet."""

    def on_out_of_service(self, rank: int) -> None:
        """This rank will never have a worker again. That too may be from before the hooks were added."""

    def on_message(self, worker: WorkerHandle, message: Message) -> None:
        """A worker has sent something that may be a feature's: not a result, output, or news of its life."""

    def on_shutdown(self) -> None:
        """The pool takes no more work, and is finishing what it has. It may be called again."""

    def on_close(self) -> None:
        """The work is over, and the workers are about to be dismissed, or are gone. The hooks have been removed."""


class Supervisor:
    """The thread that does all of a pool's I/O. It owns the workers and the encoder's memory.

    Other threads reach it through `mailbox`. It has no reference to the executor, which can therefore be collected.
    """

    def __init__(self, settings: WorkerSettings, backend: Backend, encoder: Encoder) -> None:
        self._settings = settings
        self._backend = backend
        self._encoder = encoder
        self.pid = forks.pid
        # By rank. A rank that has no process is missing.
        self.workers: dict[int, WorkerHandle] = {}
        self.counters = [Counters() for _ in backend.setups]
        # Of the latest `map_batches`.
        self.stages = StageCounters([])
        self.mailbox = Mailbox()
        self.callbacks = Callbacks()
        self.stragglers = Stragglers()
        self.errands = Errands(self.mailbox)
        self._delivery = Delivery(self.errands, self.mailbox.wake)
        self.outputs = [
            OutputQueue(self.errands, functools.partial(self._hold_output, rank)) for rank in range(len(backend.setups))
        ]
        self.unread = UnreadFailures()
        self.scheduler = GroupScheduler(backend.devices, settings.max_tasks_per_child)
        self.dispatcher = Dispatcher(self.scheduler, self.workers, self.errands, self._delivery, backend.setups)
        self.driver = LifecycleDriver(
            self.dispatcher,
            settings.task_timeout,
            settings.idle_timeout,
            HistoryLog(self.callbacks),
            self._launch,
            backend.release,
            self._on_out_of_service,
        )
        self.dispatcher.lifecycles = self.driver
        self.ended = interruptible.Event()
        # The seconds that workers get to exit, and those that they were last dismissed with.
        self.exit_grace = EXIT_GRACE
        self._dismissed_with: float | None = None
        # Once the workers have gone, and the user has lost patience: when errands are no longer waited for.
        self._give_up_at = NEVER
        self._selector = Selector()
        # Replaced and never changed, so that a hook may remove itself.
        self._hooks: tuple[Hooks, ...] = ()
        # The keys of the workers' warnings that have been shown.
        self._noticed: set[str] = set()
        self._noticed_once: collections.deque[object] = collections.deque(maxlen=256)
        # Workers whose channels are full, and are watched for room.
        self._writing: set[WorkerHandle] = set()
        thread = threading.Thread(target=self._main, name="gpupool-supervisor", daemon=True)
        self.mailbox.owner = self.callbacks.producer = thread
        self.callbacks.thread.start()
        thread.start()

    def refuse_fork(self) -> NoReturn:
        raise RuntimeError(
            f"this pool belongs to process {self.pid}, and cannot be used from a fork of it "
            "(a DataLoader's worker, say). Use it from the process that made it, or make a new pool here."
        )

    # For features. Only on the supervisor's thread.

    def add_hooks(self, hooks: Hooks) -> None:
        self._set_hooks((*self._hooks, hooks))
        for slot in self.scheduler.slots:
            if slot.rank in self.workers:
                hooks.on_worker_start(self.workers[slot.rank])
            elif slot.state is OUT:
                hooks.on_out_of_service(slot.rank)

    def remove_hooks(self, hooks: Hooks) -> bool:
        """Returns whether they were there."""
        were_there = hooks in self._hooks
        self._set_hooks(tuple(other for other in self._hooks if other is not hooks))
        return were_there

    def _set_hooks(self, all_hooks: tuple[Hooks, ...]) -> None:
        self._hooks = all_hooks
        self.scheduler.set_has_clients(any(hooks.has_clients for hooks in all_hooks))

    def broadcast(self, message: Message, but: WorkerHandle | None = None) -> None:
        for worker in self.workers.values():
            if worker is not but:
                worker.channel.put(message)

    # The loop.

    def _main(self) -> None:
        try:
            leave_warnings_to(self._delivery.warn)
            self._selector.watch(self.mailbox.wakeup, (None, None))
            for slot in self.scheduler.slots:
                self._launch(slot.rank)
            while self._turn():
                pass
        except BaseException as error:
            self.dispatcher.abandon(f"its supervisor failed with {summarise(error)}", traceback.format_exc())
        finally:
            self._end()

    def _turn(self) -> bool:
        """Returns whether the pool goes on."""
        dispatcher = self.dispatcher
        self.mailbox.run_posted()
        busy = dispatcher.dispatch()
        wake_at = NEVER if len(self.workers) == len(self.counters) else self.driver.wake_for_work()
        self._delivery.settle_ready()
        if (dispatcher.closing or dispatcher.broken) and dispatcher.is_idle():
            if self.workers:
                self._dismiss_all()
            elif self._may_end():
                return False
        if self.scheduler.has_clients or dispatcher.closing:
            self._watch_unscheduled_work()
        self.mailbox.asleep = True  # from here on, whoever leaves work for us also wakes us
        self.errands.hand_over()
        deadline = min(
            self._backend.tidy() or NEVER, dispatcher.deadline, self._delivery.deadline, self._give_up_at, wake_at
        )
        counting = []
        for worker in self.workers.values():
            self._flush(worker)
            if worker.lifecycle.deadline < deadline:
                deadline = worker.lifecycle.deadline
            if worker.downloads.waiting or worker.computing.waiting:
                counting.append(worker)
        timeout = 0 if busy or self.mailbox else deadline - time.perf_counter()
        for worker in counting:
            timeout = min(timeout, worker.downloads.pause(), worker.computing.pause())
        if timeout > _NAP_SECONDS and dispatcher.is_well_ahead():
            time.sleep(_NAP_SECONDS)
        is_imminent = timeout > _IMMINENT and dispatcher.awaits_one_within(_IMMINENT)
        ready = busy_wait(self._selector.select, 2 * _IMMINENT) if is_imminent else None
        ready = ready or select_precisely(self._selector.select, timeout)
        self.mailbox.asleep = False
        for (handler, worker), mask in ready:
            if worker is None:
                self.mailbox.wakeup.clear()
            elif mask & READ and self.workers.get(worker.rank) is worker:
                handler(worker)
        for worker in counting:
            dispatcher.check_counts(worker)
        if (now := time.perf_counter()) >= deadline:
            for worker in self.workers.values():
                self.driver.on_deadline(worker, now)
            self._delivery.on_deadline(now)
        return True

    def _watch_unscheduled_work(self) -> None:
        """Set the deadlines that no task's sending sets: for clients' work, and for streams that delay shutdown."""
        for worker in self.workers.values():
            if self.scheduler.has_clients and worker.lifecycle.needs_time_check:
                self.driver.report(worker, ev.MayBeWorking())
            if self.dispatcher.closing and worker.open_streams:
                self.driver.report(worker, ev.ShutdownWaits())

    def _flush(self, worker: WorkerHandle) -> None:
        has_unsent = worker.flush()
        if has_unsent == (worker in self._writing) or not worker.connected:
            return
        if has_unsent:
            self._writing.add(worker)
        else:
            self._writing.remove(worker)
        mask = READ | WRITE if has_unsent else READ
        self._selector.watch(worker.process.messages, (self._on_channel, worker), mask)

    # Ending.

    def begin_shutdown(self) -> None:
        self.dispatcher.closing = True
        for hooks in self._hooks:
            hooks.on_shutdown()

    def _dismiss_all(self) -> None:
        """Again if the user has since lost patience."""
        if self._dismissed_with != self.exit_grace:
            self._close_hooks()
            self._dismissed_with = self.exit_grace
            for worker in self.workers.values():
                self.driver.report(worker, ev.Dismiss(self.exit_grace))

    def _may_end(self) -> bool:
        """The workers have gone, but results and output may still be on their way."""
        self._close_hooks()
        now = time.perf_counter()
        if self.dispatcher.terminated or self.exit_grace < EXIT_GRACE:
            self._give_up_at = min(self._give_up_at, now + _LAST_PATIENCE)
        return self.errands.are_done() or now >= self._give_up_at

    def _close_hooks(self) -> None:
        for hooks in self._hooks:
            self.remove_hooks(hooks)
            hooks.on_close()

    def _end(self) -> None:
        try:
            self._delivery.settle_ready()
            while self.workers:
                _, worker = self.workers.popitem()
                worker.process.kill()
                worker.close()
            self.mailbox.close()
            self.mailbox.run_posted()
            self._close_hooks()
            for output in [*self.outputs, self._delivery.warnings]:
                output.close()
            self.dispatcher.groups.close()
            self._selector.close()
            self._settings = self._settings._replace(initializer=None)  # its arguments hold shared memory
            self._encoder.close()
            self._backend.close()
        finally:
            self.errands.close()
            self.callbacks.put(self.errands.join)
            self.callbacks.put(None)
            self.ended.set()

    # Workers.

    def _launch(self, rank: int) -> None:
        if obstacle := self._backend.take_again(rank):
            self.driver.on_launch_postponed(rank, obstacle)
            return
        in_group = self.dispatcher.groups.setup_for(rank)
        try:
            if in_group is None:
                process = self._backend.launch(rank, self.mailbox.wake)
            else:
                process = self._backend.launch_in_group(in_group, self.mailbox.wake)
        except (OSError, MemoryError) as error:
            self.driver.on_launch_failure(rank, f"no worker can be started: {summarise(error)}")
            return
        worker = self.workers[rank] = WorkerHandle(
            process,
            self.driver.lifecycles[rank],
            self.mailbox.wakeup.wake_from_c,
            self.counters[rank],
            self.outputs[rank],
            self._settings.trace_buffer,
        )
        self.driver.report(worker, ev.Launched())
        worker.begin(in_group or self._backend.setups[rank], self._settings.initializer)
        for hooks in self._hooks:
            hooks.on_worker_start(worker)
        self._selector.watch(process.messages, (self._on_channel, worker))
        self._selector.watch(process.sentinel, (self._on_sentinel, worker))

    def _on_out_of_service(self, rank: int) -> None:
        for hooks in self._hooks:
            hooks.on_out_of_service(rank)

    def _on_channel(self, worker: WorkerHandle) -> None:
        try:
            messages = worker.channel.receive(wait=False)
        except EOFError:
            worker.connected = False
            self._selector.ignore(worker.process.messages)
            self.driver.report(worker, ev.Disconnected())
            return
        for message in messages:
            if type(message) is Done:
                self.dispatcher.on_done(worker, message)
            else:
                self._on_other(worker, message)

    def _on_other(self, worker: WorkerHandle, message: Message) -> None:
        match message:
            case Ready():
                self.driver.report(worker, ev.Ready(worker.process.pid))
            case StartFailed():
                self.driver.report(worker, ev.StartFailed(*message))
            case ContextLost(summary, remote_traceback):
                self.driver.report(worker, ev.ContextLost(summary, remote_traceback))
            case Failed():
                self.dispatcher.on_failed(worker, message)
            case Printed() | Warned() | Logged():
                show = functools.partial(worker_output.show, message)
                self._add_output(worker, message.ticket, show, worker_output.size_of(message))
            case Redrawn(ticket=ticket, text=text):
                self._add_output(worker, ticket, functools.partial(worker.bars.show, message), len(text))
                worker.has_drawn = True
            case Displayed(ticket=ticket, text=text):
                self._add_output(worker, ticket, functools.partial(displays.show, message), len(text))
            case LogOpened(ticket, path):
                if (task := worker.tasks.get(ticket)) is not None:
                    task.log = TaskLog(path, worker.output)
                    if task.output is not worker.output:
                        self._wait_for_output(task, worker.output, 0)
            case Notice(ticket, key, text, if_repeated):
                if if_repeated is not None and if_repeated not in self._noticed_once:
                    self._noticed_once.append(if_repeated)
                elif key not in self._noticed:
                    self._noticed.add(key)
                    self._add_output(worker, ticket, lambda: warn_without_raising(text), len(text))
            case NewReports():
                worker.process.status_page.report_notices += 1  # first, so that any later report brings another
                worker.collect_reports()
            case Reported():
                worker.on_reported(message)
            case ModelOnCPU(name):
                worker.counters.cpu_model = name
                if name is not None:
                    text = error_messages.model_on_cpu(name, worker.device)
                    self._on_other(worker, Notice(worker.process.status_page.started, "model on the CPU", text))
            case TakenBack(tickets):
                if tasks := worker.remove(tickets):
                    self.scheduler.taken_back(worker.rank, tasks, is_late=True)
            case NoRoom(text):
                self.driver.report(worker, ev.WaitingForRoom())
                warn_without_raising(text)
            case Clear():
                self.broadcast(message, but=worker)
            case _:
                worker.on_memory_message(message)
                for hooks in self._hooks:
                    hooks.on_message(worker, message)

    def _add_output(self, worker: WorkerHandle, ticket: int, show: Callable[[], None], nbytes: int) -> None:
        output = worker.output
        # A copy, since another rank's errand may be inside the same context.
        mark = output.add(functools.partial(worker.variables_of(ticket).copy().run, show), nbytes)
        task = worker.tasks.get(ticket)
        if task is not None:
            self._wait_for_output(task, output, mark)
        if task is None or task.action is not None:
            output.features_mark = mark

    def _wait_for_output(self, task: Task, output: OutputQueue, mark: int) -> None:
        task.output = output
        task.output_mark = mark
        task.on_failure = self._delivery.deliver_failure

    def _hold_output(self, rank: int, is_on: bool) -> None:
        if worker := self.workers.get(rank):
            worker.hold_output(is_on)

    def _on_sentinel(self, worker: WorkerHandle) -> None:
        """There is news of the process. If it has ended, all that it wrote is read before anything is blamed."""
        process = worker.process
        self._selector.ignore(process.sentinel)
        if not process.has_ended():
            self._selector.watch(process.sentinel, (self._on_sentinel, worker))
            return
        while worker.connected and worker.channel.wait(0):
            self._on_channel(worker)
        worker.collect_reports()
        if worker.has_drawn:
            self._add_output(worker, process.status_page.started, worker.bars.leave_as_lines, 0)
        self.dispatcher.check_counts(worker)
        self._delivery.settle_ready()
        self._selector.ignore(process.messages)
        self._writing.discard(worker)
        del self.workers[worker.rank]
        try:
            self.driver.on_death(worker)
        finally:
            self.errands.let_go(list(worker.open_streams))
            worker.close()
