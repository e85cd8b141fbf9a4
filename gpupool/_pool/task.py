"""A task in the caller, from the copy of its arguments to its end, and the protocols of those who make and await it."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gpupool._code.caller.encoder import Call
from gpupool._options import TaskOptions
from gpupool._pool.reporting.output_queue import OutputQueue
from gpupool._pool.reporting.task_logs import TaskLog
from gpupool._protocol.messages import Label
from gpupool._protocol.status_page import StatusPage
from gpupool._scheduler.model import Schedulable
from gpupool._serialize.encode import OutgoingPayload

# Seconds that an interrupted task gets before its worker is killed.
INTERRUPT_GRACE = 2.0

# An item's value and None, or None and its error.
Result = tuple[Any, BaseException | None]
Results = list[Result]


class Stage(enum.Enum):
    """A task goes from QUEUED to SCHEDULED, and from either to ENDED or CANCELLED, maybe through RETURNING."""

    QUEUED = "posted to the supervisor, and not yet with the scheduler"
    SCHEDULED = "waiting in the scheduler, or with a worker"
    RETURNING = "over, but its receiver has yet to be told: its output is being shown, or its result unpickled"
    ENDED = "its receiver has been told; a worker may still be stopping it"
    CANCELLED = "withdrawn before it ever started"


# These are quicker to look up than an enum's attributes, and every task passes through them.
QUEUED = Stage.QUEUED
SCHEDULED = Stage.SCHEDULED
RETURNING = Stage.RETURNING
ENDED = Stage.ENDED
CANCELLED = Stage.CANCELLED


class ResultReceiver(Protocol):
    """Where a task's end is reported, once: a future, a map, a stream or a `run_all`.

    Its methods run on the supervisor's thread, so none may block or run the user's code.
    """

    # The notebook cell that made it, or that last waited for it.
    cell: int

    def settle(self, task: "Task", results: Results) -> None:
        """The task has ended, with a result for each of its items."""

    def withdrawn(self, task: "Task") -> None:
        """The task was cancelled before it started."""

    def retried(self) -> None:
        """One of its tasks has failed, and will run again."""


class AnyThreadReceiver:
    """The base of a receiver whose `settle` any thread may call. That saves an unpickled result one hand-off."""

    # Whether it has been given anything that might have a `__del__`.
    has_objects = False


class Task(Schedulable):
    """A function and the items to call it on, which one worker runs in one go.

    Its arguments' memory is reserved for as long as anything refers to it.
    """

    __slots__ = (
        "action",
        "attempts",
        "call",
        "index",
        "is_expendable",
        "is_over",
        "items",
        "log",
        "lost_at",
        "must_run_alone",
        "on_failure",
        "output",
        "output_mark",
        "queued_bytes",
        "receiver",
        "sent_to",
        "stage",
    )
    # If it is quick, and the only one.
    is_worth_busy_waiting = True
    # Whether a crash or a time-out may be reported a little later, after what the task has printed.
    failure_may_wait = True
    # Only a `TaskWithOptions`, and a rank of one, has one.
    label: Label | None = None
    # These two are set with `output`: the mark of its last output there, and what delivers a failure behind that.
    output_mark: int
    on_failure: Callable[["Task", Results], None]

    def __init__(
        self, call: Call, items: list[OutgoingPayload], receiver: ResultReceiver, retries: int, index: int | None = None
    ) -> None:
        """`index` is its place in its map."""
        nbytes = items[0].weight if len(items) == 1 else sum(item.weight for item in items)
        Schedulable.__init__(self, call.origin.estimate, nbytes, retries)
        self.call = call
        self.items = items
        self.receiver = receiver
        self.index = index
        self.stage = QUEUED
        self.is_over = False
        # Nobody will read its result once the pool is closing, so shutdown stops it instead of waiting for long.
        self.is_expendable = False
        # What the worker does instead of only calling the function. Its meaning is a feature's.
        self.action: tuple[Any, ...] | None = None
        # What the copy of its arguments added to the count of queued bytes.
        self.queued_bytes = 0
        # Runs that have failed and been retried.
        self.attempts = 0
        # It has been lost beside another task, so next time its kernels overlap with none.
        self.must_run_alone = False
        # `StatusPage.position`, when it crashed or was timed out.
        self.lost_at = 0
        # While it is with a worker: that worker's status page, and its ticket there.
        self.sent_to: tuple[StatusPage, int] | None = None
        # Once it has printed, warned or logged: where that waits to be shown.
        self.output: OutputQueue | None = None
        # With a `log_dir`, once its worker has opened the file.
        self.log: TaskLog | None = None

    @property
    def name(self) -> str:
        """What stands for it wherever the user reads of it."""
        label = self.label
        return label.name if label is not None and label.is_named else self.call.origin.name

    @property
    def has_begun(self) -> bool:
        """Of one that waits for a worker: whether it is too late to cancel it."""
        return bool(self.attempts) or self.is_member

    def may_run_again(self) -> bool:
        """Whether its user has allowed for that."""
        return self.retries > 0 and self.action is None

    def is_being_copied(self) -> bool:
        return any(item.copying is not None and not item.copying.is_done() for item in self.items)

    def is_running(self) -> bool:
        """Any thread may ask."""
        sent_to = self.sent_to
        if self.attempts or self.stage is RETURNING:
            return True
        if sent_to is None:
            return False
        status_page, ticket = sent_to
        return status_page.started >= ticket

    def was_sent_to(self, status_page: StatusPage) -> bool:
        """Whether it is with the worker that has this page."""
        if self.sent_to is None:
            return False
        its_page, _ = self.sent_to
        return its_page is status_page

    def end(self, results: Results) -> None:
        if not self.is_over:
            self.stage = ENDED
            self.is_over = True
            self.receiver.settle(self, results)

    def end_log_with(self, error: BaseException) -> None:
        if self.log is not None:
            self.output_mark = self.log.end_with(error)

    def fail(self, error: BaseException) -> None:
        if not self.is_over:
            self.end_log_with(error)
        results: Results = [(None, error)] * len(self.items)
        if self.output is None or self.is_over or not self.failure_may_wait:
            self.end(results)
        else:
            self.on_failure(self, results)

    def begin_return(self) -> None:
        """`end` in two steps. From now on nothing can fail, retry or cancel it, and `settle` must follow."""
        self.stage = RETURNING
        self.is_over = True

    def settle(self, results: Results) -> None:
        self.stage = ENDED
        self.receiver.settle(self, results)

    def cancel(self) -> None:
        if not self.is_over:
            self.stage = CANCELLED
            self.is_over = True
            self.items = []
            self.receiver.withdrawn(self)


class TaskWithOptions(Task):
    """A task that was submitted through `options`."""

    is_plain = False

    def __init__(
        self,
        call: Call,
        items: list[OutgoingPayload],
        receiver: ResultReceiver,
        options: TaskOptions,
        index: int | None = None,
        item_indices: Sequence[int] = (),
    ) -> None:
        """In a map, `item_indices` has each item's place in the input."""
        super().__init__(call, items, receiver, options.retries, index)
        self.timeout = options.task_timeout or math.inf
        self.priority = options.priority
        self.ranks = options.ranks or 0
        self.is_fresh = options.fresh or bool(self.ranks)
        if options.name is not None or options.log_dir is not None:
            stem = options.name or call.origin.name
            item_names = tuple(f"{stem}-{number}" for number in item_indices) or (stem,)
            name = item_names[0] if len(item_names) == 1 else f"{item_names[0]}..{item_indices[-1]}"
            self.label = Label(name, item_names, options.name is not None, options.log_dir)


