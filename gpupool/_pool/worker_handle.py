"""The caller's dealings with one worker process: what it has been sent, and what it has lent and borrowed."""

import collections
import contextlib
import contextvars
from collections.abc import Callable

from gpupool._code.caller.encoder import Call
from gpupool._launch.process import Process
from gpupool._os.memory import Segment
from gpupool._pool.counters import Counters
from gpupool._pool.reporting.output_queue import OutputQueue
from gpupool._pool.reporting.report_log import KeepsReports
from gpupool._pool.reporting.task_bars import TaskBars
from gpupool._pool.results import ResultReader
from gpupool._pool.task import OpenStream, Task
from gpupool._pool.trace_buffer import TraceBuffer
from gpupool._protocol.code import ModuleFact
from gpupool._protocol.gpu_counts import AwaitingCount
from gpupool._protocol.messages import (
    Attach,
    Done,
    Forget,
    Initialize,
    Release,
    Reported,
    Run,
    Setup,
)
from gpupool._protocol.wire_format import Message
from gpupool._scheduler.events import Activity
from gpupool._scheduler.lifecycle import NEVER, Lifecycle
from gpupool._serialize.encode import OutgoingPayload
from gpupool._serialize.layout import LARGE
from gpupool._shm.lending import Borrower, Lender


