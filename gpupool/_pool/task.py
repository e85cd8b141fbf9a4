"""A task in the caller, from its snapshot to its end."""

import enum
from typing import Any, Protocol

from gpupool._code.caller.encoder import Call
from gpupool._protocol.status_page import StatusPage
from gpupool._scheduler.model import Job
from gpupool._serialize.encode import OutgoingPayload

# An item's value and None, or None and its error.
Result = tuple[Any, BaseException | None]
Results = list[Result]


class Stage(enum.Enum):
    QUEUED = "posted to the supervisor, and not yet with the scheduler"
    SCHEDULED = "waiting in the scheduler, or with a worker"
    ENDED = "its sink has been told; a worker may still be stopping it"
    CANCELLED = "withdrawn before it ever started"


class ResultReceiver(Protocol):
    """Where a task's end is reported, once: a future, or a map."""

    # The notebook cell that made it, or that last waited for it.
    cell: int

    def settle(self, task: "Task", results: Results) -> None: ...

    def withdrawn(self, task: "Task") -> None: ...


class Task(Job):
    """Its arguments' memory is reserved for as long as anything refers to it."""

    __slots__ = (
        "action",
        "attempts",
        "call",
        "index",
        "is_over",
        "items",
        "queued_bytes",
        "receiver",
        "stage",
        "whereabouts",
    )

    def __init__(
        self, call: Call, items: list[OutgoingPayload], receiver: ResultReceiver, retries: int, index: int | None = None
    ) -> None:
        """`index` is its place in its map."""
        nbytes = items[0].weight if len(items) == 1 else sum(item.weight for item in items)
        Job.__init__(self, call.origin.estimate, nbytes, retries)
        self.call, self.items, self.receiver, self.index = call, items, receiver, index
        self.stage, self.is_over = Stage.QUEUED, False
        self.action: tuple[Any, ...] | None = None
        # What its snapshot added to the count of queued bytes.
        self.queued_bytes = 0
        # Runs that have failed and been retried.
        self.attempts = 0
        # While it is with a worker: that worker's board, and its ticket there.
        self.whereabouts: tuple[StatusPage, int] | None = None

    def is_being_copied(self) -> bool:
        return any(item.copying is not None and not item.copying.is_done() for item in self.items)

    def is_running(self) -> bool:
        """Any thread may ask."""
        whereabouts = self.whereabouts
        return self.attempts > 0 or (whereabouts is not None and whereabouts[0].started == whereabouts[1])

    def end(self, results: Results) -> None:
        if not self.is_over:
            self.stage, self.is_over = Stage.ENDED, True
            self.receiver.settle(self, results)

    def fail(self, error: BaseException) -> None:
        self.end([(None, error)] * len(self.items))

    def cancel(self) -> None:
        if not self.is_over:
            self.stage, self.is_over, self.items = Stage.CANCELLED, True, []
            self.receiver.withdrawn(self)


class OpenStream(ResultReceiver, Protocol):
    """Something that lives in one worker process between tasks: an open stream."""

    def moved_in(self, rank: int) -> None: ...

    def stop(self, reason: BaseException) -> None: ...

    def evict(self, reason: BaseException) -> None: ...


class TaskSource(Protocol):
    """A map over a sequence, which makes each task only when a worker has room for it."""

    @property
    def is_over(self) -> bool: ...

    @property
    def receiver(self) -> ResultReceiver: ...

    def take(self) -> Task | None:
        """None if this task's items could not be pickled, which the sink has then been told."""

    def fail(self, error: BaseException) -> None: ...

    def cancel(self) -> None: ...
