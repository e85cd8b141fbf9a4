"""The caller's dealings with one worker process: what it has been sent, and what it has lent and borrowed."""

import collections
import contextlib
import contextvars
import math
import time
from collections.abc import Callable
from typing import Any

from gpupool._code.caller.encoder import Call
from gpupool._launch.process import Process
from gpupool._os.memory import Segment
from gpupool._pool.counters import Counters
from gpupool._pool.results import ResultReader
from gpupool._pool.task import OpenStream, Task
from gpupool._pool.trace_buffer import TraceBuffer
from gpupool._protocol.code import ModuleFact
from gpupool._protocol.downloads import PendingDownloads
from gpupool._protocol.messages import Attach, ContextLost, Done, Forget, Initialize, Release, Run, Setup, StartFailed
from gpupool._protocol.wire_format import Message
from gpupool._serialize.encode import OutgoingPayload
from gpupool._serialize.layout import LARGE
from gpupool._shm.lending import Borrower, Lender


class WorkerHandle:
    """Only the supervisor's thread uses it."""

    def __init__(
        self,
        process: Process,
        rank: int,
        device: str,
        wake: Callable[[object], object],
        counters: Counters,
        trace_buffer: TraceBuffer,
    ) -> None:
        self.counters = counters
        counters.launches += 1
        self.process, self.rank, self.device = process, rank, device
        self.channel = process.channel
        # Sent and not reported done, by ticket.
        self.tasks: dict[int, Task] = {}
        # Reported done, with results that are still downloading. None stands for a task that wants none.
        self.downloads: PendingDownloads[tuple[Task | None, Done]] = PendingDownloads(process.status_page)
        # Open streams, and the names of their functions.
        self.residents: dict[OpenStream, str] = {}
        self.last_words: StartFailed | ContextLost | None = None
        # The ticket that has been told to stop, and whether for its time limit.
        self.stopping = 0
        self.overdue = False
        self.kill_at: float | None = None
        self.check_at: float | None = None
        self.rest_until: float | None = None
        self.step_due: float | None = None
        self.connected = True
        self._results = Borrower(wake)
        self.arrivals = ResultReader(self._results, rank, device, trace_buffer)
        self._lender = Lender()
        self._ticket = 0
        self._unissued: list[int] = []
        # Tickets from the first whose arguments are still being copied.
        self._held_up: collections.deque[int] = collections.deque()
        self._last_call = 0
        self._first_variables: contextvars.Context | None = None

    def next_deadline(self) -> float:
        deadlines = self.kill_at, self.check_at, self.rest_until, self.step_due
        return min(filter(None, deadlines)) if any(deadlines) else math.inf

    def kill_after(self, grace: float) -> None:
        self.kill_at = min(self.kill_at or float("inf"), time.perf_counter() + grace)

    # Sending.

    def begin(self, setup: Setup, initializer: tuple[Call, OutgoingPayload] | None) -> None:
        self.channel.put(setup)
        self._first_variables = initializer[0].origin.context_variables if initializer else None
        run = initializer and self._run(0, initializer[0], [initializer[1]], in_place=False)
        self.channel.put(Initialize(run))

    def describe(self, call: Call) -> Run:
        """A `Run` that has only the function and globals of `call`."""
        return self._run(0, call, [], in_place=False)

    def send(self, task: Task) -> None:
        self._ticket += 1
        self.tasks[self._ticket] = task
        task.whereabouts = self.process.status_page, self._ticket
        if self._held_up or (task.nbytes >= LARGE and task.is_being_copied()):
            self._held_up.append(self._ticket)
        else:
            self._put(self._ticket, task)

    def _put(self, ticket: int, task: Task) -> None:
        in_place = not task.retries and task.rank is None  # the ranks of a `run_all` have one copy between them
        self.channel.put(self._run(ticket, task.call, task.items, in_place, task.action))
        self._unissued.append(ticket)

    def _run(
        self,
        ticket: int,
        call: Call,
        items: list[OutgoingPayload],
        in_place: bool,
        action: tuple[Any, ...] | None = None,
    ) -> Run:
        """Send whatever the worker needs first, and return the message for the task itself."""
        channel = self.channel
        module_facts: tuple[ModuleFact, ...] = ()
        if call.id != self._last_call:
            self._last_call, module_facts = call.id, call.module_facts
            for definition in call.definitions:
                if channel.introduce(definition):
                    for segment in definition.outgoing.segments:
                        channel.attach(segment)
                    channel.put(definition.message)
        payloads = []
        for item in items:
            payloads.append(item.payload)
            for segment in item.segments:
                channel.attach(segment)
        context = call.origin.context
        fields = (
            ticket,
            context,
            call.definition_ids,
            call.deleted_globals,
            call.function,
            in_place,
            module_facts,
            action,
            payloads,
        )
        return tuple.__new__(Run, fields)  # a third of the cost of `Run(...)`

    def flush(self) -> bool:
        """Returns whether anything is left to write."""
        while self._held_up and not (task := self.tasks[self._held_up[0]]).is_being_copied():
            self._put(self._held_up.popleft(), task)
        if self._unissued:
            self.process.issue(self._unissued)
            self._unissued = []
        # A busy worker can wait for small blocks until it is written to anyway.
        if self._results.ended and (self.arrivals.are_large or self.channel.has_unsent or not self.tasks):
            for release in self._results.releases():
                self.channel.put(release)
        if not (self.connected and self.channel.has_unsent):
            return False
        with contextlib.suppress(ConnectionError):  # reading will find that out
            self.channel.flush(wait=False)
        return self.channel.has_unsent

    def recall(self, patience: float) -> list[Task]:
        """Take back every task that the worker has not claimed. See `Process.take_back`."""
        unclaimed = [*self.process.take_back(patience), *self._unissued, *self._held_up]
        self._unissued, self._held_up = [], collections.deque()
        return self.take(unclaimed)

    def take(self, tickets: list[int]) -> list[Task]:
        tasks = [self.tasks.pop(ticket) for ticket in tickets if ticket in self.tasks]
        for task in tasks:
            task.whereabouts = None
        return tasks

    # Receiving.

    def keep_books(self, message: Message | Segment) -> None:
        """The messages that concern only memory, and those that a worker sends before it ends."""
        match message:
            case Release():
                self._lender.take_back(message)
            case Attach():
                self._results.attach(message)
            case Segment():  # from a channel that has made the copy in this process
                self._results.adopt([message])
            case Forget(id):
                self._results.forget(id)
            case StartFailed() | ContextLost():
                self.last_words = message

    def variables_of(self, ticket: int) -> contextvars.Context:
        """The context variables of the call that a worker's output comes from."""
        task = self.tasks.get(ticket)
        variables = task.call.origin.context_variables if task else None if ticket else self._first_variables
        return contextvars.Context() if variables is None else variables

    def finish(self, done: Done) -> Task:
        task = self.tasks.pop(done.ticket)
        if done.borrowed:
            borrowed = set(done.borrowed)
            self._lender.lend(block for item in task.items for block in item.blocks if block.id in borrowed)
        return task

    def close(self) -> None:
        self.connected = False
        self.process.close()
        self._results.close()
        self.tasks, self._lender, self.residents = {}, Lender(), {}
        self.downloads.waiting.clear()