class WorkerHandle:
    """The caller's end of one worker process. Only the supervisor's thread changes it."""

    def __init__(
        self,
        process: Process,
        lifecycle: Lifecycle,
        wake: Callable[[object], object],
        counters: Counters,
        output: OutputQueue,
        trace_buffer: TraceBuffer,
    ) -> None:
        # These three are the rank's, and outlive the process.
        self.lifecycle = lifecycle
        self.counters = counters
        self.output = output
        counters.launches += 1
        self.rank = lifecycle.slot.rank
        self.device = lifecycle.slot.device
        self.process = process
        self.channel = process.channel
        # Sent and not reported done, by ticket.
        self.tasks: dict[int, Task] = {}
        # The reports that came early. Their tasks are among those above until their kernels have ended.
        self.computing: AwaitingCount[Done] = AwaitingCount.of_kernels(process.status_page)
        # Reported done, with results that are still downloading. None stands for a task that wants none.
        self.downloads: AwaitingCount[tuple[Task | None, Done]] = AwaitingCount.of_downloads(process.status_page)
        # Open streams, and the names of their functions.
        self.open_streams: dict[OpenStream, str] = {}
        self.connected = True
        # Its tasks' progress bars, and whether there has been one.
        self.bars = TaskBars()
        self.has_drawn = False
        # Blocks of shared memory: the worker's that hold results, and ours that hold arguments.
        self._results = Borrower(wake)
        self.reader = ResultReader(self._results, self.rank, self.device, trace_buffer)
        self._lender = Lender()
        self._ticket = 0
        # Tickets of tasks that are in the channel, to be issued before it is next written.
        self._unissued: list[int] = []
        # Tickets that wait their turn, from the first whose arguments are still being copied.
        self._being_copied: collections.deque[int] = collections.deque()
        self._last_call = 0
        # The context variables of the initializer's call.
        self._first_variables: contextvars.Context | None = None

    # Questions.

    def activity(self) -> Activity:
        page = self.process.status_page
        # In this order, `since` is never older than the task or the batch.
        ticket = page.started
        is_in_batch = page.batches % 2 == 1
        since = page.since
        task = self.tasks.get(ticket)
        if task is None:
            return Activity(0, since, is_in_batch, is_expendable=False)
        return Activity(ticket, since, is_in_batch, task.is_expendable, task.timeout)

    def last_ticket(self) -> int:
        """Of the tasks that it holds, or 0. After `take_back`, only this one's function can still be running."""
        return next(reversed(self.tasks), 0)

    def running_tickets(self) -> list[int]:
        """After `take_back`: that one, and before it those whose kernels may be. The others' results are coming.

        It asks the status page, since their early reports may still be in the channel.
        """
        page = self.process.status_page
        first = page.first_computing
        if not first or page.computed >= page.first_computing_count:
            first = max(first + 1, self.last_ticket())
        return [ticket for ticket in self.tasks if ticket >= first]

    def may_launch_ahead(self, task: Task) -> bool:
        """See `Run`. There is only one clock for time limits."""
        timeout = self.lifecycle.timeout if task.timeout is None else task.timeout
        return timeout == NEVER and not task.must_run_alone and task.may_run_again()

    def downloading_tasks(self) -> dict[int, Task]:
        """By ticket, those that are done and wait for their results."""
        return {done.ticket: task for task, done in self.downloads.waiting if task is not None}

    # Sending.

    def begin(self, setup: Setup, initializer: tuple[Call, OutgoingPayload] | None) -> None:
        self.channel.put(setup)
        run = None
        if initializer is not None:
            call, item = initializer
            self._first_variables = call.origin.context_variables
            run = self._run(0, call, [item], in_place=False)
        self.channel.put(Initialize(run))
        if self.output.is_full:
            self.hold_output(True)

    def hold_output(self, is_on: bool) -> None:
        """While it is on, whatever prints, warns or logs in the worker waits."""
        self.process.hold_output(is_on)

    def describe(self, call: Call) -> Run:
        """A `Run` that has only the function and globals of `call`."""
        return self._run(0, call, [], in_place=False)

    def send(self, task: Task) -> None:
        self._ticket += 1
        self.tasks[self._ticket] = task
        task.sent_to = self.process.status_page, self._ticket
        if self._being_copied or (task.nbytes >= LARGE and task.is_being_copied()):
            self._being_copied.append(self._ticket)
        else:
            self._put(self._ticket, task)

    def _put(self, ticket: int, task: Task) -> None:
        in_place = not task.retries and task.rank is None  # the ranks of a `run_all` have one copy between them
        self.channel.put(self._run(ticket, task.call, task.items, in_place, task))
        self._unissued.append(ticket)

    def _run(
        self,
        ticket: int,
        call: Call,
        items: list[OutgoingPayload],
        in_place: bool,
        task: Task | None = None,
    ) -> Run:
        """Send whatever the worker needs first, and return the message for the task itself."""
        module_facts: tuple[ModuleFact, ...] = ()
        if call.id != self._last_call:
            self._last_call = call.id
            module_facts = call.module_facts
            for definition in call.definitions:
                if self.channel.introduce(definition):
                    for segment in definition.outgoing.segments:
                        self.channel.attach(segment)
                    self.channel.put(definition.message)
        payloads = []
        for item in items:
            payloads.append(item.payload)
            for segment in item.segments:
                self.channel.attach(segment)
        fields = (
            ticket,
            call.origin.context,
            call.definition_ids,
            call.deleted_globals,
            call.looks_by_name,
            call.function,
            in_place,
            task is not None and not in_place and self.may_launch_ahead(task),  # the middle test is only a shortcut
            task is not None and task.must_run_alone,
            module_facts,
            task and task.action,
            task and task.label,
            payloads,
        )
        return tuple.__new__(Run, fields)  # a third of the cost of `Run(...)`

    def flush(self) -> bool:
        """Returns whether anything is left to write."""
        while self._being_copied and not (task := self.tasks[self._being_copied[0]]).is_being_copied():
            self._put(self._being_copied.popleft(), task)
        if self._unissued:
            self.process.issue(self._unissued)
            self._unissued = []
        # A busy worker can wait for small blocks until it is written to anyway.
        if self._results.ended and (self.reader.are_large or self.channel.has_unsent or not self.tasks):
            for release in self._results.releases():
                self.channel.put(release)
        if not (self.connected and self.channel.has_unsent):
            return False
        with contextlib.suppress(ConnectionError):  # reading will find that out
            self.channel.flush(wait=False)
        return self.channel.has_unsent

    def take_back(self, patience: float) -> list[Task]:
        """Take back every task that the worker has not claimed. See `Process.take_back`."""
        self.process.status_page.taken_back = self._ticket
        unclaimed = [*self.process.take_back(patience), *self._unissued, *self._being_copied]
        self._unissued = []
        self._being_copied.clear()
        return self.remove(unclaimed)

    def remove(self, tickets: list[int]) -> list[Task]:
        tasks = [self.tasks.pop(ticket) for ticket in tickets if ticket in self.tasks]
        for task in tasks:
            task.sent_to = None
        return tasks

    # Receiving.

    def on_memory_message(self, message: Message | Segment) -> None:
        match message:
            case Release():
                self._lender.take_back(message)
            case Attach():
                self._results.attach(message)
            case Segment():  # from a channel that has made the copy in this process
                self._results.adopt([message])
            case Forget(id):
                self._results.forget(id)

    def collect_reports(self) -> None:
        for reported in self.process.take_reports():
            self.on_reported(reported)

    def on_reported(self, reported: Reported) -> None:
        task = self.tasks.get(reported.ticket)
        if task is not None and not task.is_over and isinstance(task.receiver, KeepsReports):
            task.receiver.report_log.add(reported.data, task.call.classes)

    def variables_of(self, ticket: int) -> contextvars.Context:
        """The context variables of the call that a worker's output comes from."""
        variables = None
        if task := self.tasks.get(ticket):
            variables = task.call.origin.context_variables
        elif ticket == 0:
            variables = self._first_variables
        return contextvars.Context() if variables is None else variables

    def lend(self, done: Done) -> None:
        """The blocks that its task has borrowed."""
        borrowed = set(done.borrowed)
        items = self.tasks[done.ticket].items
        self._lender.lend(block for item in items for block in item.blocks if block.id in borrowed)

    def close(self) -> None:
        self.connected = False
        self.process.close()
        self._results.close()
        self.tasks = {}
        self.open_streams = {}
        self._lender = Lender()
        self.computing.waiting.clear()
        self.downloads.waiting.clear()