class GroupTask(TaskWithOptions):
    """A task that has `ranks`. No worker is sent it: `gpupool._pool.groups` makes a task for each of its ranks."""

    has_started = False

    def is_running(self) -> bool:
        return self.has_started


def task_with(
    options: TaskOptions,
    call: Call,
    items: list[OutgoingPayload],
    receiver: ResultReceiver,
    index: int | None = None,
    item_indices: Sequence[int] = (),
) -> TaskWithOptions:
    kind = TaskWithOptions if options.ranks is None else GroupTask
    return kind(call, items, receiver, options, index, item_indices)


class OpenStream(ResultReceiver, Protocol):
    """A receiver with something that lives in one worker between its tasks. That worker is not retired meanwhile."""

    # Whether it can carry on in another worker.
    can_give_way: bool

    def give_way(self) -> None:
        """If it can: close soon and open again, behind the fresh task that needs the worker replaced."""

    def opened_on(self, rank: int) -> None:
        """The task that opens it has returned. `Dispatcher.close_stream` frees the worker again."""

    def stop(self, reason: BaseException) -> None:
        """Make no more items, and close."""

    def lose_worker(self, reason: BaseException) -> None:
        """End at once, since there is no worker to close it in."""


class TaskSource(Protocol):
    """A map over a sequence, which makes each task only when a worker has room for it."""

    # As for each of its tasks.
    is_plain: bool
    priority: int

    @property
    def is_over(self) -> bool: ...

    @property
    def receiver(self) -> ResultReceiver: ...

    @property
    def starved_since(self) -> float | None:
        """If the last `take` found that its items are still being pickled: since when that has been so."""

    def take(self) -> Task | None:
        """None if it is starved, or if this task's items need no worker, which the receiver has then been told."""

    def fail(self, error: BaseException) -> None: ...

    def cancel(self) -> None: ...
