"""The pool's one I/O loop. It waits for results, deaths, deadlines and other threads together.

caller's threads --mailbox--> supervisor --> dispatcher <--> scheduler
       ^                        |    ^
       +--futures and maps------+    +--one channel each--> workers
"""

import threading
import time
import traceback
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from gpupool._code.caller.encoder import Call, Encoder
from gpupool._errors import summarise
from gpupool._launch.backend import Backend
from gpupool._os import forks, interruptible
from gpupool._os.ipc import READ, WRITE, Selector
from gpupool._os.ipc.busy_wait import busy_wait, select_precisely
from gpupool._pool import deaths, worker_output
from gpupool._pool.counters import Counters
from gpupool._pool.dispatcher import EXIT_GRACE, Dispatcher
from gpupool._pool.mailbox import Callbacks, Mailbox, Stragglers
from gpupool._pool.stopper import Stopper
from gpupool._pool.trace_buffer import TraceBuffer
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import (
    Clear,
    ContextLost,
    Done,
    EndService,
    Failed,
    Logged,
    NoRoom,
    Notice,
    Printed,
    Ready,
    TakenBack,
    Trace,
    Traced,
    Warned,
)
from gpupool._protocol.wire_format import Message
from gpupool._scheduler.model import State
from gpupool._scheduler.scheduler import Scheduler
from gpupool._serialize.encode import OutgoingPayload
from gpupool._warnings import UnreadFailures, warn_without_raising

if TYPE_CHECKING:
    from gpupool._features.batched.caller import Service

# Waking us costs a worker more than a small task does, so a stream of small results is read in batches.
_NAP_SECONDS = 0.001
# A result that is due this soon is worth staying awake for.
_IMMINENT = 0.0003


class Plan(NamedTuple):
    initializer: tuple[Call, OutgoingPayload] | None
    max_tasks_per_child: int | None
    task_timeout: float | None


class Supervisor:
    """It owns the workers and the encoder's memory, and has no reference to the executor."""

    def __init__(self, plan: Plan, backend: Backend, encoder: Encoder) -> None:
        self._setups, self._devices, self._initializer = backend.setups, backend.devices, plan.initializer
        self._backend, self._encoder = backend, encoder
        self.pid = forks.pid
        self.links: dict[int, WorkerHandle] = {}
        self.mailbox, self.callbacks, self.unread = Mailbox(), Callbacks(), UnreadFailures()
        self.scheduler = Scheduler(backend.devices, plan.max_tasks_per_child)
        self.dispatcher = Dispatcher(self.scheduler, self, plan.task_timeout)
        self.stopper = Stopper(self.dispatcher)
        self.counters = [Counters() for _ in backend.setups]
        self.trace_buffer, self.tracing = TraceBuffer(), False
        self.stragglers = Stragglers()
        self.ended = interruptible.Event()
        self.exit_grace = EXIT_GRACE
        self._dismissed: float | None = None
        self._selector = Selector()
        self._services: dict[bytes, Service] = {}
        self._noticed: set[str] = set()
        self._writing: set[WorkerHandle] = set()
        self.mailbox.owner = threading.Thread(target=self._main, name="gpupool-supervisor", daemon=True)
        self.callbacks.feeder = self.mailbox.owner
        self.callbacks.thread.start()
        self.mailbox.owner.start()

    def refuse_fork(self) -> NoReturn:
        raise RuntimeError(
            f"this pool belongs to process {self.pid}, and cannot be used from a fork of it "
            "(a DataLoader's worker, say). Use it from the process that made it, or make a new pool here."
        )

    def _main(self) -> None:
        try:
            self._selector.watch(self.mailbox.wakeup, (None, None))
            for rank in range(len(self._setups)):
                self.launch(rank)
            while self._turn():
                pass
        except BaseException as error:
            self.dispatcher.abandon(f"its supervisor failed with {summarise(error)}", traceback.format_exc())
        finally:
            self._end()

    def _end(self) -> None:
        try:
            while self.links:
                link = self.links.popitem()[1]
                link.process.kill()
                link.close()
            self.mailbox.close()
            self.mailbox.deliver()
            for key in list(self._services):
                self.end_service(key)
            self._selector.close()
            self._initializer = None
            self._encoder.close()
            self._backend.close()
        finally:
            self.callbacks.put(None)
            self.ended.set()

    def _turn(self) -> bool:
        self.mailbox.deliver()
        busy = self.dispatcher.dispatch()
        if (self.dispatcher.closing or self.dispatcher.broken) and self.dispatcher.is_idle():
            if not self.links:
                return False
            self._dismiss_all()
        self.stopper.watch_batches()
        if self.dispatcher.closing:
            self.stopper.watch_streams()
            for service in self._services.values():
                service.close_to_others()
        self.mailbox.asleep = True  # from here on, whoever leaves work for us also rings
        deadline = self._backend.tidy() or float("inf")
        downloading = []
        for link in self.links.values():
            self._flush(link)
            deadline = min(deadline, link.next_deadline())
            if link.downloads.waiting:
                downloading.append(link)
        timeout = 0 if busy or self.mailbox else deadline - time.perf_counter()
        if downloading:
            timeout = min(timeout, *(link.downloads.pause() for link in downloading))
        if timeout > _NAP_SECONDS and self.dispatcher.is_well_ahead():
            time.sleep(_NAP_SECONDS)
        is_imminent = timeout > _IMMINENT and self.dispatcher.awaits_one_within(_IMMINENT)
        events = busy_wait(self._selector.select, 2 * _IMMINENT) if is_imminent else None
        events = events or select_precisely(self._selector.select, timeout)
        self.mailbox.asleep = False
        for (handler, link), mask in events:
            if link is None:
                self.mailbox.wakeup.clear()
            elif mask & READ and self.links.get(link.rank) is link:
                handler(link)
        for link in downloading:
            self.dispatcher.check_downloads(link)
        if (now := time.perf_counter()) >= deadline:
            for link in self.links.values():
                self.stopper.watch(link, now)
        return True

    def _dismiss_all(self) -> None:
        """Again if the user has since lost patience."""
        if self._dismissed != self.exit_grace:
            for key in list(self._services):
                self.end_service(key)
            self._dismissed = self.exit_grace
            for link in self.links.values():
                self.dispatcher.dismiss(link, self.exit_grace)

    def _flush(self, link: WorkerHandle) -> None:
        if link.flush() != (link in self._writing) and link.connected:
            self._writing ^= {link}
            events = READ | WRITE if link in self._writing else READ
            self._selector.watch(link.process.messages, (self._on_channel, link), events)

    def launch(self, rank: int) -> None:
        try:
            process = self._backend.launch(rank, self.mailbox.wake)
        except (OSError, MemoryError) as error:
            self.dispatcher.on_launch_failure(rank, f"no worker can be started: {summarise(error)}")
            return
        link = self.links[rank] = WorkerHandle(
            process, rank, self._devices[rank], self.mailbox.wakeup.wake_from_c, self.counters[rank], self.trace_buffer
        )
        link.begin(self._setups[rank], self._initializer)
        if self.tracing:
            link.channel.put(Trace(True))
        for service in self._services.values():
            service.introduce_to(link)
        self._selector.watch(process.messages, (self._on_channel, link))
        self._selector.watch(process.sentinel, (self._on_news, link))

    def start_service(self, service: "Service") -> None:
        if self.dispatcher.closing or self.dispatcher.broken:
            service.end()
            return
        self._services[service.key] = service
        self.scheduler.has_clients = True
        for slot in self.scheduler.slots:
            if slot.rank in self.links:
                service.introduce_to(self.links[slot.rank])
            elif slot.state is State.OUT:
                service.withdraw_from(slot.rank)

    def end_service(self, key: bytes) -> None:
        if service := self._services.pop(key, None):
            self.broadcast(EndService(key))
            self.scheduler.has_clients = bool(self._services)
            service.end()

    def give_up(self, rank: int) -> None:
        for service in self._services.values():
            service.withdraw_from(rank)

    def _on_channel(self, link: WorkerHandle) -> None:
        try:
            messages = link.channel.receive(wait=False)
        except EOFError:
            link.connected = False
            self._selector.ignore(link.process.messages)
            self.dispatcher.on_disconnect(link)
            return
        for message in messages:
            if type(message) is Done:
                self.dispatcher.on_done(link, message)
            else:
                self._on_other(link, message)

    def _on_other(self, link: WorkerHandle, message: Message) -> None:
        match message:
            case Ready():
                self.dispatcher.on_ready(link)
            case Failed():
                self.dispatcher.on_failed(link, message)
            case Printed() | Warned() | Logged():
                link.variables_of(message.ticket).run(worker_output.show, message)
            case Notice(ticket, key, text):
                if key not in self._noticed:
                    self._noticed.add(key)
                    link.variables_of(ticket).run(warn_without_raising, text)
            case Traced():
                task = link.tasks.get(message.ticket)
                self.trace_buffer.add(link.rank, task.call.origin.name if task else "task", message)
            case TakenBack(tickets):
                if tasks := link.take(tickets):
                    self.scheduler.recalled(link.rank, tasks)
            case NoRoom(text):
                self.scheduler.absent(link.rank)
                warn_without_raising(text)
            case Clear():
                self.broadcast(message, but=link)
            case _:
                link.keep_books(message)
                if type(message) is ContextLost:
                    self.dispatcher.on_disconnect(link)

    def broadcast(self, message: Message, but: WorkerHandle | None = None) -> None:
        for link in self.links.values():
            if link is not but:
                link.channel.put(message)

    def _on_news(self, link: WorkerHandle) -> None:
        process = link.process
        self._selector.ignore(process.sentinel)
        if not process.has_ended():
            self._selector.watch(process.sentinel, (self._on_news, link))
            return
        while link.connected and link.channel.wait(0):
            self._on_channel(link)
        self.dispatcher.check_downloads(link)
        self._selector.ignore(process.messages)
        self._writing.discard(link)
        del self.links[link.rank]
        try:
            deaths.on_death(self.dispatcher, self.stopper, link)
        finally:
            link.close()
